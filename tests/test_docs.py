"""The manual's code runs, its links lead somewhere, and its reference is current."""

import re
import runpy
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """The page's Python blocks as one script, with each line at its own number."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        lines.append(line if inside and not line.startswith("```") else "")
        if line.startswith("```"):
            inside = line == "```python"
    return "\n".join(lines)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    exec(compile(code_of(page), page, "exec"), {"__name__": "manual"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/api_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run scripts/api_reference.py"

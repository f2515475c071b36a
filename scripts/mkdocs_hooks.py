"""Build the site from pages that are written to be read in the repository."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# The pages that lie outside docs/, by their names on the site.
ADDED = {"index.md": ROOT / "README.md", "contributing.md": ROOT / "CONTRIBUTING.md"}
LINK = re.compile(r"\[([^\]]*)\]\((?!\w+:)([\w./-]+)(#[\w-]*)?\)")
CODE_OR_NESTED_ITEM = re.compile(r"(^```.*?^```)|^  (?=- )", re.MULTILINE | re.DOTALL)


def on_config(config: MkDocsConfig) -> None:
    readme = ADDED["index.md"].read_text()
    tabled = re.findall(r"\(docs/([\w/-]+\.md)", "".join(re.findall(r"^\|.*", readme, re.M)))
    every = sorted(path.relative_to(DOCS).as_posix() for path in DOCS.rglob("*.md"))
    config.nav = list(dict.fromkeys(["index.md", *tabled, *every, "contributing.md"]))
    config.mdx_configs["toc"] = {"permalink": True, "slugify": _github_anchor}


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, path in ADDED.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder = Path(page.file.abs_src_path).parent
    on_site = {path: DOCS / name for name, path in ADDED.items()}

    def relink(link: re.Match[str]) -> str:
        text, target, anchor = link[1], (folder / link[2]).resolve(), link[3] or ""
        target = on_site.get(target, target)
        if target.is_relative_to(DOCS):
            return f"[{text}]({os.path.relpath(target, (DOCS / page.file.src_uri).parent)}{anchor})"
        # The site holds no source code. A link to nothing is left for mkdocs to refuse.
        return text if target.exists() else link[0]

    # Python-Markdown nests a list at four spaces, and GitHub at two.
    nested = CODE_OR_NESTED_ITEM.sub(lambda found: found[1] or "    ", markdown)
    return LINK.sub(relink, nested)


def _github_anchor(heading: str, separator: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", separator)

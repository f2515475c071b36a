"""The package says which version it is, and its oldest dependencies are the ones tested."""

import re
from pathlib import Path

from packaging.version import Version

import padless

ROOT = Path(__file__).parents[1]


def versions(file, pattern):
    found = re.findall(pattern, (ROOT / file).read_text(), re.MULTILINE)
    return {name: Version(version) for name, version in found}


def test_the_oldest_constraints_are_the_lower_bounds():
    bounds = versions("pyproject.toml", r'"([\w-]+)>=([\d.]+)')
    assert versions("constraints-oldest.txt", r"^([\w-]+)==([\d.]+)") == bounds


def test_the_version_is_not_behind_a_release():
    released = [Version(path.parent.name) for path in ROOT.glob("tests/released/*/interface.json")]
    assert Version(padless.__version__) >= max(released)

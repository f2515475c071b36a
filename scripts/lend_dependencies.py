"""Link a wheel's dependencies, and theirs, from this environment into an empty one.

Usage: python lend_dependencies.py WHEEL VENV

It takes a moment, where installing torch again takes a minute. What the wheel does not declare is
not linked, so a missing dependency still shows.
"""

import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def needed_by(package: metadata.Distribution, extras: set[str]) -> list[Requirement]:
    return [
        need
        for need in map(Requirement, package.requires or [])
        if not need.marker or any(need.marker.evaluate({"extra": each}) for each in {"", *extras})
    ]


def main(wheel: str, venv: str) -> None:
    target = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    pending, seen = needed_by(metadata.PathDistribution(info), set()), set()
    while pending:
        need = pending.pop()
        if need in seen:
            continue
        seen.add(need)
        package = metadata.distribution(need.name)
        pending += needed_by(package, need.extras)
        for top in {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}:
            if not (target / top).exists():
                (target / top).symlink_to(package.locate_file(top))


if __name__ == "__main__":
    main(*sys.argv[1:])

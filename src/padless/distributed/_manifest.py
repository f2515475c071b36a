"""The manifest, which names every file of a checkpoint. Renaming it into place commits a save."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from padless._core.checks import check_integer
from padless.distributed._errors import CheckpointError
from padless.distributed._files import Entry, sync_folder, write_synced
from padless.distributed._ids import BUCKETS
from padless.distributed._spec import Spec, checked_spec
from padless.distributed._store import COUNTERS

NAME = "manifest.json"
FORMAT = "padless.distributed"
VERSION = 2
FOLDER = re.compile(r"step-[0-9]{1,20}-[0-9a-f]{16}")
_FILE = re.compile(r"[a-z0-9-]{1,64}\.safetensors")

Manifest = dict[str, Any]


def commit(path: Path, contents: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION} | contents
    text = json.dumps(manifest | {"sha256": checksum(manifest)}, indent=1)
    _check(json.loads(text))  # never replace a checkpoint with one that would be refused
    folder = path / contents["folder"]
    write_synced(folder / NAME, f"{text}\n".encode())
    sync_folder(folder)
    sync_folder(path)
    (folder / NAME).replace(path / NAME)
    sync_folder(path)


def checksum(manifest: Manifest) -> str:
    """Of the contents and not the layout, which an editor or git may change."""
    contents = {key: value for key, value in manifest.items() if key != "sha256"}
    text = json.dumps(contents, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def read(path: Path) -> Manifest:
    """The checked manifest, or FileNotFoundError."""
    file = path / NAME
    try:
        manifest = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged, or not a checkpoint's: {error}.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{file} is not the manifest of a {FORMAT} checkpoint.")
    if manifest.get("version") not in (1, VERSION):
        raise CheckpointError(
            f"{file} has format version {manifest.get('version')!r}, but this release of padless "
            f"reads versions 1 and {VERSION}."
        )
    if manifest.get("sha256") != checksum(manifest):
        raise CheckpointError(f"{file} is damaged, or was edited: its checksum does not match.")
    try:
        _check(manifest)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise CheckpointError(f"{file} is damaged: {type(error).__name__}: {error}") from None
    return manifest


def folders(manifest: Manifest) -> list[str]:
    """The chain: the folder of a full save, and then those of its deltas."""
    return [link["folder"] for link in (*manifest["parents"], manifest)]


def as_parents(manifest: Manifest) -> list[Manifest]:
    """The `parents` of a delta that follows this manifest."""
    files = {table["name"]: table["files"] for table in manifest["tables"]}
    return [*manifest["parents"], {"folder": manifest["folder"], "files": files}]


def files(manifest: Manifest) -> Iterator[tuple[str, Entry]]:
    """Every file that a load may need, with its folder."""
    yield from ((manifest["folder"], entry) for entry in manifest["extra"] if entry)
    for link in as_parents(manifest):
        yield from ((link["folder"], entry) for each in link["files"].values() for entry in each)


def _check(manifest: Manifest) -> None:
    """It also gives a manifest of version 1 the keys of version 2."""
    if manifest["version"] == 1:
        manifest["parents"] = []
        for table in _listed(manifest, "tables", 0):
            table.update(clock=0, evictions=0, deletions=0)
    check_integer("the manifest", "step", manifest["step"], 0, 2**63)
    for entry in _listed(manifest, "extra", 1):
        if entry is not None:
            _check_entry(entry)
    names = set()
    for table in _listed(manifest, "tables", 0):
        op = f"table {table['name']!r}"
        table.update(checked_spec(op, Spec.from_fields(table))._asdict())
        for counter in COUNTERS:
            check_integer(op, counter, table[counter], 0, 2**61)
        if table["name"] in names:
            raise ValueError(f"{op} is listed twice.")
        names.add(table["name"])
    _listed(manifest, "parents", 0)
    for link in as_parents(manifest):
        _check_name(link["folder"], FOLDER)
        if link["files"].keys() != names:
            raise ValueError(f"{link['folder']} does not have the tables {sorted(names)}.")
        for name in names:
            _check_files(f"table {name!r}", _listed(link["files"], name, 1))
    if len(set(folders(manifest))) != len(folders(manifest)):
        raise ValueError("a folder is listed twice.")


def _check_files(op: str, entries: list[Entry]) -> None:
    end = 0
    for entry in entries:
        _check_entry(entry)
        check_integer(op, "rows", entry["rows"], 0, entry["bytes"])
        first, last = entry["buckets"]
        check_integer(op, "a file's first bucket", first, end, end)
        end = check_integer(op, "a file's last bucket", last, end + 1, BUCKETS)
    check_integer(op, "the last file's last bucket", end, BUCKETS, BUCKETS)


def _listed(parent: Manifest, key: str, least: int) -> list[Any]:
    if not isinstance(parent[key], list) or len(parent[key]) < least:
        raise TypeError(f"{key} must be a list of at least {least}, got {parent[key]!r:.80}.")
    return parent[key]


def _check_entry(entry: Manifest) -> None:
    _check_name(entry["file"], _FILE)
    _check_name(entry["sha256"], re.compile("[0-9a-f]{64}"))
    check_integer(entry["file"], "bytes", entry["bytes"], 0, 2**63)


def _check_name(name: str, pattern: re.Pattern[str]) -> None:
    """No pattern has a separator, so no path leads out of the checkpoint."""
    if not pattern.fullmatch(name):
        raise ValueError(f"{name!r:.80} does not have the form {pattern.pattern}.")

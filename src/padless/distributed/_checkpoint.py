"""The trainers' side of saving and loading. Both are atomic."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from padless._core.late_errors import check_errors
from padless.distributed import _directory, _extra, _files, _manifest
from padless.distributed._engine import Engine
from padless.distributed._errors import CheckpointError
from padless.distributed._ids import bucket_range
from padless.distributed._manifest import Manifest
from padless.distributed._spec import Spec
from padless.distributed._wire import Message

_LOAD_ATTEMPTS = 20  # each of which another job's save overtook


def save(engine: Engine, path: Path, step: int, specs: Sequence[Spec], extra: Any) -> None:
    """Write a new folder beside the last one, and then switch the manifest over to it."""
    leads = engine.rank == 0
    engine.gather("save", check_errors)  # a bad lookup on a GPU may have spoiled the gradients
    with ExitStack() as locks:
        names = engine.gather(
            f"save to {path}", lambda: leads and _directory.new_folder(path, step, locks)
        )
        folder = path / names[0]
        try:
            extras = _write_extra(engine, folder, extra)
            tables = _write_tables(engine, folder, specs)
            contents = {"step": step, "folder": folder.name, "extra": extras, "tables": tables}
            engine.gather("save", lambda: _commit(path, contents) if leads else None)
        except Exception:
            if leads and folder.name.encode() not in _directory.manifest_bytes(path):
                _directory.remove(folder)
            raise


def load(engine: Engine, path: Path, live: Mapping[str, Spec]) -> tuple[int, list[Spec], Any]:
    """The step, the tables and the extra state. It starts again if a save overtakes it."""

    def versions() -> list[str]:
        return engine.gather(f"load from {path}", lambda: _version(path))

    for _ in range(_LOAD_ATTEMPTS):
        before = versions()
        try:
            with ExitStack() as locks:
                return _load(engine, path, live, locks)
        except CheckpointError:
            if versions() == before:
                raise
    raise CheckpointError(f"{path} was replaced by another job during {_LOAD_ATTEMPTS} loads.")


def _version(path: Path) -> str:
    with suppress(OSError):
        return hashlib.sha256(_directory.manifest_bytes(path)).hexdigest()
    return ""


def _load(
    engine: Engine, path: Path, live: Mapping[str, Spec], locks: ExitStack
) -> tuple[int, list[Spec], Any]:
    """The shards switch to the new rows only once all of them have read theirs."""
    held: dict[str, Any] = {}

    def read() -> str | None:
        try:
            manifest = held["manifest"] = _manifest.read(path)
        except FileNotFoundError:
            held["absent"] = _directory.no_manifest(path)
            if isinstance(held["absent"], CheckpointError):
                raise held["absent"] from None
            return None
        held["specs"] = _fitting_specs(path, manifest, live)
        if engine.rank == 0:
            locks.enter_context(_directory.locked(path / manifest["folder"], exclusive=False))
            _check_present(path, manifest)
        held["extra"] = _read_extra(engine, path / manifest["folder"], manifest["extra"])
        return manifest["sha256"]

    # To a caller FileNotFoundError means "start afresh", so it needs every trainer to agree.
    checksums = engine.gather("load", read)
    if len(set(checksums)) > 1:
        raise CheckpointError(f"{path / _manifest.NAME} is not the same file on every trainer.")
    if checksums[0] is None:
        raise held["absent"]
    manifest = held["manifest"]
    requests = [Message(_share(manifest, shard, engine.shards)) for shard in range(engine.shards)]
    call = {"op": "load", "folder": str(path / manifest["folder"])}
    engine.ask(call, requests if engine.rank == 0 else None)
    _finish_job(engine, adopt=True)
    return manifest["step"], held["specs"], held["extra"]


def _write_tables(engine: Engine, folder: Path, specs: Sequence[Spec]) -> list[Manifest]:
    tables: list[Manifest] = []
    for spec in specs:
        steps = engine.ask({"op": "count", "table": spec.name})[0].data["steps"]
        tables.append(spec._asdict() | {"steps": steps, "files": []})
    engine.ask({"op": "save", "folder": str(folder), "tables": [spec.name for spec in specs]})
    for number, entry in _finish_job(engine, adopt=False):
        tables[number]["files"].append(entry)
    return tables


def _finish_job(engine: Engine, adopt: bool) -> list[Any]:
    """All that the shards' jobs yield, in the order of the shards."""
    results: list[list[Any]] = [[] for _ in range(engine.shards)]
    done = False
    try:
        while not done:
            answers = [answer.data for answer in engine.ask({"op": "work"})]
            for so_far, answer in zip(results, answers, strict=True):
                so_far += answer["results"]
            done = all(answer["done"] for answer in answers)
    finally:
        if not engine.ended:
            engine.ask({"op": "finish", "adopt": adopt and done})
    return [result for so_far in results for result in so_far]


def _write_extra(engine: Engine, folder: Path, extra: Any) -> list[_files.Entry | None]:
    """Each trainer's entry. Trainers whose state is the same share one file."""
    data = b""

    def encode() -> _files.Entry:
        nonlocal data
        data = _extra.encode(extra)
        entry = _files.entry_for("", data)
        return entry | {"file": f"extra-{entry['sha256'][:32]}.safetensors"}

    def write() -> None:
        if (entry := entries[engine.rank]) and entries.index(entry) == engine.rank:
            _files.write_synced(folder / entry["file"], data)

    entries = engine.gather("save", lambda: None if extra is None else encode())
    engine.gather("save", write)
    return entries


def _read_extra(engine: Engine, folder: Path, entries: Sequence[_files.Entry | None]) -> Any:
    own = entries[engine.rank] if len(entries) == engine.trainers else None
    if (entry := own or entries[0]) is None:
        return None
    tensors = _files.read_tensors(folder, entry)
    try:
        return _extra.decode(tensors)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder / entry['file']} is damaged: {error!r}.") from None


def _commit(path: Path, contents: Manifest) -> None:
    _check_present(path, contents)
    _manifest.commit(path, contents)
    _directory.remove_unused(path)


def _check_present(path: Path, manifest: Manifest) -> None:
    entries = [entry for table in manifest["tables"] for entry in table["files"]]
    for entry in filter(None, [*manifest["extra"], *entries]):
        _files.check_present(path / manifest["folder"], entry)


def _fitting_specs(path: Path, manifest: Manifest, live: Mapping[str, Spec]) -> list[Spec]:
    saved = {table["name"]: Spec.from_fields(table) for table in manifest["tables"]}
    for name, spec in live.items():
        if name not in saved:
            raise CheckpointError(
                f"{path / _manifest.NAME} has no table {name!r}, only {list(saved)}. To add a "
                "table to a saved model, declare it after loading."
            )
        if saved[name].layout != spec.layout:
            raise CheckpointError(
                f"{path / _manifest.NAME} has table {name!r} as {saved[name].layout}, but it is "
                f"declared as {spec.layout}."
            )
    return list(saved.values())


def _share(manifest: Manifest, shard: int, shards: int) -> list[Manifest]:
    """The manifest's tables, each with only the files that a shard needs."""
    buckets = bucket_range(shard, shards)

    def needed(entry: _files.Entry) -> bool:
        return entry["buckets"][0] < buckets.stop and entry["buckets"][1] > buckets.start

    return [table | {"files": list(filter(needed, table["files"]))} for table in manifest["tables"]]

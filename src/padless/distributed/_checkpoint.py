"""The trainers' side of saving and loading. Both are atomic."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from padless._core.late_errors import check_errors
from padless.distributed import _directory, _extra, _files, _manifest
from padless.distributed._engine import Engine
from padless.distributed._errors import CheckpointError
from padless.distributed._ids import bucket_range
from padless.distributed._manifest import Manifest
from padless.distributed._spec import Spec
from padless.distributed._store import COUNTERS, SUMMED_COUNTERS
from padless.distributed._wire import Message

MAX_DELTAS = 20  # in a chain


class Loaded(NamedTuple):
    folder: str
    step: int
    specs: list[Spec]
    extra: Any


def save(
    engine: Engine, path: Path, step: int, specs: Sequence[Spec], extra: Any, base: str | None
) -> str:
    """Write a new folder, switch the manifest over to it, and return its name.

    Args:
        base: For a delta, the folder that the shards last saved or loaded.
    """
    leads = engine.rank == 0
    parents: list[Manifest] = []

    def begin() -> tuple[str, bool]:
        name = _directory.new_folder(path, step, locks)
        parents.extend(_chain_to_extend(path, base, specs) if base else [])
        return name, bool(parents)

    engine.gather("save", check_errors)  # a bad lookup on a GPU may have spoiled the gradients
    with ExitStack() as locks:
        name, delta = engine.gather(f"save to {path}", lambda: leads and begin())[0]
        try:
            contents = {"step": step, "folder": name, "parents": parents}
            contents["extra"] = _write_extra(engine, path / name, extra)
            contents["tables"] = _write_tables(engine, path / name, specs, delta)
            engine.gather("save", lambda: _commit(path, contents) if leads else None)
        except Exception:
            if leads and name.encode() not in _directory.manifest_bytes(path):
                _directory.remove(path / name)
            raise
    engine.ask({"op": "mark_saved"})
    return name


def load(engine: Engine, path: Path, live: Mapping[str, Spec]) -> Loaded:
    def versions() -> list[str]:
        return engine.gather(f"load from {path}", lambda: _directory.version(path))

    return _directory.consistently(path, versions, lambda locks: _load(engine, path, live, locks))


def _chain_to_extend(path: Path, base: str, specs: Sequence[Spec]) -> list[Manifest]:
    """The parents of a delta, or none if the save must be a full one."""
    try:
        manifest = _manifest.read(path)
        _directory.check_complete(path, manifest)
    except (CheckpointError, FileNotFoundError):
        return []
    saved = [Spec.from_fields(table) for table in manifest["tables"]]
    stored, wanted = ({s.name: _files.columns_of(s) for s in each} for each in (saved, specs))
    chain = _manifest.as_parents(manifest)
    full, *deltas = (
        sum(entry["bytes"] for entries in link["files"].values() for entry in entries)
        for link in chain
    )
    # Compaction: a load reads at most about twice what it would of a full save.
    is_long = len(deltas) >= MAX_DELTAS or sum(deltas) > full
    return [] if manifest["folder"] != base or stored != wanted or is_long else chain


def _load(engine: Engine, path: Path, live: Mapping[str, Spec], locks: ExitStack) -> Loaded:
    """The shards switch to the new rows only once all of them have read theirs."""
    held: dict[str, Any] = {}

    def read() -> str | None:
        try:
            manifest = held["manifest"] = _directory.read_manifest(path)
        except FileNotFoundError:
            return None
        held["specs"] = _fitting_specs(path, manifest, live)
        if engine.rank == 0:
            _directory.lock_for_reading(path, manifest, locks)
            _directory.check_complete(path, manifest)
        entries = manifest["extra"]
        own = entries[engine.rank] if len(entries) == engine.trainers else None
        held["extra"] = read_extra(path / manifest["folder"], own or entries[0])
        return manifest["sha256"]

    # To a caller FileNotFoundError means "start afresh", so it needs every trainer to agree.
    checksums = engine.gather("load", read)
    if len(set(checksums)) > 1:
        raise CheckpointError(f"{path / _manifest.NAME} is not the same file on every trainer.")
    if checksums[0] is None:
        raise _directory.nothing_saved(path)
    manifest, shards = held["manifest"], engine.shards
    requests = [Message(_share(path, manifest, shard, shards)) for shard in range(shards)]
    engine.ask({"op": "load"}, requests if engine.rank == 0 else None)
    _finish_job(engine, adopt=True)
    return Loaded(manifest["folder"], manifest["step"], held["specs"], held["extra"])


def _write_tables(engine: Engine, folder: Path, specs: Sequence[Spec], delta: bool) -> list[Any]:
    names, tables = [spec.name for spec in specs], []
    answers = engine.ask({"op": "count", "tables": names})
    for spec, *shards in zip(specs, *(answer.data for answer in answers), strict=True):
        counters = {name: sum(each[name] for each in shards) for name in SUMMED_COUNTERS}
        counters |= {name: shards[0][name] for name in COUNTERS if name not in counters}
        tables.append(spec._asdict() | counters | {"files": []})
    engine.ask({"op": "save", "folder": str(folder), "tables": names, "delta": delta})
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


def read_extra(folder: Path, entry: _files.Entry | None) -> Any:
    if entry is None:
        return None
    tensors = _files.read_tensors(folder, entry)
    try:
        return _extra.decode(tensors)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder / entry['file']} is damaged: {error!r}.") from None


def _commit(path: Path, contents: Manifest) -> None:
    _directory.check_complete(path, contents)
    _manifest.commit(path, contents)
    _directory.remove_unused(path)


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


def _share(path: Path, manifest: Manifest, shard: int, shards: int) -> list[Manifest]:
    """The manifest's tables, each with `links`: the folders, and the files that a shard needs."""
    buckets, chain = bucket_range(shard, shards), _manifest.as_parents(manifest)

    def needed(entry: _files.Entry) -> bool:
        return entry["buckets"][0] < buckets.stop and entry["buckets"][1] > buckets.start

    def links(name: str) -> list[Any]:
        return [[str(path / x["folder"]), list(filter(needed, x["files"][name]))] for x in chain]

    return [table | {"files": None, "links": links(table["name"])} for table in manifest["tables"]]

"""A checkpoint's data files. Each holds the ids of one table in one range of buckets."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from padless.distributed._errors import CheckpointError
from padless.distributed._ids import buckets_of
from padless.distributed._rows import IDS, LAST_USED, REMOVED
from padless.distributed._spec import Part, Spec
from padless.distributed._store import CANDIDATE_PARTS, COUNTERS, SUMMED_COUNTERS, Store

Entry = dict[str, Any]  # what the manifest says of a file

# One file at a time is in memory, a few times over, so this bounds what a save or a load needs.
FILE_BYTES = 2**23
_PREFIXES = {"rows": "", "candidates": "candidates."}  # of the tensors' names
_INTEGER = Part((), torch.int64)


def columns_of(spec: Spec) -> dict[str, dict[str, Part]]:
    """For each kind of id that a table has, the tensors with an entry for each such id."""
    columns = {
        "rows": {IDS: _INTEGER} | spec.parts | ({LAST_USED: _INTEGER} if spec.evicts else {})
    }
    if spec.admit_after > 1:
        columns["candidates"] = {IDS: _INTEGER} | CANDIDATE_PARTS | {LAST_USED: _INTEGER}
    return columns


def write_stores(
    folder: Path, stores: Sequence[Store], buckets: range, delta: bool
) -> Iterator[Any]:
    """Write a shard's files, and yield the number of the table and the entry of each."""
    for number, store in enumerate(stores):
        for first, last, tensors in _contents(store, buckets, delta):
            entry = _write_file(folder / f"table{number}-{first:05}.safetensors", tensors)
            yield number, entry | {"buckets": [first, last]}
    sync_folder(folder)


def _write_file(path: Path, tensors: dict[str, Tensor]) -> Entry:
    data, rows = safetensors.torch.save(tensors), tensors[IDS].shape[0]
    tensors.clear()  # a job that pauses must hold no file in memory
    write_synced(path, data)
    return entry_for(path.name, data) | {"rows": rows}


def _contents(store: Store, buckets: range, delta: bool) -> Iterator[tuple[int, int, Any]]:
    """The range of buckets and the tensors of each file."""
    columns, listed, removed, size = columns_of(store.spec), {}, {}, 0
    for kind, rows in store.kinds.items():
        _, starts = listed[kind] = rows.by_bucket(only_changed=delta)
        size += int(starts[-1]) * sum(part.nbytes for part in columns[kind].values())
        if delta:
            ids = rows.removed_ids()
            its_buckets, order = buckets_of(ids).sort(stable=True)
            removed[kind], size = (ids[order], its_buckets.numpy()), size + ids.nbytes
    files = min(size // FILE_BYTES + 1, len(buckets))
    for first, last in pairwise(
        buckets.start + len(buckets) * i // files for i in range(files + 1)
    ):
        tensors: dict[str, Tensor] = {}
        for kind, (order, starts) in listed.items():
            chosen = order[starts[first] : starts[last]].long()
            its = store.kinds[kind].export(chosen, LAST_USED in columns[kind])
            if delta:
                ids, ascending = removed[kind]
                its[REMOVED] = ids[slice(*np.searchsorted(ascending, [first, last]))]
            tensors |= {_PREFIXES[kind] + name: its.pop(name) for name in list(its)}
        yield first, last, tensors


def read_stores(
    tables: Sequence[Mapping[str, Any]], buckets: range, shards: int, stores: dict[str, Store]
) -> Iterator[None]:
    """Fill `stores` with a shard's rows, yielding after each file."""
    for table in tables:
        store = stores[table["name"]] = Store(Spec.from_fields(table), shards)
        for name in COUNTERS:  # the first shard keeps the totals
            setattr(store, name, 0 if name in SUMMED_COUNTERS and buckets.start else table[name])
        for link, (folder, entries) in enumerate(table["links"]):
            for entry in entries:
                found = read_ids(Path(folder), entry, table, link > 0, buckets)
                for kind, tensors in found.items():
                    store.kinds[kind].restore(tensors, store.clock)
                yield None
        for rows in store.kinds.values():
            rows.added = 0
        store.mark_saved()


def read_ids(
    folder: Path, entry: Entry, table: Mapping[str, Any], delta: bool, buckets: range
) -> dict[str, dict[str, Tensor]]:
    """A file's checked tensors for the ids in some buckets, by the kind of id and by name."""
    spec, tensors = Spec.from_fields(table), read_tensors(folder, entry)
    try:
        found = _by_kind(tensors, spec, entry["rows"], delta)
        for its in found.values():
            _check_values(its, table["clock"])
            for key in {IDS, REMOVED} & its.keys():
                (first, last), its_buckets = entry["buckets"], buckets_of(its[key])
                if ((its_buckets < first) | (its_buckets >= last)).any():
                    raise ValueError(f"it holds ids outside its buckets, {first} to {last}")
                if first < buckets.start or last > buckets.stop:
                    ours = (its_buckets >= buckets.start) & (its_buckets < buckets.stop)
                    names = [key] if key == REMOVED else its.keys() - {REMOVED}
                    its |= {name: its[name][ours] for name in names}
    except ValueError as error:
        raise CheckpointError(f"{folder / entry['file']} is damaged: {error}.") from None
    return found


def _by_kind(
    tensors: Mapping[str, Tensor], spec: Spec, rows: int, delta: bool
) -> dict[str, dict[str, Tensor]]:
    def length(name: str) -> int:
        return tensors[name].numel() if name in tensors else 0

    expected: dict[str, Any] = {}
    names = {}
    for kind, columns in columns_of(spec).items():
        prefix = _PREFIXES[kind]
        count = rows if kind == "rows" else length(prefix + IDS)
        expected |= {prefix + n: ((count, *p.row_shape), p.dtype) for n, p in columns.items()}
        if delta:
            expected[prefix + REMOVED] = (length(prefix + REMOVED),), torch.int64
        names[kind] = [*columns, REMOVED] if delta else list(columns)
    found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    if found != expected:
        raise ValueError(f"it holds {found}, not {rows} rows of {spec.layout}")
    return {kind: {n: tensors[_PREFIXES[kind] + n] for n in its} for kind, its in names.items()}


def _check_values(tensors: Mapping[str, Tensor], clock: int) -> None:
    for name in {IDS, REMOVED} & tensors.keys():
        ids = np.sort(tensors[name].numpy())
        if (ids[1:] == ids[:-1]).any():
            raise ValueError("an id is listed twice")
    for name, least, most in ((LAST_USED, 0, clock), ("count", 1, 2**30)):
        if name in tensors and ((tensors[name] < least) | (tensors[name] > most)).any():
            raise ValueError(f"a {name} is not from {least} to {most}")


def read_tensors(folder: Path, entry: Entry) -> dict[str, Tensor]:
    path = check_present(folder, entry)
    try:
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise CheckpointError(
                f"{path} is damaged, or from another checkpoint: its checksum is not the one saved."
            )
        return safetensors.torch.load(data)
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}.") from None


def check_present(folder: Path, entry: Entry) -> Path:
    path = folder / entry["file"]
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing. Every rank must see the same directory.")
    if (size := path.stat().st_size) != entry["bytes"]:
        raise CheckpointError(
            f"{path} is truncated, or from another checkpoint: it has {size} bytes, but "
            f"{entry['bytes']} were saved."
        )
    return path


def entry_for(name: str, data: bytes) -> Entry:
    return {"file": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def write_synced(path: Path, data: bytes) -> None:
    try:
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""A checkpoint's data files. Each holds the rows of one table in one range of buckets."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from padless._backend import native
from padless.distributed._errors import CheckpointError
from padless.distributed._ids import buckets_of
from padless.distributed._memory import recycled
from padless.distributed._spec import Spec
from padless.distributed._store import Store

Entry = dict[str, Any]  # what the manifest says of a file

# One file at a time is in memory, a few times over, so this bounds what a save or a load needs.
FILE_BYTES = 2**23


def write_stores(folder: Path, stores: Sequence[Store], buckets: range) -> Iterator[Any]:
    """Write a shard's files, and yield the number of the table and the entry of each."""
    for number, store in enumerate(stores):
        order = recycled([len(store)], torch.int32)
        starts = [0, *accumulate(native().sort_by_bucket(store.ids, order))]
        size = store.ids.nbytes + sum(store.part(name).nbytes for name in store.parts)
        files = min(size // FILE_BYTES + 1, len(buckets))
        bounds = [buckets.start + len(buckets) * i // files for i in range(files + 1)]
        for first, last in pairwise(bounds):
            path = folder / f"table{number}-{first:05}.safetensors"
            entry = _write_rows(path, store, order[starts[first] : starts[last]])
            yield number, entry | {"buckets": [first, last]}
    sync_folder(folder)


def _write_rows(path: Path, store: Store, rows: Tensor) -> Entry:
    tensors = {name: store.part(name).index_select(0, rows) for name in store.parts}
    data = safetensors.torch.save(tensors | {"ids": store.ids.index_select(0, rows)})
    write_synced(path, data)
    return entry_for(path.name, data) | {"rows": rows.shape[0]}


def read_stores(
    folder: Path, tables: Sequence[Mapping[str, Any]], buckets: range, stores: dict[str, Store]
) -> Iterator[None]:
    """Fill `stores` with a shard's rows, yielding after each file."""
    for table in tables:
        spec = Spec.from_fields(table)
        store = stores[spec.name] = Store(spec, table["steps"])
        for entry in table["files"]:
            _read_rows(folder, entry, buckets, store)
            yield None


def _read_rows(folder: Path, entry: Entry, buckets: range, store: Store) -> None:
    tensors, count = read_tensors(folder, entry), entry["rows"]
    expected = {name: ((count, *shape), dtype) for name, (shape, dtype) in store.parts.items()}
    try:
        found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        if found != expected | {"ids": ((count,), torch.int64)}:
            raise ValueError(f"it holds {found}, not {count} rows of {store.spec.layout}")
        (first, last), its_buckets = entry["buckets"], buckets_of(tensors["ids"])
        if ((its_buckets < first) | (its_buckets >= last)).any():
            raise ValueError(f"it holds ids outside its buckets, {first} to {last}")
        if first < buckets.start or last > buckets.stop:
            ours = (its_buckets >= buckets.start) & (its_buckets < buckets.stop)
            tensors = {name: tensor[ours] for name, tensor in tensors.items()}
        store.extend(tensors["ids"], tensors)
    except ValueError as error:
        raise CheckpointError(f"{folder / entry['file']} is damaged: {error}.") from None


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

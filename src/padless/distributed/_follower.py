"""Keeping a serving model's local tables up to date with a directory of checkpoints."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from padless.distributed import _checkpoint, _directory, _files, _manifest
from padless.distributed._convert import check_model, local_tables
from padless.distributed._errors import CheckpointError
from padless.distributed._frozen import FrozenTable, frozen_table
from padless.distributed._ids import BUCKETS
from padless.distributed._rows import IDS, REMOVED
from padless.distributed._spec import DTYPES, WEIGHT, Spec


class Change(NamedTuple):
    """What some links of a chain do to a table, in all: distinct ids, ascending, and their rows."""

    spec: Spec
    ids: Tensor
    rows: Tensor
    removed: Tensor  # whether each id is gone, in place of having that row
    is_whole: bool  # whether every other id is gone


class Follower:
    """Applies each new checkpoint in a directory to a model's local tables. It needs no cluster.

    After a delta, only that is read. The optimizer's state is never kept.

    Args:
        model: From `to_local`, or else the model as it was before `shard_embeddings`.
        prefix: The one that `shard_embeddings` was given.

    Attributes:
        steps: `cluster.steps` of the checkpoint that the model has, or None before the first.
        extra: The first trainer's `extra` in that checkpoint, such as the dense parameters.

    Example:
        >>> import tempfile
        >>> from padless.distributed import Cluster, to_local
        >>> cluster, path = Cluster.local(), tempfile.mkdtemp()
        >>> served = to_local(Cluster.local().embedding("item", 1))
        >>> follower = Follower(served, path)
        >>> cluster.embedding("item", 1).table.write([7], torch.tensor([[0.5]]))
        >>> cluster.save(path, delta=True)
        >>> follower.poll(), follower.poll(), served(torch.tensor([7])).tolist()
        (True, False, [[0.5]])
    """

    def __init__(self, model: nn.Module, path: str | os.PathLike[str], *, prefix: str = "") -> None:
        check_model("Follower", model)
        self._model, self._path, self._prefix = model, Path(path).absolute(), prefix
        self._folder: str | None = None  # of the last link that was applied
        self.steps: int | None = None
        self.extra: Any = None

    def poll(self) -> bool:
        """Apply whatever has been saved since the last call. Call it between requests.

        Returns:
            Whether there was anything.

        Raises:
            CheckpointError: If a file is damaged or missing, or a table does not fit. The model is
                then as it was.
        """
        path = self._path
        found = _directory.consistently(path, lambda: _directory.version(path), self._read)
        if found is None:
            return False
        manifest, extra, changes = found
        with torch.inference_mode(False), torch.no_grad():
            for table, change in changes.items():
                (_apply_frozen if isinstance(table, FrozenTable) else _apply_native)(table, change)
        self._folder, self.steps, self.extra = manifest["folder"], manifest["step"], extra
        return True

    def _read(self, locks: ExitStack) -> Any:
        try:
            manifest = _directory.read_manifest(self._path)
        except FileNotFoundError:
            return None
        folders = _manifest.folders(manifest)
        if folders[-1] == self._folder:
            return None
        _directory.lock_for_reading(self._path, manifest, locks)
        start = folders.index(self._folder) + 1 if self._folder in folders else 0
        saved = {table["name"]: table for table in manifest["tables"]}
        tables = self._matched(saved)
        changes = {name: self._change(manifest, saved[name], start) for name in {*tables.values()}}
        extra = _checkpoint.read_extra(self._path / folders[-1], manifest["extra"][0])
        return manifest, extra, {table: changes[name] for table, name in tables.items()}

    def _matched(self, saved: dict[str, Any]) -> dict[Any, str]:
        """The model's tables that the checkpoint has, and their names."""
        file, tables = self._path / _manifest.NAME, {}
        for table, name in local_tables(self._model, self._prefix).items():
            is_frozen = isinstance(table, FrozenTable)
            if name in saved:
                tables[table], dim = name, table.dim if is_frozen else table.shape[1]
                if dim != saved[name]["dim"]:
                    raise CheckpointError(
                        f"{file} has table {name!r} with dim {saved[name]['dim']}, not {dim}."
                    )
            elif is_frozen:
                raise CheckpointError(f"{file} has no table {name!r}, only {list(saved)}.")
        if not tables:
            raise CheckpointError(f"The model has none of the tables of {file}: {list(saved)}.")
        return tables

    def _change(self, manifest: Any, table: Any, start: int) -> Change:
        spec = Spec.from_fields(table)
        padding = torch.tensor(spec.padding, dtype=torch.int64, device="cpu")
        edits: list[tuple[Tensor, Tensor | None]] = [(padding if start == 0 else padding[:0], None)]
        for number, link in enumerate(_manifest.as_parents(manifest)[start:], start):
            for entry in link["files"][spec.name]:
                folder = self._path / link["folder"]
                found = _files.read_ids(folder, entry, table, number > 0, range(BUCKETS))
                edits += [(found["rows"][REMOVED], None)] if number else []
                edits.append((found["rows"][IDS], found["rows"][WEIGHT]))
        ids, rows, removed = _last_edits(edits, spec)
        return Change(spec, ids, rows, removed & ~torch.isin(ids, padding), start == 0)


def _last_edits(edits: Sequence[tuple[Tensor, Tensor | None]], spec: Spec) -> tuple[Tensor, ...]:
    """Each id once, with its last row; or with zeros, if the last that it had was a removal."""
    ids = torch.cat([its_ids for its_ids, _ in edits]).unique()
    rows = ids.new_empty(ids.shape[0], spec.dim, dtype=DTYPES[spec.dtype])
    removed = torch.zeros_like(ids, dtype=torch.bool)
    for its_ids, its_rows in edits:
        places = torch.searchsorted(ids, its_ids)
        rows[places], removed[places] = 0 if its_rows is None else its_rows, its_rows is None
    return ids, rows, removed


def _apply_frozen(table: FrozenTable, change: Change) -> None:
    ids, removed = change.ids.to(table.ids.device), change.removed.to(table.ids.device)
    rows = change.rows.to(table.weight)
    if change.is_whole or table.ids.shape[0] == 0:
        kept = (ids[~removed], rows[~removed]) if removed.any() else (ids, rows)
        table.load_state_dict(frozen_table(change.spec, *kept).state_dict(), assign=True)
        return
    places = torch.searchsorted(table.ids, ids).clamp_max(table.ids.shape[0] - 1)
    known = table.ids[places] == ids
    if (known == removed).any():  # ids come or go, so the sorted arrays must be made again
        stays = torch.ones_like(table.ids, dtype=torch.bool).index_fill_(0, places[known], False)
        sources = torch.cat([stays.nonzero()[:, 0], places[~removed]])
        new_ids, order = torch.cat([table.ids[stays], ids[~removed]]).sort()
        table._keep_rows(new_ids, sources[order])
        places = torch.searchsorted(table.ids, ids)
    table.weight[places[~removed]] = rows[~removed]


def _apply_native(weight: Tensor, change: Change) -> None:
    inside = (change.ids >= 0) & (change.ids < weight.shape[0])
    stored, gone = inside & ~change.removed, change.ids[inside & change.removed]
    if change.is_whole:
        absent = torch.ones(weight.shape[0], dtype=torch.bool, device="cpu")
        gone = absent.index_fill_(0, change.ids[stored], False).nonzero()[:, 0]
    unseen = frozen_table(change.spec, change.ids[:0], change.rows[:0])
    for some in gone.split(2**20 // weight.shape[1] + 1):
        weight[some] = unseen(some).to(weight)
    weight[change.ids[stored]] = change.rows[stored].to(weight)

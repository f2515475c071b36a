"""Growing arrays with a row for each id, and the index that says which row that is."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from padless._backend import native
from padless.distributed._ids import BUCKETS
from padless.distributed._memory import Growable, recycled
from padless.distributed._spec import Part

MAX_ROWS = 2**31 - 1  # the index numbers rows in 31 bits
IDS, LAST_USED, REMOVED = "ids", "last_used", "removed"  # the names in a checkpoint's files


class Rows:
    """The row of a removed id goes to the next new one, so the arrays have gaps.

    Attributes:
        index: An `IdIndex`: see csrc/tables/id_index.cpp.
        added: How many ids have been added since its owner last reset this.
    """

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self.parts, self.index, self.added = parts, native().IdIndex(), 0
        self._arrays = {name: Growable(part.row_shape, part.dtype) for name, part in parts.items()}
        self._reserved = 0

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, name: str) -> Tensor:
        return self._arrays[name].tensor

    def find(self, ids: Tensor) -> tuple[Tensor, int]:
        """The row of each id or -1, and the number of those."""
        rows = torch.empty_like(ids)
        return rows, self.index.find(ids, rows, torch.get_num_threads())

    def add(
        self,
        ids: Tensor,
        rows: Tensor,
        missing: int,
        step: int,
        initialize: Callable[[Tensor, Tensor], object] | None,
    ) -> None:
        """Fill in the `missing` rows that are -1, and call `initialize(new_rows, their_ids)`."""
        if len(self) + missing > MAX_ROWS:
            raise MemoryError(f"a shard holds at most {MAX_ROWS} rows of a table. Use more shards.")
        if len(self) + missing > self._reserved:
            self._reserve(max(len(self) + missing, self._reserved * 5 // 4, 64))
        new_rows, new_ids, before = ids.new_empty(missing), ids.new_empty(missing), len(self)
        try:
            count = self.index.add(ids, rows, new_rows, new_ids, step)
            if initialize:
                initialize(new_rows[:count], new_ids[:count])
        except BaseException:  # even after Ctrl-C, no id may have another's old row
            self.index.remove(new_rows[: len(self) - before])
            raise
        self.added += count

    def remove(self, ids: Tensor) -> int:
        """Remove those of some distinct ids that are here, and return how many that is."""
        return self.index.remove(self.find(ids)[0])

    def in_use(self, start: int, stop: int) -> Tensor:
        """The rows in a range that have an id."""
        size = max(min(stop, self.index.end()) - start, 0)
        live = torch.empty(size, dtype=torch.bool, device="cpu")
        self.index.live(start if size else 0, live)
        return live.nonzero()[:, 0] + start

    def ids_of(self, rows: Tensor) -> Tensor:
        ids = torch.empty_like(rows)
        self.index.describe(rows, ids, None)
        return ids

    def by_bucket(self, only_changed: bool) -> tuple[Tensor, Tensor]:
        """Rows in the order of their ids' buckets, and where each bucket starts among them."""
        order = recycled([len(self)], torch.int32)
        starts = torch.empty(BUCKETS + 1, dtype=torch.int64, device="cpu")
        self.index.sort_by_bucket(only_changed, order, starts)
        return order, starts

    def removed_ids(self) -> Tensor:
        """Those of the last checkpoint's ids that have been removed since."""
        ids = torch.empty(self.index.removed_count(), dtype=torch.int64, device="cpu")
        self.index.removed(ids)
        return ids

    def export(self, rows: Tensor, with_last_use: bool) -> dict[str, Tensor]:
        tensors = {IDS: torch.empty_like(rows)}
        if with_last_use:
            tensors[LAST_USED] = torch.empty_like(rows)
        self.index.describe(rows, tensors[IDS], tensors.get(LAST_USED))
        return tensors | {name: self[name].index_select(0, rows) for name in self.parts}

    def restore(self, tensors: Mapping[str, Tensor], step: int) -> None:
        """Apply what `export` and `removed_ids` gave."""
        if REMOVED in tensors:
            self.remove(tensors[REMOVED])
        rows, missing = self.find(tensors[IDS])
        self.add(tensors[IDS], rows, missing, step, None)
        self.index.touch(rows, step, tensors.get(LAST_USED))
        for name in self.parts:
            self[name].index_copy_(0, rows, tensors[name])

    def _reserve(self, rows: int) -> None:
        try:
            for array in self._arrays.values():
                array.reserve(rows)
            self._reserved = rows
        except BaseException:  # the arrays must keep one length
            for array in self._arrays.values():
                array.reserve(self._reserved)
            raise

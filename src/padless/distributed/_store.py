"""One shard's part of one table. It knows nothing of other shards, or of how ids reach it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless._backend import native
from padless.distributed._initializers import initial_scale
from padless.distributed._rows import Rows
from padless.distributed._spec import WEIGHT, Part, Spec
from padless.ops.tables import Rule, sum_by_id, update_rows

# What a lookup is for. All but the first count as a use of the rows that exist.
READ = "read"
USE = "use"  # by a frozen layer in training
PREFETCH = "prefetch"  # for training, but its rows are created only by their gradients
TRAIN = "train"

CANDIDATE_PARTS = {"count": Part((), torch.int32)}
SUMMED_COUNTERS = ("evictions", "deletions")  # the other two are the same on every shard
COUNTERS = ("steps", "clock", *SUMMED_COUNTERS)  # what a checkpoint keeps beside the rows
_ZEROS = -2  # in place of a row, this makes the kernel read zeros
_MAX_RESERVED = 2**21  # ids


class Found(NamedTuple):
    """Where some ids are.

    Attributes:
        rows: The row of each id, or -1 for the `missing`.
        absent: In a table with admission, the positions of those.
        places: The row of each of those among the candidates, or -1 for the `uncounted`.
    """

    ids: Tensor
    rows: Tensor
    missing: int
    absent: Any = None
    places: Any = None
    uncounted: int = 0


class Store:
    """Rows with their optimizer state, and the counts of the ids that wait to be admitted.

    Attributes:
        kinds: The `"rows"` and, for a table with admission, the `"candidates"`.
        steps: The updates that the table has had, on any shard.
        clock: The cluster's steps since the table was made. Last uses are in these.
    """

    def __init__(self, spec: Spec, shards: int) -> None:
        self.steps = self.clock = self.evictions = self.deletions = 0
        self.rows, self._shards = Rows(spec.parts), shards
        self.kinds = {"rows": self.rows}
        self._last: Found | None = None  # of the last use, until anything changes
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Take a definition that has the same layout."""
        self.spec, self._rule, self._parts, self._last = spec, spec.rule, spec.parts, None
        self._initializer = spec.seed, initial_scale(spec.init_std), spec.initial_values
        self.rows.index.set_ordered(spec.evicts, self.clock)
        if spec.admit_after == 1:
            self.kinds.pop("candidates", None)
        elif "candidates" not in self.kinds:
            self.kinds["candidates"] = Rows(CANDIDATE_PARTS)
            self.kinds["candidates"].index.set_ordered(True, self.clock)
        for kind, bound in spec.bounds.items():  # growing an index would make one step slow
            self.kinds[kind].index.reserve(min(bound * 5 // 4 // self._shards, _MAX_RESERVED))

    def read(self, ids: Tensor, purpose: str, name: str, out: Tensor) -> None:
        """Write one part's entry for each id to `out`."""
        found = self._find(ids, purpose in (PREFETCH, TRAIN))
        rows = found.rows
        if purpose != READ:
            if self.spec.evicts:
                self.rows.index.touch(rows, self.clock, None)
            if purpose == TRAIN and self.spec.admit_after == 1:
                self._create(ids, rows, found.missing)
                found = found._replace(missing=0)
            self._last = found
        if name != WEIGHT:
            out.fill_(self._parts[name].initial)[rows >= 0] = self.rows[name][rows[rows >= 0]]
            return
        if found.missing and (self.spec.admit_after > 1 or self.spec.padding):
            rows = self._with_zeros(found, purpose in (PREFETCH, TRAIN))
        threads = torch.get_num_threads()
        native().read_rows(self.rows[WEIGHT], rows, ids, *self._initializer, out, threads)

    def write(self, ids: Tensor, values: Tensor) -> None:
        """Set the rows of distinct ids, which admits them."""
        rows, missing = self.rows.find(ids)
        self._create(ids, rows, missing)
        self.rows.index.touch(rows, self.clock, None)
        self.rows[WEIGHT].index_copy_(0, rows, values)
        if "candidates" in self.kinds:
            self.kinds["candidates"].remove(ids)

    def delete(self, ids: Tensor) -> None:
        """Forget distinct ids."""
        self._last = None
        self.deletions += self.rows.remove(ids)
        if "candidates" in self.kinds:
            self.kinds["candidates"].remove(ids)

    def update(self, lr: float, ids: Tensor, grads: Tensor, distinct: bool, scale: float) -> None:
        """Take one step, with `scale` times the sum of each id's gradients, which it may change."""
        if self.spec.admit_after > 1 and not distinct:
            (ids, grads), distinct = sum_by_id(ids, grads), True
        found = self._find(ids, True)
        rows = found.rows
        if not (found is self._last and self.spec.evicts):  # or else the lookup has done it
            self.rows.index.touch(rows, self.clock, None)
        if found.absent is None:
            self._create(ids, rows, found.missing)
        else:
            rows, grads = self._admit(found, grads)
        if not distinct:
            rows, grads = sum_by_id(rows, grads)
        self.steps += 1
        rule = self._rule._replace(lr=lr)
        self._apply(rule, rows, grads if scale == 1 else grads.mul_(scale))
        if rule.momentum:  # which keeps every row moving, as it does in padless.optim
            self.rows.index.mark_all_changed()
            chunk = 2**20 // self.spec.dim + 1
            idle = torch.ones(self.rows.index.end(), dtype=torch.bool, device="cpu")
            idle.index_fill_(0, rows, False)
            for start in range(0, idle.shape[0], chunk):
                some = self.rows.in_use(start, start + chunk)
                some = some[idle[some]]
                self._apply(rule, some, grads.new_zeros(some.shape[0], self.spec.dim))

    def end_step(self) -> None:
        if self.spec.ttl is not None:
            expired = [
                each.index.expire(self.clock - self.spec.ttl) for each in self.kinds.values()
            ]
            self.evictions += expired[0]
        self.clock, self._last = self.clock + 1, None

    def mark_saved(self) -> None:
        self._last = None
        for rows in self.kinds.values():
            rows.index.mark_saved()

    def oldest(self, kind: str, count: int | None) -> list[Any]:
        """How many ids there are of a kind, and the `[step, ids]` of the least recently used.

        Args:
            count: How many ids those should cover; by default, more than a step usually evicts.
        """
        rows = self.kinds[kind]
        count, rows.added = 2 * rows.added + 32 if count is None else count, 0
        return [len(rows), rows.index.oldest(count)]

    def evict(self, kind: str, count: int) -> None:
        self._last = None
        self.kinds[kind].index.evict(count)
        self.evictions += count if kind == "rows" else 0

    def _find(self, ids: Tensor, trains: bool) -> Found:
        # A step mostly brings the very ids of the last lookup.
        found = self._last
        if found is None or not np.array_equal(ids.numpy(), found.ids.numpy()):
            found = Found(ids, *self.rows.find(ids))
        if trains and found.missing and self.spec.admit_after > 1 and found.absent is None:
            absent = np.flatnonzero(found.rows.numpy() < 0)
            its_ids = torch.from_numpy(ids.numpy().take(absent))
            return Found(*found[:3], absent, *self.kinds["candidates"].find(its_ids))
        return found

    def _create(self, ids: Tensor, rows: Tensor, missing: int) -> None:
        """Give initial rows to the ids whose row is -1. They start as used and changed."""
        if missing:
            self._last = None
            self.rows.add(ids, rows, missing, self.clock, self._initialize)

    def _initialize(self, rows: Tensor, ids: Tensor) -> None:
        kernels, threads = native(), torch.get_num_threads()
        kernels.initialize_rows(self.rows[WEIGHT], rows, ids, *self._initializer, threads)
        for padding in self.spec.padding:
            kernels.fill_rows(self.rows[WEIGHT], rows[ids == padding], 0.0, 1)
        for name, part in list(self._parts.items())[1:]:
            array = self.rows[name]
            kernels.fill_rows(
                array if part.row_shape else array[:, None], rows, part.initial, threads
            )

    def _with_zeros(self, found: Found, trains: bool) -> Tensor:
        """The rows, with -1 left only for the ids that read their initial row."""
        rows = found.rows.numpy()
        marked = rows + (rows >> 63 if self.spec.admit_after > 1 else 0)  # -1 becomes _ZEROS
        if trains and found.absent is not None:  # this step's gradient admits those one short
            counted, counts = self._counted(found)
            marked[found.absent[counted[counts + 1 >= self.spec.admit_after]]] = -1
        for padding in self.spec.padding:
            marked[(found.ids.numpy() == padding) & (rows < 0)] = _ZEROS
        return torch.from_numpy(marked)

    def _counted(self, found: Found) -> tuple[np.ndarray, np.ndarray]:
        """Which of the absent ids are candidates, and their counts."""
        counted = np.flatnonzero(found.places.numpy() >= 0)
        return counted, self.kinds["candidates"]["count"].numpy()[found.places.numpy()[counted]]

    def _admit(self, found: Found, grads: Tensor) -> tuple[Tensor, Tensor]:
        """Count this step for distinct ids with no row. Return the admitted rows and gradients."""
        candidates, places, self._last = self.kinds["candidates"], found.places, None
        counted, counts = self._counted(found)
        candidates["count"].numpy()[places.numpy()[counted]] = counts + 1
        due = counted[counts + 1 >= self.spec.admit_after]
        rows = found.rows.numpy()
        rows += rows >> 63
        rows[found.absent[due]] = -1
        self._create(found.ids, found.rows, len(due))
        candidates.index.remove(torch.from_numpy(places.numpy()[due]))
        places.numpy()[due] = _ZEROS
        candidates.index.touch(places, self.clock, None)
        its_ids = torch.from_numpy(found.ids.numpy().take(found.absent))
        candidates.add(its_ids, places, found.uncounted, self.clock, self._count_once)
        kept = torch.from_numpy(np.flatnonzero(rows >= 0))
        return found.rows.index_select(0, kept), grads.index_select(0, kept)

    def _count_once(self, places: Tensor, _: Tensor) -> None:
        self.kinds["candidates"]["count"].numpy()[places.numpy()] = 1

    def _apply(self, rule: Rule, rows: Tensor, grads: Tensor) -> None:
        parts = {name: self.rows[name] for name in self._parts}
        table = parts.pop(WEIGHT)
        # A row's place depends on the number of shards, so its id seeds its stochastic rounding.
        keys = self.rows.ids_of(rows) if table.element_size() == 2 else None
        update_rows(rule, self.steps, table, parts, rows, grads, keys=keys)

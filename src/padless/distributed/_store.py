"""One shard's part of one table. It knows nothing of other shards, or of how ids reach it."""

from typing import Any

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
        self._last: tuple[Tensor, Tensor, int] | None = None  # a lookup's ids, and their `find`
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Take a definition that has the same layout."""
        self.spec, self._rule, self._parts = spec, spec.rule, spec.parts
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
        rows, missing = self._find(ids)
        if purpose != READ:
            if missing and purpose == TRAIN and self.spec.admit_after == 1:
                missing = self._create(ids, rows, missing)
            if self.spec.evicts:
                self.rows.index.touch(rows, self.clock, None)
            self._last = ids, rows, missing
        if name != WEIGHT:
            out.fill_(self._parts[name].initial)[rows >= 0] = self.rows[name][rows[rows >= 0]]
            return
        if missing and (self.spec.admit_after > 1 or self.spec.padding):
            rows = self._with_zeros(ids, rows, purpose in (PREFETCH, TRAIN))
        threads = torch.get_num_threads()
        native().read_rows(self.rows[WEIGHT], rows, ids, *self._initializer, out, threads)

    def write(self, ids: Tensor, values: Tensor) -> None:
        """Set the rows of distinct ids, which admits them."""
        rows, missing = self._find(ids)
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
        if self.spec.admit_after > 1:
            rows, grads = self._admit(*((ids, grads) if distinct else sum_by_id(ids, grads)))
        else:
            rows, missing = self._find(ids)
            self._create(ids, rows, missing)
            if not distinct:
                rows, grads = sum_by_id(rows, grads)
        self.steps += 1
        self.rows.index.touch(rows, self.clock, None)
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
            self._last = None
        self.clock += 1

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

    def _find(self, ids: Tensor) -> tuple[Tensor, int]:
        # A step mostly brings the very ids of the last lookup.
        if self._last and np.array_equal(ids.numpy(), self._last[0].numpy()):
            return self._last[1:]
        return self.rows.find(ids)

    def _create(self, ids: Tensor, rows: Tensor, missing: int) -> int:
        """Give initial rows to the ids whose row is -1. Return how many are then missing: none."""
        if missing:
            self._last = None
            self.rows.add(ids, rows, missing, self.clock, self._initialize)
        return 0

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

    def _with_zeros(self, ids: Tensor, rows: Tensor, trains: bool) -> Tensor:
        """`rows`, with -1 left only for the ids that read their initial row."""
        marked = rows.numpy().copy()
        absent = np.flatnonzero(marked < 0)
        its_ids = ids.numpy()[absent]
        if self.spec.admit_after > 1:
            marked[absent] = _ZEROS
            candidates = self.kinds["candidates"]
            if trains and len(candidates):  # this step's gradient will admit those one short
                places = candidates.find(torch.from_numpy(its_ids))[0].numpy()
                due = candidates["count"].numpy()[places] >= self.spec.admit_after - 1
                marked[absent[due & (places >= 0)]] = -1
        for padding in self.spec.padding:
            marked[absent[its_ids == padding]] = _ZEROS
        return torch.from_numpy(marked)

    def _admit(self, ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
        """Count this step for distinct ids with no row. Return the admitted rows and gradients."""
        rows, missing = self._find(ids)
        if not missing:
            return rows, grads
        candidates, self._last = self.kinds["candidates"], None
        absent = np.flatnonzero(rows.numpy() < 0)
        its_ids = torch.from_numpy(ids.numpy()[absent])
        places, unseen = candidates.find(its_ids)
        candidates.add(its_ids, places, unseen, self.clock, self._zero_counts)
        candidates.index.touch(places, self.clock, None)
        all_counts = candidates["count"].numpy()
        counts = all_counts[places.numpy()] = all_counts[places.numpy()] + 1
        due = np.flatnonzero(counts >= self.spec.admit_after)
        rows.numpy()[absent] = _ZEROS
        rows.numpy()[absent[due]] = -1
        self._create(ids, rows, len(due))
        candidates.index.remove(torch.from_numpy(places.numpy()[due]))
        kept = torch.from_numpy(np.flatnonzero(rows.numpy() >= 0))
        return rows.index_select(0, kept), grads.index_select(0, kept)

    def _zero_counts(self, places: Tensor, _: Tensor) -> None:
        self.kinds["candidates"]["count"].numpy()[places.numpy()] = 0

    def _apply(self, rule: Rule, rows: Tensor, grads: Tensor) -> None:
        parts = {name: self.rows[name] for name in self._parts}
        table = parts.pop(WEIGHT)
        # A row's place depends on the number of shards, so its id seeds its stochastic rounding.
        keys = self.rows.ids_of(rows) if table.element_size() == 2 else None
        update_rows(rule, self.steps, table, parts, rows, grads, keys=keys)

"""One shard's rows of one table. It knows nothing of other shards, or of how ids reach it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from padless._backend import native
from padless._core.memory import prefer_huge_pages
from padless.distributed._ids import initial_scale
from padless.distributed._memory import Growable
from padless.distributed._spec import WEIGHT, Spec
from padless.ops.tables import Rule, sum_by_id, update_rows

MOST_ROWS = 2**31 - 1  # the index numbers rows in 32 bits


class Store:
    """Rows in the order that they were created, their optimizer state, and an index of their ids.

    Attributes:
        steps: The updates that the table has had, on any shard.
    """

    def __init__(self, spec: Spec, steps: int = 0) -> None:
        self.spec, self.steps, self.parts = spec, steps, spec.parts
        self._arrays = {name: Growable(*part) for name, part in self.parts.items()}
        self._ids = Growable((), torch.int64)
        self._slots = torch.zeros(16, dtype=torch.int32, device="cpu")
        self._size = 0
        self._last: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return self._size

    @property
    def ids(self) -> Tensor:
        """The id of each row."""
        return self._ids.view(self._size)

    def part(self, name: str) -> Tensor:
        return self._arrays[name].view(self._size)

    def find(self, ids: Tensor, create: bool) -> Tensor:
        """The row of each id. One that has none is given its initial row, or else gets -1."""
        # A step mostly brings the very ids of the last lookup.
        if self._last and np.array_equal(ids.numpy(), self._last[0].numpy()):
            return self._last[1]
        start = self._size
        rows = self._find(ids, create)
        self._last = (ids, rows) if create else self._last
        if self._size > start:
            self._read(None, self.ids[start:], self.part(WEIGHT)[start:])
            for name in self.parts.keys() - {WEIGHT}:
                self.part(name)[start:] = self._initial_state
        return rows

    def read(self, ids: Tensor, create: bool, name: str, out: Tensor) -> None:
        """Write one part's entry for each id to `out`. An id with no row has the initial entry."""
        rows = self.find(ids, create)
        if name == WEIGHT:
            self._read(rows, ids, out)
        else:
            out.fill_(self._initial_state)[rows >= 0] = self.part(name)[rows[rows >= 0]]

    def write(self, ids: Tensor, values: Tensor) -> None:
        """Set the rows of distinct ids."""
        rows = self.find(ids, True)
        self.part(WEIGHT).index_copy_(0, rows, values)

    def extend(self, ids: Tensor, parts: Mapping[str, Tensor]) -> None:
        """Add rows with all their state. If an id is not new, the store is of no further use."""
        start = self._size
        self._find(ids, True)
        if self._size != start + ids.shape[0]:
            raise ValueError("an id has two rows")
        for name in self.parts:
            self.part(name)[start:] = parts[name]

    def update(self, rule: Rule, ids: Tensor, grads: Tensor, distinct: bool, scale: float) -> None:
        """Take one step, with `scale` times the sum of each id's gradients, which it may change."""
        rows = self.find(ids, True)
        if not distinct:
            rows, grads = sum_by_id(rows, grads)
        self.steps += 1
        self._apply(rule, rows, grads if scale == 1 else grads.mul_(scale))
        if rule.momentum:  # which keeps every row moving, as it does in padless.optim
            idle = torch.ones(self._size, dtype=torch.bool, device="cpu").index_fill_(0, rows, 0)
            for some in idle.nonzero()[:, 0].split(2**20 // self.spec.dim + 1):
                self._apply(rule, some, grads.new_zeros(some.shape[0], self.spec.dim))

    def reserve(self, rows: int) -> None:
        """Make room for this many rows in all. If that fails, nothing has changed."""
        if rows > MOST_ROWS:
            raise MemoryError(
                f"table {self.spec.name!r}: a shard holds at most {MOST_ROWS} rows. Use more."
            )
        for array in (self._ids, *self._arrays.values()):
            array.reserve(rows)
        if 4 * rows > 3 * self._slots.shape[0]:
            slots = prefer_huge_pages(self._slots.new_empty(2 * rows)).zero_()
            native().add_rows(slots, self.ids, 0, self.ids, None)
            self._slots = slots

    @property
    def _initial_state(self) -> float:
        return self.spec.options.get("initial_accumulator_value", 0.0)

    def _find(self, ids: Tensor, create: bool) -> Tensor:
        rows, kernels = torch.empty_like(ids), native()
        missing = kernels.find_rows(self._slots, self.ids, ids, rows, torch.get_num_threads())
        if missing and create:
            self.reserve(self._size + missing)
            room = self._ids.view(self._size + missing)
            self._size = kernels.add_rows(self._slots, room, self._size, ids, rows)
        return rows

    def _read(self, rows: Tensor | None, ids: Tensor, out: Tensor) -> None:
        seed, scale = self.spec.seed, initial_scale(self.spec.init_std)
        native().read_rows(self.part(WEIGHT), rows, ids, seed, scale, out, torch.get_num_threads())

    def _apply(self, rule: Rule, rows: Tensor, grads: Tensor) -> None:
        parts = {name: self.part(name) for name in self.parts}
        table = parts.pop(WEIGHT)
        # A row's place depends on the number of shards, so its id seeds its rounding to 16 bits.
        keys = self.ids[rows] if table.element_size() == 2 else None
        update_rows(rule, self.steps, table, parts, rows, grads, keys=keys)

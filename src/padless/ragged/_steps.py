"""The methods of a Ragged that work with each item's place in its row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from padless._core.checks import (
    Integers,
    as_integers,
    check_fill,
    check_integer,
    check_probability,
    differ,
    is_integer,
)
from padless.ops import segments
from padless.ragged import _indexing, _ragged


class Steps:
    """With two levels these work along the outer one. For the inner, use `batch.values`."""

    __slots__ = ()

    def positions(self: Any) -> _ragged.Ragged:
        """Each item's place in its row, from 0, as int64.

        Example:
            >>> from padless import Ragged
            >>> Ragged.from_list([[7, 8, 9], [], [5]]).positions().tolist()
            [[0, 1, 2], [], [0]]
        """
        op = "Ragged.positions"
        count = _ragged.count_items(op, self.values)
        return self.with_values(segments.steps_in_rows(self._rechecked(op)[0], count))

    def row_ids(self: Any) -> _ragged.Ragged:
        """For each item, the number of its row, as int64."""
        op = "Ragged.row_ids"
        count = _ragged.count_items(op, self.values)
        return self.with_values(segments.row_ids(self._rechecked(op)[0], count))

    def shift(self: Any, steps: int = 1, fill: float = 0) -> _ragged.Ragged:
        """Move each row's items `steps` later, or earlier if negative. The lengths stay.

        Example:
            >>> from padless import Ragged
            >>> Ragged.from_list([[7, 8, 9], [], [5]]).shift(fill=-1).tolist()
            [[-1, 7, 8], [], [-1]]
        """
        op = "Ragged.shift"
        values, steps = (
            self._tensor_values(op),
            _indexing.bounded(check_integer(op, "steps", steps)),
        )
        check_fill(op, "fill", fill, values.dtype)
        rows, places = _coordinates(op, self)
        source = places - steps
        inside = (source >= 0) & (source < self.lengths.index_select(0, rows))
        total = values.shape[0]
        index = torch.where(inside, torch.arange(total, device=self.device) - steps, total)
        filled = torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])
        return self.with_values(segments.select_items(filled, index))

    def slice(
        self: Any, start: int | Integers | None = None, stop: int | Integers | None = None
    ) -> _ragged.Ragged:
        """`row[start:stop]` of each row. Either bound may be `B` integers, one for each row.

        Example:
            >>> from padless import Ragged
            >>> Ragged.from_list([[7, 8, 9], [4, 5]]).slice([1, 0], -1).tolist()
            [[8], [4]]
        """
        op = "Ragged.slice"
        bounds = [_bound(op, name, each, self) for name, each in (("start", start), ("stop", stop))]
        return _indexing.slice_items(op, self, *bounds)[0]

    def windows(self: Any, size: int, step: int = 1) -> _ragged.Ragged:
        """Each row's whole windows of `size` items, `step` apart: `[B, ragged, size, ...]`.

        Example:
            >>> from padless import Ragged
            >>> Ragged.from_list([[7, 8, 9], [5]]).windows(2).tolist()
            [[[7, 8], [8, 9]], []]
        """
        op = "Ragged.windows"
        values = self._tensor_values(op)
        size, step = check_integer(op, "size", size, 1), check_integer(op, "step", step, 1)
        offsets, _ = self._rechecked(op)
        counts = (segments.lengths_of(offsets) - size + step).clamp(min=0) // step
        firsts, new_offsets, longest = _indexing.run_index(offsets[:-1], counts, step, values)
        index = (firsts[:, None] + torch.arange(size, device=self.device)).flatten()
        windows = segments.select_items(values, index).unflatten(0, (firsts.shape[0], size))
        return _ragged.Ragged._trusted(windows, new_offsets, longest)

    def row_dropout(self: Any, p: float = 0.5, training: bool = True) -> _ragged.Ragged:
        """Dropout with one mask over the features for all the items of a row (locked dropout)."""
        op = "Ragged.row_dropout"
        check_probability(op, "p", p)
        if not self.dtype.is_floating_point:
            raise TypeError(f"{op}: the values must be floating point, got {self.dtype}.")
        if not training or p == 0:
            return self
        self._rechecked(op)
        ones = self.flat_values.new_ones([1 if size is None else size for size in self.shape])
        masks = torch.nn.functional.dropout(ones, p)
        return torch.where(masks == 0, 0, self * masks)  # type: ignore[return-value]


def _coordinates(op: str, batch: Any) -> tuple[Tensor, Tensor]:
    return segments.coordinates(batch._rechecked(op)[0], _ragged.count_items(op, batch.values))


def _bound(op: str, name: str, bound: Any, batch: Any) -> Any:
    if bound is None or (not getattr(bound, "ndim", 0) and is_integer(bound)):
        return bound
    bounds = as_integers(op, name, bound)
    if differ(bounds.shape[0], batch.shape[0]):
        raise ValueError(
            f"{op}: {name} must be an integer, or one for each of the {batch.shape[0]} rows, "
            f"got {bounds.shape[0]}."
        )
    return segments.to_device(bounds, batch.device)

"""One raw feature in a single form, whatever container it came in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless._core.checks import first_true
from padless.columns._arguments import WrongTypeError
from padless.ops.segments import checked_offsets, row_ids, running_sum
from padless.ragged import Ragged


@dataclass(frozen=True)
class Feature:
    """`N` items, and how they are grouped into `B` rows.

    Attributes:
        key: Its name in the batch.
        values: `[N]` numbers as a tensor, or strings as an Arrow array of (large) binary.
        levels: The offsets of each level of lists, outermost first. A single value is a list of 1.
        shape: The shape of a row, if the feature is dense. None if it is list-valued.
        present: `[N]` bool, false at a null, where `values` holds 0 or `""`. None if all are true.
    """

    key: str
    values: Any
    levels: tuple[Tensor, ...]
    shape: tuple[int, ...] | None
    present: Tensor | None = None

    @property
    def rows(self) -> int:
        return self.levels[0].shape[0] - 1

    @property
    def is_text(self) -> bool:
        return not isinstance(self.values, Tensor)

    @property
    def row_starts(self) -> Tensor:
        """`[B + 1]`: where each row begins among the items."""
        starts = self.levels[0]
        for offsets in self.levels[1:]:
            starts = offsets[starts]
        return starts

    def describe(self, chosen: Tensor | None) -> str:
        """Name the first of the chosen items, and its row."""
        item = 0 if chosen is None else first_true(chosen)
        value = self.values[item]
        value = value.as_py().decode(errors="replace") if self.is_text else value.item()
        return f"row {row_of(self.row_starts, item)} of feature {self.key!r} holds {value!r:.80}"

    def without(self, absent: Tensor) -> Feature:
        """The same, with more items marked as absent."""
        if not absent.any():
            return self
        return replace(self, present=~absent if self.present is None else self.present & ~absent)

    def without_padding(self) -> Feature:
        """In a dense feature, `""` and -1 stand for no value."""
        if self.shape is None:
            return self
        if not self.is_text:
            return self.without(self.values == -1)
        bounds = string_bounds(self.values)
        empty = bounds[1:] == bounds[:-1]
        return self.without(torch.from_numpy(empty)) if np.count_nonzero(empty) else self

    def as_text(self, op: str) -> Feature:
        if self.is_text:
            return self
        self._check_no_values(op, "strings", " Give the column an integer dtype.")
        return replace(self, values=pa.repeat(pa.scalar(b""), len(self.values)))

    def as_numbers(self, op: str) -> Feature:
        if not self.is_text:
            return self
        self._check_no_values(op, "numbers")
        return replace(self, values=torch.zeros(len(self.values), dtype=torch.int64))

    def as_integers(self, op: str, truncate: bool = False) -> Feature:
        """As int64. Floats are taken for integers with gaps, so NaN is a null."""
        if self.is_text:
            self._check_no_values(op, "integers")
        feature = self.as_numbers(op)
        values = feature.values.detach()
        if values.is_floating_point():
            feature = feature.without(values.isnan())
            values = values.masked_fill(values.isnan(), 0)
            if not truncate and (fractions := values != values.trunc()).any():
                raise WrongTypeError(f"{op}: expected integers, but {self.describe(fractions)}.")
            exact = 2 / torch.finfo(values.dtype).eps
            if (rounded := values.abs() >= exact).any():
                raise ValueError(
                    f"{op}: {self.describe(rounded)}, which is too large to be exact as "
                    f"{values.dtype}. Keep ids as integers; pandas allows gaps in dtype 'Int64'."
                )
        elif values.dtype == torch.uint64 and (wrapped := values.view(torch.int64) < 0).any():
            raise ValueError(f"{op}: ids must fit in int64, but {self.describe(wrapped)}.")
        return replace(feature, values=values.long())

    def as_bags(self, op: str, values: Tensor) -> Ragged:
        """`values`, which has one entry for each item, in rows that leave out the absent."""
        if len(self.levels) > 1:
            raise ValueError(
                f"{op}: a row of feature {self.key!r} must be a value or a list of values, but it "
                f"has {len(self.levels)} dimensions. Only sequence columns take more."
            )
        return select(Ragged._trusted(values, self.levels[0].to(values.device)), self.present)

    def _check_no_values(self, op: str, expected: str, advice: str = "") -> None:
        """A feature that is all nulls has no type to speak of."""
        feature = self if self.is_text else self.without(self.values != self.values)
        if len(self.values) and (feature.present is None or feature.present.any()):
            found = self.describe(feature.present)
            raise WrongTypeError(f"{op}: expected {expected}, but {found}.{advice}")


def string_bounds(strings: Any) -> NDArray[Any]:
    """`[N + 1]`: where each entry of an Arrow binary array starts among its bytes."""
    if not len(strings):
        return np.zeros(1, np.int64)
    size = 8 if pa.types.is_large_binary(strings.type) else 4
    return np.frombuffer(strings.buffers()[1], f"i{size}", len(strings) + 1, strings.offset * size)


def row_of(offsets: Tensor, item: int) -> int:
    return int(torch.searchsorted(offsets, item, right=True)) - 1


def owners(offsets: Tensor, total: int) -> Tensor:
    """`[total]`: the row that each item is in."""
    return row_ids(checked_offsets("columns", offsets, total)[0], total)


def select(batch: Ragged, keep: Tensor | None) -> Ragged:
    """The items of a batch of one level where `keep` is true; all of them if it is None."""
    if keep is None:
        return batch
    keep = keep.to(batch.device)
    return Ragged._trusted(batch.values[keep], running_sum(keep)[batch.offsets])


def nest(values: Any, levels: tuple[Tensor, ...]) -> Any:
    for offsets in reversed(levels):
        values = Ragged._trusted(values, offsets)
    return values

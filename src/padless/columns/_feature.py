"""One raw feature in a single form, whatever container it came in."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless import _torch
from padless._core.checks import first_true
from padless.columns._arguments import WrongTypeError
from padless.columns._rounding import to_floats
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
        wrapped: `[N]` bool, true at an integer of 2^63 or more, whose 64 bits `values` holds.
        decimals: If the feature is decimal, the exact numbers as an Arrow array.
    """

    key: str
    values: Any
    levels: tuple[Tensor, ...]
    shape: tuple[int, ...] | None
    present: Tensor | None = None
    wrapped: Tensor | None = None
    decimals: Any = None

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
        if self.is_text:
            value = repr(self.values[item].as_py().decode(errors="replace"))
        elif self.decimals is not None:
            value = str(self.decimals[item].as_py())
        else:
            wrapped = self.wrapped is not None and bool(self.wrapped[item])
            value = str(self.values[item].item() + (2**64 if wrapped else 0))
        return f"row {row_of(self.row_starts, item)} of feature {self.key!r} holds {value:.80}"

    def without(self, absent: Tensor) -> Feature:
        """The same, with more items marked as absent."""
        if not torch.compiler.is_compiling() and not absent.any():
            return self
        return replace(self, present=~absent if self.present is None else self.present & ~absent)

    def without_padding(self) -> Feature:
        """In a dense feature, `""` and -1 stand for no value."""
        if self.shape is None:
            return self
        if not self.is_text:
            padding = self.values == -1
            return self.without(padding if self.wrapped is None else padding & ~self.wrapped)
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

    def with_whole_decimals(self, op: str) -> Feature:
        """Decimals that have no digits after the point as integers, if they fit in 64 bits."""
        if self.decimals is not None and self.decimals.type.scale <= 0:
            with suppress(WrongTypeError):
                return self._integers_of_decimals(op, False)
        return self

    def as_wide_numbers(self, op: str) -> Feature:
        """Floats as they are, and integers as int64, in which a normaliser's sums do not wrap."""
        feature = self.as_numbers(op).with_whole_decimals(op)
        values, wrapped = feature.values, feature.wrapped
        if wrapped is not None and (torch.compiler.is_compiling() or wrapped.any()):
            small = to_floats(op, values.masked_fill(wrapped, 0), torch.float64)
            values = torch.where(wrapped, values.double() + 2.0**64, small)
        elif values.is_floating_point() or values.dtype == torch.int64:
            return feature
        return replace(feature, values=values if values.is_floating_point() else values.long())

    def as_integers(self, op: str, truncate: bool = False) -> Feature:
        """As int64. Floats are taken for integers with gaps, so NaN is a null."""
        if self.is_text:
            self._check_no_values(op, "integers")
        if self.decimals is not None:
            return self._integers_of_decimals(op, truncate)
        feature = self.as_numbers(op)
        if feature.values.dtype == torch.int64:
            return feature
        values = feature.values.detach()
        if values.is_floating_point():
            if torch.compiler.is_compiling():
                raise WrongTypeError(
                    f"{op}: to be exported, feature {self.key!r} must be an integer tensor, got "
                    f"{values.dtype}."
                )
            feature = feature.without(values.isnan())
            if feature.present is not None:
                values = values.masked_fill(~feature.present, 0)
            if not truncate and (fractions := values != values.trunc()).any():
                raise WrongTypeError(f"{op}: expected integers, but {self.describe(fractions)}.")
            exact = 2 / torch.finfo(values.dtype).eps
            if (rounded := values.abs() >= exact).any():
                raise ValueError(
                    f"{op}: {self.describe(rounded)}, which is too large to be exact as "
                    f"{values.dtype}. Keep ids as integers; pandas allows gaps in dtype 'Int64'."
                )
        return replace(feature, values=values.long())

    def _integers_of_decimals(self, op: str, truncate: bool) -> Feature:
        with suppress(pa.ArrowException):  # the cast refuses a fraction or an overflow
            values = to_tensor(self.decimals.cast(pa.int64()).fill_null(0))
            return replace(self, values=values, decimals=None)
        numbers = np.array([number or 0 for number in self.decimals.to_pylist()], object)
        whole = np.array([int(number) for number in numbers], object)
        for bad, rule in (
            ((whole != numbers) & (not truncate), "expected integers"),
            ((whole < -(2**63)) | (whole >= 2**64), "an id must be a uint64 or fit in int64"),
        ):
            if bad.any():
                raise WrongTypeError(f"{op}: {rule}, but {self.describe(torch.from_numpy(bad))}.")
        bits = torch.from_numpy((whole % 2**64).astype(np.uint64).view(np.int64))
        return replace(self, values=bits, wrapped=torch.from_numpy(whole >= 2**63), decimals=None)

    def as_bags(self, op: str, values: Tensor) -> Ragged:
        """`values`, which has one entry for each item, in rows that leave out the absent."""
        if len(self.levels) > 1:
            raise ValueError(
                f"{op}: a row of feature {self.key!r} must be a value or a list of values, but it "
                f"has {len(self.levels)} dimensions. Only sequence columns take more."
            )
        return select(Ragged._trusted(values, self.levels[0].to(values.device)), self.present)

    def _check_no_values(self, op: str, expected: str, advice: str = "") -> None:
        """Raise unless every item is null, in which case the type does not matter."""
        feature = self if self.is_text else self.without(self.values.isnan())
        if len(self.values) and (feature.present is None or feature.present.any()):
            found = self.describe(feature.present)
            raise WrongTypeError(f"{op}: expected {expected}, but {found}.{advice}")


def to_tensor(array: Any) -> Tensor:
    """A copy of an Arrow array of numbers, whose own memory is read-only."""
    return torch.from_numpy(np.array(array.to_numpy(zero_copy_only=False)))


def string_bounds(strings: Any) -> NDArray[Any]:
    """`[N + 1]`: where each entry of an Arrow binary array starts among its bytes."""
    if not len(strings):
        return np.zeros(1, np.int64)
    size = 8 if pa.types.is_large_binary(strings.type) else 4
    return np.frombuffer(strings.buffers()[1], f"i{size}", len(strings) + 1, strings.offset * size)


def row_of(offsets: Tensor, item: int) -> int:
    return int(torch.searchsorted(offsets, item, right=True)) - 1


def checked_row_ids(offsets: Tensor, total: int) -> Tensor:
    """`[total]`: the row that each item is in."""
    return row_ids(checked_offsets("columns", offsets, total)[0], total)


def total_of(offsets: Tensor) -> Any:
    """The last offset, in a form that a traced graph can use as a size."""
    total = offsets[-1].item()
    _torch.check(total >= 0)
    return total


def select(batch: Ragged, keep: Tensor | None) -> Ragged:
    """The items of a batch of one level where `keep` is true; all of them if it is None."""
    if keep is None:
        return batch
    keep = keep.to(batch.device)
    return Ragged._trusted(batch.values[keep], running_sum(keep.long())[batch.offsets])


def nest(values: Any, levels: tuple[Tensor, ...]) -> Any:
    for offsets in reversed(levels):
        values = Ragged._trusted(values, offsets)
    return values

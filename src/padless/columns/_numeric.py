"""Columns of numbers: as they are, or sorted into buckets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless._core.checks import first_true
from padless.columns._arguments import (
    WrongTypeError,
    check_function,
    check_shape,
    dtype_kind,
    keyed_op,
)
from padless.columns._base import BuiltIn, DenseColumn
from padless.columns._categorical import BuiltInCategorical
from padless.columns._feature import Feature, row_of, select
from padless.columns._features import Features, check_same_rows
from padless.columns._indicator import count_ids
from padless.columns._state import State
from padless.ragged import Ragged

Normalizer = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Numbers(BuiltIn, DenseColumn):
    """What the plain and the sequence column of numbers have in common."""

    key: str
    shape: tuple[int, ...]
    default_value: tuple[float, ...] | None  # one for each element
    normalizer_fn: Normalizer | None = field(repr=False)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.key

    @property
    def width(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def inputs(self) -> list[Any]:
        return []

    def _values(self, features: Features) -> Any:
        """The numbers before they are normalised, which is how an encoded batch holds them."""
        return features._once(self, "values", lambda: self._transform(features))

    def _transform(self, features: Features) -> Any:
        raise NotImplementedError

    def _normalized(self, values: Tensor) -> Tensor:
        """`[M, width]` from `[M, width]`."""
        if self.normalizer_fn is None:
            return values
        result = torch.as_tensor(self.normalizer_fn(values.reshape(-1, *(self.shape or (1,)))))
        if result.numel() != values.numel():
            raise ValueError(
                f"column {self.key!r}: normalizer_fn must keep the shape "
                f"{[values.shape[0], *self.shape]}, but it returned {list(result.shape)}."
            )
        return result.reshape(values.shape)

    def _filled(self, values: Tensor, present: Tensor | None) -> Tensor:
        """`[M, width]` values, with the default wherever `present` is false."""
        if present is None or self.default_value is None:
            return values
        whole = all(float(value).is_integer() for value in self.default_value)
        dtype = values.dtype if values.is_floating_point() else torch.int64 if whole else None
        default = torch.tensor(self.default_value, dtype=dtype, device=values.device)
        return torch.where(present, values, default)


def widened(values: Tensor) -> Tensor:
    """Floats as they are, and the rest as int64, in which a normaliser's sums do not wrap."""
    if values.dtype == torch.uint64:
        return values.double()
    return values if values.is_floating_point() else values.long()


@dataclass(frozen=True)
class NumericColumn(Numbers):
    """See `numeric_column`."""

    _type = "numeric_column"

    @classmethod
    def get_dense_tensors(
        cls, columns: Sequence[NumericColumn], features: Features, state: State
    ) -> Tensor:
        blocks = [column._block(features) for column in columns]
        for column, block in zip(columns, blocks, strict=True):
            check_same_rows(column, block, columns[0], blocks[0])
        return torch.cat([block.to(state.dtype) for block in blocks], dim=1)

    def _block(self, features: Features) -> Tensor:
        values = features._placed(self._values(features))
        if isinstance(values, Ragged):  # encoded rows, put together again by `collate`
            values = values.values.view(-1, self.width)
        return self._normalized(values)

    def _transform(self, features: Features) -> Tensor:
        values, present = self._read(features)
        if present is not None:
            raise ValueError(
                f"column {self.key!r}: row {first_true(~present.all(1))} has a missing value. "
                "Fill it, or give the column a default_value."
            )
        return values

    def _read(self, features: Features) -> tuple[Tensor, Tensor | None]:
        """`[B, width]` values, and which are present if any is not and has no default."""
        op = f"column {self.key!r}"
        feature = features._feature(op, self.key).as_numbers(op)
        values, present, size = widened(feature.values), feature.present, (feature.rows, self.width)
        if feature.shape is None or math.prod(feature.shape) != self.width:
            values, present = self._spread(op, feature, values)
        values = values.reshape(size)
        if present is None or present.all():
            return values, None
        present = present.reshape(size)
        return self._filled(values, present), present if self.default_value is None else None

    def _spread(self, op: str, feature: Feature, values: Tensor) -> tuple[Tensor, Tensor]:
        """The same from lists, each of which must be full, empty or null."""
        counts = feature.row_starts.diff()
        full = counts == self.width
        present = torch.ones_like(values, dtype=torch.bool)
        present = present if feature.present is None else feature.present
        stray = present & ~full.repeat_interleave(counts)
        if stray.any():
            row = row_of(feature.row_starts, first_true(stray))
            raise ValueError(
                f"{op}: shape {list(self.shape)} needs {self.width} number(s) in each row, but "
                f"row {row} has {int(counts[row])}."
            )
        slots, items = full.repeat_interleave(self.width), full.repeat_interleave(counts)
        spread = values.new_zeros(slots.shape).masked_scatter(slots, values[items])
        return spread, slots.masked_scatter(slots, present[items])


@dataclass(frozen=True)
class BucketizedColumn(BuiltInCategorical, DenseColumn):
    """See `bucketized_column`."""

    _type = "bucketized_column"

    source_column: NumericColumn
    boundaries: tuple[float, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.source_column.name}_bucketized"

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return (len(self.boundaries) + 1) * self.source_column.width

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.num_buckets

    @property
    def inputs(self) -> list[Any]:
        return [self]

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self.source_column.normalizer_fn is not None:
            config["normalized_samples"] = self._normalized_samples()
        return config

    def get_dense_tensor(self, features: Features, state: State) -> Tensor:
        return count_ids([self], [self], features, state)

    def _transform(self, features: Features) -> Ragged:
        values, present = self.source_column._read(features)
        ids = self._bucketize(values)
        offsets = torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
        keep = None if present is None else present.flatten()
        return select(Ragged._trusted(ids.flatten(), offsets), keep)

    def _bucketize(self, values: Tensor) -> Tensor:
        values = self.source_column._normalized(values).detach().float().contiguous()
        boundaries = torch.tensor(self.boundaries, dtype=torch.float32, device=values.device)
        firsts = torch.arange(values.shape[1], device=values.device) * (len(self.boundaries) + 1)
        return torch.bucketize(values, boundaries, right=True) + firsts

    def _normalized_samples(self) -> list[str] | None:
        """What the normaliser makes of fixed numbers. They stand for it, since it is code."""
        source = self.source_column
        sizes = [1.3 * 3.0**power for power in range(-8, 20)]
        samples = torch.tensor([0, *sizes, *(-size for size in sizes)], device="cpu").float()
        try:
            results = source._normalized(samples[:, None].repeat(1, source.width)).double()
        except Exception:  # it may accept only some values, dtypes or devices
            return None
        mixed = results.cpu() @ torch.arange(1, source.width + 1, device="cpu").double()
        return [f"{value:.7g}" for value in mixed.tolist()]


def number_arguments(
    op: str, shape: Any, default_value: Any, dtype: Any, normalizer_fn: Normalizer | None
) -> tuple[tuple[int, ...], tuple[float, ...] | None, Normalizer | None]:
    sizes = check_shape(op, shape)
    dtype_kind(op, dtype, "float", "integer")
    defaults = None
    if default_value is not None:
        given = _as_floats(op, "default_value", default_value)
        if given.dim() and given.numel() != math.prod(sizes):
            raise ValueError(
                f"{op}: default_value must be a number or have shape {list(sizes)}, got "
                f"{default_value!r:.80}."
            )
        defaults = tuple(given.flatten().expand(math.prod(sizes)).tolist())
    return sizes, defaults, check_function(op, "normalizer_fn", normalizer_fn)


def _as_floats(op: str, name: str, data: Any) -> Tensor:
    try:
        return torch.tensor(np.array(data, dtype=np.float64), device="cpu")
    except (TypeError, ValueError):
        raise WrongTypeError(f"{op}: {name} must hold numbers, got {data!r:.80}.") from None


def numeric_column(
    key: str,
    shape: int | Sequence[int] = (1,),
    default_value: Any = None,
    dtype: Any = torch.float32,
    normalizer_fn: Normalizer | None = None,
) -> NumericColumn:
    """Numbers, flattened to `prod(shape)` for each example.

    Args:
        default_value: A number, or an array of `shape`, that replaces nulls before
            `normalizer_fn`. Without it a null is an error.
        dtype: Any numeric dtype. It has no effect: the result has the layer's.
        normalizer_fn: Maps a `[B, *shape]` tensor of the feature's dtype to one of the same shape.
    """
    op = keyed_op("numeric_column", key)
    return NumericColumn(key, *number_arguments(op, shape, default_value, dtype, normalizer_fn))


def bucketized_column(source_column: NumericColumn, boundaries: Any) -> BucketizedColumn:
    """The bucket that each number falls in: an id for other columns, or one-hot in a layer.

    Args:
        source_column: A numeric column of one dimension. Each element has buckets of its own.
        boundaries: Rising numbers. A bucket includes its lower boundary, compared in float32.

    Example:
        >>> age = bucketized_column(numeric_column("age"), [18, 65])
        >>> age.ids({"age": [17, 18, 70]}).tolist()
        [[0], [1], [2]]
    """
    if not isinstance(source_column, NumericColumn):
        raise WrongTypeError(
            f"bucketized_column: source_column must be a numeric_column, got {source_column!r:.80}."
        )
    op = f"bucketized_column({source_column.name!r})"
    if len(source_column.shape) > 1:
        raise ValueError(
            f"{op}: source_column must have one dimension, got shape {list(source_column.shape)}."
        )
    given = _as_floats(op, "boundaries", boundaries)
    edges = tuple(given.flatten().tolist())
    rising = all(low < high for low, high in pairwise(edges)) and not given.isnan().any()
    if given.dim() != 1 or not edges or not rising:
        raise ValueError(
            f"{op}: boundaries must be a strictly increasing list that is not empty, got "
            f"{boundaries!r:.200}."
        )
    return BucketizedColumn(source_column, edges)

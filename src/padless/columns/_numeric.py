"""Columns of numbers: as they are, or sorted into buckets."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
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
from padless.columns._reading import regular_levels
from padless.columns._rounding import call_in_float64, is_readable, to_floats
from padless.columns._state import State
from padless.ragged import Ragged

Normalizer = Callable[[Tensor], Any]

_SIZES = [1.3 * 3.0**power for power in range(-8, 20)]
_SAMPLES = torch.tensor(
    [0, *_SIZES, *(-size for size in _SIZES)], dtype=torch.float64, device="cpu"
)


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

    def _for_buckets(self, features: Features) -> Any:
        """The normalised numbers, and which of them are present if not all are."""
        raise NotImplementedError

    def _normalized(self, values: Tensor) -> Tensor:
        """`[M, width]` from `[M, width]`."""
        if self.normalizer_fn is None:
            return values
        shaped = values.reshape(-1, *(self.shape or (1,)))
        result = torch.as_tensor(call_in_float64(self.normalizer_fn, shaped))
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
        whole = all(value % 1 == 0 and abs(value) < 2**63 for value in self.default_value)
        if not (whole or values.is_floating_point()):
            values = to_floats(f"column {self.key!r}", values, torch.float64)
        default = torch.tensor(self.default_value, dtype=values.dtype, device=values.device)
        return torch.where(present, values, default)

    def _cast(self, values: Tensor, state: State) -> Tensor:
        return to_floats(f"column {self.key!r}", values, state.dtype)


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
        return torch.cat([c._cast(b, state) for c, b in zip(columns, blocks, strict=True)], dim=1)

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

    def _for_buckets(self, features: Features) -> tuple[Tensor, Tensor | None]:
        values, present = self._read(features)
        return self._normalized(values), present

    def _read(self, features: Features) -> tuple[Tensor, Tensor | None]:
        """`[B, width]` values with the default filled in, and a mask if some are still missing."""
        op = f"column {self.key!r}"
        feature = features._feature(op, self.key).as_wide_numbers(op)
        values, present, size = feature.values, feature.present, (feature.rows, self.width)
        if feature.shape is None or math.prod(feature.shape) != self.width:
            values, present = self._from_lists(op, feature, values)
        values = values.reshape(size)
        if self.default_value is not None and values.is_floating_point():
            values = self._filled(values, ~values.isnan())
        if present is None or (not torch.compiler.is_compiling() and present.all()):
            return values, None
        present = present.reshape(size)
        return self._filled(values, present), present if self.default_value is None else None

    def _from_lists(self, op: str, feature: Feature, values: Tensor) -> tuple[Tensor, Tensor]:
        """Flat values and their mask, from lists, each of which must be full, empty or null."""
        if torch.compiler.is_compiling():
            raise ValueError(
                f"{op}: to be traced, the feature must be a tensor with {self.width} number(s) in "
                "each row."
            )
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
        dense = values.new_zeros(slots.shape).masked_scatter(slots, values[items])
        return dense, slots.masked_scatter(slots, present[items])


@dataclass(frozen=True)
class BucketizedColumn(BuiltInCategorical, DenseColumn):
    """See `bucketized_column`."""

    _type = "bucketized_column"
    _all_match = True

    source_column: Numbers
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
            config["normalized_samples"] = self._normalized_samples(_SAMPLES.float())
            if config["normalized_samples"] is None:
                config["normalized_singly"] = self._normalized_singly()
        return config

    def get_dense_tensor(self, features: Features, state: State) -> Any:
        return count_ids([self], [self], features, state)

    def _read(self, features: Features) -> Feature:
        """The ids, with a place for each missing number, in a row for each example or step."""
        numbers, present = self.source_column._for_buckets(features)
        ids = self._bucketize(numbers.values if self.is_sequence else numbers)
        levels = regular_levels(tuple(ids.shape), ids.device)
        levels = (numbers.offsets, *levels) if self.is_sequence else levels
        keep = None if present is None else present.flatten()
        return Feature(self.name, ids.flatten(), levels, None, keep)

    def _transform(self, features: Features) -> Ragged:
        ids = self._read(features)
        bags = select(Ragged._trusted(ids.values, ids.levels[-1]), ids.present)
        if not self.is_sequence:
            return bags
        return Ragged._trusted(bags if self.source_column.width > 1 else ids.values, ids.levels[0])

    def _bucketize(self, numbers: Tensor) -> Tensor:
        values, device = numbers.detach().float().contiguous(), numbers.device
        boundaries = torch.tensor(self.boundaries, dtype=torch.float32, device=device)
        if torch.compiler.is_exporting():  # ONNX has no search
            buckets = len(self.boundaries) - (values[..., None] < boundaries).long().sum(-1)
        else:
            buckets = torch.bucketize(values, boundaries, right=True)
        if max(-self.boundaries[0], self.boundaries[-1]) >= 2**24 and is_readable(numbers):
            exact = torch.tensor(self.boundaries, dtype=torch.float64, device=device)
            moved = torch.bucketize(numbers.double().contiguous(), exact, right=True) != buckets
            if (moved & (values.abs() >= 2**24)).any():
                warnings.warn(
                    f"column {self.name!r}: numbers are compared in float32, as in TensorFlow, "
                    "which puts some in a neighbouring bucket. Subtract an origin in a "
                    "normalizer_fn.",
                    stacklevel=2,
                )
        return buckets + torch.arange(values.shape[1], device=device) * (len(self.boundaries) + 1)

    def _normalized_samples(self, samples: Tensor) -> list[str] | None:
        """The normaliser's results on fixed numbers, which are saved in place of its code."""
        source = self.source_column
        with suppress(Exception):  # it may accept only some values, dtypes or devices
            results = source._normalized(samples[:, None].repeat(1, source.width)).double()
            mixed = results.cpu() @ torch.arange(1, source.width + 1, device="cpu").double()
            return [f"{value:.7g}" for value in mixed.tolist()]
        return None

    def _normalized_singly(self) -> list[str]:
        """The same for one that refuses some of them or takes only integers: NaN where it fails."""
        samples = [*_SAMPLES.split(1), *_SAMPLES.long().unique().split(1)]
        return [(self._normalized_samples(sample) or ["nan"])[0] for sample in samples]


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
        default_value: A number, or an array of `shape`, that replaces nulls and NaN before
            `normalizer_fn`. Without it a null is an error.
        dtype: Any numeric dtype. It has no effect: the result has the layer's.
        normalizer_fn: Maps a `[B, *shape]` tensor to one of the same shape. It gets floats in
            their own dtype and integers as int64, which arithmetic with floats makes float64.
    """
    op = keyed_op("numeric_column", key)
    return NumericColumn(key, *number_arguments(op, shape, default_value, dtype, normalizer_fn))


def bucketized_column(source_column: Numbers, boundaries: Any) -> BucketizedColumn:
    """The bucket that each number falls in: an id for other columns, or one-hot in a layer.

    Args:
        source_column: A numeric column of one dimension. Each element has buckets of its own.
            With a `sequence_numeric_column` the result is a sequence column too.
        boundaries: Rising numbers. A bucket includes its lower boundary, compared in float32.

    Example:
        >>> age = bucketized_column(numeric_column("age"), [18, 65])
        >>> age.ids({"age": [17, 18, 70]}).tolist()
        [[0], [1], [2]]
    """
    if not isinstance(source_column, Numbers):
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

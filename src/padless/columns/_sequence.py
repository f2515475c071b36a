"""Columns that have a result for each step of a sequence."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless._core.checks import first_true
from padless.columns import _categorical
from padless.columns._arguments import keyed_op
from padless.columns._categorical import BuiltInCategorical, KeyedColumn
from padless.columns._feature import Feature, checked_row_ids, row_of, select, total_of
from padless.columns._features import Features
from padless.columns._numeric import Normalizer, Numbers, number_arguments
from padless.columns._state import State
from padless.ops.segments import check_same_offsets, running_sum
from padless.ragged import Ragged


class Lengths(NamedTuple):
    """For each sequence, its length up to its last value, and with its empty steps after that."""

    least: Tensor
    most: Tensor


def _lengths(feature: Feature, steps: Tensor, filled: Tensor | None) -> Lengths:
    """`steps` are offsets, and `filled` says which steps hold a value, unless all do."""
    given = steps[1:] - steps[:-1]
    if filled is None or (not torch.compiler.is_compiling() and filled.all()):
        return Lengths(given, given)
    rows = checked_row_ids(steps, filled.shape[0])
    ends = torch.arange(1, filled.shape[0] + 1, device=steps.device) - steps[rows]
    least = torch.zeros_like(given).scatter_reduce(0, rows, ends * filled.long(), "amax")
    # A list's empty steps were put there on purpose, but an array's are padding.
    return Lengths(least, given if feature.shape is None else least)


def agree_on_steps(columns: Sequence[SequenceSource], features: Features) -> None:
    """Find the lengths of the sequences, and check that every column can supply them."""
    lengths = [[part.cpu() for part in column._lengths(features)] for column in columns]
    common, longest = torch.stack([least for least, _ in lengths]).max(0)
    for column, (_, most) in zip(columns, lengths, strict=True):
        if torch.compiler.is_compiling():
            reached = running_sum(torch.minimum(most, common))
            check_same_offsets(f"column {column.name!r}", 0, running_sum(common), reached)
        elif (short := most < common).any():
            row = first_true(short)
            raise ValueError(
                f"columns {column.name!r} and {columns[int(longest[row])].name!r} must have the "
                f"same lengths, but row {row} has {int(most[row])} step(s) in one and "
                f"{int(common[row])} in the other."
            )
    features._steps = running_sum(common)


def _cut(column: SequenceSource, steps: Ragged, features: Features) -> Ragged:
    """`steps`, without those that lie past the end of their sequence."""
    offsets = features._steps
    offsets = running_sum(column._lengths(features).least) if offsets is None else offsets
    offsets = offsets.to(steps.device)
    total = total_of(offsets)
    if not torch.compiler.is_compiling() and total == len(steps.values):
        return Ragged._trusted(steps.values, offsets)
    shifts = (steps.offsets - offsets)[checked_row_ids(offsets, total)]
    return Ragged._trusted(steps.values[torch.arange(total, device=steps.device) + shifts], offsets)


@dataclass(frozen=True)
class SequenceCategoricalColumn(BuiltInCategorical):
    """See `sequence_categorical_column_with_identity` and its siblings."""

    _type = "sequence_categorical_column"
    is_sequence = True

    categorical_column: KeyedColumn

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.categorical_column.name

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return self.categorical_column.num_buckets

    def _read(self, features: Features) -> Feature:
        feature = features._once(self, "feature", lambda: self.categorical_column._read(features))
        if len(feature.levels) > 2:
            raise ValueError(
                f"column {self.name!r}: a step must be a value or a list of values, but it has "
                f"{len(feature.levels) - 1} dimensions."
            )
        return feature

    def _lengths(self, features: Features) -> Lengths:
        feature = self._read(features)
        filled = feature.present
        if len(feature.levels) == 2:
            bags = feature.levels[1]
            filled = bags if filled is None else running_sum(filled.long())[bags]
            filled = filled[1:] > filled[:-1]
        return _lengths(feature, feature.levels[0], filled)

    def _transform(self, features: Features) -> Ragged:
        feature = self._read(features)
        ids = self.categorical_column._look_up(feature.values).to(feature.levels[0].device)
        steps: Tensor | Ragged = ids
        if len(feature.levels) == 2:
            steps = select(Ragged._trusted(ids, feature.levels[1]), feature.present)
        elif feature.present is not None:
            steps = ids.masked_fill(~feature.present, -1)
        return _cut(self, Ragged._trusted(steps, feature.levels[0]), features)


@dataclass(frozen=True)
class SequenceNumericColumn(Numbers):
    """See `sequence_numeric_column`."""

    _type = "sequence_numeric_column"
    is_sequence = True

    def get_dense_tensor(self, features: Features, state: State) -> Ragged:
        steps = self._final(features._placed(self._values(features)))
        return steps.with_values(self._cast(steps.values, state))

    def _for_buckets(self, features: Features) -> tuple[Ragged, None]:
        return self._final(self._values(features)), None

    def _final(self, steps: Ragged) -> Ragged:
        """The encoded `steps`, normalised and with the default for what is missing."""
        if self.normalizer_fn is None:
            return steps
        values, present = steps.values[:, : self.width], steps.values[:, self.width :]
        return steps.with_values(self._filled(self._normalized(values), present != 0))

    def _steps(self, features: Features) -> Feature:
        """The feature with `width` items for each step, and its one level counting steps."""
        return features._once(self, "feature", lambda: self._read(features))

    def _read(self, features: Features) -> Feature:
        op, width = f"column {self.key!r}", self.width
        feature = features._feature(op, self.key).as_wide_numbers(op)
        values = feature.values
        if torch.compiler.is_compiling():
            # A graph cannot find steps that are partly filled, so their shape must rule them out.
            given = features._raw(op, self.key)
            sizes = [size or 0 for size in given.shape[2:]]
            if given.ndim < 2 or math.prod(sizes) != width:
                raise ValueError(
                    f"{op}: to be exported, the feature must have shape [B, steps, "
                    f"{', '.join(map(str, self.shape))}], got {list(given.shape)}."
                )
            return Feature(self.key, values, feature.levels[:1], None)
        runs = replace(feature, levels=feature.levels[1:] or feature.levels).row_starts
        counts = runs.diff()
        if len(feature.levels) == 1:  # flat, so that the last step may be partly filled
            steps = running_sum((counts + (width - 1)) // width)
            starts = steps[:-1] * width
        else:
            steps = feature.levels[0]
            starts = torch.arange(counts.shape[0], device=counts.device) * width
            if (long := counts > width).any():
                step = first_true(long)
                raise ValueError(
                    f"{op}: shape {list(self.shape)} allows {width} number(s) in a step, but row "
                    f"{row_of(steps, step)} has a step of {int(counts[step])}."
                )
        total, present = int(steps[-1]) * width, feature.present
        if total != values.shape[0]:
            slots = torch.arange(values.shape[0], device=values.device)
            slots += (starts - runs[:-1])[checked_row_ids(runs, values.shape[0])]
            flags = values.new_ones((), dtype=torch.bool) if present is None else present
            present = flags.new_zeros(total).index_put((slots,), flags)
            values = values.new_zeros(total).index_put((slots,), values)
        # An array of numbers has no mark for padding, so it counts as lists that are all as long.
        return Feature(self.key, values, (steps,), None, present)

    def _lengths(self, features: Features) -> Lengths:
        feature = self._steps(features)
        present = feature.present
        filled = None if present is None else present.view(-1, self.width).any(1)
        return _lengths(feature, feature.levels[0], filled)

    def _transform(self, features: Features) -> Ragged:
        feature = self._steps(features)
        values = feature.values.reshape(-1, self.width)
        present = None if feature.present is None else feature.present.view_as(values)
        if self.normalizer_fn is None:
            values = self._filled(values, present)
        else:
            # The default is not normalised, so each step carries flags for what is present.
            flags = torch.ones_like(values) if present is None else present.to(values.dtype)
            values = torch.cat([values, flags], dim=1)
        return _cut(self, Ragged._trusted(values, feature.levels[0]), features)


SequenceSource = SequenceCategoricalColumn | SequenceNumericColumn


def sequence_numeric_column(
    key: str,
    shape: int | Sequence[int] = (1,),
    default_value: float | None = 0.0,
    dtype: Any = torch.float32,
    normalizer_fn: Normalizer | None = None,
) -> SequenceNumericColumn:
    """`prod(shape)` numbers for each step. A row is a list of steps, or one flat list of them all.

    Args:
        default_value: Stands, as it is, for nulls and for the rest of a partly filled step.
        dtype: Any numeric dtype. It has no effect: the result has the layer's.
        normalizer_fn: Maps an `[N, *shape]` tensor of steps to one of the same shape.
    """
    op = keyed_op("sequence_numeric_column", key)
    default = 0.0 if default_value is None else default_value
    return SequenceNumericColumn(key, *number_arguments(op, shape, default, dtype, normalizer_fn))


def sequence_categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> SequenceCategoricalColumn:
    """`categorical_column_with_identity` for each step, which is a value or a list of values."""
    return SequenceCategoricalColumn(
        _categorical.categorical_column_with_identity(key, num_buckets, default_value)
    )


def sequence_categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = str
) -> SequenceCategoricalColumn:
    """`categorical_column_with_hash_bucket` for each step."""
    return SequenceCategoricalColumn(
        _categorical.categorical_column_with_hash_bucket(key, hash_bucket_size, dtype)
    )


def sequence_categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Any,
    dtype: Any = None,
    default_value: int | None = -1,
    num_oov_buckets: int | None = 0,
) -> SequenceCategoricalColumn:
    """`categorical_column_with_vocabulary_list` for each step."""
    return SequenceCategoricalColumn(
        _categorical.categorical_column_with_vocabulary_list(
            key, vocabulary_list, dtype, default_value, num_oov_buckets
        )
    )


def sequence_categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: str | os.PathLike[str],
    vocabulary_size: int | None = None,
    num_oov_buckets: int | None = 0,
    default_value: int | None = None,
    dtype: Any = str,
) -> SequenceCategoricalColumn:
    """`categorical_column_with_vocabulary_file` for each step."""
    return SequenceCategoricalColumn(
        _categorical.categorical_column_with_vocabulary_file(
            key, vocabulary_file, vocabulary_size, dtype, default_value, num_oov_buckets
        )
    )

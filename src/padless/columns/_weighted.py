"""The column that gives each id a weight."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._core.checks import first_true
from padless.columns._arguments import check_key, dtype_kind
from padless.columns._base import CategoricalColumn, check_categorical
from padless.columns._categorical import BuiltInCategorical
from padless.columns._feature import Feature, checked_row_ids, select
from padless.columns._features import Features, as_features
from padless.ops.segments import check_same_offsets
from padless.ragged import Ragged


@dataclass(frozen=True)
class WeightedCategoricalColumn(BuiltInCategorical):
    """See `weighted_categorical_column`."""

    _type = "weighted_categorical_column"

    categorical_column: CategoricalColumn
    weight_feature_key: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.categorical_column.name}_weighted_by_{self.weight_feature_key}"

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return self.categorical_column.num_buckets

    def _transform(self, features: Features) -> Ragged:
        return features._ids(self.categorical_column)

    def weights(self, batch: Any) -> Ragged:
        features, op = as_features(batch), f"column {self.name!r}"
        ids = features._ids(self)
        feature = features._feature(op, self.weight_feature_key).as_wide_numbers(op)
        values = feature.values if feature.values.is_floating_point() else feature.values.float()
        if feature.present is not None:
            values = values.masked_fill(~feature.present, 0)
        given = replace(feature, present=None).as_bags(op, values).to(ids.device)
        traced = torch.compiler.is_compiling()
        if not traced and torch.equal(ids.offsets, given.offsets):
            return given
        if given.shape[0] != ids.shape[0]:
            raise ValueError(f"{op}: it has {len(ids)} rows of ids but {len(given)} of weights.")

        source = self.categorical_column
        raw = source._read(features) if isinstance(source, BuiltInCategorical) else None
        weights = select(given, _paired(feature, given, ids.lengths, raw))
        if traced:
            check_same_offsets(op, 0, ids.offsets, weights.offsets)
            _torch.check(weights.values.shape[0] == ids.values.shape[0])
        elif not torch.equal(ids.offsets, weights.offsets):
            row = first_true(ids.lengths != weights.lengths)
            raise ValueError(
                f"{op}: row {row} has {int(ids.lengths[row])} id(s) but "
                f"{int(weights.lengths[row])} weight(s)."
            )
        return ids.with_values(weights.values)


def _paired(feature: Feature, weights: Ragged, counts: Tensor, raw: Feature | None) -> Tensor:
    """Which weights have an id, where rows have `counts` ids. Each row is decided by itself."""
    device, lengths = weights.device, weights.lengths
    rows = checked_row_ids(weights.offsets, weights.values.shape[0])
    keep = weights.values != 0 if feature.shape is not None else torch.ones_like(rows) != 0
    if feature.present is not None:
        keep = keep & feature.present.to(device)
    keep = keep | (lengths == counts)[rows]
    if raw is None:  # as in a cross, where one missing value leaves a row with no ids
        return keep & (counts > 0)[rows]
    if raw.present is None:
        return keep
    # Weights that are laid out like the values pair with them in place, gaps and all.
    offsets = raw.levels[0].to(device)
    in_place = (offsets[1:] - offsets[:-1] == lengths)[rows]
    places = torch.arange(rows.shape[0], device=device) + (offsets - weights.offsets)[rows]
    present = raw.present.to(device)[torch.where(in_place, places, 0)]
    return (in_place & present) | (~in_place & keep)


def weighted_categorical_column(
    categorical_column: CategoricalColumn, weight_feature_key: str, dtype: Any = torch.float32
) -> WeightedCategoricalColumn:
    """The same ids, each with a weight from another feature, for an embedding or an indicator.

    Args:
        weight_feature_key: A feature of numbers, one for each value. A null weight counts as 0.
        dtype: Any numeric dtype. It has no effect.
    """
    source = check_categorical("weighted_categorical_column", categorical_column)
    op = f"weighted_categorical_column({source.name!r})"
    dtype_kind(op, dtype, "float", "integer")
    if source.is_sequence:
        raise ValueError(f"{op}: a sequence column cannot be weighted.")
    key = check_key(op, "weight_feature_key", weight_feature_key)
    return WeightedCategoricalColumn(source, key)

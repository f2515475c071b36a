"""The column that gives each id a weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from padless._core.checks import first_true
from padless.columns._arguments import check_key, dtype_kind
from padless.columns._base import CategoricalColumn, check_categorical
from padless.columns._categorical import BuiltInCategorical, KeyedColumn
from padless.columns._features import Features, as_features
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
        feature = features._feature(op, self.weight_feature_key).as_numbers(op)
        values = feature.values if feature.values.is_floating_point() else feature.values.float()

        # Weights that are laid out like the values pair with them in place, gaps and all.
        if isinstance(self.categorical_column, KeyedColumn):
            source = self.categorical_column._read(features)
            if _same(source.levels[0], feature.levels[0]) and len(feature.levels) == 1:
                return source.as_bags(op, values)
        if _same(ids.offsets, feature.levels[0]) and len(feature.levels) == 1:
            return ids.with_values(values)
        unpadded = feature if feature.shape is None else feature.without(values == 0)
        weights = unpadded.as_bags(op, values)
        if not _same(ids.offsets, weights.offsets):
            counts, others = ids.lengths.cpu(), weights.lengths.cpu()
            row = first_true(counts != others)
            raise ValueError(
                f"{op}: row {row} has {int(counts[row])} id(s) but {int(others[row])} weight(s)."
            )
        return weights


def _same(offsets: torch.Tensor, others: torch.Tensor) -> bool:
    return torch.equal(offsets, others.to(offsets.device))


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

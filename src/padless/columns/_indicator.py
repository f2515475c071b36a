"""The column that counts ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from padless._core.dtypes import wide_dtype
from padless.columns._base import BuiltIn, CategoricalColumn, DenseColumn, check_categorical
from padless.columns._feature import checked_row_ids
from padless.columns._features import Features
from padless.columns._state import State
from padless.ragged import in_outer_rows, innermost

MAX_WIDTH = 2**24
MAX_ELEMENTS = 2**28  # in one call: 1 GiB of float32


@dataclass(frozen=True)
class IndicatorColumn(BuiltIn, DenseColumn):
    """See `indicator_column`."""

    _type = "indicator_column"

    categorical_column: CategoricalColumn

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.categorical_column.name}_indicator"

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.categorical_column.num_buckets

    @property
    def inputs(self) -> list[Any]:
        return [self.categorical_column]

    @classmethod
    def get_dense_tensors(
        cls, columns: Sequence[IndicatorColumn], features: Features, state: State
    ) -> Any:
        sources = [column.categorical_column for column in columns]
        return count_ids(columns, sources, features, state)


def count_ids(
    columns: Sequence[DenseColumn],
    sources: Sequence[CategoricalColumn],
    features: Features,
    state: State,
) -> Any:
    """For each bag, the count or the total weight of every id of every source, side by side."""
    bags = features._aligned_bags(sources)
    rows = innermost(bags[0].ids).offsets.shape[0] - 1
    width = sum([column.width for column in columns])
    if not torch.compiler.is_exporting() and rows * width > MAX_ELEMENTS:
        widest = max(columns, key=lambda column: column.width)
        raise ValueError(
            f"column {widest.name!r}: {rows} rows of indicators {width} wide are {rows * width} "
            f"numbers, over the limit of {MAX_ELEMENTS}. Use smaller batches or an embedding."
        )
    dtype = wide_dtype(state.dtype)
    places, amounts, start = [], [], 0
    for column, (batch, weights) in zip(columns, bags, strict=True):
        ids = batch.flat_values
        inside = ids < column.width
        row = checked_row_ids(innermost(batch).offsets, ids.shape[0])
        places.append(row * width + (ids * inside + start))
        amount = inside if weights is None else torch.where(inside, weights.flat_values, 0)
        amounts.append(amount.to(dtype))
        start += column.width
    counts = amounts[0].new_zeros(rows * width)
    counts.scatter_add_(0, torch.cat(places), torch.cat(amounts))
    return in_outer_rows(bags[0].ids, counts.view(rows, width).to(state.dtype))


def indicator_column(categorical_column: CategoricalColumn) -> IndicatorColumn:
    """A vector of `num_buckets` that counts each id, or sums its weights.

    It may be 2^24 wide at most, and a layer's indicators may give 2^28 numbers in one call.
    """
    source = check_categorical("indicator_column", categorical_column)
    if source.num_buckets > MAX_WIDTH:
        raise ValueError(
            f"indicator_column({source.name!r}): {source.num_buckets} buckets are over the limit "
            f"of {MAX_WIDTH}. Use an embedding_column."
        )
    return IndicatorColumn(source)

"""The levels of a batch, and agreement between the rows of several."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from padless._core.checks import differ
from padless.ops.segments import check_same_offsets
from padless.ragged import _ragged


def with_same_rows(op: str, first: _ragged.Ragged, *others: _ragged.Ragged) -> _ragged.Ragged:
    """Return `first`, after checking that `others` have the same offsets at every level."""
    levels = first._levels
    for other in others:
        other_levels = other._levels
        if len(other_levels) != len(levels):
            raise ValueError(
                f"{op}: the batches must be nested equally deeply, but one has {len(levels)} "
                f"ragged dimension(s) and another has {len(other_levels)}. Ragged.from_list takes "
                "equally long lists of floats for features, unless it is given ragged_dims."
            )
        for level, offsets in enumerate(levels):
            if offsets is not other_levels[level]:
                check_same_offsets(op, level, offsets, other_levels[level])
        # Equal offsets imply equal sizes, but a tracer has to be told.
        if torch.compiler.is_compiling():
            size, other_size = first.flat_values.shape[0], other.flat_values.shape[0]
            if differ(size, other_size):
                raise ValueError(
                    f"{op}: the batches must have the same lengths, but one has {size} items "
                    f"and another has {other_size}."
                )
    return first


def innermost(batch: _ragged.Ragged) -> _ragged.Ragged:
    """The level of `batch` whose values are a tensor."""
    while isinstance(batch._values, _ragged.Ragged):
        batch = batch._values
    return batch


def in_outer_rows(batch: _ragged.Ragged | Tensor, pooled: Tensor) -> Any:
    """`pooled`, which has a row for each innermost sequence, under `batch`'s other levels."""
    if isinstance(batch, _ragged.Ragged) and isinstance(batch._values, _ragged.Ragged):
        return batch.with_values(in_outer_rows(batch._values, pooled))
    return pooled

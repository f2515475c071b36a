"""Agreement between the rows of several batches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from padless.ragged._checks import check_same_offsets, differ

if TYPE_CHECKING:
    from padless.ragged._ragged import Ragged


def with_same_rows(op: str, first: Ragged, *others: Ragged) -> Ragged:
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

"""Reducing each sequence to one vector."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padless import _torch
from padless._core.checks import check_fill, check_floats, check_number, check_storage
from padless.ops.segments import row_ids
from padless.ops.tables import (
    SQRTN,
    Lookup,
    Mode,
    check_count,
    flat_weights,
    mode_number,
    one_table_call,
    run,
)
from padless.ragged import Ragged, in_outer_rows, innermost

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def pool(
    x: Ragged | PackedSequence,
    mode: Mode,
    *,
    empty: float = 0.0,
    weights: Ragged | PackedSequence | Tensor | None = None,
) -> Any:
    """Reduce each sequence to one item.

    Args:
        x: `B` sequences with values of shape `[N, ...]`: floats, or for the last four modes,
            integers too. With two levels, the inner one is pooled. A PackedSequence gives its rows
            in the order that they had before packing.
        mode: `"sum"`, `"mean"`, `"sqrtn"` (the sum over the square root of the length), `"max"`,
            `"min"`, `"first"` or `"last"`. In max and min a NaN wins, and of equal values the
            earliest gets the gradient.
        empty: The result for an empty sequence.
        weights: One for each item, as a batch like `x` or a tensor like its values or data. The
            mean then divides by their sum and sqrtn by their norm, giving zeros if that is 0.

    Returns:
        A `[B, ...]` tensor in `x`'s dtype, accumulated in at least float32. For two levels, a
        Ragged of the outer one.

    Example:
        >>> x = Ragged.from_lengths(torch.tensor([[1.0], [3.0], [5.0]]), [2, 0, 1])
        >>> pool(x, "mean").tolist()
        [[2.0], [0.0], [5.0]]
    """
    if isinstance(x, PackedSequence):
        if isinstance(weights, Tensor) and weights.shape == x.data.shape[:1]:
            weights = x._replace(data=weights)
        x = Ragged.from_packed(x)
    if isinstance(weights, PackedSequence):
        weights = Ragged.from_packed(weights)
    if not isinstance(x, Ragged):
        raise TypeError(
            f"pool: x must be a Ragged or a PackedSequence, got {type(x).__name__}. "
            "Ragged.from_padded(x, lengths) makes one from a padded tensor."
        )
    number = mode_number("pool", mode)
    check_number("pool", "empty", empty)
    inner = innermost(x)
    values = check_storage("pool", "values", inner.values)
    offsets = check_storage("pool", "offsets", inner.offsets)
    if weights is not None:
        weights = flat_weights("pool", weights, x, number, values)
    if values.dtype in _INTEGERS and number > SQRTN:
        return in_outer_rows(x, _pick_integers(inner, mode, empty))
    if not values.is_floating_point():
        raise TypeError(
            f"pool: values must be floating point for mode {mode!r}, got {values.dtype}. Use "
            "x.float(), or for ids, embedding_bag(ids, table) to look them up and pool them."
        )
    check_floats("pool", "values", values)

    total, *item = values.shape
    if mode in ("max", "min"):
        check_count("pool", total, 31)
    shape = (total, math.prod(item))
    table = values if len(item) == 1 else values.reshape(shape)
    spec = Lookup(0, None, offsets.contiguous(), weights, number)
    out = run(one_table_call("pool", table, spec, empty=float(empty)))
    return in_outer_rows(
        x, out if len(item) == 1 else _torch.unsafe_view(out, [out.shape[0], *item])
    )


def _pick_integers(x: Ragged, mode: Mode, empty: float) -> Tensor:
    """The kernels work in floating point, which would round large ids."""
    values, offsets = x.values, x._rechecked("pool")[0]
    check_fill("pool", "empty", empty, values.dtype)
    total, *item = values.shape
    if mode in ("first", "last"):
        places = offsets[:-1] if mode == "first" else offsets[1:] - 1
        places = torch.where(offsets[1:] > offsets[:-1], places, total).clamp(0, total)
        return torch.cat([values, values.new_full((1, *item), empty)])[places]
    rows = row_ids(offsets, total).view(total, *[1] * len(item)).expand_as(values)
    out = values.new_full((offsets.shape[0] - 1, *item), empty)
    return out.scatter_reduce(0, rows, values, f"a{mode}", include_self=False)

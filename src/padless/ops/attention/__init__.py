"""Attention within each row of a ragged batch."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from padless._core.checks import (
    check_choice,
    check_floats,
    check_integer,
    check_number,
    check_probability,
    check_same_device,
    differ,
)
from padless._core.dtypes import result_dtype, wide_dtype
from padless.ops.attention._call import Activation, Call
from padless.ops.attention._op import attend
from padless.ragged import Ragged, with_same_rows

__all__ = ["Call", "attend", "attention"]

Queries = TypeVar("Queries", Tensor, Ragged)

_OP = "attention"


def attention(
    q: Queries,
    k: Ragged,
    v: Ragged,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    relative_bias: Tensor | None = None,
    activation: Activation = "softmax",
) -> Queries:
    """Let each query attend to the keys of its own row. A query that sees no key gives zeros.

    Rows align at their ends: query `i` is at the distance `i + len(k) - len(q) - j` from key `j`.
    Memory is linear in the items, and `q`, `k` and `v` may be views of one projection.

    Args:
        q: `B` rows with values `[N, heads, D]`, or a `[B, heads, D]` tensor: one query a row.
        k: `B` rows of any lengths, with values `[M, kv_heads, D]`. With fewer heads than `q`, each
            serves `heads // kv_heads` neighbouring ones.
        v: The rows of `k`, with values `[M, kv_heads, Dv]`.
        causal: Hide the keys at negative distances, which come after the query.
        window: Hide the keys at this distance or more, either way.
        scale: Of the dot products. By default `D ** -0.5`.
        dropout_p: The probability of dropping a weight. Pass 0 outside training.
        relative_bias: `[heads, R]`. Entry `min(distance, R - 1)` is added to each scaled score. It
            gets a gradient, and needs `causal`.
        activation: `"silu"` weighs by `silu(score)` and does not normalise, as HSTU does.

    Returns:
        The same kind as `q`, with values `[N, heads, Dv]`, summed in at least float32.

    Example:
        >>> v = Ragged.from_lengths(torch.tensor([1.0, 3.0, 5.0]).view(3, 1, 1), [2, 1])
        >>> attention(v * 0, v, v, causal=True)[..., 0, 0].tolist()
        [[1.0, 2.0], [5.0]]
    """
    queries, keys, values, q_offsets, k_offsets = _flatten(q, k, v)
    dtype = _check_values(queries, keys, values)
    if not isinstance(causal, bool):
        raise TypeError(f"{_OP}: causal must be True or False, got {causal!r}.")
    if window is not None:
        window = min(check_integer(_OP, "window", window, least=1), 2**62)
    if scale is None:
        scale = queries.shape[2] ** -0.5
    else:
        check_number(_OP, "scale", scale)
        if not -math.inf < scale < math.inf:
            raise ValueError(f"{_OP}: scale must be finite, got {scale!r}.")
    check_probability(_OP, "dropout_p", dropout_p)
    check_choice(_OP, "activation", activation, ("softmax", "silu"))
    if relative_bias is not None:
        _check_bias(relative_bias, queries, causal)
        relative_bias = relative_bias.to(wide_dtype(dtype))
    if not queries.dtype == keys.dtype == values.dtype == dtype:
        queries, keys, values = queries.to(dtype), keys.to(dtype), values.to(dtype)

    options = causal, window, float(scale), float(dropout_p), activation
    out = attend(Call(queries, keys, values, q_offsets, k_offsets, relative_bias, None, *options))
    return q.with_values(out) if isinstance(q, Ragged) else out


def _flatten(q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """The values of q, k and v, and the offsets of q and k."""
    for name, batch in (("q", q), ("k", k), ("v", v)):
        if isinstance(batch, Ragged):
            if isinstance(batch.values, Ragged):
                raise ValueError(
                    f"{_OP}: {name} must have one ragged dimension, got shape "
                    f"{list(batch.shape)}. To attend within the inner rows, pass {name}.values."
                )
        elif name != "q" or not isinstance(batch, Tensor):
            raise TypeError(
                f"{_OP}: {name} must be a Ragged{' or a tensor' * (name == 'q')}, got "
                f"{type(batch).__name__}. Ragged.from_padded takes a padded batch."
            )
    if k.offsets is not v.offsets or torch.compiler.is_compiling():
        with_same_rows(f"{_OP}: k and v", k, v)
    queries, q_offsets = (q.values, q.offsets) if isinstance(q, Ragged) else (q, None)
    for name, x in (("q", queries), ("k", k.values), ("v", v.values)):
        if check_floats(_OP, name, x).dim() != 3 or 0 in x.shape[1:]:
            raise ValueError(
                f"{_OP}: {name} must have values of shape [N, heads, D], with heads and D at least "
                f"1, got {list(x.shape)}. x.unflatten(-1, (heads, -1)) splits features into heads."
            )
    rows = queries.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    if differ(rows, k.offsets.shape[0] - 1):
        raise ValueError(f"{_OP}: q has {rows} rows, but k has {k.offsets.shape[0] - 1}.")
    return queries, k.values, v.values, q_offsets, k.offsets


def _check_values(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """Returns the dtype of the result."""
    (_, heads, size), (_, kv_heads, k_size) = q.shape, k.shape
    if k_size != size:
        raise ValueError(f"{_OP}: q has heads of size {size}, but those of k are of {k_size}.")
    if v.shape[1] != kv_heads:
        raise ValueError(f"{_OP}: k has {kv_heads} heads, but v has {v.shape[1]}.")
    if heads % kv_heads:
        raise ValueError(f"{_OP}: q has {heads} heads, which is no multiple of k's {kv_heads}.")
    dtype = result_dtype(q)
    for name, x in (("k", k), ("v", v)):
        check_same_device(_OP, name, x, "q", q)
        if x.dtype != q.dtype and result_dtype(x) != dtype:
            raise TypeError(f"{_OP}: {name} is {x.dtype}, but q is {q.dtype}.")
    return dtype


def _check_bias(bias: Tensor, q: Tensor, causal: bool) -> None:
    check_floats(_OP, "relative_bias", bias)
    check_same_device(_OP, "relative_bias", bias, "q", q)
    if bias.dim() != 2 or bias.shape[0] != q.shape[1] or bias.shape[1] < 1:
        raise ValueError(
            f"{_OP}: relative_bias must have shape [{q.shape[1]}, R], a row for each head of q, "
            f"with R at least 1, got {list(bias.shape)}."
        )
    if not causal:
        raise ValueError(
            f"{_OP}: relative_bias needs causal=True, as it has no entries for negative distances."
        )

"""The rows of a table that score highest against each query, without the matrix of all scores."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from padless._core.checks import check_integer, check_same_device, differ
from padless._core.define import BackwardPass, define_op
from padless._core.dtypes import widened
from padless._core.projection import as_ids, check_projection, projection_route
from padless._core.route import kernels
from padless.ops.linear_topk import _onnx, _reference
from padless.ops.linear_topk._call import OP, TopK, TopKCall
from padless.ops.linear_topk._int8_copy import Int8Copy, int8_copy_of
from padless.ops.tables import Int8Table
from padless.ragged import Ragged

__all__ = ["Int8Copy", "linear_topk"]

_WIDEST_INT8 = 2**17  # whose sums fit in 32 bits


def linear_topk(
    x: Tensor | Ragged,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    exclude: Ragged | None = None,
) -> tuple[Any, Any]:
    """Compute `linear(x, weight, bias).topk(k)` exactly, in one read of `weight` for many queries.

    Ties go to the lower id. NaN ranks above every number, as in torch. Where fewer than `k` ids
    remain, the row ends in ids of -1 with scores of `-inf`.

    Args:
        x: `[..., D]` queries, or a Ragged with a query for each item.
        weight: `[V, D]`. That of a model frozen in int8, or a run of its rows, is scanned in int8.
        k: How many ids to return for each query.
        bias: `[V]`.
        exclude: A row of ids for each query, which it must not return: a user's history, say. They
            may come in any order, and repeat.

    Returns:
        The scores and their int64 ids, best first, both shaped like `x` with `k` in place of `D`.
        Scores are ranked in at least float32, are differentiable, and have `x`'s dtype, or float32
        under autocast.

    Example:
        >>> table = torch.tensor([[1.0], [3.0], [3.0], [2.0]])
        >>> seen = Ragged.from_list([[], [1, 2, 0]])
        >>> scores, ids = linear_topk(torch.ones(2, 1), table, 2, exclude=seen)
        >>> scores.tolist(), ids.tolist()
        ([[3.0, 3.0], [2.0, -inf]], [[1, 2], [3, -1]])
    """
    if isinstance(x, Ragged):
        if x.flat_values.dim() < 2:
            raise ValueError(f"{OP}: x must have a vector for each item, got {list(x.shape)}.")
        scores, ids = linear_topk(x.flat_values, weight, k, bias, exclude=exclude)
        return x.with_flat_values(scores), x.with_flat_values(ids)
    dtype = check_projection(OP, x, weight, bias)
    k = check_integer(OP, "k", k, least=0)
    queries = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    excluded, offsets = (None, None) if exclude is None else _flat_exclude(exclude, queries)
    bias = None if bias is None else bias.contiguous()
    plain = projection_route(x, weight) == "reference"
    weight, scales = _scanned(weight)
    call = TopKCall(queries.contiguous(), weight, k, bias, excluded, offsets, dtype, scales)
    scores, ids = _reference.linear_topk(call) if plain else _topk(call)
    if x.dim() == 2:
        return scores, ids
    return scores.reshape(*x.shape[:-1], k), ids.reshape(*x.shape[:-1], k)


def _scanned(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    table = int8_copy_of(weight) if type(weight) in (Tensor, Parameter) else weight
    return (
        (table.codes, table.scales) if isinstance(table, Int8Table) else (weight.contiguous(), None)
    )


def _flat_exclude(exclude: Ragged, queries: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(exclude, Ragged) or not isinstance(exclude.values, Tensor):
        got = "a nested one" if isinstance(exclude, Ragged) else type(exclude).__name__
        raise TypeError(
            f"{OP}: exclude must be a Ragged with a row of ids for each query, got {got}. "
            "Ragged.from_list and Ragged.from_padded make one."
        )
    ids, offsets = exclude.values, exclude.offsets
    if differ(offsets.shape[0] - 1, queries.shape[0]):
        raise ValueError(
            f"{OP}: exclude has {offsets.shape[0] - 1} rows, but x has {queries.shape[0]} queries."
        )
    check_same_device(OP, "exclude", ids, "x", queries)
    return as_ids(OP, "exclude", ids), offsets.contiguous()


def _empty(call: TopKCall) -> TopK:
    shape = call.x.shape[0], call.k
    return TopK(
        call.x.new_empty(shape, dtype=call.dtype), call.x.new_empty(shape, dtype=torch.long)
    )


def _backward(given: BackwardPass) -> TopKCall:
    (x, weight, _, bias, *_, scales), (ids,), (grad, _), wanted, _ = given
    found: dict[str, Tensor | None] = dict.fromkeys(["x", "weight", "bias", "scales"])
    if grad is None or weight.shape[0] == 0:
        return wanted._replace(**found)
    real, ids = ids >= 0, ids.clamp_min(0)
    grad = torch.where(real, widened(grad), 0)
    if wanted.x:
        rows = weight[ids] if scales is None else weight[ids] * scales[ids]
        rows = torch.where(real[..., None], rows, 0)
        found["x"] = (grad[..., None] * rows).sum(1)
    if wanted.weight:
        rows = (grad[..., None] * x[:, None]).reshape(ids.numel(), x.shape[1])
        found["weight"] = grad.new_zeros(weight.shape).index_add(0, ids.flatten(), rows)
    if wanted.bias:
        found["bias"] = grad.new_zeros(bias.shape).index_add(0, ids.flatten(), grad.reshape(-1))
    return wanted._replace(**found)


@define_op(
    "linear_topk",
    fake=_empty,
    save=lambda call, result: (call._replace(excluded=None, offsets=None), [result.ids]),
    backward=_backward,
    onnx=_onnx.linear_topk,
    contiguous=True,
)
def _topk(call: TopKCall) -> TopK:
    out = _empty(call)
    too_wide = call.scales is not None and call.weight.shape[1] > _WIDEST_INT8
    kernels(__name__, "torch" if too_wide else projection_route(call.x, call.weight)).run(call, out)
    return out

"""The one op behind `pool`, `embedding`, `embedding_bag` and `embedding_bags`."""

from typing import Any

import torch
from torch import Tensor

from padless.ops._dispatch import kernels, needs_grad, wants_reference
from padless.ops.lookup import _autograd, _ops, _owners, _reference
from padless.ops.lookup._call import Call


def run(call: Call) -> Tensor:
    """The differentiable `[B, width]` result of a call whose shapes and dtypes are checked."""
    first: Any = call.tables[0]
    traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    if not traced and _owners.owners:
        _owners.refuse_data_parallel(call)
    if wants_reference(first):
        return _reference.lookup(call)
    if traced:
        return _autograd.traced(call)
    if torch.is_grad_enabled():
        inputs = _autograd.inputs_of(call)
        if needs_grad(*inputs):
            return _autograd.recorded(call, *inputs)
    return _ops.forward(call, False)[0]


def sum_by_id(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each distinct id once, ascending, and the sum of its rows of `values`. Not differentiable.

    Args:
        ids: `[N]` int32 or int64, of any value. Memory follows `N` alone.
        values: `[N, D]` floating point.

    Returns:
        `[U]` int64 ids, and `[U, D]` sums in float32, or float64 for float64 values.
    """
    if wants_reference(values):
        return _reference.sum_by_id(ids, values.detach())
    return kernels(__name__, values).sum_by_id(ids.contiguous(), values.contiguous())

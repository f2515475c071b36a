"""A lookup's backward pass, which is an op of its own so that a graph can hold it."""

import functools
from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._core.define import define_op
from padless.ops.tables._call import LookupCall
from padless.ops.tables._route import kernels_for


def gradients(
    call: LookupCall,
    grad: Tensor,
    argmax: Tensor | None,
    of_tables: list[bool],
    of_weights: list[bool],
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """The gradient, where it is asked for, of each table and of each lookup's weights."""
    found: Any = ()
    if any(of_tables) or any(of_weights):
        found = iter(lookup_backward(call, grad, argmax, of_tables, of_weights))
    tables: list[Tensor | None] = []
    for t, is_wanted in enumerate(of_tables):
        if is_wanted and call.sparse[t]:
            shape = call.rows[t], call.widths[t]
            tables.append(_torch.sparse_rows(next(found), next(found), shape))
        else:
            tables.append(next(found) if is_wanted else None)
    return tables, [next(found) if is_wanted else None for is_wanted in of_weights]


def _compute(
    call: LookupCall,
    grad: Tensor,
    argmax: Tensor | None,
    of_tables: list[bool],
    of_weights: list[bool],
    fake: bool = False,
) -> list[Tensor]:
    sparse, dense = [], []
    for t, is_wanted in enumerate(of_tables):
        sparse.append(is_wanted and call.sparse[t])
        is_dense = is_wanted and not sparse[t]
        dense.append(grad.new_empty(call.rows[t], call.widths[t]) if is_dense else None)
    weights = [
        each.weights.new_empty(each.weights.shape) if wanted and each.weights is not None else None
        for each, wanted in zip(call.lookups, of_weights, strict=True)
    ]
    rows: list[tuple[Tensor, Tensor]] = []
    if fake:
        rows = [_fake_rows(grad, width) for t, width in enumerate(call.widths) if sparse[t]]
    else:
        backend = kernels_for(grad)
        if any(of_weights):
            backend.weight_gradients(call, grad, weights)
        if sparse != of_tables:
            backend.dense_gradients(call, grad, argmax, dense)
        if any(sparse):
            rows = backend.sparse_gradients(call, grad, argmax, sparse)
    pairs = iter(rows)
    parts = [next(pairs) if sparse[t] else [out] for t, out in enumerate(dense)]
    return [tensor for part in (*parts, weights) for tensor in part if tensor is not None]


def _fake_rows(grad: Tensor, width: int) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    return grad.new_empty(count, dtype=torch.int64), grad.new_empty(count, width)


@define_op("table_lookup_backward", fake=functools.partial(_compute, fake=True), contiguous=True)
def lookup_backward(
    call: LookupCall,
    grad: Tensor,
    argmax: Tensor | None,
    of_tables: list[bool],
    of_weights: list[bool],
) -> list[Tensor]:
    """The gradients that are asked for, in order: a sparse one as its rows and then its values."""
    return _compute(call, grad.contiguous(), argmax, of_tables, of_weights)

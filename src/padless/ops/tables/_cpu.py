"""The kernels of lookups and updates. Another back end is a module with these same functions.

Every tensor is contiguous. Every function that takes a `LookupCall` checks its ids and offsets
itself, and raises IndexError or ValueError before it changes a table. `grad` and `argmax` are
`[B, width]`. Only `sparse_gradients` and `sum_by_id`, whose sizes depend on the ids, need to wait
for a device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless._backend import native
from padless._core.dtypes import wide_dtype
from padless._core.memory import pooled_empty
from padless.ops.tables._call import LookupCall
from padless.ops.tables._rules import Target, Update

Rows = tuple[Tensor, Tensor]


def forward(call: LookupCall, out: Tensor, argmax: Tensor | None) -> None:
    """Write all of `out`, and `argmax` as `Pooled` describes it."""
    native().lookup(call, out, argmax, torch.get_num_threads())


def weight_gradients(call: LookupCall, grad: Tensor, outs: Sequence[Tensor | None]) -> None:
    """For each lookup whose `outs` is not None, write the `[N]` gradient of its weights."""
    native().weight_gradients(call, grad, outs, torch.get_num_threads())


def dense_gradients(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, outs: Sequence[Tensor | None]
) -> None:
    """For each table whose `outs` is not None, write all of its gradient, summed in float32."""
    if call.lookups[0].ids is None:
        native().pool_gradient(call, grad, argmax, outs[0], torch.get_num_threads())
    else:
        native().dense_gradients(call, grad, argmax, outs, torch.get_num_threads())


def sparse_gradients(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, wanted: Sequence[bool]
) -> list[Rows]:
    """For each wanted table, the `[U]` int64 rows used, ascending, and their `[U, D]` gradients.

    Padding is not used, nor are the ids that first and last pass over.
    """
    results: list[Any] = []

    def allocate(counts: list[int]) -> list[Rows | None]:
        for count, width, is_wanted in zip(counts, call.widths, wanted, strict=True):
            results.append(_new_rows(count, width, grad.dtype) if is_wanted else None)
        return results

    native().sparse_gradients(call, grad, argmax, wanted, allocate, torch.get_num_threads())
    return [rows for rows in results if rows is not None]


def update_tables(
    call: LookupCall,
    grad: Tensor,
    argmax: Tensor | None,
    targets: Sequence[Target | None],
    grads: Sequence[Tensor] = (),
) -> None:
    """Apply to each table's target what `sparse_gradients` would return, without storing it.

    With `grads`, the call has one table and no argmax, and each lookup has a gradient of its own.
    `grad` is the longest of them. A lookup's bags beyond the end of its gradient are empty.
    """
    native().update_tables(call, grad, argmax, grads, targets, torch.get_num_threads())


def sum_by_id(ids: Tensor, values: Tensor) -> Rows:
    """See `padless.ops.tables.sum_by_id`."""
    results: list[Rows] = []

    def allocate(counts: list[int]) -> list[Rows]:
        dtype = wide_dtype(values.dtype)
        results.append(_new_rows(counts[0], values.shape[1], dtype))
        return results

    native().sum_by_id(ids, values, allocate, torch.get_num_threads())
    return results[0]


def update(op: str, updates: Sequence[Update]) -> None:
    """Apply all of the updates, or raise IndexError and apply none of them."""
    kernel, merged = native(), []
    for each in updates:
        if each.rows is not None and not each.distinct and not kernel.ascending(each.rows):
            rows, grad = sum_by_id(each.rows, each.grad.view(each.rows.shape[0], each.target.width))
            each = Update(each.target, rows, grad, each.keys)
        merged.append(each)
    kernel.update(op, merged, torch.get_num_threads())


def _new_rows(count: int, width: int, dtype: torch.dtype) -> Rows:
    return torch.empty(count, dtype=torch.int64, device="cpu"), pooled_empty((count, width), dtype)

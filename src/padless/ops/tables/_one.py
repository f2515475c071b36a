"""One lookup in one table, from eager code straight to the CPU kernels.

A few ids take the kernels a microsecond or two, and the op's checks and records many times that.
Here the kernels' own checks do. If they refuse a tensor the result is None, and the caller goes by
the op, which either takes it or says what is wrong.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from padless import _torch
from padless._core.checks import check_storage
from padless._core.define import BackwardPass
from padless._core.route import eager_cpu_kernels, needs_reference_backward
from padless.ops.tables import _cpu, _handover, _lookup
from padless.ops.tables._arguments import padding_row
from padless.ops.tables._call import EACH, MAX, MIN, MODES, UNSET, Lookup, LookupCall
from padless.ops.tables._int8_table import try_int8

PLAIN_TYPES = (Parameter, Tensor)
_REFUSALS = (IndexError, KeyError, RuntimeError, TypeError, ValueError)


def try_bags_on_cpu(
    op: str,
    ids: Any,
    offsets: Any,
    has_last: bool,
    table: Any,
    mode: str,
    weights: Any,
    padding_idx: int | None,
    sparse: bool,
    by_frequency: bool,
) -> Tensor | None:
    """Bags as torch takes them: `[N]` ids with offsets, or `[B, L]` ids with None."""
    if type(ids) is not Tensor or type(table) not in PLAIN_TYPES or not table.is_cpu:
        known = MODES.get(mode) if type(mode) is str else None
        return try_int8(ids, offsets, has_last, table, known, weights, padding_idx)
    if (kernel := eager_cpu_kernels()) is None:
        return None
    if weights is not None and type(weights) not in PLAIN_TYPES:
        return None
    if offsets is not None and type(offsets) is not Tensor:
        return None
    records = torch.is_grad_enabled() and (
        table.requires_grad or (weights is not None and weights.requires_grad)
    )
    try:
        if not ids.is_contiguous():
            ids = check_storage(op, "ids", ids).contiguous()
        rows, width = table.shape
        bags = ids.shape[0] if offsets is None else offsets.numel() - has_last
        number = MODES[mode]
        padding = UNSET if padding_idx is None else padding_row(op, padding_idx, rows)
        argmax = whole = None
        if records:
            if number in (MAX, MIN):
                argmax = ids.new_empty(bags, width, dtype=torch.int32)
            if offsets is None or not has_last or offsets.dtype is not torch.int64:
                whole = ids.new_empty(bags + 1, dtype=torch.int64)
        out, threads = table.new_empty(bags, width), torch.get_num_threads()
        kernel.lookup_one(
            table, ids, offsets, weights, number, padding, out, argmax, whole, threads
        )
    except _REFUSALS:
        return None
    if _handover.owners:  # even with no gradient for the table, others may depend on its rows
        _handover.check_use(op, [table], [sparse])
    if not records:
        return out
    if offsets is None:
        ids, weights = ids.view(-1), None if weights is None else weights.view(-1)
    saved = ids, offsets if whole is None else whole, argmax
    return _apply(table, weights, (out, saved, op, number, padding, sparse, by_frequency))


def record_rows(
    op: str,
    rows: Tensor,
    ids: Tensor,
    table: Tensor,
    padding: int,
    sparse: bool,
    by_frequency: bool,
) -> Tensor:
    """`rows`, which are `table[ids]` from outside autograd, with the kernels' backward pass."""
    saved = (ids if ids.ndim == 1 else ids.reshape(-1)).contiguous(), None, None
    if _handover.owners:
        _handover.check_use(op, [table], [sparse])
    return _apply(table, None, (rows, saved, op, EACH, padding, sparse, by_frequency))


class TableLookup(torch.autograd.Function):
    """Gives the op's backward pass to a result that is already made."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weights: Tensor | None, lookup: tuple[Any, ...]) -> Tensor:
        out, saved, *ctx.options = lookup
        ctx.shape = table.shape
        ctx.set_materialize_grads(False)
        # A table that is not saved is free to change before the backward pass.
        ctx.save_for_backward(*saved, weights, table if ctx.needs_input_grad[1] else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, Any, None]:
        ids, offsets, argmax, weights, table = ctx.saved_tensors
        (op, mode, padding, sparse, by_frequency), (rows, width) = ctx.options, ctx.shape
        if grad is None:
            return None, None, None
        if grad.ndim != 2:
            grad = grad.reshape(ids.shape[0], width)
        lookups = [Lookup(0, ids, offsets, weights, mode, padding)]
        call = LookupCall(op, [table], [rows], [width], lookups, [sparse], 0.0, by_frequency, True)
        of_table, of_weights, _ = ctx.needs_input_grad
        if not eager_cpu_kernels() or needs_reference_backward(grad):
            flags = [Lookup(0, False, False, of_weights)]  # type: ignore[arg-type]
            wanted = call._replace(tables=[of_table], lookups=flags)
            found = _lookup.backward(BackwardPass(call, [argmax], (grad, None), wanted, ctx))
            return (
                found.tables[0] if of_table else None,
                found.lookups[0].weights if of_weights else None,
                None,
            )
        grad, table_grad, weights_grad = grad.contiguous(), None, None
        if sparse and _handover.owners:
            (of_table,) = _handover.hand_over(call, grad, argmax, ctx, [of_table])
        if of_weights:
            _cpu.weight_gradients(call, grad, [weights_grad := torch.empty_like(weights)])
        if of_table and sparse:
            (pair,) = _cpu.sparse_gradients(call, grad, argmax, [True])
            table_grad = _torch.sparse_rows(*pair, ctx.shape)
        elif of_table:
            _cpu.dense_gradients(call, grad, argmax, [table_grad := grad.new_empty(rows, width)])
        return table_grad, weights_grad, None


_apply = _torch.quick_apply(TableLookup)

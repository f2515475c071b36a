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
from padless._core.define import BackwardPass
from padless._core.route import eager_cpu_kernels, needs_reference_backward
from padless.ops.tables import _cpu, _handover, _lookup
from padless.ops.tables._arguments import padding_row
from padless.ops.tables._call import EACH, MAX, MIN, MODES, UNSET, Lookup, LookupCall
from padless.ops.tables._int8 import try_int8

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
    records = torch.is_grad_enabled()
    if weights is not None and (type(weights) is not Tensor or (records and weights.requires_grad)):
        return None
    if offsets is not None and type(offsets) is not Tensor:
        return None
    try:
        rows, width = table.shape
        bags = ids.shape[0] if offsets is None else offsets.numel() - has_last
        number = MODES[mode]
        padding = UNSET if padding_idx is None else padding_row(op, padding_idx, rows)
        argmax = whole = None
        if records := records and table.requires_grad:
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
    if not records:
        return out
    if offsets is None:
        ids, weights = ids.view(-1), None if weights is None else weights.view(-1)
    saved = ids, offsets if whole is None else whole, weights, argmax
    return _record(table, (out, saved, op, number, padding, sparse, by_frequency))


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
    saved = (ids if ids.ndim == 1 else ids.reshape(-1)).contiguous(), None, None, None
    return _record(table, (rows, saved, op, EACH, padding, sparse, by_frequency))


def _record(table: Tensor, lookup: tuple[Any, ...]) -> Tensor:
    if _handover.owners:
        _handover.check_use(lookup[2], [table], [lookup[5]])
    return _apply(table, lookup)


class TableLookup(torch.autograd.Function):
    """Gives the op's backward pass to a result that is already made."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, lookup: tuple[Any, ...]) -> Tensor:
        out, saved, *ctx.options = lookup
        ctx.shape = table.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, None]:
        ids, offsets, weights, argmax = ctx.saved_tensors
        (op, mode, padding, sparse, by_frequency), (rows, width) = ctx.options, ctx.shape
        if grad is None:
            return None, None
        if grad.ndim != 2:
            grad = grad.reshape(ids.shape[0], width)
        spec = Lookup(0, ids, offsets, weights, mode, padding)
        call = LookupCall(op, [None], [rows], [width], [spec], [sparse], 0.0, by_frequency, True)
        if _handover.owners or not eager_cpu_kernels() or needs_reference_backward(grad):
            flags: Any = [True], [Lookup(0, False, False, False)]  # type: ignore[arg-type]
            wanted = call._replace(tables=flags[0], lookups=flags[1])
            given = BackwardPass(call, [argmax], (grad, None), wanted, ctx)
            return _lookup.backward(given).tables[0], None
        if sparse:
            (found,) = _cpu.sparse_gradients(call, grad.contiguous(), argmax, [True])
            return _torch.sparse_rows(*found, ctx.shape), None
        out = grad.new_empty(rows, width)
        _cpu.dense_gradients(call, grad.contiguous(), argmax, [out])
        return out, None


_apply = _torch.quick_apply(TableLookup)

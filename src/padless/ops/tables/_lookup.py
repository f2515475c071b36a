"""The one op behind `pool`, `embedding`, `embedding_bag` and `embedding_bags`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._backend import backend_of
from padless._core.define import BackwardPass, define_op
from padless._core.route import needs_reference_backward, tracing
from padless.ops.tables import _handover, _int8, _onnx, _reference
from padless.ops.tables._call import UNSET, LookupCall, Pooled, keeps_argmax, result_shape
from padless.ops.tables._gradients import gradients
from padless.ops.tables._int8_table import Int8Table
from padless.ops.tables._route import kernels_for, wants_reference


def run(call: LookupCall) -> Tensor:
    """The differentiable `[B, width]` result of a call whose shapes and dtypes are checked."""
    for table in call.tables:
        if type(table) is Int8Table:
            out = _int8.by_kernel(call)
            return run(_int8.on_gathered_rows(call)) if out is None else out
    first: Any = call.tables[0]
    traced = tracing()
    if not traced and _handover.owners:
        _handover.check_use(call.op, call.tables, call.sparse)
    # torch.jit.trace cannot record an op that takes a list of sizes.
    if wants_reference(first) or (traced and not torch.compiler.is_compiling()):
        return _reference.lookup(call)
    return lookup(call).out


def _empty_result(call: LookupCall) -> Pooled:
    first: Any = call.tables[0]
    out = first.new_empty(*result_shape(call))
    return Pooled(out, torch.zeros_like(out, dtype=torch.int32) if keeps_argmax(call) else None)


def _save(call: LookupCall, result: Pooled) -> tuple[LookupCall, Sequence[Tensor | None]]:
    if not call.for_backward:  # a program that was exported for inference is being trained
        call = call._replace(for_backward=True)
        result = lookup(_contiguous(call)) if keeps_argmax(call) else result
    # A table that is not saved is free to change, or to die, before the backward pass.
    tables: list[Tensor | None] = [None] * len(call.tables)
    for each in call.lookups:
        if each.max_norm != UNSET or (each.weights is not None and each.weights.requires_grad):
            tables[each.table] = call.tables[each.table]
    return call._replace(tables=tables), [result.argmax]


def backward(given: BackwardPass) -> LookupCall:
    call, (argmax,), (grad, _), wanted, node = given
    if grad is None:
        return wanted._replace(tables=[None] * len(call.tables), lookups=_no_weights(wanted))
    if needs_reference_backward(grad):
        return differentiate(call, grad, wanted, argmax)
    tables = wanted.tables
    if node is None:
        call = _contiguous(call)
    elif _handover.owners:
        tables = _handover.hand_over(call, grad, argmax, node, tables)
    tables, weights = gradients(
        call, grad, argmax, tables, [each.weights for each in wanted.lookups]
    )
    if node is not None and any(call.sparse) and (not grad.is_cpu or backend_of(grad) == "triton"):
        _keep_coalesced([each for each, _ in node.next_functions], tables)
    pairs = zip(wanted.lookups, weights, strict=True)
    lookups = [each if found is None else each._replace(weights=found) for each, found in pairs]
    return wanted._replace(tables=tables, lookups=lookups)


@define_op(
    "table_lookup",
    fake=_empty_result,
    save=_save,
    backward=backward,
    onnx=_onnx.lookup,
    contiguous=True,
)
def lookup(call: LookupCall) -> Pooled:
    result = _empty_result(call)
    kernels_for(result.out).forward(call, *result)
    return result


def differentiate(
    call: LookupCall, grad: Tensor, wanted: LookupCall, argmax: Tensor | None = None
) -> LookupCall:
    """The backward pass by the reference, which can be batched or differentiated again."""
    # Where a table was not saved, its gradient does not depend on its values.
    zero = torch.zeros((), dtype=grad.dtype, device=grad.device)
    tables: list[Tensor | None] = [
        zero.expand(rows, width) if table is None else table
        for table, rows, width in zip(call.tables, call.rows, call.widths, strict=True)
    ]
    return lookup.differentiate(
        lambda call: Pooled(_reference.lookup(call, argmax), None),
        call._replace(tables=tables),
        Pooled(grad, None),
        wanted,
    )


def _no_weights(call: LookupCall) -> list[Any]:
    return [each._replace(weights=None) for each in call.lookups]


def _contiguous(call: LookupCall) -> LookupCall:
    """A recorded graph may be run on tensors with other strides."""
    return lookup.fields.map(Tensor.contiguous, call)


def _keep_coalesced(nodes: Sequence[Any], grads: Sequence[Tensor | None]) -> None:
    """Autograd clears `is_coalesced` as it stores a gradient, and a GPU would then sort it again.

    After the pass, a `.grad` that still has our rows was neither added to nor replaced.
    """

    def rows_of(grad: Tensor | None) -> object:
        is_sparse = grad is not None and grad.is_sparse
        return _torch.sparse_indices(grad).untyped_storage() if is_sparse else None

    ours = [
        (node.variable, rows)
        for node, grad in zip(nodes, grads, strict=False)
        if (rows := rows_of(grad)) is not None and hasattr(node, "variable")
    ]

    def restore() -> None:
        for table, rows in ours:
            if rows_of(table.grad) is rows:
                _torch.set_coalesced(table.grad, True)

    if ours:
        _torch.queue_callback(restore)

"""The lookup op's place in autograd, when run eagerly and when traced."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from padless._backend import backend_for
from padless.ops._dispatch import batched, define_op, reference_gradients
from padless.ops.lookup import _ops, _owners, _reference
from padless.ops.lookup._call import UNSET, Call, Lookup, has_winners, result_shape


def inputs_of(call: Call) -> list[Tensor | None]:
    """What can have a gradient: each table, and then each lookup's weights."""
    return call.tables + [lookup.weights for lookup in call.lookups]


class Lookups(torch.autograd.Function):
    """`recorded(call, *inputs_of(call))`. Only this route hands tables over to their owners."""

    @staticmethod
    def forward(ctx: Any, call: Call, *_: Tensor | None) -> Tensor:
        out, winners = _ops.forward(call, True)
        _save(ctx, call, winners)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, winners = _restore(ctx)
        wanted = list(ctx.needs_input_grad[1:])
        if _owners.owners and not torch.is_grad_enabled():
            nodes = [node for node, _ in ctx.next_functions]
            wanted = _owners.hand_over(call, grad, winners, nodes, wanted)
        found = _backward(call, grad, winners, wanted)
        if any(compress(wanted, call.sparse)) and backend_for(grad.device.type) == "triton":
            _keep_coalesced([node for node, _ in ctx.next_functions], found)
        return None, *found


# `Function.apply` spends 4 us preparing for torch.func, which never comes this way.
recorded = super(torch.autograd.Function, Lookups).apply


def traced(call: Call) -> Tensor:
    return torch.ops.padless.lookup(*_ops.spread(call))[0]


def _save(ctx: Any, call: Call, winners: Tensor | None) -> None:
    # A table that is not saved is free to change, or to die, before the backward pass.
    tables: list[Tensor | None] = [None] * len(call.tables)
    tensors: list[Tensor | None] = []
    options = []
    for table, ids, offsets, weights, mode, padding_idx, max_norm in call.lookups:
        if max_norm != UNSET or (weights is not None and weights.requires_grad):
            tables[table] = call.tables[table]
        tensors += ids, offsets, weights
        options.append((table, mode, padding_idx, max_norm))
    ctx.save_for_backward(*tensors, *tables, winners)
    ctx.rest = call.op, call.shapes, options, call.sparse, call.empty, call.by_frequency


def _restore(ctx: Any) -> tuple[Call, Tensor | None]:
    op, shapes, options, *rest = ctx.rest
    *saved, winners = ctx.saved_tensors
    lookups = [
        Lookup(table, saved[3 * i], saved[3 * i + 1], saved[3 * i + 2], mode, padding_idx, max_norm)
        for i, (table, mode, padding_idx, max_norm) in enumerate(options)
    ]
    return Call(op, saved[3 * len(lookups) :], shapes, lookups, *rest), winners


def _backward(
    call: Call, grad: Tensor, winners: Tensor | None, wanted: list[bool]
) -> Sequence[Tensor | None]:
    if not any(wanted):
        return [None] * len(wanted)
    again = torch.is_grad_enabled()
    if not again and not batched(grad):
        return _ops.backward(call, grad, winners, wanted)
    with torch.enable_grad():
        # Where a table was not saved, its gradient does not depend on its values.
        zero = torch.zeros((), dtype=grad.dtype, device=grad.device)
        tables: list[Tensor | None] = [
            zero.expand(shape).requires_grad_(is_wanted) if table is None else table
            for table, shape, is_wanted in zip(call.tables, call.shapes, wanted, strict=False)
        ]
        lookups = [
            each if each.weights is None else each._replace(weights=each.weights.view(-1))
            for each in call.lookups
        ]
        call = call._replace(tables=tables, lookups=lookups)
        return reference_gradients([_reference.lookup(call, winners)], [grad], inputs_of(call))


def _keep_coalesced(nodes: Sequence[Any], grads: Sequence[Tensor | None]) -> None:
    """Autograd clears `is_coalesced` as it stores a gradient, and a GPU would then sort it again.

    After the pass, a `.grad` that still has our rows was neither added to nor replaced.
    """
    ours = [
        (node.variable, grad._indices().untyped_storage())
        for node, grad in zip(nodes, grads, strict=False)
        if grad is not None and grad.is_sparse and hasattr(node, "variable")
    ]

    def restore() -> None:
        for table, rows in ours:
            grad = table.grad
            if grad is not None and grad.is_sparse and grad._indices().untyped_storage() is rows:
                grad._coalesced_(True)

    torch.autograd.Variable._execution_engine.queue_callback(restore)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    call = _ops.gathered(args)
    out = args[0][0].new_empty(result_shape(call))
    return out, out.new_empty(out.shape if has_winners(call) else 0, dtype=torch.int32)


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = _ops.gathered(inputs, contiguous=False)
    _save(ctx, call, output[1] if has_winners(call) else None)


def _backward_traced(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Any, ...]:
    call, winners = _restore(ctx)
    tables_wanted, weights_wanted, *rest = ctx.needs_input_grad
    remaining, count = iter(weights_wanted), len(call.tables)
    weighted = [lookup.weights is not None for lookup in call.lookups]
    wanted = [*tables_wanted, *(is_weighted and next(remaining) for is_weighted in weighted)]
    found = _backward(call, grad, winners, wanted)
    # Autograd wants a list wherever it saw a list of tensors.
    nothing = [[None] * len(each) if isinstance(each, list) else None for each in rest]
    return list(found[:count]), list(compress(found[count:], weighted)), *nothing


@define_op(
    "lookup",
    schema=f"(Tensor[] tables, {_ops.CALL_SCHEMA}) -> (Tensor, Tensor)",
    fake=_fake,
    save=_save_traced,
    backward=_backward_traced,
)
def _lookup(*args: Any) -> tuple[Tensor, Tensor]:
    out, winners = _ops.compute(_ops.gathered(args), True)
    return out, out.new_empty(0, dtype=torch.int32) if winners is None else winners

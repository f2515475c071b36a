"""Applying an optimizer's rule to a whole parameter, or to some rows of one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from padless._backend import backend_of
from padless._core.late_errors import check_errors
from padless.ops.tables import _reference, _update_reference
from padless.ops.tables._route import kernels_for, wants_reference
from padless.ops.tables._rules import (
    FTRL,
    Rule,
    Target,
    Update,
    make_step,
    make_target,
    new_state,
    state_names,
)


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
    return kernels_for(values).sum_by_id(ids.contiguous(), values.contiguous())


def initial_state(rule: Rule, table: Tensor) -> dict[str, Tensor]:
    """The rule's state before any step. Like the table, each tensor is indexed by row first."""
    return {name: new_state(rule, name, table) for name in state_names(rule)}


def update_rows(
    rule: Rule,
    step: int,
    table: Tensor,
    state: Mapping[str, Tensor],
    rows: Tensor,
    grad: Tensor,
    *,
    keys: Tensor | None = None,
) -> None:
    """Apply a rule to some rows of a table and of its state, in place. The rest stay as they are.

    Args:
        rule: From `make_rule(op, name, **options)`.
        step: The number of this step, counted from 1.
        table: `[V, D]`.
        state: From `initial_state`.
        rows: `[U]` distinct int64 rows, in any order.
        grad: `[U, D]`, in the dtype of the table or of the state. `sum_by_id` makes these.
        keys: `[U]` int64 that seed the rounding of a 16-bit table, where a row's place is not what
            identifies it.

    Example:
        >>> from padless.ops.tables import make_rule
        >>> rule, table = make_rule("demo", "adagrad", lr=1.0), torch.full((2, 1), 10.0)
        >>> state = initial_state(rule, table)
        >>> update_rows(rule, 1, table, state, torch.tensor([1]), torch.tensor([[2.0]]))
        >>> table.tolist(), state["sum"].tolist()
        ([[10.0], [9.0]], [[0.0], [4.0]])
    """
    tensors = [state[name] for name in state_names(rule)]
    target = make_target(make_step(rule, step, True), table, tensors, True)
    apply_updates("update_rows", [Update(target, rows, grad, keys)])


def apply_updates(op: str, updates: Sequence[Update], differentiable: bool = False) -> None:
    """Apply many updates in one call to each device. A bad row stops all of its device's.

    With `differentiable`, autograd records them.
    """
    by_device: dict[torch.device, list[Update]] = {}
    for update in updates:
        by_device.setdefault(update.grad.device, []).append(update)
    for batch in by_device.values():
        first = batch[0].target
        plain = all(_update_reference.is_plain(each.target.param) for each in batch)
        if plain and not differentiable and has_update_kernel(first.step.kind, first.param):
            _run_kernel(op, batch)
        else:
            check_errors()  # a GPU's kernel would refuse a step that follows a bad id
            _update_reference.update(op, batch, differentiable)


def has_update_kernel(kind: int, param: Tensor) -> bool:
    return not wants_reference(param) and (kind != FTRL or backend_of(param) != "triton")


def _run_kernel(op: str, updates: Sequence[Update]) -> None:
    copies: list[tuple[Tensor, Tensor]] = []
    batch = [
        Update(
            target if is_contiguous(target) else _contiguous_copy(target, copies),
            None if rows is None else rows.contiguous(),
            grad.contiguous(),
            None if keys is None else keys.contiguous(),
            distinct,
        )
        for target, rows, grad, keys, distinct in updates
    ]
    kernels_for(batch[0].grad).update(op, batch)
    for original, copy in copies:
        original.detach().copy_(copy)
    mark_written([update.target for update in updates])


def is_contiguous(target: Target) -> bool:
    return target.param.is_contiguous() and all(map(Tensor.is_contiguous, target.state))


def mark_written(targets: Sequence[Target]) -> None:
    """Tell autograd of a kernel's writes, so that it refuses a stale saved copy."""
    torch.autograd.graph.increment_version([target.param for target in targets])


def _contiguous_copy(target: Target, copies: list[tuple[Tensor, Tensor]]) -> Target:
    originals = [target.param, *target.state]
    param, *state = made = [tensor.detach().contiguous() for tensor in originals]
    copies += zip(originals, made, strict=True)
    return target._replace(param=param, state=state)

"""`step_in_backward`: updating sparse tables as the last act of the backward pass.

Waiting for the end of the pass means that every use of a table is known before any is changed, and
that nothing else in the pass reads a table that has already moved.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from padless import _torch
from padless._backend import backend_of
from padless.ops.tables import (
    Handover,
    has_update_kernel,
    is_contiguous,
    joined,
    kernels_for,
    mark_written,
    owners,
    refuse_second_use,
)
from padless.optim._group import Change, Group, apply_gradients
from padless.optim._sparse import SparseGradient
from padless.optim._stepper import Stepper

Uses = list[tuple[Handover, int]]


class Owner(Stepper):
    """What the lookup op sees of an optimizer."""

    def fuses(self, table: Tensor) -> bool:
        # A user's hook must see the gradient.
        if any(_torch.gradient_hooks(table)) or not table.requires_grad:
            return False
        hooks = _torch.post_accumulate_hooks(table)
        return all(hook is _gradient_arrived for hook in hooks) and self.takes(table)

    def receive(self, handover: Handover) -> None:
        _Pass.current().handovers.append(handover)


def stepper_of(param: Tensor) -> Stepper | None:
    return cast(Stepper | None, owners.get(id(param)))


def watch_gradient(table: Tensor) -> None:
    if table.requires_grad and _gradient_arrived not in _torch.post_accumulate_hooks(table):
        table.register_post_accumulate_grad_hook(_gradient_arrived)


def _gradient_arrived(param: Tensor) -> None:
    """Catches the sparse gradients of torch's own layers, of compiled code and of the reference."""
    grad, stepper = param.grad, stepper_of(param)
    if grad is None or type(grad) is SparseGradient:
        return
    if not grad.is_sparse:
        if stepper is None:  # it is not a table, so spare its later gradients this call
            _torch.remove_post_accumulate_hook(param, _gradient_arrived)
    elif stepper and stepper.takes(param) and not torch.is_grad_enabled():
        _Pass.current().with_gradients.append(param)
    elif type(grad) is Tensor:
        grad.__class__ = SparseGradient


class _Pass:
    """The updates that one backward pass owes. Only the autograd engine keeps it alive."""

    _running: ClassVar["WeakValueDictionary[int, _Pass]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.handovers: list[Handover] = []
        self.with_gradients: list[Tensor] = []

    @classmethod
    def current(cls) -> "_Pass":
        fresh = cls()
        found = cls._running.setdefault(_torch.current_graph_task(), fresh)
        if found is fresh:
            # Queued twice, it comes after every callback of the pass, such as DDP's all-reduce.
            _torch.queue_callback(lambda: _torch.queue_callback(fresh.finish))
        return found

    @_torch.disable_dynamo
    @torch.no_grad()
    def finish(self) -> None:
        uses: dict[Tensor, Uses] = {table: [] for table in self.with_gradients}
        for handover in self.handovers:
            for place, table in enumerate(handover.tables):
                if table is not None:
                    uses.setdefault(table, []).append((handover, place))
        owned = _owned(uses)
        try:
            self._update(uses, owned)
        finally:
            for table in owned:
                if table.grad is not None and table.grad.is_sparse:
                    table.grad = None
        for table, (stepper, group) in owned.items():
            stepper.after_update(table, group)

    def _update(self, uses: dict[Tensor, Uses], owned: dict[Tensor, tuple[Stepper, Group]]) -> None:
        for table, (stepper, group) in owned.items():
            if stepper.is_updated(table) or not (table.grad is None or table.grad.is_sparse):
                refuse_second_use(group.op, table)
        fused: dict[int, Change] = {}
        unfused = []
        for table, (stepper, group) in owned.items():
            stepper.before_update(table, group, uses[table])
            if (change := self._fuse(table, group, uses[table])) is None:
                _accumulate(table, uses[table])
                unfused.append((group, table))
            else:
                fused[id(table)] = change
        work = [(each, [fused.get(id(table)) for table in each.tables]) for each in self.handovers]
        work = [(each, changes) for each, changes in work if any(changes)]
        # With no targets a kernel only checks the ids. A GPU heeds its forward pass's checks.
        for each, changes in work if unfused else work[1:]:
            if backend_of(each.grad) != "triton":
                _update_tables(each, [None] * len(changes))
        apply_gradients(unfused)
        for each, changes in work:
            _update_tables(each, changes)

    def _fuse(self, table: Tensor, group: Group, uses: Uses) -> Change | None:
        """The table's change, if one kernel can make it. Then one handover is left to name it."""
        # Momentum moves rows that were not used.
        if table.grad is not None or group.rule.momentum or group.differentiable:
            return None
        change = group.change(table, True)
        if not (has_update_kernel(group.rule.kind, table) and is_contiguous(change.target)):
            return None
        if len(uses) > 1:
            if (handover := joined(table, uses)) is None:
                return None
            self.handovers.append(handover)
            for each, place in uses:
                each.tables[place] = None
        return change


def _owned(uses: dict[Tensor, Uses]) -> dict[Tensor, tuple[Stepper, Group]]:
    """The optimizer and the group of each table. A hook may have left some to the ordinary step."""
    owned, groups = {}, dict[int, Group]()
    for table, its_uses in uses.items():
        stepper = stepper_of(table)
        has_work = its_uses or (table.grad is not None and table.grad.is_sparse)
        if stepper and has_work and (group := stepper.group_of(table, groups)):
            owned[table] = stepper, group
        else:
            _accumulate(table, its_uses)
    return owned


def _accumulate(table: Tensor, uses: Uses) -> None:
    for handover, place in uses:
        grad = handover.gradient(place)
        table.grad = grad if table.grad is None else table.grad + grad


def _update_tables(handover: Handover, changes: Sequence[Change | None]) -> None:
    call, grad, argmax, _, grads = handover
    targets: list[Any] = [change and change.target for change in changes]
    kernels_for(grad).update_tables(call, grad, argmax, targets, grads)
    mark_written([target for target in targets if target])
    for change in filter(None, changes):
        change.commit()

"""`step_in_backward`: updating sparse tables as the last act of the backward pass.

Waiting for the end of the pass means that every use of a table is known before any is changed, and
that nothing else in the pass reads a table that has already moved.
"""

from collections.abc import Callable, Iterable
from typing import ClassVar, NoReturn, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from padless._backend import backend_of
from padless.ops.tables import Handover, kernels_for, mark_written, owners, state_names
from padless.optim._plan import Plan


class Stepper:
    """One optimizer's tables, and what has happened to them in this step.

    GradScaler and clipping show themselves only after the backward pass. A loop that has them does
    so in its first step, so until that ends, the rows that it changed can be put back.
    """

    def __init__(self) -> None:
        self.plans: dict[Tensor, Plan] = {}
        self.stepped: set[Tensor] = set()
        self._tried: set[Tensor] = set()
        self._undo: dict[Tensor, Callable[[], None]] = {}

    def adopt(self, plan: Plan) -> None:
        for param in plan.group["params"]:
            self.plans[param] = plan
            owners[id(param)] = self
            hooks = param._post_accumulate_grad_hooks or {}
            if param.requires_grad and _gradient_arrived not in hooks.values():
                param.register_post_accumulate_grad_hook(_gradient_arrived)

    def fuses(self, table: Tensor) -> bool:
        # A user's hook must see the gradient, and momentum moves rows that were not used.
        return not table._backward_hooks and not self.plans[table].group.get("momentum")

    def receive(self, handover: Handover) -> None:
        _Pass.current().handovers.append(handover)

    def before_update(self, table: Tensor, ids: Iterable[Tensor | None]) -> None:
        if table in self._tried:
            self._undo.pop(table, None)
        else:
            self._tried.add(table)
            self._undo[table] = _snapshot(
                self.plans[table], table, [each for each in ids if each is not None]
            )

    def confirm(self) -> None:
        self.stepped.clear()
        self._undo.clear()

    def refuse(self, problem: str) -> NoReturn:
        for undo in self._undo.values():
            undo()
        self._tried -= self._undo.keys()
        self.confirm()
        raise RuntimeError(f"{problem} Use step_in_backward=False.")


def stepper_of(param: Tensor) -> Stepper | None:
    return cast(Stepper | None, owners.get(id(param)))


def release(params: Iterable[Tensor]) -> None:
    for param in params:
        owners.pop(id(param), None)


def _gradient_arrived(param: Tensor) -> None:
    """Catches the sparse gradients of torch's own layers, of compiled code and of the reference."""
    if param.grad is not None and param.grad.is_sparse and id(param) in owners:
        _Pass.current().with_gradients.append(param)


class _Pass:
    """The updates that one backward pass owes. Only the autograd engine keeps it alive."""

    _running: ClassVar["WeakValueDictionary[int, _Pass]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.handovers: list[Handover] = []
        self.with_gradients: list[Tensor] = []

    @classmethod
    def current(cls) -> "_Pass":
        fresh = cls()
        found = cls._running.setdefault(torch._C._current_graph_task_id(), fresh)
        if found is fresh:
            # Queued twice, it comes after every callback of the pass, such as DDP's all-reduce.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(fresh.finish))
        return found

    @_disable_dynamo
    @torch.no_grad()
    def finish(self) -> None:
        fused = [table for each in self.handovers for table in each.tables if table is not None]
        try:
            steppers = self._check(fused)
            fresh: dict[Plan, Plan] = {}
            plans = {}
            for table, stepper in steppers.items():
                plan = stepper.plans[table]
                plans[table] = fresh.get(plan) or fresh.setdefault(plan, plan.afresh())
            for plan in fresh.values():
                plan.read_rule()
            for call, grad, argmax, tables in self.handovers[1:]:
                # With no targets, this only checks the ids. A GPU heeds its forward pass's checks.
                if backend_of(grad) != "triton":
                    kernels_for(grad).update_tables(call, grad, argmax, [None] * len(tables))
            for handover in self.handovers:
                _update_tables(handover, steppers, plans)
            for table in self.with_gradients:
                steppers[table].before_update(table, [cast(Tensor, table.grad)._indices()[0]])
            if self.with_gradients:
                Plan.apply_gradients((plans[table], table) for table in self.with_gradients)
        finally:
            for table in self.with_gradients:
                table.grad = None
        for table, stepper in steppers.items():
            stepper.stepped.add(table)

    def _check(self, fused: list[Tensor]) -> dict[Tensor, Stepper]:
        steppers: dict[Tensor, Stepper] = {}
        for place, table in enumerate(fused + self.with_gradients):
            stepper = cast(Stepper, stepper_of(table))
            used_elsewhere = place < len(fused) and table.grad is not None
            if used_elsewhere or table in steppers or table in stepper.stepped:
                raise RuntimeError(
                    f"{stepper.plans[table].op}: with step_in_backward=True a table cannot be used "
                    f"twice in a step, but one of shape {list(table.shape)} was. Look it up once, "
                    "with embedding_bags if need be, and call step() after each backward(). For "
                    "tied weights or gradient accumulation, use step_in_backward=False."
                )
            steppers[table] = stepper
        return steppers


def _update_tables(
    handover: Handover, steppers: dict[Tensor, Stepper], plans: dict[Tensor, Plan]
) -> None:
    call, grad, argmax, tables = handover
    changes = []
    for place, table in enumerate(tables):
        if table is not None:
            steppers[table].before_update(
                table, (each.ids for each in call.lookups if each.table == place)
            )
        changes.append(None if table is None else plans[table].change(table, True))
    targets = [change and change.target for change in changes]
    kernels_for(grad).update_tables(call, grad, argmax, targets)
    mark_written([target for target in targets if target])
    for change in filter(None, changes):
        change.commit()


def _snapshot(plan: Plan, table: Tensor, ids: list[Tensor]) -> Callable[[], None]:
    """A function that puts these rows of a table, and its state, back as they are now."""
    rows = torch.cat(ids).long().clamp(0, max(table.shape[0] - 1, 0))
    if plan.group.get("momentum"):
        rows = torch.arange(table.shape[0], device=table.device)
    elif rows.is_cpu:  # elsewhere this would wait for the device
        rows = rows.unique()
    state = dict(plan.states.get(table, ()))
    if "step" in state:  # a GPU counts in place
        state["step"] = state["step"].clone()
    tensors = [
        table.detach(),
        *(state[name] for name in state_names(plan.read_rule()) if name in state),
    ]
    saved = [tensor[rows] for tensor in tensors]

    def undo() -> None:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor[rows] = values
        plan.states.pop(table, None)
        if state:
            plan.states[table] = state

    return undo

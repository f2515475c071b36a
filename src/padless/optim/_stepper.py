"""Holding `step_in_backward` to the ordinary step's result, between `backward()` and `step()`."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from padless import _torch
from padless.ops.tables import Handover, state_names
from padless.optim._group import Group


class Stepper:
    """Where an optimizer's tables are in its groups, and which have been updated in this step.

    It reads the groups and the state anew in every step, and does not keep the optimizer alive.

    Much of what is refused shows itself only after the update. A loop that does such a thing mostly
    does so from the start, so until a table's first step ends its rows can be put back.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._places: dict[int, tuple[int, int]] = {}
        # For each table that awaits `step()`: the step that it took, and how that left it.
        self._updated: dict[Tensor, tuple[object, object]] = {}
        # The tables that, in the ordinary step, would have a gradient, and a gradient of zeros.
        self._with_gradients: set[Tensor] = set()
        self._zeroed: set[Tensor] = set()
        self._tried: set[Tensor] = set()
        self._undo: dict[Tensor, Callable[[], None]] = {}

    def takes(self, table: Tensor) -> bool:
        """Whether the table is to be updated in backward. A hook on `step` needs its gradient."""
        group = self._find(table)
        if not (group and group.get("step_in_backward")):
            return False
        return not _torch.has_step_pre_hooks(self._optimizer())

    def group_of(self, table: Tensor, read: dict[int, Group]) -> Group | None:
        """The table's group. `read` holds those that have been read already."""
        if (group := self._find(table)) is None:
            return None
        return read.get(id(group)) or read.setdefault(id(group), self._optimizer()._read(group))

    def _find(self, table: Tensor) -> dict[str, Any] | None:
        groups = getattr(self._optimizer(), "param_groups", ())
        try:
            number, place = self._places[id(table)]
            if groups[number]["params"][place] is table:
                return groups[number]
        except LookupError:
            pass
        places = self._places = {}
        for number, group in enumerate(groups):
            for place, param in enumerate(group["params"]):
                # A table that is listed twice takes two steps, which are left to `step()`.
                places[id(param)] = (len(groups), 0) if id(param) in places else (number, place)
        number, _ = places.get(id(table), (len(groups), 0))
        return groups[number] if number < len(groups) else None

    def is_updated(self, table: Tensor) -> bool:
        return bool(self._updated) and table in self._updated

    def before_update(
        self, table: Tensor, group: Group, uses: Sequence[tuple[Handover, int]]
    ) -> None:
        if table in self._tried:
            return
        lookups = [each for its, place in uses for each in its.call.lookups if each.table == place]
        ids = [each.ids for each in lookups if each.ids is not None]
        if table.grad is not None:
            ids.append(_torch.sparse_indices(table.grad)[0])
        self._undo[table] = _snapshot(group, table, ids)

    def after_update(self, table: Tensor, group: Group) -> None:
        self._updated[table] = group.signature(), self._versions(table)
        self._with_gradients.add(table)

    def _versions(self, table: Tensor) -> object:
        state = self._optimizer().state.get(table, {})
        return [
            (each.data_ptr(), _torch.version(each)) if isinstance(each, Tensor) else each
            for each in (table, *state.values())
        ]

    def zero_grad(self, op: str, set_to_none: bool) -> None:
        for table in self._updated:
            self.refuse(op, "zero_grad() between backward() and step()", table)
        if set_to_none:
            self._with_gradients.clear()
        self._zeroed = set(self._with_gradients)

    def begin_step(self, op: str) -> dict[int, Group]:
        """Refuse the step if the ordinary one, taken now, would differ from the updates made.

        Returns the groups that it has read, by their ids.
        """
        while self._zeroed:  # a gradient of zeros counts as a step, and momentum acts on it
            table = self._zeroed.pop()
            if table.grad is None and table not in self._updated:
                nothing = table.new_empty(0, *table.shape[1:])
                rows = table.new_empty(0, dtype=torch.int64)
                table.grad = _torch.sparse_rows(rows, nothing, table.shape)
        read: dict[int, Group] = {}
        self._places.clear()
        for table, (signature, versions) in self._updated.items():
            group = self.group_of(table, read)
            if table.grad is not None:
                self.refuse(op, "a further gradient", table)
            if group is None or group.signature() != signature:
                self.refuse(op, "a change to a parameter group before step()", table)
            if self._versions(table) != versions:
                self.refuse(op, "a change to a table or its state before step()", table)
        return read

    def end_step(self) -> None:
        if self._undo:
            self._tried |= self._undo.keys() & self._updated.keys()
            self._undo.clear()
        self._updated.clear()
        self._places.clear()

    def refuse(self, op: str, what: str, table: Tensor | None = None) -> NoReturn:
        """End the step with an error, after undoing the updates that can be undone."""
        outcome = "stands"
        for each, (_, versions) in self._updated.items():
            if each in self._undo and self._versions(each) == versions:
                self._undo.pop(each)()
                outcome = "has been undone" if table is None or each is table else outcome
        self.end_step()
        which = "any table" if table is None else f"the table of shape {list(table.shape)}"
        raise RuntimeError(
            f"{op}: step_in_backward=True does not work with {what}. The update of {which} in "
            f"backward() {outcome}. Use step_in_backward=False."
        )


def _snapshot(group: Group, table: Tensor, ids: Iterable[Tensor]) -> Callable[[], None]:
    """A function that puts these rows of a table, and its state, back as they are now."""
    rows = torch.cat(list(ids)).long().clamp(0, max(table.shape[0] - 1, 0))
    if group.rule.momentum:
        rows = torch.arange(table.shape[0], device=table.device)
    elif rows.is_cpu:  # elsewhere this would wait for the device
        rows = rows.unique()
    states, state = group.states, dict(group.states.get(table, ()))
    if isinstance(state.get("step"), Tensor):  # a GPU counts in place
        state["step"] = state["step"].clone()
    tensors = [table.detach(), *(state[name] for name in state_names(group.rule) if name in state)]
    saved = [tensor[rows] for tensor in tensors]

    def undo() -> None:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor[rows] = values
        states.pop(table, None)
        if state:
            states[table] = state

    return undo

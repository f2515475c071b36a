"""From a parameter group and its state to updates, and back."""

from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless._backend import backend_for
from padless.ops.tables import NextStep, Rule, Step, Target, Update, apply_updates, check_ids
from padless.ops.tables import rules as _rules


class Change(NamedTuple):
    """A parameter's next step. Its state is untouched until `commit`, in case it is refused."""

    target: Target
    state: dict[str, Any]
    states: MutableMapping[Tensor, Any]

    def commit(self) -> None:
        if "step" in self.state and isinstance(self.target.step, Step):
            self.state["step"] = _count(self.target.step.number, self.target.param)
        if self.state:
            self.states[self.target.param] = self.state


class Plan:
    """A parameter group's rule. It holds no optimizer, so that dropping one ends its updates."""

    def __init__(
        self, op: str, name: str, group: dict[str, Any], states: MutableMapping[Tensor, Any]
    ) -> None:
        self.op, self.name, self.group, self.states = op, name, group, states
        self._rule: Rule | None = None
        self._rate: Tensor | None = None
        self._steps: dict[tuple[int, bool], Step] = {}

    def afresh(self) -> "Plan":
        """The same group, with its options to be read again: a scheduler may have changed them."""
        return Plan(self.op, self.name, self.group, self.states)

    def read_rule(self) -> Rule:
        if self._rule is None:
            options = {name: self.group[name] for name in _rules.RULES[self.name][1]}
            lr = options["lr"]
            if isinstance(lr, Tensor) and lr.numel() == 1 and _counts_on_device(lr):
                # Reading it would wait for the device, and freeze it in a CUDA graph.
                self._rate, options["lr"] = lr.detach().double(), 1.0
            self._rule = _rules.make_rule(self.op, self.name, **options)
        return self._rule

    def start(self) -> None:
        """Make Adagrad's state now, as torch does. The others make theirs at their first step."""
        if self.read_rule().kind in (_rules.ADAGRAD, _rules.ROWWISE_ADAGRAD):
            for param in self.group["params"]:
                self.states[param] = self.change(param, False).state

    def change(self, param: Tensor, sparse: bool) -> Change:
        rule = self.read_rule()
        state = dict(self.states.get(param, ()))
        # SGD keeps no count in torch. Here a 16-bit parameter's rounding needs one.
        done = int("momentum_buffer" in state)
        if "step" not in state and (rule.kind != _rules.SGD or param.element_size() == 2):
            state["step"] = _count(done, param)
        tensors, dtype = [], torch.promote_types(param.dtype, torch.float32)
        for name in _rules.state_names(rule):
            if name not in state:
                state[name] = _rules.new_state(rule, param)
            elif state[name].dtype != dtype or state[name].device != param.device:
                state[name] = state[name].to(param.device, dtype)  # the model has been converted
            tensors.append(state[name])
        if _counts_on_device(param):
            step: Step | NextStep = self._next_step(param, state, done, sparse)
        else:
            step = self._step(int(state.get("step", done)), sparse)
        return Change(_rules.make_target(step, param, tensors, sparse), state, self.states)

    def _step(self, done: int, sparse: bool) -> Step:
        if (step := self._steps.get((done, sparse))) is None:
            rule = self.read_rule()
            if self._rate is not None:
                rule = rule._replace(lr=float(self._rate))
            step = self._steps[done, sparse] = _rules.make_step(rule, done + 1, sparse)
        return step

    def _next_step(self, param: Tensor, state: dict[str, Any], done: int, sparse: bool) -> NextStep:
        rule, steps, rate = self.read_rule(), state.get("step"), self._rate
        if steps is not None and (steps.dtype != torch.float64 or steps.device != param.device):
            steps = state["step"] = _count(int(steps), param)
        rate = None if rate is None else rate.to(param.device)
        return NextStep(rule.kind, rule, sparse, steps, done + 1 if steps is None else 1, rate)

    @staticmethod
    def apply_gradients(params: Iterable[tuple["Plan", Tensor]]) -> None:
        changes, updates, op = [], [], ""
        for plan, param in params:
            op, grad = plan.op, plan._gradient(param)
            changes.append(plan.change(param, grad.is_sparse))
            target = changes[-1].target
            if grad.is_sparse:
                rows, values = grad._indices()[0], grad._values()
                updates.append(Update(target, rows, values, None, grad.is_coalesced()))
            else:
                updates.append(Update(target, None, grad))
        apply_updates(op, updates)
        for change in changes:
            change.commit()

    def _gradient(self, param: Tensor) -> Tensor:
        """The parameter's gradient, either dense or as sparse rows."""
        grad: Any = param.grad
        if not grad.is_sparse or grad.sparse_dim() != 1:
            return grad.to_dense()
        if not self.read_rule().momentum:
            return grad
        # Momentum keeps every row moving, as it does in torch.
        rows, values = grad._indices()[0], grad._values()
        check_ids(self.op, rows, param.shape[0])
        dense = values.new_zeros(param.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        return dense.index_add_(0, rows, values.to(dense.dtype))

    def loaded_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        """A copy of a parameter's saved state, in the dtypes and on the devices that steps use."""
        rule = self.read_rule()
        state = {name: value for name, value in saved.items() if value is not None}
        if "step" in state:
            state["step"] = _count(int(state["step"]), param)
        for name in state.keys() & _rules.state_names(rule):
            shape = _rules.state_shape(rule, param)
            if state[name].shape != shape:
                raise ValueError(
                    f"{self.op}: the saved {name!r} has shape {list(state[name].shape)}, but a "
                    f"parameter of shape {list(param.shape)} needs {list(shape)}."
                )
            state[name] = _rules.new_state(rule, param).copy_(state[name].to_dense())
        return state


def _counts_on_device(tensor: Tensor) -> bool:
    return backend_for("cpu" if tensor.is_cpu else tensor.device.type) == "triton"


def _count(steps: int, param: Tensor) -> Tensor:
    if _counts_on_device(param):
        return torch.full((), steps, dtype=torch.float64, device=param.device)
    # torch's float32 would stop counting at 2^24.
    dtype = torch.float32 if steps < 2**24 else torch.float64
    return torch.full((), steps, dtype=dtype, device="cpu")

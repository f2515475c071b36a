"""From a parameter group and its state to the updates of one step."""

import functools
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless import _torch
from padless._backend import backend_of
from padless._core.dtypes import FLOAT_DTYPES, wide_dtype
from padless.ops.tables import (
    NextStep,
    Rule,
    Step,
    Target,
    Update,
    apply_updates,
    check_ids,
    has_update_kernel,
    rules,
)
from padless.optim import _parameters
from padless.optim._sparse import as_plain_tensor

States = MutableMapping[Tensor, Any]


# A step reads its group up to three times, and checking the options is a tenth of a small one.
_remembered_rule = functools.lru_cache(maxsize=64)(rules.make_rule)
_CONSTANT_TYPES = frozenset([float, int, bool, tuple, type(None)])


def _are_constant(options: dict[str, Any]) -> bool:
    """A tensor can change in place, and a list has no hash."""
    betas = options.get("betas")
    values = [*options.values(), *betas] if type(betas) is tuple else options.values()
    return _CONSTANT_TYPES.issuperset(map(type, values))


class Change(NamedTuple):
    """A parameter's next step. Its state is untouched until `commit`, in case it is refused."""

    param: Tensor
    target: Target
    state: dict[str, Any]
    states: States

    def commit(self) -> None:
        if "step" in self.state and isinstance(self.target.step, Step):
            self.state["step"] = _count(self.target.step.number)
        if self.state:
            self.states.setdefault(self.param, {}).update(self.state)
        if self.param is not self.target.param:
            torch.autograd.graph.increment_version(self.param)


class Group:
    """A parameter group, with its options checked and as they stand now. It serves one step."""

    def __init__(self, op: str, rule_name: str, group: dict[str, Any], states: States) -> None:
        self.op, self.states = op, states
        self.differentiable = bool(group.get("differentiable")) and torch.is_grad_enabled()
        self._steps: dict[tuple[int, bool], Step] = {}
        self._options = {name: group[name] for name in rules.RULES[rule_name][1]}
        self._rate: Tensor | None = None
        lr = self._options["lr"]
        if isinstance(lr, Tensor) and lr.numel() == 1 and backend_of(lr) == "triton":
            # Reading it would wait for the device, and freeze it in a CUDA graph.
            self._rate, lr = lr, 1.0
        # As in torch, only the first rate must not be negative. A schedule may round below 0.
        lr = rules.real_number(op, "lr", lr)
        options = self._options | {"lr": abs(lr)}
        make = _remembered_rule if _are_constant(options) else rules.make_rule
        rule = make(op, rule_name, **options)
        self.rule = rule._replace(lr=lr) if lr < 0 else rule

    def signature(self) -> object:
        """Equal for two groups only if they would take the same step."""
        rate = self._rate
        return self.rule, rate is None or (rate.data_ptr(), _torch.version(rate))

    def start(self, params: Iterable[Tensor]) -> None:
        """Make Adagrad's state now, as torch does. The others make theirs at their first step."""
        if self.rule.kind in (rules.ADAGRAD, rules.ROWWISE_ADAGRAD):
            for param in filter(_parameters.is_trainable, params):
                self.states[param] = self.change(param, False).state

    def change(self, param: Tensor, sparse: bool) -> Change:
        rule, state = self.rule, dict(self.states.get(param, ()))
        ordinary = _parameters.is_ordinary(param)
        elements = param if ordinary else _parameters.checked_elements(self.op, param)
        on_device = self._counts_on_device(elements)
        # SGD keeps no count in torch. Here a 16-bit parameter's rounding needs one.
        done = int("momentum_buffer" in state)
        if "step" not in state and (rule.kind != rules.SGD or elements.element_size() == 2):
            state["step"] = _count(done, elements if on_device else None)
        tensors, dtype = [], torch.promote_types(param.dtype, torch.float32)
        for name in rules.state_names(rule):
            if (tensor := state.get(name)) is None:
                tensor = state[name] = _parameters.new_state(self.op, rule, name, param)
            elif tensor.shape != (shape := rules.state_shape(rule, param)):
                raise ValueError(
                    f"{self.op}: a parameter of shape {list(param.shape)} needs state of "
                    f"{shape.numel()} {dtype} elements in the shape {list(shape)}, but {name!r} is "
                    f"{list(tensor.shape)}. Make a new optimizer after resizing a parameter."
                )
            elif tensor.dtype != dtype or tensor.device != param.device:
                # The model has been converted.
                kind = dtype if tensor.is_complex() else dtype.to_real()
                tensor = state[name] = tensor.to(param.device, kind)
            tensors.append(tensor if ordinary else _parameters.elements(tensor))
        if on_device:
            step: Step | NextStep = self._next_step(elements, state, done, sparse)
        else:
            step = self._step(int(state.get("step", done)), sparse)
        return Change(param, rules.make_target(step, elements, tensors, sparse), state, self.states)

    def _counts_on_device(self, param: Tensor) -> bool:
        return (
            backend_of(param) == "triton"
            and not self.differentiable
            and has_update_kernel(self.rule.kind, param)
        )

    def _step(self, done: int, sparse: bool) -> Step:
        if (step := self._steps.get((done, sparse))) is None:
            step = self._steps[done, sparse] = rules.make_step(self._host_rule(), done + 1, sparse)
        return step

    def _host_rule(self) -> Rule:
        if self.differentiable:  # with respect to options that are tensors, too
            given = {k: v for k, v in self._options.items() if isinstance(v, Tensor | tuple | list)}
            return self.rule._replace(**given)  # type: ignore[arg-type]
        return self.rule if self._rate is None else self.rule._replace(lr=float(self._rate))

    def _next_step(self, param: Tensor, state: dict[str, Any], done: int, sparse: bool) -> NextStep:
        rule, steps = self.rule, state.get("step")
        if steps is not None and (steps.dtype != torch.float64 or steps.device != param.device):
            steps = state["step"] = _count(int(steps), param)
        rate = None if self._rate is None else self._wide_rate.to(param.device)
        return NextStep(rule.kind, rule, sparse, steps, done + 1 if steps is None else 1, rate)

    @functools.cached_property
    def _wide_rate(self) -> Tensor:
        return self._options["lr"].detach().double()

    def update(self, param: Tensor) -> tuple[Change, Update]:
        """The step that the parameter's gradient calls for."""
        grad = _parameters.gradient(param, as_plain_tensor(param.grad))  # type: ignore[arg-type]
        if param.layout != torch.strided:
            rows = None
        elif not grad.is_sparse or grad.sparse_dim() != 1:
            rows, grad = None, grad.to_dense()
        else:
            grad = grad.coalesce() if self.differentiable else grad
            rows, distinct = _torch.sparse_indices(grad)[0], grad.is_coalesced()
            grad = grad.values() if self.differentiable else _torch.sparse_values(grad)
        if rows is not None and self.rule.momentum:  # which keeps every row moving, as in torch
            check_ids(self.op, rows, param.shape[0])
            dense = grad.new_zeros(param.shape, dtype=torch.promote_types(grad.dtype, torch.float))
            grad = dense.index_add_(0, rows, grad.to(dense.dtype))
            rows = None
        change = self.change(param, rows is not None)
        dtype = change.target.param.dtype
        if grad.dtype != dtype or param is not change.target.param:
            grad = _parameters.elements(grad.resolve_conj())
            grad = grad if grad.dtype == dtype else grad.to(wide_dtype(dtype))
        return change, Update(change.target, rows, grad, None, rows is None or distinct)

    def loaded_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        """A copy of a parameter's saved state, in the dtypes and on the devices that steps use."""
        state = {name: value for name, value in saved.items() if value is not None}
        if not _parameters.is_trainable(param):
            return state
        if "step" in state:
            on_device = param.dtype in FLOAT_DTYPES and self._counts_on_device(param)
            state["step"] = _count(int(state["step"]), param if on_device else None)
        for name in state.keys() & rules.state_names(self.rule):
            shape = rules.state_shape(self.rule, param)
            if state[name].shape != shape:
                raise ValueError(
                    f"{self.op}: the saved {name!r} has shape {list(state[name].shape)}, but a "
                    f"parameter of shape {list(param.shape)} needs {list(shape)}."
                )
            value = state[name].to_dense() if state[name].layout != param.layout else state[name]
            state[name] = _parameters.new_state(self.op, self.rule, name, param).copy_(value)
        return state


def apply_gradients(params: Iterable[tuple[Group, Tensor]]) -> None:
    """Take a step on each parameter, or on none if one is refused."""
    changes: dict[int, Change] = {}
    updates, repeated, differentiable = [], [], False
    for group, param in params:
        if id(param) in changes:  # torch gives a parameter a step for each time that it is listed
            repeated.append((group, param))
        else:
            changes[id(param)], update = group.update(param)
            updates.append(update)
            differentiable |= group.differentiable
    if updates:
        apply_updates(group.op, updates, differentiable)
    for change in changes.values():
        change.commit()
    if repeated:
        apply_gradients(repeated)


def _count(steps: int, beside: Tensor | None = None) -> Tensor:
    """A count of steps for the host, or for the kernel on the device of `beside` to advance."""
    if beside is not None:
        return torch.full((), steps, dtype=torch.float64, device=beside.device)
    # torch's float32 would stop counting at 2^24.
    dtype = torch.float32 if steps < 2**24 else torch.float64
    return torch.scalar_tensor(steps, dtype=dtype, device="cpu")

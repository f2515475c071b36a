"""What all of the optimizers do. They differ only in their rule."""

import gc
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from padless import _torch
from padless._core.late_errors import check_errors
from padless.ops.tables import owners
from padless.optim._group import Group, apply_gradients
from padless.optim._in_backward import Owner, watch_gradient
from padless.optim._parameters import is_ordinary


class Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[str]
    # Options that make the class what it is, whatever a state dict says.
    _fixed: ClassVar[dict[str, Any]] = {}

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        self._stepper = Owner(self)
        is_first = "torch._dynamo" not in sys.modules
        super().__init__(params, defaults)
        if is_first and self._step_supports_amp_scaling:
            # torch has just imported Dynamo, which leaves a cycle that holds this call's frame.
            gc.collect()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            group = self._read(param_group)
            if group.rule.lr < 0:
                raise ValueError(f"{group.op}: lr must be at least 0, got {param_group['lr']!r}.")
            group.start(param_group["params"])
        except (TypeError, ValueError):
            for param in self.param_groups.pop()["params"]:
                self.state.pop(param, None)
            raise
        self._claim(param_group)

    @_torch.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, or none of them if one is refused."""
        op, stepper = type(self).__name__, self._stepper
        if "found_inf" in vars(self):
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            stepper.refuse(op, "GradScaler")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(bool(self.defaults.get("differentiable"))):
            read = stepper.begin_step(op)
            apply_gradients(
                (its_group, param)
                for group in self.param_groups
                for its_group in [read.get(id(group)) or self._read(group)]
                for param in group["params"]
                if param.grad is not None
            )
        stepper.end_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none and not (torch.compiler.is_compiling() or _torch.observed()):
            # torch's own spends longer on its mark for the profiler than a small step takes.
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = None
        else:
            super().zero_grad(set_to_none)
        self._stepper.zero_grad(type(self).__name__, set_to_none)

    def release(self) -> None:
        """Turn `step_in_backward` off: the tables get gradients again, for any optimizer to use.

        Dropping the last reference to the optimizer does the same.
        """
        for group in (self.defaults, *self.param_groups):
            group["step_in_backward"] = False
        for key in [key for key, owner in owners.items() if owner is self._stepper]:
            del owners[key]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # This makes GradScaler announce itself to `step`, which refuses it.
        return any(group.get("step_in_backward") for group in self.param_groups)

    def state_dict(self) -> dict[str, Any]:
        check_errors()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state dict, or torch's. `step_in_backward` stays as it is."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        # torch would round float32 state to the parameter's dtype, so it is shown none.
        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            if _sizes(saved["param_groups"]) != _sizes(self.param_groups):
                return saved  # for torch to refuse
            groups = []
            for group, its_saved in zip(self.param_groups, saved["param_groups"], strict=True):
                kept = {"step_in_backward": group.get("step_in_backward", False)}
                groups.append(group | its_saved | kept | self._fixed)
                read = self._read(groups[-1])
                for param, key in zip(group["params"], its_saved["params"], strict=True):
                    if key in saved["state"]:
                        loaded[param] = read.loaded_state(param, saved["state"][key])
            return saved | {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stepper" not in vars(self):  # a copy, and not `load_state_dict`
            self._stepper = Owner(self)
            for group in self.param_groups:
                self._claim(group)

    def _read(self, group: dict[str, Any]) -> Group:
        return Group(type(self).__name__, self._rule, group, self.state)

    def _claim(self, group: dict[str, Any]) -> None:
        """A table follows the last optimizer that was given it."""
        for param in group["params"]:
            owners.pop(id(param), None)
            if is_ordinary(param) and param.is_leaf:
                if group["step_in_backward"]:
                    owners[id(param)] = self._stepper
                if group["step_in_backward"] or param.dim() == 2:
                    watch_gradient(param)


def _sizes(groups: Iterable[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]

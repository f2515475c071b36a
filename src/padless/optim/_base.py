"""What all of the optimizers do. They differ only in their rule."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from padless._core.checks import check_floats
from padless.optim._in_backward import Stepper, release
from padless.optim._plan import Plan


class Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[str]

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        self._stepper = Stepper()
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            plan = self._plan(param_group)
            plan.read_rule()
            for param in param_group["params"]:
                check_floats(plan.op, "each parameter", param)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        plan.start()
        self._claim(param_group)

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, or none of them if one is refused."""
        if "found_inf" in vars(self):
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            self._stepper.refuse(
                f"{type(self).__name__}: step_in_backward=True does not work with GradScaler, "
                "because tables are updated before their gradients can be unscaled."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            Plan.apply_gradients(
                (plan, param)
                for plan in map(self._plan, self.param_groups)
                for param in plan.group["params"]
                if param.grad is not None
            )
        self._stepper.confirm()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._stepper.stepped.clear()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # This makes GradScaler announce itself to `step`, which refuses it.
        return any(group["step_in_backward"] for group in self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state dict, or torch's. `step_in_backward` stays as it is."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        # torch would round float32 state to the parameter's dtype, so it is shown none.
        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            if _sizes(saved["param_groups"]) != _sizes(self.param_groups):
                return saved  # for torch to refuse
            groups = []
            for group, its_saved in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append(group | its_saved | {"step_in_backward": group["step_in_backward"]})
                plan = self._plan(groups[-1])
                for param, key in zip(group["params"], its_saved["params"], strict=True):
                    if key in saved["state"]:
                        loaded[param] = plan.loaded_state(param, saved["state"][key])
            return saved | {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stepper = Stepper()
        for group in self.param_groups:
            self._claim(group)

    def _plan(self, group: dict[str, Any]) -> Plan:
        return Plan(type(self).__name__, self._rule, group, self.state)

    def _claim(self, group: dict[str, Any]) -> None:
        """A table follows the last optimizer that was given it."""
        if group["step_in_backward"]:
            self._stepper.adopt(self._plan(group))
        else:
            release(group["params"])


def _sizes(groups: Iterable[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]

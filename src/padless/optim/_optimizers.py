"""The optimizers, with the arguments, defaults and state of their namesakes in `torch.optim`."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from padless.optim._base import Optimizer


class SGD(Optimizer):
    """`torch.optim.SGD` for dense and sparse gradients.

    A sparse gradient changes, and decays, only its own rows. With momentum every row keeps moving,
    as in torch: the gradient is then treated as dense, at the cost of a pass over the whole table.

    Args:
        step_in_backward: Update sparse tables during `backward()`, with no gradient tensor. Call
            `step()` as usual, right after it. What would give another result than the ordinary
            step is refused, such as gradient accumulation, GradScaler, clipping and DDP.
        foreach: Like `fused` and `capturable`, accepted and without effect.

    Example:
        >>> import torch, padless
        >>> table = torch.full((3, 1), 10.0, requires_grad=True)
        >>> optimizer = SGD([table], lr=1.0, step_in_backward=True)
        >>> padless.embedding(torch.tensor([1, 1]), table, sparse=True).sum().backward()
        >>> optimizer.step()
        >>> table.tolist(), table.grad
        ([[10.0], [8.0], [10.0]], None)
    """

    _rule = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            step_in_backward=step_in_backward,
        )


class _AnyAdagrad(Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            step_in_backward=step_in_backward,
        )

    def share_memory(self) -> None:
        """Move the sums to shared memory, for processes that train one model together."""
        for state in self.state.values():
            state["sum"].share_memory_()


class Adagrad(_AnyAdagrad):
    """`torch.optim.Adagrad` for dense and sparse gradients.

    A sparse gradient changes, and decays, only its own rows. `step_in_backward` is as in `SGD`.
    """

    _rule = "adagrad"


class RowwiseAdagrad(_AnyAdagrad):
    """`Adagrad` with one number of state a row: the running sum of its mean squared gradient.

    A row is an index into a parameter's first dimension.
    """

    _rule = "rowwise_adagrad"


class Adam(Optimizer):
    """`torch.optim.Adam` for dense gradients, and `torch.optim.SparseAdam` for sparse ones.

    A sparse gradient changes, and decays, only its own rows and their moments. `step_in_backward`
    is as in `SGD`.
    """

    _rule = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            step_in_backward=step_in_backward,
        )


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` whose weight decay shrinks the parameter directly."""

    _fixed: ClassVar[dict[str, Any]] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            step_in_backward=step_in_backward,
        )


class Ftrl(Optimizer):
    """FTRL-Proximal, with the arguments and results of TensorFlow's `keras.optimizers.Ftrl`.

    Each step solves for the parameter from two running sums, so L1 regularization gives exact
    zeros. A sparse gradient changes only its own rows. `step_in_backward` is as in `SGD`.

    Args:
        learning_rate: Kept in the groups as `lr`, for schedulers. A step at 0 changes nothing.
        learning_rate_power: At most 0. The rate is multiplied by this power of the accumulator,
            which is the running sum of squared gradients.
        l2_shrinkage_regularization_strength: An L2 penalty that is added to the gradient, where
            `l2_regularization_strength` only damps the solution.
        beta: Added to the accumulator's root, as in the paper of McMahan et al. (2013).
        weight_decay: Shrinks the parameter before the step, as in Keras.
        lr: torch's name for `learning_rate`.

    Example:
        >>> import torch
        >>> weights = torch.zeros(2, requires_grad=True)
        >>> optimizer = Ftrl([weights], 1.0, 0.0, l1_regularization_strength=1.0)
        >>> weights.grad = torch.tensor([0.5, 3.0])
        >>> optimizer.step()
        >>> weights.tolist()
        [0.0, -2.0]
    """

    _rule = "ftrl"

    def __init__(
        self,
        params: ParamsT,
        learning_rate: float | Tensor = 1e-3,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        weight_decay: float | None = None,
        *,
        lr: float | Tensor | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=learning_rate if lr is None else lr,
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
            weight_decay=weight_decay,
            maximize=maximize,
            differentiable=differentiable,
            step_in_backward=step_in_backward,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and "learning_rate" in param_group:
            param_group["lr"] = param_group.pop("learning_rate")
        super().add_param_group(param_group)

"""The optimizers, with the arguments, defaults and state of their namesakes in `torch.optim`."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from padless.optim._base import Optimizer


class SGD(Optimizer):
    """`torch.optim.SGD` for dense and sparse gradients.

    A sparse gradient changes, and decays, only its own rows. With momentum every row keeps moving,
    as in torch: the gradient is then treated as dense, at the cost of a pass over the whole table.

    Args:
        step_in_backward: Update sparse tables during `backward()`, with no gradient tensor. Call
            `step()` as usual, for the other parameters. A table used twice in a step, GradScaler,
            clipping and DDP are refused.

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
        *,
        maximize: bool = False,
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
            step_in_backward=step_in_backward,
        )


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
            step_in_backward=step_in_backward,
        )


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` whose weight decay shrinks the parameter directly."""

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
            step_in_backward=step_in_backward,
        )

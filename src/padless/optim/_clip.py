"""torch's clipping functions, for dense and sparse gradients together."""

from collections.abc import Iterable

import torch
from torch import Tensor

from padless import _torch
from padless.optim._in_backward import stepper_of
from padless.optim._sparse import distinct_values


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for dense and sparse gradients together.

    Returns:
        The norm of all the gradients before clipping, as if they were one dense vector.

    Example:
        >>> table = torch.zeros(3, 1, requires_grad=True)
        >>> torch.nn.functional.embedding(torch.tensor([1, 1]), table, sparse=True).sum().backward()
        >>> clip_grad_norm_(table, 1.0).item()
        2.0
    """
    op = "clip_grad_norm_"
    max_norm, norm_type = _limit(op, "max_norm", max_norm), _number(op, "norm_type", norm_type)
    grads = _gradients(op, parameters)
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite, foreach)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for device in {grad.device for grad in grads}:
        _torch.foreach_mul_([grad for grad in grads if grad.device == device], scale.to(device))
    return norm


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """`torch.nn.utils.clip_grad_value_`, for dense and sparse gradients together.

    A row that repeats in a sparse gradient is summed before it is clipped. `foreach` is ignored.

    Example:
        >>> table = torch.zeros(2, 1, requires_grad=True)
        >>> torch.nn.functional.embedding(torch.tensor([1, 1]), table, sparse=True).sum().backward()
        >>> clip_grad_value_(table, 1.5)
        >>> table.grad.to_dense().tolist()
        [[0.0], [1.5]]
    """
    limit = _limit("clip_grad_value_", "clip_value", clip_value)
    grads = _gradients("clip_grad_value_", parameters)
    for grad in filter(Tensor.is_complex, grads):
        raise TypeError(f"clip_grad_value_: each gradient must be real, got {grad.dtype}.")
    for grad in grads:
        grad.clamp_(-limit, limit)


def _number(op: str, name: str, value: float) -> float:
    try:
        return float(value)  # as in torch, "inf" and a tensor of one element will do
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}.") from None


def _limit(op: str, name: str, value: float) -> float:
    if not (limit := _number(op, name, value)) >= 0:
        raise ValueError(f"{op}: {name} must be at least 0, got {value!r}.")
    return limit


def _gradients(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Dense views of the gradients that are not empty."""
    params = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    for param in params:
        if (stepper := stepper_of(param)) and stepper.is_updated(param):
            stepper.refuse(op, "clipping", param)
    grads = [distinct_values(param.grad) for param in params if param.grad is not None]
    return [grad for grad in grads if grad.numel()]

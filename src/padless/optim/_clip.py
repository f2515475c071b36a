from collections.abc import Iterable

import torch
from torch import Tensor

from padless._torch import sparse_rows
from padless.ops.tables import sum_by_id
from padless.optim._in_backward import stepper_of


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
    for name, value in (("max_norm", max_norm), ("norm_type", norm_type)):
        try:
            float(value)  # as in torch, "inf" and a tensor of one element will do
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"clip_grad_norm_: {name} must be a number, got {value!r}.") from None
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must be at least 0, got {max_norm!r}.")
    params = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    for param in params:
        if (stepper := stepper_of(param)) and param in stepper.stepped:
            stepper.refuse(
                "clip_grad_norm_: clipping does not work with step_in_backward=True, because a "
                f"table of shape {list(param.shape)} was updated before the norm could be known."
            )
    grads = [_elements(param, param.grad) for param in params if param.grad is not None]
    grads = [grad for grad in grads if grad.numel()]
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite, foreach)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for device in {grad.device for grad in grads}:
        torch._foreach_mul_([grad for grad in grads if grad.device == device], scale.to(device))
    return norm


def _elements(param: Tensor, grad: Tensor) -> Tensor:
    """A dense tensor that holds each element of a gradient once, and shares its memory."""
    if not grad.is_sparse:
        return grad
    if grad.is_coalesced() or grad.sparse_dim() != 1 or grad._nnz() == 0:
        grad = grad.coalesce()
    else:
        rows, sums = sum_by_id(grad._indices()[0], grad._values().reshape(grad._nnz(), -1))
        grad = sparse_rows(rows, sums.to(grad.dtype).view(len(rows), *grad.shape[1:]), grad.shape)
    param.grad = grad
    return grad._values()

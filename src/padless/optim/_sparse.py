"""Sparse gradients that can be clipped, by our functions and by torch's."""

from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._core.dtypes import FLOAT_DTYPES
from padless.ops.tables import sum_by_id


class SparseGradient(Tensor):
    """A sparse tensor that has a norm and can be clamped, which torch's own cannot.

    Trainers clip gradients, and log their norm, with `torch.nn.utils`. So a sparse gradient has
    this class from the backward pass until the step. Results and copies are plain tensors.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.no_subclass_functions():
            if func is torch.linalg.vector_norm and 0 < len(args) <= 2 and not kwargs:
                values = distinct_values(args[0])
                return func(values, *args[1:]) if values.numel() else func(values)
            if func is Tensor.clamp_ and kwargs.get("min", 1) <= 0 <= kwargs.get("max", -1):
                distinct_values(args[0]).clamp_(**kwargs)
                return args[0]
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def as_plain_tensor(grad: Tensor) -> Tensor:
    if type(grad) is SparseGradient:
        grad.__class__ = Tensor  # type: ignore[assignment]
    return grad


def distinct_values(grad: Tensor) -> Tensor:
    """A dense tensor that holds each element of a gradient once, and shares its memory.

    A sparse gradient is coalesced in place.
    """
    if not grad.is_sparse:
        return grad
    if not grad.is_coalesced():
        values = _torch.sparse_values(grad)
        if grad.sparse_dim() == 1 and values.numel() and values.dtype in FLOAT_DTYPES:
            rows, sums = sum_by_id(_torch.sparse_indices(grad)[0], values.reshape(len(values), -1))
            sums = sums.to(grad.dtype).view(len(rows), *grad.shape[1:])
            grad.data = _torch.sparse_rows(rows, sums, grad.shape)
        else:
            grad.data = grad.coalesce()
    return _torch.sparse_values(grad)

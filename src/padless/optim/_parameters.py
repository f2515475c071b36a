"""Complex, sharded and other unusual parameters, as the real tensors that the rules work on."""

import sys
from typing import Any

import torch
from torch import Tensor

from padless._core.dtypes import FLOAT_DTYPES
from padless.ops.tables import Rule, rules

_ORDINARY_TYPES = (torch.nn.Parameter, Tensor)


def is_ordinary(param: Tensor) -> bool:
    return (
        type(param) in _ORDINARY_TYPES
        and param.dtype in FLOAT_DTYPES
        and param.layout == torch.strided
    )


def is_trainable(param: Tensor) -> bool:
    """Whether the parameter could take a step as it is. A frozen one may be of any dtype."""
    return param.dtype.to_real() in FLOAT_DTYPES and not torch.nn.parameter.is_lazy(param)


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which is slow to import
    return module is not None and isinstance(tensor, module.DTensor)


def elements(tensor: Any) -> Tensor:
    """A real view of the elements that this process holds."""
    if is_dtensor(tensor):
        tensor = tensor.to_local()
    return torch.view_as_real(torch.atleast_1d(tensor)) if tensor.is_complex() else tensor


def checked_elements(op: str, param: Tensor) -> Tensor:
    if not is_trainable(param):
        raise TypeError(
            f"{op}: a parameter that has a gradient must be float16, bfloat16, float32, float64 or "
            f"complex, got {param.dtype}."
        )
    return elements(param)


def gradient(param: Any, grad: Any) -> Tensor:
    """The part of the gradient that belongs to the elements that this process holds."""
    if type(param) in _ORDINARY_TYPES or not is_dtensor(param):
        return grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    local = grad.to_local()
    return local.wait() if hasattr(local, "wait") else local


def new_state(op: str, rule: Rule, name: str, param: Any) -> Tensor:
    """A state tensor before the first step, of the same kind as the parameter, as in torch."""
    if is_ordinary(param):
        return rules.new_state(rule, name, param)
    value, dtype = rules.initial_value(rule, name), torch.promote_types(param.dtype, torch.float32)
    if rule.kind != rules.ROWWISE_ADAGRAD:
        state = torch.zeros_like(param, dtype=dtype)
        if value:
            elements(state).fill_(value)
        return state
    if is_dtensor(param) and any(getattr(each, "dim", 0) for each in param.placements):
        raise ValueError(
            f"{op}: each row must lie whole in one shard, but a parameter of shape "
            f"{list(param.shape)} has the placements {param.placements}. Use Shard(0), or Adagrad."
        )
    by_row = param.detach().flatten(1).sum(1) if param.dim() > 1 else param
    return torch.full_like(by_row, value, dtype=dtype.to_real())

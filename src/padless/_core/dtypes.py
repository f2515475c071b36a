"""The dtypes that ops take, and the ones that they work in."""

import contextlib

import torch
from torch import Tensor

from padless import _torch

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums and state are kept in for floats of `dtype`: float32, unless it is float64."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def widened(values: Tensor) -> Tensor:
    return values.to(wide_dtype(values.dtype))


def autocasts(x: Tensor) -> bool:
    """Whether autocast is on, and applies to `x`."""
    return (
        _torch.any_autocast()
        and x.dtype != torch.float64
        and torch.amp.is_autocast_available(x.device.type)
        and torch.is_autocast_enabled(x.device.type)
    )


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a matrix product of `x`: its own, or autocast's."""
    return torch.get_autocast_dtype(x.device.type) if autocasts(x) else x.dtype


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """For code that has chosen its dtypes already."""
    if _torch.any_autocast() and torch.amp.is_autocast_available(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()

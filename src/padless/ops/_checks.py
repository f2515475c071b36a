"""Argument checks that several ops share. Each error names the op, the argument and the value."""

from collections.abc import Collection
from numbers import Real

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_floats(op: str, name: str, value: object) -> Tensor:
    """Return `value`, once it is known to be a dense tensor of a dtype that the kernels read."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}.")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, got {value.dtype}."
        )
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor, got layout {value.layout}.")
    return value


def check_same_device(op: str, name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{op}: {name} is on {value.device} but {other_name} is on {other.device}."
        )


def check_choice(op: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        options = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{op}: {name} must be one of {options}, got {value!r}.")


def check_probability(op: str, name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}.")
    if not 0 <= value <= 1:
        raise ValueError(f"{op}: {name} must be between 0 and 1, got {value!r}.")

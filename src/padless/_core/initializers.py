"""Filling a new parameter as the user's `initializer` argument says."""

from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def initialize(op: str, name: str, values: Tensor, initializer: Any) -> None:
    """`initializer` is a function that fills `values` in place, the values to copy, or None."""
    if callable(initializer):
        result = initializer(values)
        # A function that returns new values instead of filling would have no effect.
        if isinstance(result, Tensor) and result is not values and result.shape == values.shape:
            values.copy_(result)
    elif initializer is not None:
        given = torch.as_tensor(initializer)
        if given.shape != values.shape:
            raise ValueError(
                f"{op}: the initial values of {name!r} must have shape {list(values.shape)}, got "
                f"{list(given.shape)}."
            )
        values.copy_(given)

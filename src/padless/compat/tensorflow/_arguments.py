"""From what callers pass to tensors whose shapes, dtypes and devices agree."""

import math
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from padless._core.checks import check_floats, check_number, check_same_device

Array: TypeAlias = Tensor | np.ndarray[Any, Any]


def as_tensor(op: str, name: str, value: object) -> Tensor:
    """A floating-point tensor, which shares an array's memory where it can."""
    if not isinstance(value, Tensor) and hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind != "f":
            raise TypeError(f"{op}: {name} must be floating point, got {array.dtype}.")
        value = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    elif not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor or an array, got {type(value).__name__}.")
    return check_floats(op, name, value)


def as_tensors(op: str, given: Mapping[str, object]) -> dict[str, Tensor]:
    """Tensors of one dtype on one device. Arrays join the tensors, and autocast may mix dtypes."""
    first = next(iter(given))
    anchor = next((name for name, value in given.items() if isinstance(value, Tensor)), first)
    tensors = {name: as_tensor(op, name, value) for name, value in given.items()}
    dtype, device = tensors[first].dtype, tensors[anchor].device
    for name, tensor in tensors.items():
        if isinstance(given[name], Tensor):
            check_same_device(op, name, tensor, anchor, tensors[anchor])
        if tensor.dtype != dtype and (
            torch.float64 in (tensor.dtype, dtype) or not torch.is_autocast_enabled(device.type)
        ):
            raise TypeError(f"{op}: {name} is {tensor.dtype} but {first} is {dtype}.")
        tensors[name] = tensor.to(device, dtype)
    return tensors


def sizes_of(op: str, name: str, tensor: Tensor, *axes: str) -> torch.Size:
    """The shape of a tensor that fixes the sizes of others. Its last axis may not be empty."""
    if tensor.dim() != len(axes) or tensor.shape[-1] == 0:
        raise ValueError(
            f"{op}: {name} must have shape [{', '.join(axes)}] with {axes[-1]} at least 1, "
            f"got {list(tensor.shape)}."
        )
    return tensor.shape


def check_shapes(
    op: str, tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], *basis: str
) -> None:
    """Check each tensor that has an entry in `shapes`, which follow from those in `basis`."""
    for name, shape in shapes.items():
        if name in tensors and tensors[name].shape != shape:
            others = [each for each in basis if each != name]
            reason = " and ".join(f"{each} {list(tensors[each].shape)}" for each in others)
            raise ValueError(
                f"{op}: {name} must have shape {list(shape)} to go with {reason}, "
                f"got {list(tensors[name].shape)}."
            )


def as_integer(op: str, name: str, value: Any) -> int:
    if not isinstance(value, (int, Tensor)) and hasattr(value, "__array__"):
        value = np.asarray(value)
    if getattr(value, "ndim", 0):
        raise ValueError(f"{op}: {name} must be one integer, got shape {list(value.shape)}.")
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}.") from None


def lstm_options(
    op: str, forget_bias: float | None, cell_clip: float | None
) -> tuple[float, float]:
    """`cell_clip` and `forget_bias` as a `Layer` takes them. None is `BlockLSTM`'s default."""
    forget_bias = 1.0 if forget_bias is None else forget_bias
    cell_clip = 3.0 if cell_clip is None else cell_clip
    check_number(op, "forget_bias", forget_bias)
    check_number(op, "cell_clip", cell_clip)
    if not math.isfinite(forget_bias):
        raise ValueError(f"{op}: forget_bias must be finite, got {forget_bias!r}.")
    return float(cell_clip) if 0 < cell_clip < math.inf else 0.0, float(forget_bias)

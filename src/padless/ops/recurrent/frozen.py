"""The weights of a frozen layer: their int8 form, and their packing for `csrc/recurrent`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from padless import _native, _torch
from padless._backend import CPU_BUILDS, backend_for
from padless._core.dtypes import wide_dtype
from padless.ops.recurrent._layer import Weights

# A cache line of int8 weights holds this many units by this many inputs, as `core/int8.h` says.
_UNITS, _INPUTS = 16, 4


class Stack(NamedTuple):
    """Layers that are stacked on each other. The fields that `Layer` has mean the same."""

    cell: str
    inputs: int
    hidden: int
    proj_size: int
    directions: int
    cell_clip: float
    forget_bias: float
    weights: list[Weights]  # each direction of each layer; the matrices float32, or `blocked`
    maxima: list[Weights]  # those of the int8 matrices, if that is what they are
    sources: list[tuple[dict[str, Any], str]]  # where they are from: a change there outdates them


def pack(stack: Stack, build: str) -> Any:
    """A `FrozenStack` of `frozen.cpp`, or None unless every tensor is what that kernel needs."""
    try:
        return _native.load(build).FrozenStack(stack, _torch.version)
    except ValueError:
        return None


def frozen_build() -> str | None:
    """The CPU build that runs frozen layers, or None while something has to see each op.

    The profiler is not among those, so that it times what would run without it.
    """
    if (
        torch.compiler.is_compiling()
        or _torch.jit_tracing()
        or _torch.transformed()
        or _torch.dispatch_modes()
        or _torch.any_autocast()
    ):
        return None
    name = backend_for("cpu")
    return name if name in CPU_BUILDS else None


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`values` in int8 and each row's greatest magnitude: `weight = values / 127 * maxima`.

    Unlike a 127th of them, the maxima are exact in the weight's own dtype.
    """
    maxima = weight.abs().amax(1)
    ratios = weight.to(wide_dtype(weight.dtype)) / maxima.masked_fill(maxima == 0, 1)[:, None]
    return ratios.mul_(127).round_().to(torch.int8), maxima


def dequantize(values: Tensor, maxima: Tensor) -> Tensor:
    wide = wide_dtype(maxima.dtype)
    return (values.to(wide) * (maxima.to(wide) / 127)[:, None]).to(maxima.dtype)


def blocked(values: Tensor, gates: int) -> Tensor:
    """int8 `[gates * H, depth]` in the order that every CPU build reads, plus 128, as uint8."""
    by_gate = values.unflatten(0, (gates, -1)).view(torch.uint8) ^ 128
    _, height, depth = by_gate.shape
    padded = pad(by_gate, (0, -depth % _INPUTS, 0, -height % _UNITS), value=128)
    lines = padded.reshape(-1, _UNITS, padded.shape[2] // _INPUTS, _INPUTS).transpose(1, 2)
    return lines.flatten(2).contiguous()


def unblocked(lines: Tensor, gates: int, rows: int, depth: int) -> Tensor:
    """The inverse of `blocked`, in operators that ONNX has."""
    count, steps, _ = lines.shape
    padded = lines.reshape(count, steps, _UNITS, _INPUTS).transpose(1, 2)
    by_gate = padded.reshape(gates, -1, steps * _INPUTS)[:, : rows // gates, :depth]
    return (by_gate.reshape(rows, depth).to(torch.int16) - 128).to(torch.int8).contiguous()

"""What the recurrent layers and cells check before they run."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padless._backend import CPU_BUILDS, backend_for, warn_once
from padless.ops._checks import check_floats, check_same_device
from padless.ops._onnx import refuse


def check_lstm_options(op: str, cell_clip: float | None, forget_bias: float) -> None:
    if cell_clip is not None and not (isinstance(cell_clip, Real) and cell_clip > 0):
        raise ValueError(f"{op}: cell_clip must be a positive number or None, got {cell_clip!r}.")
    if not isinstance(forget_bias, Real) or not math.isfinite(forget_bias):
        raise ValueError(f"{op}: forget_bias must be a finite number, got {forget_bias!r}.")


def check_input(op: str, x: Tensor, input_size: int) -> None:
    if x.shape[-1] != input_size:
        raise ValueError(
            f"{op}: input must have {input_size} features (input_size), got {x.shape[-1]}."
        )


def check_companion(op: str, name: str, value: Any, shape: Sequence[int], x: Tensor) -> Tensor:
    """Return a weight or an initial state, once it has this shape and suits the input `x`."""
    alike = isinstance(value, Tensor) and value.dtype == x.dtype and value.device == x.device
    if alike and value.shape == shape:
        return value
    check_same_device(op, name, check_floats(op, name, value), "input", x)
    if value.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(value.shape)}.")
    if torch.float64 in (value.dtype, x.dtype) or not torch.is_autocast_enabled(x.device.type):
        raise ValueError(
            f"{op}: input is {x.dtype} but {name} is {value.dtype}. Convert one with .to()."
        )
    return value


def read_state(
    op: str, hx: Any, shapes: Sequence[tuple[int, ...]], x: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """`h0` and `c0`, from a GRU's tensor (one shape) or an LSTM's pair (two)."""
    if hx is None:
        return None, None
    if len(shapes) == 1:
        return check_companion(op, "hx", hx, shapes[0], x), None
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        size = f" of {len(hx)}" if isinstance(hx, (tuple, list)) else ""
        raise TypeError(f"{op}: hx must be a pair (h0, c0), got a {type(hx).__name__}{size}.")
    return (
        check_companion(op, "hx[0]", hx[0], shapes[0], x),
        check_companion(op, "hx[1]", hx[1], shapes[1], x),
    )


def only_torch_can(input: Any) -> bool:
    """Whether a call needs torch's own `forward`: complex numbers, or `torch.jit.trace`."""
    x = input.data if isinstance(input, PackedSequence) else input
    # torch 2.11 cannot compile the private flag that the ops read.
    return isinstance(x, Tensor) and (x.is_complex() or torch.jit.is_tracing())  # type: ignore[attr-defined]


def torch_is_faster(op: str, x: Tensor, batch: int) -> bool:
    """Whether torch beats the CPU kernels on 16-bit input. They convert it all to float32 first."""
    if torch.compiler.is_compiling() or not x.is_cpu or backend_for("cpu") not in CPU_BUILDS:
        return False
    if x.dtype.itemsize != 2 or torch.is_autocast_enabled("cpu"):
        return False
    too_few_to_repay = x.numel() < 8 * x.shape[-1]
    onednn = op == "LSTM" and x.dim() == 3 and x.dtype == torch.bfloat16 and batch >= 16
    return too_few_to_repay or (onednn and _has_bfloat16_products())


@functools.cache
def _has_bfloat16_products() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def warn_unfused(op: str, reason: str) -> None:
    refuse(op, reason)
    if not torch.compiler.is_compiling():
        warn_once(f"padless has no fused {op} kernel for {reason}, and uses plain PyTorch.")

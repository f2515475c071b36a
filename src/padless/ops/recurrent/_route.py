"""Which back end runs a recurrent layer."""

import functools
from typing import cast

import torch
from torch import Tensor

from padless import _torch as torch_names
from padless._backend import is_forced, warn_once
from padless._core.dtypes import autocasts
from padless._core.late_errors import capturing
from padless._core.route import Route, is_plain_inference, kernels, route_for, tracing
from padless.ops.recurrent import _self_check, _torch
from padless.ops.recurrent._layer import Layer
from padless.ops.recurrent.cells import CELLS, TorchKernels


def choose_route(layer: Layer) -> Route:
    """It reads only sizes, dtypes and options, and no tensor's contents."""
    route = _route_by_dtype(layer.cell, layer.x, layer.proj_size)
    if route == "cpu" and layer.x.dtype is not torch.float32 and _torch_wins_in_16_bits(layer):
        return "torch"
    if route == "triton" and not _triton_should_run(layer):
        return "torch"
    return route


def choose_shortcut(cell: str, x: Tensor, proj_size: int, dense: bool) -> Route | None:
    """`choose_route` for a call with no lengths, resets or cells, where a module can skip the op.

    Returns:
        `"cpu"` if `serve` can take the call, `"torch"` if torch's own layer should take it when it
        has no options, and otherwise None.
    """
    if torch.compiler.is_compiling():
        return None
    dtype = x.dtype
    if type(x) is not Tensor or dtype.is_complex or torch_names.jit_tracing():
        return "torch"
    usual = dtype is torch.float32 and not proj_size
    route = route_for(x) if usual else _route_by_dtype(cell, x, proj_size)
    if route == "cpu":
        if usual and is_plain_inference():
            return route
        if not CELLS[cell].has_kernel:  # `serve` has its forward pass, and the op has not
            return "torch"
        return "torch" if dense and not usual and _too_few_to_convert(x) else None
    if route == "torch" or (route == "triton" and dense and not is_forced("triton")):
        return "torch"
    return None


def triton_is_faster(
    cell: str, x: Tensor, proj_size: int, hidden: int, batch: int, steps: int
) -> bool:
    """Than cuDNN, on full rows. It costs the host less, and has a fast kernel up to 192 units."""
    if tracing() or steps < 128 or not 192 < hidden <= 512 or batch * hidden > 2**14:
        return False
    return type(x) is Tensor and _route_by_dtype(cell, x, proj_size) == "triton"


def _route_by_dtype(cell: str, x: Tensor, proj_size: int) -> Route:
    route = route_for(x)
    plain = CELLS[cell].has_kernel and not proj_size and x.dtype is not torch.float64
    if plain or route in ("reference", "torch"):
        return route
    reason = "float64" if x.dtype is torch.float64 else "proj_size" if route == "triton" else None
    if reason and CELLS[cell].has_kernel and not tracing():
        warn_once(
            f"padless has no fused {CELLS[cell].op} kernel for {reason}, and uses plain PyTorch."
        )
    return "torch"  # on the CPU, `_scan` takes what it can of this route


def _torch_wins_in_16_bits(layer: Layer) -> bool:
    """The CPU kernels convert all their input to float32 first, the weights too."""
    x = layer.x
    if tracing() or autocasts(x) or not _torch.takes_as_it_is(layer):
        return False
    several_steps = x.dim() == 3 and x.numel() > layer.batch * x.shape[-1]
    onednn = several_steps and cast(TorchKernels, CELLS[layer.cell].torch).onednn
    wide_enough = x.dtype == torch.bfloat16 and layer.batch >= 16
    return _too_few_to_convert(x) or (onednn and wide_enough and _has_bfloat16_products())


def _too_few_to_convert(x: Tensor) -> bool:
    return x.ndim > 0 and x.numel() < 8 * x.shape[-1] and not autocasts(x)


@functools.cache
def _has_bfloat16_products() -> bool:
    return torch.backends.mkldnn.is_available() and torch_names.has_bfloat16_products()


def _triton_should_run(layer: Layer) -> bool:
    # A recorded graph may ask for gates, which torch's kernels do not give.
    torch_can = _torch.has_kernel(layer) and layer.kept == layer.keep
    forced = is_forced("triton")
    if torch_can and layer.index is None and not forced:
        steps = layer.x.shape[:-1].numel() // max(layer.batch, 1)
        if not triton_is_faster(layer.cell, layer.x, 0, layer.hidden, layer.batch, steps):
            return False
    if tracing():  # this is asked again as the graph runs
        return True
    triton = kernels(__package__, "triton")
    if layer.cell not in triton.TRITON_CELLS:
        return False
    if forced:
        return True
    if capturing():
        # The `torch` back end would have to read the lengths on the host.
        return not _self_check.has_failed(layer)
    if torch_can and not triton.suits(layer):
        return False
    return _self_check.passes(layer, triton)

"""Which back end runs a recurrent layer."""

import functools

import torch

from padless import _torch as torch_names
from padless._backend import is_forced, warn_once
from padless._core.dtypes import autocasts
from padless._core.route import Route, kernels, route_for, tracing
from padless.ops.recurrent import _self_check, _torch
from padless.ops.recurrent._layer import Layer
from padless.ops.recurrent.cells import CELLS


def choose_route(layer: Layer) -> Route:
    """It reads only sizes, dtypes and options, so the layer's weights need not be checked yet."""
    x = layer.x
    route = route_for(x)
    if route == "cpu" and x.dtype is torch.float32 and not layer.proj_size:
        return route
    if route in ("reference", "torch"):
        return route
    if layer.proj_size or x.dtype == torch.float64:
        if not tracing():
            reason, op = "proj_size" if layer.proj_size else "float64", CELLS[layer.cell].op
            warn_once(f"padless has no fused {op} kernel for {reason}, and uses plain PyTorch.")
        return "torch"
    if route == "cpu":
        return "torch" if _torch_wins_in_16_bits(layer) else route
    return route if is_forced("triton") or _triton_should_run(layer) else "torch"


def _torch_wins_in_16_bits(layer: Layer) -> bool:
    """The CPU kernels convert all their input to float32 first, the weights too."""
    x = layer.x
    if tracing() or autocasts(x) or not _torch.takes_as_it_is(layer):
        return False
    too_few_to_repay = x.numel() < 8 * x.shape[-1]
    # oneDNN has only the cell with a `c`, and only over several steps.
    onednn = CELLS[layer.cell].has_c and x.dim() == 3 and x.numel() > layer.batch * x.shape[-1]
    wide_enough = x.dtype == torch.bfloat16 and layer.batch >= 16
    return too_few_to_repay or (onednn and wide_enough and _has_bfloat16_products())


@functools.cache
def _has_bfloat16_products() -> bool:
    return torch.backends.mkldnn.is_available() and torch_names.has_bfloat16_products()


def _triton_should_run(layer: Layer) -> bool:
    """No GPU timing says otherwise yet, so this leaves to torch whatever it is likely to win."""
    if _torch.has_kernel(layer) and layer.index is None:
        return False
    # A graph's route is settled as it runs, when this is asked again.
    if tracing():
        return True
    triton = kernels(__package__, "triton")
    if layer.x.is_cuda and torch.cuda.is_current_stream_capturing():
        # The `torch` back end would have to read the lengths on the host.
        return not _self_check.has_failed(layer)
    if _torch.has_kernel(layer) and not triton.suits(layer):
        return False
    return _self_check.passes(layer, triton)

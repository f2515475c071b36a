"""The choice of how a call is run.

- `"cpu"` and `"triton"` are padless's kernels, in an op's `_cpu` and `_triton` modules.
- `"torch"` is torch's own fastest kernels, put together in its `_torch` module.
- `"reference"` is the op's definition, in plain PyTorch that any transform can see through.
"""

import functools
import importlib
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from padless import _native, _torch
from padless._backend import CPU_BUILDS, backend_for, backend_of
from padless._core.late_errors import raise_deferred
from padless._core.onnx import exporting

Route = Literal["reference", "torch", "cpu", "triton"]

_ROUTES: dict[str, Route] = {"reference": "reference", "torch": "torch", "triton": "triton"}
_ROUTES |= dict.fromkeys(CPU_BUILDS, "cpu")


def route_for(tensor: Tensor, has_triton: bool = True) -> Route:
    """The route for an op on `tensor`. An op may narrow it to `"torch"` for reasons of its own."""
    if _torch.transformed():
        return "reference"
    route = _ROUTES[backend_for("cpu") if tensor.is_cpu else backend_of(tensor)]
    # An export to ONNX needs the registered op, and never runs it.
    if (route == "triton" and not has_triton) or (route == "reference" and exporting()):
        return "torch"
    return route


def kernels(package: str, route: Route) -> ModuleType:
    """The module of an op's package that runs it inside `define_op`.

    A stored program calls the registered op whatever the route, so `"reference"` gives `_torch`.
    """
    if route == "triton":
        raise_deferred()
    return _load(package, "torch" if route == "reference" else route)


def tracing() -> bool:
    """Whether a graph is being recorded, in which no size may depend on a tensor's contents."""
    return is_compiling() or _torch.jit_tracing()


def eager_cpu_kernels() -> ModuleType | None:
    """The extension module, if it serves the CPU and nothing traces, transforms or watches ops."""
    if is_compiling() or _torch.intercepted():
        return None
    return _native.load(name) if (name := backend_for("cpu")) in CPU_BUILDS else None


def is_plain_inference() -> bool:
    """Whether a call that is not being traced has nothing to record, report or convert."""
    return not (torch.is_grad_enabled() or _torch.observed() or _torch.any_autocast())


def is_batched(grad: Tensor | None) -> bool:
    """Whether a backward pass runs under `vmap` or `is_grads_batched=True`. No kernel can."""
    return _torch.functorch_active() or (grad is not None and _torch.is_legacy_batched(grad))


def needs_reference_backward(*grads: Tensor | None) -> bool:
    """Whether a backward pass is batched, or will itself be differentiated."""
    if torch.is_grad_enabled() or _torch.functorch_active():
        return True
    return any(grad is not None and _torch.is_legacy_batched(grad) for grad in grads)


@functools.cache
def _load(package: str, route: str) -> ModuleType:
    return importlib.import_module(f"{package}._{route}")

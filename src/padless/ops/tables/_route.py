"""Which back end runs a lookup or an update."""

from types import ModuleType

from torch import Tensor

from padless._backend import backend_for
from padless._core.onnx import exporting
from padless._core.route import kernels, route_for


def wants_reference(tensor: Tensor) -> bool:
    route = route_for(tensor)
    return route == "reference" or (route == "torch" and not exporting())


def kernels_for(tensor: Tensor) -> ModuleType:
    """The module with the functions of `_cpu.py` that serves `tensor`."""
    on_cpu = tensor.is_cpu and backend_for("cpu") != "triton"
    return kernels("padless.ops.tables", "cpu" if on_cpu else "triton")

"""Which back end runs a lookup or an update."""

from types import ModuleType

from torch import Tensor

from padless._core.route import kernels, route_for


def wants_reference(tensor: Tensor) -> bool:
    return route_for(tensor) == "reference"


def kernels_for(tensor: Tensor) -> ModuleType:
    """The module with the functions of `_cpu.py` that serves `tensor`."""
    return kernels("padless.ops.tables", route_for(tensor))

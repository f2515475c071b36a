"""The compiled CPU kernels: one extension module per instruction set, all from `csrc/`."""

import functools
import importlib
from types import ModuleType

import torch  # noqa: F401  (loaded first, so that the kernels share its OpenMP pool)


@functools.cache
def load(build: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{build}")


def builds() -> list[str]:
    """The builds that this CPU can run, slowest first."""
    return load("baseline").builds()

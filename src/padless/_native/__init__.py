"""The compiled CPU kernels: one extension module per instruction set, all from `csrc/`."""

import ctypes
import functools
import importlib
import os
import sys
from types import ModuleType

import torch  # loaded first, so that the kernels share its OpenMP pool


@functools.cache
def load(build: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{build}")


def builds() -> list[str]:
    """The builds that this CPU can run, slowest first."""
    return load("baseline").builds()


def _survive_forks() -> None:
    """Threads do not outlive a fork, and a child that asks GNU OpenMP for them waits for ever.

    So the pool is stopped first, and each process starts its own again when it next needs one.
    """
    stop_pool = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if stop_pool is None:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    else:
        os.register_at_fork(before=lambda: stop_pool(1))  # omp_pause_soft


if sys.platform == "linux":
    _survive_forks()

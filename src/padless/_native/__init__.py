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
    """Threads do not outlive a fork, and a child that asks OpenMP for them waits for ever.

    So the pool is stopped first, and each process starts its own again when it next needs one.
    Where that cannot be done, the child keeps to one thread.
    """
    process = ctypes.CDLL(None)
    stop_pool = getattr(process, "omp_pause_resource_all", None)
    # LLVM's and Intel's runtimes only put their threads to sleep. They start again in a child by
    # themselves, unless sklearn or joblib has told them not to.
    is_llvm = hasattr(process, "kmp_set_blocktime")

    def in_child() -> None:
        told = os.environ.get("KMP_INIT_AT_FORK", "").lower() in ("false", "0", "off", "no")
        if stop_pool is None or (is_llvm and told):
            torch.set_num_threads(1)

    os.register_at_fork(before=lambda: stop_pool and stop_pool(1), after_in_child=in_child)


if sys.platform == "linux":
    _survive_forks()

"""A stand-in for the CUDA driver, under which the real launch code compiles for a given card.

Kernels are compiled and loaded as they would be there, and their launches are recorded, not run.
"""

import contextlib
import importlib
import os
import pkgutil
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import compiler
from triton.runtime import driver

import padless.ops
from padless._core.gpu import launch

CARDS = {
    "sm_80": launch.Device(108, 163 * 1024, 80, True),  # A100
    "sm_86": launch.Device(28, 99 * 1024, 86, True),  # RTX 3060
    "sm_90": launch.Device(132, 227 * 1024, 90, True),  # H100
}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    metadata: object
    cubin: bytes

    def dump(self, tool, flag):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [getattr(triton.knobs.nvidia, tool).path, flag, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def resources(self):
        """Registers for each thread, and the bytes of stack that hold those it has spilled."""
        usage = self.dump("cuobjdump", "--dump-resource-usage")
        return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def all_kernels():
    modules = pkgutil.walk_packages(padless.ops.__path__, "padless.ops.")
    values = [v for module in modules for v in vars(importlib.import_module(module.name)).values()]
    return {value for value in values if isinstance(value, launch.Kernel)}


def forget_compiled():
    launch._properties.cache_clear()
    compiler.max_shared_mem.cache_clear()
    for kernel in all_kernels():
        for compiled in kernel.compiled.values():
            compiled.module = None  # or Triton would have the real driver unload it
        kernel.compiled.clear()
        kernel.function.device_caches.clear()


@contextlib.contextmanager
def pretend(card, forced=True):
    """Send CPU tensors to Triton's compiler as if they were on `card`. Yields the launches."""
    launches = []

    def launcher(source, metadata):
        def record(x, y, z, stream, cubin, packed, described, enter, leave, *args):
            assert len(args) == len(source.signature)
            launches.append(Launch(metadata.name, (x, y, z), metadata, cubin))

        return record

    properties = {
        "multiprocessor_count": card.multiprocessors,
        "max_shared_mem": card.shared_memory,
    }
    stand_in = SimpleNamespace(
        get_current_device=lambda: -1,  # what a CPU tensor's get_device() gives
        get_current_stream=lambda index: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        get_device_capability=lambda index: divmod(card.capability, 10),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda index: properties,
            load_binary=lambda name, cubin, shared, index: (name, cubin, 0, 0, 1024),
        ),
    )
    with (
        mock.patch.object(driver, "_active", stand_in),
        mock.patch("padless._backend._choose", lambda *_: "triton"),
        mock.patch.dict(os.environ, PADLESS_BACKEND="triton" if forced else ""),
    ):
        forget_compiled()
        try:
            yield launches
        finally:
            forget_compiled()

"""What reaches the CUDA driver, through Triton's own compiled launcher over a stub of libcuda."""

import ctypes.util
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import INTERPRETED

tl = pytest.importorskip("triton.language")
from padless._core.gpu.launch import kernel  # noqa: E402
from padless.ops.recurrent._triton.shapes import Blocks  # noqa: E402


@kernel()
def _fill(OUT, ABSENT, MORE, count: tl.int64, value: tl.float64, B: tl.constexpr):
    at = tl.arange(0, B.rows)
    tl.store(OUT + at, tl.load(MORE + at) + tl.full((), value, tl.float32), at < count)


def launch_twice(library):
    from triton import knobs
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    seen = (ctypes.c_uint64 * 10).in_dll(ctypes.CDLL(library), "last_launch")
    stub = CudaDriver()
    stub.get_current_device = lambda: -1  # what a CPU tensor's get_device() gives
    stub.get_device_capability = lambda index: (9, 0)
    driver.set_active(stub)
    for number in (1, 2):  # the first compiles, and the second takes the short way
        stub.get_current_stream = lambda index, number=number: 100 * number
        out, more = torch.zeros(2, 16)
        args = (out, None, more, 2**40 * number, 0.1 * number, Blocks(16, 1, 1, 1, 1))
        _fill((number, 3), *args, warps=2, cooperative=True)
        bits = struct.unpack("Q", struct.pack("d", 0.1 * number))[0]
        assert seen[:6] == [number, 3, 1, 64, 100 * number, 1]
        assert seen[6:] == [out.data_ptr(), more.data_ptr(), 2**40 * number, bits]
    assert len(_fill.compiled) == 1

    profiled = []
    knobs.runtime.launch_enter_hook.add(lambda metadata: profiled.append(metadata.get()["name"]))
    _fill((1,), *args, warps=2, cooperative=True)
    assert profiled == ["_fill"]


@pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the launcher")
@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="the real library would be used")
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_first_launch_and_a_cached_one_pass_the_same_things(tmp_path):
    here, library = Path(__file__), tmp_path / "libcuda.so.1"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(["cc", here.with_name("stub_cuda.c"), *options], check=True)
    # A process of its own, as neither the library nor Triton's driver can be unloaded.
    paths = {"TRITON_LIBCUDA_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, here, library], check=True, env=os.environ | paths)


if __name__ == "__main__":
    sys.setdlopenflags(os.RTLD_LAZY)  # the stub has only the functions that are called
    launch_twice(sys.argv[1])

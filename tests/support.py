"""What many tests share."""

import contextlib
import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

from padless import _native
from padless._core.late_errors import raise_deferred


class Backend(NamedTuple):
    name: str
    device: str


def backends_at_hand():
    """The one that PADLESS_BACKEND names, or else every build this CPU runs, and a GPU's."""
    gpu = torch.cuda.is_available() and not INTERPRETED
    forced = os.environ.get("PADLESS_BACKEND")
    names = [forced] if forced else [*_native.builds(), *(["triton"] if gpu else [])]
    on_gpu = ("triton", "torch") if gpu else ()
    return [Backend(name, "cuda" if name in on_gpu else "cpu") for name in names]


INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = backends_at_hand()
KERNELS = [backend for backend in BACKENDS if backend.name not in ("torch", "reference")]

# Runs a test that takes `backend` on the torch back end as well.
also_on_torch = pytest.mark.parametrize(
    "backend",
    ({"torch": Backend("torch", "cpu")} | {each.name: each for each in BACKENDS}).values(),
    ids=lambda backend: backend.name,
    indirect=True,
)

# The most relative error allowed against float64.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}

# scripts/gpu_check.sh runs what it can on a machine that lacks it.
HAS_HYPOTHESIS = importlib.util.find_spec("hypothesis") is not None
if HAS_HYPOTHESIS:
    from hypothesis import strategies as st

    thread_counts = st.integers(1, 4)


def assert_near(actual, expected, tolerance=None):
    """The error's norm is within `tolerance` of the expected value's; by default, the dtype's."""
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error, size = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * size, f"relative error {error / size:.2e} is over {tolerance:.0e}"


@contextlib.contextmanager
def raises_soon(error, match):
    """`pytest.raises` for an error in data, which on a GPU is left for a later call to raise."""
    with pytest.raises(error, match=match):
        yield
        catch_up()


def catch_up():
    """Wait for the GPU, if there is one, and raise what it has found."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    raise_deferred()


def strided(tensor):
    """The same values, not contiguous."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]

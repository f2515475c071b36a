import functools
import gc
import os
import sys

import pytest
import torch
from support import BACKENDS, HAS_HYPOTHESIS, INTERPRETED, catch_up
from torch._dynamo.trace_rules import get_torch_obj_rule_map

from padless._backend import CPU_BUILDS

if HAS_HYPOTHESIS:
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=10 if INTERPRETED else 30,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("seeded")

if INTERPRETED:
    import interpreter

    interpreter.speed_up()


# Imports and tracing make millions of lasting objects, which the collector would keep walking.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


@functools.cache
def keep_onnx_registry():
    """torch builds the same table of ONNX functions for each export, in over a second."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (INTERPRETED or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("large") and INTERPRETED:
        pytest.skip("too slow for Triton's interpreter")
    if item.get_closest_marker("integration") and "onnx" in sys.modules:
        keep_onnx_registry()


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request, monkeypatch):
    """Runs the test on each back end at hand, in exact float32, with fresh tensors full of NaN."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    monkeypatch.setenv("PADLESS_BACKEND", request.param.name)
    get_torch_obj_rule_map()  # Dynamo lists torch's functions once, and must not list the patches
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
    return request.param


@pytest.fixture
def cpu_kernels(monkeypatch):
    """For a test of what only the CPU kernels do, whichever back end the run has forced."""
    if os.environ.get("PADLESS_BACKEND") not in CPU_BUILDS:
        monkeypatch.delenv("PADLESS_BACKEND", raising=False)


def poisoned(allocate):
    def allocate_nans(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.is_floating_point() and not tensor.is_sparse:
            tensor.detach().fill_(float("nan"))
        return tensor

    return allocate_nans


@pytest.fixture(autouse=True)
def isolated():
    """Every test starts from the same seed, and leaves no thread count or late error behind."""
    # With no GPU, torch.manual_seed spends milliseconds on a traceback for each kind of device.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    catch_up()

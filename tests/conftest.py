import pytest
import torch
from hypothesis import HealthCheck, settings
from support import BACKENDS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request, monkeypatch):
    """Runs the test on each back end at hand, with fresh tensors full of NaN."""
    monkeypatch.setenv("PADLESS_BACKEND", request.param.name)
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
    return request.param


def poisoned(allocate):
    def allocate_nans(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.is_floating_point() and not tensor.is_sparse:
            tensor.detach().fill_(float("nan"))
        return tensor

    return allocate_nans


@pytest.fixture(autouse=True)
def isolated():
    """Every test starts from the same seed, and leaves the thread count as it found it."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)

"""Each op runs on every back end, through torch's kernels where it has none of its own."""

import pytest
from every_op import TRAINABLE, make_batch, make_model, results
from support import assert_near


@pytest.mark.parametrize("name", TRAINABLE)
def test_it_matches_the_reference_in_float64(backend, name, monkeypatch):
    model, x = make_model(name).to(backend.device), make_batch([3, 0, 5]).to(backend.device)
    actual = results(model, x)
    monkeypatch.setenv("PADLESS_BACKEND", "reference")
    expected = results(model.double(), x.double())
    for each, exact in zip(actual, expected, strict=True):
        assert_near(each, exact)

"""NaN and infinity go where the reference sends them, and denormals are let go."""

import pytest
import torch
from layers import KERNEL_CELLS, leaves, make_layer

import padless
from padless import Ragged
from padless.ops.recurrent import _reference, run_layer

poisons = pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")], ids=str)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@poisons
@pytest.mark.parametrize("cell", KERNEL_CELLS)
@pytest.mark.parametrize("where", ["x", "state", "weight", "bias", "upstream"])
def test_recurrent_layers(backend, cell, where, poison):
    options = {"bias", "state", "bidirectional", "resets"}
    layer = make_layer(cell, [3, 1, 4], 3, 5, "ragged", options, backend.device)
    upstream = torch.randn(8, 10, device=backend.device)
    places = {"x": layer.x[1], "state": layer.h0[0, 1], "upstream": upstream[3]}
    (places | {"weight": layer.weights[0].hidden[7], "bias": layer.weights[0].input_bias})[where][
        2
    ] = poison
    layer, inputs = leaves(layer, torch.float32)
    actual, expected = run_layer(layer).output, _reference.forward(layer).output
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(y, inputs, upstream) for y in (actual, expected)))


@poisons
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max", "min", "first", "last"])
@pytest.mark.parametrize("where", ["table", "upstream"])
def test_bags(backend, mode, where, poison, monkeypatch):
    ids = Ragged.from_list([[0, 1, 2], [], [1], [3, 4, 3]], device=backend.device)
    table, upstream = (torch.randn(rows, 19, device=backend.device) for rows in (5, 4))
    (table[1] if where == "table" else upstream[0])[17] = poison

    def run():
        pooled = padless.embedding_bag(ids, table.requires_grad_(), mode, padding_idx=4)
        return pooled, *torch.autograd.grad(pooled, table, upstream)

    actual = run()
    monkeypatch.setenv("PADLESS_BACKEND", "reference")
    assert_same(actual, run())
    assert actual[0][[1, 3]].isfinite().all()


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_an_optimizer_keeps_denormal_state_only_where_it_matters(eps):
    weight = torch.zeros(20, requires_grad=True)
    weight.grad = torch.full((20,), 1e-20)
    optimizer = padless.optim.Adagrad([weight], lr=1, eps=eps)
    optimizer.step()
    assert (optimizer.state[weight]["sum"] == 0).all() == (eps > 0)
    assert_same(weight, -weight.grad / (weight.grad + eps))
    assert torch.tensor(1e-40) * 1 > 0  # the caller's arithmetic is as it was

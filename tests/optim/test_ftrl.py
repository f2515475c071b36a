import pytest
import torch
from support import assert_near

from padless import embedding, optim

REGULARIZED = {
    "l1_regularization_strength": 0.8,
    "l2_regularization_strength": 0.3,
    "l2_shrinkage_regularization_strength": 0.1,
    "beta": 0.5,
}
OPTIONS = [
    {},
    REGULARIZED,
    REGULARIZED | {"learning_rate_power": -0.7, "initial_accumulator_value": 0.0},
    {"learning_rate_power": 0.0, "weight_decay": 0.2},
]


def test_a_step_worked_by_hand(backend):
    # The accumulator goes from 9 to 25, and linear becomes 4 - (5 - 3) / 0.5 * 2 = -4.
    weight = torch.tensor([2.0], device=backend.device, requires_grad=True)
    optimizer = optim.Ftrl([{"params": [weight], "learning_rate": 0.5}], 9, -0.5, 9, 1, 0.5, 0, 0.5)
    weight.grad = torch.full_like(weight, 4)
    optimizer.step()
    state = optimizer.state[weight]
    assert (state["accumulator"].item(), state["linear"].item()) == (25, -4)
    assert weight.item() == (4 - 1) / ((0.5 + 5) / 0.5 + 2 * 0.5)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["dense", "sparse", "in backward"])
def test_steps_match_the_float64_reference(backend, monkeypatch, options, dtype, kind):
    start, results = torch.randn(40, 19, dtype=dtype, device=backend.device), []
    batches = torch.randint(30, (3, 25), device=backend.device)
    upstream = torch.randn(25, 19, device=backend.device) * torch.logspace(-3, 3, 19).to(start)
    for name, table in ((backend.name, start.clone()), ("reference", start.double().clone())):
        monkeypatch.setenv("PADLESS_BACKEND", name)
        in_backward = kind == "in backward"
        optimizer = optim.Ftrl(
            [table.requires_grad_()], 0.1, **options, step_in_backward=in_backward
        )
        for ids in batches:
            optimizer.zero_grad()
            embedding(ids, table, sparse=kind != "dense").backward(upstream.to(table))
            optimizer.step()
        results.append([table, *optimizer.state[table].values()])
    for ours, expected in zip(*results, strict=True):
        assert_near(ours, expected)
    assert torch.equal(results[0][0] == 0, results[1][0] == 0)
    assert torch.equal(results[0][0][30:], start[30:]) == (kind != "dense")


@pytest.mark.parametrize("power", [-0.5, -0.3])
def test_a_rate_of_zero_changes_nothing_and_nan_is_not_hidden(backend, power):
    weight = torch.ones(2, device=backend.device, requires_grad=True)
    weight.grad = torch.tensor([torch.nan, 0], device=backend.device)
    optimizer = optim.Ftrl([weight], 0.0, power, 0.0, 1.0)
    optimizer.step()
    assert weight.tolist() == [1, 1]
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert (weight[0].isnan(), weight[1]) == (True, 0)


@pytest.mark.integration
@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_steps_match_keras(monkeypatch, options):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    ours = torch.randn(5, 19, requires_grad=True)
    theirs = keras.Variable(ours.detach().numpy().copy())
    optimizer, peer = optim.Ftrl([ours], **options), keras.optimizers.Ftrl(**options)
    for _ in range(4):
        ours.grad = torch.randn_like(ours)
        optimizer.step()
        peer.apply([ours.grad], [theirs])
        assert_near(ours, theirs.value)

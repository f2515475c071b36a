"""Calls so small that they go to torch's kernels, or to ours without the op."""

import pytest
import torch
from support import also_on_torch, assert_near, strided

import padless

CELLS = ["LSTMCell", "GRUCell", "RNNCell"]


def twins(name, *args, **kwargs):
    ours, theirs = (getattr(part, name)(*args, **kwargs) for part in (padless.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def leaves(result):
    return [result] if torch.is_tensor(result) else [t for each in result for t in leaves(each)]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("shape", [(5,), (3, 5), (4, 3, 5)], ids=str)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("bias", [False, True])
def test_strided_and_unbatched_input_with_a_state(backend, kind, shape, mode, bias):
    x, pairs = strided(torch.randn(shape, device=backend.device)), []
    if len(shape) < 3:
        pairs.append(twins(f"{kind}Cell", 5, 6, bias, device=backend.device))
    if len(shape) > 1:
        options = {"bias": bias, "batch_first": bias, "bidirectional": True}
        pairs.append(twins(kind, 5, 6, 2, **options, device=backend.device))
    for layers in pairs:
        with mode():
            first = [layer(x) for layer in layers]
            is_cell = isinstance(layers[0], torch.nn.RNNCellBase)
            again = [m(x, s if is_cell else s[1]) for m, s in zip(layers, first, strict=True)]
        for actual, expected in zip(*map(leaves, again), strict=True):
            assert_near(actual, expected)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize(("rows", "by_kernels"), [(3, False), (512, True)])
def test_a_cell_trains_on_the_kernels_only_with_many_rows(cpu_kernels, name, rows, by_kernels):
    layers, x = twins(name, 4, 32), torch.randn(rows, 4)
    results = [leaves(layer(x, layer(x)))[0] for layer in layers]
    assert (results[0].grad_fn.name() != results[1].grad_fn.name()) == by_kernels
    assert_near(*results)
    sum(result.square().sum() for result in results).backward()
    for ours, theirs in zip(*(layer.parameters() for layer in layers), strict=True):
        assert_near(ours.grad, theirs.grad)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("rows", [2, 512])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_every_route_of_a_cell_gives_autocasts_dtype(cpu_kernels, name, rows, mode):
    (ours, theirs), x = twins(name, 4, 32), torch.randn(rows, 4)
    state = theirs(x)
    with mode(), torch.autocast("cpu", torch.bfloat16):
        found = leaves([ours(x), ours(x, state), ours(x, ours(x))])
    exact = leaves([state, theirs(x, state), theirs(x, state)])
    for actual, expected in zip(found, exact, strict=True):
        assert actual.dtype == torch.bfloat16
        assert_near(actual, expected)


@also_on_torch
@pytest.mark.parametrize("name", [*CELLS, "LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_every_weight_of_a_wrong_shape_is_named(backend, name, mode):
    layer = getattr(padless.nn, name)(5, 6, device=backend.device)
    x = torch.randn((2, 5) if name in CELLS else (3, 2, 5), device=backend.device)
    for key, weight in layer.named_parameters():
        right = weight.data
        for wrong in (right[:1], right[:3], right[None], right.reshape(2, -1)):
            weight.data = wrong.clone()
            with mode(), pytest.raises(ValueError, match=f"{key} must have shape"):
                layer(x)
        weight.data = right


@also_on_torch
@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_the_output_of_one_step_can_be_written_to(backend, name, batch_first):
    ours, theirs = twins(name, 5, 6, batch_first=batch_first, device=backend.device)
    x = torch.randn(1, 1, 5, device=backend.device)
    (ours(x)[0].mul_(2) + theirs(x)[0] * 2).sum().backward()
    assert_near(ours.weight_ih_l0.grad, theirs.weight_ih_l0.grad)

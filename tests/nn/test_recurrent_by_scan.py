"""RNN, RNNCell and proj_size, which have no kernel of their own."""

import copy
import warnings

import pytest
import torch
from layers import LAYOUTS, OPTIONS, check_layer, make_layer
from nn.test_recurrent_like_torch import assert_same_training, run_as, twins
from support import assert_near
from torch import nn

import padless
from padless import Ragged
from padless.ops.recurrent import _scan

pytestmark = pytest.mark.filterwarnings("error:padless", "ignore:LSTM with projections")

FORMS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("LSTM", {"proj_size": 3})]


@pytest.fixture
def scans(monkeypatch):
    calls, scan_rows = [], _scan.scan_rows
    monkeypatch.setattr(_scan, "scan_rows", lambda *args: calls.append(1) or scan_rows(*args))
    return calls


@pytest.mark.parametrize(("name", "options"), FORMS, ids=str)
@pytest.mark.parametrize("kind", ["ragged", "packed", "padded"])
@pytest.mark.parametrize("route", ["", "torch"])
def test_like_torch(name, options, kind, route, scans, monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", route)
    flags = {"bidirectional": True, "batch_first": name == "RNN", "bias": kind != "packed"}
    ours, theirs = twins(name, 5, 7, 2, **flags, **options)
    h, lengths = torch.randn(4, 3, ours.proj_size or 7), [2, 13, 1]
    assert_same_training(
        ours,
        lambda x, hx: run_as(kind, ours, x, lengths, hx),
        theirs,
        lambda x, hx: run_as("packed", theirs, x, lengths, hx),
        (torch.randn(16, 5), h if name == "RNN" else (h, torch.randn(4, 3, 7))),
    )
    assert bool(scans) == (route == "")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cell", ["rnn_tanh", "lstm"])
def test_every_option_at_once(backend, cell, layout):
    layer = make_layer(cell, [3, 0, 5, 1], 4, 6, layout, OPTIONS, backend.device)
    if cell == "lstm":
        projection = layer.weights[0].hidden[:2].clone()
        weights = [w._replace(hidden=w.hidden[:, :2], projection=projection) for w in layer.weights]
        narrow = {name: getattr(layer, name)[..., :2] for name in ("h0", "masks")}
        layer = layer._replace(weights=weights, proj_size=2, **narrow)
        if backend.name == "triton":  # only the CPU fuses a projection
            warnings.filterwarnings("ignore", "padless has no fused LSTM kernel for proj_size")
    check_layer(layer)


@pytest.mark.parametrize(
    ("shape", "fused"), [((3, 2, 4), False), ((40, 2, 4), True), ((40, 4), True)]
)
@pytest.mark.usefixtures("cpu_kernels")
def test_accelerate_leaves_short_dense_calls_to_torch(shape, fused, scans):
    theirs, x = nn.RNN(4, 5, nonlinearity="relu"), torch.randn(shape)
    ours = padless.accelerate(copy.deepcopy(theirs))
    assert type(ours) is padless.nn.RNN
    torch.testing.assert_close(ours(x), theirs(x))
    assert bool(scans) == fused


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_the_cell(nonlinearity):
    ours, theirs = twins("RNNCell", 5, 7, nonlinearity=nonlinearity)
    assert_same_training(ours, ours, theirs, theirs, (torch.randn(3, 5), torch.randn(3, 7)))
    with pytest.raises(ValueError, match="RNNCell: input must have 5 features"):
        ours(torch.randn(3, 4))


@pytest.mark.parametrize("kind", [padless.nn.RNN, padless.nn.RNNCell])
def test_an_unknown_nonlinearity(kind):
    with pytest.raises(ValueError, match="nonlinearity must be one of 'tanh', 'relu', got 'elu'"):
        kind(3, 3, nonlinearity="elu")


@pytest.mark.usefixtures("cpu_kernels")
def test_autocast_and_a_whole_compiled_graph(scans):
    layer, x = padless.nn.RNN(4, 5), torch.randn(6, 4, requires_grad=True)
    batch = Ragged.from_lengths(x, [2, 0, 4])
    expected = layer(batch)[0].values
    with torch.autocast("cpu", torch.bfloat16):
        rounded = layer(batch)[0].values
    assert rounded.dtype == torch.bfloat16
    assert_near(rounded, expected)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(batch)[0].values
    assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (compiled, expected)))
    assert len(scans) == 4  # the compiled backward pass runs the forward pass again

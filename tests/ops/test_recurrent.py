"""The recurrent kernels against the float64 reference, over generated layers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, strided, thread_counts

from padless.ops.recurrent import _reference, layer_gradients, run_layer
from padless.ops.recurrent._layer import GATES, KEEP_GATES, KEEP_NOTHING, KEEP_STATES, Layer

LAYOUTS = ["ragged", "packed", "time_major", "batch_first"]


def make_layer(cell, lengths, inputs, hidden, layout="ragged", options=(), device="cpu"):
    """A random float64 layer with NaN in its padding. `options` names what is switched on."""
    lengths = torch.tensor(lengths, dtype=torch.int64)
    if layout == "packed":
        lengths = lengths[lengths > 0].sort(descending=True).values
    batch, longest = len(lengths), max(lengths.tolist(), default=0)
    real = torch.arange(longest + 1) < lengths[:, None]
    if layout == "ragged":
        index, real = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), real[real]
    elif layout == "packed":
        index, real = real.sum(0)[:longest], real[real]
    else:
        index, real = lengths, real if layout == "batch_first" else real.t()

    def random(*shape, scale=1.0):
        # Numbers that every dtype holds exactly, so that casting the inputs is not an error.
        values = (torch.randn(shape) * scale).bfloat16().half()
        return values.to(device, torch.float64)

    directions, rows = 2 if "bidirectional" in options else 1, GATES[cell] * hidden
    lstm, state = cell == "lstm", (directions, batch, hidden)
    shapes = [(rows, inputs), (rows, hidden)]
    shapes += [(rows,), (rows,)] if "bias" in options else []
    shapes += [(3, hidden)] if lstm and "peephole" in options else []
    scale = max(hidden, inputs, 4) ** -0.5
    return Layer(
        x=random(*real.shape, inputs).masked_fill(~real[..., None].to(device), float("nan")),
        weights=[random(*shape, scale=scale) for shape in shapes * directions],
        h0=random(*state) if "state" in options else None,
        c0=random(*state) if "state" in options and lstm else None,
        index=index if layout == "packed" else index.to(device),
        resets=(torch.rand(real.shape) < 0.2).to(device) if "resets" in options else None,
        masks=(random(*state) > -0.5) * 1.5 if "masks" in options else None,
        layout=layout,
        batch=batch,
        longest=longest,
        cell=cell,
        directions=directions,
        cell_clip=0.75 if lstm and "clip" in options else 0.0,
        forget_bias=0.5 if lstm and "forget_bias" in options else 0.0,
    )


def leaves(layer, dtype, prepare=lambda tensor: tensor):
    """A copy of `layer` in `dtype`, and its differentiable tensors."""

    def leaf(tensor):
        return None if tensor is None else prepare(tensor.to(dtype)).detach().requires_grad_()

    layer = layer._replace(
        x=leaf(layer.x),
        weights=[leaf(weight) for weight in layer.weights],
        h0=leaf(layer.h0),
        c0=leaf(layer.c0),
        masks=None if layer.masks is None else layer.masks.to(dtype),
    )
    return layer, [t for t in (layer.x, layer.h0, layer.c0, *layer.weights) if t is not None]


def check_layer(layer, dtype=torch.float32, prepare=lambda tensor: tensor):
    ours, our_leaves = leaves(layer, dtype, prepare)
    theirs, their_leaves = leaves(layer, torch.float64)
    keep = KEEP_STATES if layer.cell == "lstm" else KEEP_NOTHING
    actual = [part for part in run_layer(ours, keep) if part is not None]
    expected = [part for part in _reference.forward(theirs, keep) if part is not None]
    with torch.no_grad():
        inference = [part for part in run_layer(ours, keep) if part is not None]
    for trained, inferred, exact in zip(actual, inference, expected, strict=True):
        assert trained.dtype == dtype
        assert_near(trained, exact)
        assert_near(inferred, exact)

    upstream = [prepare(torch.randn_like(part)) for part in actual]
    our_grads = torch.autograd.grad(actual, our_leaves, upstream)
    their_grads = torch.autograd.grad(expected, their_leaves, [g.double() for g in upstream])
    for our_grad, their_grad in zip(our_grads, their_grads, strict=True):
        assert_near(our_grad, their_grad)


OPTIONS = ["bidirectional", "bias", "state", "resets", "masks", "peephole", "clip", "forget_bias"]


@pytest.mark.parametrize("cell", GATES)
@given(
    lengths=st.lists(st.integers(0, 9), max_size=14),
    inputs=st.sampled_from([1, 7, 16, 35]),
    hidden=st.sampled_from([2, 5, 16, 19, 48, 70]),
    layout=st.sampled_from(LAYOUTS),
    options=st.sets(st.sampled_from(OPTIONS)) | st.just(set(OPTIONS)),
    contiguous=st.booleans(),
    threads=thread_counts,
)
def test_generated_layers_match_the_reference(
    backend, cell, lengths, inputs, hidden, layout, options, contiguous, threads
):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    layer = make_layer(cell, lengths, inputs, hidden, layout, options, backend.device)
    check_layer(layer, prepare=(lambda tensor: tensor) if contiguous else strided)


@pytest.mark.large
@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    ("lengths", "inputs", "hidden", "threads"),
    [
        ([1], 300, 333, 2),
        ([2, 1, 2], 256, 272, 3),
        ([40], 20, 200, 4),
        ([23, 0, 31, 9] * 6, 90, 300, 2),
        ([*range(40)] * 2, 33, 40, 3),
        ([3, 1, 2] * 300, 24, 32, 2),
        ([700] + [2] * 50, 16, 24, 4),
        ([11, 7] * 20, 600, 230, 4),
    ],
    ids=["step", "few", "one", "wide", "varied", "many", "long", "teams"],
)
def test_each_way_of_sharing_the_work(backend, cell, lengths, inputs, hidden, threads):
    torch.set_num_threads(threads)
    options = set(OPTIONS) - {"clip"}  # in this many cells, one would round to its other side
    check_layer(make_layer(cell, lengths, inputs, hidden, "ragged", options, backend.device))


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_layers(backend, cell, dtype):
    options = {"bidirectional", "bias", "state", "peephole"}
    check_layer(make_layer(cell, [5, 0, 9, 2], 12, 20, "ragged", options, backend.device), dtype)


@pytest.mark.parametrize("cell", GATES)
def test_gates_are_returned_and_differentiable(backend, cell):
    layer = make_layer(cell, [3, 1, 4], 5, 19, "ragged", set(OPTIONS), backend.device)
    ours, our_leaves = leaves(layer, torch.float32)
    theirs, their_leaves = leaves(layer, torch.float64)
    actual, expected = run_layer(ours, KEEP_GATES), _reference.forward(theirs, KEEP_GATES)
    assert_near(actual.gates, expected.gates)
    assert_near(actual.states, expected.states)
    our_grads = torch.autograd.grad(actual.gates.square().sum(), our_leaves)
    their_grads = torch.autograd.grad(expected.gates.square().sum(), their_leaves)
    for our_grad, their_grad in zip(our_grads, their_grads, strict=True):
        assert_near(our_grad, their_grad)


@pytest.mark.parametrize("cell", GATES)
def test_supplied_gates_give_the_gradients_before_the_activations(backend, cell):
    # With an identity for W_ih, those are the gradients of x.
    width = GATES[cell] * 19
    layer = make_layer(cell, [3, 0, 4], width, 19, "time_major", {"state"}, backend.device)
    layer.weights[0] = torch.eye(width, dtype=torch.float64, device=backend.device)
    exact, _ = leaves(layer, torch.float64)
    result = _reference.forward(exact, KEEP_GATES)
    upstream = torch.randn_like(result.output)
    (expected,) = torch.autograd.grad(result.output, exact.x, upstream)

    ours, _ = leaves(layer, torch.float32)
    found = layer_gradients(ours, result.states, result.gates, upstream, None)
    assert_near(found.gates, expected)
    assert_near(found.x, expected)

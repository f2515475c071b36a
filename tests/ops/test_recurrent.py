"""The recurrent kernels against the float64 reference, over generated layers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import KERNEL_CELLS, LAYOUTS, OPTIONS, check_layer, leaves, make_layer
from support import KERNELS, assert_near, strided, thread_counts

from padless.ops.recurrent import (
    CELLS,
    KEEP_GATES,
    Upstream,
    _reference,
    layer_gradients,
    run_layer,
)


@pytest.mark.parametrize("cell", KERNEL_CELLS)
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
@pytest.mark.parametrize("cell", KERNEL_CELLS)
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


@pytest.mark.parametrize("cell", KERNEL_CELLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_layers(backend, cell, dtype):
    options = {"bidirectional", "bias", "state", "peephole"}
    check_layer(make_layer(cell, [5, 0, 9, 2], 12, 20, "ragged", options, backend.device), dtype)


@pytest.mark.parametrize("cell", KERNEL_CELLS)
def test_gates_are_returned_and_differentiable(backend, cell):
    layer = make_layer(cell, [3, 1, 4], 5, 19, "ragged", set(OPTIONS), backend.device)
    ours, our_leaves = leaves(layer, torch.float32)
    theirs, their_leaves = leaves(layer, torch.float64)
    actual, expected = (
        run_layer(ours._replace(keep=KEEP_GATES)),
        _reference.forward(theirs._replace(keep=KEEP_GATES)),
    )
    assert_near(actual.gates, expected.gates)
    assert_near(actual.states, expected.states)
    our_grads = torch.autograd.grad(actual.gates.square().sum(), our_leaves)
    their_grads = torch.autograd.grad(expected.gates.square().sum(), their_leaves)
    for our_grad, their_grad in zip(our_grads, their_grads, strict=True):
        assert_near(our_grad, their_grad)


@pytest.mark.parametrize("cell", [name for name, cell in CELLS.items() if cell.derivative])
def test_supplied_gates_give_the_gradients_before_the_activations(backend, cell):
    check_supplied_gates(backend, cell, [4, 4, 4])


@pytest.mark.parametrize("backend", KERNELS, indirect=True, ids=lambda backend: backend.name)
@pytest.mark.parametrize("cell", KERNEL_CELLS)
def test_the_kernels_take_supplied_gates_of_any_cell_and_lengths(backend, cell):
    check_supplied_gates(backend, cell, [3, 0, 4])


def check_supplied_gates(backend, cell, lengths):
    # With an identity for W_ih, those are the gradients of x.
    width = CELLS[cell].gates * 19
    layer = make_layer(cell, lengths, width, 19, "time_major", {"state"}, backend.device)
    layer = layer._replace(x=layer.x[: max(lengths)])  # equal lengths then leave no padding
    layer.weights[0].input.copy_(torch.eye(width))
    exact, _ = leaves(layer, torch.float64)
    result = _reference.forward(exact._replace(keep=KEEP_GATES))
    upstream = torch.randn_like(result.output)
    (expected,) = torch.autograd.grad(result.output, exact.x, upstream)

    ours, _ = leaves(layer, torch.float32)
    found = layer_gradients(
        ours, Upstream(result.states, result.gates, upstream, of_x=True, of_gates=True)
    )
    assert_near(found.gates, expected)
    assert_near(found.x, expected)

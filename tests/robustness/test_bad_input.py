"""Spoiled arguments get the reference's answer or an exception, from everything public."""

import contextlib
import inspect
import random

import pytest
import torch
from public_calls import public_calls
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

import padless
from padless import Ragged, columns, nn, optim
from padless.compat import paddle, pytorch, tensorflow

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = public_calls()
HUGE = 2**62
STRANGERS = [None, "a", -1, 0, HUGE, 0.5, float("nan"), [], torch.ones(2)]


def spoiled_tensors(tensor):
    tensor = tensor.detach()
    for dtype in (torch.float64, torch.bfloat16, torch.int32, torch.uint8, torch.bool):
        yield tensor.to(dtype)
    yield from (tensor.to(torch.complex64), tensor.to("meta"), tensor.to_sparse())
    yield from (tensor[1:], tensor[:0], tensor[..., :0], tensor[..., 1:], tensor[None], tensor[0])
    yield from (torch.cat([tensor, tensor]), torch.cat([tensor, tensor], -1), tensor.flip(0))
    yield from (tensor[:1].expand_as(tensor), tensor.transpose(0, -1))
    if tensor.is_floating_point():
        yield torch._neg_view(tensor)
    elif tensor.dtype == torch.int64:
        for position in (0, tensor.numel() // 2, -1):
            for value in (-1, 2, 7, HUGE, -(2**63)):
                changed = tensor.clone()
                changed.view(-1)[position] = value
                yield changed


def spoiled(value):
    """Wrong versions of an argument, each with one thing changed."""
    if isinstance(value, Ragged):
        for values in spoiled(value.values):
            with contextlib.suppress(TypeError, ValueError):
                yield value.with_values(values)
        for offsets in spoiled_tensors(value.offsets):
            if offsets.is_cpu and describe(offsets) == describe(value.offsets):
                batch = Ragged(value.values, value.offsets.clone())
                batch.offsets.numpy()[:] = offsets.numpy()  # which torch's counter cannot see
                yield batch
    elif isinstance(value, Tensor) and not value.is_nested:
        yield from spoiled_tensors(value)
    elif isinstance(value, list | tuple):
        packed = isinstance(value, PackedSequence)
        for at, item in enumerate(value):
            for wrong in spoiled(item):
                yield rebuilt(value, at, wrong)
        if not packed:
            yield from (value[1:], value * 2)
    yield from STRANGERS


def rebuilt(items, at, item):
    changed = [*items[:at], item, *items[at + 1 :]]
    return changed if isinstance(items, list) else tuple.__new__(type(items), changed)


def describe(tensor):
    return tensor.shape, tensor.dtype, tensor.layout


def outcome(function, arguments):
    """The tensors that a call gives, and their gradients; or what it raises."""
    torch.default_generator.manual_seed(0)
    try:
        results = pytree.tree_leaves(function(**arguments))
        results = [x.values() if x.is_nested else x for x in results if isinstance(x, Tensor)]
        given = [x for x in pytree.tree_leaves(arguments) if getattr(x, "requires_grad", False)]
        losses = [x.square().sum().real for x in results if x.requires_grad]
        if losses and given:
            grads = torch.autograd.grad(losses, given, retain_graph=True, materialize_grads=True)
            results += grads
    except Exception as error:
        return error
    return results


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=[f.__name__ for f, _ in CALLS])
def test_spoiled_arguments(function, arguments, monkeypatch):
    assert not isinstance(valid := outcome(function, arguments), Exception), valid
    singles = [{name: wrong} for name, value in arguments.items() for wrong in spoiled(value)]
    rng = random.Random(0)
    pairs = [rng.choice(singles) | rng.choice(singles) for _ in range(20)]
    for change in singles + pairs:
        actual = outcome(function, arguments | change)
        if isinstance(actual, Exception):
            continue
        with monkeypatch.context() as patch:
            patch.setenv("PADLESS_BACKEND", "reference")
            expected = outcome(function, arguments | change)
        assert not isinstance(expected, Exception), change
        tolerance = 0.05 if any(x.dtype == torch.bfloat16 for x in actual) else 1e-4
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_every_public_function_and_layer_is_called():
    public = [
        name
        for module in (padless, nn, optim, columns, pytorch, paddle, tensorflow)
        for name in module.__all__
        if module in (nn, optim) or (name.islower() and inspect.isfunction(getattr(module, name)))
    ]
    called = {function.__name__ for function, _ in CALLS}
    assert set(public) - called == {
        "ancestry",
        "check_errors",
        "global_scope",
        "scope_guard",
    }  # which take no data


@pytest.mark.parametrize(
    "use",
    [
        lambda batch: Ragged.from_padded(batch.to_padded(), batch.lengths).tolist(),
        lambda batch: Ragged.from_packed(batch.to_packed()).tolist(),
        lambda batch: [row.tolist() for row in batch.to_nested().unbind()],
        lambda batch: batch.to_arrow().to_pylist(),
        lambda batch: batch.tolist(),
        lambda batch: [row.tolist() for row in batch],
        lambda batch: [batch[0].tolist(), *batch[1:].tolist()],
        lambda batch: batch[torch.arange(3)].tolist(),
        lambda batch: batch[:, :9].tolist(),
        lambda batch: batch[batch >= 0].tolist(),
    ],
)
def test_offsets_changed_in_place_give_the_new_rows_or_an_error(use):
    batch = Ragged.from_lengths(torch.arange(6), [2, 2, 2])
    batch.offsets.numpy()[:] = [0, 4, 5, 6]
    assert use(batch) == [[0, 1, 2, 3], [4], [5]]
    for offsets in ([0, 4, 3, 6], [0, 10**6, 4, 6], [-1, 2, 4, 6], [0, 2, 4, 7]):
        batch.offsets.numpy()[:] = offsets
        with pytest.raises((ValueError, IndexError), match=r"offsets|out of range"):
            use(batch)

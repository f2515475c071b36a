"""Spoiled arguments get the reference's answer or a clear error, from everything public."""

import contextlib
import inspect
import random
import re
import traceback
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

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

PACKAGE = Path(padless.__file__).parent

# An error begins with the name of the function that was called, or with one of these.
SPEAKS_FOR = {
    "__getitem__": "Ragged|Tensor",
    "mean": "sum",
    "any": "sum",
    "<lambda>": "add|cat",
    "with_values": "to",
    "with_flat_values": "with_values|to",
    "unpack_sequence": "from_packed",
    "Pool": "pool",
    "RNN": "scan",
    "LSTM": "scan",
    "Cluster.embedding": "ShardedEmbedding",
    "Cluster.embedding_bag": "(Sharded)?EmbeddingBag",
    "elasticdl.Embedding": "ShardedEmbeddingBag",
    "MultiheadAttention": "attention",
    "TransformerEncoderLayer": "MultiheadAttention|attention|to_padded",
    "create_lod_tensor": "from_lengths|from_list",
    "fused_dropout_add": "dropout_add",
    "DropoutAdd": "dropout_add",
    "shared_embeddings": "DenseFeatures",
}


class Case(NamedTuple):
    function: str
    argument: str
    valid: Any
    wrong: Any
    in_torch_module: bool


def on_meta(case):
    return holds(case.wrong, lambda x: getattr(x, "is_meta", False))


def sparse(case):
    return holds(case.wrong, lambda x: getattr(x, "is_sparse", False))


def complex_numbers(case):
    return holds(case.wrong, lambda x: isinstance(x, Tensor) and x.is_complex())


# The errors that do not have that form: when each is allowed, its type, and its message.
OTHER_ERRORS = [
    # From the kernels, which do not know who called them.
    (lambda _: True, ValueError, r"^[\w ]+ is a lazily negated view: call resolve_neg"),
    (lambda case: case.argument == "input", ValueError, r"^(offsets|batch_sizes) (must|add|is) "),
    (lambda case: case.function == "Adam", ValueError, r"^the state has \d+ elements, not \d+"),
    (lambda case: case.argument == "vocabulary_file", FileNotFoundError, "No such file.*'a'"),
    # torch's own, for what is wrong with any call of torch.
    (on_meta, RuntimeError, "(?i)meta tensor|device meta"),
    (sparse, RuntimeError, "(?i)sparse|unsupported memory format|have storage|aten::_values"),
    (lambda case: isinstance(case.valid, bool), RuntimeError, "^Boolean value of Tensor"),
    (lambda case: case.argument.endswith("_mask"), RuntimeError, "^Expected attn_mask dtype"),
    (lambda case: case.function == "backend", (TypeError, RuntimeError), "(?i)device"),
    (lambda case: case.argument == "input", RuntimeError, "^INDICES element is out of DATA bounds"),
    (lambda case: case.argument == "layer", ValueError, "^input_size must be greater than zero"),
    (lambda case: case.argument == "lr", ValueError, "^only one element tensors can be converted"),
    (lambda case: case.function == "<lambda>", RuntimeError, "^The size of tensor a"),
    (lambda case: case.function == "__getitem__", IndexError, "^index .*out of (range|bounds)"),
    (
        lambda case: holds(case.wrong, lambda x: x is HUGE),
        (RuntimeError, TypeError),
        "Storage size calculation overflowed|Overflow when unpacking",
    ),
    (lambda case: holds(case.wrong, lambda x: x is HUGE), MemoryError, ""),
    # From the torch class that a layer extends, which checks its sizes and runs complex numbers.
    (lambda case: case.in_torch_module and case.argument in SIZES, Exception, ""),
    (lambda case: case.in_torch_module and complex_numbers(case), Exception, "dtype"),
]
SIZES = ("input_size", "hidden_size", "proj_size", "num_embeddings", "embedding_dim", "padding_idx")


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


def holds(value, test):
    """Whether `test` is true of a tensor, or of anything else, within `value`."""
    return any(test(leaf) for leaf in pytree.tree_leaves(value))


def fault(error, name, arguments, change):
    """What keeps `error` from being a clear refusal of `change`, if anything does."""
    frames = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    if not any(PACKAGE in frame.parents for frame in frames):
        return None  # torch refused what this test passes on, such as a gradient of the wrong size
    if frames[-1].name == "public_calls.py":
        return None  # a step of scan failed, as it would in any loop
    if isinstance(error, TypeError | ValueError | IndexError):
        speaker = SPEAKS_FOR.get(name, name.removeprefix("sequence_"))
        found = re.fullmatch(r"(\w[^:\n]*): \S.*[.?]", str(error))
        if found and re.match(rf"(Ragged\.)?({name}|{speaker})\b", found[1]):
            return None
        if found and found[1].startswith("column '"):
            return None
    within_torch_module = any(frame.parent.match("torch/nn/modules") for frame in frames[-1:])
    for key, wrong in change.items():
        for applies, kind, message in OTHER_ERRORS:
            case = Case(name, key, arguments[key], wrong, within_torch_module)
            if applies(case) and isinstance(error, kind) and re.search(message, str(error)):
                return None
    return f"{', '.join(change)}: {type(error).__name__}: {error!s:.150} ({frames[-1].name})"


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=[f.__name__ for f, _ in CALLS])
def test_spoiled_arguments(function, arguments, monkeypatch):
    assert not isinstance(valid := outcome(function, arguments), Exception), valid
    singles = [{name: wrong} for name, value in arguments.items() for wrong in spoiled(value)]
    singles = [each for each in singles if isinstance(each.get("self", Ragged), Ragged | type)]
    rng, unclear = random.Random(0), set()
    pairs = [rng.choice(singles) | rng.choice(singles) for _ in range(20)]
    for change in singles + pairs:
        actual = outcome(function, arguments | change)
        if isinstance(actual, Exception):
            unclear.add(fault(actual, function.__name__, arguments, change))
            continue
        with monkeypatch.context() as patch:
            patch.setenv("PADLESS_BACKEND", "reference")
            expected = outcome(function, arguments | change)
        assert not isinstance(expected, Exception), change
        tolerance = 0.05 if any(x.dtype == torch.bfloat16 for x in actual) else 1e-4
        tolerance = max(tolerance, 0.02) if getattr(function, "rounds", False) else tolerance
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert not unclear - {None}, "\n".join(sorted(unclear - {None}))


X = Ragged.from_list([[1.0, 2.0], [3.0]])
PACKED = X.with_values(X.values[:, None]).to_packed()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: X.to_padded(None), TypeError, "fill must be a number, got None"),
        (lambda: X.to_padded(length=2.5), TypeError, "length must be an integer, got 2.5"),
        (lambda: X.to_padded(length=torch.ones(2)), TypeError, "length must be an integer, got te"),
        (lambda: X.to(torch.complex64).to_arrow(), TypeError, "values of torch.complex64"),
        (lambda: Ragged.from_list(3), TypeError, "rows must be a list or an iterable, got 3"),
        (lambda: Ragged.from_list([], ragged_dims="a"), TypeError, "ragged_dims must be an int"),
        (lambda: padless.collate([1, {"a": 1}]), TypeError, r"sample 1 has \['a'\]"),
        (
            lambda: Ragged.from_packed(rebuilt(PACKED, 1, [2, 1])),
            TypeError,
            "batch_sizes.*got list",
        ),
        (
            lambda: nn.GRU(1, 2)(rebuilt(PACKED, 2, torch.ones(2))),
            TypeError,
            "sorted_indices must be int32 or int64, got torch.float32",
        ),
        (
            lambda: nn.GRU(1, 2)(rebuilt(PACKED, 3, torch.zeros(1, 2).long())),
            ValueError,
            r"unsorted_indices cannot have the shape \[1, 2\]",
        ),
        (lambda: optim.clip_grad_norm_([], None), TypeError, "max_norm must be a number, got None"),
    ],
)
def test_an_error_names_the_argument_and_its_value(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "error",
    [AttributeError("pool: no attribute."), TypeError("not iterable"), ValueError("other: wrong.")],
)
def test_an_error_of_another_type_or_form_is_not_accepted(error, monkeypatch):
    monkeypatch.setattr(Ragged, "values", property(mock.Mock(side_effect=error)))
    arguments = {"x": X, "mode": "sum"}
    assert outcome(padless.pool, arguments) is error
    assert fault(error, "pool", arguments, {"mode": "sum"})


def test_every_public_function_and_layer_is_called():
    public = [
        name
        for module in (padless, nn, optim, columns, pytorch, paddle, tensorflow)
        for name in module.__all__
        if module in (nn, optim) or (name.islower() and inspect.isfunction(getattr(module, name)))
    ]
    called = {function.__name__ for function, _ in CALLS}
    take_no_data = {"ancestry", "check_errors", "global_scope", "scope_guard"}
    assert set(public) - called == take_no_data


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

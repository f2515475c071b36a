"""The recurrent modules as drop-ins: torch.nn, in float64, is the oracle."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import also_on_torch, assert_near, thread_counts
from torch import nn
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.utils._pytree import tree_leaves, tree_map

import padless
from padless import Ragged

pytestmark = pytest.mark.filterwarnings("ignore:padless has no fused", "ignore:LSTM with proj")
both_layers = pytest.mark.parametrize("name", ["LSTM", "GRU"])


def twins(name, *args, device="cpu", dtype=torch.float32, **kwargs):
    ours = getattr(padless.nn, name)(*args, device=device, dtype=dtype, **kwargs)
    theirs = getattr(nn, name)(*args, device=device, dtype=torch.float64, **kwargs)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def assert_same_training(ours, run_ours, theirs, run_theirs, inputs):
    """Both take `inputs`, in their own dtype, and give the same results and gradients."""
    found = []
    for module, run in ((ours, run_ours), (theirs, run_theirs)):
        dtype = next(module.parameters()).dtype
        leaves = tree_map(lambda x, dtype=dtype: x.detach().to(dtype).requires_grad_(), inputs)
        results = tree_leaves(run(*leaves))
        loss = sum(
            (result * torch.arange(result.numel()).cos().view_as(result).to(result)).sum()
            for result in results
        )
        found.append(
            [*results, *torch.autograd.grad(loss, [*tree_leaves(leaves), *module.parameters()])]
        )
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected)
    with torch.no_grad():
        dtype = next(ours.parameters()).dtype
        inferred = tree_leaves(run_ours(*tree_map(lambda x: x.to(dtype), inputs)))
    for actual, expected in zip(inferred, results, strict=True):
        assert_near(actual, expected)


def random_state(module, *batch):
    count = module.num_layers * (1 + module.bidirectional)
    device = module.weight_ih_l0.device
    h = torch.randn(count, *batch, module.proj_size or module.hidden_size, device=device)
    return h if module.mode == "GRU" else (h, torch.randn(count, *batch, module.hidden_size).to(h))


def run_as(kind, module, values, lengths, hx):
    """The flat output and the state, with the input given as this kind of batch."""
    rows = list(values.split(lengths))
    if kind == "ragged":
        output, state = module(Ragged.from_lengths(values, lengths), hx)
        return output.values, state
    if kind == "packed":
        output, state = module(rnn.pack_sequence(rows, enforce_sorted=False), hx)
        return torch.cat(rnn.unpack_sequence(output)), state
    padded = rnn.pad_sequence(rows, module.batch_first, padding_value=float("nan"))
    output, state = module(padded, hx, lengths=lengths)
    return Ragged.from_padded(output, lengths, module.batch_first).values, state


@both_layers
@given(
    kind=st.sampled_from(["ragged", "packed", "padded"]),
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=7),
    hidden=st.sampled_from([3, 16, 21]),
    num_layers=st.integers(1, 3),
    flags=st.fixed_dictionaries(
        {flag: st.booleans() for flag in ("bias", "batch_first", "bidirectional")}
    ),
    threads=thread_counts,
)
def test_every_kind_of_batch(backend, name, kind, lengths, hidden, num_layers, flags, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    ours, theirs = twins(name, 5, hidden, num_layers, device=backend.device, **flags)
    assert_same_training(
        ours,
        lambda x, hx: run_as(kind, ours, x, lengths, hx),
        theirs,
        lambda x, hx: run_as("packed", theirs, x, lengths, hx),
        (torch.randn(sum(lengths), 5, device=backend.device), random_state(ours, len(lengths))),
    )


@also_on_torch
@both_layers
@pytest.mark.parametrize("kind", ["ragged", "packed"])
def test_without_biases_other_weights_do_not_stand_in_for_them(backend, name, kind):
    ours, theirs = twins(name, 5, 16, 2, bias=False, bidirectional=True, device=backend.device)
    assert_same_training(
        ours,
        lambda x: run_as(kind, ours, x, [3, 1], None),
        theirs,
        lambda x: run_as("packed", theirs, x, [3, 1], None),
        (torch.randn(4, 5, device=backend.device),),
    )


@both_layers
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(4, 4, 5), (4, 5)], ids=["batched", "unbatched"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_plain_tensors(name, batch_first, shape, dtype):
    ours, theirs = twins(name, 5, 7, 2, batch_first=batch_first, bidirectional=True, dtype=dtype)
    inputs = (torch.randn(shape), random_state(ours, *shape[1:-1]))
    assert_same_training(ours, ours, theirs, theirs, inputs)


@pytest.mark.parametrize("kind", ["ragged", "packed", "padded"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"proj_size": 3}),
        ("LSTM", {"dtype": torch.float64}),
        ("GRU", {"dtype": torch.float64}),
    ],
    ids=["projection", "float64-LSTM", "float64-GRU"],
)
def test_forms_without_a_kernel(kind, name, options):
    ours, theirs = twins(name, 5, 7, 2, bidirectional=True, **options)
    assert_same_training(
        ours,
        lambda x, hx: run_as(kind, ours, x, [2, 4, 1], hx),
        theirs,
        lambda x, hx: run_as("packed", theirs, x, [2, 4, 1], hx),
        (torch.randn(7, 5), random_state(ours, 3)),
    )


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("batch", [(), (1,), (13,)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cells(name, batch, bias, dtype):
    ours, theirs = twins(name, 5, 19, bias, dtype=dtype)
    h, c = torch.randn(2, *batch, 19)
    x = torch.randn(*batch, 5)
    assert_same_training(ours, ours, theirs, theirs, (x, (h, c) if name == "LSTMCell" else h))
    assert_near(tree_leaves(ours(x.to(dtype)))[0], tree_leaves(theirs(x.double()))[0])


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_few_16_bit_tokens_are_left_to_torch(name, dtype):
    ours, theirs = twins(name, 8, 24, dtype=dtype)
    x = torch.randn(6, 8).to(dtype)
    torch.testing.assert_close(ours(x), theirs.to(dtype)(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("batch", [8, 20])
def test_16_bit_modules(name, dtype, batch):
    ours, theirs = twins(name, 8, 24, dtype=dtype)
    x = torch.randn((batch, 8) if "Cell" in name else (6, batch, 8)).to(dtype)
    for actual, expected in zip(tree_leaves(ours(x)), tree_leaves(theirs(x.double())), strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_a_seed_gives_torchs_parameters(name):
    options = {} if "Cell" in name else {"num_layers": 2, "bidirectional": True}
    modules = []
    for library in (padless, torch):
        torch.manual_seed(3)
        modules.append(getattr(library.nn, name)(4, 6, **options))
    ours, theirs = modules
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_their_options_and_own_their_weights(duplicate):
    module = padless.nn.LSTM(3, 4, peephole=True, cell_clip=0.1, forget_bias=1.0)
    x = torch.randn(5, 2, 3)
    expected, twin = module(x)[0], duplicate(module)
    twin.flatten_parameters()
    module.weight_hh_l0.data.zero_()
    assert repr(twin) == "LSTM(3, 4, peephole=True, cell_clip=0.1, forget_bias=1.0)"
    assert torch.equal(twin(x)[0], expected)
    assert not torch.equal(module(x)[0], expected)


@both_layers
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("normalize", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm(name, normalize):
    ours, theirs = (normalize(module, "weight_hh_l0") for module in twins(name, 3, 4))
    assert_same_training(ours, ours, theirs, theirs, (torch.randn(5, 2, 3),))


@both_layers
def test_the_output_may_be_changed_in_place(name):
    ours, theirs = twins(name, 3, 4)
    runs = (lambda x: ours(x)[0].relu_(), lambda x: theirs(x)[0].relu())
    assert_same_training(ours, runs[0], theirs, runs[1], (torch.randn(5, 2, 3),))


def test_accelerate_changes_nothing_but_the_classes():
    layers = [nn.LSTM(3, 4), nn.GRU(3, 4), nn.LSTMCell(3, 4), nn.GRUCell(3, 4)]
    layers += [nn.Embedding(3, 4), nn.EmbeddingBag(3, 4)]
    model = nn.ModuleList([nn.ModuleList(layers)]).eval()
    inputs = [torch.randn(5, 3)] * 4 + [torch.tensor([[0, 2]])] * 2
    expected = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
    before, calls = model.state_dict(keep_vars=True), []
    layers[0].register_forward_hook(lambda *_: calls.append("hook"))

    assert padless.accelerate(model) is model

    assert all(type(layer) is getattr(padless.nn, type(layer).__name__) for layer in model[0])
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert not any(layer.training for layer in model.modules())
    actual = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
    torch.testing.assert_close(actual, expected)
    assert calls == ["hook"]


def test_accelerate_keeps_parametrizations():
    layer, x = parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0"), torch.randn(5, 2, 3)
    expected = layer(x)
    padless.accelerate(layer)
    assert isinstance(layer, padless.nn.LSTM)
    torch.testing.assert_close(layer(x), expected)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is padless.nn.LSTM
    torch.testing.assert_close(layer(x), expected)


NAMES = ["LSTM", "GRU", "LSTMCell", "GRUCell"]


def both(name, *args, **options):
    ours, theirs = (getattr(each, name)(*args, **options) for each in (padless.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("name", NAMES)
def test_complex_numbers(name):
    x = torch.randn(3, 4, dtype=torch.complex64)
    torch.testing.assert_close(*(layer(x) for layer in both(name, 4, 5, dtype=x.dtype)))


@pytest.mark.parametrize("name", NAMES[2:])
@pytest.mark.parametrize("sizes", [(0, 5), (4, 0)])
def test_cells_of_no_width(name, sizes):
    torch.testing.assert_close(*(cell(torch.ones(3, sizes[0])) for cell in both(name, *sizes)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_jit_trace(name):
    (ours, theirs), x = both(name, 4, 5), torch.randn(6, 4)
    torch.testing.assert_close(torch.jit.trace(ours, x[:3])(x), theirs(x))


@pytest.mark.parametrize("name", NAMES)
def test_vectorized_jacobians(name):
    x = torch.randn(3, 4)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x, m=layer: m(x)[0], x, vectorize=True)
        for layer in both(name, 4, 5)
    ]
    assert_near(*jacobians)


def test_a_cells_state_may_be_detached_in_place():
    x = torch.randn(3, 4)
    for state in (*padless.nn.LSTMCell(4, 5)(x), padless.nn.GRUCell(4, 5)(x)):
        assert not state.detach_().requires_grad

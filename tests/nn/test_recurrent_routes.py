"""Which way a recurrent call goes on the CPU, and that each way gives the same results."""

import collections

import pytest
import torch
from layers import LAYOUTS, check_layer, make_layer
from support import assert_near
from torch.nn.utils import rnn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import padless
from padless import Ragged, _backend
from padless.ops import recurrent
from padless.ops.recurrent import _cpu, _reference, _torch

ROWS = Ragged.from_lengths(torch.randn(9, 3), [2, 0, 7])
CALLS = {
    "dense": (lambda: padless.nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)),
    "ragged": (lambda: padless.nn.GRU(3, 4, reset_after=False), ROWS),
    "options": (lambda: padless.nn.LSTM(3, 4, peephole=True, cell_clip=1), ROWS),
    "cell": (lambda: padless.nn.LSTMCell(3, 4), torch.randn(2, 3)),
}


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names[op.name()] += 1
        return op(*args, **(kwargs or {}))


@pytest.fixture
def on_torch(monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "torch")


@pytest.fixture
def kernel_calls(monkeypatch):
    """The layer and the result of each call of the CPU's forward kernel."""
    monkeypatch.delenv("PADLESS_BACKEND", raising=False)
    calls, run = [], _cpu.run
    monkeypatch.setattr(_cpu, "run", lambda *args: calls.append(args) or run(*args))
    return calls


@pytest.mark.parametrize("name", CALLS)
def test_inference_takes_the_shortcut_and_allocates_only_its_results(
    name, kernel_calls, monkeypatch
):
    make, x = CALLS[name]
    module = make()
    expected = module(x)
    assert all(result.gates is not None for _, result in kernel_calls)
    kernel_calls.clear()
    monkeypatch.setattr(recurrent._op, "forward", None)
    with torch.no_grad():
        found = module(x)
    assert kernel_calls
    assert all(result.states is None and result.gates is None for _, result in kernel_calls)
    leaves = torch.utils._pytree.tree_leaves
    torch.testing.assert_close(leaves(found), leaves(expected))


def test_inference_off_the_shortcut_saves_nothing_either(kernel_calls):
    with torch.no_grad():
        padless.nn.LSTM(3, 4)(torch.randn(5, 2, 3), lengths=[5, 1])
    ((_, result),) = kernel_calls
    assert result.states is None and result.gates is None


def test_the_shortcut_hides_no_fault_of_its_own(monkeypatch):
    monkeypatch.delenv("PADLESS_BACKEND", raising=False)
    monkeypatch.setattr("padless.nn._recurrent_base.Weights", lambda *weights: weights[:4])
    with torch.no_grad(), pytest.raises(TypeError, match="recurrent_forward"):
        padless.nn.GRU(3, 4)(torch.randn(5, 2, 3))


def test_a_computed_weight_is_used_in_inference():
    lstm, x = padless.nn.LSTM(3, 4, peephole=True), torch.randn(5, 2, 3)
    torch.nn.utils.parametrize.register_parametrization(lstm, "weight_peephole_l0", torch.nn.Tanh())
    with torch.no_grad():
        served = lstm(x)[0]
    torch.testing.assert_close(served, lstm(x)[0])


@pytest.mark.usefixtures("on_torch")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_plain_call_dispatches_the_ops_that_torch_does(kind, packed):
    x, counts = torch.randn(20, 4, 8), []
    if "Cell" in kind:
        x = x[0]
    elif packed:
        x = rnn.pack_padded_sequence(x, [20, 9, 9, 1])
    for library in (torch, padless):
        module = getattr(library.nn, kind)(8, 8)
        with torch.no_grad(), Ops() as ops:
            module(x)
        counts.append(ops.names)
    extra = {"aten::select.int": 1, "aten::_local_scalar_dense": 1}  # to read the batch's size
    assert counts[1] - counts[0] == (extra if packed and "Cell" not in kind else {})


@pytest.mark.usefixtures("on_torch")
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [0, 6, 10**6], ids=["none", "some", "all"])
def test_chunks_of_any_size_match_the_reference_without_its_loop(
    cell, layout, padding, monkeypatch
):
    monkeypatch.setattr(_torch, "_CALL_OPERATIONS", {"cpu": 0})
    monkeypatch.setattr(_torch, "_CALL_TOKENS", padding)
    monkeypatch.setattr(_torch, "_reference", Without(_reference, "forward"))
    options = {"bidirectional", "bias", "state", "forget_bias"}
    check_layer(make_layer(cell, [3, 0, 11, 1, 7, 7, 2], 5, 6, layout, options))


class Without:
    def __init__(self, module, name):
        vars(self).update({key: value for key, value in vars(module).items() if key != name})


@pytest.mark.filterwarnings("ignore:padless has no fused", "ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"dtype": torch.float64}, {"proj_size": 2}], ids=str)
def test_float64_and_projections_take_torchs_kernels_on_a_ragged(options, monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "torch" if "proj_size" in options else "")
    monkeypatch.setattr(_torch, "_reference", Without(_reference, "forward"))
    ours, theirs = (
        each.nn.LSTM(3, 4, 2, bidirectional=True, **options) for each in (padless, torch)
    )
    ours.load_state_dict(theirs.state_dict())
    x = Ragged.from_lengths(torch.randn(9, 3), [2, 1, 6]).to(ours.weight_ih_l0.dtype)
    (output, state), (expected, its_state) = ours(x), theirs(x.to_packed())
    assert_near(output.values, Ragged.from_packed(expected).values)
    torch.testing.assert_close(state, its_state)


@pytest.mark.usefixtures("on_torch")
@pytest.mark.parametrize("name", ["dense", "options"])
@pytest.mark.parametrize("x", [torch.randn(5, 2, 3), ROWS], ids=["tensor", "ragged"])
def test_the_torch_back_end_compiles_whole(name, x):
    module, found = CALLS[name][0](), []
    torch.compiler.reset()
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        output, (h, c) = run(x)
        loss = getattr(output, "flat_values", output).sum() + h.square().sum() + c.sum()
        found.append(torch.autograd.grad(loss, list(module.parameters())))
    torch.testing.assert_close(*found)


def test_without_its_compiled_kernels_padless_warns_once_and_uses_torch(monkeypatch, recwarn):
    def missing():
        raise ImportError("no such module")

    monkeypatch.delenv("PADLESS_BACKEND", raising=False)
    monkeypatch.setattr(padless._native, "builds", missing)
    _backend._choose.cache_clear()
    try:
        assert padless.nn.LSTM(3, 4)(ROWS)[0].lengths.tolist() == [2, 0, 7]
        assert padless.backend() == "torch"
    finally:
        _backend._choose.cache_clear()
    assert [str(each.message) for each in recwarn if "padless" in str(each.message)] == [
        "padless is using its torch back end: its compiled kernels did not load (no such module)."
    ]


def test_flop_counter_counts_the_products_as_it_does_torchs():
    x, counts = torch.randn(3, 2, 4), []
    for library in (torch, padless):
        with FlopCounterMode(display=False) as counter:
            library.nn.GRU(4, 5)(x)
        counts.append(counter.get_total_flops())
    assert counts == [2 * 6 * 15 * 9] * 2

"""Frozen recurrent layers and cells, in float32 and int8."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import KERNELS, assert_near
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

import padless
from padless import Ragged, _native, freeze
from padless.nn import (
    GRU,
    LSTM,
    RNN,
    GRUCell,
    LSTMCell,
    RNNCell,
    _recurrent_cells,
    _recurrent_stack,
)

DTYPES = pytest.mark.parametrize("dtype", [None, torch.int8], ids=["float32", "int8"])
LAYERS = {
    "lstm": lambda: LSTM(7, 19, 3, bidirectional=True, dropout=0.5),
    "options": lambda: LSTM(33, 16, bias=False, peephole=True, cell_clip=0.3, forget_bias=1.0),
    "projected": lambda: LSTM(5, 40, 2, bidirectional=True, proj_size=9, batch_first=True),
    "gru": lambda: GRU(20, 70, 2, batch_first=True),
    "reset_before": lambda: GRU(6, 9, bidirectional=True, reset_after=False),
    "tanh": lambda: RNN(9, 17, 2),
    "relu": lambda: RNN(8, 24, nonlinearity="relu", bidirectional=True),
}
CELLS = {
    "lstm": lambda: LSTMCell(7, 19, peephole=True, forget_bias=1.0),
    "gru": lambda: GRUCell(20, 33, bias=False),
    "reset_before": lambda: GRUCell(6, 16, reset_after=False),
    "relu": lambda: RNNCell(9, 17, nonlinearity="relu"),
}
VARIANTS = [
    (build, dot_product)
    for build in _native.builds()
    for dot_product in (False, True)
    if _native.load(build).use_int8_dot_product(dot_product) == dot_product
]


@pytest.fixture(params=VARIANTS, ids=lambda v: v[0] + "-dot_product" * v[1])
def kernel(request, monkeypatch):
    """Each CPU build, with each of its int8 products that this CPU can run."""
    build, dot_product = request.param
    monkeypatch.setenv("PADLESS_BACKEND", build)
    _native.load(build).use_int8_dot_product(dot_product)
    yield
    _native.load(build).use_int8_dot_product(True)


class Last(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][-1]


class Doubled(LSTMCell):
    def forward(self, x):
        return 2 * super().forward(x)[0]


def tensors(result):
    if isinstance(result, (Ragged, PackedSequence)):
        return [result.values if isinstance(result, Ragged) else result.data]
    return [t for each in result for t in tensors(each)] if type(result) is tuple else [result]


def check(actual, expected, dtype):
    for ours, theirs in zip(tensors(actual), tensors(expected), strict=True):
        if dtype is None:
            assert_near(ours, theirs)
        else:
            assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
            assert (ours - theirs).norm() <= 0.02 * theirs.norm()


def by_kernel(frozen, *args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_recurrent_stack, "run_stack", None)
        patch.setattr(_recurrent_stack, "serve", None)
        for cell in (_recurrent_cells.LSTMCell, _recurrent_cells.GRUCell, RNNCell):
            patch.setattr(cell, "forward", None)
        return frozen(*args, **kwargs)


def state_for(module, *outer):
    h = torch.randn(*outer, getattr(module, "proj_size", 0) or module.hidden_size)
    has_c = isinstance(module, (LSTM, LSTMCell))
    return (h, torch.randn(*outer, module.hidden_size)) if has_c else h


def reloaded(thing):
    torch.save(thing, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def layer_calls(layer):
    lengths = [5, 0, 9, 1, 9, 3, 2, 7]
    batch = Ragged.from_lengths(torch.randn(sum(lengths), layer.input_size), lengths)
    count = layer.num_layers * (1 + layer.bidirectional)
    hx, x = state_for(layer, count, 8), torch.randn(8, 9, layer.input_size)
    x = x if layer.batch_first else x.transpose(0, 1)
    packed = nn.utils.rnn.pack_padded_sequence(
        x, [n or 4 for n in lengths], layer.batch_first, False
    )
    cells = {"return_cells": True} if isinstance(layer, LSTM) else {}
    return [
        ((batch, hx), {}),
        ((x.contiguous(),), {}),
        ((x, hx), {"lengths": lengths, **cells}),
        ((packed, hx), {}),
        ((x.contiguous(), hx), {"lengths": torch.tensor(lengths, dtype=torch.int32)}),
        ((batch,), {"resets": torch.rand(sum(lengths)) < 0.3}),
        ((batch.values[:6], state_for(layer, count)), {}),
        ((batch[:0],), {}),
    ]


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_every_kind_of_input_goes_to_the_kernel_and_matches_the_layer(kernel, name):
    layer = LAYERS[name]().eval()
    served = {dtype: freeze(layer, dtype) for dtype in (None, torch.int8)}
    for args, kwargs in layer_calls(layer):
        expected = layer(*args, **kwargs)
        for dtype, frozen in served.items():
            check(by_kernel(frozen, *args, **kwargs), expected, dtype)


@DTYPES
@pytest.mark.parametrize("name", CELLS)
def test_cells_match(kernel, name, dtype):
    cell = CELLS[name]()
    frozen, x = freeze(cell, dtype), torch.randn(cell.input_size, 7).T
    for args in (x.contiguous(),), (x, state_for(cell, 7)), (x[0].clone(), state_for(cell)):
        check(by_kernel(frozen, *args), cell(*args), dtype)


@DTYPES
@pytest.mark.parametrize("name", ["torch", "reference"])
def test_a_back_end_without_the_kernel_uses_the_same_weights(monkeypatch, name, dtype):
    layer, cell = LAYERS["projected"]().eval(), CELLS["relu"]()
    frozen, frozen_cell = freeze(nn.ModuleList([layer, cell]), dtype)
    monkeypatch.setenv("PADLESS_BACKEND", name)
    for args, kwargs in layer_calls(layer)[:3]:
        check(frozen(*args, **kwargs), layer(*args, **kwargs), dtype)
    check(frozen_cell(x := torch.randn(3, 9)), cell(x), dtype)


@pytest.mark.parametrize("depth", [1, 6, 131])
def test_int8_sums_are_exact_at_the_extremes(kernel, depth):
    """With whole numbers for weights and inputs, a ReLU cell shows the sums themselves."""
    cell = RNNCell(depth, 170, bias=False, nonlinearity="relu")
    weight = torch.randint(-127, 128, (85, depth)).float()
    weight[:, 0], weight[0] = 127, 127
    cell.weight_ih.data = torch.cat([weight, -weight])
    x = torch.randint(-63, 64, (14, depth)).float()
    # The greatest that a pair of inputs may add up to, shared in each way.
    x[0::2, 0::2], x[0::2, 1::2], x[1::2, :2], x[1::2, 0] = 64, 63, 0, -127
    x[2, 0::2], x[2, 1::2], x[4] = 127, -127, -x[0]
    x[:, 0] = 127 if depth == 1 else x[:, 0]
    frozen = freeze(cell, torch.int8)
    for rows in range(1, 15):
        assert torch.equal(by_kernel(frozen, x[:rows]), (x[:rows] @ cell.weight_ih.T).relu())
    ones = torch.ones(1, depth)  # each rounds up, and a pair to 128
    assert_close(frozen(ones), cell(ones), rtol=0.008, atol=0)


def test_int8_keeps_its_accuracy_at_any_scale_and_passes_on_what_is_not_finite(kernel):
    cell = RNNCell(37, 40, bias=False, nonlinearity="relu")
    frozen, x = freeze(cell, torch.int8), torch.randn(8, 37)
    for scale in (0, 1e-25, 1e30):
        check(frozen(x * scale).double(), cell(x * scale).double(), torch.int8)
    x[0, 0], x[1, 36], x[2, 5], x[2, 4] = torch.nan, torch.inf, -torch.inf, torch.inf
    for layer in frozen, freeze(GRUCell(37, 40), torch.int8):
        assert layer(x)[:3].isnan().all() and layer(x)[3:].isfinite().all()


@DTYPES
@pytest.mark.parametrize("lengths", [[40], [30, 2, 25] * 40], ids=["units", "sequences"])
def test_threads_share_a_call(kernel, lengths, dtype):
    hidden = 300 if len(lengths) == 1 else 24
    batch = Ragged.from_lengths(torch.randn(sum(lengths), 50), lengths)
    for layer in LSTM(50, hidden, proj_size=hidden * 2 // 3), GRU(50, hidden):
        frozen = freeze(layer, dtype)
        torch.set_num_threads(1)
        alone = frozen(batch)
        torch.set_num_threads(3)
        exactly = {} if dtype is None else {"rtol": 0, "atol": 0}
        assert_close(tensors(frozen(batch)), tensors(alone), **exactly)


@DTYPES
def test_many_threads_call_one_layer(cpu_kernels, dtype):
    torch.set_num_threads(1)
    frozen, inputs = freeze(LSTM(32, 48, 2), dtype), [torch.randn(n, 2, 32) for n in range(1, 41)]
    expected = [tensors(frozen(x)) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        unpacked = copy.deepcopy(frozen)
        found = list(pool.map(lambda x: tensors(unpacked(x)), inputs * 3))
    assert_close(found, expected * 3, rtol=0, atol=0)


@DTYPES
def test_what_is_stored_is_plain_and_opens_on_another_build(monkeypatch, dtype):
    layer, x = LAYERS["projected"](), torch.randn(3, 4, 5)
    frozen, other = freeze(layer, dtype), freeze(LAYERS["projected"](), dtype)
    state, expected = reloaded(frozen.state_dict()), frozen(x)
    if dtype is None:
        assert_close(state, layer.state_dict(), rtol=0, atol=0)
    else:
        values, maxima = state["weight_hr_l1_int8"], state["weight_hr_l1_max"]
        assert values.dtype == torch.int8 and torch.equal(maxima, layer.weight_hr_l1.abs().amax(1))
        assert_close(values / 127 * maxima[:, None], frozen.weight_hr_l1)
        assert ((frozen.weight_hr_l1 - layer.weight_hr_l1).abs() <= maxima[:, None] / 253).all()
    copies = [reloaded(frozen), copy.deepcopy(frozen), freeze(frozen), other]
    other(x)
    other.load_state_dict(state)
    copies.append(freeze(LAYERS["projected"](), dtype))
    copies[-1].load_state_dict(layer.state_dict())
    for each in copies:
        assert_close(tensors(each(x)), tensors(expected), rtol=0, atol=0)
    monkeypatch.setenv("PADLESS_BACKEND", "baseline")
    for each in copies:
        check(by_kernel(each, x), expected, dtype)


def test_int8_holds_and_stores_a_quarter():
    layer = nn.LSTM(128, 128)
    frozen, most = freeze(layer, torch.int8), 0.27 * sum(p.nbytes for p in layer.parameters())
    assert sum(t.nbytes for t in [*frozen.parameters(), *frozen.buffers()]) < most
    for stored in frozen.to("cpu"), frozen.state_dict():
        torch.save(stored, saved := io.BytesIO())
        assert len(saved.getvalue()) < most + 6000


def test_a_wrong_state_dict_is_refused_and_changes_nothing():
    frozen, x = freeze(GRU(4, 6), torch.int8), torch.randn(3, 4)
    state, expected = freeze(GRU(4, 6), torch.int8).state_dict(), frozen(x)
    for wrong in torch.zeros(18, 6), torch.zeros(18, 5, dtype=torch.int8):
        with pytest.raises(RuntimeError, match=r"weight_hh_l0_int8 must be torch.int8 \[18, 6\]"):
            frozen.load_state_dict(state | {"weight_hh_l0_int8": wrong})
    for wrong in torch.zeros(18, 5), torch.full((18, 6), torch.nan):
        with pytest.raises(RuntimeError, match=r"weight_hh_l0 must be finite and \[18, 6\]"):
            frozen.load_state_dict(GRU(4, 6).state_dict() | {"weight_hh_l0": wrong})
    assert_close(frozen(x), expected, rtol=0, atol=0)
    with pytest.raises(AttributeError, match="weight_hh_l0 is frozen in int8"):
        frozen.weight_hh_l0 = torch.zeros(18, 6)


def test_the_packed_weights_follow_the_module(cpu_kernels):
    layer, x = LSTM(4, 6).requires_grad_(False), torch.randn(3, 2, 4)
    frozen = freeze(layer)
    for change in (
        lambda m: m.weight_hh_l0.mul_(3),
        lambda m: setattr(m, "bias_ih_l0", nn.Parameter(torch.ones(24), False)),
        lambda m: setattr(m, "cell_clip", 0.1),
        lambda m: m.bfloat16().float(),
    ):
        change(layer), change(frozen)
        check(by_kernel(frozen, x), layer(x), None)
    given = {"weight_ih_l0": torch.randn(24, 4)}
    check(*(torch.func.functional_call(m, given, x) for m in (frozen, layer)), None)


@DTYPES
def test_it_still_looks_like_the_layer(dtype):
    layer, x = nn.LSTM(4, 6, 2, bias=False), torch.randn(3, 2, 4)
    frozen = freeze(layer, dtype)
    frozen.flatten_parameters()
    assert isinstance(frozen, LSTM) and isinstance(frozen, nn.RNNBase)
    assert (frozen.hidden_size, frozen.num_layers) == (6, 2)
    assert next(frozen.parameters()).dtype == torch.float32
    check(frozen.all_weights[1][1], layer.weight_hh_l1, dtype)
    output, (h, _) = padless.undo_accelerate(frozen)(x)
    h.detach_(), output.mul_(2)
    with torch.autocast("cpu"):
        assert frozen(x)[0].dtype == torch.bfloat16
    check(frozen.half()(x.half())[0].float(), layer(x)[0], torch.int8)


@DTYPES
def test_a_subclass_keeps_its_methods(cpu_kernels, dtype):
    for layer, x in (Last(8, 12), torch.randn(3, 2, 8)), (Doubled(8, 12), torch.randn(2, 8)):
        frozen = reloaded(freeze(layer, dtype))
        assert isinstance(frozen, type(layer))
        check(by_kernel(frozen, x), layer(x), dtype)


@DTYPES
def test_a_backward_pass_is_refused(backend, dtype):
    layer, cell = freeze(nn.ModuleList([LSTM(4, 6), GRUCell(4, 6)]), dtype).to(backend.device)
    x, h = torch.randn(3, 4, device=backend.device), torch.randn(1, 6, device=backend.device)
    tracked = torch.ones((), requires_grad=True, device=backend.device)
    assert not layer(x)[0].requires_grad and not cell(x).requires_grad
    # torch has one kernel for training and another for inference.
    assert_near(layer(x * tracked)[0], layer(x)[0], 0 if backend in KERNELS else None)
    results = [layer(x * tracked)[0], layer(x, (h, h * tracked))[1][0], cell(x[:1], h * tracked)]
    cell.bias_hh.requires_grad = True
    for result in *results, cell(x):
        with pytest.raises(RuntimeError, match="frozen for inference, and has no backward"):
            result.sum().backward()


@DTYPES
def test_bad_input_gets_the_error_of_the_layer(cpu_kernels, dtype):
    layer, cell = LSTM(4, 6).eval(), GRUCell(4, 6)
    x, h = torch.randn(3, 2, 4), torch.randn(1, 2, 6)
    broken = Ragged.from_lengths(torch.randn(5, 4), [2, 3])
    broken.offsets[1] = 7
    wrong_inputs = x[..., :3], x[None], x[0, 0], x.double(), x.long(), x.to("meta"), None, broken
    wrong_states = h, (h,), (h, None), (h, h.transpose(0, 1)), (h, h[0]), (h, h.double())
    calls = [(layer, (each,), {}) for each in wrong_inputs]
    calls += [(layer, (x, each), {}) for each in wrong_states]
    calls += [(layer, (x,), {"lengths": each}) for each in ([4, 1], [1], [[1, 1]], [1.0, 1.0])]
    calls += [(layer, (x,), {"length": 1}), (layer, (broken,), {"lengths": [2, 3]})]
    calls += [(cell, args, {}) for args in ((x,), (x[0], h), (x[0], (h[0],)), (x[0, 0], h[0]))]
    frozen = {module: freeze(module, dtype) for module in (layer, cell)}
    for module, args, kwargs in calls:
        with pytest.raises((TypeError, ValueError)) as expected:
            module(*args, **kwargs)
        with pytest.raises(expected.type) as found:
            frozen[module](*args, **kwargs)
        if dtype is None or "weight" not in str(expected.value):
            assert str(found.value) == str(expected.value)


@DTYPES
@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
def test_it_compiles_exports_and_traces(dtype):
    for layer, x in (GRU(5, 9), torch.randn(3, 2, 5)), (RNNCell(5, 9), torch.randn(2, 5)):
        frozen = freeze(layer, dtype)
        check(torch.compile(frozen, backend="eager", fullgraph=True)(x), layer(x), dtype)
        check(torch.export.export(frozen, (x,)).module()(x), layer(x), dtype)
        check(torch.jit.trace(frozen, x)(x), layer(x), dtype)


@pytest.mark.filterwarnings("error:padless.scan runs")
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.int8, 2e-2)], ids=str)
def test_scan_fuses_a_frozen_cell(cpu_kernels, dtype, tolerance):
    cell, x = torch.nn.GRUCell(8, 8), Ragged.from_lengths(torch.randn(9, 8), [4, 5])
    ours, theirs = (
        padless.scan(lambda h, x, step=step: (step(x, h), h), torch.zeros(2, 8), x)[0]
        for step in (padless.freeze(cell, dtype), cell)
    )
    assert_near(ours, theirs, tolerance)

"""Small inputs whose right results are known by hand, and the input that must be refused."""

import math

import pytest
import torch
from support import also_on_torch, assert_near
from torch.nn.utils import rnn

from padless import Ragged
from padless.nn import GRU, LSTM, GRUCell, LSTMCell


def zeroed(module):
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    return module


def run_zero_lstm(backend, lengths, c0=1.0, peephole=None, resets=None, **options):
    """Width 1 and zero weights, so that c halves at each step. Returns the cells, c, h and c0."""
    lstm = zeroed(LSTM(1, 1, peephole=peephole is not None, device=backend.device, **options))
    if peephole is not None:
        lstm.weight_peephole_l0.data[:, 0] = torch.tensor(peephole)
    x = Ragged.from_lengths(torch.zeros(sum(lengths), 1), lengths).to(backend.device)
    if resets is not None:
        resets = x.with_values(torch.tensor(resets, device=backend.device))
    shape = (1 + lstm.bidirectional, len(lengths), 1)
    c0 = torch.full(shape, c0, device=backend.device, requires_grad=True)
    _, (h, c), cells = lstm(x, (torch.zeros_like(c0), c0), resets=resets, return_cells=True)
    return cells.values, c, h, c0


def flat(tensor):
    return pytest.approx(tensor.flatten().tolist(), abs=1e-4)


def grad(output, input, **options):
    return torch.autograd.grad(output.sum(), input, **options)[0]


def test_an_empty_row_keeps_its_state_and_hands_back_its_gradient(backend):
    _, c, _, c0 = run_zero_lstm(backend, [2, 0])
    assert flat(c) == [0.25, 1]
    assert flat(grad(c, c0)) == [0.25, 1]


@pytest.mark.parametrize("layer", [LSTM, GRU])
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_no_tokens_give_zero_weight_gradients(backend, layer, lengths):
    module = layer(3, 4, 2, bidirectional=True, device=backend.device)
    output, _ = module(Ragged.from_lengths(torch.zeros(0, 3), lengths).to(backend.device))
    output.values.sum().backward()
    assert output.values.shape == (0, 8)
    assert all(not parameter.grad.any() for parameter in module.parameters())


def test_lengths_may_come_in_any_form(backend):
    gru, x = GRU(2, 3, device=backend.device), torch.randn(4, 3, 2, device=backend.device)
    lengths = torch.tensor([1, 4, 0])
    expected = gru(x, lengths=lengths)
    for form in (lengths.tolist(), lengths.numpy(), lengths.int(), lengths.to(backend.device)):
        torch.testing.assert_close(gru(x, lengths=form), expected, rtol=0, atol=0)
    assert not expected[0][1:, 0].any()
    assert not expected[0][:, 2].any()


def test_a_forget_peephole(backend):
    assert flat(run_zero_lstm(backend, [1], peephole=[0, 1, 0])[1]) == [0.7311]


def test_a_forget_bias(backend):
    assert flat(run_zero_lstm(backend, [1], forget_bias=1.0)[1]) == [0.7311]


def test_a_clipped_cell_passes_no_gradient(backend):
    _, c, _, c0 = run_zero_lstm(backend, [1], c0=10.0, cell_clip=3)
    assert flat(c) == [3]
    assert flat(grad(c, c0)) == [0]


def test_cells_are_returned_and_differentiable(backend):
    cells, _, _, c0 = run_zero_lstm(backend, [3])
    assert flat(cells) == [0.5, 0.25, 0.125]
    assert flat(grad(cells, c0)) == [0.875]


def test_a_reset_cuts_both_directions_at_one_boundary(backend):
    cells, c, _, c0 = run_zero_lstm(backend, [3], resets=[False, False, True], bidirectional=True)
    assert cells.t().tolist() == [[0.5, 0.25, 0], [0, 0, 0.5]]
    assert flat(grad(c, c0)) == [0, 0]


@pytest.mark.parametrize("kind", ["padded", "unbatched", "packed"])
def test_a_reset_splits_a_sequence_in_two(kind):
    gru, x = GRU(2, 3, 2, bidirectional=True), torch.randn(5, 2)
    flags = torch.tensor([0, 0, 1, 0, 0]).bool()
    wrap = {
        "padded": lambda t: t[:, None],
        "unbatched": lambda t: t,
        "packed": lambda t: rnn.pack_sequence([t]),
    }[kind]
    output, _ = gru(wrap(x), resets=wrap(flags))
    assert_near(output.data.view(5, 6), gru(Ragged.from_lengths(x, [2, 3]))[0].values)


@pytest.mark.parametrize(("reset_after", "expected"), [(True, 0.2311), (False, 0.3808)])
def test_where_the_gru_resets(backend, reset_after, expected):
    gru = zeroed(GRU(1, 1, reset_after=reset_after, device=backend.device))
    cell = zeroed(GRUCell(1, 1, reset_after=reset_after, device=backend.device))
    gru.bias_hh_l0.data[2] = cell.bias_hh.data[2] = 1
    x = torch.zeros(1, 1, device=backend.device)
    assert flat(gru(x)[1]) == [expected]
    assert flat(cell(x)) == [expected]


def test_a_cell_has_the_layers_options():
    options = {"peephole": True, "cell_clip": 0.2, "forget_bias": 1.0}
    layer, cell = LSTM(3, 5, **options), LSTMCell(3, 5, **options)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    x, state = torch.randn(4, 2, 3), None
    for step in x:
        state = cell(step, state)
    assert_near(torch.stack(state), torch.cat(layer(x)[1]))


def test_first_and_second_derivatives(backend):
    _, _, h, c0 = run_zero_lstm(backend, [1])
    assert flat(grad(h, c0, retain_graph=True)) == [0.1966]
    assert flat(grad(grad(h, c0, create_graph=True), c0)) == [-0.0909]


def test_eval_mode_has_gradients(backend):
    lstm = zeroed(LSTM(1, 1, device=backend.device)).eval()
    x = torch.zeros(1, 1, device=backend.device)
    c0 = torch.ones_like(x, requires_grad=True)
    assert flat(grad(lstm(x, (x, c0))[0], c0)) == [0.1966]


def test_recurrent_dropout_holds_one_mask_for_a_sequence(backend):
    # With z shut and W_hn the identity, a unit that is dropped sees only its input at every step.
    gru = zeroed(GRU(1, 20, recurrent_dropout=0.25, reset_after=False, device=backend.device))
    gru.bias_ih_l0.data[:] = torch.tensor([30.0, -30.0, 0.5]).repeat_interleave(20)
    gru.weight_hh_l0.data[40:] = torch.eye(20)
    x = torch.zeros(4, 30, 1, device=backend.device)
    output, alone = gru(x)[0], math.tanh(0.5)
    dropped = (output[1:] - alone).abs() < 1e-5
    assert torch.equal(dropped.all(0), dropped.any(0))
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.06)
    assert flat(output[1][~dropped[0]][:1]) == [math.tanh(0.5 + alone / 0.75)]
    assert flat(gru.eval()(x)[0][1].min()) == [math.tanh(0.5 + alone)]


def test_dropout_acts_between_layers_in_training_only():
    lstm, last = LSTM(3, 4, 2, dropout=1.0), LSTM(4, 4)
    last.load_state_dict({k[:-1] + "0": v for k, v in lstm.state_dict().items() if k[-1] == "1"})
    x, from_zeros = torch.randn(5, 2, 3), last(torch.zeros(5, 2, 4))[0]
    assert torch.equal(lstm(x)[0], from_zeros)
    assert not torch.equal(lstm.eval()(x)[0], from_zeros)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_its_own_dtype(backend, input_dtype):
    lstm = LSTM(3, 4, 2, device=backend.device)
    x = torch.randn(5, 2, 3, device=backend.device).to(input_dtype)
    with torch.autocast(backend.device, torch.bfloat16):
        output, (h, c) = lstm(x)
    assert {output.dtype, h.dtype, c.dtype} == {torch.bfloat16}
    assert_near(output, lstm(x.float())[0])
    assert grad(output, lstm.weight_ih_l0).dtype == torch.float32


@pytest.mark.parametrize("layer", [LSTM, GRU])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_that_is_not_finite_stays_in_its_sequence(backend, layer, poison):
    module = layer(3, 19, bidirectional=True, device=backend.device)
    clean = torch.randn(4, 3, 3, device=backend.device)
    dirty = clean.clone()
    dirty[2, 1] = poison
    results = []
    for x in (clean.requires_grad_(), dirty.requires_grad_()):
        output = module(x)[0]
        results.append((output[:, [0, 2]], grad(output, x)[:, [0, 2]]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert output[2, 1].isnan().any()


@pytest.mark.parametrize("layer", [LSTM, GRU])
@pytest.mark.parametrize("scale", [1e-6, 1e4, 1e30])
def test_tiny_and_saturating_inputs(backend, layer, scale):
    module = layer(1, 19, bias=False, device=backend.device)
    x = (torch.randn(4, 3, 1, device=backend.device) * scale).requires_grad_()
    exact = getattr(torch.nn, layer.__name__)(1, 19, bias=False).to(backend.device, torch.float64)
    exact.load_state_dict(module.state_dict())
    output = module(x)[0]
    assert_near(output, exact(x.double())[0])
    assert grad(output, x).isfinite().all()


def test_the_denormal_flag_is_restored():
    LSTM(3, 4)(torch.randn(5, 2, 3))[0].sum().backward()
    assert torch.tensor(1e-30) * 1e-10 > 0


X = torch.zeros(3, 2, 4)
ROWS = Ragged.from_lengths(torch.zeros(3, 4), [2, 1])
STATE = torch.zeros(1, 2, 6)
PACKED = rnn.pack_sequence([X[:1, 0], X[:, 0]], enforce_sorted=False)
ELSEWHERE = torch.tensor([1, 0], device="meta")


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X,), {"lengths": [5, 2]}, ValueError, "row 0 has length 5, but the padded width is 3"),
        ((X,), {"lengths": [2]}, ValueError, "each of the 2 rows, got 1, so row 1"),
        ((X,), {"lengths": [2, 1.5]}, TypeError, "row 1 is 1.5"),
        ((X,), {"lengths": [2, -1]}, ValueError, "at least 0, but row 1 has length -1"),
        ((ROWS,), {"lengths": [2, 1]}, ValueError, "lengths is for padded input"),
        ((X, (torch.zeros(1, 5, 6),) * 2), {}, ValueError, r"hx\[0\] .* \[1, 2, 6\], got \[1, 5"),
        ((X, STATE), {}, TypeError, r"hx must be a pair \(h0, c0\), got a Tensor"),
        ((X, (STATE, None)), {}, TypeError, r"hx\[1\] must be a tensor, got NoneType"),
        ((X, (STATE, STATE.double())), {}, ValueError, r"hx\[1\] is torch.float64"),
        ((X[..., :3],), {}, ValueError, r"4 features \(input_size\), got 3"),
        ((ROWS[:0, :, :3],), {}, ValueError, r"4 features \(input_size\), got 3"),
        ((ROWS, (torch.zeros(1, 3, 6),) * 2), {}, ValueError, r"\[1, 2, 6\], got \[1, 3, 6\]"),
        ((X[None],), {}, ValueError, r"2 or 3 dimensions, got shape \[1, 3, 2, 4\]"),
        ((X.long(),), {}, TypeError, "input must be float16.* got torch.int64"),
        ((X.half(),), {}, ValueError, "input is torch.float16 but weight_ih_l0 is torch.float32"),
        ((X.to("meta"),), {}, ValueError, "weight_ih_l0 is on cpu but input is on meta"),
        (([X],), {}, TypeError, "input must be a Ragged.* got list"),
        ((Ragged.from_lengths(ROWS, [2]),), {}, ValueError, "more than one ragged level"),
        ((ROWS[..., 0],), {}, ValueError, r"\[N, input_size\], got \[3\]"),
        ((X,), {"resets": torch.zeros(2, 3).bool()}, ValueError, r"\[3, 2\], got \[2, 3\]"),
        ((X,), {"resets": torch.zeros(3, 2)}, TypeError, "resets must be booleans, got torch.f"),
        ((ROWS,), {"resets": Ragged.from_list([[True], [True] * 2])}, ValueError, "row 0"),
        ((rnn.PackedSequence(X[:, 0], torch.tensor([1, 2])),), {}, ValueError, "batch_sizes"),
        ((rnn.PackedSequence(X[:, 0], torch.tensor([2, 2])),), {}, ValueError, "add up to 4"),
        ((PACKED._replace(sorted_indices=ELSEWHERE),), {}, ValueError, r"\.sorted_indices is on m"),
        ((PACKED._replace(unsorted_indices=ELSEWHERE),), {}, ValueError, "unsorted_indices is on"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_bad_input_is_named(mode, args, options, error, message):
    with mode(), pytest.raises(error, match=message):
        LSTM(4, 6)(*args, **options)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("cell_clip", 0),
        ("cell_clip", math.nan),
        ("forget_bias", math.inf),
        ("recurrent_dropout", 2),
    ],
)
def test_bad_options_are_named(option, value):
    with pytest.raises(ValueError, match=f"{option} must be .* got {value}"):
        LSTM(4, 6, **{option: value})


@also_on_torch
def test_a_weight_of_the_wrong_shape_is_named(backend):
    lstm = LSTM(4, 6, device=backend.device)
    lstm.weight_hh_l0.data = torch.zeros(24, 5, device=backend.device)
    with pytest.raises(ValueError, match=r"weight_hh_l0 must have shape \[24, 6\], got \[24, 5\]"):
        lstm(X.to(backend.device))


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("value", [-1, 4, 2**62])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_offsets_changed_in_place_are_caught(mode, position, value):
    batch = Ragged.from_lengths(torch.zeros(3, 4), [2, 1])
    batch.offsets[position] = value
    with mode(), pytest.raises(ValueError, match=f"offsets must .*{value}"):
        LSTM(4, 6)(batch)

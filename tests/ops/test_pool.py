import pytest
import torch
from bags import MODES, WEIGHTED, bag_by_bag, bag_lengths, dtypes, exact, widths
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TOLERANCE, assert_near, strided, thread_counts
from torch.autograd import grad, gradgradcheck
from torch.nn.utils.rnn import pack_sequence

import padless
from padless import Ragged, pool

NAN = float("nan")


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=12)
@given(bag_lengths, widths, dtypes, st.booleans(), thread_counts)
def test_results_and_gradients_match_a_loop(
    backend, mode, lengths, width, dtype, weighted, threads
):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    total, device = sum(lengths), backend.device
    values = torch.randn(total, width, dtype=dtype, device=device, requires_grad=True)
    weights = (torch.rand(total, device=device) + 0.5).requires_grad_()
    weighted = weighted and mode in WEIGHTED
    upstream = torch.randn(len(lengths), width, dtype=dtype, device=device)

    x = Ragged.from_lengths(strided(values), lengths)
    actual = pool(x, mode, weights=weights if weighted else None)
    positions = Ragged.from_lengths(torch.arange(total), lengths)
    values64, weights64 = exact(values), exact(weights)
    expected = bag_by_bag(positions, values64, mode, weights64 if weighted else None)

    assert actual.dtype == dtype
    assert_near(actual, expected)
    found = grad(actual, [values, weights][: 1 + weighted], strided(upstream))
    wanted = grad(expected, [values64, weights64][: 1 + weighted], upstream.cpu().double())
    assert_near(found[0], wanted[0])
    if weighted:  # in a bag of one, the terms of a weight's gradient cancel to nothing
        tolerance = TOLERANCE[torch.float32] * 10
        torch.testing.assert_close(found[1].cpu().double(), wanted[1], rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("mode", ["last", "max"])
def test_negative_values_are_not_beaten_by_padding(backend, mode):
    x = Ragged.from_lengths(torch.tensor([-3.0, -1.0, -2.0]), [2, 1, 0]).to(backend.device)
    assert pool(x, mode).tolist() == [-1, -2, 0]
    assert padless.nn.Pool(mode, empty=7)(x).tolist() == [-1, -2, 7]


@pytest.mark.parametrize("mode", ["max", "min"])
def test_a_nan_anywhere_wins(backend, mode):
    values = torch.where(torch.eye(3, dtype=torch.bool), NAN, 1.0).flatten()
    x = Ragged.from_lengths(values, [3, 3, 3]).to(backend.device)
    assert pool(x, mode).isnan().all()


@pytest.mark.parametrize(("mode", "value"), [("max", -torch.inf), ("min", torch.inf), ("max", 2)])
def test_the_earliest_of_a_tie_gets_the_gradient(backend, mode, value):
    values = torch.full((3,), float(value), device=backend.device, requires_grad=True)
    out = pool(Ragged.from_lengths(values, [3]), mode)
    assert out.tolist() == [value]
    assert grad(out, values, torch.ones_like(out))[0].tolist() == [1, 0, 0]


def test_one_long_row_among_short_ones_is_not_padded(backend):
    values = torch.ones(4000, 8, device=backend.device, requires_grad=True)
    x = Ragged.from_lengths(values, [1] * 2000 + [2000])
    with torch.profiler.profile(profile_memory=True) as profile:
        out = pool(x, "sum")
        out.sum().backward()
    assert out[:, 0].tolist() == [1] * 2000 + [2000]
    assert max(event.cpu_memory_usage for event in profile.events()) < 20 * values.nbytes


def test_a_long_sum_keeps_its_precision(backend):
    values = torch.full((100_000, 1), 0.1, device=backend.device)
    assert_near(pool(Ragged.from_lengths(values, [100_000]), "mean"), values[:1])


def test_items_of_any_shape_and_two_levels(backend):
    values = torch.randn(5, 2, 3, device=backend.device)
    out = pool(Ragged.from_lengths(Ragged.from_lengths(values, [2, 0, 3]), [1, 2]), "sum")
    assert out.lengths.tolist() == [1, 2]
    assert_near(out.values, torch.stack([values[:2].sum(0), values[:0].sum(0), values[2:].sum(0)]))


@pytest.mark.parametrize("mode", MODES)
def test_second_derivatives_and_torch_func(mode):
    values = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)

    def pooled(values):
        return pool(Ragged.from_lengths(values, [2, 0, 3]), mode).square()

    assert gradgradcheck(pooled, values)
    assert_near(
        torch.func.jacfwd(pooled)(values), torch.autograd.functional.jacobian(pooled, values)
    )
    assert_near(torch.func.vmap(pooled)(torch.stack([values, values]))[1], pooled(values))


X = Ragged.from_lengths(torch.ones(3, 2), [2, 1])


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X.values, {}, TypeError, "x must be a Ragged or a PackedSequence, got Tensor"),
        (X, {"mode": "avg"}, ValueError, "mode must be one of .* got 'avg'"),
        (X, {"empty": None}, TypeError, "empty must be a number, got None"),
        (X.with_values(torch.arange(3)), {}, TypeError, "got torch.int64.*embedding_bag"),
        (X, {"weights": torch.ones(2)}, ValueError, r"weights must have shape \[3\].* got \[2\]"),
        (X, {"weights": Ragged.from_lengths(torch.ones(3), [1, 2])}, ValueError, "row 0"),
        (X, {"weights": torch.ones(3), "mode": "max"}, ValueError, "weights need mode.*'max'"),
    ],
)
def test_bad_input_is_named(x, options, error, message):
    with pytest.raises(error, match=message):
        pool(x, **{"mode": "sum"} | options)


@pytest.mark.parametrize(
    ("mode", "expected"), [("first", -3), ("last", -1), ("max", 2**62 + 1), ("min", -4)]
)
def test_integers_are_picked_exactly(mode, expected):
    rows = [[], [-3, 2**62 + 1, -4, -1], [-2], []]
    assert pool(Ragged.from_list(rows), mode).tolist() == [0, expected, -2, 0]
    nested = Ragged.from_list([rows[:2], []])[..., None]
    assert pool(nested, mode, empty=-1).tolist() == [[[-1], [expected]], []]
    assert pool(Ragged.from_list([[]], dtype=torch.int32), mode).tolist() == [0]
    with pytest.raises(ValueError, match=r"empty must be a whole number .* got 0\.5"):
        pool(nested, mode, empty=0.5)


@pytest.mark.parametrize("mode", MODES)
def test_a_packed_sequence_is_pooled_in_its_rows_own_order(mode):
    rows = [torch.randn(length, 2, requires_grad=True) for length in (1, 3, 2)]
    packed, x = pack_sequence(rows, enforce_sorted=False), Ragged.from_list(rows)
    actual, expected = padless.nn.Pool(mode)(packed), pool(x, mode)
    assert torch.equal(actual, expected)
    torch.testing.assert_close(grad(actual.sum(), rows), grad(expected.sum(), rows))
    if mode in WEIGHTED:
        weights, expected = packed.data[:, 0], pool(x, mode, weights=x.values[:, 0])
        for each in (weights, packed._replace(data=weights)):
            assert torch.equal(pool(packed, mode, weights=each), expected)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TOLERANCE, assert_near, strided, thread_counts
from torch.utils.checkpoint import checkpoint

import padless
from padless import Ragged, dropout_add
from padless.ops.dropout_add import _Call, _dropout_add, _reference

MODES = ["upscale_in_train", "downscale_in_infer"]


def test_the_reference_draws_the_published_philox_stream():
    halves = _reference.draws(torch.tensor(0), 8).tolist()
    words = [low + (high << 16) for low, high in zip(halves[::2], halves[1::2], strict=True)]
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@given(
    shape=st.sampled_from([(), (0,), (1,), (7, 19), (3, 5, 64), (40_001,)]),
    dtype=st.sampled_from(list(TOLERANCE)),
    p=st.sampled_from([0.1, 0.5, 0.93, 1.0]),
    seed=st.integers(0, 2**63 - 2),
    contiguous=st.booleans(),
    threads=thread_counts,
)
def test_the_kernel_matches_the_reference(backend, shape, dtype, p, seed, contiguous, threads):
    torch.set_num_threads(threads)
    x, y, upstream = torch.randn(3, *shape, device=backend.device).to(dtype)
    x, y = (t.requires_grad_() if contiguous else strided(t).requires_grad_() for t in (x, y))
    seed = torch.tensor(seed, device=backend.device)

    actual = _dropout_add(_Call(x, y, seed, p, 1.25))
    expected = _reference.dropout_add(x.double(), y.double(), seed, p, 1.25)

    assert actual.dtype == dtype
    assert_near(actual, expected)
    ours = torch.autograd.grad(actual, (x, y), upstream)
    theirs = torch.autograd.grad(expected, (x, y), upstream.double())
    assert torch.equal(ours[0] == 0, theirs[0] == 0)
    assert_near(ours[0], theirs[0])
    assert torch.equal(ours[1], upstream)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1.0, 1.5, 0.375])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(backend, dtype, scale):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=backend.device).view(dtype)
    actual = _dropout_add(_Call(x, None, torch.tensor(0, device=backend.device), 0.0, scale))
    expected = (x.float() * scale).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("mode", "kept"), list(zip(MODES, [14.0, 11.0], strict=True)))
def test_training_drops_a_share_p_and_scales_by_mode(backend, mode, kept):
    x = torch.ones(100_000, device=backend.device)
    out = dropout_add(x, 10 * x, 0.75, mode=mode)
    assert out.unique().tolist() == [10.0, kept]
    assert (out == 10).float().mean().item() == pytest.approx(0.75, abs=0.006)


@pytest.mark.parametrize(("mode", "expected"), list(zip(MODES, [11.0, 10.25], strict=True)))
def test_inference_drops_nothing(mode, expected):
    out = dropout_add(torch.ones(3), torch.full((3,), 10.0), 0.75, training=False, mode=mode)
    assert out.tolist() == [expected] * 3


def test_a_p_finer_than_16_bits_holds_on_average():
    cutoffs = _reference.cutoff(torch.arange(2**16), 1e-6)
    assert cutoffs.double().mean() / 2**16 == pytest.approx(1e-6, rel=1e-3)


def test_a_dropped_infinity_leaves_y(backend):
    x = torch.full((5,), float("inf"), device=backend.device, requires_grad=True)
    out = dropout_add(x, torch.full_like(x, 10), p=1)
    out.sum().backward()
    assert out.tolist() == [10.0] * 5
    assert x.grad.tolist() == [0.0] * 5


def test_the_mask_follows_the_seed_and_the_logical_index(backend):
    x = torch.randn(300, 200, device=backend.device)
    results = []
    for data, threads in ((x, 1), (x.t().contiguous().t(), 1), (x, 3)):
        torch.manual_seed(1)
        torch.set_num_threads(threads)
        results.append(dropout_add(data, data))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], dropout_add(x, x))


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False)],
    ids=["plain", "checkpoint"],
)
def test_backward_draws_the_same_mask(backend, wrap):
    x = torch.ones(1000, device=backend.device, requires_grad=True)
    out = wrap(dropout_add)(x, torch.full_like(x, 10))
    out.sum().backward()
    assert out.unique().tolist() == [10.0, 12.0]
    assert torch.equal(x.grad, out - 10)


def test_the_kernels_save_only_the_seed_and_torch_only_a_mask(backend):
    x = torch.ones(1000, device=backend.device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda _: x):
        dropout_add(x, x)
    assert saved == [1000 if backend.name == "torch" else 8]


def test_y_broadcasts_and_promotes():
    y = torch.tensor([10.0, 20.0], dtype=torch.float64)
    out = dropout_add(torch.ones(100, 2), y)
    assert out.dtype == torch.float64
    assert (out - y).unique().tolist() == [0.0, 2.0]


def test_the_module_takes_ragged_batches_and_follows_its_mode():
    x = Ragged.from_lengths(torch.ones(100, 2), [70, 0, 30])
    y = Ragged.from_lengths(torch.full((100, 2), 10.0), [70, 0, 30])
    module = padless.nn.DropoutAdd(0.5)
    assert module(x, y).lengths.tolist() == [70, 0, 30]
    assert module(x, y).values.unique().tolist() == [10.0, 12.0]
    assert module.eval()(x, y).values.unique().tolist() == [11.0]


ONES = torch.ones(3)
ROWS = Ragged.from_lengths(ONES, [2, 1])


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((ONES, ONES, 1.5), ValueError, "p must be between 0 and 1, got 1.5"),
        ((ONES, ONES, float("nan")), ValueError, "p must be between 0 and 1, got nan"),
        ((ONES, ONES, "0.5"), TypeError, "p must be a number, got '0.5'"),
        ((ONES, ONES, 0.0, True, "up"), ValueError, "mode must be one of .* got 'up'"),
        ((ONES.long(), ONES), TypeError, "x must be float16.* got torch.int64"),
        ((ONES, 1.0), TypeError, "y must be a tensor, got float"),
        ((ONES, torch.ones(4)), ValueError, r"x of shape \[3\] and y of shape \[4\]"),
        ((ONES, ONES.to("meta")), ValueError, "y is on meta but x is on cpu"),
        ((ROWS, ONES), TypeError, "got Ragged and Tensor"),
        ((ROWS, Ragged.from_lengths(ONES, [1, 2])), ValueError, "row 0"),
        ((ROWS, ROWS.with_values(torch.ones(3, 3))), ValueError, r"\[3\] and \[3, 3\]"),
    ],
)
def test_bad_input_is_named(args, error, message):
    with pytest.raises(error, match=message):
        dropout_add(*args)


def test_batched_upstream_gradients():
    x = torch.ones(20, requires_grad=True)
    out = padless.dropout_add(x, torch.zeros(20))
    (jacobian,) = torch.autograd.grad(out, x, torch.eye(20), is_grads_batched=True)
    assert torch.equal(jacobian, out.diag())


def test_packed_sequences_that_are_packed_alike():
    x = Ragged.from_lengths(torch.ones(100, 2), [30, 70])
    out = dropout_add(x.to_packed(), (10 * x).to_packed())
    assert Ragged.from_packed(out).lengths.tolist() == [30, 70]
    assert out.data.unique().tolist() == [10.0, 12.0]
    with pytest.raises(ValueError, match="y must be packed as x is, but its sorted_indices"):
        dropout_add(x.to_packed(), x[[1, 0]].to_packed())
    with pytest.raises(TypeError, match="got PackedSequence and Tensor"):
        dropout_add(x.to_packed(), x.values)


@pytest.mark.parametrize(
    "compiler",
    ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.integration)],
)
def test_compiled_code_that_saves_nothing_keeps_its_mask(compiler):
    x, y = torch.ones(1000, requires_grad=True), torch.full((1000,), 10.0)
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        out = torch.compile(dropout_add, backend=compiler, fullgraph=True)(x, y)
        out.sum().backward()
    assert torch.equal(x.grad, out - 10)

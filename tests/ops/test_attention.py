import pytest
import torch
from support import assert_near, raises_soon, strided
from torch.nn import functional

import padless
from padless import Ragged
from padless._backend import CPU_BUILDS
from padless.ops.attention import _torch

OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": 5, "scale": -0.3},
    "causal window": {"causal": True, "window": 70},
    "itself": {"window": 1},
    "bias": {"causal": True, "relative_bias": 20},
    "silu": {"activation": "silu"},
    "hstu": {"activation": "silu", "causal": True, "relative_bias": 300, "window": 150},
    "dropout": {"causal": True, "dropout_p": 0.3},
    "all": {"causal": True, "window": 40, "relative_bias": 1, "dropout_p": 0.2},
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def inputs(q_lengths, k_lengths, heads=(2, 2), sizes=(8, 8), device="cpu", dtype=torch.float32):
    """q, k and v. Without lengths for q there is one query a row."""

    def draw(lengths, *shape):
        values = torch.randn(sum(lengths), *shape, device=device, dtype=dtype)
        return Ragged.from_lengths(values, lengths)

    q = draw([1] * len(k_lengths) if q_lengths is None else q_lengths, heads[0], sizes[0])
    k, v = (draw(k_lengths, heads[1], size) for size in sizes)
    return q.values if q_lengths is None else q, k, v


def flat(x):
    return x.values if isinstance(x, Ragged) else x


def results(batches, options, dtype=None, attention=padless.attention):
    """The output and every gradient, from seeded draws. A relative_bias is given by its size."""
    leaves = [flat(x).detach().to(dtype).requires_grad_() for x in batches]
    pairs = zip(batches, leaves, strict=True)
    q, k, v = (x.with_values(leaf) if isinstance(x, Ragged) else leaf for x, leaf in pairs)
    torch.manual_seed(1)
    upstream = torch.randn(*leaves[0].shape[:2], leaves[2].shape[2]).bfloat16().to(leaves[0])
    if "relative_bias" in options:
        bias = torch.randn(leaves[0].shape[1], options["relative_bias"]).bfloat16()
        leaves.append(bias.to(leaves[0]).requires_grad_())
        options = options | {"relative_bias": leaves[3]}
    out = flat(attention(q, k, v, **options))
    return [out, *torch.autograd.grad(out, leaves, upstream)]


def reference(batches, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADLESS_BACKEND", "reference")
        return results(batches, options, torch.float64)


def assert_all_near(actual, expected):
    # One norm for all: a gradient that cancels to zero, as with a window of 1, has none.
    assert [x.shape for x in actual] == [x.shape for x in expected]
    assert_near(actual[0], expected[0])
    assert_near(*(torch.cat([x.flatten() for x in each[1:]]) for each in (actual, expected)))


def check(backend, q_lengths, k_lengths, options, **shapes):
    if backend.name == "torch" or (backend.name == "triton" and "relative_bias" in options):
        options = options | {"dropout_p": 0.0}  # torch draws its own mask there
    batches = inputs(q_lengths, k_lengths, device=backend.device, **shapes)
    actual = results(batches, options)
    assert {x.dtype for x in actual} == {flat(batches[0]).dtype}
    assert_all_near(actual, reference(batches, options))


@pytest.mark.parametrize("activation", ["softmax", "silu"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_the_formula_one_query_at_a_time(monkeypatch, causal, activation):
    monkeypatch.setenv("PADLESS_BACKEND", "reference")
    q, k, v = inputs([3, 6, 2, 0], [7, 4, 0, 2], (4, 2), (3, 5), dtype=torch.float64)
    bias = torch.randn(4, 2, dtype=torch.float64) if causal else None
    out = padless.attention(
        q, k, v, causal=causal, window=3, relative_bias=bias, activation=activation
    )
    for queries, keys, values, row in zip(q, k, v, out, strict=True):
        for i, head in torch.ones(len(queries), 4).nonzero().tolist():
            distances = i + len(keys) - len(queries) - torch.arange(len(keys))
            seen = (distances >= (0 if causal else -2)) & (distances <= 2)
            scores = keys[seen, head // 2] @ queries[i, head] / 3**0.5
            scores += bias[head, distances[seen].clamp(max=1)] if causal else 0
            weights = scores.softmax(0) if activation == "softmax" else functional.silu(scores)
            torch.testing.assert_close(row[i, head], weights @ values[seen, head // 2])


@pytest.mark.parametrize("causal", [False, True])
def test_equal_rows_match_torch(backend, causal):
    q, k, v = inputs([19] * 3, [19] * 3, (4, 2), device=backend.device)
    padded = (x.to_padded().transpose(1, 2).double() for x in (q, k, v))
    expected = functional.scaled_dot_product_attention(*padded, is_causal=causal, enable_gqa=True)
    assert_near(padless.attention(q, k, v, causal=causal).to_padded(), expected.transpose(1, 2))


@every_option
def test_self_attention_matches_the_reference(backend, options):
    lengths = [3, 0, 1, 8, 17, 270, 9]
    check(backend, lengths, lengths, options)


@every_option
def test_cross_attention_with_grouped_heads(backend, options):
    lengths = [3, 0, 5, 75, 2, 20], [9, 4, 0, 6, 270, 20]
    check(backend, *lengths, options, heads=(4, 2), sizes=(5, 19))


@every_option
def test_one_query_a_row(backend, options):
    check(backend, None, [4, 0, 300, 1, 33], options, heads=(6, 2), sizes=(16, 12))


@pytest.mark.parametrize("sizes", [(1, 1), (24, 3), (67, 64), (270, 140)], ids=str)
def test_any_head_size(backend, sizes):
    check(backend, [70, 5], [70, 5], OPTIONS["bias"], heads=(1, 1), sizes=sizes)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("name", ["plain", "causal window", "hstu", "dropout"])
def test_threads_share_a_long_row_and_results_repeat(backend, name, threads):
    torch.set_num_threads(threads)
    batches = inputs([2, 290, 7], [2, 330, 7], (2, 1), (16, 5), backend.device)
    first, again = (results(batches, OPTIONS[name]) for _ in range(2))
    torch.set_num_threads(1)
    if name != "dropout" or backend.name in CPU_BUILDS:
        assert_all_near(first, results(batches, OPTIONS[name], torch.float64))
    assert backend.device != "cpu" or all(map(torch.equal, first, again))


@pytest.mark.parametrize("lengths", [([], []), ([0, 0], [0, 0]), ([2, 0], [0, 3])], ids=str)
@pytest.mark.parametrize("name", ["plain", "silu", "all"])
def test_without_a_pair_all_is_zero(backend, name, lengths):
    for result in results(inputs(*lengths, device=backend.device), OPTIONS[name]):
        assert not result.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["causal", "hstu"])
def test_other_dtypes(backend, name, dtype):
    check(backend, [5, 40], [5, 40], OPTIONS[name], sizes=(12, 21), dtype=dtype)


def test_autocast_chooses_the_dtype(backend):
    q, k, v = inputs([5, 9], [5, 9], device=backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        out = padless.attention(q, k.bfloat16(), v).values
    assert out.dtype == torch.bfloat16
    assert_near(out, padless.attention(q, k, v).values)


@every_option
def test_the_torch_back_end_cuts_long_rows(monkeypatch, options):
    monkeypatch.setenv("PADLESS_BACKEND", "torch")
    monkeypatch.setattr(_torch, "_MOST_SCORES", 4000)
    options = options | {"dropout_p": 0.0}
    for lengths in (([3, 0, 90, 17, 20],) * 2, ([3, 0, 5, 75, 2], [9, 4, 0, 30, 140])):
        batches = inputs(*lengths, heads=(4, 2))
        assert_all_near(results(batches, options), reference(batches, options))


def test_views_are_read_where_they_lie(backend, monkeypatch):
    rows = Ragged.from_lengths(torch.randn(30, 3, 2, 8, device=backend.device), [21, 9])
    q, k, v = rows.unbind(2)
    views = [
        q,
        k.with_values(k.values[:, :1].expand(-1, 2, -1)),
        v.with_values(strided(v.values)),
    ]
    assert_all_near(results(views, {}), reference(views, {}))
    if backend.name in CPU_BUILDS:
        monkeypatch.setattr(torch.Tensor, "contiguous", None)
        padless.attention(q, k, v)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("name", ["plain", "causal", "silu", "all"])
def test_what_is_not_finite_stays_in_its_row(backend, name, bad):
    batches = inputs([5, 7, 3], [5, 7, 3], device=backend.device)
    clean = results(batches, OPTIONS[name])
    for x in batches:
        x.values[5:12] = bad
    for actual, expected in zip(results(batches, OPTIONS[name])[:4], clean, strict=False):
        assert torch.equal(actual[:5], expected[:5]) and torch.equal(actual[12:], expected[12:])
        assert not actual[5:12].isfinite().all()


def test_large_scores_do_not_overflow(backend):
    q, k, v = inputs([20], [600], device=backend.device)
    q = (q * 30).round()
    batches = q, k.round() + 40, v
    assert_near(results(batches, {"scale": 1.0})[0], reference(batches, {"scale": 1.0})[0])


@pytest.mark.parametrize("p", [0.25, 1.0])
def test_dropout_drops_weights_independently_and_scales_the_rest(backend, p):
    q, k, _ = inputs([64, 64], [64, 64], device=backend.device)
    v = k.with_values(torch.eye(64, device=k.device).repeat(2, 1)[:, None].expand(-1, 2, -1))
    weights = padless.attention(q, k, v).values
    first, second = (padless.attention(q, k, v, dropout_p=p).values for _ in range(2))
    kept = first != 0
    assert_near(first * (1 - p), weights * kept)
    assert kept.float().mean().item() == pytest.approx(1 - p, abs=0.02)
    shifted = [kept.roll(step, dim) for step, dim in ((1, 0), (8, 0), (64, 0), (1, 1), (1, 2))]
    for other in (second != 0, *shifted):
        assert (kept & other).float().mean().item() == pytest.approx((1 - p) ** 2, abs=0.02)


@pytest.mark.parametrize("name", ["plain", "hstu", "all"])
def test_second_derivatives(backend, name):
    if name == "all" and backend.name in ("torch", "triton"):
        pytest.skip("torch draws its own mask there")
    options = dict(OPTIONS[name])
    size = min(options.pop("relative_bias", 0), 2)
    q, k, v = inputs([2, 0, 3], [3, 1, 2], (2, 1), (2, 2), backend.device, torch.float64)

    def run(a, b, c, bias=None):
        torch.manual_seed(0)
        batches = q.with_values(a), k.with_values(b), v.with_values(c)
        return padless.attention(*batches, relative_bias=bias, **options).values

    given = [q.values, k.values, v.values, *([torch.randn(2, size).to(q.values)] if size else [])]
    given = [x.clone().requires_grad_() for x in given]
    assert torch.autograd.gradcheck(run, given, fast_mode=True, check_batched_grad=name != "all")
    assert torch.autograd.gradgradcheck(run, given, fast_mode=True)


def test_torch_func(backend):
    q, k, v = inputs([2, 0, 3], [3, 1, 2], device=backend.device)

    def loss(values, k):
        return padless.attention(q.with_values(values), k, v, causal=True).values.square().sum()

    stacked = torch.stack([q.values, 2 * q.values]).requires_grad_()
    expected = torch.autograd.grad(loss(stacked[0], k) + loss(stacked[1], k), stacked)[0]
    assert_near(torch.func.vmap(torch.func.grad(loss), (0, None))(stacked, k), expected)
    _, slope = torch.func.jvp(lambda x: loss(x, k), (q.values,), (q.values,))
    assert_near(slope, (expected[0] * q.values).sum(), 1e-4)


@pytest.mark.parametrize("name", ["all", pytest.param("hstu", marks=pytest.mark.integration)])
def test_compiles_to_one_graph_for_any_lengths(backend, name):
    torch.compiler.reset()
    compiled = torch.compile(padless.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (([3, 0, 9, 1], "default"), ([2, 20, 4], "fail_on_recompile")):
        batches = inputs(lengths, [n + 1 for n in lengths], (4, 2), (8, 6), backend.device)
        with torch.compiler.set_stance(stance):
            actual = results(batches, OPTIONS[name], attention=compiled)
        assert_all_near(actual, reference(batches, OPTIONS[name]))


def test_a_program_exported_without_gradients_can_be_trained():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return padless.attention(q, k, v, causal=True)

    batches = inputs(None, [3, 0, 9])
    with torch.no_grad():
        program = torch.export.export(Model(), batches).module()
    assert_all_near(results(batches, {}, attention=program), reference(batches, {"causal": True}))


def test_meta_tensors_give_shapes():
    for result in results([x.to("meta") for x in inputs([3, 1], [2, 2])], OPTIONS["all"]):
        assert result.is_meta


@pytest.mark.large
def test_a_row_of_50_000(backend):
    count, options = 50_000, {"causal": True, "window": 3}
    batches = inputs([count], [count], (1, 1), (4, 4), backend.device)
    if backend.name == "reference":
        pytest.skip("the reference is quadratic")
    out = results(batches, options)[0]
    assert_near(out[-8:], reference([x[:, -10:] for x in batches], options)[0][-8:])
    last = [batches[0].values[-1:], *batches[1:]]
    assert_all_near(results(last, {}), reference(last, {}))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a Ragged or a tensor, got list"),
        ({"k": torch.ones(2, 2, 8)}, TypeError, "k must be a Ragged, got Tensor"),
        ({"q": torch.ones(3, 2, 8)}, ValueError, "q has 3 rows, but k has 2"),
        ({"q": torch.ones(2, 16)}, ValueError, r"q must have values of shape .* got \[2, 16\]"),
        ({"q": torch.ones(2, 0, 8)}, ValueError, r"at least 1, got \[2, 0, 8\]"),
        ({"q": torch.ones(2, 3, 8)}, ValueError, "q has 3 heads, which is no multiple of k's 2"),
        ({"q": torch.ones(2, 2, 4)}, ValueError, "size 4, but those of k are of 8"),
        ({"q": torch.ones(2, 2, 8).long()}, TypeError, "q must be float16.*got torch.int64"),
        ({"q": torch.ones(2, 2, 8).double()}, TypeError, "k is torch.float32, but q is .*64"),
        ({"q": torch.ones(2, 2, 8).to("meta")}, ValueError, "k is on cpu but q is on meta"),
        ({"v": Ragged(torch.ones(4, 2, 8), [0, 2, 4])}, ValueError, "k and v: .* same lengths"),
        ({"v": Ragged(torch.ones(4, 1, 8), [0, 3, 4])}, ValueError, "k has 2 heads, but v has 1"),
        ({"v": Ragged.from_list([[[1]], []])}, ValueError, "v must have one ragged dimension"),
        ({"window": 0}, ValueError, "window must be at least 1, got 0"),
        ({"window": 1.5}, TypeError, "window must be an integer, got 1.5"),
        ({"causal": "no"}, TypeError, "causal must be True or False, got 'no'"),
        ({"scale": float("nan")}, ValueError, "scale must be finite, got nan"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
        ({"activation": "relu"}, ValueError, "activation must be one of .* got 'relu'"),
        ({"relative_bias": torch.ones(2, 4)}, ValueError, "relative_bias needs causal=True"),
        ({"relative_bias": torch.ones(2, 0)}, ValueError, r"shape \[2, R\].* got \[2, 0\]"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        padless.attention(**dict(zip("qkv", inputs([3, 1], [3, 1]), strict=True)) | change)


def test_offsets_that_were_overwritten_are_refused(backend):
    q, k, v = inputs([3, 1], [3, 1], device=backend.device)
    q.offsets[1] = 9
    with raises_soon(ValueError, match="offsets must"):
        padless.attention(q, k, v)


@pytest.mark.parametrize(
    "compiler",
    ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.integration)],
)
def test_compiled_code_that_saves_nothing_keeps_its_mask(compiler):
    zeros = Ragged.from_lengths(torch.zeros(40, 1, 40), [40])
    v = torch.eye(40)[:, None].requires_grad_()

    def weights(v):
        return padless.attention(zeros, zeros, zeros.with_values(v), dropout_p=0.5).values

    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        out = torch.compile(weights, backend=compiler, fullgraph=True)(v)
        out.backward(v.detach())
    assert_near(v.grad[:, 0], out[:, 0].T)

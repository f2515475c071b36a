import contextlib
import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from support import assert_near, strided
from torch.nn.utils import parametrize

from padless import Ragged, nn
from padless._backend import CPU_BUILDS, backend_for
from padless.nn import _transformer
from padless.ops.attention import attend

LENGTHS, WIDTH = [5, 2, 7, 1], 9
PADDING = torch.arange(WIDTH) >= torch.tensor(LENGTHS)[:, None]
CAUSAL = torch.ones(WIDTH, WIDTH, dtype=torch.bool).triu(1)


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(mask, -torch.inf)


def twins(name, *args, **kwargs):
    """Ours, and torch's with the same random weights."""
    theirs, ours = (getattr(m, name)(*copy.deepcopy(args), **kwargs) for m in (torch.nn, nn))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def encoders(**options):
    layer = torch.nn.TransformerEncoderLayer(12, 2, 20, 0.0, **options)
    return twins("TransformerEncoder", layer, 2, torch.nn.LayerNorm(12), False)


def assert_same(ours, theirs, actual, expected, inputs):
    """Outputs, and the gradients of the inputs and of every weight."""
    assert_near(actual, expected)
    upstream = torch.randn_like(expected)
    found = [
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(y, [*inputs, *m.parameters()], upstream)]
        )
        for y, m in ((actual, ours), (expected, theirs))
    ]
    assert_near(*found)


@pytest.mark.parametrize("name", ["MultiheadAttention", "TransformerEncoderLayer"])
def test_a_seed_gives_torchs_weights_and_they_pickle(name):
    states = []
    for module in (nn, torch.nn):
        torch.manual_seed(0)
        states.append(pickle.loads(pickle.dumps(getattr(module, name)(8, 2))).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["ragged", "lengths", "mask", "float masks", "left", "time major"])
@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "bias": False, "activation": "gelu"}], ids=["post", "pre"]
)
def test_the_encoder_matches_torch_and_never_reads_the_padding(options, kind, causal):
    first = kind != "time major"
    ours, theirs = encoders(batch_first=first, **options)
    x = torch.randn(4, WIDTH, 12, requires_grad=True)
    padding = PADDING.flip(1) if kind == "left" else PADDING
    mask = CAUSAL if causal else None

    def laid_out(x):
        return x if first else x.transpose(0, 1)

    expected = laid_out(theirs(laid_out(x), mask, padding)).masked_fill(padding[..., None], 0)
    poisoned = laid_out(x.masked_fill(padding[..., None], torch.nan))
    if kind == "ragged":
        actual = ours(Ragged.from_padded(x, LENGTHS), is_causal=causal).to_padded(length=WIDTH)
    elif kind in ("lengths", "time major"):
        actual = ours(poisoned, is_causal=causal, lengths=LENGTHS)
    elif kind == "float masks":
        actual = ours(poisoned, additive(CAUSAL) if causal else None, additive(padding))
    else:
        actual = ours(poisoned, mask, padding)
    assert_same(ours, theirs, laid_out(actual), expected, [x])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("shape", [(9, 12), (9, 9, 12), (0, 9, 12)], ids=str)
def test_a_dense_call_matches_torch(shape, first, training):
    pair = twins("TransformerEncoderLayer", 12, 2, 20, 0.0, batch_first=first)
    ours, theirs = (layer.train(training) for layer in pair)
    x = torch.randn(shape if first or len(shape) == 2 else (shape[1], shape[0], 12))
    with torch.set_grad_enabled(training):
        assert_near(ours(x), theirs(x))
        assert_near(ours(x, is_causal=True), theirs(x, CAUSAL, is_causal=True))
        assert ours(x).is_contiguous()


def test_masks_that_cannot_be_fused_give_torchs_result_everywhere():
    ours, theirs = encoders(batch_first=True)
    x = torch.randn(4, WIDTH, 12, requires_grad=True)
    holes, learned = PADDING.clone(), additive(CAUSAL).requires_grad_()
    holes[0, 1] = True
    for masks in (
        (CAUSAL.T, None),
        (torch.randn(8, WIDTH, WIDTH), additive(PADDING)),
        (None, holes),
        (None, PADDING * -2.0),
    ):
        assert_same(ours, theirs, ours(x, *masks), theirs(x, *masks), [x])
    assert_same(ours, theirs, *(m(x, learned, is_causal=False) for m in (ours, theirs)), [learned])


@pytest.mark.parametrize("stacked", [False, True])
def test_any_mask_works_with_a_ragged_or_lengths(stacked):
    ours, theirs = encoders(batch_first=True)
    x = torch.randn(4, WIDTH, 12, requires_grad=True)
    # With the band, a padded query sees no key at all.
    mask = torch.randn(8, WIDTH, WIDTH) if stacked else CAUSAL | CAUSAL.triu(2).T
    padding = additive(PADDING) if stacked else PADDING
    for actual in (
        ours(Ragged.from_padded(x, LENGTHS), mask).to_padded(length=WIDTH),
        ours(x, mask, lengths=LENGTHS),
    ):
        expected = theirs(x, mask, padding).masked_fill(PADDING[..., None], 0)
        assert_same(ours, theirs, actual, expected, [x])


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"kdim": 5, "vdim": 7, "bias": False}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=["plain", "kdim", "extra keys"],
)
def test_multihead_attention_on_other_keys(options, causal, need_weights):
    ours, theirs = twins("MultiheadAttention", 12, 3, batch_first=True, **options)
    sizes = (WIDTH if causal else 4, 12), (WIDTH, ours.kdim), (WIDTH, ours.vdim)
    inputs = [torch.randn(4, *size, requires_grad=True) for size in sizes]
    lengths = LENGTHS if causal else [4, 0, 3, 2]
    real = (torch.arange(sizes[0][0]) < torch.tensor(lengths)[:, None])[..., None]
    rows = map(Ragged.from_padded, inputs, (lengths, LENGTHS, LENGTHS))
    given = {"need_weights": need_weights, "average_attn_weights": causal, "is_causal": causal}
    for out, weights in (
        ours(*rows, **given),
        ours(*inputs, lengths=LENGTHS, **given),
        ours(*inputs, PADDING, **given),
    ):
        expected, right = theirs(*inputs, PADDING, attn_mask=CAUSAL if causal else None, **given)
        if isinstance(out, Ragged):
            out = out.to_padded(length=sizes[0][0])
            if need_weights:  # as wide as the longest rows
                right = torch.cat([right[..., :7], right[..., WIDTH:]], -1)[..., :7, :]
        assert (weights is None) == (right is None)
        if need_weights:
            asked = (real if causal else real[:, None])[..., : right.shape[-2], :]
            assert_near(weights * asked, right * asked)
        assert_same(ours, theirs, out * real, expected * real, inputs)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_with_no_keys_gives_the_output_bias(need_weights):
    ours, _ = twins("MultiheadAttention", 12, 3, batch_first=True)
    keys = Ragged.from_lengths(torch.randn(3, 12), [0, 3])
    out, _ = ours(torch.randn(2, 1, 12), keys, keys, need_weights=need_weights)
    assert_near(out[0, 0], ours.out_proj.bias)
    out.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in ours.parameters())


@pytest.mark.parametrize("site", ["self_attn", "dropout", "dropout1", "dropout2"])
def test_each_dropout_acts_in_training_alone(site):
    ours, theirs = twins("TransformerEncoderLayer", 12, 2, 20, 0.0, batch_first=True)
    x = torch.randn(2, WIDTH, 12)
    before = theirs(x)
    for layer in (ours, theirs):
        setattr(getattr(layer, site), "dropout" if site == "self_attn" else "p", 1.0)
    assert_near(ours(x, lengths=[WIDTH] * 2), theirs(x))
    assert_near(ours.eval()(x, lengths=[WIDTH] * 2), before)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"activation": "gelu", "bias": False, "layer_norm_eps": 0.1}], ids=str
)
@pytest.mark.parametrize("sizes", [(12, 2, 20), (67, 1, 3), (32, 4, 70)], ids=str)
def test_short_inference_is_one_call_with_the_same_result(backend, sizes, options, norm_first):
    options = options | {"batch_first": True, "norm_first": norm_first}
    ours, theirs = (m.eval() for m in twins("TransformerEncoderLayer", *sizes, **options))
    x = torch.randn(4, WIDTH, sizes[0])
    rows = Ragged.from_lengths(x[~PADDING], [0, *LENGTHS])
    for mask in (None, CAUSAL):
        expected = theirs.double()(x.double(), mask, PADDING)[~PADDING]
        with torch.no_grad(), mock.patch.object(_transformer, "attend", wraps=attend) as by_steps:
            assert_near(ours(rows, is_causal=mask is not None).values, expected, 2e-5)
        assert by_steps.called == (backend_for("cpu") not in CPU_BUILDS)
    with torch.no_grad():
        assert_near(ours(rows.with_values(strided(rows.values)), CAUSAL).values, expected, 2e-5)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["self_attn", "linear1", "norm2", "dropout1"])
@pytest.mark.parametrize("change", ["hook", "pre-hook", "global hook", "forward", "subclass"])
def test_parts_that_were_changed_are_still_called(change, name, grad):
    layer, seen = nn.TransformerEncoderLayer(12, 2, 20, batch_first=True).eval(), []
    part, x = getattr(layer, name), torch.randn(4, WIDTH, 12)
    kind, expected = type(part), layer(x, None, PADDING)

    def note(module, given, *_):
        if module is part:
            seen.append(len(given[0].values if name == "self_attn" else given[0]))

    def forward(module, *given, **options):
        note(module, given)
        return kind.forward(module, *given, **options)

    with contextlib.ExitStack() as hooks, torch.set_grad_enabled(grad):
        if change == "forward":
            part.forward = functools.partial(forward, part)
        elif change == "subclass":
            part.__class__ = type("Changed", (kind,), {"forward": forward})
        elif change == "global hook":
            hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(note))
        else:
            (part.register_forward_hook if change == "hook" else part.register_forward_pre_hook)(
                note
            )
        assert_near(layer(x, None, PADDING), expected)
    assert seen == [sum(LENGTHS)]


def test_parametrized_weights_are_used():
    pair = twins("TransformerEncoderLayer", 12, 2, 20, batch_first=True)
    for layer in pair:
        for part, name in ((layer.self_attn, "in_proj_weight"), (layer.self_attn.out_proj, "bias")):
            parametrize.register_parametrization(part, name, torch.nn.Tanh())
    x = torch.randn(2, WIDTH, 12)
    expected = pair[1].eval()(x)
    with torch.no_grad():
        assert_near(pair[0].eval()(x), expected)


def test_autocast_and_float64():
    ours, theirs = encoders(batch_first=True, norm_first=True)
    x = Ragged.from_lengths(torch.randn(15, 12), LENGTHS)
    expected = theirs.double()(x.to_padded(length=WIDTH).double(), None, PADDING)[~PADDING]
    assert_near(copy.deepcopy(ours).double()(x.double()).values, expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(ours(x).values, expected, 3e-2)


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["ragged", "lengths", "mask", "dense"])
def test_the_encoder_compiles_to_one_graph(kind):
    torch.compiler.reset()
    ours = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 2, 20, 0.0, batch_first=True), 1)
    x = torch.randn(4, WIDTH, 12, requires_grad=True)

    def run(model):
        if kind == "ragged":
            return model(Ragged.from_padded(x, LENGTHS), is_causal=True).values
        given = {"lengths": {"lengths": torch.tensor(LENGTHS)}, "dense": {}}
        return model(
            x, CAUSAL, **given.get(kind, {"src_key_padding_mask": PADDING}), is_causal=True
        )

    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(ours, ours, run(compiled), run(ours), [x])


@pytest.mark.parametrize("first", [True, False])
def test_torchs_modules_point_to_these(first):
    x = Ragged.from_lengths(torch.randn(15, 12), LENGTHS)
    layer = torch.nn.TransformerEncoderLayer(12, 2, 20, batch_first=first)
    encoder = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=first)
    for training in (True, False):
        for module, count in ((layer, 1), (encoder, 1), (layer.self_attn, 3)):
            with pytest.raises(TypeError, match=rf"padless\.nn.*{type(module).__name__}"):
                module.train(training)(*[x] * count)
    with pytest.raises(TypeError, match=r"padless\.attention"):
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert not hasattr(x, "is_nested")


def test_bad_arguments():
    layer = nn.TransformerEncoderLayer(12, 2, 20, batch_first=True)
    x = torch.randn(4, WIDTH, 12)
    rows = Ragged.from_padded(x, LENGTHS)
    for call, error, message in [
        (lambda: layer([x]), TypeError, "must be a Ragged or a tensor, got list"),
        (lambda: layer(rows[..., :5]), ValueError, r"src must be .* 12 features, got"),
        (lambda: layer(x[0], lengths=[1]), ValueError, r"3 dimensions, got shape \[9, 12\]"),
        (lambda: layer(rows.long()), TypeError, "src must be float16"),
        (lambda: layer(x.double()), TypeError, "src is torch.float64, but the module is .*32"),
        (lambda: layer(x, None, PADDING.T), ValueError, r"the shape \[4, 9\], got \[9, 4\]"),
        (lambda: layer(rows, lengths=LENGTHS), ValueError, "lengths is for padded input"),
        (lambda: layer(x, lengths=[1, 2, 3, 10]), ValueError, "row 3 has length 10"),
        (lambda: layer(rows, None, PADDING), ValueError, "key padding mask .* a Ragged too"),
        (lambda: layer(x, None, PADDING, lengths=LENGTHS), ValueError, "lengths too"),
        (lambda: layer(x, None, PADDING.long()), TypeError, "booleans or floats, got torch.int64"),
        (lambda: layer(x, CAUSAL.T[1:], lengths=LENGTHS), ValueError, r"mask .* got \[8, 9\]"),
        (lambda: layer.self_attn(rows[:2], rows, rows), ValueError, "query has 2 rows, but key"),
        (lambda: layer.self_attn(rows, rows, x), ValueError, "value must have the rows of key"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("mask", [None, "causal", "padding"])
def test_short_attention_is_one_kernel_in_inference(backend, batch_first, rows, mask):
    ours, theirs = (m.eval() for m in twins("MultiheadAttention", 12, 2, batch_first=batch_first))
    x = torch.randn((rows, WIDTH, 12) if batch_first else (WIDTH, rows, 12))
    padding = PADDING[:rows] if mask == "padding" else None
    given = x, x, x, padding, False, CAUSAL if mask == "causal" else None
    with torch.no_grad(), mock.patch("padless.nn._attention.attend", wraps=attend) as op:
        actual, expected = ours(*given)[0], theirs(*given)[0]
    if padding is not None:
        expected = expected.masked_fill((padding if batch_first else padding.T)[..., None], 0)
    assert_near(actual, expected)
    assert backend.name not in CPU_BUILDS or not op.called

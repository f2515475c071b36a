"""When a GPU's calls take the Triton kernels and when torch's, on stand-in cards."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from layers import OPTIONS, check_layer, leaves, make_layer
from support import INTERPRETED
from torch.utils.checkpoint import checkpoint

import padless
from padless import Ragged, _backend
from padless.ops.recurrent import _route, _self_check, run_layer
from padless.ops.recurrent._buffers import empty_result

triton = pytest.importorskip("triton")
from offline import CARDS, pretend  # noqa: E402

from padless.ops.recurrent import _triton  # noqa: E402

compiled = pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler")
interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(_self_check, "_passed", set())
    monkeypatch.setattr(_self_check, "_failed", set())
    for cached in (_backend._choose, _backend.warn_once):
        cached.cache_clear()
    yield
    _backend._choose.cache_clear()


@contextlib.contextmanager
def card(monkeypatch, capability=(8, 0)):
    """As far as `backend("cuda")` looks. Yields the launches."""
    monkeypatch.delenv("PADLESS_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    choose = _backend._choose
    with (
        pretend(CARDS["sm_80"], forced=False) as launches,
        mock.patch.object(_backend, "_choose", choose),
    ):
        yield launches


@compiled
def test_a_good_card_is_checked_by_one_launch(monkeypatch, recwarn):
    with card(monkeypatch) as launches:
        assert [padless.backend("cuda:0") for _ in range(3)] == ["triton"] * 3
    assert len(launches) == 1
    assert not [each for each in recwarn if "padless" in str(each.message)]


def no_compiler(*args):
    raise RuntimeError("Failed to find C compiler")


@compiled
@pytest.mark.parametrize(
    ("capability", "spoil", "reason"),
    [
        ((6, 1), lambda patch: None, "sm_80 or later, and this one is sm_61"),
        ((7, 5), lambda patch: None, "this one is sm_75"),
        ((9, 0), lambda patch: patch.setattr(triton, "__version__", "3.5.1"), "not 3.5.1"),
        ((9, 0), lambda patch: patch.setattr(triton, "__version__", "4.0.0+git1"), "not 4.0.0"),
        ((9, 0), lambda patch: patch.setitem(sys.modules, "triton", None), "cannot be imported"),
        (
            (9, 0),
            lambda patch: patch.setattr(triton.runtime.driver.active, "launcher_cls", no_compiler),
            "Failed to find C compiler",
        ),
    ],
    ids=["pascal", "turing", "old", "new", "absent", "no compiler"],
)
def test_a_card_that_cannot_work_warns_once_and_uses_torch(monkeypatch, capability, spoil, reason):
    with card(monkeypatch, capability), pytest.MonkeyPatch.context() as patch:
        spoil(patch)
        with pytest.warns(RuntimeWarning, match=reason) as caught:
            assert [padless.backend("cuda:0") for _ in range(2)] == ["torch"] * 2
    assert len(caught) == 1


@compiled
def test_forcing_triton_skips_the_checks(monkeypatch):
    with card(monkeypatch, (7, 5)) as launches:
        monkeypatch.setenv("PADLESS_BACKEND", "triton")
        assert padless.backend("cuda") == "triton"
    assert not launches


@pytest.mark.filterwarnings("error")
def test_other_vendors_devices_use_torch_without_a_warning(monkeypatch):
    monkeypatch.delenv("PADLESS_BACKEND", raising=False)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert [padless.backend(name) for name in ("cuda", "mps", "xpu")] == ["torch"] * 3


@compiled
@pytest.mark.filterwarnings("ignore:padless has no fused")
@pytest.mark.parametrize(
    ("name", "dtype", "hidden", "batch", "options", "route"),
    [
        ("sm_90", torch.float16, 128, 256, [], "triton"),
        ("sm_90", torch.float16, 64, 100_000, [], "triton"),  # lone programs fill the card
        ("sm_90", torch.float16, 512, 32, [], "triton"),
        ("sm_90", torch.float16, 2048, 32, [], "torch"),  # streams
        ("sm_90", torch.float64, 64, 32, [], "torch"),
        ("sm_86", torch.float32, 128, 32, [], "triton"),
        ("sm_86", torch.float32, 160, 32, [], "torch"),  # streams
        ("sm_86", torch.float32, 160, 32, ["peephole"], "triton"),  # torch would take a loop
        ("sm_80", torch.float32, 512, 16, ["bidirectional"], "triton"),
        ("sm_80", torch.float32, 512, 64, ["bidirectional"], "torch"),  # eight passes
        ("sm_90", torch.float16, 128, 256, ["dense"], "torch"),
        ("sm_90", torch.float16, 128, 256, ["dense", "clip"], "triton"),
    ],
)
def test_a_shape_goes_where_it_should_win(name, dtype, hidden, batch, options, route, monkeypatch):
    monkeypatch.setattr(_self_check, "passes", lambda *_: True)
    layout = "time_major" if "dense" in options else "ragged"
    layer = make_layer("lstm", [1], 1, 1, layout, options)
    layer = leaves(layer, dtype)[0]._replace(batch=batch, hidden=hidden)
    layer = layer._replace(index=None) if "dense" in options else layer
    with pretend(CARDS[name], forced=False):
        assert _route.choose_route(layer) == route
    with pretend(CARDS[name]):
        assert _route.choose_route(layer) == ("torch" if dtype == torch.float64 else "triton")


@compiled
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_a_plain_dense_call_launches_nothing(kind):
    ours, theirs = getattr(padless.nn, kind)(3, 4), getattr(torch.nn, kind)(3, 4)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3) if "Cell" in kind else torch.randn(5, 2, 3)
    with pretend(CARDS["sm_90"], forced=False) as launches:
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0)
    assert not launches


@compiled
@pytest.mark.parametrize("batch_first", [False, True])
def test_long_full_rows_take_the_kernels(batch_first, monkeypatch):
    monkeypatch.setattr(_self_check, "passes", lambda *_: True)
    monkeypatch.setattr(_triton, "forward", mock.Mock(side_effect=empty_result))
    lstm = padless.nn.LSTM(3, 200, batch_first=batch_first)
    with pretend(CARDS["sm_90"], forced=False):
        lstm(torch.randn(2, 128, 3))
    assert _triton.forward.called == batch_first


@pytest.fixture
def not_forced(monkeypatch):
    """The interpreter, chosen as a card's kernels would be. Gives the batch of each launch."""
    monkeypatch.setattr(_route, "is_forced", lambda name: False)
    batches, forward = [], _triton.forward
    monkeypatch.setattr(
        _triton, "forward", lambda layer: batches.append(layer.batch) or forward(layer)
    )
    return batches


@interpreted
@pytest.mark.filterwarnings("error:padless is using")
@pytest.mark.parametrize(
    ("cell", "layout", "options", "dtype"),
    [("lstm", "ragged", OPTIONS, torch.bfloat16), ("gru", "packed", ["bias"], torch.float32)],
)
def test_triton_is_tried_once_for_a_shape_and_draws_nothing(
    not_forced, cell, layout, options, dtype
):
    layer, _ = leaves(make_layer(cell, [2, 1], 3, 4, layout, options), dtype)
    state = torch.get_rng_state()
    for _ in range(2):
        checkpoint(lambda: run_layer(layer).output.sin(), use_reentrant=False).sum().backward()
    assert not_forced == [3, 2, 2, 2, 2]  # the trial, and then each call and its recomputation
    assert torch.equal(state, torch.get_rng_state())


def wrong(right):
    def spoiled(*args):
        found = right(*args)
        found[0].mul_(1.5)
        return found

    return spoiled


def uncompilable(right):
    def fail(*args):
        raise RuntimeError("PassManager::run failed")

    return fail


@interpreted
@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("forward", wrong, "differ from the reference"),
        ("backward", wrong, "differ from the reference"),
        ("backward", uncompilable, "PassManager::run failed"),
    ],
)
def test_triton_kernels_that_fail_the_trial_give_way(not_forced, monkeypatch, name, spoil, reason):
    monkeypatch.setattr(_triton, name, spoil(getattr(_triton, name)))
    with pytest.warns(RuntimeWarning, match=f"LSTM of 4 units.*{reason}") as caught:
        for _ in range(2):
            check_layer(make_layer("lstm", [2, 1], 3, 4, "ragged", ["bias"]))
    assert len(caught) == 1
    assert not_forced == [3]


@interpreted
def test_no_triton_trial_is_made_during_a_capture(not_forced, monkeypatch):
    monkeypatch.setattr(_route, "capturing", lambda: True)
    padless.nn.GRU(3, 4)(Ragged.from_lengths(torch.randn(3, 3), [2, 1]))
    assert not_forced == [2]

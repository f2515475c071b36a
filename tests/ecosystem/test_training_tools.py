import multiprocessing
import os

import pytest
import torch
from support import assert_near
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from whole_model import WholeModel, ddp_rank, gradients, make_batch

import padless
from padless import Ragged


def test_autocast():
    model, batch = WholeModel(), make_batch([3, 0, 5])
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*batch)
    assert output.dtype == torch.bfloat16
    assert_near(output, model(*batch), 3e-2)  # the roundings of a dozen layers
    assert all(grad.dtype == torch.float32 and grad.any() for grad in gradients(model, output))


def test_checkpointing_repeats_every_dropout_mask():
    model, batch = WholeModel(dropout=0.3), make_batch([3, 0, 5])
    found = []
    for run in (model, lambda *args: checkpoint(model, *args, use_reentrant=False)):
        torch.manual_seed(1)
        found.append(gradients(model, run(*batch)))
    assert_close(*found, rtol=0, atol=0)


def test_training_follows_inference_mode_on_the_same_batch():
    model, batch = WholeModel(), make_batch([3, 0, 5])
    with torch.inference_mode():
        inferred = model(*batch)
    output = model(*batch)
    assert_close(inferred, output)
    assert all(grad.any() for grad in gradients(model, output))


def test_retain_graph():
    model = WholeModel(dropout=0.3)
    loss = model(*make_batch([3, 0, 5])).sum()
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert_close(torch.autograd.grad(loss, list(model.parameters())), first, rtol=0, atol=0)


def test_the_profiler_names_the_ops():
    model = WholeModel(dropout=0.3)
    with torch.profiler.profile() as profile:
        gradients(model, model(*make_batch([3, 0, 5])))
    names = {event.name for event in profile.events()}
    assert names >= {"padless::recurrent_layer", "padless::recurrent_layer_backward"}
    assert "padless::dropout_add" in names
    assert names >= {"padless::table_lookup", "padless::table_lookup_backward"}


@pytest.mark.filterwarnings("ignore:padless has no fused")
def test_second_derivatives_match_float64():
    model, batch = WholeModel(), make_batch([3, 0, 5])
    found = []
    for dtype in (torch.float32, torch.float64):
        parameters = list(model.to(dtype).parameters())
        first = torch.autograd.grad(model(*batch).square().sum(), parameters, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), parameters)
        found.append(torch.cat([grad.flatten() for grad in second]))
    assert_near(*found)


def test_func_grad_vmap_and_jvp():
    model, batch = WholeModel(), make_batch([3, 0, 5])
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    expected = dict(zip(weights, gradients(model, model(*batch)), strict=True))

    def loss(weights):
        return func.functional_call(model, weights, batch).square().sum()

    assert_close(func.grad(loss)(weights), expected)

    tangent = {name: torch.randn_like(weight) for name, weight in weights.items()}
    slope = sum((expected[name] * tangent[name]).sum() for name in weights)
    assert_close(func.jvp(loss, (weights,), (tangent,))[1], slope, rtol=1e-4, atol=1e-5)
    with torch.no_grad(), forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(weights[name], tangent[name]) for name in weights}
        assert_close(forward_ad.unpack_dual(loss(duals)).tangent, slope, rtol=1e-4, atol=1e-5)

    both = {name: torch.stack([weights[name], tangent[name]]) for name in weights}
    assert_close(func.vmap(loss)(both), torch.stack([loss(weights), loss(tangent)]))


def test_vmap_draws_a_mask_for_each_example():
    x = torch.ones(2, 100)
    out = func.vmap(padless.dropout_add, randomness="different")(x, 10 * x)
    assert out.unique().tolist() == [10.0, 12.0]
    assert not torch.equal(out[0], out[1])


def test_the_meta_device_gives_shapes():
    x = torch.empty(5, 2, 3, device="meta")
    output, _ = padless.nn.LSTM(3, 4, device="meta")(padless.dropout_add(x, x))
    assert output.shape == (5, 2, 4)


def test_the_reference_back_end_trains_the_same_model(monkeypatch):
    model, batch = WholeModel(dropout=0.3), make_batch([3, 0, 5])
    found = []
    for name in ("", "reference"):
        monkeypatch.setenv("PADLESS_BACKEND", name)
        torch.manual_seed(1)
        found.append(gradients(model, model(*batch)))
    assert padless.backend() == "reference"
    assert_close(*found)


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "avx")
    with pytest.raises(ValueError, match=r"PADLESS_BACKEND must be one of .* got 'avx'"):
        padless.pool(Ragged.from_list([[1.0]]), "sum")


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback")
@pytest.mark.integration
def test_ddp_averages_sparse_and_dense_gradients(tmp_path):
    model, batches = WholeModel(sparse=True), [make_batch([3, 0, 5]), make_batch([2, 6])]
    torch.save((model.state_dict(), batches), tmp_path / "work")
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=ddp_rank, args=(rank, tmp_path)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()

    for batch in batches:
        (model(*batch).sum() / 2).backward()
    expected = [parameter.grad.to_dense() for parameter in model.parameters()]
    for rank in range(2):
        found = torch.load(tmp_path / f"gradients{rank}")
        assert sum(grad.is_sparse for grad in found) == 2
        assert_close([grad.to_dense() for grad in found], expected)

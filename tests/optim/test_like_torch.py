"""The optimizers take the parameters, arguments and state that torch's take."""

import inspect
import os

import pytest
import torch
import wrapped
from ranks import launch, succeeded
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from padless import optim

OPTIONS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adagrad": {"initial_accumulator_value": 0.5, "lr_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
}
each_optimizer = pytest.mark.parametrize("name", OPTIONS)


def assert_same_in_both(run):
    found = []
    for library in (optim, torch.optim):
        torch.manual_seed(0)
        found.append(run(library))
    assert_close(*found)


@each_optimizer
def test_torchs_arguments_have_their_places_and_defaults(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (getattr(optim, name), getattr(torch.optim, name))
    )
    by_position = [each for each in theirs if each[1] != inspect.Parameter.KEYWORD_ONLY]
    assert ours[: len(by_position)] == by_position
    assert set(theirs) < set(ours)


@each_optimizer
@pytest.mark.parametrize("switch", ["foreach", "fused"])
def test_named_and_frozen_parameters(name, switch):
    def run(library):
        model = torch.nn.Linear(2, 2)
        params, frozen = list(model.named_parameters()), []
        if switch == "foreach":
            frozen = [torch.ones(2, 2, dtype=dtype) for dtype in (torch.int64, torch.int8)]
            params += [("frozen", param) for param in frozen]
        options = OPTIONS[name] | {switch: True}
        optimizer = getattr(library, name)(params, lr=0.1, **options)
        for set_to_none in (True, False, False):
            optimizer.zero_grad(set_to_none)
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.param_groups[0]["param_names"][:2] == ["weight", "bias"]
        return model.state_dict(), frozen

    assert_same_in_both(run)


@each_optimizer
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_takes_two_steps(name):
    def run(library):
        param = torch.randn(3, requires_grad=True)
        optimizer = getattr(library, name)([param, param], lr=0.1)
        param.grad = torch.randn(3)
        optimizer.step()
        return param

    assert_same_in_both(run)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_parameters(backend, name, dtype):
    def run(library):
        like = {"dtype": dtype, "device": backend.device}
        params = [torch.randn(shape, **like, requires_grad=True) for shape in ((), (3, 5))]
        optimizer = getattr(library, name)(params, lr=0.1, **OPTIONS[name])
        for _ in range(3):
            for param in params:
                grad = torch.randn_like(param).conj()
                param.grad = grad if library is optim else grad.resolve_conj()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        states = [optimizer.state[param] for param in params]
        return params, [{key: state[key] for key in state.keys() - {"step"}} for state in states]

    assert_same_in_both(run)


@pytest.mark.parametrize("kind", [optim.RowwiseAdagrad, optim.Ftrl, optim.Adam])
def test_a_complex_table_is_a_real_one_of_twice_the_width(kind):
    table = torch.randn(4, 3, dtype=torch.complex64, requires_grad=True)
    real = torch.view_as_real(table).detach().clone().requires_grad_()
    values = torch.randn(3, 3, dtype=torch.complex64)
    for param, rows in ((table, values), (real, torch.view_as_real(values))):
        param.grad = torch.sparse_coo_tensor([[2, 0, 2]], rows, param.shape, check_invariants=True)
        kind([param], lr=0.1).step()
    assert_close(torch.view_as_real(table), real)


@each_optimizer
def test_subclasses_and_lazy_parameters(name):
    def run(library):
        pair, lazy = TwoTensor(torch.randn(3), torch.randn(3)), torch.nn.LazyLinear(2)
        params = [pair.requires_grad_(), *([] if name == "Adagrad" else lazy.parameters())]
        optimizer = getattr(library, name)(params, lr=0.1, **OPTIONS[name])
        for _ in range(2):
            optimizer.zero_grad()
            pair.grad = TwoTensor(torch.randn(3), torch.randn(3))
            lazy(torch.ones(3)).sum().backward()
            optimizer.step()
        return pair.a, pair.b, lazy.weight

    assert_same_in_both(run)


def test_a_sparse_parameter_and_a_gradient_of_another_dtype():
    sparse, narrow = torch.eye(2).to_sparse().requires_grad_(), torch.ones(2, requires_grad=True)
    narrow.grad_dtype = torch.float64
    sparse.grad, narrow.grad = sparse.detach().clone(), torch.ones(2, dtype=torch.float64)
    for param in (sparse, narrow):
        optim.SGD([param], lr=0.25).step()
    assert (sparse.to_dense().tolist(), narrow.tolist()) == ([[0.75, 0], [0, 0.75]], [0.75] * 2)


def test_a_dtype_that_cannot_be_trained_is_refused_once_it_has_a_gradient():
    good, bad = torch.ones(1), torch.ones(1).to(torch.float8_e4m3fn)
    optimizer = optim.Adagrad([good, bad])
    good.grad, bad.grad = good.clone(), bad.clone()
    with pytest.raises(TypeError, match=r"Adagrad: .* got torch\.float8_e4m3fn"):
        optimizer.step()
    assert good == 1


@each_optimizer
def test_differentiable_steps(name):
    def run(library):
        start, slope, lr = inputs = [
            torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in (3, 3, ())
        ]
        param = start.clone()
        optimizer = getattr(library, name)([param], lr=lr, weight_decay=0.1, differentiable=True)
        param.grad = slope * start
        optimizer.step()
        # torch corrects Adam's bias in float32.
        return [x.float() for x in (param, *torch.autograd.grad(param.square().sum(), inputs))]

    if name != "Adagrad":  # torch's cannot differentiate by the rate
        assert_same_in_both(run)

    def two_sparse_steps(start, rows, lr):
        param = start.clone()
        optimizer = getattr(optim, name)([param], lr=lr, **OPTIONS[name], differentiable=True)
        for scale in (1, 3):
            grad = torch.sparse_coo_tensor([[1, 1]], rows * scale, (2, 2), check_invariants=True)
            param.grad = grad
            optimizer.step()
        return param

    inputs = [torch.rand(s, dtype=torch.float64, requires_grad=True) for s in ((2, 2), (2, 2), ())]
    assert torch.autograd.gradcheck(two_sparse_steps, inputs)


@each_optimizer
def test_a_schedule_may_round_the_rate_below_zero(name):
    def run(library):
        param = torch.ones(1, requires_grad=True)
        optimizer = getattr(library, name)([param], lr=1e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.3, 0.0, total_iters=3)
        for _ in range(5):
            param.grad = torch.ones(1)
            optimizer.step()
            schedule.step()
        assert optimizer.param_groups[0]["lr"] < 0
        optimizer.load_state_dict(optimizer.state_dict())
        return param

    assert_same_in_both(run)


@pytest.mark.parametrize(("saved", "loading"), [("Adam", "AdamW"), ("AdamW", "Adam")])
def test_the_state_of_the_other_adam(saved, loading):
    def run(library):
        param = torch.ones(2, requires_grad=True)
        optimizer = getattr(library, loading)([param])
        other = getattr(torch.optim, saved)([param], 0.1, weight_decay=0.5)
        optimizer.load_state_dict(other.state_dict())
        param.grad = torch.full((2,), 0.1)
        optimizer.step()
        return param

    assert_same_in_both(run)


def test_adagrad_shares_its_sums():
    optimizer = optim.Adagrad([param := torch.ones(2)])
    optimizer.share_memory()
    param.grad = torch.ones(2)
    optimizer.step()
    assert optimizer.state[param]["sum"].is_shared()


@pytest.mark.integration
@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="names Linux's loopback")
def test_dtensor_parameters():
    for found in succeeded(launch(2, wrapped.with_each_optimizer)):
        assert "each row must lie whole in one shard" in found.pop("refusal")
        assert len(found) == 6
        for name, (sharded, alone) in found.items():
            assert_close(sharded, alone, msg=lambda text, name=name: f"{name}: {text}")

"""`accelerate` never breaks a model that worked."""

import abc
import copy
import logging
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import padless
from padless import Ragged, accelerate, undo_accelerate

X, IDS = torch.randn(5, 2, 4), torch.tensor([[1, 2, 3], [4, 0, 2]])


class Wrapper(abc.ABC, nn.RNNBase):
    """The shape of pytorch-forecasting's layers."""

    def forward(self, x, hx=None):
        return super().forward(x * 2, hx)


class Doubled(Wrapper, nn.LSTM):
    pass


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


@pytest.mark.filterwarnings("error:accelerate")
@pytest.mark.parametrize(("kind", "sizes", "x"), [(Doubled, (4, 3), X), (Scaled, (5, 3), IDS)])
def test_a_subclass_keeps_its_methods_and_gains_the_kernels(kind, sizes, x):
    layer = kind(*sizes)
    expected = layer(x)
    accelerate(accelerate(layer))
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, kind)
        assert_close(each(x), expected)
        ragged = Ragged.from_list(list(x))
        assert isinstance(each(ragged)[0] if kind is Doubled else each(ragged), Ragged)
    assert type(layer)(*sizes).state_dict().keys() == layer.state_dict().keys()
    assert type(undo_accelerate(layer)) is kind


class OwnForgetBias(nn.LSTM):
    forget_bias = 1.0


class WeightDrop(nn.GRU):
    def forward(self, x):
        self._flat_weights = [weight * 0.5 for weight in self.parameters()]
        return super().forward(x)


class OwnForward(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids]


def with_attribute(name, value):
    layer = nn.GRU(4, 4)
    setattr(layer, name, value)
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (OwnForgetBias(4, 4), "attribute 'forget_bias'"),
        (with_attribute("reset_after", False), "attribute 'reset_after'"),
        (with_attribute("forward", print), "forward has been replaced"),
        (WeightDrop(4, 4), "_flat_weights"),
        (OwnForward(4, 4), "does not call super"),
    ],
)
def test_a_layer_that_might_change_is_left_with_the_reason(layer, reason):
    kind = type(layer)
    with pytest.warns(RuntimeWarning, match=rf"inner \({kind.__name__}\) is left, as .*{reason}"):
        accelerate(nn.ModuleDict({"inner": layer}))
    assert type(layer) is kind


def test_it_is_limited_to_some_kinds_reported_and_undone(caplog, capsys):
    normed = nn.utils.parametrizations.weight_norm(nn.GRU(4, 4), "weight_hh_l0")
    model = nn.ModuleList([nn.Embedding(5, 4), normed, padless.nn.LSTM(4, 4), nn.Linear(4, 4)])
    expected = normed(X)
    with caplog.at_level(logging.INFO, "padless"):
        accelerate(model, only=[nn.GRU], verbose=True)
    lines = ["0 (Embedding): left, as it is not among `only`", "1 (GRU): swapped"]
    assert capsys.readouterr().out.splitlines() == lines
    assert caplog.messages == [f"accelerate: {line}" for line in lines]
    assert type(model[0]) is nn.Embedding and isinstance(normed, padless.nn.GRU)

    undo_accelerate(model)
    assert isinstance(normed, nn.GRU) and type(model[2]) is padless.nn.LSTM
    assert_close(normed(X), expected, rtol=0, atol=0)


@pytest.mark.parametrize("only", ["LSTM", [nn.Linear], [padless.nn.LSTM], 3], ids=str)
def test_a_kind_that_cannot_be_swapped_is_refused(only):
    with pytest.raises(TypeError, match=r"only must list some of torch\.nn\.LSTM"):
        accelerate(nn.LSTM(4, 4), only=only)


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.add(func)
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize(("kind", "x"), [(nn.LSTM, X), (nn.GRUCell, X[0])])
@pytest.mark.parametrize("where", ["input", "weight"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_tensor_subclass_sees_torchs_own_function(kind, x, where, mode):
    layer, Logged.seen = accelerate(kind(4, 4)), set()
    if where == "weight":
        name, weight = next(layer.named_parameters())
        setattr(layer, name, nn.Parameter(weight.detach().as_subclass(Logged)))
    with mode():
        layer(x.as_subclass(Logged) if where == "input" else x)
    assert Logged.seen & {torch.lstm, torch.gru_cell}


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", ["accelerate", "opacus"])
def test_opacus_treats_the_layers_as_torchs(first):
    import opacus

    validator = opacus.validators.ModuleValidator
    recurrent = accelerate(nn.Sequential(nn.LSTM(4, 4)))
    assert validator.validate(recurrent)
    assert_close(validator.fix(recurrent)(X)[0], recurrent(X)[0])

    plain = nn.Embedding(5, 4)
    layer = copy.deepcopy(plain)
    opacus.GradSampleModule(plain)(IDS).square().sum().backward()
    steps = (accelerate, opacus.GradSampleModule)
    inner, outer = steps if first == "accelerate" else steps[::-1]
    outer(inner(layer))(IDS).square().sum().backward()
    assert_close(layer.weight.grad_sample, plain.weight.grad_sample)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell", "Embedding"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_own_samples_and_errors(name, dtype, training):
    from torch.testing._internal.common_modules import module_db

    (entry,) = (each for each in module_db if each.module_cls is getattr(nn, name))
    settings = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
    samples = entry.module_inputs_func(entry, **settings)
    assert samples
    for sample in samples:
        made, given = sample.constructor_input, sample.forward_input
        theirs = entry.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
        found = []
        for layer in (accelerate(copy.deepcopy(theirs)), theirs):
            results = torch.utils._pytree.tree_leaves(layer(*given.args, **given.kwargs))
            loss = sum(each.square().sum() for each in results if each.is_floating_point())
            found.append((results, torch.autograd.grad(loss, list(layer.parameters()))))
        assert_close(*found, rtol=1e-4, atol=1e-4)

    errors = entry.module_error_inputs_func
    for sample in errors(entry, **settings) if errors else ():
        made, given = (
            sample.module_error_input.constructor_input,
            sample.module_error_input.forward_input,
        )
        with pytest.raises((ValueError, TypeError, RuntimeError, IndexError)):
            accelerate(entry.module_cls(*made.args, **made.kwargs))(*given.args, **given.kwargs)

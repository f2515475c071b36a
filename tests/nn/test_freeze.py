"""What `freeze` does to any model, whichever layers it holds."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import padless
from padless import freeze
from padless._backend import native


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.gru = nn.Embedding(50, 8), nn.GRU(8, 8)
        self.dropout, self.head = nn.Dropout(), nn.Linear(8, 50)
        self.head.weight = self.items.weight

    def forward(self, ids):
        h, self.state = self.gru(self.items(ids))
        return self.head(self.dropout(h))


class Layer(nn.Linear):
    """Takes part in freezing as padless's own layers do."""

    def _frozen(self, dtype):
        replacement = nn.Identity()
        replacement.dtype = dtype
        return replacement


def ids():
    return torch.arange(12).view(4, 3)


def reloaded(model):
    torch.save(model, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def test_the_copy_is_apart_from_a_model_in_the_middle_of_training():
    model = Model()
    model.optimizer = torch.optim.Adam(model.parameters())
    model(ids()).sum().backward()
    with torch.inference_mode():
        frozen = freeze(model)
    assert model.training and type(model.gru) is nn.GRU and model.head.weight.grad is not None
    assert frozen.optimizer is None and frozen.head.weight is frozen.items.weight
    assert not any(p.requires_grad or p.is_inference() for p in frozen.parameters())
    assert all(p.grad is None for p in frozen.parameters())
    expected = model.eval()(ids())
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_close(frozen(ids()), expected)
    assert not frozen(ids()).requires_grad


@pytest.mark.parametrize("again", [lambda model: model, copy.deepcopy, reloaded, freeze])
def test_it_refuses_training(again):
    frozen = again(freeze(Model()))
    for attempt in (frozen.train, frozen.dropout.train, frozen.requires_grad_):
        with pytest.raises(RuntimeError, match="is frozen for inference, and cannot be trained"):
            attempt()
    assert frozen.eval() is frozen.train(False) is frozen.requires_grad_(False) is frozen
    assert not any(module.training for module in frozen.modules())


def test_dropping_it_frees_its_tables_at_once():
    frozen = freeze(nn.Sequential(nn.Embedding(5, 4)))
    table = weakref.ref(frozen[0].weight)
    gc.disable()
    try:
        del frozen
        assert table() is None
    finally:
        gc.enable()


def test_a_layer_is_replaced_once_and_keeps_its_hooks():
    layer = Layer(2, 2)
    layer.register_forward_pre_hook(lambda _, a, k: ((a[0] + 1,), k), with_kwargs=True)
    layer.register_forward_hook(lambda _, __, out: out * 3)
    frozen = freeze(nn.Sequential(layer, nn.Sequential(layer)), torch.int8)
    assert frozen[0] is frozen[1][0] and frozen[0].dtype is torch.int8
    assert frozen(torch.zeros(2)).tolist() == [12, 12]
    assert type(freeze(layer)) is nn.Identity


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "compute",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_computed_weights_are_computed_once(compute):
    model = Model()
    model.head = nn.Linear(8, 50)
    for layer, name in ((model.gru, "weight_hh_l0"), (model.items, "weight")):
        compute(layer, name)
    model(ids())
    frozen = reloaded(freeze(model))
    assert [name for name, _ in frozen.items.named_parameters()] == ["weight"]
    assert_close(frozen(ids()), model.eval()(ids()))


def test_wrappers_are_left_out():
    model = Model().eval()
    expected = model(ids())
    wrapped = nn.DataParallel(model.head).cpu()  # with one GPU, it moves its module there
    model.head = torch.compile(wrapped, backend="eager")
    model.forward = torch.compile(model.forward, backend="eager")
    frozen = freeze(torch.compile(model, backend="eager"))
    model.items.weight.detach().zero_()
    assert type(frozen) is Model and type(frozen.head) is nn.Linear
    assert_close(frozen(ids()), expected)


def test_dtype_keeps_or_converts():
    model = Model().double()
    assert freeze(model)(ids()).dtype == torch.float64
    assert freeze(model, torch.float32)(ids()).dtype == torch.float32


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"None, torch.float32 or torch.int8, got torch.float16"):
        freeze(Model(), torch.float16)
    with pytest.raises(TypeError, match="got 'int8'"):
        freeze(Model(), "int8")
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module.*got function"):
        freeze(padless.pool)
    with pytest.raises(ValueError, match=r"LazyLinear.weight is not initialized"):
        freeze(nn.LazyLinear(3))
    model = nn.Sequential(Layer(2, 2))
    model[0].bias.detach()[1] = torch.inf
    with pytest.raises(ValueError, match=r"int8 needs finite weights, but 0.bias holds inf"):
        freeze(model, torch.int8)


@pytest.mark.usefixtures("cpu_kernels")
def test_a_transformer_takes_its_shortcut_without_no_grad(monkeypatch):
    layer = padless.nn.TransformerEncoderLayer(8, 2, 8).eval()
    calls, kernel = [], native().short_layer
    monkeypatch.setattr(native(), "short_layer", lambda *args: calls.append(kernel(*args)))
    frozen, x = freeze(layer), padless.Ragged.from_lengths(torch.randn(5, 8), [2, 3])
    assert_close(frozen(x).values, layer(x).values)
    x.values.requires_grad_()
    assert frozen(x).values.requires_grad and len(calls) == 1

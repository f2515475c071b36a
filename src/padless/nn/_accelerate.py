"""Turning a model's torch.nn layers into padless's."""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from padless.nn._embedding import Embedding, EmbeddingBag
from padless.nn._recurrent import GRU, LSTM
from padless.nn._recurrent_cells import GRUCell, LSTMCell

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.Embedding: Embedding,
    nn.EmbeddingBag: EmbeddingBag,
}


def accelerate(model: Model) -> Model:
    """Swap the recurrent and embedding layers of `model` for padless's, in place, and return it.

    Only a layer's class changes, so its Parameters, hooks, mode and state-dict keys stay, and an
    existing optimizer keeps working. Subclasses, and layers whose `forward` has been replaced, are
    left alone. Afterwards `isinstance(layer, torch.nn.LSTM)` is false, as it is for the GRU and
    the cells: test for `torch.nn.RNNBase` or `RNNCellBase` instead.

    Example:
        >>> accelerate(nn.ModuleList([nn.LSTM(4, 4)]))[0].__class__ is LSTM
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}.")
    for layer in model.modules():
        replacement = _REPLACEMENTS.get(parametrize.type_before_parametrizations(layer))
        if replacement is None or "forward" in vars(layer):
            continue
        if parametrize.is_parametrized(layer):
            # torch keeps a parametrized layer's properties on a subclass made for that layer.
            replacement = type(type(layer).__name__, (replacement,), dict(vars(type(layer))))
        layer.__class__ = replacement
    return model

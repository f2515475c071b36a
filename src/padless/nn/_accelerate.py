"""Turning a model's torch.nn layers into padless's, and back."""

import functools
import logging
import sys
import warnings
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from padless.nn._embedding import Embedding, EmbeddingBag
from padless.nn._module import ORIGINAL
from padless.nn._recurrent import GRU, LSTM, RNN
from padless.nn._recurrent_cells import GRUCell, LSTMCell, RNNCell

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNNCell: RNNCell,
    nn.Embedding: Embedding,
    nn.EmbeddingBag: EmbeddingBag,
}
# torch's `forward` goes through these, and padless's does not.
_BYPASSED = {
    "_flat_weights",
    "_update_flat_weights",
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "permute_hidden",
}


def accelerate(
    model: Model, *, only: Collection[type[nn.Module]] | None = None, verbose: bool = False
) -> Model:
    """Swap the recurrent and embedding layers of `model` for padless's, in place, and return it.

    Only a layer's class changes, so its Parameters, hooks, mode and state-dict keys stay, and an
    existing optimizer keeps working. A subclass keeps its own methods, and its `super().forward`
    becomes padless's. A layer that cannot safely be swapped is left, with a warning that says why.

    Afterwards `isinstance(layer, torch.nn.LSTM)` is false for a plain LSTM, as it is for the GRU
    and the cells: test for `torch.nn.RNNBase` or `RNNCellBase` instead.

    Args:
        only: The kinds of layer to swap, such as `[torch.nn.LSTM]`. By default, all.
        verbose: Print what happened to each layer. The logger `padless` always gets it, as INFO.

    Example:
        >>> model = accelerate(nn.Sequential(nn.LSTM(4, 4)), verbose=True)
        0 (LSTM): swapped
    """
    kinds = _chosen_kinds(only)
    for name, layer in _layers("accelerate", model):
        own: Any = parametrize.type_before_parametrizations(layer)
        kind = next((each for each in own.__mro__ if each in _REPLACEMENTS), None)
        if kind is None or issubclass(own, _REPLACEMENTS[kind]):
            continue
        label = f"{name or 'the model'} ({own.__name__})"
        outcome = "left, as it is not among `only`"
        if kind in kinds and (problem := _problem(layer, own, kind)):
            outcome = f"left, as {problem}"
            warnings.warn(f"accelerate: {label} is {outcome}.", RuntimeWarning, stacklevel=2)
        elif kind in kinds:
            _set_class(layer, _REPLACEMENTS[kind] if own is kind else _for_subclass(own, kind))
            vars(layer)[ORIGINAL], outcome = own, "swapped"
        logging.getLogger("padless").info("accelerate: %s: %s", label, outcome)
        if verbose:
            print(f"{label}: {outcome}")
    _register_with_opacus()
    return model


def undo_accelerate(model: Model) -> Model:
    """Give back to each layer that `accelerate` swapped the class that it had, and return `model`.

    Do this before a tool that finds layers by their exact class, such as `torch.ao.quantization`.

    Example:
        >>> type(undo_accelerate(accelerate(nn.LSTM(4, 4)))) is nn.LSTM
        True
    """
    for _, layer in _layers("undo_accelerate", model):
        if (original := vars(layer).pop(ORIGINAL, None)) is not None:
            _set_class(layer, original)
    return model


def forget_original_class(layer: nn.Module) -> None:
    """For a layer that can no longer become torch's."""
    vars(layer).pop(ORIGINAL, None)


def _layers(op: str, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, got {type(model).__name__}.")
    return model.named_modules()


def _chosen_kinds(only: Any) -> Collection[type]:
    if only is None:
        return _REPLACEMENTS
    kinds = [only] if isinstance(only, type) else only
    listed = isinstance(kinds, (list, tuple, set, frozenset))
    if not listed or not all(isinstance(kind, type) and kind in _REPLACEMENTS for kind in kinds):
        names = ", ".join(f"torch.nn.{kind.__name__}" for kind in _REPLACEMENTS)
        raise TypeError(f"accelerate: only must list some of {names}; got {only!r}.")
    return kinds


def _problem(layer: nn.Module, own: type, kind: type) -> str | None:
    """Why padless's layer might not do what this one does."""
    if "forward" in vars(layer):
        return "its forward has been replaced"
    # A `forget_bias` of the user's own, say, would be taken for our option.
    ours = set(dir(_REPLACEMENTS[kind])) - set(dir(kind))
    if taken := sorted(name for name in ours if name[:2] != "__" and hasattr(layer, name)):
        return f"it has an attribute {taken[0]!r}, to which padless gives another meaning"
    added = [each for each in own.__mro__ if each not in kind.__mro__]
    methods = [(name, member) for each in added for name, member in vars(each).items()]
    for name, member in methods:
        names = getattr(getattr(member, "__wrapped__", member), "__code__", None)
        mentioned = {name, *(names.co_names if names else ())}
        if name == "forward" and "super" not in mentioned:
            return "its own forward does not call super().forward"
        if name != "__init__" and (used := sorted(mentioned & _BYPASSED)):
            return f"it changes or uses {used[0]}, which padless's forward does not"
    try:
        own is kind or _for_subclass(own, kind)
    except TypeError as error:
        return f"its class cannot be extended ({error})"
    return None


def _set_class(layer: nn.Module, new: type) -> None:
    if parametrize.is_parametrized(layer):
        # torch keeps a parametrized layer's properties on a subclass made for that layer.
        new = type(type(layer).__name__, (new,), dict(vars(type(layer))))
    layer.__class__ = new


@functools.cache
def _for_subclass(own: type, kind: type) -> type:
    """A subclass of `own` in whose method order padless's layer comes just before torch's."""
    between = type(kind.__name__, (_REPLACEMENTS[kind], kind), {"__init__": kind.__init__})  # type: ignore[misc]

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name, which leads to `own`.
        return _new_layer, (own, kind), layer.__getstate__()

    members = {"__module__": own.__module__, "__doc__": own.__doc__, "__reduce_ex__": reduce}
    return type(own)(own.__name__, (own, between), members)


def _new_layer(own: type, kind: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_for_subclass(own, kind))


def _register_with_opacus() -> None:
    """Opacus finds layers by exact class: have it treat each of ours as it does torch's."""
    if (opacus := sys.modules.get("opacus")) is None:
        return
    validator = opacus.validators.ModuleValidator
    for by_class in (opacus.GradSampleModule.GRAD_SAMPLERS, validator.VALIDATORS, validator.FIXERS):
        by_class.update({ours: by_class[k] for k, ours in _REPLACEMENTS.items() if k in by_class})

"""Modules from Keras's recurrent layers, of which only `get_config` and `get_weights` are used."""

import warnings
from typing import Any

import torch
from torch import Tensor

from padless.compat.tensorflow import _arguments, _layouts
from padless.compat.tensorflow._layouts import IFCO, Order
from padless.compat.tensorflow._loaders import build
from padless.nn import GRU, LSTM

_UPDATE_FIRST = (1, 0, 2)  # Keras orders a GRU's gates z, r, n


def lstm_from_keras(layer: Any) -> LSTM:
    """A batch-first LSTM, in eval mode, with a copy of a Keras layer's weights.

    Args:
        layer: A built `LSTM`, or a `Bidirectional` of one. Settings that padless cannot express are
            refused. It may also be the list from `get_weights()`, which is taken to come from a
            layer with Keras's default settings.

    Example:
        >>> lstm_from_keras([torch.zeros(8, 64), torch.zeros(16, 64), torch.zeros(64)])
        LSTM(8, 16, batch_first=True)
    """
    op = "lstm_from_keras"
    weights, config = _read(op, layer)
    directions = _directions(op, weights, IFCO, two_biases=False)
    return build(LSTM, directions, **_options(op, config)).eval()


def gru_from_keras(layer: Any, *, reset_after: bool | None = None) -> GRU:
    """`lstm_from_keras` for a GRU.

    Args:
        reset_after: The layer's setting. It is needed only with a list of weights that has no
            biases, whose shape would tell.
    """
    op = "gru_from_keras"
    weights, config = _read(op, layer)
    found = config.get("reset_after")
    if found is None and len(weights) % 3 == 0:
        found = _arguments.as_tensor(op, "bias", weights[2]).dim() == 2
    if found is None and reset_after is None:
        raise ValueError(
            f"{op}: weights without biases do not tell where the reset gate acts. "
            "Pass the layer's reset_after, which in Keras defaults to True."
        )
    if found is not None and reset_after is not None and found != reset_after:
        raise ValueError(f"{op}: reset_after is {reset_after}, but the layer has {found}.")
    reset_after = bool(found or reset_after)
    directions = _directions(op, weights, _UPDATE_FIRST, two_biases=reset_after)
    return build(GRU, directions, reset_after=reset_after, **_options(op, config)).eval()


def _read(op: str, layer: Any) -> tuple[list[Any], dict[str, Any]]:
    """The weights, and the settings of the forward direction."""
    if isinstance(layer, (list, tuple)):
        weights, config = list(layer), {}
    elif hasattr(layer, "get_weights") and hasattr(layer, "get_config"):
        weights, config = layer.get_weights(), _checked_config(op, layer)
    else:
        raise TypeError(
            f"{op}: layer must be a Keras layer or a list of its weights, "
            f"got {type(layer).__name__}."
        )
    if len(weights) not in (2, 3, 4, 6):
        raise ValueError(
            f"{op}: expected a kernel, a recurrent kernel and perhaps a bias for each "
            f"direction, got {len(weights)} weights. A layer has none until it is built."
        )
    return weights, config


def _checked_config(op: str, layer: Any) -> dict[str, Any]:
    both = hasattr(layer, "forward_layer")
    config = (layer.forward_layer if both else layer).get_config()
    if "recurrent_activation" not in config:
        raise TypeError(
            f"{op}: layer must be an LSTM, a GRU or a Bidirectional of one, "
            f"got {type(layer).__name__}."
        )
    usual = {"activation": "tanh", "recurrent_activation": "sigmoid", "stateful": False}
    _require(op, "the layer", config, {**usual, "go_backwards": False})
    if both:
        _require(op, "the layer", layer.get_config(), {"merge_mode": "concat"})
        shared = ("units", "use_bias", "reset_after", "recurrent_dropout")
        mirrored = {**usual, **{key: config.get(key) for key in shared}}
        _require(op, "the backward layer", layer.backward_layer.get_config(), mirrored)
    return config


def _require(op: str, what: str, config: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if config.get(key, value) != value:
            raise ValueError(
                f"{op}: {what} has {key}={config[key]!r}, but padless can only express {value!r}."
            )


def _options(op: str, config: dict[str, Any]) -> dict[str, Any]:
    if config.get("dropout"):
        warnings.warn(
            f"{op}: dropout={config['dropout']} on the input is not carried over. "
            "Inference is the same; to train, put a Dropout before the module.",
            stacklevel=3,
        )
    return {
        "batch_first": not config.get("time_major", False),
        "recurrent_dropout": config.get("recurrent_dropout", 0.0),
    }


def _directions(op: str, weights: list[Any], order: Order, two_biases: bool) -> list[list[Tensor]]:
    """Each direction's weights, as a `Layer` holds them."""
    own = ["kernel", "recurrent_kernel", "bias"][: 3 if len(weights) % 3 == 0 else 2]
    prefixes = ["", "backward "][: len(weights) // len(own)]
    names = [prefix + name for prefix in prefixes for name in own]
    given = _arguments.as_tensors(op, dict(zip(names, weights, strict=True)))
    inputs = _arguments.sizes_of(op, "kernel", given["kernel"], "inputs", "gates")[0]
    hidden = _arguments.sizes_of(op, own[1], given[own[1]], "hidden", "gates")[0]
    width = len(order) * hidden
    if given[own[1]].shape[1] != width:
        raise ValueError(
            f"{op}: recurrent_kernel must have shape [hidden, {len(order)} * hidden], "
            f"got {list(given[own[1]].shape)}. Is it another kind of layer?"
        )
    shapes = {
        "kernel": (inputs, width),
        "recurrent_kernel": (hidden, width),
        "bias": (2, width) if two_biases else (width,),
    }
    directions = []
    for prefix in prefixes:
        _arguments.check_shapes(op, given, {prefix + k: v for k, v in shapes.items()}, own[1])
        on_input, on_state, *bias = (_layouts.reorder(given[prefix + k], order, -1) for k in own)
        if bias:
            bias = list(bias[0]) if two_biases else [bias[0], torch.zeros_like(bias[0])]
        directions.append([on_input.T, on_state.T, *bias])
    return directions

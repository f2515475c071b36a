"""Modules from the weights of TensorFlow's block ops."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from padless.compat.tensorflow import _arguments, _layouts
from padless.compat.tensorflow._arguments import Array
from padless.compat.tensorflow._layouts import ICFO, IFCO, PEEPHOLES, Order
from padless.nn import GRU, LSTM

Module = TypeVar("Module", LSTM, GRU)

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "weight_peephole")


def lstm_from_block(
    w: Array,
    b: Array,
    *,
    wci: Array | None = None,
    wcf: Array | None = None,
    wco: Array | None = None,
    forget_bias: float | None = 1.0,
    cell_clip: float | None = 3.0,
    batch_first: bool = False,
) -> LSTM:
    """An LSTM whose every step is `block_lstm`'s or `lstm_block_cell`'s, with copied weights.

    The arguments and their defaults are the op's. Give all three peepholes if it was called with
    `use_peephole=True`, and otherwise none.

    Example:
        >>> import torch
        >>> lstm_from_block(torch.zeros(8 + 16, 64), torch.zeros(64))
        LSTM(8, 16, cell_clip=3.0, forget_bias=1.0)
    """
    op = "lstm_from_block"
    options = _arguments.lstm_options(op, forget_bias, cell_clip)
    return _lstm(op, w, b, (wci, wcf, wco), ICFO, batch_first, *options)


def lstm_from_blockv2(
    w: Array,
    b: Array,
    *,
    wci: Array | None = None,
    wcf: Array | None = None,
    wco: Array | None = None,
    cell_clip: float | None = 0.0,
    batch_first: bool = False,
) -> LSTM:
    """`lstm_from_block` for the weights of `block_lstmv2`."""
    op = "lstm_from_blockv2"
    options = _arguments.lstm_options(op, 0.0, 0.0 if cell_clip is None else cell_clip)
    return _lstm(op, w, b, (wci, wcf, wco), IFCO, batch_first, *options)


def gru_from_block(
    w_ru: Array, w_c: Array, b_ru: Array, b_c: Array, *, batch_first: bool = False
) -> GRU:
    """A GRU whose every step is `gru_block_cell`, with a copy of the weights."""
    op = "gru_from_block"
    given = _arguments.as_tensors(op, {"w_c": w_c, "w_ru": w_ru, "b_ru": b_ru, "b_c": b_c})
    shapes = _layouts.gru_shapes(*_sizes(op, "w_c", given["w_c"], gates=1))
    _arguments.check_shapes(op, given, shapes, "w_c")
    return build(GRU, [_layouts.gru_weights(given)], batch_first=batch_first, reset_after=False)


def build(
    kind: type[Module], directions: Sequence[Sequence[Tensor | None]], **options: Any
) -> Module:
    """A module of one layer, holding a copy of each direction's weights in `Weights`' order."""
    on_input, on_state, *rest = [weight for weight in directions[0] if weight is not None]
    options.update(bias=bool(rest), bidirectional=len(directions) == 2, dtype=on_input.dtype)
    # On the meta device, the initial weights draw nothing from the caller's random stream.
    module = kind(on_input.shape[1], on_state.shape[1], device="meta", **options)
    module.to_empty(device=on_input.device).load_state_dict(
        {
            f"{name}_l0{suffix}": weight
            for suffix, weights in zip(("", "_reverse"), directions, strict=False)
            for name, weight in zip(_PARAMETERS, weights, strict=False)
            if weight is not None
        }
    )
    return module


def _lstm(
    op: str,
    w: Array,
    b: Array,
    peepholes: Sequence[Array | None],
    order: Order,
    batch_first: bool,
    cell_clip: float,
    forget_bias: float,
) -> LSTM:
    named = {name: row for name, row in zip(PEEPHOLES, peepholes, strict=True) if row is not None}
    if 0 < len(named) < 3:
        raise ValueError(f"{op}: give all of wci, wcf and wco or none, got only {list(named)}.")
    given = _arguments.as_tensors(op, {"w": w, "b": b, **named})
    shapes = _layouts.lstm_shapes(*_sizes(op, "w", given["w"], gates=4))
    _arguments.check_shapes(op, given, shapes, "w")
    return build(
        LSTM,
        [_layouts.lstm_weights(given, order, bool(named))],
        batch_first=batch_first,
        peephole=bool(named),
        cell_clip=cell_clip or None,
        forget_bias=forget_bias,
    )


def _sizes(op: str, name: str, w: Tensor, gates: int) -> tuple[int, int]:
    """The input and hidden sizes of a stacked weight."""
    if w.dim() != 2 or w.shape[1] % gates or not 0 < w.shape[1] // gates < w.shape[0]:
        columns = "hidden" if gates == 1 else f"{gates} * hidden"
        raise ValueError(
            f"{op}: {name} must have shape [inputs + hidden, {columns}], got {list(w.shape)}."
        )
    hidden = w.shape[1] // gates
    return w.shape[0] - hidden, hidden

"""The six LSTM ops. `T` steps, `B` sequences, `I` inputs, `H` hidden units."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from padless.compat.tensorflow import _arguments, _layouts
from padless.compat.tensorflow._arguments import Array
from padless.compat.tensorflow._layouts import ICFO, IFCO, Order
from padless.ops.recurrent import KEEP_GATES, Gradients, Layer, Upstream, layer_gradients, run_layer


class LSTMOutputs(NamedTuple):
    i: Tensor  # the input gate
    cs: Tensor  # the cell, after any clip
    f: Tensor  # the forget gate
    o: Tensor  # the output gate
    ci: Tensor  # the cell's input
    co: Tensor  # tanh(cs)
    h: Tensor


class BlockLSTMGradients(NamedTuple):
    x_grad: Tensor
    cs_prev_grad: Tensor
    h_prev_grad: Tensor
    w_grad: Tensor
    wci_grad: Tensor
    wcf_grad: Tensor
    wco_grad: Tensor
    b_grad: Tensor


class LSTMCellGradients(NamedTuple):
    cs_prev_grad: Tensor
    dicfo: Tensor
    wci_grad: Tensor
    wcf_grad: Tensor
    wco_grad: Tensor


_INPUTS = ("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")
_PER_STEP = ("cs_grad", "h_grad", *LSTMOutputs._fields)


def block_lstm(
    seq_len_max: int | Array,
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    w: Array,
    wci: Array,
    wcf: Array,
    wco: Array,
    b: Array,
    forget_bias: float | None = 1.0,
    cell_clip: float | None = 3.0,
    use_peephole: bool | None = False,
    name: str | None = None,
) -> LSTMOutputs:
    """Run an LSTM over a time-major batch, with the gates' columns in the order i, c, f, o.

    Args:
        seq_len_max: How many steps to run, from 0 to `T`. Every output is zero beyond them.
        x: `[T, B, I]`.
        cs_prev: The initial cell, `[B, H]`.
        h_prev: The initial state, `[B, H]`.
        w: `[I + H, 4H]`, the input's rows first.
        wci: The input gate's peephole, `[H]`. Like `wcf` and `wco`, it is required even if unused.
        b: `[4H]`.
        forget_bias: Added to the forget gate.
        cell_clip: Clamp the cell to `[-cell_clip, cell_clip]`, unless this is 0 or less.
        name: Ignored.

    Returns:
        `i, cs, f, o, ci, co, h`, each `[T, B, H]` and differentiable.

    Example:
        >>> x, c, h, p = torch.zeros(3, 1, 1), torch.ones(1, 1), torch.zeros(1, 1), torch.zeros(1)
        >>> out = block_lstm(2, x, c, h, torch.zeros(2, 4), p, p, p, torch.zeros(4), forget_bias=0)
        >>> out.cs.flatten()
        tensor([0.5000, 0.2500, 0.0000])
    """
    op = "block_lstm"
    given = _read(op, (x, cs_prev, h_prev, w, wci, wcf, wco, b))
    options = _arguments.lstm_options(op, forget_bias, cell_clip)
    layer = _layer(given, _steps(op, seq_len_max, given), ICFO, use_peephole, *options)
    return _forward(layer, given["x"].shape[0])


def block_lstmv2(
    seq_len_max: int | Array,
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    w: Array,
    wci: Array,
    wcf: Array,
    wco: Array,
    b: Array,
    cell_clip: float | None = 0.0,
    use_peephole: bool | None = False,
    name: str | None = None,
) -> LSTMOutputs:
    """`block_lstm` with the gates in the order i, f, c, o, no forget bias and no default clip."""
    op = "block_lstmv2"
    given = _read(op, (x, cs_prev, h_prev, w, wci, wcf, wco, b))
    options = _arguments.lstm_options(op, 0.0, 0.0 if cell_clip is None else cell_clip)
    layer = _layer(given, _steps(op, seq_len_max, given), IFCO, use_peephole, *options)
    return _forward(layer, given["x"].shape[0])


def lstm_block_cell(
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    w: Array,
    wci: Array,
    wcf: Array,
    wco: Array,
    b: Array,
    forget_bias: float | None = 1.0,
    cell_clip: float | None = 3.0,
    use_peephole: bool | None = False,
    name: str | None = None,
) -> LSTMOutputs:
    """One step of `block_lstm`: `x` is `[B, I]`, and each output is `[B, H]`."""
    op = "lstm_block_cell"
    given = _read(op, (x, cs_prev, h_prev, w, wci, wcf, wco, b), one_step=True)
    options = _arguments.lstm_options(op, forget_bias, cell_clip)
    outputs = _forward(_layer(given, 1, ICFO, use_peephole, *options), 1)
    return LSTMOutputs(*[output.squeeze(0) for output in outputs])


def block_lstm_grad(
    seq_len_max: int | Array,
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    w: Array,
    wci: Array,
    wcf: Array,
    wco: Array,
    b: Array,
    i: Array,
    cs: Array,
    f: Array,
    o: Array,
    ci: Array,
    co: Array,
    h: Array,
    cs_grad: Array,
    h_grad: Array,
    use_peephole: bool,
    name: str | None = None,
) -> BlockLSTMGradients:
    """The gradients of `block_lstm`, from its inputs, its outputs and those of `cs` and `h`.

    As in TensorFlow, they pass a clipped cell as if it had not been clipped. Autograd through
    `block_lstm` gives the true derivative.

    Returns:
        `x_grad, cs_prev_grad, h_prev_grad, w_grad, wci_grad, wcf_grad, wco_grad, b_grad`.
    """
    inputs = (x, cs_prev, h_prev, w, wci, wcf, wco, b, cs_grad, h_grad, i, cs, f, o, ci, co, h)
    return _block_gradients("block_lstm_grad", seq_len_max, inputs, ICFO, use_peephole)


def block_lstm_grad_v2(
    seq_len_max: int | Array,
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    w: Array,
    wci: Array,
    wcf: Array,
    wco: Array,
    b: Array,
    i: Array,
    cs: Array,
    f: Array,
    o: Array,
    ci: Array,
    co: Array,
    h: Array,
    cs_grad: Array,
    h_grad: Array,
    use_peephole: bool,
    name: str | None = None,
) -> BlockLSTMGradients:
    """`block_lstm_grad` for `block_lstmv2`."""
    inputs = (x, cs_prev, h_prev, w, wci, wcf, wco, b, cs_grad, h_grad, i, cs, f, o, ci, co, h)
    return _block_gradients("block_lstm_grad_v2", seq_len_max, inputs, IFCO, use_peephole)


def lstm_block_cell_grad(
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    w: Array,
    wci: Array,
    wcf: Array,
    wco: Array,
    b: Array,
    i: Array,
    cs: Array,
    f: Array,
    o: Array,
    ci: Array,
    co: Array,
    cs_grad: Array,
    h_grad: Array,
    use_peephole: bool,
    name: str | None = None,
) -> LSTMCellGradients:
    """The gradients of `lstm_block_cell`, which pass a clipped cell as `block_lstm_grad`'s do.

    Returns:
        `cs_prev_grad, dicfo, wci_grad, wcf_grad, wco_grad`. `dicfo`, `[B, 4H]`, is the gradient of
        `[x, h_prev] @ w + b`, from which those of the other inputs follow.
    """
    inputs = (x, cs_prev, h_prev, w, wci, wcf, wco, b, cs_grad, h_grad, i, cs, f, o, ci, co)
    given = _read("lstm_block_cell_grad", inputs, one_step=True)
    layer = _layer(given, 1, ICFO, use_peephole)
    found = layer_gradients(
        layer, _saved(given, 1)._replace(of_weights=bool(use_peephole), of_gates=True)
    )
    assert found.c0 is not None and found.gates is not None
    dicfo = _layouts.reorder(found.gates[0], ICFO, dim=1)
    return LSTMCellGradients(found.c0[0], dicfo, *_peephole_gradients(found, use_peephole))


def _read(op: str, inputs: tuple[Array, ...], one_step: bool = False) -> dict[str, Tensor]:
    """The checked `inputs` by name. Those of one step get a time axis."""
    given = _arguments.as_tensors(op, dict(zip(_INPUTS + _PER_STEP, inputs, strict=False)))
    axes = ("batch", "inputs") if one_step else ("steps", "batch", "inputs")
    *rows, width = _arguments.sizes_of(op, "x", given["x"], *axes)
    hidden = _arguments.sizes_of(op, "cs_prev", given["cs_prev"], "batch", "hidden")[1]
    shapes = {
        **dict.fromkeys(("cs_prev", "h_prev"), (rows[-1], hidden)),
        **_layouts.lstm_shapes(width, hidden),
        **dict.fromkeys(_PER_STEP, (*rows, hidden)),
    }
    _arguments.check_shapes(op, given, shapes, "x", "cs_prev")
    if one_step:
        given.update({name: given[name][None] for name in ("x", *_PER_STEP) if name in given})
    return given


def _steps(op: str, seq_len_max: int | Array, given: Mapping[str, Tensor]) -> int:
    steps, most = _arguments.as_integer(op, "seq_len_max", seq_len_max), given["x"].shape[0]
    if not 0 <= steps <= most:
        raise ValueError(f"{op}: seq_len_max must be from 0 to x's {most} steps, got {steps}.")
    return steps


def _layer(
    given: Mapping[str, Tensor],
    steps: int,
    order: Order,
    peephole: bool | None,
    cell_clip: float = 0.0,
    forget_bias: float = 0.0,
) -> Layer:
    x, h0, c0 = given["x"], given["h_prev"][None], given["cs_prev"][None]
    x = x if steps == x.shape[0] else x[:steps]  # even a whole slice copies its gradient
    weights = _layouts.lstm_weights(given, order, bool(peephole))
    _, batch, hidden = h0.shape
    layer = Layer("lstm", x, [weights], "time_major", batch, hidden, h0=h0, c0=c0, keep=KEEP_GATES)
    return layer._replace(cell_clip=cell_clip, forget_bias=forget_bias)


def _forward(layer: Layer, steps: int) -> LSTMOutputs:
    result = run_layer(layer)
    assert result.states is not None and result.gates is not None
    h, cs, gates = (_extend(part, steps) for part in (result.output, result.states, result.gates))
    i, f, ci, o = _layouts.blocks(gates, 4)
    cs = cs.to(h.dtype)
    return LSTMOutputs(i, cs, f, o, ci, cs.tanh(), h)


def _block_gradients(
    op: str, seq_len_max: int | Array, inputs: tuple[Array, ...], order: Order, peephole: bool
) -> BlockLSTMGradients:
    given = _read(op, inputs)
    steps = _steps(op, seq_len_max, given)
    layer = _layer(given, steps, order, peephole)
    found = layer_gradients(layer, _saved(given, steps)._replace(of_x=True, of_weights=True))
    assert found.x is not None and found.c0 is not None
    (w,) = found.weights
    assert w.input_bias is not None
    return BlockLSTMGradients(
        _extend(found.x, given["x"].shape[0]),
        found.c0[0],
        found.h0[0],
        _layouts.reorder(torch.cat([w.input.T, w.hidden.T]), order, dim=1),
        *_peephole_gradients(found, peephole),
        _layouts.reorder(w.input_bias, order),
    )


def _saved(given: Mapping[str, Tensor], steps: int) -> Upstream:
    """What `layer_gradients` takes. It works out `co` and `h` again from these."""
    gates = _layouts.side_by_side([given[name][:steps] for name in ("i", "f", "ci", "o")])
    h_grad, cs_grad = given["h_grad"][:steps], given["cs_grad"][:steps]
    return Upstream(given["cs"][:steps], gates, output_grad=h_grad, states_grad=cs_grad)


def _peephole_gradients(found: Gradients, peephole: bool) -> tuple[Tensor, Tensor, Tensor]:
    h0, weights = found.h0, found.weights
    rows = weights[0].peephole if peephole else None
    rows = h0.new_zeros(3, h0.shape[2]) if rows is None else rows
    return rows[0], rows[1], rows[2]


def _extend(values: Tensor, steps: int) -> Tensor:
    """`[steps, B, ...]`, with zeros after the steps that were run."""
    missing = steps - values.shape[0]
    return torch.constant_pad_nd(values, (0, 0, 0, 0, 0, missing)) if missing else values

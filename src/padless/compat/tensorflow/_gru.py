"""The two GRU ops. `B` sequences, `I` inputs, `H` hidden units."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from padless.compat.tensorflow import _arguments, _layouts
from padless.compat.tensorflow._arguments import Array
from padless.ops.recurrent import KEEP_GATES, Layer, Upstream, layer_gradients, run_layer


class GRUOutputs(NamedTuple):
    r: Tensor  # the reset gate
    u: Tensor  # the update gate
    c: Tensor  # the candidate
    h: Tensor


class GRUGradients(NamedTuple):
    d_x: Tensor
    d_h_prev: Tensor
    d_c_bar: Tensor
    d_r_bar_u_bar: Tensor


_INPUTS = ("x", "h_prev", "w_ru", "w_c", "b_ru", "b_c")
_PER_STEP = ("r", "u", "c", "d_h")


def gru_block_cell(
    x: Array,
    h_prev: Array,
    w_ru: Array,
    w_c: Array,
    b_ru: Array,
    b_c: Array,
    name: str | None = None,
) -> GRUOutputs:
    """One step of a GRU whose reset gate scales the state before the product.

    Args:
        x: `[B, I]`.
        h_prev: `[B, H]`.
        w_ru: `[I + H, 2H]`: the input's rows first, and the reset gate's columns first.
        w_c: `[I + H, H]`.
        b_ru: `[2H]`.
        b_c: `[H]`.
        name: Ignored.

    Returns:
        `r, u, c, h`, each `[B, H]` and differentiable.

    Example:
        >>> x, w, b = torch.zeros(1, 1), torch.zeros(2, 3), torch.tensor([0.0, 0.0, 1.0])
        >>> gru_block_cell(x, x, w[:, :2], w[:, 2:], b[:2], b[2:]).h
        tensor([[0.3808]])
    """
    given = _read("gru_block_cell", (x, h_prev, w_ru, w_c, b_ru, b_c))
    result = run_layer(_layer(given))
    assert result.gates is not None
    r, u, c = _layouts.blocks(result.gates.squeeze(0), 3)
    return GRUOutputs(r, u, c, result.output.squeeze(0))


def gru_block_cell_grad(
    x: Array,
    h_prev: Array,
    w_ru: Array,
    w_c: Array,
    b_ru: Array,
    b_c: Array,
    r: Array,
    u: Array,
    c: Array,
    d_h: Array,
    name: str | None = None,
) -> GRUGradients:
    """The gradients of `gru_block_cell`, from its inputs, its gates and the gradient of `h`.

    Returns:
        `d_x, d_h_prev, d_c_bar, d_r_bar_u_bar`. The last two, `[B, H]` and `[B, 2H]`, are those of
        the pre-activations, from which the weights' gradients follow.
    """
    given = _read("gru_block_cell_grad", (x, h_prev, w_ru, w_c, b_ru, b_c, r, u, c, d_h))
    gates = _layouts.side_by_side([given["r"], given["u"], given["c"]])
    h = torch.lerp(given["c"], given["h_prev"], given["u"])
    saved = (h[None], gates[None], given["d_h"][None])
    found = layer_gradients(_layer(given), Upstream(*saved, of_x=True, of_gates=True))
    assert found.x is not None and found.gates is not None
    of_r_and_u, of_c = found.gates[0].split([2 * h.shape[1], h.shape[1]], dim=1)
    return GRUGradients(found.x[0], found.h0[0], of_c, of_r_and_u)


def _read(op: str, inputs: tuple[Array, ...]) -> dict[str, Tensor]:
    given = _arguments.as_tensors(op, dict(zip(_INPUTS + _PER_STEP, inputs, strict=False)))
    batch, width = _arguments.sizes_of(op, "x", given["x"], "batch", "inputs")
    hidden = _arguments.sizes_of(op, "h_prev", given["h_prev"], "batch", "hidden")[1]
    states = dict.fromkeys(("h_prev", *_PER_STEP), (batch, hidden))
    shapes = {**states, **_layouts.gru_shapes(width, hidden)}
    _arguments.check_shapes(op, given, shapes, "x", "h_prev")
    return given


def _layer(given: Mapping[str, Tensor]) -> Layer:
    x, weights, h0 = given["x"][None], _layouts.gru_weights(given), given["h_prev"][None]
    _, batch, hidden = h0.shape
    return Layer(
        "gru_reset_before", x, [weights], "time_major", batch, hidden, h0=h0, keep=KEEP_GATES
    )

"""The description of one recurrent layer's work, which every back end takes.

Dimensions: `B` sequences, `D` directions, `I` inputs, `H` hidden units, `G` gates (4 for the LSTM,
3 for the GRUs). `*rows` is `[N]`, `[T, B]` or `[B, T]`, by layout.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["ragged", "packed", "time_major", "batch_first"]
Cell = Literal["lstm", "gru", "gru_reset_before"]

# How much forward keeps beyond the output and the final state. Each level includes the last.
KEEP_NOTHING, KEEP_STATES, KEEP_GATES = range(3)

GATES = {"lstm": 4, "gru": 3, "gru_reset_before": 3}
SAVED_GATES = {"lstm": 4, "gru": 4, "gru_reset_before": 3}


class Weights(NamedTuple):
    """One direction's weights, laid out as torch.nn's are."""

    input: Tensor  # [G * H, I]
    hidden: Tensor  # [G * H, H]
    input_bias: Tensor | None  # [G * H]
    hidden_bias: Tensor | None  # [G * H]
    peephole: Tensor | None  # [3, H], in the order i, f, o


class Layer(NamedTuple):
    x: Tensor  # [*rows, I]; rows of padding may hold anything
    weights: list[Tensor]  # the fields of each direction's Weights that are not None
    h0: Tensor | None  # [D, B, H]; zeros if None
    c0: Tensor | None
    # Ragged: offsets [B + 1]. Packed: batch sizes [T], on the CPU, with sequences numbered longest
    # first. Padded: lengths [B], or None if every row is full. Always int64.
    index: Tensor | None  # type: ignore[assignment]  # hides tuple.index
    resets: Tensor | None  # [*rows] bool: no state passes between this step and the one before
    masks: Tensor | None  # [D, B, H]: scales the state that enters the recurrent product
    layout: Layout
    batch: int
    longest: int  # the longest length if the host knows it, or else -1
    cell: Cell
    directions: int = 1
    cell_clip: float = 0.0  # 0 for none
    forget_bias: float = 0.0

    @property
    def hidden(self) -> int:
        return self.weights[1].shape[1]

    def weights_of(self, direction: int) -> Weights:
        count = len(self.weights) // self.directions
        own = self.weights[direction * count : (direction + 1) * count]
        input_bias, hidden_bias = own[2:4] if count >= 4 else (None, None)
        return Weights(own[0], own[1], input_bias, hidden_bias, own[-1] if count % 2 else None)


LAYER_SCHEMA = (
    "Tensor x, Tensor[] weights, Tensor? h0, Tensor? c0, Tensor? index, Tensor? resets, "
    "Tensor? masks, str layout, SymInt batch, SymInt longest, str cell, int directions, "
    "float cell_clip, float forget_bias"
)


class Result(NamedTuple):
    output: Tensor  # [*rows, D * H]; zero in the padding
    h: Tensor  # [D, B, H]: the final state, or the initial one for an empty sequence
    c: Tensor | None  # [D, B, H], for the LSTM
    # [*rows, D * H] float32: the LSTM's c after any clip, or the GRU's h; zero in the padding.
    # With these and the gates, backward does not need the output, so users may write to that.
    states: Tensor | None
    # [*rows, D * SAVED_GATES * H], after their activations; undefined in the padding.
    # LSTM: i, f, g, o. GRU: r, z, n, and with the reset after the product, W_hn h + b_hn.
    gates: Tensor | None


class Gradients(NamedTuple):
    """What backward gives. Those that were not asked for are None."""

    x: Tensor | None  # zero in the padding
    weights: list[Tensor] | None
    h0: Tensor  # [D, B, H], also where the initial state was None
    c0: Tensor | None
    gates: Tensor | None  # [*rows, D * G * H]: of W_ih x + b_ih; zero in the padding


def empty_result(layer: Layer, keep: int) -> Result:
    x, cell, directions = layer.x, layer.cell, layer.directions
    rows, hidden = x.shape[:-1], layer.hidden
    width = directions * hidden
    return Result(
        x.new_empty(*rows, width),
        x.new_empty(directions, layer.batch, hidden),
        x.new_empty(directions, layer.batch, hidden) if cell == "lstm" else None,
        x.new_empty(*rows, width, dtype=torch.float32) if keep >= KEEP_STATES else None,
        x.new_empty(*rows, SAVED_GATES[cell] * width) if keep >= KEEP_GATES else None,
    )


def empty_gradients(layer: Layer, of_x: bool, of_weights: bool, of_gates: bool) -> Gradients:
    x = layer.x
    state = (layer.directions, layer.batch, layer.hidden)
    width = layer.directions * GATES[layer.cell] * layer.hidden
    return Gradients(
        x.new_empty(x.shape) if of_x else None,
        [x.new_empty(weight.shape) for weight in layer.weights] if of_weights else None,
        x.new_empty(state),
        x.new_empty(state) if layer.cell == "lstm" else None,
        x.new_empty(*x.shape[:-1], width) if of_gates else None,
    )

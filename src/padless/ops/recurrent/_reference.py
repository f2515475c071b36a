"""The definition of a recurrent layer, in plain PyTorch and linear in the number of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from padless._core.dtypes import wide_dtype, without_autocast
from padless.ops.recurrent._buffers import map_floats
from padless.ops.recurrent._layer import KEEP_GATES, KEEP_STATES, Layer, Result
from padless.ops.recurrent.cells import CELLS
from padless.ops.segments import LengthOrder, length_order


def forward(layer: Layer) -> Result:
    """The results are in at least float32, whatever the layer's dtype."""
    order = length_order(CELLS[layer.cell].op, layer.layout, layer.index, layer.batch, layer.x)
    dtype = wide_dtype(layer.x.dtype)
    wide = map_floats(lambda tensor: tensor.to(dtype), layer)
    with without_autocast(layer.x):
        return join_directions(wide, [_direction(wide, d, order) for d in range(layer.directions)])


def join_directions(layer: Layer, results: Sequence[Result]) -> Result:
    """From each direction's `[rows, width]` and `[B, width]` results."""

    def per_token(parts: list[Tensor | None]) -> Tensor | None:
        if parts[0] is None:
            return None
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)  # type: ignore[arg-type]
        return joined if layer.x.dim() == 2 else joined.unflatten(0, layer.x.shape[:-1])

    return Result(
        output=per_token([each.output for each in results]),  # type: ignore[arg-type]
        h=torch.stack([each.h for each in results]),
        c=torch.stack([each.c for each in results]) if CELLS[layer.cell].has_c else None,  # type: ignore[misc]
        states=per_token([each.states for each in results]),
        gates=per_token([each.gates for each in results]),
    )


def initial_state(layer: Layer, direction: int, order: Tensor) -> tuple[Tensor, Tensor]:
    """`h`, and `c` or else `h` again, with the sequences in this order."""

    def ordered(state: Tensor | None, width: int) -> Tensor:
        return layer.x.new_zeros(layer.batch, width) if state is None else state[direction][order]

    h = ordered(layer.h0, layer.proj_size or layer.hidden)
    return h, ordered(layer.c0, layer.hidden) if CELLS[layer.cell].has_c else h


def _direction(layer: Layer, direction: int, by_length: LengthOrder) -> Result:
    w, step, x = layer.weights[direction], CELLS[layer.cell].step, layer.x.flatten(0, -2)
    order = by_length.order.to(x.device)
    rows, flags = _visit(layer, by_length, reverse=direction == 1)
    h, state = initial_state(layer, direction, order)
    mask = None if layer.masks is None else layer.masks[direction][order]
    # A last, empty step ends the longest sequences, and ties even a batch with no tokens to the
    # weights, whose gradients are then zero instead of missing.
    active = [*by_length.batch_sizes.tolist(), 0]
    inputs = linear(x[rows], w.input, w.input_bias).split(active)
    resets = None if flags is None else flags.split(active)

    finished, outputs, states, gates = [], [], [], []
    for t, count in enumerate(active):
        if count < h.shape[0]:
            finished.append((h[count:], state[count:]))
            h, state = h[:count], state[:count]
        if resets is not None:
            h, state = h.masked_fill(resets[t], 0), state.masked_fill(resets[t], 0)
        seen = h if mask is None else h * mask[:count]
        h, state, step_gates = step(inputs[t], seen, state, w, layer)
        if w.projection is not None:
            h = linear(h, w.projection)
        outputs.append(h)
        states.append(state)
        if layer.kept >= KEEP_GATES:
            gates.append(torch.cat(step_gates, dim=1))

    def in_place(steps: list[Tensor]) -> Tensor:
        tokens = torch.cat(steps)
        return tokens.new_zeros(x.shape[0], tokens.shape[1]).index_put((rows,), tokens)

    finished.append((h, state))
    rank = order.argsort()
    h, state = (torch.cat(parts[::-1])[rank] for parts in zip(*finished, strict=True))
    return Result(
        output=in_place(outputs),
        h=h,
        c=state,
        states=in_place(states) if layer.kept >= KEEP_STATES else None,
        gates=in_place(gates) if layer.kept >= KEEP_GATES else None,
    )


def _visit(layer: Layer, order: LengthOrder, reverse: bool) -> tuple[Tensor, Tensor | None]:
    """The row of each token, step by step, and `[N, 1]`: whether the state is zeroed before it."""
    device, (step, rank) = layer.x.device, order.tokens()
    rows = order.rows(step, rank, reverse).to(device)
    if layer.resets is None:
        return rows, None
    if not reverse:
        return rows, layer.resets.flatten()[rows, None]
    # A flag cuts between its token and the one before, so in reverse it is the previous step's.
    previous = order.rows((step - 1).clamp(min=0), rank, reverse).to(device)
    return rows, (layer.resets.flatten()[previous] & (step > 0).to(device))[:, None]

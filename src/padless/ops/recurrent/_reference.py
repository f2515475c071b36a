"""The definition of a recurrent layer, in plain PyTorch and linear in the number of tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from padless.ops.recurrent._cells import STEPS
from padless.ops.recurrent._layer import KEEP_GATES, KEEP_STATES, Layer, Result
from padless.ragged._checks import checked_offsets, offsets_from_lengths


class _Visit(NamedTuple):
    """The order in which one direction visits the tokens: step by step, longest sequence first."""

    order: Tensor  # [B] the sequences, longest first
    active: list[int]  # how many of them reach each step
    rows: Tensor  # [N] where each token lies
    cuts: Tensor | None  # [N, 1] whether the state is zeroed before it


def forward(layer: Layer, keep: int, projections: Sequence[Tensor] = ()) -> Result:
    """Run `layer`. `projections` holds each direction's `weight_hr`, for an LSTM that has them."""
    rows = layer.x.shape[:-1]
    fields = zip(
        *(
            _direction(layer, direction, keep, projections[direction] if projections else None)
            for direction in range(layer.directions)
        ),
        strict=True,
    )
    outputs, hs, cs, states, gates = fields

    def per_token(parts: tuple[Tensor, ...]) -> Tensor:
        joined = torch.cat(parts, dim=1)
        return joined.reshape(*rows, joined.shape[1])

    return Result(
        per_token(outputs),
        torch.stack(hs),
        torch.stack(cs) if layer.cell == "lstm" else None,
        per_token(states) if keep >= KEEP_STATES else None,
        per_token(gates) if keep >= KEEP_GATES else None,
    )


def _direction(layer: Layer, direction: int, keep: int, projection: Tensor | None) -> Result:
    w, step, visit = layer.weights_of(direction), STEPS[layer.cell], _visit(layer, direction == 1)
    x = layer.x.flatten(0, -2)

    def initial(state: Tensor | None, width: int) -> Tensor:
        return x.new_zeros(layer.batch, width) if state is None else state[direction][visit.order]

    h = initial(layer.h0, layer.hidden)
    state = initial(layer.c0, w.hidden.shape[0] // 4) if layer.cell == "lstm" else h
    mask = None if layer.masks is None else layer.masks[direction][visit.order]
    # A last step with nobody in it retires the longest sequences, and ties even a batch with no
    # tokens to the weights, whose gradients are then zero instead of missing.
    active = [*visit.active, 0]
    inputs = linear(x[visit.rows], w.input, w.input_bias).split(active)
    cuts = None if visit.cuts is None else visit.cuts.split(active)

    finished, outputs, states, gates = [], [], [], []
    for t, count in enumerate(active):
        if count < h.shape[0]:
            finished.append((h[count:], state[count:]))
            h, state = h[:count], state[:count]
        if cuts is not None:
            h, state = h.masked_fill(cuts[t], 0), state.masked_fill(cuts[t], 0)
        seen = h if mask is None else h * mask[:count]
        h, state, step_gates = step(inputs[t], seen, state, w, layer)
        if projection is not None:
            h = linear(h, projection)
        outputs.append(h)
        states.append(state)
        if keep >= KEEP_GATES:
            gates.append(torch.cat(step_gates, dim=1))

    def in_place(steps: list[Tensor]) -> Tensor:
        tokens = torch.cat(steps)
        return tokens.new_zeros(x.shape[0], tokens.shape[1]).index_put((visit.rows,), tokens)

    finished.append((h, state))
    rank = visit.order.argsort()
    h, state = (torch.cat(parts[::-1])[rank] for parts in zip(*finished, strict=True))
    return Result(
        in_place(outputs),
        h,
        state,
        in_place(states) if keep >= KEEP_STATES else None,
        in_place(gates) if keep >= KEEP_GATES else None,
    )


def _visit(layer: Layer, reverse: bool) -> _Visit:
    starts, lengths, steps = _positions(layer)
    lengths, order = lengths.sort(descending=True, stable=True)
    active = _count_above(lengths, 0)
    time = torch.repeat_interleave(active)
    rank = torch.arange(len(time), device="cpu") - (active.cumsum(0) - active)[time]
    start, position = starts[order][rank], lengths[rank] - 1 - time if reverse else time
    rows = start + steps[position]

    device, cuts = layer.x.device, None
    if layer.resets is not None and reverse:
        # A flag cuts between its step and the one before, which this direction reaches next.
        later = start + steps[torch.where(time > 0, position + 1, position)]
        cuts = (layer.resets.flatten()[later.to(device)] & (time > 0).to(device))[:, None]
    elif layer.resets is not None:
        cuts = layer.resets.flatten()[rows.to(device), None]
    return _Visit(order.to(device), active.tolist(), rows.to(device), cuts)


def _positions(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """`starts`, `lengths` and `steps`: token t of sequence b lies in row `starts[b] + steps[t]`."""
    op = "LSTM" if layer.cell == "lstm" else "GRU"
    index = None if layer.index is None else layer.index.cpu()
    sequences = torch.arange(layer.batch, device="cpu")
    rows = math.prod(layer.x.shape[:-1])
    if layer.layout == "ragged" and index is not None:
        checked_offsets(op, index, rows)
        return index[:-1], index.diff(), torch.arange(rows, device="cpu")
    if layer.layout == "packed" and index is not None:
        steps = packed_steps(op, index, layer.batch, rows)
        return sequences, _count_above(index, layer.batch), steps
    batch_first = layer.layout == "batch_first"
    width = layer.x.shape[1 if batch_first else 0]
    lengths = torch.full_like(sequences, width) if index is None else index
    offsets_from_lengths(op, lengths, width=width)
    steps = torch.arange(width, device="cpu")
    if batch_first:
        return sequences * width, lengths, steps
    return sequences, lengths, steps * layer.batch


def packed_steps(op: str, batch_sizes: Tensor, batch: int, rows: int) -> Tensor:
    """The row at which each step of a PackedSequence starts, once `batch_sizes` is checked."""
    steps, _ = offsets_from_lengths(f"{op}: batch_sizes", batch_sizes, total=rows, width=batch)
    if (batch_sizes.diff() > 0).any():
        raise ValueError(f"{op}: batch_sizes must not increase, got {batch_sizes.tolist()}.")
    return steps


def _count_above(values: Tensor, least: int) -> Tensor:
    """How many `values` are above 0, above 1, and so on: at least `least` counts."""
    return len(values) - values.bincount(minlength=least + 1).cumsum(0)[:-1]

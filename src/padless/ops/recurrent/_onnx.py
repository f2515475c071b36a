"""A recurrent layer as ONNX's LSTM, GRU or RNN, which take a padded `[T, B, I]` batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from padless import _torch
from padless._core.onnx import refuse
from padless.ops.recurrent._buffers import empty_result
from padless.ops.recurrent._layer import KEEP_NOTHING, KEEP_STATES, Layer, Result, Weights
from padless.ops.recurrent.cells import CELLS
from padless.ops.segments import count_rows, lengths_of, onnx, with_spare_row

# The padded input, the lengths, and a function that lays a `[T, B, width]` result out like `x`.
Grid = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]


def forward(layer: Layer) -> Result:
    op = CELLS[layer.cell].op
    if CELLS[layer.cell].onnx is None:
        refuse(op, f"the cell {layer.cell!r}")
    if layer.proj_size or layer.x.dtype == torch.float64:
        refuse(op, "proj_size" if layer.proj_size else "float64")
    if layer.cell_clip:
        refuse(op, "cell_clip", "ONNX's own clip bounds the gates' inputs, not the cell.")
    if layer.resets is not None:
        refuse(op, "resets", "Make each part between resets a sequence of its own.")
    if layer.masks is not None:
        refuse(op, "recurrent_dropout in training", "Call model.eval().")
    if layer.keep != KEEP_NOTHING:
        refuse(op, "return_cells" if layer.keep == KEEP_STATES else "returning the gates")

    x, lengths, restore = _GRIDS[layer.layout](op, layer)
    output, *final = _run(layer, x, lengths)
    # What the op keeps for its backward pass is never read, and leaves no trace in the graph.
    unread = empty_result(layer)
    return Result(restore(output), *final)._replace(states=unread.states, gates=unread.gates)


def _run(layer: Layer, x: Tensor, lengths: Tensor) -> list[Tensor]:
    """The `[T, B, D * H]` output, undefined in the padding, and the final states."""
    directions, hidden, cell = layer.directions, layer.hidden, CELLS[layer.cell]
    operator: Any = cell.onnx
    parts = zip(*(_weights(layer, w) for w in layer.weights), strict=True)
    w, r, bias, peephole = (None if part[0] is None else torch.stack(part) for part in parts)
    initial = [layer.h0, layer.c0] if cell.has_c else [layer.h0]

    # ONNX does not define a length of 0, and ONNX Runtime crashes on a batch of no sequences.
    steps, batch, _ = x.shape
    more_steps, more_rows = _one_if_zero(steps, x.device), _one_if_zero(batch, x.device)
    inputs = [
        pad(x, (0, 0, 0, more_rows, 0, more_steps)),
        w,
        r,
        bias,
        pad(lengths, (0, more_rows)).clamp(min=1).int(),
        *(None if state is None else pad(state, (0, 0, 0, more_rows)) for state in initial),
    ]
    attributes: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "bidirectional" if directions == 2 else "forward",
        **operator.attributes,
    }
    if operator.activation:
        attributes["activations"] = [operator.activation] * directions
    if operator.peephole_order:
        inputs.append(peephole)

    state = (directions, batch + more_rows, hidden)
    shapes = [(steps + more_steps, *state), *[state] * len(initial)]
    output, *final = torch.onnx.ops.symbolic_multi_out(
        operator.name, inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
    )
    output = output[:steps, :, :batch]
    final = [
        torch.where(lengths[:, None] == 0, 0 if first is None else first, last[:, :batch])
        for first, last in zip(initial, final, strict=True)
    ]
    return [torch.cat([output[:, d] for d in range(directions)], dim=2), *final]


def _one_if_zero(size: int, device: torch.device) -> int:
    """Worked out from a tensor, since the tracer may have assumed that the size is positive."""
    return _size(1 - torch.ones(size, dtype=torch.int64, device=device).sum().clamp(max=1))


def _size(scalar: Tensor) -> int:
    size: Any = scalar.item()
    _torch.check(size >= 0)
    return size


def _weights(layer: Layer, w: Weights) -> tuple[Any, ...]:
    """One direction's W, R, B and P."""
    hidden, cell = layer.hidden, CELLS[layer.cell]
    operator: Any = cell.onnx
    gates = operator.gate_order

    def ordered(weight: Tensor, order: tuple[int, ...] = gates) -> Tensor:
        return torch.cat([weight[at * hidden : (at + 1) * hidden] for at in order])

    bias = None
    if w.input_bias is not None and w.hidden_bias is not None:
        bias = torch.cat([ordered(w.input_bias), ordered(w.hidden_bias)])
    if layer.forget_bias:
        extra, at = w.input.new_full((hidden,), layer.forget_bias), gates.index(cell.forget_gate)
        extra = pad(extra, (at * hidden, (2 * cell.gates - 1 - at) * hidden))
        bias = extra if bias is None else bias + extra
    peephole = (
        None if w.peephole is None else ordered(w.peephole.flatten(), operator.peephole_order)
    )
    return ordered(w.input), ordered(w.hidden), bias, peephole


def _ragged(op: str, layer: Layer) -> Grid:
    assert layer.index is not None
    offsets = onnx.checked_offsets(op, layer.index, layer.x.shape[0])
    lengths = lengths_of(offsets)
    time = torch.arange(_size(pad(lengths, (1, 0)).max()), device=offsets.device)[:, None]
    row, step = _coordinates(offsets, layer.x.shape[0])
    x = _gather(layer.x, offsets[:-1] + time, time < lengths)
    return x, lengths, lambda y: y.flatten(0, 1).index_select(0, step * layer.batch + row)


def _packed(op: str, layer: Layer) -> Grid:
    assert layer.index is not None
    sizes = layer.index.to(layer.x.device)
    starts = onnx.offsets_from_lengths(op, sizes, layer.x.shape[0], layer.batch)
    rank = torch.arange(layer.batch, device=sizes.device)
    real = rank < sizes[:, None]
    step, row = _coordinates(starts, layer.x.shape[0])
    x = _gather(layer.x, starts[:-1, None] + rank, real)
    return (
        x,
        real.long().sum(0),
        lambda y: y.flatten(0, 1).index_select(0, step * layer.batch + row),
    )


def _padded(op: str, layer: Layer) -> Grid:
    def transposed(x: Tensor) -> Tensor:
        return x.transpose(0, 1) if layer.layout == "batch_first" else x

    x = transposed(layer.x)
    steps = x.shape[0]
    if layer.index is None:
        return x, x.new_full((layer.batch,), steps, dtype=torch.int64), transposed
    lengths = onnx.checked_lengths(layer.index, steps)
    real = (torch.arange(steps, device=x.device)[:, None] < lengths)[..., None]
    return x, lengths, lambda y: transposed(torch.where(real, y, 0))


_GRIDS = {"ragged": _ragged, "packed": _packed, "time_major": _padded, "batch_first": _padded}


def _coordinates(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    runs = count_rows(offsets, total)
    return runs, torch.arange(total, device=offsets.device) - offsets.index_select(0, runs)


def _gather(x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
    return torch.embedding(with_spare_row(x), torch.where(real, positions, x.shape[0]))

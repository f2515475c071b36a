"""A recurrent layer from torch's own kernels: cuDNN, MIOpen, MPS or oneDNN.

A dense or packed batch goes straight to them. Any other is sorted by length and run as a few dense
chunks of time, each with the sequences that reach it. That pads less than buckets do and takes
fewer steps, and it avoids torch's packed kernels, whose backward pass is quadratic on a CPU and
which are cuDNN's slowest. An option that torch lacks takes the reference's loop.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from padless._core.dtypes import wide_dtype, without_autocast
from padless.ops import segments
from padless.ops.recurrent import _reference
from padless.ops.recurrent._buffers import map_floats
from padless.ops.recurrent._layer import KEEP_NOTHING, Layer, Result, Weights
from padless.ops.recurrent.cells import CELLS

# cuDNN says this when it copies weights that padless has cast or extended. A user cannot help it.
warnings.filterwarnings("ignore", "RNN module weights are not part of", module=__name__)

# What one more call costs, as the operations that the device does in that time, and as the tokens
# whose products take as long as the call's own passes over the weights.
_CALL_OPERATIONS = {"cpu": 1e7, "other": 6e9}
_CALL_TOKENS = 48


def has_kernel(layer: Layer) -> bool:
    """Whether torch has this cell with all of these options."""
    return (
        CELLS[layer.cell].torch is not None
        and layer.keep == KEEP_NOTHING
        and layer.resets is None
        and layer.masks is None
        and layer.weights[0].peephole is None
        and not layer.cell_clip
    )


def takes_as_it_is(layer: Layer) -> bool:
    """Whether torch's kernel also reads this layout."""
    return (layer.index is None or layer.layout == "packed") and has_kernel(layer)


def forward(layer: Layer) -> Result:
    if not has_kernel(layer) or layer.kept != KEEP_NOTHING or layer.x.numel() == 0:
        result = _reference.forward(layer)
    elif takes_as_it_is(layer):
        return run_stack(layer)
    else:
        result = _in_chunks(layer)
    dtype = layer.x.dtype
    rounded = Result(*[part if part is None else part.to(dtype) for part in result])  # type: ignore[arg-type]
    return rounded._replace(states=result.states)


def run_stack(layer: Layer, deeper: Sequence[list[Weights]] = (), dropout: float = 0.0) -> Result:
    """One call for a layer that torch `takes_as_it_is`, and for the `deeper` ones on top of it."""
    x, cell = layer.x, CELLS[layer.cell]
    count = (1 + len(deeper)) * len(layer.weights)
    state = [_dense_state(layer.h0, x, count, layer.batch, layer.proj_size or layer.hidden)]
    if cell.has_c:
        state.append(_dense_state(layer.c0, x, count, layer.batch, layer.hidden))
    if layer.index is not None:
        segments.check_batch_sizes(cell.op, layer.index, layer.batch, x.shape[0])
    stack = [[_with_forget_bias(layer, w) for w in each] for each in (layer.weights, *deeper)]
    return Result(
        *_call(layer, x, state, stack, dropout, layer.index, layer.layout == "batch_first")
    )


def _dense_state(state: Tensor | None, x: Tensor, *shape: int) -> Tensor:
    return x.new_zeros(shape) if state is None else state.contiguous()


def _call(
    layer: Layer,
    x: Tensor,
    state: list[Tensor],
    stack: list[list[Weights]],
    dropout: float = 0.0,
    batch_sizes: Tensor | None = None,
    batch_first: bool = False,
) -> tuple[Tensor, ...]:
    """The output, `h`, and `c` if there is one."""
    kernels: Any = CELLS[layer.cell].torch
    flat = [weight for each in stack for w in each for weight in w if weight is not None]
    biased = stack[0][0].input_bias is not None
    # cuDNN has a backward pass only in training mode.
    options = (flat, biased, len(stack), dropout, dropout > 0 or torch.is_grad_enabled())
    hx, both = state if len(state) == 2 else state[0], len(stack[0]) == 2
    with without_autocast(x):
        if batch_sizes is None:
            return kernels.layer(x, hx, *options, both, batch_first)
        return kernels.layer(x, batch_sizes, hx, *options, both)


def _with_forget_bias(layer: Layer, w: Weights) -> Weights:
    gate = CELLS[layer.cell].forget_gate
    if not layer.forget_bias or gate is None:
        return w
    extra = w.input.new_zeros(w.input.shape[0])
    extra[gate * layer.hidden : (gate + 1) * layer.hidden] = layer.forget_bias
    if w.input_bias is None:
        return w._replace(input_bias=extra, hidden_bias=torch.zeros_like(extra))
    return w._replace(input_bias=w.input_bias + extra)


class _Chunks:
    """A batch's tokens as dense, time-major chunks that lie end to end in one tensor of `total`."""

    def __init__(self, layer: Layer) -> None:
        x, cell = layer.x, CELLS[layer.cell]
        self.by_length = segments.length_order(cell.op, layer.layout, layer.index, layer.batch, x)
        per_token = 2 * cell.gates * layer.hidden * (x.shape[-1] + layer.hidden)
        call = _CALL_OPERATIONS["cpu" if x.is_cpu else "other"] / per_token + _CALL_TOKENS
        self.shapes = self.by_length.chunks(most_padding=call)
        steps, counts = torch.tensor(self.shapes, dtype=torch.int64, device="cpu").view(-1, 2).T
        self.starts = segments.running_sum(counts.repeat_interleave(steps))  # of each step
        self.total = int(self.starts[-1])
        self.step, self.rank = self.by_length.tokens()
        self.places = self.starts.index_select(0, self.step) + self.rank  # of each token

    def last_places(self) -> Tensor:
        """By rank, where each sequence that is not empty ends."""
        lengths = self.by_length.lengths[: self.shapes[0][1]]
        return self.starts.index_select(0, lengths - 1) + torch.arange(len(lengths), device="cpu")


def _in_chunks(layer: Layer) -> Result:
    chunks = _Chunks(layer)
    if not chunks.shapes:
        return _reference.forward(layer)
    if layer.x.is_cpu and layer.x.element_size() == 2:  # most CPUs have no 16-bit products
        layer = map_floats(lambda tensor: tensor.to(wide_dtype(tensor.dtype)), layer)
    results = [_direction(layer, d, chunks) for d in range(layer.directions)]
    return _reference.join_directions(layer, results)


def _direction(layer: Layer, direction: int, chunks: _Chunks) -> Result:
    """The reverse direction runs forward over reversed sequences, so padding always comes last."""
    x, w = layer.x.flatten(0, -2), _with_forget_bias(layer, layer.weights[direction])
    count, device = x.shape[0], x.device
    rows = chunks.by_length.rows(chunks.step, chunks.rank, reverse=direction == 1)
    if padded := rows.shape[0] < count:
        places, rows = chunks.places.to(device), rows.to(device)
        x = segments.gather_items(x, rows)
    else:
        places = torch.empty_like(rows).scatter_(0, rows, chunks.places).to(device)
    x = segments.scatter_items(x, places, chunks.total)
    if CELLS[layer.cell].has_c and chunks.total > places.shape[0]:
        x, w = _holding_c(layer, x, w, places)

    order = chunks.by_length.order.to(device)
    h0, c0 = _reference.initial_state(layer, direction, order)
    state, outputs, ended = [h0[None], c0[None]][: 1 + CELLS[layer.cell].has_c], [], []
    sizes = [steps * active for steps, active in chunks.shapes]
    for part, (steps, active) in zip(x.split(sizes), chunks.shapes, strict=True):
        ended.append(state[-1][0, active:])
        state = [each[:, :active] for each in state]
        output, *state = _call(layer, part.view(steps, active, -1), state, [[w]])
        outputs.append(output.flatten(0, 1))

    y, rank = torch.cat(outputs), segments.invert(order)
    output = segments.gather_items(y, places)
    last = segments.gather_items(y, chunks.last_places().to(device))
    return Result(
        output=segments.scatter_items(output, rows, count) if padded else output,
        h=torch.cat([last, h0[last.shape[0] :]]).index_select(0, rank),
        c=torch.cat([state[-1][0], *ended[::-1]]).index_select(0, rank),
    )


def _holding_c(layer: Layer, x: Tensor, w: Weights, places: Tensor) -> tuple[Tensor, Weights]:
    """Add an input that is 1 in the padding, and there saturates the gates so that `c` is kept.

    The kernels return `c` only for a chunk's last step, and not for each sequence's own.
    """
    kernels: Any = CELLS[layer.cell].torch
    huge = min(torch.finfo(x.dtype).max / 2, 1e18)
    flags = x.new_ones(x.shape[0], 1).index_fill_(0, places, 0)
    column = x.new_tensor(kernels.hold).repeat_interleave(layer.hidden)[:, None] * huge
    if not x.is_cpu:  # tensor cores need a multiple of 8
        flags, column = pad(flags, (0, 7)), pad(column, (0, 7))
    return torch.cat([x, flags], 1), w._replace(input=torch.cat([w.input, column], 1))

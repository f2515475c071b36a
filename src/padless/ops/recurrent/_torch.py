"""A recurrent layer from torch's own kernels: cuDNN, MIOpen, MPS or oneDNN.

A dense or packed batch goes straight to them. Any other is sorted by length and run as a few dense
chunks of time, each with the sequences that reach it, which pads less than buckets do and takes
fewer steps. It is packed only where that is faster, or alone exact. An option that torch lacks
takes the reference's loop.
"""

import warnings
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from padless import _torch as torch_names
from padless._core.define import needs_grad
from padless._core.dtypes import wide_dtype, without_autocast
from padless.ops import segments
from padless.ops.recurrent import _reference
from padless.ops.recurrent._buffers import map_floats
from padless.ops.recurrent._layer import KEEP_NOTHING, Layer, Result, Weights
from padless.ops.recurrent.cells import CELLS, TorchKernels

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
        return _whole(layer)
    else:
        result = _in_chunks(layer)
    dtype = layer.x.dtype
    rounded = Result(*[part if part is None else part.to(dtype) for part in result])  # type: ignore[arg-type]
    return rounded._replace(states=result.states)


def _whole(layer: Layer) -> Result:
    x, cell, outer = layer.x, CELLS[layer.cell], (layer.directions, layer.batch)
    state = [_dense_state(layer.h0, x, *outer, layer.proj_size or layer.hidden)]
    if cell.has_c:
        state.append(_dense_state(layer.c0, x, *outer, layer.hidden))
    if layer.index is not None:
        segments.check_batch_sizes(cell.op, layer.index, layer.batch, x.shape[0])
    weights = [_with_forget_bias(layer, w) for w in layer.weights]
    output, *final = _call(layer, x, state, weights, layer.index, layer.layout == "batch_first")
    return Result(writable(output), *final)


def writable(output: Tensor) -> Tensor:
    """torch's backward pass reads the output, and with any other back end users may write to it."""
    return output.clone() if output.requires_grad else output


def _dense_state(state: Tensor | None, x: Tensor, *shape: int) -> Tensor:
    return x.new_zeros(shape) if state is None else state.contiguous()


def _call(
    layer: Layer,
    x: Tensor,
    state: list[Tensor],
    weights: list[Weights],
    batch_sizes: Tensor | None = None,
    batch_first: bool = False,
) -> tuple[Tensor, ...]:
    """The output, `h`, and `c` if there is one."""
    kernels = cast(TorchKernels, CELLS[layer.cell].torch)
    flat = [weight for w in weights for weight in w if weight is not None]
    if weights[0].input_bias is None and x.is_cuda:
        # cuDNN always has biases. If the weights lie at the start of a larger buffer, as a module's
        # do, torch reads what follows them as those. With a copy it makes a zeroed buffer instead.
        flat[0] = flat[0].clone()
    # One layer and no dropout. cuDNN has a backward pass only in training mode.
    options = (flat, weights[0].input_bias is not None, 1, 0.0, torch.is_grad_enabled())
    hx, both = state if len(state) == 2 else state[0], len(weights) == 2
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
        self.packed = _packing_is_faster(layer) or _only_packed_is_exact(layer)
        self.shapes = self.by_length.chunks(most_padding=0 if self.packed else call)
        steps, counts = torch.tensor(self.shapes, dtype=torch.int64, device="cpu").view(-1, 2).T
        self.starts = segments.running_sum(counts.repeat_interleave(steps))  # of each step
        self.total = int(self.starts[-1])
        self.step, self.rank = self.by_length.tokens()
        self.places = self.starts.index_select(0, self.step) + self.rank  # of each token

    def last_places(self) -> Tensor:
        """By rank, where each sequence that is not empty ends."""
        lengths = self.by_length.lengths[: self.shapes[0][1]]
        return self.starts.index_select(0, lengths - 1) + torch.arange(len(lengths), device="cpu")


def _packing_is_faster(layer: Layer) -> bool:
    """Packed kernels are cuDNN's slowest. On a CPU, their backward pass is quadratic in the length,
    and oneDNN has none, so they win only at inference of what oneDNN lacks.
    """
    x, kernels = layer.x, cast(TorchKernels, CELLS[layer.cell].torch)
    onednn = kernels.onednn and x.dtype != torch.float64 and not layer.proj_size
    return x.is_cpu and not onednn and not needs_grad(x, layer.h0, layer.c0, *layer.weights[0])


def _only_packed_is_exact(layer: Layer) -> bool:
    """A narrow dense batch takes a cuDNN kernel that loses a digit of float32, which TF32 hides."""
    x, widest = layer.x, 384 if CELLS[layer.cell].gates == 1 else 192
    narrow = layer.hidden <= widest and not layer.proj_size
    at_risk = x.is_cuda and x.dtype == torch.float32 and narrow
    return at_risk and torch_names.rnn_precision() != "tf32"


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
    state = [h0[None], c0[None]] if CELLS[layer.cell].has_c else [h0[None]]
    y, state_parts = (_run_packed if chunks.packed else _run_dense)(layer, x, state, w, chunks)
    output, rank = segments.gather_items(y, places), segments.invert(order)
    last = segments.gather_items(y, chunks.last_places().to(device))
    return Result(
        output=segments.scatter_items(output, rows, count) if padded else output,
        h=torch.cat([last, h0[last.shape[0] :]]).index_select(0, rank),
        c=torch.cat(state_parts).index_select(0, rank),
    )


def _run_dense(
    layer: Layer, x: Tensor, state: list[Tensor], w: Weights, chunks: _Chunks
) -> tuple[Tensor, list[Tensor]]:
    """The output, laid out like `x`, and the last part of the final state by rank, in pieces."""
    outputs, ended = [], []
    sizes = [steps * active for steps, active in chunks.shapes]
    for part, (steps, active) in zip(x.split(sizes), chunks.shapes, strict=True):
        ended.append(state[-1][0, active:])
        state = [each[:, :active] for each in state]
        output, *state = _call(layer, part.view(steps, active, -1), state, [w])
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs), [state[-1][0], *ended[::-1]]


def _run_packed(
    layer: Layer, x: Tensor, state: list[Tensor], w: Weights, chunks: _Chunks
) -> tuple[Tensor, list[Tensor]]:
    active, sizes = chunks.shapes[0][1], chunks.by_length.batch_sizes
    output, *final = _call(layer, x, [each[:, :active] for each in state], [w], sizes)
    return output, [final[-1][0], state[-1][0, active:]]


def _holding_c(layer: Layer, x: Tensor, w: Weights, places: Tensor) -> tuple[Tensor, Weights]:
    """Add an input that is 1 in the padding, and there saturates the gates so that `c` is kept.

    The kernels return `c` only for a chunk's last step, and not for each sequence's own.
    """
    kernels = cast(TorchKernels, CELLS[layer.cell].torch)
    huge = min(torch.finfo(x.dtype).max / 2, 1e18)
    flags = x.new_ones(x.shape[0], 1).index_fill_(0, places, 0)
    column = x.new_tensor(kernels.hold).repeat_interleave(layer.hidden)[:, None] * huge
    if not x.is_cpu:  # tensor cores need a multiple of 8
        flags, column = pad(flags, (0, 7)), pad(column, (0, 7))
    return torch.cat([x, flags], 1), w._replace(input=torch.cat([w.input, column], 1))

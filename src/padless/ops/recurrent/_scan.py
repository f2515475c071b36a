"""The forms that have no kernel of their own: on the CPU their step is fused by `scan`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from padless._core.dtypes import without_autocast
from padless._core.route import route_for, tracing
from padless.ops.recurrent import _reference, _torch
from padless.ops.recurrent._buffers import map_floats
from padless.ops.recurrent._layer import KEEP_GATES, KEEP_STATES, Layer, Result
from padless.ops.recurrent.cells import CELLS
from padless.ops.scan import Rows, scan_rows

# A scan repays its fixed cost, and the packing of the weights, in this many of torch's steps.
_FEWEST_STEPS = {True: 12, False: 32}  # with gradients, and without
# Weights of this size outgrow a core's L2 cache. torch's threads share them, and a scan's each read
# all of them at every step, which takes a few sequences to repay.
_LARGE_WEIGHTS, _SEQUENCES_PER_THREAD = 2**18, 4


def scan_is_faster(
    cell: str, x: Tensor, proj_size: int, hidden: int, batch: int, steps: int | None
) -> bool:
    """Than torch's kernels. `steps` is None for a layout that those cannot read as it is."""
    if steps is not None and steps < _FEWEST_STEPS[torch.is_grad_enabled()]:
        return False
    weights = hidden * (CELLS[cell].gates * (proj_size or hidden) + proj_size)
    if weights >= _LARGE_WEIGHTS and batch < _SEQUENCES_PER_THREAD * torch.get_num_threads():
        return False
    return _can_fuse(cell, x, proj_size)


def _can_fuse(cell: str, x: Tensor, proj_size: int) -> bool:
    if (CELLS[cell].has_kernel and not proj_size) or type(x) is not Tensor or tracing():
        return False
    usual = x.is_floating_point() and x.dtype is not torch.float64 and x.numel() > 0
    return usual and route_for(x) == "cpu"


def forward(layer: Layer) -> Result:
    """By a scan where that can be fused and is faster, and else on the `torch` back end."""
    if not _takes(layer):
        return _torch.forward(layer)
    wide = map_floats(Tensor.float, layer)
    with without_autocast(layer.x):
        results = [_direction(wide, direction) for direction in range(layer.directions)]
    joined = _reference.join_directions(layer, results)
    rounded = [part if part is None else part.to(layer.x.dtype) for part in joined[:3]]
    return Result(*rounded, joined.states)  # type: ignore[arg-type, call-arg]


def _takes(layer: Layer) -> bool:
    x, steps = layer.x, None
    if layer.kept == KEEP_GATES:
        return False
    if not _torch.has_kernel(layer):
        return _can_fuse(layer.cell, x, layer.proj_size)
    if layer.index is None:
        steps = x.shape[layer.layout == "batch_first"]
    elif layer.layout == "packed":
        steps = layer.index.shape[0]
    return scan_is_faster(layer.cell, x, layer.proj_size, layer.hidden, layer.batch, steps)


def _direction(layer: Layer, direction: int) -> Result:
    w, cell, reverse = layer.weights[direction], CELLS[layer.cell], direction == 1

    def step(state: Any, item: Any) -> tuple[Any, Any]:
        (h, c, mask, last_reset), (x, reset) = state, item
        c = h if c is None else c
        if reset is not None:
            # A flag cuts between its token and the one before, so in reverse it is the last step's.
            cut = (last_reset if reverse else reset)[:, None]
            h, c = h.masked_fill(cut, 0), c.masked_fill(cut, 0)
        gates = linear(x, w.input, w.input_bias)
        h, c, _ = cell.step(gates, h if mask is None else h * mask, c, w, layer)
        if w.projection is not None:
            h = linear(h, w.projection)
        state = h, c if cell.has_c else None, mask, reset if reverse else None
        return state, (h, c if layer.kept >= KEEP_STATES else None)

    def initial(state: Tensor | None, width: int) -> Tensor:
        return layer.x.new_zeros(layer.batch, width) if state is None else state[direction]

    init = (
        initial(layer.h0, layer.proj_size or layer.hidden),
        initial(layer.c0, layer.hidden) if cell.has_c else None,
        None if layer.masks is None else layer.masks[direction],
        layer.resets.new_zeros(layer.batch) if reverse and layer.resets is not None else None,
    )
    rows = Rows(layer.layout, layer.index, layer.batch, reverse)
    (h, c, _, _), (output, states) = scan_rows(
        step, init, (layer.x, layer.resets), rows, rows.flatten
    )
    return Result(output, h, c, states)

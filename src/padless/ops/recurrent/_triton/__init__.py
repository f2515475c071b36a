"""Buffers and launches for the GPU kernels.

Forward makes the schedule, multiplies all the inputs, and runs the time loop. Backward makes the
schedule, runs the loop back, and multiplies out the gradients of the input and of the weights.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from padless._backend import warn_once
from padless._core.dtypes import result_dtype
from padless._core.gpu.faults import fault_record
from padless._core.gpu.launch import INTERPRETED, Device, ceil_div, device_of
from padless.ops.recurrent._buffers import empty_gradients, empty_result, map_weights
from padless.ops.recurrent._layer import KEEP_GATES, Gradients, Layer, Result, Upstream, Weights
from padless.ops.recurrent._triton import arithmetic, loops, products, shapes
from padless.ops.recurrent._triton.cells import TRITON_CELLS
from padless.ops.recurrent._triton.schedule import MOST_TEAMS, has_padding, make_schedule
from padless.ops.recurrent._triton.shapes import Loop, Sizes
from padless.ops.recurrent.cells import CELLS

_MOST_PASSES = 2

# What a device turned out to have for a layer, where that was less than it claimed.
_granted: dict[tuple[Sizes, Device], Device] = {}


def suits(layer: Layer) -> bool:
    """Whether the weights stay on chip, and the card takes the batch in a pass or two."""
    device = device_of(layer.x)
    fault_record(CELLS[layer.cell].op, layer.x)  # a graph capture takes these kernels regardless
    sizes = _sizes_of(layer, device)
    for backward in (False, True):
        loop = shapes.loop_for(sizes, device, backward)
        at_once = loop.tile * _most_teams(loop, device)
        if not loop.resident or (loop.members > 1 and layer.batch > _MOST_PASSES * at_once):
            return False
    return True


def forward(layer: Layer) -> Result:
    call = _Pass(layer, report=True)
    x, sizes, blocks, (w0, w1) = call.x, call.sizes, call.blocks, call.weights
    cell = TRITON_CELLS[layer.cell]
    result = empty_result(layer)
    gates = result.gates
    if gates is None:
        gates = x.new_empty(call.rows, sizes.directions * sizes.cell.saved_gates * sizes.hidden)
    if call.padded:
        result.output.zero_()
        if result.states is not None:
            result.states.zero_()

    columns = ceil_div(sizes.cell.gates * sizes.hidden, blocks.columns)
    grid = (ceil_div(call.rows, blocks.rows) * columns, sizes.directions)
    biases = (w0.input_bias, w1.input_bias, w0.hidden_bias, w1.hidden_bias)
    call.multiply(products.project, grid, (gates, x, w0.input, w1.input, *biases))

    def run(loop: Loop, teams: int, waves: int) -> None:
        box = loop.tile * loop.members * loop.units
        loops.forward_loop(
            (loop.members, loop.directions, teams),
            *result[:4],
            gates,
            *call.given,
            w0.hidden,
            w1.hidden,
            *(
                biases[2:]
                if sizes.cell.slots > sizes.cell.gates and not sizes.cell.reset_before
                else (None, None)
            ),
            w0.peephole,
            w1.peephole,
            call.schedule,
            x.new_empty(teams * loop.directions * 2 * box) if loop.exchanges else None,
            layer.batch,
            call.stride,
            waves,
            layer.cell_clip or math.inf,
            layer.forget_bias,
            layer.layout == "packed",
            layer.kept == KEEP_GATES,
            cell.forward,
            cell.reset,
            loop,
            warps=loop.warps,
            cooperative=loop.members > 1,
        )

    call.loop(run, backward=False)
    return result


def backward(layer: Layer, given: Upstream) -> Gradients:
    of_x, of_weights, of_gates = given.of_x, given.of_weights, given.of_gates
    call = _Pass(layer, report=of_gates)  # otherwise forward has seen the same index
    x, sizes, blocks, (w0, w1) = call.x, call.sizes, call.blocks, call.weights
    cell = TRITON_CELLS[layer.cell]
    supplied = [
        _dense(t)
        for t in (
            given.states,
            given.gates,
            given.output_grad,
            given.h_grad,
            given.c_grad,
            given.states_grad,
        )
    ]
    found = empty_gradients(layer, given)
    width = sizes.directions * sizes.hidden
    gates_grad = found.gates
    if gates_grad is None:
        gates_grad = x.new_empty(call.rows, sizes.cell.gates * width)
    elif call.padded:
        gates_grad.zero_()
    operands = x.new_empty(call.rows, sizes.cell.operands * width) if of_weights else None

    def run(loop: Loop, teams: int, waves: int) -> Tensor | None:
        boxes = teams * loop.directions * 2 * loop.members * loop.tile * loop.members * loop.units
        sums = (
            x.new_empty(
                teams, (sizes.cell.slots + sizes.cell.peepholes) * width, dtype=torch.float32
            )
            if of_weights
            else None
        )
        loops.backward_loop(
            (loop.members, loop.directions, teams),
            gates_grad,
            found.h0,
            found.c0,
            operands,
            sums,
            *supplied,
            *call.given,
            w0.hidden,
            w1.hidden,
            w0.peephole,
            w1.peephole,
            call.schedule,
            x.new_empty(boxes, dtype=torch.float32) if loop.exchanges else None,
            layer.batch,
            call.stride,
            waves,
            layer.cell_clip or math.inf,
            layer.layout == "packed",
            cell.backward,
            cell.output,
            cell.reset_backward,
            loop,
            warps=loop.warps,
            cooperative=loop.members > 1,
        )
        return sums

    sums = call.loop(run, backward=True)
    if of_x:
        grid = (ceil_div(call.rows, blocks.rows) * ceil_div(call.inputs, blocks.columns),)
        call.multiply(products.input_gradient, grid, (found.x, gates_grad, w0.input, w1.input))
    if of_weights:
        _weight_gradients(call, found.weights, gates_grad, operands, sums)
    return found


def _weight_gradients(
    call: "_Pass", found: list[Weights], gates_grad: Tensor, operands: Any, sums: Any
) -> None:
    sizes, blocks, inputs, hidden = call.sizes, call.blocks, call.inputs, call.sizes.hidden
    columns = ceil_div(inputs, blocks.columns) + ceil_div(hidden, blocks.columns)
    per_gate, gates = ceil_div(hidden, blocks.rows) * columns, sizes.directions * sizes.cell.gates
    # Two programs for each multiprocessor, unless that leaves them little to do.
    wanted = ceil_div(2 * call.device.multiprocessors, per_gate * gates)
    span = blocks.depth * max(ceil_div(call.rows, wanted * blocks.depth), 4)
    parts, size = ceil_div(call.rows, span), sizes.cell.gates * hidden * (inputs + hidden)
    partials = call.x.new_empty(parts, sizes.directions * size, dtype=torch.float32)
    tensors = (partials, gates_grad, call.x, operands)
    call.multiply(products.weight_partials, (per_gate, gates, parts), tensors, span)

    grid = (products.sum_programs(sums.shape[1] // sizes.directions, size), sizes.directions)
    outs = [
        out
        for w in _both_directions(found)
        for out in (w.input, w.hidden, w.input_bias, w.hidden_bias, w.peephole)
    ]
    products.sum_partials(grid, partials, sums, *outs, parts, sums.shape[0], inputs, sizes)


class _Pass:
    """What the launches of one forward or backward pass share."""

    def __init__(self, layer: Layer, report: bool) -> None:
        self.x = x = _dense(layer.x)
        self.batch, self.inputs, self.rows = layer.batch, x.shape[-1], math.prod(x.shape[:-1])
        self.schedule = make_schedule(layer, self.rows, report)
        self.padded = has_padding(layer)
        self.stride = layer.batch if layer.layout == "time_major" else 1
        resets = None if layer.resets is None else layer.resets.contiguous()
        self.given = (_dense(layer.h0), _dense(layer.c0), _dense(layer.masks), resets)
        self.weights = _both_directions(layer.weights)
        self.device = device_of(x)
        self.sizes = _sizes_of(layer, self.device)
        self.blocks = shapes.blocks_for(self.sizes, self.device)

    def multiply(
        self, kernel: Any, grid: tuple[int, ...], tensors: tuple[Any, ...], *numbers: int
    ) -> None:
        blocks = self.blocks
        rest = (self.rows, self.batch, *numbers, self.padded, self.inputs, self.sizes, blocks)
        kernel(grid, *tensors, self.schedule, *rest, warps=blocks.warps, stages=blocks.stages)

    def loop(self, run: Callable[[Loop, int, int], Any], backward: bool) -> Any:
        """Call `run(shape, teams, waves)` with the best shape that the device accepts.

        A refused launch has done nothing. Another Triton may need more shared memory than this one
        does, and a process under MPS may not have every multiprocessor.
        """
        key = (self.sizes, self.device)
        device = _granted.get(key, self.device)
        while True:
            loop = shapes.loop_for(self.sizes, device, backward)
            most, tiles = _most_teams(loop, device), ceil_div(self.batch, loop.tile)
            try:
                return run(loop, min(tiles, most), ceil_div(tiles, most))
            except OutOfResources as error:
                if not loop.resident and loop.stages == 1:
                    raise
                device = device._replace(shared_memory=device.shared_memory * 3 // 4)
                warn_once(f"padless is using a slower shape for a recurrent layer: {error}")
            except RuntimeError as error:
                if loop.members == 1 or "cooperative launch" not in str(error):
                    raise
                device = device._replace(multiprocessors=device.multiprocessors // 2)
                warn_once(f"padless is using a slower shape for a recurrent layer: {error}")
            _granted[key] = device


def _most_teams(loop: Loop, device: Device) -> int:
    if loop.members == 1:
        return 4 * device.multiprocessors
    return min(device.multiprocessors // loop.members, MOST_TEAMS) // loop.directions


def _sizes_of(layer: Layer, device: Device) -> Sizes:
    exact = result_dtype(layer.x) == torch.float32
    precision = _float32_precision(device) if exact else arithmetic.HALF
    return _sizes(layer.cell, layer.hidden, layer.directions, precision)


def _float32_precision(device: Device) -> int:
    """As cuDNN's layers have it: TF32 by default, on the cards that have it."""
    if INTERPRETED or device.capability < 80:
        return arithmetic.EXACT
    switches: Any = torch.backends.cudnn
    return arithmetic.TF32 if switches.rnn.fp32_precision == "tf32" else arithmetic.EXACT


@functools.cache
def _sizes(cell: str, hidden: int, directions: int, precision: int) -> Sizes:
    return Sizes(shapes.traits_of(cell), hidden, directions, precision)


def _both_directions(weights: list[Weights]) -> tuple[Weights, Weights]:
    """Kernels always take two directions' weights. A layer with one passes them twice."""
    weights = map_weights(Tensor.contiguous, weights)
    return weights[0], weights[-1]


def _dense(tensor: Any) -> Any:
    """Contiguous and aligned. A slice's start depends on the batch, so must compile nothing."""
    if tensor is None:
        return None
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() & 15 else tensor

"""Buffers and launches for the GPU kernels.

Forward plans, multiplies all the inputs, and runs the time loop. Backward plans, runs the loop
back, and multiplies out the gradients of the input and of the weights.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from padless._backend import warn_once
from padless.ops._gpu.launch import INTERPRETED, Device, ceil_div, device_of
from padless.ops.recurrent._layer import (
    GATES,
    KEEP_GATES,
    SAVED_GATES,
    Gradients,
    Layer,
    Result,
    Weights,
    empty_gradients,
    empty_result,
)
from padless.ops.recurrent._triton import loops, products, shapes
from padless.ops.recurrent._triton.plan import MOST_TEAMS, has_padding, make_plan
from padless.ops.recurrent._triton.shapes import Loop, Sizes

# What a device turned out to have for a layer, where that was less than it claimed.
_granted: dict[tuple[Sizes, Device], Device] = {}


def forward(layer: Layer, keep: int) -> Result:
    call = _Call(layer, report=True)
    x, sizes, blocks, (w0, w1) = call.x, call.sizes, call.blocks, call.weights
    result = empty_result(layer, keep)
    gates = result.gates
    if gates is None:
        gates = x.new_empty(call.rows, sizes.directions * sizes.slots * sizes.hidden)
    if call.padded:
        result.output.zero_()
        if result.states is not None:
            result.states.zero_()

    columns = ceil_div(sizes.gates * sizes.hidden, blocks.columns)
    grid = (ceil_div(call.rows, blocks.rows) * columns, sizes.directions)
    biases = (w0.input_bias, w1.input_bias, w0.hidden_bias, w1.hidden_bias)
    call.multiply(products.project, grid, (gates, x, w0.input, w1.input, *biases))

    def run(loop: Loop, teams: int, turns: int) -> None:
        box = loop.tile * loop.members * loop.units
        loops.forward_loop(
            (loop.members, loop.directions, teams),
            *result[:4],
            gates,
            *call.given,
            w0.hidden,
            w1.hidden,
            *(biases[2:] if layer.cell == "gru" else (None, None)),
            w0.peephole,
            w1.peephole,
            call.plan,
            x.new_empty(teams * loop.directions * 2 * box) if loop.mailed else None,
            layer.batch,
            call.stride,
            turns,
            layer.cell_clip or math.inf,
            layer.forget_bias,
            layer.layout == "packed",
            keep == KEEP_GATES,
            loop,
            warps=loop.warps,
            cooperative=loop.members > 1,
        )

    call.loop(run, backward=False)
    return result


def backward(
    layer: Layer,
    states: Tensor,
    gates: Tensor,
    output_grad: Tensor | None,
    h_grad: Tensor | None,
    c_grad: Tensor | None,
    states_grad: Tensor | None,
    of_x: bool,
    of_weights: bool,
    of_gates: bool,
) -> Gradients:
    call = _Call(layer, report=of_gates)  # otherwise forward has seen the same index
    x, sizes, blocks, (w0, w1) = call.x, call.sizes, call.blocks, call.weights
    supplied = [_dense(t) for t in (states, gates, output_grad, h_grad, c_grad, states_grad)]
    found = empty_gradients(layer, of_x, of_weights, of_gates)
    width = sizes.directions * sizes.hidden
    gates_grad = found.gates
    if gates_grad is None:
        gates_grad = x.new_empty(call.rows, sizes.gates * width)
    elif call.padded:
        gates_grad.zero_()
    seen_width = width if layer.cell == "lstm" else 2 * width
    seen = x.new_empty(call.rows, seen_width) if of_weights else None

    def run(loop: Loop, teams: int, turns: int) -> Tensor | None:
        boxes = teams * loop.directions * 2 * loop.members * loop.tile * loop.members * loop.units
        sums = x.new_empty(teams, 7 * width, dtype=torch.float32) if of_weights else None
        loops.backward_loop(
            (loop.members, loop.directions, teams),
            gates_grad,
            found.h0,
            found.c0,
            seen,
            sums,
            *supplied,
            *call.given,
            w0.hidden,
            w1.hidden,
            w0.peephole,
            w1.peephole,
            call.plan,
            x.new_empty(boxes, dtype=torch.float32) if loop.mailed else None,
            layer.batch,
            call.stride,
            turns,
            layer.cell_clip or math.inf,
            layer.layout == "packed",
            loop,
            warps=loop.warps,
            cooperative=loop.members > 1,
        )
        return sums

    sums = call.loop(run, backward=True)
    if of_x:
        grid = (ceil_div(call.rows, blocks.rows) * ceil_div(call.inputs, blocks.columns),)
        call.multiply(products.input_gradient, grid, (found.x, gates_grad, w0.input, w1.input))
    if found.weights is not None:
        _weight_gradients(call, layer._replace(weights=found.weights), gates_grad, seen, sums)
    return found


def _weight_gradients(
    call: "_Call", found: Layer, gates_grad: Tensor, seen: Any, sums: Any
) -> None:
    sizes, blocks, inputs, hidden = call.sizes, call.blocks, call.inputs, call.sizes.hidden
    columns = ceil_div(inputs, blocks.columns) + ceil_div(hidden, blocks.columns)
    per_gate, gates = ceil_div(hidden, blocks.rows) * columns, sizes.directions * sizes.gates
    # Two programs for each multiprocessor, unless that leaves them little to do.
    wanted = ceil_div(2 * call.device.multiprocessors, per_gate * gates)
    span = blocks.depth * max(ceil_div(call.rows, wanted * blocks.depth), 4)
    parts, size = ceil_div(call.rows, span), sizes.gates * hidden * (inputs + hidden)
    shares = call.x.new_empty(parts, sizes.directions * size, dtype=torch.float32)
    tensors = (shares, gates_grad, call.x, seen)
    call.multiply(products.weight_shares, (per_gate, gates, parts), tensors, span)

    grid = (products.sum_programs(hidden, size), sizes.directions)
    first, second = _both_directions(found)
    products.sum_shares(grid, shares, sums, *first, *second, parts, sums.shape[0], inputs, sizes)


class _Call:
    """What the launches of one forward or backward pass share."""

    def __init__(self, layer: Layer, report: bool) -> None:
        self.x = x = _dense(layer.x)
        self.batch, self.inputs, self.rows = layer.batch, x.shape[-1], math.prod(x.shape[:-1])
        self.plan = make_plan(layer, self.rows, report)
        self.padded = has_padding(layer)
        self.stride = layer.batch if layer.layout == "time_major" else 1
        resets = None if layer.resets is None else layer.resets.contiguous()
        self.given = (_dense(layer.h0), _dense(layer.c0), _dense(layer.masks), resets)
        self.weights = _both_directions(layer)
        self.device = device_of(x)
        precision = shapes.HALF if x.dtype != torch.float32 else _float32_precision(self.device)
        self.sizes = _sizes(layer.cell, layer.hidden, layer.directions, precision)
        self.blocks = shapes.blocks_for(self.sizes, self.device)

    def multiply(
        self, kernel: Any, grid: tuple[int, ...], tensors: tuple[Any, ...], *numbers: int
    ) -> None:
        blocks = self.blocks
        rest = (self.rows, self.batch, *numbers, self.padded, self.inputs, self.sizes, blocks)
        kernel(grid, *tensors, self.plan, *rest, warps=blocks.warps, stages=blocks.stages)

    def loop(self, run: Callable[[Loop, int, int], Any], backward: bool) -> Any:
        """Call `run(shape, teams, turns)` with the best shape that the device accepts.

        A refused launch has done nothing. Another Triton may need more shared memory than this one
        does, and a process under MPS may not have every multiprocessor.
        """
        key = (self.sizes, self.device)
        device = _granted.get(key, self.device)
        while True:
            loop = shapes.loop_for(self.sizes, device, backward)
            most = 4 * device.multiprocessors
            if loop.members > 1:
                most = min(device.multiprocessors // loop.members, MOST_TEAMS) // loop.directions
            tiles = ceil_div(self.batch, loop.tile)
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


def _float32_precision(device: Device) -> int:
    """As cuDNN's layers have it: TF32 by default, on the cards that have it."""
    if INTERPRETED or device.capability < 80:
        return shapes.EXACT
    switches: Any = torch.backends.cudnn
    return shapes.TF32 if switches.rnn.fp32_precision == "tf32" else shapes.EXACT


@functools.cache
def _sizes(cell: str, hidden: int, directions: int, precision: int) -> Sizes:
    return Sizes(shapes.CELLS[cell], GATES[cell], SAVED_GATES[cell], hidden, directions, precision)


def _both_directions(layer: Layer) -> tuple[Weights, Weights]:
    """Kernels always take two directions' weights. A layer with one passes them twice."""
    layer = Layer(layer.x, [weight.contiguous() for weight in layer.weights], *layer[2:])
    first = layer.weights_of(0)
    return first, layer.weights_of(1) if layer.directions == 2 else first


def _dense(tensor: Any) -> Any:
    """Contiguous and aligned. A slice's start depends on the batch, so must compile nothing."""
    if tensor is None:
        return None
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() & 15 else tensor

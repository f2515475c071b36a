"""Buffers and launches for the GPU kernels.

Forward makes the schedule, multiplies all the inputs, and runs the time loop. Backward makes the
schedule, runs the loop back, and multiplies out the gradients of the input and of the weights.
"""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from padless._core.gpu.faults import fault_record
from padless.ops.recurrent._buffers import empty_gradients, empty_result, map_weights
from padless.ops.recurrent._layer import Gradients, Layer, Result, Upstream, Weights
from padless.ops.recurrent._triton import loops, products
from padless.ops.recurrent._triton.cells import TRITON_CELLS as TRITON_CELLS
from padless.ops.recurrent._triton.config import REFUSALS, Config, config_of
from padless.ops.recurrent._triton.schedule import has_padding, make_schedule

_MOST_PASSES = 2


def suits(layer: Layer) -> bool:
    """Whether the weights stay on chip, and the card takes the batch in a pass or two."""
    config = config_of(layer)
    fault_record(config.op, layer.x)  # a graph capture takes these kernels regardless
    return layer.batch <= _MOST_PASSES * config.batch_on_chip


def forward(layer: Layer) -> Result:
    config, result = config_of(layer), empty_result(layer)
    x, (w0, w1), given, rows, stride = _read(layer)
    output, h, c, states, gates = result
    batch, padded, sizes, blocks = layer.batch, has_padding(layer), config.sizes, config.blocks
    schedule = make_schedule(layer, rows, config.op)
    if gates is None:
        gates = x.new_empty(rows, sizes.cell.saved_gates * config.width)
    if padded:
        output.zero_()
        if states is not None:
            states.zero_()

    products.project(
        (-(-rows // blocks.rows) * config.gate_blocks, sizes.directions),
        *(gates, x, w0.input, w1.input, w0.input_bias, w1.input_bias),
        *(w0.hidden_bias, w1.hidden_bias, schedule, rows, batch),
        *(padded, config.inputs, sizes, blocks),
        warps=blocks.warps,
        stages=blocks.stages,
    )
    biases = (w0.hidden_bias, w1.hidden_bias) if config.loop_adds_bias else (None, None)
    while True:
        loop, grid, waves, exchange = config.loop_launch(batch, backward=False)
        try:
            loops.forward_loop(
                grid,
                *(output, h, c, states, gates, *given, w0.hidden, w1.hidden, *biases),
                *(w0.peephole, w1.peephole, schedule, x.new_empty(exchange) if exchange else None),
                *(batch, stride, waves, layer.cell_clip or math.inf, layer.forget_bias),
                *(layer.layout == "packed", result.gates is not None),
                *(config.cell.forward, config.cell.reset, loop),
                warps=loop.warps,
                cooperative=loop.members > 1,
            )
            return result
        except REFUSALS as error:
            config.shrink(loop, error)


def backward(layer: Layer, given: Upstream) -> Gradients:
    config, found = config_of(layer), empty_gradients(layer, given)
    x, (w0, w1), inputs, rows, stride = _read(layer)
    batch, padded, sizes, blocks = layer.batch, has_padding(layer), config.sizes, config.blocks
    # Unless the gates are the caller's, forward has checked the same index.
    schedule = make_schedule(layer, rows, config.op if given.of_gates else None)
    upstream = _dense(
        given.states, given.gates, given.output_grad, given.h_grad, given.c_grad, given.states_grad
    )
    gates_grad, operands, sums = found.gates, None, None
    if gates_grad is None:
        gates_grad = x.new_empty(rows, sizes.cell.gates * config.width)
    elif padded:
        gates_grad.zero_()
    if given.of_weights:
        operands = x.new_empty(rows, sizes.cell.operands * config.width)

    while True:
        loop, grid, waves, exchange = config.loop_launch(batch, backward=True)
        if given.of_weights:
            sums = x.new_empty(grid[2], sizes.directions * config.vectors, dtype=torch.float32)
        try:
            loops.backward_loop(
                grid,
                *(gates_grad, found.h0, found.c0, operands, sums, *upstream, *inputs),
                *(w0.hidden, w1.hidden, w0.peephole, w1.peephole, schedule),
                x.new_empty(exchange, dtype=torch.float32) if exchange else None,
                *(batch, stride, waves, layer.cell_clip or math.inf, layer.layout == "packed"),
                *(config.cell.backward, config.cell.output, config.cell.reset_backward, loop),
                warps=loop.warps,
                cooperative=loop.members > 1,
            )
            break
        except REFUSALS as error:
            config.shrink(loop, error)

    constants = (padded, config.inputs, sizes, blocks)
    if given.of_x:
        products.input_gradient(
            (-(-rows // blocks.rows) * config.input_blocks,),
            *(found.x, gates_grad, w0.input, w1.input, schedule, rows, batch, *constants),
            warps=blocks.warps,
            stages=blocks.stages,
        )
    if given.of_weights:
        span = blocks.depth * max(-(-rows // (config.row_parts * blocks.depth)), 4)
        parts = -(-rows // span)
        partials = x.new_empty(parts, sizes.directions * config.matrices, dtype=torch.float32)
        products.weight_partials(
            (config.weight_blocks, sizes.directions * sizes.cell.gates, parts),
            *(partials, gates_grad, x, operands, schedule, rows, batch, span, *constants),
            warps=blocks.warps,
            stages=blocks.stages,
        )
        _sum_partials(config, found.weights, partials, sums, parts, grid[2])
    return found


def _sum_partials(
    config: Config, found: list[Weights], partials: Tensor, sums: Any, parts: int, teams: int
) -> None:
    w0, w1 = found[0], found[-1]
    products.sum_partials(
        (config.sum_programs, config.sizes.directions),
        *(partials, sums, w0.input, w0.hidden, w0.input_bias, w0.hidden_bias, w0.peephole),
        *(w1.input, w1.hidden, w1.input_bias, w1.hidden_bias, w1.peephole),
        *(parts, teams, config.inputs, config.sizes),
    )


def _read(layer: Layer) -> tuple[Tensor, tuple[Weights, Weights], list[Any], int, int]:
    """`x`, the weights, the loops' optional inputs, the rows, and the rows between two steps.

    Kernels always take two directions' weights. A layer with one passes them twice.
    """
    x, *optional = _dense(layer.x, layer.h0, layer.c0, layer.masks)
    optional.append(None if layer.resets is None else layer.resets.contiguous())
    weights = layer.weights
    for weight in chain.from_iterable(weights):
        if weight is not None and not weight.is_contiguous():
            weights = map_weights(Tensor.contiguous, weights)
            break
    stride = layer.batch if layer.layout == "time_major" else 1
    return x, (weights[0], weights[-1]), optional, math.prod(x.shape[:-1]), stride


def _dense(*tensors: Tensor | None) -> list[Any]:
    """Contiguous and aligned. A slice's start depends on the batch, so must compile nothing."""
    return [
        t
        if t is None or (t.is_contiguous() and not t.data_ptr() & 15)
        else t.clone(memory_format=torch.contiguous_format)
        for t in tensors
    ]

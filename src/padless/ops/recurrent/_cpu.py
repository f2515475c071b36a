"""Buffers for the kernels in `csrc/recurrent`."""

import torch
from torch import Tensor

from padless._backend import native
from padless.ops.recurrent._layer import (
    KEEP_GATES,
    KEEP_NOTHING,
    KEEP_STATES,
    SAVED_GATES,
    Gradients,
    Layer,
    Result,
    empty_gradients,
    empty_result,
)


def forward(layer: Layer, keep: int) -> Result:
    kernels = native()
    result = empty_result(layer, min(keep, KEEP_STATES) if keep < KEEP_GATES else KEEP_NOTHING)
    if keep == KEEP_GATES:
        *rows, width = result.output.shape
        states, gates = (
            torch._C._from_dlpack(kernels.scratch_tensor([*rows, count * width]))
            for count in (1, SAVED_GATES[layer.cell])
        )
        result = Result(*result[:3], states, gates)
    kernels.recurrent_forward(_contiguous(layer), result, torch.get_num_threads())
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
    given = (states, gates, output_grad, h_grad, c_grad, states_grad)
    found = empty_gradients(layer, of_x, of_weights, of_gates)
    native().recurrent_backward(
        _contiguous(layer),
        [None if tensor is None else tensor.contiguous() for tensor in given],
        (found.x, found.h0, found.c0, found.gates),
        found.weights or [],
        torch.get_num_threads(),
    )
    return found


def _contiguous(layer: Layer) -> tuple[object, ...]:
    return (
        layer.x.contiguous(),
        [weight.contiguous() for weight in layer.weights],
        *[None if tensor is None else tensor.contiguous() for tensor in layer[2:7]],
        *layer[7:],
    )

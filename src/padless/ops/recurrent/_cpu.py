"""Buffers for the kernels in `csrc/recurrent`."""

import torch

from padless._backend import native
from padless._core.memory import pooled_empty
from padless.ops.recurrent._buffers import contiguous, empty_gradients, empty_result
from padless.ops.recurrent._layer import (
    KEEP_GATES,
    KEEP_NOTHING,
    Gradients,
    Layer,
    Result,
    Upstream,
)
from padless.ops.recurrent.cells import CELLS


def forward(layer: Layer) -> Result:
    if layer.kept < KEEP_GATES:
        return run(contiguous(layer), empty_result(layer))
    output, h, c, _, _ = empty_result(layer, KEEP_NOTHING)
    *rows, width = output.shape
    gates = pooled_empty((*rows, CELLS[layer.cell].saved_gates * width))
    return run(contiguous(layer), Result(output, h, c, pooled_empty(output.shape), gates))


def run(layer: Layer, result: Result) -> Result:
    """Fill `result`. Raises ValueError unless every tensor is contiguous, and what it should be."""
    native().recurrent_forward(layer, result, torch.get_num_threads())
    return result


def backward(layer: Layer, given: Upstream) -> Gradients:
    given = Upstream(*[t.contiguous() if type(t) not in (bool, type(None)) else t for t in given])  # type: ignore[arg-type, union-attr]
    found = empty_gradients(layer, given)
    native().recurrent_backward(contiguous(layer), given, found, torch.get_num_threads())
    return found

"""Room for a layer's results, and copies of its tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from padless._core.dtypes import wide_dtype
from padless.ops.recurrent._layer import (
    KEEP_GATES,
    KEEP_STATES,
    Gradients,
    Layer,
    Result,
    Upstream,
    Weights,
)
from padless.ops.recurrent.cells import CELLS


def empty_result(layer: Layer, kept: int | None = None) -> Result:
    x, cell, directions = layer.x, CELLS[layer.cell], len(layer.weights)
    *rows, _ = x.shape
    kept = layer.kept if kept is None else kept
    batch, hidden, width = layer.batch, layer.hidden, layer.proj_size or layer.hidden
    return Result(
        x.new_empty(*rows, directions * width),
        x.new_empty(directions, batch, width),
        x.new_empty(directions, batch, hidden) if cell.has_c else None,
        x.new_empty(*rows, directions * hidden, dtype=wide_dtype(x.dtype))
        if kept >= KEEP_STATES
        else None,
        x.new_empty(*rows, directions * cell.saved_gates * hidden) if kept >= KEEP_GATES else None,
    )


def empty_gradients(layer: Layer, given: Upstream) -> Gradients:
    x, cell, directions = layer.x, CELLS[layer.cell], len(layer.weights)
    weights = layer.weights if given.of_weights else []
    width = directions * cell.gates * layer.hidden
    return Gradients(
        x.new_empty(*x.shape) if given.of_x else None,
        map_weights(lambda weight: x.new_empty(*weight.shape), weights),
        x.new_empty(directions, layer.batch, layer.proj_size or layer.hidden),
        x.new_empty(directions, layer.batch, layer.hidden) if cell.has_c else None,
        x.new_empty(*x.shape[:-1], width) if given.of_gates else None,
    )


def map_weights(change: Callable[[Tensor], Any], weights: list[Weights]) -> list[Weights]:
    return [Weights(*[w if w is None else change(w) for w in each]) for each in weights]  # type: ignore[arg-type]


def map_floats(change: Callable[[Tensor], Tensor], layer: Layer) -> Layer:
    """The layer, with `change` applied to each of its floating-point tensors."""
    h0, c0, masks = [t if t is None else change(t) for t in (layer.h0, layer.c0, layer.masks)]
    weights = map_weights(change, layer.weights)
    return layer._replace(x=change(layer.x), weights=weights, h0=h0, c0=c0, masks=masks)


def contiguous(layer: Layer) -> Layer:
    tensors = [layer.x, layer.index, layer.h0, layer.c0, layer.resets, layer.masks]
    for weights in layer.weights:
        tensors += weights
    for tensor in tensors:
        if tensor is not None and not tensor.is_contiguous():
            index, resets = [
                t if t is None else t.contiguous() for t in (layer.index, layer.resets)
            ]
            return map_floats(Tensor.contiguous, layer._replace(index=index, resets=resets))
    return layer

"""The registered ops of a recurrent layer, and its place in autograd."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless._core.define import BackwardPass, define_op
from padless._core.route import kernels, needs_reference_backward
from padless.ops.recurrent import _onnx, _reference, _scan, _supplied
from padless.ops.recurrent._buffers import empty_gradients, empty_result, map_floats, map_weights
from padless.ops.recurrent._layer import (
    KEEP_GATES,
    KEEP_STATES,
    Gradients,
    Layer,
    Result,
    Upstream,
)
from padless.ops.recurrent._route import choose_route
from padless.ops.recurrent.cells import CELLS


class _FlatGradients(NamedTuple):
    """`Gradients` as an op can return them."""

    x: Tensor | None
    weights: list[Tensor]  # those that the layer has, in order
    h0: Tensor
    c0: Tensor | None
    gates: Tensor | None


def gradients(layer: Layer, given: Upstream) -> Gradients:
    x, flat, h0, c0, gates = backward(layer, given)
    found = iter(flat)
    weights = map_weights(lambda _: next(found), layer.weights if given.of_weights else [])
    return Gradients(x, weights, h0, c0, gates)


def _save(layer: Layer, result: Result) -> tuple[Layer, tuple[Tensor | None, ...]]:
    return layer, (result.states, result.gates)


def _not_asked_for(layer: Layer, result: Result) -> tuple[Tensor | None, ...]:
    return (
        None if layer.keep >= KEEP_STATES else result.states,
        None if layer.keep >= KEEP_GATES else result.gates,
    )


def _gradients_of_layer(given: BackwardPass) -> Layer:
    layer, (states, gates), grads, wanted, _ = given
    # The kernels give first derivatives through the output, the final state and each step's `c`.
    unusual = grads.gates is not None or (grads.states is not None and not CELLS[layer.cell].has_c)
    if unusual or needs_reference_backward(*grads):
        return forward.differentiate(_reference.forward, layer, grads, wanted)
    of_weights = any(map(any, wanted.weights))
    found = gradients(
        layer,
        Upstream(states, gates, grads.output, grads.h, grads.c, grads.states, wanted.x, of_weights),
    )
    weights = found.weights or wanted.weights
    return wanted._replace(x=found.x, weights=weights, h0=found.h0, c0=found.c0)


def _flops(layer: Layer) -> int:
    """Of the products, at every row of `x`."""
    weights = sum(w.input.numel() + w.hidden.numel() for w in layer.weights)
    return 2 * weights * math.prod(layer.x.shape[:-1])


@define_op(
    "recurrent_layer",
    fake=empty_result,
    save=_save,
    constants=_not_asked_for,
    backward=_gradients_of_layer,
    onnx=_onnx.forward,
    flops=_flops,
)
def forward(layer: Layer) -> Result:
    """Float32 on the CPU kernels. Other back ends take the dtypes that they can run."""
    route = choose_route(layer)
    if route in ("cpu", "triton"):
        return kernels(__package__, route).forward(layer)
    # Results must have the strides of `empty_result`, and be no one's views.
    return Result(*[_own_copy(part) for part in _scan.forward(layer)])


def _flatten(found: Gradients) -> _FlatGradients:
    weights = [weight for each in found.weights for weight in each if weight is not None]
    return _FlatGradients(found.x, weights, found.h0, found.c0, found.gates)


@define_op(
    "recurrent_layer_backward",
    fake=lambda layer, given: _flatten(empty_gradients(layer, given)),
    flops=lambda layer, given: 2 * _flops(layer),
)
def backward(layer: Layer, given: Upstream) -> _FlatGradients:
    route = choose_route(layer)
    if route not in ("cpu", "triton"):
        if given.supplied:
            return _flatten(_supplied.backward(layer, given))
        return _flatten(_by_recomputing(layer, given))
    back_end = kernels(__package__, route)
    if given.gates is None:  # the program was exported on another back end, or under no_grad
        result = back_end.forward(layer._replace(keep=KEEP_GATES))
        given = given._replace(states=result.states, gates=result.gates)
    return _flatten(back_end.backward(layer, given))


def _by_recomputing(layer: Layer, given: Upstream) -> Gradients:
    """A graph cannot carry the autograd nodes of torch's kernels from one op to another."""
    found = empty_gradients(layer, given)
    if layer.h0 is None:
        layer = layer._replace(h0=torch.zeros_like(found.h0))
    if layer.c0 is None and found.c0 is not None:
        layer = layer._replace(c0=torch.zeros_like(found.c0))
    flags = map_floats(lambda _: True, layer)  # type: ignore[arg-type, return-value]
    wanted = flags._replace(index=None, resets=None, masks=None)
    grads = Result(given.output_grad, given.h_grad, given.c_grad, given.states_grad)  # type: ignore[arg-type]
    with torch.no_grad():
        right = forward.differentiate(
            _scan.forward, layer._replace(for_backward=False), grads, wanted
        )
    pairs = [(found.x, right.x), (found.h0, right.h0), (found.c0, right.c0)]
    for ours, theirs in zip(found.weights, right.weights, strict=False):
        pairs += zip(ours, theirs, strict=True)
    for out, grad in pairs:
        if out is not None:
            out.zero_() if grad is None else out.copy_(grad)
    return found


def _own_copy(part: Tensor | None) -> Any:
    return None if part is None else part.clone(memory_format=torch.contiguous_format)

"""One LSTM or GRU layer, in one or both directions, over any layout. Callers check the input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless._backend import backend_for
from padless.ops._dispatch import (
    batched,
    define_op,
    kernels,
    needs_grad,
    reference_gradients,
    wants_reference,
)
from padless.ops.recurrent import _reference, _supplied
from padless.ops.recurrent._layer import (
    KEEP_GATES,
    KEEP_NOTHING,
    KEEP_STATES,
    LAYER_SCHEMA,
    Gradients,
    Layer,
    Result,
    empty_gradients,
    empty_result,
)

_FIELDS = len(Layer._fields)


def run_layer(layer: Layer, keep: int = KEEP_NOTHING, projections: Sequence[Tensor] = ()) -> Result:
    """Run `layer` under autograd. Every result has the dtype of `x`, or autocast's if that is on.

    Float64, and `projections` (each direction's `weight_hr`), go through the reference.
    """
    x = layer.x
    fused = not projections and x.dtype != torch.float64 and not wants_reference(x)
    autocast = torch._C._is_any_autocast_enabled() and _autocasts(x)
    as_it_is = x.dtype == torch.float32 or (x.is_cuda and keep == KEEP_NOTHING)
    if fused and as_it_is and not autocast:
        return _run_kernels(layer, keep)

    dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    working = _working_dtype(x, dtype, fused)
    layer = _cast(layer, working)
    if fused:
        result = _run_kernels(layer, keep)
    else:
        result = _run_reference(layer, keep, [weight.to(working) for weight in projections])
    return Result._make(None if part is None else part.to(dtype) for part in result)


def layer_gradients(
    layer: Layer,
    states: Tensor,
    gates: Tensor,
    output_grad: Tensor,
    states_grad: Tensor | None,
    *,
    of_x: bool = False,
    of_weights: bool = False,
    of_gates: bool = False,
) -> Gradients:
    """Gradients of `layer`, outside autograd, from the `states` and `gates` supplied.

    They pass a clipped cell as if it had not been clipped. The layer is an LSTM or a reset-before
    GRU with biases and an initial state, in one direction over full time-major rows, with no
    `cell_clip`, resets or masks.
    """
    dtype, wanted = layer.x.dtype, (of_x, of_weights, of_gates)
    fused = dtype != torch.float64 and not wants_reference(layer.x)
    working, wide = (_working_dtype(layer.x, dtype, each) for each in (fused, False))
    with torch.no_grad():
        layer = _cast(layer, working)
        saved = (states.to(wide), gates.to(working), output_grad.to(working))
        states_grad = None if states_grad is None else states_grad.to(wide)
        if fused:
            found = _backward_op(*layer, *saved, None, None, states_grad, *wanted)
        else:
            found = _present(_supplied.backward(layer, *saved, states_grad, *wanted))
    return _as_gradients(layer, [grad.to(dtype) for grad in found], *wanted)


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)


def _working_dtype(x: Tensor, dtype: torch.dtype, fused: bool) -> torch.dtype:
    """Only Triton's kernels read 16-bit floats. The others work in float32 and round at the end."""
    if fused and backend_for(x.device.type) == "triton":
        return dtype
    return torch.promote_types(dtype, torch.float32)


def _cast(layer: Layer, dtype: torch.dtype) -> Layer:
    h0, c0, masks = (None if t is None else t.to(dtype) for t in (layer.h0, layer.c0, layer.masks))
    weights = [weight.to(dtype) for weight in layer.weights]
    return Layer(layer.x.to(dtype), weights, h0, c0, layer.index, layer.resets, masks, *layer[7:])


def _run_reference(layer: Layer, keep: int, projections: Sequence[Tensor] = ()) -> Result:
    if not _autocasts(layer.x):
        return _reference.forward(layer, keep, projections)
    with torch.autocast(layer.x.device.type, enabled=False):
        return _reference.forward(layer, keep, projections)


def _run_kernels(layer: Layer, keep: int) -> Result:
    training = needs_grad(layer.x, layer.h0, layer.c0, layer.weights)
    return _as_result(layer.cell, _forward_op(*layer, KEEP_GATES if training else keep, keep), keep)


# An op returns a list of tensors, so these convert to and from the tuples that may hold None.


def _present(parts: Result | Gradients) -> list[Tensor]:
    tensors: list[Tensor] = []
    for part in parts:
        if part is not None:
            tensors += part if isinstance(part, list) else (part,)
    return tensors


def _as_result(cell: str, parts: Sequence[Any], keep: int) -> Result:
    c, kept = (parts[2], parts[3:]) if cell == "lstm" else (None, parts[2:])
    states = kept[0] if keep >= KEEP_STATES else None
    return Result(parts[0], parts[1], c, states, kept[1] if keep >= KEEP_GATES else None)


def _as_gradients(
    layer: Layer, parts: list[Tensor], of_x: bool, of_weights: bool, of_gates: bool
) -> Gradients:
    rest = iter(parts)
    return Gradients(
        next(rest) if of_x else None,
        [next(rest) for _ in layer.weights] if of_weights else None,
        next(rest),
        next(rest) if layer.cell == "lstm" else None,
        next(rest) if of_gates else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    layer, (kept, ctx.keep) = Layer(*inputs[:_FIELDS]), inputs[_FIELDS:]
    result = _as_result(layer.cell, output, kept)
    ctx.mark_non_differentiable(*output[len(output) - (kept - ctx.keep) :])
    ctx.settings = layer[7:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(result.states, result.gates, layer.x, *layer[2:7], *layer.weights)


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    states, gates, x, h0, c0, index, resets, masks, *weights = ctx.saved_tensors
    layer = Layer(x, weights, h0, c0, index, resets, masks, *ctx.settings)
    upstream = _as_result(layer.cell, grads, ctx.keep)
    of_x, of_weights = ctx.needs_input_grad[0], any(ctx.needs_input_grad[1])
    rest = [None] * (_FIELDS - 2)

    # The kernels give first derivatives through the output, the final state and the LSTM's cells.
    unusual = upstream.gates is not None or (upstream.states is not None and layer.cell != "lstm")
    if unusual or torch.is_grad_enabled() or batched(*grads):
        x_grad, h0_grad, c0_grad, *weight_grads = _backward_by_reference(layer, upstream, ctx.keep)
        return x_grad, weight_grads, h0_grad, c0_grad, *rest

    if gates is None:  # a program exported under no_grad, and trained after all
        states, gates = _forward_op(*layer, KEEP_GATES, KEEP_NOTHING)[-2:]
    parts = _backward_op(*layer, states, gates, *upstream[:4], of_x, of_weights, False)
    found = _as_gradients(layer, parts, of_x, of_weights, False)
    return (
        found.x,
        found.weights or [None] * len(weights),
        None if h0 is None else found.h0,
        None if c0 is None else found.c0,
        *rest,
    )


def _backward_by_reference(layer: Layer, upstream: Result, keep: int) -> list[Tensor | None]:
    twice = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = (layer.x, layer.h0, layer.c0, *layer.weights)
        inputs: list[Any] = [
            None if tensor is None else tensor.view_as(tensor) for tensor in tensors
        ]
        layer = layer._replace(x=inputs[0], h0=inputs[1], c0=inputs[2], weights=inputs[3:])
        result = _run_reference(_cast(layer, torch.float32), keep)
        return reference_gradients(result, upstream, inputs, twice)


# `kept` says what is returned, and `wanted` how much of that is for more than backward.
@define_op(
    "recurrent",
    schema=f"({LAYER_SCHEMA}, int kept, int wanted) -> Tensor[]",
    fake=lambda *args: _present(empty_result(Layer(*args[:_FIELDS]), args[_FIELDS])),
    save=_save,
    backward=_backward,
)
def _forward_op(*args: Any) -> list[Tensor]:
    layer = Layer(*args[:_FIELDS])
    return _present(kernels(__name__, layer.x).forward(layer, args[_FIELDS]))


@define_op(
    "recurrent_backward",
    schema=(
        f"({LAYER_SCHEMA}, Tensor states, Tensor gates, Tensor? output_grad, Tensor? h_grad, "
        "Tensor? c_grad, Tensor? states_grad, bool of_x, bool of_weights, bool of_gates"
        ") -> Tensor[]"
    ),
    fake=lambda *args: _present(empty_gradients(Layer(*args[:_FIELDS]), *args[-3:])),
)
def _backward_op(*args: Any) -> list[Tensor]:
    layer = Layer(*args[:_FIELDS])
    return _present(kernels(__name__, layer.x).backward(layer, *args[_FIELDS:]))

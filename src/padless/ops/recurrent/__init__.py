"""Recurrent layers, in one or both directions, over any layout. Callers check the input."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from padless._core.dtypes import autocasts, result_dtype, wide_dtype
from padless._core.route import Route, tracing
from padless.ops.dropout_add import dropout
from padless.ops.recurrent import _cpu, _op, _reference, _released, _scan, _supplied  # noqa: F401
from padless.ops.recurrent._buffers import empty_result, map_floats, map_weights
from padless.ops.recurrent._layer import (
    KEEP_GATES,
    KEEP_NOTHING,
    KEEP_STATES,
    Gradients,
    Layer,
    Result,
    Upstream,
    Weights,
)
from padless.ops.recurrent._route import choose_route, choose_shortcut, triton_is_faster
from padless.ops.recurrent._scan import scan_is_faster
from padless.ops.recurrent._torch import writable
from padless.ops.recurrent.cells import CELLS

__all__ = [
    "CELLS",
    "KEEP_GATES",
    "KEEP_NOTHING",
    "KEEP_STATES",
    "Gradients",
    "Layer",
    "Result",
    "Upstream",
    "Weights",
    "choose_shortcut",
    "layer_gradients",
    "run_layer",
    "run_stack",
    "scan_is_faster",
    "serve",
    "triton_is_faster",
    "writable",
]


def run_layer(layer: Layer) -> Result:
    """Run `layer` under autograd. Results have the dtype of `x`, or autocast's if that is on."""
    route = choose_route(layer)
    if route == "cpu" and layer.x.dtype == torch.float32 and not autocasts(layer.x):
        result = _op.forward(layer)
        return result if layer.keep == KEEP_GATES else _as_asked(layer, result)

    dtype = result_dtype(layer.x)
    cast = _cast(layer, _working_dtype(dtype, route))
    if route == "reference":
        result = _reference.forward(cast)
    elif route == "torch" and not tracing():
        result = _scan.forward(cast)
    else:
        result = _op.forward(cast._replace(recompute=True) if route == "torch" else cast)
    parts = [p if p is None or p.dtype == dtype else p.to(dtype) for p in _as_asked(layer, result)]
    return Result(*parts)  # type: ignore[arg-type]


def run_stack(
    layer: Layer, deeper: Sequence[list[Weights]], p: float, recurrent_p: float
) -> Result:
    """Run `layer`, and on top of it layers with the `deeper` weights.

    The initial and final states hold those of every layer, and `keep` applies to the last. There
    is dropout of `p` between layers, and of `recurrent_p` on the state that the products see.
    """

    def run(each: Layer, depth: int) -> Result:
        if p and depth:
            each = each._replace(x=dropout(each.x, p))
        if recurrent_p:
            ones = each.x.new_ones(each.directions, each.batch, each.proj_size or each.hidden)
            each = each._replace(masks=dropout(ones, recurrent_p))
        return run_layer(each)

    return _each_layer(run, layer, deeper)


def serve(
    layer: Layer, deeper: Sequence[list[Weights]] = (), into: Result | None = None
) -> Result | None:
    """What `run_stack` gives without dropout, for a call that `choose_shortcut` gives to the CPU.

    One step at batch 1 is a few microseconds of arithmetic, and checking its arguments in Python
    takes longer. Here the kernel's own checks do. If they refuse a tensor this gives None, and the
    caller goes the long way, which either takes it or says what is wrong.
    """
    try:
        if not deeper:
            return _cpu.run(layer, into or empty_result(layer, KEEP_NOTHING))
        return _each_layer(lambda each, _: _cpu.run(each, empty_result(each)), layer, deeper)
    except ValueError:
        return None


def layer_gradients(layer: Layer, given: Upstream) -> Gradients:
    """Gradients of `layer`, outside autograd, from the states and gates supplied.

    They pass a clipped cell as if it had not been clipped. The layer's cell has a `derivative`. It
    has biases and an initial state, in one direction over full time-major rows, with no
    `cell_clip`, resets or masks.
    """
    dtype, layer = layer.x.dtype, layer._replace(keep=KEEP_GATES, for_backward=True)
    route = choose_route(layer)
    fused, wide = route in ("cpu", "triton"), wide_dtype(dtype)
    working = _working_dtype(dtype, route) if fused else wide
    with torch.no_grad():
        given = given._replace(
            supplied=True,
            states=_to(given.states, wide),
            gates=_to(given.gates, working),
            output_grad=_to(given.output_grad, working),
            states_grad=_to(given.states_grad, wide),
        )
        found = (_op.gradients if fused else _supplied.backward)(_cast(layer, working), given)
    return Gradients(
        x=_to(found.x, dtype),
        weights=map_weights(lambda grad: grad.to(dtype), found.weights),
        h0=found.h0.to(dtype),
        c0=_to(found.c0, dtype),
        gates=_to(found.gates, dtype),
    )


def _each_layer(
    run: Callable[[Layer, int], Result], layer: Layer, deeper: Sequence[list[Weights]]
) -> Result:
    if not deeper:
        return run(layer, 0)
    count, x, results = 1 + len(deeper), layer.x, []
    h0, c0 = [[None] * count if s is None else s.chunk(count) for s in (layer.h0, layer.c0)]
    for depth, weights in enumerate([layer.weights, *deeper]):
        keep = layer.keep if depth == count - 1 else KEEP_NOTHING
        each = layer._replace(x=x, weights=weights, h0=h0[depth], c0=c0[depth], keep=keep)
        results.append(run(each, depth))
        x = results[-1].output
    c = torch.cat([each.c for each in results]) if CELLS[layer.cell].has_c else None  # type: ignore[misc]
    return results[-1]._replace(h=torch.cat([each.h for each in results]), c=c)


def _as_asked(layer: Layer, result: Result) -> Result:
    """Without what was kept only for backward."""
    states = result.states if layer.keep >= KEEP_STATES else None
    gates = result.gates if layer.keep >= KEEP_GATES else None
    return Result(result.output, result.h, result.c, states, gates)


def _working_dtype(dtype: torch.dtype, route: Route) -> torch.dtype:
    """The CPU kernels and the reference work in float32, and their results are rounded."""
    return dtype if route in ("triton", "torch") else wide_dtype(dtype)


def _cast(layer: Layer, dtype: torch.dtype) -> Layer:
    # Only under autocast may the other tensors' dtype differ from that of `x`.
    if layer.x.dtype == dtype and not autocasts(layer.x):
        return layer
    return map_floats(lambda tensor: tensor.to(dtype), layer)


def _to(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)

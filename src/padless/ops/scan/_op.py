"""The registered ops of a recorded step, and its place in autograd."""

import functools
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from padless._core.define import BackwardPass, define_op
from padless._core.route import route_for
from padless.ops.scan import _cpu, _reference
from padless.ops.scan._call import Gradients, Scan, Scanned, Upstream
from padless.ops.scan._derivative import saved_width
from padless.ops.scan._graph import ancestors, parse


def _has_kernel(call: Scan) -> bool:
    x = call.inputs[0]
    return x.dtype is torch.float32 and route_for(x, has_triton=False) == "cpu"


def _empty_result(call: Scan) -> Scanned:
    x = call.inputs[0]
    rows, saves = x.shape[: call.rows.dims], call.for_backward and _has_kernel(call)
    return Scanned(
        [x.new_empty(state.shape) for state in call.initial],
        [x.new_empty((*rows, *shape)) for shape in parse(call.graph).shapes],
        x.new_empty((*rows, saved_width(call.graph))) if saves else None,
    )


def _empty_gradients(call: Scan, given: Upstream) -> Gradients:
    inputs = compress(call.inputs, given.of_inputs)
    parts = call.initial, inputs, compress(call.parameters, given.of_parameters)
    return Gradients(*([each.new_empty(each.shape) for each in part] for part in parts))


def _gradients_of_scan(given: BackwardPass) -> Scan:
    call, (saved,), grads, wanted, _ = given
    read = _tensors_read(call.graph)
    of_inputs = [flag and ("input", k) in read for k, flag in enumerate(wanted.inputs)]
    of_parameters = [flag and ("parameter", k) in read for k, flag in enumerate(wanted.parameters)]
    found = backward(call, Upstream(saved, grads.final, grads.outputs, of_inputs, of_parameters))
    return wanted._replace(
        initial=found.initial,
        inputs=_in_places(found.inputs, of_inputs),
        parameters=_in_places(found.parameters, of_parameters),
    )


@functools.lru_cache(256)
def _tensors_read(text: str) -> set[tuple[str, int]]:
    """The others get no gradient, which to an optimizer is not the same as one of zeros."""
    graph, kinds = parse(text), {"input": "input", "parameter": "parameter", "product": "parameter"}
    nodes = ancestors([*graph.states, *graph.outputs])
    return {(kinds[node.op], node.attrs[0]) for node in nodes if node.op in kinds}


def _in_places(found: list[Tensor], wanted: list[bool]) -> list[Any]:
    grads = iter(found)
    return [next(grads) if is_wanted else None for is_wanted in wanted]


def _flops(call: Scan) -> int:
    """Of the products, at every row of the inputs."""
    graph = parse(call.graph)
    products = [n for n in ancestors([*graph.states, *graph.outputs]) if n.op == "product"]
    rows = call.inputs[0].shape[: call.rows.dims].numel()
    return 2 * rows * sum(node.width * node.args[0].width for node in products)


@define_op(
    "scan",
    fake=_empty_result,
    save=lambda call, result: (call, [result.saved]),
    constants=lambda call, result: [result.saved],
    backward=_gradients_of_scan,
    reference=_reference.forward,
    flops=_flops,
)
def forward(call: Scan) -> Scanned:
    if _has_kernel(call):
        return _cpu.forward(call)
    # Results must have the strides of `_empty_result`, and be no one's views.
    final, outputs, _ = _reference.forward(call)
    dense = torch.contiguous_format
    return Scanned(*([each.clone(memory_format=dense) for each in p] for p in (final, outputs)))  # type: ignore[arg-type]


@define_op("scan_backward", fake=_empty_gradients, flops=lambda call, given: 2 * _flops(call))
def backward(call: Scan, given: Upstream) -> Gradients:
    if _has_kernel(call):
        return _cpu.backward(call, given)
    wanted: Any = call._replace(
        rows=call.rows._replace(index=None),
        initial=[True] * len(call.initial),  # type: ignore[list-item]
        inputs=given.of_inputs,  # type: ignore[arg-type]
        parameters=given.of_parameters,  # type: ignore[arg-type]
        seed=None,
    )
    with torch.no_grad():
        grads = Scanned(given.final_grads, given.output_grads)  # type: ignore[arg-type]
        right = forward.differentiate(_reference.forward, call, grads, wanted)
    found = _empty_gradients(call, given)
    for name, outs in zip(found._fields, found, strict=True):
        asked = compress(getattr(right, name), getattr(wanted, name))
        for out, grad in zip(outs, asked, strict=True):
            out.zero_() if grad is None else out.copy_(grad)
    return found

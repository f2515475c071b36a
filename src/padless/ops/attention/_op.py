"""The registered ops of attention, and its place in autograd."""

from types import ModuleType

import torch
from torch import Tensor

from padless import _torch as torch_names
from padless._core.define import BackwardPass, define_op
from padless._core.random import draw_seed
from padless._core.route import Route, kernels, route_for, tracing
from padless.ops.attention import _onnx, _reference, _torch
from padless.ops.attention._call import Call, Gradients, Result, empty_result

_WIDEST_HEAD = 128  # whose tiles fit in every card's shared memory


def attend(call: Call) -> Tensor:
    """Run a checked call that has no seed yet, by the route that suits it."""
    route = _route(call)
    # The reference and torch's groups read the offsets on the host, which no graph can.
    eager = not (tracing() or call.q.is_meta)
    if call.dropout_p:
        if route == "torch" and eager:
            return _torch.attention(call)  # its own dropout is far cheaper than a seeded mask
        call = call._replace(seed=draw_seed(call.q))
    if route == "reference" and (eager or torch_names.transformed()):
        return _reference.attention(call)
    return _forward(call).out


def _route(call: Call) -> Route:
    route = route_for(call.q)
    if route != "triton":
        return route
    plain = call.activation == "softmax" and call.bias is None and call.q.dtype != torch.float64
    return route if plain and max(call.q.shape[2], call.v.shape[2]) <= _WIDEST_HEAD else "torch"


def _back_end(call: Call) -> ModuleType:
    return kernels(__package__, "torch" if call.q.dtype == torch.float64 else _route(call))


def _gradients(given: BackwardPass) -> Call:
    call, wanted = given.call, given.wanted
    if given.grads.out is None:
        return wanted._replace(q=None, k=None, v=None, bias=None)
    found = _backward(call, Result(*given.saved), given.grads.out)
    return wanted._replace(q=found.q, k=found.k, v=found.v, bias=found.bias)


@define_op(
    "attention",
    fake=empty_result,
    save=lambda call, result: (call, result),
    backward=_gradients,
    reference=lambda call: Result(_reference.attention(call), None),
    onnx=_onnx.forward,
)
def _forward(call: Call) -> Result:
    return _back_end(call).forward(call)


def _empty_gradients(call: Call, result: Result, out_grad: Tensor) -> Gradients:
    given = call.q, call.k, call.v, call.bias
    return Gradients(*[x if x is None else x.new_empty(x.shape) for x in given])  # type: ignore[arg-type]


@define_op("attention_backward", fake=_empty_gradients)
def _backward(call: Call, result: Result, out_grad: Tensor) -> Gradients:
    return _back_end(call).backward(call, result, out_grad)

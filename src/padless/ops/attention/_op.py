"""The registered ops of attention, and its place in autograd."""

from types import ModuleType

import torch
from torch import Tensor

from padless import _torch as torch_names
from padless._core.define import BackwardPass, define_op
from padless._core.route import kernels, route_for, tracing
from padless.ops.attention import _onnx, _reference, _torch
from padless.ops.attention._call import Call, Gradients, Result, empty_result


def attend(call: Call) -> Tensor:
    """Run a checked call that has no seed yet, by the route that suits it."""
    route = route_for(call.q, has_triton=False)
    # The reference and torch's groups read the offsets on the host, which no graph can.
    eager = not (tracing() or call.q.is_meta)
    if call.dropout_p:
        if route == "torch" and eager:
            return _torch.attention(call)  # its own dropout is far cheaper than a seeded mask
        call = call._replace(seed=torch.randint(2**63 - 1, (), device=call.q.device))
    if route == "reference" and (eager or torch_names.transformed()):
        return _reference.attention(call)
    return _forward(call).out


def _back_end(q: Tensor) -> ModuleType:
    route = "torch" if q.dtype == torch.float64 else route_for(q, has_triton=False)
    return kernels(__package__, route)


def _gradients(given: BackwardPass) -> Call:
    call, wanted = given.call, given.wanted
    if given.grads.out is None:
        return wanted._replace(q=None, k=None, v=None, bias=None)
    found = _backward(call, Result(*given.saved), given.grads.out)
    return wanted._replace(**found._asdict())


@define_op(
    "attention",
    fake=empty_result,
    save=lambda call, result: (call, result),
    backward=_gradients,
    reference=lambda call: Result(_reference.attention(call), None),
    onnx=_onnx.forward,
)
def _forward(call: Call) -> Result:
    return _back_end(call.q).forward(call)


def _empty_gradients(call: Call, result: Result, out_grad: Tensor) -> Gradients:
    given = call.q, call.k, call.v, call.bias
    return Gradients(*[x if x is None else x.new_empty(x.shape) for x in given])  # type: ignore[arg-type]


@define_op("attention_backward", fake=_empty_gradients)
def _backward(call: Call, result: Result, out_grad: Tensor) -> Gradients:
    return _back_end(call.q).backward(call, result, out_grad)

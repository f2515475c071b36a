"""Softmax, sums and running sums along each row, for each feature by itself."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from padless._backend import native
from padless._core.define import BackwardPass, define_op
from padless._core.dtypes import FLOAT_DTYPES
from padless._core.route import route_for, tracing
from padless.ops.segments._rows import row_ids
from padless.ops.segments.along import _onnx, _torch

__all__ = ["along_rows"]

# `sum_each` gives each item its row's sum.
Function = Literal[
    "softmax", "log_softmax", "logsumexp", "sum", "sum_each", "cumsum", "reverse_cumsum"
]
_TRANSPOSES: dict[str, Function] = {
    "sum_each": "sum_each",
    "cumsum": "reverse_cumsum",
    "reverse_cumsum": "cumsum",
}


class _Call(NamedTuple):
    function: Function
    x: Tensor  # [N, D]
    offsets: Tensor


def along_rows(function: Function, values: Tensor, offsets: Tensor) -> Tensor:
    """A result for each of `values`, or for each row, in their dtype. This checks the offsets.

    Sums are taken in at least float32. Only the sums take integers.
    """
    total, *item = values.shape
    call = _Call(
        function, values if len(item) == 1 else values.reshape(total, math.prod(item)), offsets
    )
    # The `torch` back end is plain PyTorch, and so is this op's reference too.
    route = route_for(values, has_triton=False)
    as_op = _has_kernel(values) or (route != "reference" and tracing())
    result = _along_rows(call) if as_op else _torch.along_rows(*call)
    return result if len(item) == 1 else result.view(result.shape[0], *item)


def _has_kernel(x: Tensor) -> bool:
    fused = x.dtype in FLOAT_DTYPES and x.dtype != torch.float64
    return fused and route_for(x, has_triton=False) == "cpu"


def _save(call: _Call, result: Tensor) -> tuple[_Call, tuple[Tensor, ...]]:
    if call.function == "logsumexp":
        return call, ()
    kept = (result,) if call.function.endswith("softmax") else ()
    # What is left of `x` has no elements, and tells backward how many items there were.
    return call._replace(x=call.x.new_empty(call.x.shape[0], 0)), kept


def _backward(given: BackwardPass) -> _Call:
    """From differentiable functions, so that it has a derivative too."""
    (function, x, offsets), grad = given.call, given.grads
    if function == "softmax":
        (y,), grad = given.saved, grad * given.saved[0]
        grad = torch.addcmul(grad, y, along_rows("sum_each", grad, offsets), value=-1)
    elif function == "log_softmax":
        grad = torch.addcmul(
            grad, given.saved[0].exp(), along_rows("sum_each", grad, offsets), value=-1
        )
    elif function in _TRANSPOSES:
        grad = along_rows(_TRANSPOSES[function], grad, offsets)
    else:
        grad = grad.index_select(0, row_ids(offsets, x.shape[0]))
        grad = grad if function == "sum" else grad * along_rows("softmax", x, offsets)
    return given.wanted._replace(x=grad)


def _empty(call: _Call) -> Tensor:
    reduces = call.function in ("sum", "logsumexp")
    return call.x.new_empty(
        call.offsets.shape[0] - 1 if reduces else call.x.shape[0], call.x.shape[1]
    )


@define_op("along_rows", fake=_empty, save=_save, backward=_backward, onnx=_onnx.along_rows)
def _along_rows(call: _Call) -> Tensor:
    function, x, offsets = call
    if not _has_kernel(x):
        return _empty(call).copy_(_torch.along_rows(*call))
    out = _empty(call)
    native().along_rows(
        function, x.contiguous(), offsets.contiguous(), out, torch.get_num_threads()
    )
    return out

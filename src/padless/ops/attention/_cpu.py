"""Buffers for the kernels in `csrc/attention`."""

import torch
from torch import Tensor

from padless._backend import native
from padless._core.memory import pooled_empty
from padless._core.philox import cutoff
from padless.ops.attention._call import Call, Gradients, Result, empty_result
from padless.ops.attention._reference import host_offsets


def forward(call: Call) -> Result:
    result, threads = empty_result(call), torch.get_num_threads()
    try:
        native().attention_forward(call, *_dropout(call), *result, threads)
    except ValueError:  # asking the kernel about the strides is quicker than asking torch
        host_offsets(call)  # which says what is wrong with them, if they were overwritten
        native().attention_forward(_with_strides(call), *_dropout(call), *result, threads)
    return result


def backward(call: Call, result: Result, out_grad: Tensor) -> Gradients:
    if result.log_sums is None and call.activation == "softmax":  # exported under no_grad
        result = forward(call._replace(for_backward=True))
    q, k, v = (pooled_empty(x.shape) for x in call[:3])
    bias = None if call.bias is None else call.bias.new_empty(call.bias.shape)
    native().attention_backward(
        _with_strides(call),
        *_dropout(call),
        _readable(result.out),
        result.log_sums,
        _readable(out_grad),
        Gradients(q, k, v, bias),
        torch.get_num_threads(),
    )
    if (dtype := call.q.dtype) is not torch.float32:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return Gradients(q, k, v, bias)


def _dropout(call: Call) -> tuple[int, int]:
    """The seed and the cutoff."""
    return (0, 0) if call.seed is None else (seed := int(call.seed), cutoff(seed, call.dropout_p))


def _with_strides(call: Call) -> Call:
    dense = [x if x is None else x.contiguous() for x in call[3:6]]
    return Call(*map(_readable, call[:3]), *dense, *call[6:])  # type: ignore[arg-type, call-arg]


def _readable(x: Tensor) -> Tensor:
    """The kernels take any strides but the features'."""
    return x if x.stride(2) == 1 else x.contiguous()

"""The GRU, with its reset gate after the recurrent product, as in torch, or before it.

Its gates are r, z and n. The fourth slot is n's recurrent product, which is saved if the reset
comes after it.
"""

import triton
import triton.language as tl  # noqa: F401 - the interpreter needs it in every module of kernels

from padless.ops.recurrent._triton.activations import sigmoid, tanh
from padless.ops.recurrent._triton.cells._cell import TritonCell


@triton.jit
def _after_forward(slots, before, peephole, clip):
    r, z = sigmoid(slots[0]), sigmoid(slots[1])
    n = tanh(slots[2] + r * slots[3])
    h = (1 - z) * n + z * before
    return h, h, (r, z, n, slots[3])


@triton.jit
def _after_backward(gates, h, before, dh, dc, peephole, clip):
    r, z, n, product = gates
    dz, dn, d_before = _update_backward(z, n, before, dh)
    return (_reset_backward(r, product, dn), dz, dn, dn * r), d_before


@triton.jit
def _before_forward(slots, before, peephole, clip):
    r, z = sigmoid(slots[0]), sigmoid(slots[1])
    n = tanh(slots[2] + slots[3])
    h = (1 - z) * n + z * before
    return h, h, (r, z, n)


@triton.jit
def _before_backward(gates, h, before, dh, dc, peephole, clip):
    r, z, n = gates
    dz, dn, d_before = _update_backward(z, n, before, dh)
    return (r, dz, dn, dn), d_before  # the first is replaced


@triton.jit
def _update_backward(z, n, before, dh):
    return dh * (before - n) * z * (1 - z), dh * (1 - z) * (1 - n * n), dh * z


@triton.jit
def _reset_backward(r, scaled, grad):
    """The gradient of the reset gate's slot, from that of `r * scaled`."""
    return grad * scaled * r * (1 - r)


GRU = TritonCell("gru", _after_forward, _after_backward, separate_gates=1)

GRU_RESET_BEFORE = TritonCell(
    "gru_reset_before",
    _before_forward,
    _before_backward,
    separate_gates=1,
    reset=sigmoid,
    reset_backward=_reset_backward,
)

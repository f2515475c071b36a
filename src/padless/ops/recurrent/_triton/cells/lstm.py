"""The LSTM. Its gates are i, f, g and o, and its peepholes those of i, f and o."""

import triton
import triton.language as tl

from padless.ops.recurrent._triton.activations import sigmoid, tanh
from padless.ops.recurrent._triton.cells._cell import TritonCell


@triton.jit
def _forward(slots, before, peephole, clip):
    i, f, g, o = slots
    if len(peephole) > 0:
        i += peephole[0] * before
        f += peephole[1] * before
    i, f, g = sigmoid(i), sigmoid(f), tanh(g)
    c = f * before + i * g
    c = tl.where(c > clip, clip, tl.where(c < -clip, -clip, c))  # which leaves NaN alone
    if len(peephole) > 0:
        o += peephole[2] * c
    o = sigmoid(o)
    return _output(c, o), c, (i, f, g, o)


@triton.jit
def _output(c, o):
    return o * tanh(c)


@triton.jit
def _backward(gates, c, before, dh, dc, peephole, clip):
    i, f, g, o = gates
    squashed = tanh(c)
    do = dh * squashed * o * (1 - o)
    dc += dh * o * (1 - squashed * squashed)
    if len(peephole) > 0:
        dc += do * peephole[2]
    # The saved c is exact, and 16-bit gates are not. So c says whether it is at the clip, and the
    # gates only whether it got there without being clipped.
    dc = tl.where((tl.abs(c) >= clip) & (tl.abs(f * before + i * g) != clip), 0.0, dc)
    di, df, dg = dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g)
    dc *= f
    grads = (di, df, dg, do)
    if len(peephole) > 0:
        dc += di * peephole[0] + df * peephole[1]
        grads += (di * before, df * before, do * c)
    return grads, dc


LSTM = TritonCell("lstm", _forward, _backward, peepholes=3, output=_output, output_gate=3)

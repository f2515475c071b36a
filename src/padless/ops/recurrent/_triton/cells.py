"""Each cell's arithmetic, in float32, on a block of sequences by units.

`x` holds each gate's input product with the biases, and `products` its recurrent product. The
backward functions give the gradients of the gates before their activations.
"""

import triton
import triton.language as tl

from padless.ops.recurrent._triton import shapes
from padless.ops.recurrent._triton.arithmetic import sigmoid, tanh

LSTM, GRU = tl.constexpr(shapes.LSTM), tl.constexpr(shapes.GRU)


@triton.jit
def lstm(x, products, before, peephole, clip, forget_bias):
    """`h`, `c` and the gates. `peephole` is empty if there is none, and `clip` infinite."""
    i, f, o = x[0] + products[0], x[1] + products[1] + forget_bias, x[3] + products[3]
    if len(peephole) > 0:
        i += peephole[0] * before
        f += peephole[1] * before
    i, f, g = sigmoid(i), sigmoid(f), tanh(x[2] + products[2])
    c = f * before + i * g
    c = tl.where(c > clip, clip, tl.where(c < -clip, -clip, c))  # which leaves NaN alone
    if len(peephole) > 0:
        o += peephole[2] * c
    o = sigmoid(o)
    return o * tanh(c), c, (i, f, g, o)


@triton.jit
def lstm_backward(gates, c, before, dh, dc, peephole, clip):
    """The gradients of the gates, and of `before`."""
    i, f, g, o = gates
    squashed = tanh(c)
    do = dh * squashed * o * (1 - o)
    dc += dh * o * (1 - squashed * squashed)
    if len(peephole) > 0:
        dc += do * peephole[2]
    # The saved cell is exact where 16-bit gates are not. They only tell a tie from a clipped cell.
    dc = tl.where((tl.abs(c) >= clip) & (tl.abs(f * before + i * g) != clip), 0.0, dc)
    di, df, dg = dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g)
    dc *= f
    if len(peephole) > 0:
        dc += di * peephole[0] + df * peephole[1]
    return (di, df, dg, do), dc


@triton.jit
def gru_gates(x, products):
    return sigmoid(x[0] + products[0]), sigmoid(x[1] + products[1])


@triton.jit
def gru(x, reset_product, z, before):
    """`h` and the candidate, whose recurrent product has met the reset gate on one side."""
    n = tanh(x[2] + reset_product)
    return (1 - z) * n + z * before, n


@triton.jit
def gru_backward(gates, before, dh):
    """The gradients of `z` and `n`, and the part of that of `before` which skips the products."""
    z, n = gates[1], gates[2]
    return dh * (before - n) * z * (1 - z), dh * (1 - z) * (1 - n * n), dh * z


@triton.jit
def reset_backward(r, scaled, grad):
    """The gradient of the reset gate, from that of `r * scaled`."""
    return grad * scaled * r * (1 - r)

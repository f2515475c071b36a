"""The gates' activations."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x):
    # Near zero the exponential form cancels, and the series is exact to float32.
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    far = 1 - 2 / (1 + tl.exp2(x * 2.8853900817779268))
    return tl.where(square < 0.0625, x + x * square * series, far)

"""Products of blocks, at a chosen precision."""

import triton
import triton.language as tl

from padless._core.gpu.numbers import INTERPRETED, narrow, widen

# How the operands of a product are held.
HALF, TF32, EXACT = range(3)
_TF32, _EXACT = tl.constexpr(TF32), tl.constexpr(EXACT)


@triton.jit
def operand(x, dtype: tl.constexpr, PRECISION: tl.constexpr):
    """`x`, which is float32 or `dtype`, as `dot` takes it."""
    if PRECISION == _TF32:
        # Tensor cores truncate the last 13 bits, which biases products toward zero. This scaling
        # removes the bias on average, for a quarter of the work of rounding each number.
        x *= 1 + 0.72 / 2048
    elif x.dtype != dtype:
        x = narrow(x, dtype)
    return x


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b` in float32. Exact float32 takes three TF32 products of split operands."""
    if INTERPRETED:
        a, b = _as_read(a, PRECISION), _as_read(b, PRECISION)
    return tl.dot(a, b, total, input_precision="tf32x3" if PRECISION == _EXACT else "tf32")


@triton.jit
def _as_read(x, PRECISION: tl.constexpr):
    """The float32 number that a tensor core takes `x` to be."""
    if PRECISION == _TF32:
        x = (x.to(tl.uint32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)
    return widen(x)

"""Conversions for kernels, which compute in float32 or float64 whatever they load and store.

Triton's interpreter truncates to bfloat16 and computes on its bits as if they were integers, so
16-bit values go through `widen` and `narrow` and never through `.to`.
"""

import triton
import triton.language as tl

from padless._core.gpu import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def widen(x):
    """`x` as float32, unless it is float64."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """A wide `x`, rounded to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        x = x.to(dtype)
    return x


@triton.jit
def load(pointers, mask):
    """Wide values, and zeros where `mask` is false. It may be None."""
    return widen(tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0))


@triton.jit
def store(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.constexpr_function
def wide_type(dtype):
    """The dtype that `widen` gives."""
    return tl.float64 if dtype == tl.float64 else tl.float32


@triton.jit
def divide(x, y):
    """Correctly rounded, which `/` is not in float32."""
    return x / y if y.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def root(x):
    """Correctly rounded, which `tl.sqrt` is not in float32."""
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def only_if(flag, mask):
    """`flag & mask` for a scalar `flag`. In the interpreter, that would not be a mask."""
    return tl.where(flag, mask, False)

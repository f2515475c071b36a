import triton
import triton.language as tl
from torch import Tensor

from padless._core.gpu.launch import INTERPRETED, ceil_div, kernel
from padless._core.gpu.numbers import load, store
from padless._core.gpu.random import kept

# 16 elements for each of 128 threads. The interpreter's cost is per program.
_BLOCK = 2**15 if INTERPRETED else 2048


def dropout_add(
    x: Tensor, y: Tensor | None, out: Tensor, seed: Tensor, p: float, scale: float
) -> None:
    count = x.numel()
    grid = (ceil_div(count, _BLOCK),)
    _dropout_add(grid, x, y, out, seed, count, int(p * 2**32), scale, _BLOCK)


@kernel(unaligned=["SEED"])
def _dropout_add(
    X, Y, OUT, SEED, count: tl.int64, share: tl.int64, scale: tl.float64, BLOCK: tl.constexpr
):
    block = tl.program_id(0).to(tl.int64)
    # A mask that depends on `count` splits loads into single elements, so only the last has one.
    if (block + 1) * BLOCK <= count:
        _apply(X, Y, OUT, SEED, block, None, share, scale, BLOCK)
    else:
        for part in range(4):  # whole, it would double the registers of every block
            _apply(X, Y, OUT, SEED, 4 * block + part, count, share, scale, BLOCK // 4)


@triton.jit
def _apply(X, Y, OUT, SEED, block, count, share, scale, BLOCK: tl.constexpr):
    at = block * BLOCK + tl.arange(0, BLOCK)
    mask = None if count is None else at < count
    x = load(X + at, mask)
    base = 0.0 if Y is None else load(Y + at, mask)

    flags = kept(SEED, block * (BLOCK // 8) + tl.arange(0, BLOCK // 8), share).reshape(BLOCK)
    store(OUT + at, tl.where(flags, x * tl.full((), scale, x.dtype) + base, base), mask)

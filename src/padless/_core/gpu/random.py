"""Dropout's draws, which are those of `_core/philox.py`."""

import triton
import triton.language as tl


@triton.jit
def kept(SEED, counters, share):
    """`[..., 2, 2, 2]`: which of each counter's eight elements are kept. `share` is `p * 2**32`."""
    seed = tl.load(SEED)
    cutoff = (((seed & 0xFFFF) + share) >> 16).to(tl.uint32)
    a, b, c, d = tl.randint4x(seed, counters)
    words = tl.join(tl.join(a, c), tl.join(b, d)).to(tl.uint32, bitcast=True)
    return tl.join(words & 0xFFFF, words >> 16) >= cutoff

"""The random numbers behind dropout masks, in plain PyTorch. `csrc/core/philox.h` is the same."""

from typing import TypeVar

import torch
from torch import Tensor

Seed = TypeVar("Seed", int, Tensor)

_WORD = 0xFFFFFFFF


def cutoff(seed: Seed, p: float) -> Seed:
    """The smallest 16-bit draw that keeps an element.

    The seed decides whether `p * 2**16` is rounded up or down, so that `p` holds on average even
    when it is closer to 0 or 1 than 16 bits can tell.
    """
    return ((seed & 0xFFFF) + int(p * 2**32)) >> 16


def philox(seed: Tensor, counters: Tensor) -> Tensor:
    """`[..., 8]`: what Philox4x32-10 gives for each counter, as 16-bit numbers, low bits first."""
    a, b, c, d = counters & _WORD, (counters >> 32) & _WORD, counters * 0, counters * 0
    for step in range(10):
        low_key = (seed + step * 0x9E3779B9) & _WORD
        high_key = ((seed >> 32) + step * 0xBB67AE85) & _WORD
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # wrapping leaves the 64 bits right
        a, b = ((second >> 32) & _WORD) ^ b ^ low_key, second & _WORD
        c, d = ((first >> 32) & _WORD) ^ d ^ high_key, first & _WORD
    halves = [half for word in (a, b, c, d) for half in (word & 0xFFFF, word >> 16)]
    return torch.stack(halves, dim=-1)

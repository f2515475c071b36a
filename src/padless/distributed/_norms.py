"""The norm of gradients that lie on several shards, with the same bits however they are divided."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from torch import Tensor

_UNIT = 1074 + 53  # every float is a whole multiple of 2^-_UNIT, even as frexp splits it
_CHUNK = 2**16  # rows


def partial_norm(grads: Sequence[Tensor], order: float) -> int | float:
    """A shard's share: the largest magnitude, or else the exact sum of the rows' sums of powers."""
    total, largest = 0, 0.0
    with np.errstate(all="ignore"):
        for rows in (chunk.numpy() for each in grads for chunk in each.split(_CHUNK)):
            if order == math.inf:
                largest = float(np.abs(rows).max(initial=largest))
                continue
            sums = (np.square(rows) if order == 2 else np.abs(rows) ** order).sum(axis=1)
            if np.isfinite(sums).all():
                total += _exact_sum(sums.astype(np.float64))
            else:
                largest += float(sums.max())
    return total if order < math.inf and largest == 0 else largest


def total_norm(shares: Sequence[int | float], order: float) -> float:
    floats = [share for share in shares if isinstance(share, float)]
    if floats:  # the order is infinite, or a sum is not finite
        return float(np.max(floats))
    return float(Fraction(int(sum(shares)), 2**_UNIT)) ** (1 / order)


def _exact_sum(values: np.ndarray) -> int:
    fractions, exponents = np.frexp(values)
    digits = (fractions * 2**53).astype(np.int64)
    total = 0
    for shift, half in ((0, digits & (2**26 - 1)), (26, digits >> 26)):  # whose sums are exact
        sums = np.bincount(exponents + 1074, half)
        total += sum(int(sums[place]) << (place + shift) for place in sums.nonzero()[0].tolist())
    return total

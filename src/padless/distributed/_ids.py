"""What follows from an id alone: its key, its hash, its bucket and its shard.

Checkpoints depend on these definitions. csrc/tables/id_hash.h computes the same, bit for bit.
"""

from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless._backend import native
from padless._core.checks import check_integer

BUCKETS = 2**16
_INTEGERS = {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}

# SplitMix64's constants, as int64s.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64


class Route(NamedTuple):
    """Each id once, with `distinct[positions] == ids`; and how many in turn are each shard's."""

    distinct: Tensor
    positions: Tensor
    sizes: list[int]


def as_keys(op: str, ids: Any) -> Tensor:
    """Integers of any type as int64. One of 2^63 or more keeps its 64 bits, and so is negative."""
    if not isinstance(ids, Tensor):
        # NumPy would round a list that has both small numbers and large ones to floats.
        array = np.asarray(ids, None if hasattr(ids, "__array__") else object)
        if array.dtype.kind not in "iu":
            bits = [_bits(op, each) for each in array.flat]
            array = np.array(bits, np.uint64).reshape(array.shape)
        elif np.ma.is_masked(ids):
            raise ValueError(f"{op}: ids must not be masked.")
        return torch.from_numpy(array.astype(np.int64))
    if ids.dtype == torch.uint64:
        return ids.view(torch.int64)
    if ids.dtype not in _INTEGERS and ids.numel():  # empty lists make a tensor of floats
        raise TypeError(f"{op}: ids must be integers, got {ids.dtype}.")
    return ids.long()


def _bits(op: str, id_: Any) -> int:
    if isinstance(id_, Decimal) and id_.is_finite() and id_ == int(id_):
        id_ = int(id_)
    if isinstance(id_, Tensor) and id_.dim() == 0:
        id_ = id_.item()
    return check_integer(op, "each id", id_, -(2**63), 2**64 - 1) % 2**64


def route(ids: Tensor, shards: int) -> Route:
    """Route `[N]` contiguous int64 ids on the host."""
    distinct, positions = torch.empty_like(ids), torch.empty_like(ids, dtype=torch.int32)
    sizes = native().route_ids(ids, shards, distinct, positions, torch.get_num_threads())
    return Route(distinct[: sum(sizes)], positions, sizes)


def bucket_range(shard: int, shards: int) -> range:
    """The buckets of a shard: those for which `bucket * shards // BUCKETS == shard`."""
    return range(-(-shard * BUCKETS // shards), -(-(shard + 1) * BUCKETS // shards))


def buckets_of(ids: Tensor) -> Tensor:
    return _shift(mix(ids), 48)


def mix(x: Tensor) -> Tensor:
    """The output function of SplitMix64."""
    x = x + GOLDEN
    x = (x ^ _shift(x, 30)) * _FIRST
    x = (x ^ _shift(x, 27)) * _SECOND
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)

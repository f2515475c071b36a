"""Batches of a fixed number of items, in place of a fixed number of rows."""

import heapq
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch.utils.data import Sampler

from padless._core.checks import Integers, as_integers, check_integer, first_true

_OP = "TokenBatchSampler"


class TokenBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold as many rows as fit in `max_tokens` items.

    Nothing is padded, so rows are not sorted by length. An epoch has each row once. In a process
    group each rank takes its share, and all get the same number of batches: the largest are split
    to make it so, and a row is repeated only if there are too few to split.

    Args:
        lengths: The length of each row of the dataset. None may be above `max_tokens`.
        shuffle: Take the rows in a random order, which follows `seed` and `set_epoch`.
        num_replicas: By default the size of torch's default process group, or else 1.
        rank: By default this process's rank there.

    Example:
        >>> list(TokenBatchSampler([3, 1, 4, 2], max_tokens=5, shuffle=False))
        [[0, 1], [2], [3]]
    """

    def __init__(
        self,
        lengths: Integers,
        max_tokens: int,
        shuffle: bool = True,
        seed: int = 0,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        sizes = as_integers(_OP, "lengths", lengths).cpu()
        self.max_tokens = check_integer(_OP, "max_tokens", max_tokens, 1, 2**62)
        if (bad := (sizes < 0) | (sizes > self.max_tokens)).any():
            raise ValueError(
                f"{_OP}: lengths must be from 0 to max_tokens, {max_tokens}, but row "
                f"{first_true(bad)} has length {int(sizes[first_true(bad)])}. Cut long rows, as "
                "with batch[:, -max_tokens:]."
            )
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        if num_replicas is None:
            num_replicas = torch.distributed.get_world_size() if grouped else 1
        self.num_replicas = check_integer(_OP, "num_replicas", num_replicas, 1)
        if rank is None and self.num_replicas > 1 and not grouped:
            raise ValueError(
                f"{_OP}: with num_replicas={num_replicas} and no process group, pass rank."
            )
        if rank is None:
            rank = torch.distributed.get_rank() if self.num_replicas > 1 else 0
        self.rank = check_integer(_OP, "rank", rank, 0, self.num_replicas - 1)
        self.shuffle, self.seed, self.epoch = shuffle, check_integer(_OP, "seed", seed), 0
        self._lengths = sizes.numpy().copy()
        self._cached: tuple[int, list[np.ndarray]] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Call this before each epoch, as with `DistributedSampler`, for a new order."""
        self.epoch = check_integer(_OP, "epoch", epoch, 0)

    def __iter__(self) -> Iterator[list[int]]:
        return (rows.tolist() for rows in self._batches())

    def __len__(self) -> int:
        """The number of batches in this epoch. Another order may give a few more or fewer."""
        return len(self._batches())

    def _batches(self) -> list[np.ndarray]:
        if self._cached is None or self._cached[0] != self.epoch:
            order = np.arange(len(self._lengths))
            if self.shuffle:
                np.random.default_rng([self.seed % 2**64, self.epoch]).shuffle(order)
            spans = _evened(_spans(self._lengths[order], self.max_tokens), self.num_replicas)
            # If there are still too few, the last ranks repeat the first batches.
            count = len(spans) + -len(spans) % self.num_replicas
            own = [spans[at % len(spans)] for at in range(self.rank, count, self.num_replicas)]
            self._cached = self.epoch, [order[start:end] for start, end in own]
        return self._cached[1]


def _spans(lengths: np.ndarray, most: int) -> list[tuple[int, int]]:
    offsets, bounds = np.concatenate([[0], lengths.cumsum()]), [0]
    while bounds[-1] < len(lengths):
        bounds.append(int(offsets.searchsorted(offsets[bounds[-1]] + most, "right")) - 1)
    return list(pairwise(bounds))


def _evened(spans: list[tuple[int, int]], ranks: int) -> list[tuple[int, int]]:
    """The spans in order, split until they are a multiple of `ranks` or each is one row."""
    most_rows_first = [(start - end, start, end) for start, end in spans]
    heapq.heapify(most_rows_first)
    while len(most_rows_first) % ranks and most_rows_first[0][0] < -1:
        _, start, end = heapq.heappop(most_rows_first)
        middle = (start + end) // 2
        heapq.heappush(most_rows_first, (start - middle, start, middle))
        heapq.heappush(most_rows_first, (middle - end, middle, end))
    return sorted((start, end) for _, start, end in most_rows_first)

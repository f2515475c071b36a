"""Where the tokens of a batch lie in each layout, and the order of its sequences by length."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from padless.ops.segments._checks import check_batch_sizes, checked_offsets, offsets_from_lengths
from padless.ops.segments._rows import coordinates, count_above, lengths_of, running_sum

# Each has its own kind of int64 `index`:
#
#   ragged       [N, ...]      offsets [B + 1]
#   packed       [N, ...]      batch sizes [T], on the CPU; sequences are numbered longest first
#   time_major   [T, B, ...]   lengths [B], or None if every row is full
#   batch_first  [B, T, ...]   the same
Layout = Literal["ragged", "packed", "time_major", "batch_first"]


class LengthOrder(NamedTuple):
    """A batch's sequences, longest first, so that those which reach any step are the first few.

    Its tensors are on the host. A sequence's place in this order is its rank.

    Attributes:
        order: `[B]` the number of the sequence at each rank.
        lengths: `[B]` by rank.
        starts: `[B]` by rank. Token `t` of a sequence is in row `starts[rank] + steps[t]`.
        steps: `[T]` or longer.
        batch_sizes: `[T]` how many sequences reach each step.
    """

    order: Tensor
    lengths: Tensor
    starts: Tensor
    steps: Tensor
    batch_sizes: Tensor

    def tokens(self) -> tuple[Tensor, Tensor]:
        """The step and the rank of every token, in a PackedSequence's order."""
        return coordinates(running_sum(self.batch_sizes))

    def rows(self, step: Tensor, rank: Tensor, reverse: bool = False) -> Tensor:
        """Where some tokens lie. In `reverse`, steps count from each sequence's end."""
        if reverse:
            step = self.lengths.index_select(0, rank) - 1 - step
        return self.starts.index_select(0, rank) + self.steps.index_select(0, step)

    def chunks(self, most_padding: float) -> list[tuple[int, int]]:
        """Cut time into dense chunks: for each, its steps and the sequences at its first step.

        A sequence that ends within a chunk is padded to that chunk's end. No chunk has more than
        `most_padding` such tokens.
        """
        chunks: list[tuple[int, int]] = []
        sizes, spans = self.batch_sizes.unique_consecutive(return_counts=True)
        padding = steps = count = 0
        for size, span in zip(sizes.tolist(), spans.tolist(), strict=True):
            padding += (count - size) * span
            if not chunks or padding > most_padding:
                chunks.append((0, 0))
                padding, steps, count = 0, 0, size
            steps += span
            chunks[-1] = steps, count
        return chunks


def length_order(
    op: str, layout: Layout, index: Tensor | None, batch: int, x: Tensor
) -> LengthOrder:
    """Check the `index` of `x`, which is `[*rows, features]`. This waits for the device."""
    index = None if index is None else index.cpu()
    sequences, rows = torch.arange(batch, device="cpu"), math.prod(x.shape[:-1])
    if layout == "ragged" and index is not None:
        longest = checked_offsets(op, index, rows)[1] or 0
        starts, lengths, steps = index[:-1], lengths_of(index), torch.arange(longest, device="cpu")
    elif layout == "packed" and index is not None:
        check_batch_sizes(op, index, batch, rows)
        starts, lengths, steps = sequences, count_above(index, batch), running_sum(index)
    else:
        width = x.shape[1 if layout == "batch_first" else 0]
        lengths = torch.full_like(sequences, width) if index is None else index
        offsets_from_lengths(op, lengths, width=width)
        starts, steps = sequences, torch.arange(width, device="cpu")
        starts, steps = (
            (starts * width, steps) if layout == "batch_first" else (starts, steps * batch)
        )
    lengths, order = lengths.sort(descending=True, stable=True)
    return LengthOrder(order, lengths, starts[order], steps, count_above(lengths))

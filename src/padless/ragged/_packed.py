"""Where each item lies in a PackedSequence: step by step, and longest row first within a step."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padless._core.checks import check_packed, first_true
from padless.ops import segments
from padless.ops.segments import running_sum


class Packing(NamedTuple):
    """The layout of a PackedSequence, apart from its data.

    Attributes:
        lengths: `[B]` on the host, in the rows' own order.
        batch_sizes: `[T]` on the host: how many rows reach each step.
        order: `[B]` on the data's device: the rows, longest first. None if they are in order.
        rows: `[N]` on the data's device: the row of each packed item.
        steps: `[N]` on the data's device: its step.
    """

    lengths: Tensor
    batch_sizes: Tensor
    order: Tensor | None
    rows: Tensor
    steps: Tensor

    @staticmethod
    def plan(op: str, lengths: Tensor, device: torch.device, enforce_sorted: bool) -> Packing:
        """The layout that torch gives rows of these lengths."""
        lengths = lengths.cpu()
        if lengths.shape[0] == 0 or not lengths.all():
            fault = f"row {first_true(lengths == 0)} is" if len(lengths) else "the batch is"
            raise PackingError(
                f"{op}: {fault} empty, which a PackedSequence cannot hold. Use padless.Ragged "
                "instead: it can, and the layers of padless.nn take it directly."
            )
        order = None
        if not enforce_sorted:
            # Not a stable sort, so that ties fall as they do in torch.
            order = segments.to_device(torch.sort(lengths, descending=True).indices, device)
        elif (rises := lengths[1:] > lengths[:-1]).any():
            row = first_true(rises) + 1
            raise PackingError(
                f"{op}: with enforce_sorted=True the longest rows must come first, but row {row} "
                f"has length {int(lengths[row])} after {int(lengths[row - 1])}. "
                "Pass enforce_sorted=False."
            )
        return Packing._locate(lengths, segments.count_above(lengths), order, device)

    @staticmethod
    def of(op: str, packed: PackedSequence) -> Packing:
        """The layout of an existing PackedSequence, which may have been put together by hand."""
        if not isinstance(packed, PackedSequence):
            raise TypeError(f"{op}: expected a PackedSequence, got {type(packed).__name__}.")
        check_packed(op, packed)
        data, batch_sizes, order, ranks = packed
        batch_sizes = batch_sizes.long()
        if (batch_sizes.diff() > 0).any() or (batch_sizes < 1).any():
            raise PackingError(
                f"{op}: batch_sizes must be positive and never rise, got {batch_sizes}."
            )
        if (total := int(batch_sizes.sum())) != data.shape[0]:
            raise PackingError(
                f"{op}: batch_sizes add up to {total}, but data has {data.shape[0]} items."
            )
        lengths = segments.count_above(batch_sizes)
        if ranks is not None:
            host_ranks = ranks.cpu().long()
            if not torch.equal(host_ranks.sort().values, torch.arange(len(lengths), device="cpu")):
                raise PackingError(
                    f"{op}: unsorted_indices must name each of the {len(lengths)} rows once, "
                    f"got {host_ranks}."
                )
            lengths = lengths[host_ranks]
        # Like torch, go by unsorted_indices alone.
        order = None if ranks is None else segments.invert(ranks.long()).to(data.device)
        return Packing._locate(lengths, batch_sizes, order, data.device)

    @staticmethod
    def _locate(
        lengths: Tensor, batch_sizes: Tensor, order: Tensor | None, device: torch.device
    ) -> Packing:
        starts = running_sum(batch_sizes)
        steps, ranks = segments.coordinates(segments.to_device(starts, device), int(starts[-1]))
        rows = ranks if order is None else order.index_select(0, ranks)
        return Packing(lengths, batch_sizes, order, rows, steps)

    def positions(self, offsets: Tensor) -> Tensor:
        """Where each packed item lies when the rows are laid end to end."""
        return offsets.index_select(0, self.rows) + self.steps

    def pack(self, values: Tensor, offsets: Tensor) -> PackedSequence:
        data = segments.gather_items(values, self.positions(offsets))
        return PackedSequence(data, self.batch_sizes, self.order)

    def pack_padded(self, padded: Tensor, batch_first: bool) -> PackedSequence:
        data = segments.from_grid(padded, self.rows, self.steps, batch_first)
        return PackedSequence(data, self.batch_sizes, self.order)

    def pad(self, data: Tensor, width: int, batch_first: bool, fill: float) -> Tensor:
        count = self.lengths.shape[0]
        if batch_first:
            return segments.to_grid(data, self.rows, self.steps, (count, width), fill)
        return segments.to_grid(data, self.steps, self.rows, (width, count), fill)


class PackingError(ValueError, RuntimeError):
    """A batch that cannot be packed. Code written for torch catches it as a RuntimeError."""


def check_same_packing(
    op: str, name: str, packed: PackedSequence, other_name: str, other: PackedSequence
) -> None:
    for field in ("batch_sizes", "sorted_indices"):
        ours, theirs = getattr(packed, field), getattr(other, field)
        if ours is not theirs and (ours is None or theirs is None or not torch.equal(ours, theirs)):
            raise ValueError(
                f"{op}: {name} must be packed as {other_name} is, but its {field} are {ours}, "
                f"not {theirs}."
            )

"""Offsets and their checks, from operators that ONNX has."""

import torch
from torch import Tensor

from padless.ops.segments._rows import lengths_of, running_sum


def unless(faults: Tensor, index: Tensor) -> Tensor:
    """`index`, in a graph that fails if any of `faults` is set.

    ONNX has no assertion, but its Gather must reject a position that is out of range.
    """
    # A sum is safe on an empty tensor, where ONNX's other reductions are not.
    return index + index.new_zeros(1).index_select(0, faults.long().sum().reshape(1))


def checked_offsets(op: str, offsets: Tensor, total: int) -> Tensor:
    faults = torch.cat([offsets[:1] != 0, lengths_of(offsets) < 0, offsets[-1:] != total])
    return unless(faults, offsets)


def checked_lengths(lengths: Tensor, width: int | None) -> Tensor:
    return unless(lengths < 0 if width is None else (lengths < 0) | (lengths > width), lengths)


def offsets_from_lengths(op: str, lengths: Tensor, total: int | None, width: int | None) -> Tensor:
    offsets = running_sum(checked_lengths(lengths, width))
    return offsets if total is None else unless(offsets[-1:] != total, offsets)


def same_offsets(op: str, level: int, first: Tensor, other: Tensor) -> Tensor:
    return (first != other).long().sum() == 0


def checked_indices(op: str, rows: Tensor, count: int) -> Tensor:
    return unless((rows < -count) | (rows >= count), torch.where(rows < 0, rows + count, rows))


def step_positions(op: str, offsets: Tensor, step: int) -> Tensor:
    short = lengths_of(offsets) <= (step if step >= 0 else -step - 1)
    return unless(short, (offsets[:-1] if step >= 0 else offsets[1:]) + step)

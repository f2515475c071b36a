"""Checks on offsets and lengths, which work both eagerly and inside a traced graph."""

import operator

import torch
from torch import Tensor

from padless import _torch
from padless._core.checks import differ, first_true
from padless._core.define import define_op
from padless._core.late_errors import await_checks, check_contents
from padless.ops.segments import _onnx
from padless.ops.segments._host_copies import known_to_be_equal
from padless.ops.segments._rows import running_sum

# Up to this many numbers, a list is quicker to check than a tensor.
_FEW = 128


def checked_offsets(op: str, offsets: Tensor, total: int) -> tuple[Tensor, int | None]:
    """Check that `offsets` rise from 0 to `total`. Returns them, and the longest row if known."""
    if offsets.shape[0] == 0:
        raise ValueError(
            f"{op}: offsets is empty, but position 0 must hold 0. A batch of no sequences has "
            "offsets [0]."
        )
    if torch.compiler.is_compiling():
        return _checked_offsets(op, offsets, total), None
    return offsets, check_contents(_check_offsets, op, offsets, total)


def offsets_from_lengths(
    op: str, lengths: Tensor, *, total: int | None = None, width: int | None = None
) -> tuple[Tensor, int | None]:
    """The offsets of rows of these lengths, and the longest row if known.

    No length may be negative or above `width`, and they must add up to `total`.
    """
    if torch.compiler.is_compiling():
        return _offsets_from_lengths(op, lengths, total, width), None
    return running_sum(lengths), check_contents(_check_lengths, op, lengths, total, width)


def check_same_offsets(op: str, level: int, first: Tensor, other: Tensor) -> None:
    if differ(first.shape[0], other.shape[0]):
        raise ValueError(
            f"{op}: the batches must have the same rows, but one has {first.shape[0] - 1} "
            f"{_rows_at(level)}s and another has {other.shape[0] - 1}."
        )
    if torch.compiler.is_compiling():
        # Nothing else uses the op's result, so without the assertion it would be optimised away.
        same = _same_offsets(op, level, first, other)
        _torch.assert_async(same, "the batches must have the same lengths")
    elif not known_to_be_equal(first, other):
        check_contents(_check_same, op, level, first, other)


# These two guard a read that follows at once, so they wait for a device's answer.
@define_op(
    "checked_indices",
    fake=lambda op, rows, count: torch.empty_like(rows),
    onnx=_onnx.checked_indices,
)
def checked_indices(op: str, rows: Tensor, count: int) -> Tensor:
    """`rows`, checked against a batch of `count` rows, with negative ones counted from its end."""
    outside = (rows < -count) | (rows >= count)
    if outside.any():
        row = int(rows[first_true(outside)])
        raise IndexError(f"{op}: row {row} is out of range for a batch of {count} rows.")
    return torch.where(rows < 0, rows + count, rows)


@define_op(
    "step_positions",
    fake=lambda op, offsets, step: offsets.new_empty(offsets.shape[0] - 1),
    onnx=_onnx.step_positions,
)
def step_positions(op: str, offsets: Tensor, step: int) -> Tensor:
    """Where item `step` of each row lies among the values. Every row must have one."""
    await_checks(offsets)
    lengths = offsets.diff()
    short = lengths <= (step if step >= 0 else -step - 1)
    if short.any():
        row = first_true(short)
        raise IndexError(
            f"{op}: step {step} is out of range for row {row}, of length {int(lengths[row])}. "
            "A slice, or padless.pool with 'first' or 'last', allows short rows."
        )
    return (offsets[:-1] if step >= 0 else offsets[1:]) + step


def check_batch_sizes(op: str, batch_sizes: Tensor, batch: int, total: int) -> None:
    """Check a PackedSequence's sizes, which torch's own kernels take on trust."""
    sizes = batch_sizes.tolist()
    if sizes != sorted(sizes, reverse=True):
        raise ValueError(f"{op}: batch_sizes must not increase, got {sizes}.")
    if sizes and not 0 <= sizes[-1] <= sizes[0] <= batch:
        raise ValueError(f"{op}: batch_sizes must be from 0 to {batch}, got {sizes}.")
    if sum(sizes) != total:
        raise ValueError(f"{op}: batch_sizes add up to {sum(sizes)}, but there are {total} values.")


def _rows_at(level: int) -> str:
    return "inner row" if level else "row"


def _check_offsets(op: str, offsets: Tensor, total: int) -> int:
    if type(offsets) is Tensor and 1 < offsets.numel() <= _FEW and not _torch.intercepted():
        bounds = offsets.tolist()
        if bounds[0] == 0 and bounds[-1] == total and bounds == sorted(bounds):
            return max(map(operator.sub, bounds[1:], bounds))
    start, end = int(offsets[0]), int(offsets[-1])
    if start != 0:
        raise ValueError(f"{op}: offsets must start at 0, but position 0 holds {start}.")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        at = first_true(falls) + 1
        raise ValueError(
            f"{op}: offsets must not decrease, but position {at} holds {int(offsets[at])} "
            f"after {int(offsets[at - 1])}."
        )
    if end != total:
        raise ValueError(
            f"{op}: offsets must end at the number of values, {total}, but position "
            f"{offsets.shape[0] - 1} holds {end}."
        )
    return longest_row(offsets)


def longest_row(offsets: Tensor) -> int:
    return int(offsets.diff().max()) if offsets.shape[0] > 1 else 0


def _check_lengths(op: str, lengths: Tensor, total: int | None, width: int | None) -> int:
    shortest, longest = map(int, lengths.aminmax()) if lengths.shape[0] else (0, 0)
    if shortest < 0:
        row = first_true(lengths < 0)
        raise ValueError(
            f"{op}: lengths must be at least 0, but row {row} has length {int(lengths[row])}."
        )
    if width is not None and longest > width:
        row = first_true(lengths > width)
        raise ValueError(
            f"{op}: row {row} has length {int(lengths[row])}, but the padded width is {width}."
        )
    # Bounding the longest as well catches lengths whose sum wraps around.
    if total is not None and (longest > total or int(lengths.sum()) != total):
        raise ValueError(
            f"{op}: lengths add up to {sum(lengths.tolist())}, but there are {total} values."
        )
    return longest


def _check_same(op: str, level: int, first: Tensor, other: Tensor) -> None:
    if not torch.equal(first, other):
        row = first_true(first != other) - 1
        raise ValueError(
            f"{op}: the batches must have the same lengths, but {_rows_at(level)} {row} has "
            f"length {int(first.diff()[row])} in one and {int(other.diff()[row])} in another."
        )


@define_op(
    "checked_offsets",
    fake=lambda op, offsets, total: torch.empty_like(offsets),
    onnx=_onnx.checked_offsets,
)
def _checked_offsets(op: str, offsets: Tensor, total: int) -> Tensor:
    check_contents(_check_offsets, op, offsets, total)
    return offsets.clone()


@define_op(
    "offsets_from_lengths",
    fake=lambda op, lengths, total, width: lengths.new_empty(lengths.shape[0] + 1),
    onnx=_onnx.offsets_from_lengths,
)
def _offsets_from_lengths(op: str, lengths: Tensor, total: int | None, width: int | None) -> Tensor:
    check_contents(_check_lengths, op, lengths, total, width)
    return running_sum(lengths)


@define_op(
    "same_offsets",
    fake=lambda op, level, first, other: first.new_empty((), dtype=torch.bool),
    onnx=_onnx.same_offsets,
)
def _same_offsets(op: str, level: int, first: Tensor, other: Tensor) -> Tensor:
    check_contents(_check_same, op, level, first, other)
    return first.new_ones((), dtype=torch.bool)

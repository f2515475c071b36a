"""Checks on offsets and lengths, which work both eagerly and inside a traced graph."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from padless.ragged._deferred import check_later, raise_deferred

Integers: TypeAlias = Tensor | Sequence[int] | np.ndarray[Any, Any]


def check_contents(check: Callable[..., int | None], *args: Any) -> int | None:
    """Call `check(*args)` with every tensor among `args` on the host.

    Every check that reads a tensor's contents goes through here. Its result is handed back only
    if the tensors were on the host already, so that no caller comes to rely on a device's reply.
    On a GPU the check runs, and may raise, during a later call: see `_deferred`.
    """
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if all(tensor.is_cpu for tensor in tensors):
        return check(*args)
    if all(tensor.is_cuda for tensor in tensors):
        check_later(check, args, tensors[0].device)
    elif not any(tensor.is_meta for tensor in tensors):
        check(*(arg.cpu() if isinstance(arg, Tensor) else arg for arg in args))
    return None


def await_checks(offsets: Tensor) -> None:
    """Hear the verdict on offsets that lie on a GPU, before trusting them as positions."""
    if offsets.is_cuda and not torch.compiler.is_compiling():
        raise_deferred(wait=True)


def as_integers(op: str, name: str, data: Integers) -> Tensor:
    """`data` as a contiguous one-dimensional int64 tensor, on the device where it lies."""
    if not isinstance(data, Tensor):
        try:
            # The copy keeps later writes to an array from undoing the checks.
            data = torch.tensor(data.copy() if isinstance(data, np.ndarray) else data)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{op}: {name} must be integers, got {data!r:.80}.") from error
        if data.numel() == 0:
            data = data.long()
    if data.dim() != 1:
        raise ValueError(f"{op}: {name} must be one-dimensional, got shape {list(data.shape)}.")
    if data.dtype != torch.int64:
        if data.is_floating_point() or data.is_complex() or data.dtype == torch.bool:
            raise TypeError(f"{op}: {name} must be integers, got {data.dtype}{_sample(data)}.")
        data = data.long()
    return data.contiguous()


def _sample(data: Tensor) -> str:
    if torch.compiler.is_compiling() or data.is_meta or data.numel() == 0:
        return ""
    row = first_true(data != data.round()) if data.is_floating_point() else 0
    return f" (row {row} is {data[row].item()})"


def first_true(mask: Tensor) -> int:
    return int(mask.byte().argmax())


def checked_offsets(op: str, offsets: Tensor, total: int) -> tuple[Tensor, int | None]:
    """Check that `offsets` rise from 0 to `total`. Returns them, and the longest row if known."""
    if offsets.shape[0] == 0:
        raise ValueError(
            f"{op}: offsets is empty, but position 0 must hold 0. A batch of no sequences has "
            "offsets [0]."
        )
    if torch.compiler.is_compiling():
        return torch.ops.padless.checked_offsets(op, offsets, total), None
    return offsets, check_contents(_check_offsets, op, offsets, total)


def offsets_from_lengths(
    op: str, lengths: Tensor, *, total: int | None = None, width: int | None = None
) -> tuple[Tensor, int | None]:
    """The offsets of rows of these lengths, and the longest row if known.

    No length may be negative or above `width`, and they must add up to `total`.
    """
    if torch.compiler.is_compiling():
        return torch.ops.padless.offsets_from_lengths(op, lengths, total, width), None
    return running_sum(lengths), check_contents(_check_lengths, op, lengths, total, width)


def running_sum(lengths: Tensor) -> Tensor:
    return torch.constant_pad_nd(lengths.cumsum(0), (1, 0))


def differ(size: int, other: int) -> bool:
    """`size != other`. Traced sizes that depend on data are compared when the graph runs."""
    if not torch.compiler.is_compiling():
        return size != other
    if torch.fx.experimental.symbolic_shapes.guard_or_false(size != other):
        return True
    torch._check(size == other)
    return False


def check_same_offsets(op: str, level: int, first: Tensor, other: Tensor) -> None:
    if differ(first.shape[0], other.shape[0]):
        raise ValueError(
            f"{op}: the batches must have the same rows, but one has {first.shape[0] - 1} "
            f"{_rows_at(level)}s and another has {other.shape[0] - 1}."
        )
    if torch.compiler.is_compiling():
        # Nothing else uses the op's result, so without the assertion it would be optimised away.
        same = torch.ops.padless.same_offsets(op, level, first, other)
        torch._assert_async(same, "the batches must have the same lengths")
    else:
        check_contents(_check_same, op, level, first, other)


def checked_indices(op: str, rows: Tensor, count: int) -> Tensor:
    """`rows`, checked against a batch of `count` rows, with negative ones counted from its end."""
    if torch.compiler.is_compiling():
        return torch.ops.padless.checked_indices(op, rows, count)
    return _checked_indices(op, rows, count)


def step_positions(op: str, offsets: Tensor, step: int) -> Tensor:
    """Where item `step` of each row lies among the values. Every row must have one."""
    if torch.compiler.is_compiling():
        return torch.ops.padless.step_positions(op, offsets, step)
    return _step_positions(op, offsets, step)


# These two guard a read that follows at once, so they wait for a device's answer.
def _checked_indices(op: str, rows: Tensor, count: int) -> Tensor:
    outside = (rows < -count) | (rows >= count)
    if outside.any():
        row = int(rows[first_true(outside)])
        raise IndexError(f"{op}: row {row} is out of range for a batch of {count} rows.")
    return torch.where(rows < 0, rows + count, rows)


def _step_positions(op: str, offsets: Tensor, step: int) -> Tensor:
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


def _rows_at(level: int) -> str:
    return "inner row" if level else "row"


def _check_offsets(op: str, offsets: Tensor, total: int) -> int:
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


@torch.library.custom_op("padless::checked_offsets", mutates_args=())
def _checked_offsets_op(op: str, offsets: Tensor, total: int) -> Tensor:
    check_contents(_check_offsets, op, offsets, total)
    return offsets.clone()


@_checked_offsets_op.register_fake
def _(op: str, offsets: Tensor, total: int) -> Tensor:
    return torch.empty_like(offsets)


@torch.library.custom_op("padless::offsets_from_lengths", mutates_args=())
def _offsets_from_lengths_op(
    op: str, lengths: Tensor, total: int | None, width: int | None
) -> Tensor:
    check_contents(_check_lengths, op, lengths, total, width)
    return running_sum(lengths)


@_offsets_from_lengths_op.register_fake
def _(op: str, lengths: Tensor, total: int | None, width: int | None) -> Tensor:
    return lengths.new_empty(lengths.shape[0] + 1)


@torch.library.custom_op("padless::same_offsets", mutates_args=())
def _same_offsets_op(op: str, level: int, first: Tensor, other: Tensor) -> Tensor:
    check_contents(_check_same, op, level, first, other)
    return first.new_ones((), dtype=torch.bool)


@_same_offsets_op.register_fake
def _(op: str, level: int, first: Tensor, other: Tensor) -> Tensor:
    return first.new_empty((), dtype=torch.bool)


torch.library.custom_op(
    "padless::checked_indices", _checked_indices, mutates_args=()
).register_fake(lambda op, rows, count: torch.empty_like(rows))
torch.library.custom_op("padless::step_positions", _step_positions, mutates_args=()).register_fake(
    lambda op, offsets, step: offsets.new_empty(offsets.shape[0] - 1)
)


def check_fill(op: str, name: str, fill: float, dtype: torch.dtype) -> None:
    """torch would drop the fraction of a value that is to stand among integers."""
    if not (dtype.is_floating_point or dtype.is_complex) and fill % 1 != 0:
        raise ValueError(
            f"{op}: {name} must be a whole number for values of {dtype}, got {fill!r}. Convert "
            "them first, with batch.float()."
        )

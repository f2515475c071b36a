"""How a kernel reports a bad id, offset or length without stopping, and with no wait on the host.

The kernel takes `FAULTS`, from `fault_record`, and reads its indices through the functions here,
which return only what is safe to use. The record lies in page-locked host memory and is touched
only on a fault. Its address never changes, so a CUDA graph reports to it on every replay.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core.late_errors import Record, add_record

BAD_ID, BAD_START, BAD_ORDER, BAD_END, NEGATIVE_LENGTH, BAD_LENGTH = map(tl.constexpr, range(6))
BAD_TARGET, BAD_NEGATIVE = map(tl.constexpr, range(6, 8))
# A call of several lookups adds a `label` to the kind: this times the lookup's number, from 1.
KINDS = tl.constexpr(8)

# In the words of the checks on the host.
_OUT_OF_RANGE = "{value} at position {at} is out of range for a table of {bound} rows."
_ERRORS = (
    (IndexError, f"id {_OUT_OF_RANGE}"),
    (ValueError, "offsets must start at 0, but position 0 holds {value}."),
    (ValueError, "offsets must not decrease, but position {at} holds {value} after {bound}."),
    (
        ValueError,
        "offsets must end at the number of values, {bound}, but position {at} holds {value}.",
    ),
    (ValueError, "lengths must be at least 0, but row {at} has length {value}."),
    (ValueError, "row {at} has length {value}, but the padded width is {bound}."),
    (IndexError, f"target {_OUT_OF_RANGE}"),
    (IndexError, f"negative {_OUT_OF_RANGE}"),
)


def fault_record(op: str, tensor: Tensor) -> Tensor:
    """The `FAULTS` argument for a kernel that works on `tensor`. Errors will name `op`."""
    return _record(op, tensor.device)


@functools.cache
def _record(op: str, device: torch.device) -> Tensor:
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{op}: run it once on {device} before capturing it in a CUDA graph.")
    with torch.inference_mode(False):
        record = torch.zeros(5, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
    explain = functools.partial(_explain, op)
    add_record(Record(record.numpy().data, device, explain))
    return record


def _explain(op: str, words: list[int]) -> Exception:
    _, kind, at, value, bound = words
    lookup, kind = divmod(kind, KINDS.value)
    error, message = _ERRORS[kind]
    label = f"{op}, lookup {lookup - 1}" if lookup else op
    return error(f"{label}: {message.format(at=at, value=value, bound=bound)}")


@triton.jit
def report(FAULTS, bad, kind, at, value, bound):
    """Record the `bad` element with the least position `at`, unless a fault is on record already.

    `bad` is a scalar or a block, and the others broadcast to it. Without a fault, the cost is one
    reduction of `bad`.
    """
    zero = tl.zeros((1,), tl.int64)
    if tl.max(bad.to(tl.int32) + zero.to(tl.int32)) != 0:  # noqa: SIM102 - `and` evaluates both
        if tl.atomic_xchg(FAULTS, 1, sem="relaxed") == 0:
            first = tl.min(tl.where(bad, at + zero, 2**62))
            chosen = bad & (at + zero == first)
            tl.store(FAULTS + 1, tl.max(tl.where(chosen, kind + zero, 0)))
            tl.store(FAULTS + 2, first)
            tl.store(FAULTS + 3, tl.max(tl.where(chosen, value + zero, -(2**63))))
            tl.store(FAULTS + 4, tl.max(tl.where(chosen, bound + zero, -(2**63))))


@triton.jit
def check_ids(FAULTS, ids, at, mask, rows, label=0):
    """Which of the `ids`, loaded from positions `at` under `mask`, are among a table's `rows`."""
    inside = (ids >= 0) & (ids < rows)
    report(FAULTS, mask & ~inside, BAD_ID + label, at, ids, rows)
    return mask & inside


@triton.jit
def load_spans(FAULTS, OFFSETS, row, mask, batch, total, label=0):
    """`start, end` of each `row`, with `0 <= start <= end <= total`; empty where `mask` is false.

    Loading all `batch` rows checks all the offsets. After a fault, rows may overlap or leave gaps.
    `FAULTS` is None where an earlier kernel has reported on the same offsets.
    """
    start = tl.load(OFFSETS + row, mask, 0).to(tl.int64)
    end = tl.load(OFFSETS + row + 1, mask, 0).to(tl.int64)
    if FAULTS is not None:
        late, falls = (row == 0) & (start != 0), end < start
        report(
            FAULTS,
            mask & (late | falls | ((row == batch - 1) & (end != total))),
            tl.where(late, BAD_START, tl.where(falls, BAD_ORDER, BAD_END)) + label,
            tl.where(late, 0, row + 1),
            tl.where(late, start, end),
            tl.where(falls, start, total),
        )
    start = tl.minimum(tl.maximum(start, 0), total)
    return start, tl.minimum(tl.maximum(end, start), total)


@triton.jit
def load_lengths(FAULTS, LENGTHS, row, mask, width):
    """The length of each `row` of a padded batch, from 0 to `width`; 0 where `mask` is false."""
    length = tl.load(LENGTHS + row, mask, 0).to(tl.int64)
    if FAULTS is not None:
        kind = tl.where(length < 0, NEGATIVE_LENGTH, BAD_LENGTH)
        report(FAULTS, (length < 0) | (length > width), kind, row, length, width)
    return tl.minimum(tl.maximum(length, 0), width)

"""The update kernel on a GPU: one launch for all the parameters that are alike.

Rows that may repeat are summed by the kernels of the lookup op's backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core.checks import check_same_device
from padless._core.dtypes import wide_dtype
from padless._core.gpu.arguments import (
    Arguments,
    address,
    columns_of,
    job_of,
    multiple,
    pointer,
    vector_size,
)
from padless._core.gpu.faults import check_ids, fault_record
from padless._core.gpu.launch import INTERPRETED, ceil_div, fitted, kernel
from padless._core.gpu.numbers import load, only_if, wide_type
from padless.ops.tables import _rules
from padless.ops.tables._rules import Update
from padless.ops.tables._triton.groups import Groups
from padless.ops.tables._triton.rules import (
    ROWWISE_ADAGRAD,
    TARGET_WORDS,
    Form,
    Targets,
    accumulate_rows,
    form_of,
    is_refused,
    squares_of,
    update_tile,
)
from padless.ops.tables._triton.specs import spec_of_rows
from padless.ops.tables._triton.uses import tile_for

# 8 elements for each of 128 threads, which leaves registers for Adam's four tensors.
_BLOCK = 2**16 if INTERPRETED else 1024
_CHECKED = 1024
_WORDS = tl.constexpr(6)


def update(op: str, updates: Sequence[Update]) -> None:
    alike: dict[tuple[Any, ...], list[Update]] = {}
    for each in updates:
        alike.setdefault(_likeness(op, each), []).append(each)
    batches, arguments, like = list(alike.values()), Arguments(), updates[0].grad
    faults = fault_record(op, like)
    targets = Targets(op, arguments, [[each.target for each in batch] for batch in batches])
    work = [
        _with_repeats(arguments, batch) if _repeats(batch[0]) else _Distinct(arguments, batch)
        for batch in batches
    ]
    words = arguments.upload(like)
    for each_work in work:
        each_work.prepare(words, faults)
    targets.begin_step(words)
    for each_work, batch, at in zip(work, batches, targets.starts, strict=True):
        form = form_of([each.target for each in batch])
        each_work.into_targets(at, batch[0].target.param, form)


def _repeats(update: Update) -> bool:
    return update.rows is not None and not update.distinct


def _likeness(op: str, update: Update) -> tuple[Any, ...]:
    """What the updates of one launch share. Kernels get bare addresses, so this checks sizes."""
    (step, param, state, count, width), rows, grad, keys, _ = update
    count = count if rows is None else rows.shape[0]
    wide = wide_dtype(param.dtype)
    if grad.numel() != count * width or grad.dtype not in (param.dtype, wide):
        raise ValueError(
            f"{op}: the gradient must be {count * width} elements of {param.dtype} or {wide}, "
            f"got {grad.numel()} of {grad.dtype}."
        )
    check_same_device(op, "the gradient", grad, "the parameter", param)
    for name, ids in (("rows", rows), ("keys", keys)):
        if ids is not None:
            check_same_device(op, name, ids, "the parameter", param)
            if ids.dtype != torch.int64 or ids.shape != (count,):
                raise ValueError(
                    f"{op}: {name} must be {count} of int64, got {list(ids.shape)} of {ids.dtype}."
                )
    flat = rows is None and step.kind != _rules.ROWWISE_ADAGRAD
    # One bias of an odd size must not stop the loads of every other parameter from being wide.
    odd = width % 8 != 0
    block = fitted(_BLOCK, width) if flat else None
    return step.kind, len(state), param.dtype, grad.dtype, block, odd, _repeats(update)


def _with_repeats(arguments: Arguments, updates: Sequence[Update]) -> Groups:
    """Each gradient is that of an `embedding`, at some distance in memory from the first."""
    first, tables = updates[0].grad, []
    for target, rows, grad, _, _ in updates:
        assert rows is not None
        column = (grad.data_ptr() - first.data_ptr()) // first.element_size()
        tables.append([spec_of_rows(rows, target.rows, target.width, column)])
    return Groups(arguments, tables, first)


class _Distinct:
    """Whole parameters, or distinct rows. It is used in the same way as `Groups`."""

    def __init__(self, arguments: Arguments, updates: Sequence[Update]) -> None:
        target, rows, self._grad = updates[0][:3]
        by_row = target.step.kind == _rules.ROWWISE_ADAGRAD
        widest = max(each.target.width for each in updates)
        counts = [each.target.rows if each.rows is None else each.rows.shape[0] for each in updates]
        tile, block = tile_for(widest, max(counts))
        if rows is None and not by_row:
            tile, block = 1, fitted(_BLOCK, widest)
        self._shape = (tile, block, by_row and widest > block)

        words: list[int] = []
        programs, checks, addresses = [], [], 0
        for (target, rows, grad, keys, _), count in zip(updates, counts, strict=True):
            bound, width = target.rows, target.width
            words += grad.data_ptr(), address(rows), address(keys), count, bound, width
            addresses |= grad.data_ptr()
            programs.append(ceil_div(count, tile) * (1 if by_row else ceil_div(width, block)))
            checks.append(0 if rows is None else ceil_div(count, _CHECKED))
        self._vector = vector_size(self._grad.itemsize, 0, addresses)
        self._at = arguments.add_integers(words)
        self._jobs, self._checks = arguments.add_jobs(programs), arguments.add_jobs(checks)

    def prepare(self, words: Tensor, faults: Tensor) -> None:
        self._words, (jobs_at, jobs, programs) = words, self._checks
        _check_rows((programs,), words, faults, self._at, jobs_at, jobs, _CHECKED)

    def into_targets(self, targets_at: int, param: Tensor, form: Form) -> None:
        jobs_at, jobs, programs = self._jobs
        _update_distinct(
            (programs,),
            *(self._words, param, self._grad, targets_at, self._at, jobs_at, jobs),
            *(*self._shape, min(self._vector, form.vector), form.kind, form.states),
        )


@kernel(unaligned=["ARGS"])
def _check_rows(
    ARGS,
    FAULTS,
    updates_at: tl.int64,
    jobs_at: tl.int64,
    updates: tl.int64,
    SIZE: tl.constexpr,
):
    index, number = job_of(ARGS + jobs_at, updates)
    UPDATE = ARGS + updates_at + index * _WORDS
    at = number * SIZE + tl.arange(0, SIZE)
    inside = at < tl.load(UPDATE + 3)
    check_ids(FAULTS, _load_or(UPDATE + 1, at, inside, at), at, inside, tl.load(UPDATE + 4))


@kernel(unaligned=["ARGS", "LIKE_PARAM", "LIKE_GRAD"])
def _update_distinct(
    ARGS,
    LIKE_PARAM,
    LIKE_GRAD,
    targets_at: tl.int64,
    updates_at: tl.int64,
    jobs_at: tl.int64,
    updates: tl.int64,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    TWO_PASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    KIND: tl.constexpr,
    STATES: tl.constexpr,
):
    """An update's words are its gradient, rows, keys and their count, and its target's shape."""
    dtype: tl.constexpr = LIKE_PARAM.dtype.element_ty
    index, number = job_of(ARGS + jobs_at, updates)
    TARGET, UPDATE = (
        ARGS + targets_at + index * TARGET_WORDS,
        ARGS + updates_at + index * _WORDS,
    )
    if is_refused(TARGET):
        return
    width = multiple(tl.load(UPDATE + 5), VECTOR)
    blocks = tl.cdiv(width, BLOCK).to(tl.int32)
    # A row-wise rule needs whole rows in one program. The others take one block each.
    programs_per_row = 1 if KIND == ROWWISE_ADAGRAD else blocks
    first = number.to(tl.int32) % programs_per_row
    at = (number.to(tl.int32) // programs_per_row).to(tl.int64) * TILE + tl.arange(0, TILE)
    live = at < tl.load(UPDATE + 3)
    rows = _load_or(UPDATE + 1, at, live, at)
    keys = _load_or(UPDATE + 2, at, live, rows)
    GRAD = pointer(tl.load(UPDATE), LIKE_GRAD.dtype.element_ty, VECTOR) + at[:, None] * width

    divisors = None
    if TWO_PASSES:
        squares = tl.zeros((TILE,), wide_type(dtype))
        for block in range(blocks):
            columns = columns_of(block, BLOCK)
            grad = load(GRAD + columns, live[:, None] & (columns < width))
            squares += squares_of(TARGET, rows, live, columns, width, grad, dtype, VECTOR)
        divisors = accumulate_rows(TARGET, rows, live, width, squares)
    for block in range(blocks if TWO_PASSES else 1):
        columns = columns_of(first + block, BLOCK)
        grad = load(GRAD + columns, live[:, None] & (columns < width))
        update_tile(
            TARGET, rows, keys, live, columns, width, grad, divisors, dtype, VECTOR, KIND, STATES
        )


@triton.jit
def _load_or(WORD, at, mask, otherwise):
    """From the int64 tensor whose address is in `WORD`, unless there is none."""
    IDS = tl.load(WORD)
    return tl.where(
        IDS != 0, tl.load(IDS.to(WORD.dtype) + at, only_if(IDS != 0, mask), 0), otherwise
    )

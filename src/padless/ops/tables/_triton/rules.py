"""The optimizers' rules, for the kernels that apply them. See `_update_reference.py`.

A target is a parameter, its state and the numbers of a step, as words in `Arguments`. `begin_step`
runs between the kernels that check ids and those that update. It refuses the step if any kernel has
found a fault that has not been raised yet: on the CPU, that would have stopped the program by now.
"""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core import late_errors
from padless._core.dtypes import wide_dtype
from padless._core.gpu.arguments import Arguments, address, pointer, real, vector_size
from padless._core.gpu.launch import kernel
from padless._core.gpu.numbers import divide, load, only_if, root, store
from padless.ops.tables import _rules
from padless.ops.tables._rules import NextStep, Target

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = map(
    tl.constexpr, (_rules.SGD, _rules.ADAGRAD, _rules.ROWWISE_ADAGRAD, _rules.ADAM)
)

# A target's words. The last six are for `begin_step`.
_LAYOUT = struct.Struct("9q15d")
PARAM, STATE, COUNT, RATE, NUMBER, NESTEROV, REFUSED = map(tl.constexpr, (0, 1, 4, 5, 6, 7, 8))
LR, SIGN, DECAY, SHRINK, BETA1, ONE_MINUS_BETA1, BETA2, ONE_MINUS_BETA2, EPS = map(
    tl.constexpr, range(9, 18)
)
FIRST_ONE_MINUS_BETA1, LR_DECAY, DECOUPLED, BIAS_BETA1, BIAS_BETA2, EPS_BETA = map(
    tl.constexpr, range(18, 24)
)
TARGET_WORDS = tl.constexpr(24)


class Form(NamedTuple):
    """What targets must share to be updated by one kernel."""

    kind: int
    states: int
    vector: int


class Targets:
    """Add this to the arguments, upload them, and call `begin_step` before any kernel that updates.

    It reads the fault records that exist when it is made.

    Attributes:
        starts: Where each batch of targets starts in the arguments.
    """

    def __init__(self, op: str, arguments: Arguments, batches: Sequence[Sequence[Target]]) -> None:
        self.starts, count = [], 0
        for batch in batches:
            self.starts.append(arguments.add(b"".join([_pack(op, each) for each in batch])))
            count += len(batch)
        records = _record_addresses(batches[0][0].param.device, len(late_errors.records))
        self._numbers = (self.starts[0], count, arguments.add_integers(records), len(records))

    def begin_step(self, words: Tensor) -> None:
        _begin_step((1,), words, *self._numbers)


def form_of(targets: Sequence[Target]) -> Form:
    """The form of targets that have the same rule and dtype."""
    step, param, states, _, _ = targets[0]
    size, counts, addresses = param.itemsize, 0, 0
    for _, param, state, _, width in targets:
        counts |= width
        addresses |= param.data_ptr()
        for tensor in state if step.kind != _rules.ROWWISE_ADAGRAD else ():
            # A 16-bit parameter's state has elements of twice the size, and so the alignment.
            addresses |= tensor.data_ptr() >> (size == 2)
    return Form(step.kind, len(states), vector_size(size, counts, addresses))


def _pack(op: str, target: Target) -> bytes:
    step, param, state, rows, width = target
    wide = wide_dtype(param.dtype)
    size = rows if step.kind == _rules.ROWWISE_ADAGRAD else rows * width
    tensors = [param.data_ptr(), 0, 0, 0]
    for place, tensor in enumerate(state, 1):
        if tensor.dtype is not wide or tensor.numel() != size or tensor.device != param.device:
            raise ValueError(
                f"{op}: a parameter of shape {list(param.shape)} on {param.device} needs state of "
                f"{size} {wide} elements there, got {tensor.numel()} {tensor.dtype} on "
                f"{tensor.device}. Make a new optimizer after resizing a parameter."
            )
        tensors[place] = tensor.data_ptr()
    if not isinstance(step, NextStep):
        numbers = (*step[2:11], step.one_minus_beta1, 0, 0, 0, 0, 0)
        return _LAYOUT.pack(*tensors, 0, 0, step.number, step.nesterov, 0, *numbers)
    rule = step.rule
    adam, beta2 = rule.kind == _rules.ADAM, rule.betas[1]
    beta1 = rule.betas[0] if adam else rule.momentum
    one_minus_beta1 = 1 - (beta1 if adam else rule.dampening)
    decoupled = rule.weight_decay if rule.decoupled_weight_decay else 0
    return _LAYOUT.pack(
        *(*tensors, address(step.steps), address(step.rate), step.number, rule.nesterov, 0),
        *(rule.lr, -1 if rule.maximize else 1, rule.weight_decay - decoupled, 1),
        *(beta1, one_minus_beta1, beta2, 1 - beta2, rule.eps),
        *(one_minus_beta1 if adam else 1, rule.lr_decay),
        *(decoupled, *rule.betas, 0 if step.sparse else beta2),
    )


@functools.cache
def _record_addresses(device: torch.device, count: int) -> list[int]:
    records = [record for record in late_errors.records[:count] if record.device == device]
    return [np.asarray(record.words).ctypes.data for record in records]


@kernel(unaligned=["ARGS"])
def _begin_step(
    ARGS, targets_at: tl.int64, targets: tl.int64, records_at: tl.int64, records: tl.int64
):
    """Refuse the step or else count it, and work out what `make_step` would have."""
    lane = tl.arange(0, 128)
    refused = tl.zeros((), tl.int64)
    for start in range(0, records, 128):
        inside = start + lane < records
        RECORD = tl.load(ARGS + records_at + start + lane, inside, 0).to(tl.pointer_type(tl.int64))
        refused |= tl.max(tl.load(RECORD, inside, 0, volatile=True))

    for start in range(0, targets, 128):
        inside = start + lane < targets
        WORDS = ARGS + targets_at + tl.where(inside, start + lane, 0) * TARGET_WORDS
        REALS = WORDS.to(tl.pointer_type(tl.float64))
        count, rate = tl.load(WORDS + COUNT), tl.load(WORDS + RATE)
        STEPS = count.to(tl.pointer_type(tl.float64))
        number = tl.load(STEPS, count != 0, 0.0) + tl.load(WORDS + NUMBER)
        lr = real(WORDS + LR) * tl.load(rate.to(tl.pointer_type(tl.float64)), rate != 0, 1.0)
        shrink = real(WORDS + SHRINK) - lr * real(WORDS + DECOUPLED)
        lr /= 1 + (number - 1) * real(WORDS + LR_DECAY)
        lr *= root(_unbias(WORDS + BIAS_BETA2, number)) / _unbias(WORDS + BIAS_BETA1, number)
        eps = real(WORDS + EPS) * root(_unbias(WORDS + EPS_BETA, number))
        one_minus_beta1 = tl.where(
            number > 1, real(WORDS + ONE_MINUS_BETA1), real(WORDS + FIRST_ONE_MINUS_BETA1)
        )
        tl.debug_barrier()
        tl.store(STEPS, number, only_if(refused == 0, inside & (count != 0)))
        tl.store(WORDS + REFUSED, refused, inside)
        tl.store(WORDS + NUMBER, number.to(tl.int64), inside)
        tl.store(REALS + LR, lr, inside)
        tl.store(REALS + SHRINK, shrink, inside)
        tl.store(REALS + EPS, eps, inside)
        tl.store(REALS + ONE_MINUS_BETA1, one_minus_beta1, inside)


@triton.jit
def _unbias(BETA, number):
    beta = real(BETA)
    return tl.where(beta == 0, 1.0, 1 - tl.exp(number * tl.log(beta)))


@triton.jit
def is_refused(TARGET):
    return tl.load(TARGET + REFUSED) != 0


@triton.jit
def _with_decay(TARGET, grad, old):
    decay = real(TARGET + DECAY).to(grad.dtype)
    return real(TARGET + SIGN).to(grad.dtype) * grad + tl.where(decay == 0, 0.0, decay * old)


@triton.jit
def squares_of(TARGET, rows, live, columns, width, grad, dtype: tl.constexpr, VECTOR: tl.constexpr):
    """Part of what `accumulate_rows` needs, for rows that are wider than a tile."""
    PARAMS = pointer(tl.load(TARGET + PARAM), dtype, VECTOR) + rows[:, None] * width + columns
    grad = _with_decay(TARGET, grad, load(PARAMS, live[:, None] & (columns < width)))
    return tl.sum(grad * grad, 1)


@triton.jit
def accumulate_rows(TARGET, rows, live, width, squares):
    """Update row-wise Adagrad's state, and return what each row's gradient is divided by."""
    wide: tl.constexpr = squares.dtype
    SUMS = tl.load(TARGET + STATE).to(tl.pointer_type(wide)) + rows
    total = tl.load(SUMS, live, 0.0) + divide(squares, tl.maximum(width, 1).to(wide))
    tl.debug_barrier()  # several threads read each sum
    tl.store(SUMS, total, live)
    return root(total) + real(TARGET + EPS).to(wide)


@triton.jit
def update_tile(
    TARGET,
    rows,
    keys,
    live,
    columns,
    width,
    grad,
    divisors,
    dtype: tl.constexpr,
    VECTOR: tl.constexpr,
    KIND: tl.constexpr,
    STATES: tl.constexpr,
):
    """Apply the rule to some columns of the `live` rows, which are distinct and no other program's.

    `grad` is 0 past `width`. `divisors` are from `accumulate_rows`, or None if these are all of the
    columns.
    """
    wide: tl.constexpr = grad.dtype
    at, mask = rows[:, None] * width + columns, live[:, None] & (columns < width)
    PARAMS = pointer(tl.load(TARGET + PARAM), dtype, VECTOR) + at
    FIRST = pointer(tl.load(TARGET + STATE), wide, VECTOR) + at
    SECOND = pointer(tl.load(TARGET + STATE + 1), wide, VECTOR) + at
    THIRD = pointer(tl.load(TARGET + STATE + 2), wide, VECTOR) + at
    beta1, eps = real(TARGET + BETA1).to(wide), real(TARGET + EPS).to(wide)
    old = load(PARAMS, mask)
    grad = _with_decay(TARGET, grad, old)

    direction = grad
    if KIND == ROWWISE_ADAGRAD:
        if divisors is None:
            divisors = accumulate_rows(TARGET, rows, live, width, tl.sum(grad * grad, 1))
        direction = grad * divide(tl.full((), 1, wide), divisors)[:, None]
    elif KIND == ADAGRAD:
        first = load(FIRST, mask) + grad * grad
        direction = _over_root(grad, first, eps)
    elif STATES > 0:
        first = beta1 * load(FIRST, mask) + real(TARGET + ONE_MINUS_BETA1).to(wide) * grad
        direction = tl.where(tl.load(TARGET + NESTEROV) != 0, grad + beta1 * first, first)
    if KIND == ADAM:
        second = real(TARGET + BETA2).to(wide) * load(SECOND, mask)
        second += real(TARGET + ONE_MINUS_BETA2).to(wide) * grad * grad
        third = second
        if STATES == 3:
            third = tl.maximum(load(THIRD, mask), second, propagate_nan=tl.PropagateNan.ALL)
        direction = _over_root(first, third, eps)
    new = real(TARGET + SHRINK).to(wide) * old - real(TARGET + LR).to(wide) * direction
    if dtype.primitive_bitwidth == 16:
        new = _round_stochastically(new, keys, columns, tl.load(TARGET + NUMBER), dtype)

    tl.debug_barrier()  # where a tile is smaller than its program, several threads read an element
    store(PARAMS, new, mask)
    if STATES > 0 and KIND != ROWWISE_ADAGRAD:
        tl.store(FIRST, first, mask)
    if STATES > 1:
        tl.store(SECOND, second, mask)
    if STATES > 2:
        tl.store(THIRD, third, mask)


@triton.jit
def _over_root(x, square, eps):
    """Good to a few last bits. Exact rounding takes a slow path for the zeros of idle lanes."""
    return x / (tl.sqrt(square) + eps)


@triton.jit
def _round_stochastically(values, keys, columns, number, dtype: tl.constexpr):
    lost: tl.constexpr = 16 if dtype == tl.bfloat16 else 13
    start = (keys * 0xC13FA9A9 + number * 0x9E3779B9).to(tl.uint32)
    noise = start[:, None] + (columns * 0x91E10DA5).to(tl.uint32)
    size = tl.abs(values)
    lift = tl.zeros_like(size)
    if dtype == tl.float16:
        lift = tl.where(size < 2**-14, 2**-14, 0.0)
    bits = ((size + lift).to(tl.uint32, bitcast=True) + (noise >> (32 - lost))) >> lost << lost
    size = (bits.to(tl.float32, bitcast=True) - lift).to(tl.uint32, bitcast=True)
    sign = values.to(tl.uint32, bitcast=True) >> 31 << 31
    return tl.where(values == values, (size | sign).to(tl.float32, bitcast=True), values)

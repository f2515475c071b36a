"""The products over all tokens at once: the inputs' before the loop, and the gradients after it.

These are not left to cuBLAS, whose TF32 switch is global, which would take a call for each
direction and weight, and through which a NaN in the padding would reach the weights' gradients.

`S` is a layer's `Sizes` and `B` its `Blocks`. Arguments that end in 0 and 1 are for each direction.
"""

import triton
import triton.language as tl

from padless._core.gpu.launch import kernel
from padless._core.gpu.numbers import load, store
from padless._core.gpu.products import dot, operand
from padless.ops.recurrent._triton.schedule import is_token


@kernel()
def project(
    GATES,
    X,
    W0,
    W1,
    INPUT_BIAS0,
    INPUT_BIAS1,
    HIDDEN_BIAS0,
    HIDDEN_BIAS1,
    SCHEDULE,
    rows: tl.int64,
    batch: tl.int64,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    """`W_ih x`, plus every bias that the cell only adds to it, into each token's first gates."""
    WIDTH: tl.constexpr = S.cell.gates * S.hidden
    row, column = _block(WIDTH, B)
    direction = tl.program_id(1)
    real, inside = is_token(SCHEDULE, row, rows, batch, PADDED), column < WIDTH
    if not PADDED or tl.max(real.to(tl.int32)) != 0:
        W = tl.where(direction == 0, W0, W1)
        total = tl.zeros((B.rows, B.columns), tl.float32)
        for first in range(0, INPUTS, B.depth):
            k = first + tl.arange(0, B.depth)
            x = _operand(X + row * INPUTS + k[None, :], real & (k[None, :] < INPUTS), S)
            w = _operand(W + column * INPUTS + k[:, None], inside & (k[:, None] < INPUTS), S)
            total = dot(x, w, total, S.precision)
        if INPUT_BIAS0 is not None:
            summed = column < (WIDTH if S.cell.reset_before else S.cell.summed_gates * S.hidden)
            total += load(tl.where(direction == 0, INPUT_BIAS0, INPUT_BIAS1) + column, inside)
            total += load(tl.where(direction == 0, HIDDEN_BIAS0, HIDDEN_BIAS1) + column, summed)
        at = (row * S.directions + direction) * (S.cell.saved_gates * S.hidden) + column
        store(GATES + at, total, real & inside)


@kernel()
def input_gradient(
    X_GRAD,
    GATES_GRAD,
    W0,
    W1,
    SCHEDULE,
    rows: tl.int64,
    batch: tl.int64,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    WIDTH: tl.constexpr = S.cell.gates * S.hidden
    row, column = _block(INPUTS, B)
    real, inside = is_token(SCHEDULE, row, rows, batch, PADDED), column < INPUTS
    total = tl.zeros((B.rows, B.columns), tl.float32)
    if not PADDED or tl.max(real.to(tl.int32)) != 0:
        for direction in tl.static_range(S.directions):
            grads = GATES_GRAD + (row * S.directions + direction) * WIDTH
            weights = (W1 if direction else W0) + column
            for first in range(0, WIDTH, B.depth):
                k = (first + tl.arange(0, B.depth)).to(tl.int64)
                grad = _operand(grads + k[None, :], real & (k[None, :] < WIDTH), S)
                w = _operand(weights + k[:, None] * INPUTS, inside & (k[:, None] < WIDTH), S)
                total = dot(grad, w, total, S.precision)
    # Not `where(real, total, 0)`. If ptxas 12.8 unrolls the loop for sm_90, it takes `total` there
    # to be still zero, and drops the products.
    store(X_GRAD + row * INPUTS + column, total, real & inside)
    if PADDED:
        store(X_GRAD + row * INPUTS + column, tl.zeros_like(total), ~real & (row < rows) & inside)


@kernel()
def weight_partials(
    PARTIALS,  # [parts, D, G * H * (I + H)] float32: the gradient of W_ih, then that of W_hh
    GATES_GRAD,
    X,
    OPERANDS,
    SCHEDULE,
    rows: tl.int64,
    batch: tl.int64,
    span: tl.int64,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    """What each `span` of rows adds to the weights' gradients. The grid is (blocks, D * G, parts).

    There are too few weights to fill the device, so the rows are split too (split-K).
    """
    H: tl.constexpr = S.hidden
    INPUT_BLOCKS: tl.constexpr = (INPUTS + B.columns - 1) // B.columns
    BLOCKS: tl.constexpr = INPUT_BLOCKS + (H + B.columns - 1) // B.columns
    direction, gate = tl.program_id(1) // S.cell.gates, tl.program_id(1) % S.cell.gates
    block, part = tl.program_id(0) % BLOCKS, tl.program_id(2).to(tl.int64)
    unit = tl.program_id(0) // BLOCKS * B.rows + tl.arange(0, B.rows)[:, None]
    tokens = (SCHEDULE, part * span, tl.minimum(part * span + span, rows), batch)
    PARTIAL = PARTIALS + (part * S.directions + direction) * (S.cell.gates * H * (INPUTS + H))
    weight_row = (gate * H + unit).to(tl.int64)
    GRADS = GATES_GRAD + (direction * S.cell.gates + gate) * H
    grads_stride = tl.full((), S.directions * S.cell.gates * H, tl.int32)

    if block < INPUT_BLOCKS:
        column = block * B.columns + tl.arange(0, B.columns)[None, :]
        total = _outer(GRADS, grads_stride, unit, X, INPUTS, column, INPUTS, tokens, PADDED, S, B)
        tl.store(PARTIAL + weight_row * INPUTS + column, total, (unit < H) & (column < INPUTS))
    else:
        column = (block - INPUT_BLOCKS) * B.columns + tl.arange(0, B.columns)[None, :]
        STRIDE: tl.constexpr = S.directions * S.cell.operands * H
        STATE = OPERANDS + direction * (S.cell.operands * H)
        separate = gate >= S.cell.summed_gates
        if S.cell.reset_before:
            STATE += separate * H
        elif S.cell.operands > 1:
            GRADS = tl.where(separate, STATE + (1 + gate - S.cell.summed_gates) * H, GRADS)
            grads_stride = tl.where(separate, STRIDE, grads_stride)
        total = _outer(GRADS, grads_stride, unit, STATE, STRIDE, column, H, tokens, PADDED, S, B)
        at = S.cell.gates * H * INPUTS + weight_row * H + column
        tl.store(PARTIAL + at, total, (unit < H) & (column < H))


@kernel()
def sum_partials(
    PARTIALS,
    SUMS,
    INPUT0,
    HIDDEN0,
    INPUT_BIAS0,
    HIDDEN_BIAS0,
    PEEPHOLE0,
    INPUT1,
    HIDDEN1,
    INPUT_BIAS1,
    HIDDEN_BIAS1,
    PEEPHOLE1,
    parts: tl.int32,
    teams: tl.int32,
    INPUTS: tl.constexpr,
    S: tl.constexpr,
):
    """Every weight's gradient, added up in a fixed order. The grid is (`sum_programs`, D)."""
    H: tl.constexpr = S.hidden
    SPLIT: tl.constexpr = S.cell.gates * H * INPUTS
    SIZE: tl.constexpr = S.cell.gates * H * (INPUTS + H)
    GATES: tl.constexpr = S.cell.gates * H
    SLOTS: tl.constexpr = S.cell.slots * H
    VECTORS: tl.constexpr = SLOTS + S.cell.peepholes * H
    VECTOR_BLOCKS: tl.constexpr = (VECTORS + 31) // 32
    program, direction = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    first = direction == 0

    if program >= VECTOR_BLOCKS:
        at = (program - VECTOR_BLOCKS) * 512 + tl.arange(0, 512)
        total = _sum_rows(
            PARTIALS + direction * SIZE + at, at < SIZE, parts, S.directions * SIZE, 8
        )
        store(tl.where(first, INPUT0, INPUT1) + at, total, at < SPLIT)
        store(tl.where(first, HIDDEN0, HIDDEN1) + (at - SPLIT), total, (at >= SPLIT) & (at < SIZE))
    else:
        i = program * 32 + tl.arange(0, 32)
        used = i < (SLOTS if PEEPHOLE0 is None else VECTORS)
        sums = _sum_rows(SUMS + direction * VECTORS + i, used, teams, S.directions * VECTORS, 128)
        if INPUT_BIAS0 is not None:
            store(tl.where(first, INPUT_BIAS0, INPUT_BIAS1) + i, sums, i < GATES)
            HIDDEN_BIAS = tl.where(first, HIDDEN_BIAS0, HIDDEN_BIAS1)
            store(HIDDEN_BIAS + i, sums, i < S.cell.summed_gates * H)
            if SLOTS > GATES:
                store(HIDDEN_BIAS + (i - (SLOTS - GATES)), sums, (i >= GATES) & (i < SLOTS))
        if PEEPHOLE0 is not None:
            store(tl.where(first, PEEPHOLE0, PEEPHOLE1) + (i - SLOTS), sums, (i >= SLOTS) & used)


def sum_programs(vectors: int, matrices: int) -> int:
    """How many programs `sum_partials` needs for one direction's items of each kind."""
    return (vectors + 31) // 32 + (matrices + 511) // 512


@triton.jit
def _block(WIDTH: tl.constexpr, B: tl.constexpr):
    """This program's rows and columns. Neighbours share rows, which then come from the cache."""
    BLOCKS: tl.constexpr = (WIDTH + B.columns - 1) // B.columns
    program = tl.program_id(0)
    row = (program // BLOCKS).to(tl.int64) * B.rows + tl.arange(0, B.rows)[:, None]
    return row, (program % BLOCKS).to(tl.int64) * B.columns + tl.arange(0, B.columns)[None, :]


@triton.jit
def _operand(pointers, mask, S: tl.constexpr):
    return operand(tl.load(pointers, mask, 0.0), pointers.dtype.element_ty, S.precision)


@triton.jit
def _outer(
    GRADS,
    grads_stride,
    unit,
    RIGHT,
    STRIDE: tl.constexpr,
    column,
    WIDTH: tl.constexpr,
    tokens,
    PADDED: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    """The sum over `tokens` of `GRADS[row, unit] * RIGHT[row, column]`."""
    SCHEDULE, begin, end, batch = tokens
    total = tl.zeros((B.rows, B.columns), tl.float32)
    for first in range(begin, end, B.depth):
        row = tl.arange(0, B.depth).to(tl.int64) + first
        real = is_token(SCHEDULE, row, end, batch, PADDED)
        at = row[None, :] * grads_stride + unit
        grad = _operand(GRADS + at, real[None, :] & (unit < S.hidden), S)
        right = _operand(
            RIGHT + row[:, None] * STRIDE + column, real[:, None] & (column < WIDTH), S
        )
        total = dot(grad, right, total, S.precision)
    return total


@triton.jit
def _sum_rows(pointers, mask, count, STRIDE: tl.constexpr, ROWS: tl.constexpr):
    total = tl.zeros((ROWS, pointers.shape[0]), tl.float32)
    for first in range(0, count, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(pointers[None, :] + row * STRIDE, mask[None, :] & (row < count), 0.0)
    return tl.sum(total, 0)

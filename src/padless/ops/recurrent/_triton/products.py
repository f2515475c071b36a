"""The products over all tokens at once: the inputs' before the loop, and the gradients after it.

These are not left to cuBLAS, whose TF32 switch is global, which would take a call for each
direction and weight, and through which a NaN in the padding would reach the weights' gradients.

`S` is a layer's `Sizes` and `B` its `Blocks`. Arguments that end in 0 and 1 are for each direction.
"""

import triton
import triton.language as tl

from padless._core.gpu.launch import kernel
from padless._core.gpu.numbers import load, store
from padless.ops.recurrent._triton.arithmetic import dot, operand
from padless.ops.recurrent._triton.cells import GRU, LSTM
from padless.ops.recurrent._triton.plan import is_token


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
    PLAN,
    rows: tl.int64,
    batch: tl.int64,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    """`W_ih x`, plus every bias that no reset gate scales, into each token's first slots."""
    WIDTH: tl.constexpr = S.gates * S.hidden
    row, column = _block(WIDTH, B)
    direction = tl.program_id(1)
    real, inside = is_token(PLAN, row, rows, batch, PADDED), column < WIDTH
    if not PADDED or tl.max(real.to(tl.int32)) != 0:
        W = tl.where(direction == 0, W0, W1)
        total = tl.zeros((B.rows, B.columns), tl.float32)
        for first in range(0, INPUTS, B.depth):
            k = first + tl.arange(0, B.depth)
            x = _operand(X + row * INPUTS + k[None, :], real & (k[None, :] < INPUTS), S)
            w = _operand(W + column * INPUTS + k[:, None], inside & (k[:, None] < INPUTS), S)
            total = dot(x, w, total, S.precision)
        if INPUT_BIAS0 is not None:
            joined = column < (2 * S.hidden if S.cell == GRU else WIDTH)
            total += load(tl.where(direction == 0, INPUT_BIAS0, INPUT_BIAS1) + column, inside)
            total += load(tl.where(direction == 0, HIDDEN_BIAS0, HIDDEN_BIAS1) + column, joined)
        at = (row * S.directions + direction) * (S.slots * S.hidden) + column
        store(GATES + at, total, real & inside)


@kernel()
def input_gradient(
    X_GRAD,
    GATES_GRAD,
    W0,
    W1,
    PLAN,
    rows: tl.int64,
    batch: tl.int64,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    WIDTH: tl.constexpr = S.gates * S.hidden
    row, column = _block(INPUTS, B)
    real, inside = is_token(PLAN, row, rows, batch, PADDED), column < INPUTS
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
    store(X_GRAD + row * INPUTS + column, tl.where(real, total, 0.0), (row < rows) & inside)


@kernel()
def weight_shares(
    SHARES,  # [parts, D, G * H * (I + H)] float32: the gradient of W_ih, then that of W_hh
    GATES_GRAD,
    X,
    SEEN,
    PLAN,
    rows: tl.int64,
    batch: tl.int64,
    span: tl.int64,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    """What each `span` of rows adds to the weights' gradients. The grid is (blocks, D * G, parts).

    The weights are few and the rows many, so it takes this split to fill the device.
    """
    H: tl.constexpr = S.hidden
    INPUT_BLOCKS: tl.constexpr = (INPUTS + B.columns - 1) // B.columns
    BLOCKS: tl.constexpr = INPUT_BLOCKS + (H + B.columns - 1) // B.columns
    direction, gate = tl.program_id(1) // S.gates, tl.program_id(1) % S.gates
    block, part = tl.program_id(0) % BLOCKS, tl.program_id(2).to(tl.int64)
    unit = tl.program_id(0) // BLOCKS * B.rows + tl.arange(0, B.rows)[:, None]
    tokens = (PLAN, part * span, tl.minimum(part * span + span, rows), batch)
    SHARE = SHARES + (part * S.directions + direction) * (S.gates * H * (INPUTS + H))
    weight_row = (gate * H + unit).to(tl.int64)
    GRADS = GATES_GRAD + (direction * S.gates + gate) * H
    grads_stride = tl.full((), S.directions * S.gates * H, tl.int32)

    if block < INPUT_BLOCKS:
        column = block * B.columns + tl.arange(0, B.columns)[None, :]
        total = _outer(GRADS, grads_stride, unit, X, INPUTS, column, INPUTS, tokens, PADDED, S, B)
        tl.store(SHARE + weight_row * INPUTS + column, total, (unit < H) & (column < INPUTS))
    else:
        column = (block - INPUT_BLOCKS) * B.columns + tl.arange(0, B.columns)[None, :]
        SLOTS: tl.constexpr = 1 if S.cell == LSTM else 2
        STRIDE: tl.constexpr = S.directions * SLOTS * H
        STATE = SEEN + direction * (SLOTS * H)
        if S.cell == GRU:
            GRADS = tl.where(gate == 2, STATE + H, GRADS)
            grads_stride = tl.where(gate == 2, STRIDE, grads_stride)
        elif S.cell != LSTM:
            STATE += gate // 2 * H
        total = _outer(GRADS, grads_stride, unit, STATE, STRIDE, column, H, tokens, PADDED, S, B)
        at = S.gates * H * INPUTS + weight_row * H + column
        tl.store(SHARE + at, total, (unit < H) & (column < H))


@kernel()
def sum_shares(
    SHARES,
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
    SPLIT: tl.constexpr = S.gates * H * INPUTS
    SIZE: tl.constexpr = S.gates * H * (INPUTS + H)
    VECTOR_BLOCKS: tl.constexpr = (7 * H + 31) // 32
    program, direction = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    first = direction == 0

    if program >= VECTOR_BLOCKS:
        at = (program - VECTOR_BLOCKS) * 512 + tl.arange(0, 512)
        total = _sum_rows(SHARES + direction * SIZE + at, at < SIZE, parts, S.directions * SIZE, 8)
        store(tl.where(first, INPUT0, INPUT1) + at, total, at < SPLIT)
        store(tl.where(first, HIDDEN0, HIDDEN1) + (at - SPLIT), total, (at >= SPLIT) & (at < SIZE))
    else:
        i = program * 32 + tl.arange(0, 32)
        used = i < (4 * H if PEEPHOLE0 is None else 7 * H)
        sums = _sum_rows(SUMS + direction * (7 * H) + i, used, teams, S.directions * 7 * H, 128)
        if INPUT_BIAS0 is not None:
            store(tl.where(first, INPUT_BIAS0, INPUT_BIAS1) + i, sums, i < S.gates * H)
            HIDDEN_BIAS = tl.where(first, HIDDEN_BIAS0, HIDDEN_BIAS1)
            if S.cell == LSTM:
                store(HIDDEN_BIAS + i, sums, i < 4 * H)
            else:
                store(HIDDEN_BIAS + i, sums, i < 2 * H)
                store(HIDDEN_BIAS + (i - H), sums, (i >= 3 * H) & used)
        if PEEPHOLE0 is not None:
            store(tl.where(first, PEEPHOLE0, PEEPHOLE1) + (i - 4 * H), sums, (i >= 4 * H) & used)


def sum_programs(hidden: int, size: int) -> int:
    """How many programs `sum_shares` needs for each direction, whose matrices hold `size` items."""
    return (7 * hidden + 31) // 32 + (size + 511) // 512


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
    SEEN,
    STRIDE: tl.constexpr,
    column,
    WIDTH: tl.constexpr,
    tokens,
    PADDED: tl.constexpr,
    S: tl.constexpr,
    B: tl.constexpr,
):
    """The sum over `tokens` of `GRADS[row, unit] * SEEN[row, column]`."""
    PLAN, begin, end, batch = tokens
    total = tl.zeros((B.rows, B.columns), tl.float32)
    for first in range(begin, end, B.depth):
        row = tl.arange(0, B.depth).to(tl.int64) + first
        real = is_token(PLAN, row, end, batch, PADDED)
        at = row[None, :] * grads_stride + unit
        grad = _operand(GRADS + at, real[None, :] & (unit < S.hidden), S)
        seen = _operand(SEEN + row[:, None] * STRIDE + column, real[:, None] & (column < WIDTH), S)
        total = dot(grad, seen, total, S.precision)
    return total


@triton.jit
def _sum_rows(pointers, mask, count, STRIDE: tl.constexpr, ROWS: tl.constexpr):
    total = tl.zeros((ROWS, pointers.shape[0]), tl.float32)
    for first in range(0, count, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(pointers[None, :] + row * STRIDE, mask[None, :] & (row < count), 0.0)
    return tl.sum(total, 0)

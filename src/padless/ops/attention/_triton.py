"""Softmax attention on a GPU: one launch forward, two backward, and no wait for the lengths.

A program takes one head of a tile of one row's queries, or in `_key_gradients` of its keys, and
walks the tiles that those can see. Steps count from the start of their row.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core.gpu.arguments import multiple, vector_size
from padless._core.gpu.faults import fault_record, load_spans
from padless._core.gpu.launch import device_of, kernel, power_of_two
from padless._core.gpu.numbers import store, widen
from padless._core.gpu.products import EXACT, HALF, dot, operand
from padless._core.gpu.random import kept
from padless.ops.attention._call import Call, Gradients, Result, empty_result


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    heads: int
    group: int  # heads of q for each of k
    size: int  # of a head of q or k
    value_size: int
    block: int  # the power of two that holds either
    tile: int
    vector: int  # divides every stride
    precision: int


def forward(call: Call) -> Result:
    result, (tensors, numbers, shape) = empty_result(call), _arguments(call)
    faults = fault_record("attention", call.q)
    _attend(_grid(call.q, call, shape), *result, faults, *tensors, *numbers, shape, stages=2)
    return result


def backward(call: Call, result: Result, out_grad: Tensor) -> Gradients:
    if result.log_sums is None:  # exported under no_grad
        result = forward(call._replace(for_backward=True))
    tensors, numbers, shape = _arguments(call)
    q, k, v = (x.new_empty(x.shape) for x in call[:3])
    out, log_sums = result.out.contiguous(), result.log_sums
    means = q.new_empty(shape.heads, q.shape[0], dtype=torch.float32)
    shared = (out_grad.contiguous(), log_sums, means, *tensors, *numbers, shape)
    _query_gradients(_grid(q, call, shape), q, out, *shared)
    _key_gradients(_grid(k, call, shape), k, v, *shared)
    return Gradients(q, k, v, None)


def _arguments(call: Call) -> tuple[list[Any], list[Any], Shape]:
    """Those that all three kernels end with."""
    q, k, v = (x if x.stride()[1:] == (x.shape[2], 1) else _dense(x) for x in call[:3])
    (queries, heads, size), (keys, kv_heads, value_size) = q.shape, v.shape
    strides, narrow = (q.stride(0), k.stride(0), v.stride(0)), q.itemsize == 2
    block = max(power_of_two(max(size, value_size)), 16)
    vector = vector_size(q.itemsize, strides[0] | strides[1] | strides[2])
    tile, precision = 64 if narrow or block <= 32 else 32, HALF if narrow else EXACT
    if block == 128 and device_of(q).shared_memory < 128 * 1024:
        tile //= 2
    shape = Shape(heads, heads // kv_heads, size, value_size, block, tile, vector, precision)

    farthest, p = min(call.window or 2**31, 2**31) - 1, call.dropout_p
    offsets = call.query_offsets().contiguous(), call.k_offsets.contiguous()
    sizes = offsets[1].shape[0] - 1, queries, keys
    options = 0 if call.causal else -farthest, farthest, call.scale, int(p * 2**32)
    numbers = [*sizes, *strides, *options, 1 / (1 - p) if p < 1 else 1.0]
    return [q, k, v, *offsets, call.seed], numbers, shape


def _dense(x: Tensor) -> Tensor:
    """`contiguous` would leave any stride on a dimension of 1."""
    return x.new_empty(x.shape).copy_(x)


def _grid(x: Tensor, call: Call, shape: Shape) -> tuple[int, int]:
    """See `_own_tile`."""
    batch = call.k_offsets.shape[0] - 1
    return batch and batch + x.shape[0] // shape.tile, x.shape[1]


_UNALIGNED = ["Q_OFFSETS", "K_OFFSETS", "SEED"]


@kernel(unaligned=_UNALIGNED)
def _attend(
    OUT, LOG_SUMS, FAULTS, Q, K, V, Q_OFFSETS, K_OFFSETS, SEED,
    batch: tl.int64, queries: tl.int64, keys: tl.int64,
    q_stride: tl.int64, k_stride: tl.int64, v_stride: tl.int64,
    nearest: tl.int64, farthest: tl.int64, scale: tl.float32,
    share: tl.int64, kept_scale: tl.float32, S: tl.constexpr,
):  # fmt: skip
    # With bad offsets a row may be no program's own, so each also checks the row of its number.
    checked = tl.program_id(0).to(tl.int64)
    load_spans(FAULTS, Q_OFFSETS, checked, checked < batch, batch, queries)
    load_spans(FAULTS, K_OFFSETS, checked, checked < batch, batch, keys)

    number, first = _own_tile(Q_OFFSETS, batch, S)
    row = _row(Q_OFFSETS, K_OFFSETS, number, batch, queries, keys, nearest, farthest)
    q_start, q_length, k_start, k_length, _, _ = row
    if (first >= 0) & (first < q_length):
        head, i = tl.program_id(1), first + tl.arange(0, S.tile)
        q = _load(Q, q_start, q_length, i, q_stride, head, S.size, S)
        largest = tl.full((S.tile,), -3e38, tl.float32)
        sums, total = tl.zeros((S.tile,), tl.float32), tl.zeros((S.tile, S.block), tl.float32)
        begin, end = _keys_seen(row, first, S)
        for at in range(begin, end, S.tile):
            j = at + tl.arange(0, S.tile)
            k = _load(K, k_start, k_length, j, k_stride, head // S.group, S.size, S)
            v = _load(V, k_start, k_length, j, v_stride, head // S.group, S.value_size, S)
            scores = tl.where(_seen(row, i, j), _products(q, k, S) * scale, -float("inf"))
            before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
            weights, decay = tl.exp(scores - largest[:, None]), tl.exp(before - largest)
            sums = sums * decay + tl.sum(weights, 1)
            weights *= _mask(SEED, row, first, j, head, keys, share, kept_scale, S)
            total = dot(_like(weights, v, S), v, total * decay[:, None], S.precision)
        total /= tl.where(sums == 0, 1.0, sums)[:, None]
        _store(OUT, total, q_start, q_length, i, S.heads, head, S.value_size, S)
        if LOG_SUMS is not None:
            tl.store(LOG_SUMS + head * queries + q_start + i, largest + tl.log(sums), i < q_length)


@kernel(unaligned=_UNALIGNED)
def _query_gradients(
    Q_GRAD, OUT, OUT_GRAD, LOG_SUMS, MEANS, Q, K, V, Q_OFFSETS, K_OFFSETS, SEED,
    batch: tl.int64, queries: tl.int64, keys: tl.int64,
    q_stride: tl.int64, k_stride: tl.int64, v_stride: tl.int64,
    nearest: tl.int64, farthest: tl.int64, scale: tl.float32,
    share: tl.int64, kept_scale: tl.float32, S: tl.constexpr,
):  # fmt: skip
    """It also writes `MEANS`: each query's weighted mean of its weights' gradients."""
    number, first = _own_tile(Q_OFFSETS, batch, S)
    row = _row(Q_OFFSETS, K_OFFSETS, number, batch, queries, keys, nearest, farthest)
    q_start, q_length, k_start, k_length, _, _ = row
    if (first >= 0) & (first < q_length):
        head, i = tl.program_id(1), first + tl.arange(0, S.tile)
        q = _load(Q, q_start, q_length, i, q_stride, head, S.size, S)
        out_grad = _load_output(OUT_GRAD, row, i, head, S)
        means = tl.sum(widen(_load_output(OUT, row, i, head, S)) * widen(out_grad), 1)
        tl.store(MEANS + head * queries + q_start + i, means, i < q_length)
        log_sums = tl.load(LOG_SUMS + head * queries + q_start + i, i < q_length, 0.0)
        total = tl.zeros((S.tile, S.block), tl.float32)
        begin, end = _keys_seen(row, first, S)
        for at in range(begin, end, S.tile):
            j = at + tl.arange(0, S.tile)
            k = _load(K, k_start, k_length, j, k_stride, head // S.group, S.size, S)
            v = _load(V, k_start, k_length, j, v_stride, head // S.group, S.value_size, S)
            mask = _mask(SEED, row, first, j, head, keys, share, kept_scale, S)
            scores, seen = _products(q, k, S) * scale, _seen(row, i, j)
            grads = _backward(scores, seen, log_sums, _products(out_grad, v, S), mask, means)[1]
            total = dot(_like(grads, k, S), k, total, S.precision)
        _store(Q_GRAD, total * scale, q_start, q_length, i, S.heads, head, S.size, S)


@kernel(unaligned=_UNALIGNED)
def _key_gradients(
    K_GRAD, V_GRAD, OUT_GRAD, LOG_SUMS, MEANS, Q, K, V, Q_OFFSETS, K_OFFSETS, SEED,
    batch: tl.int64, queries: tl.int64, keys: tl.int64,
    q_stride: tl.int64, k_stride: tl.int64, v_stride: tl.int64,
    nearest: tl.int64, farthest: tl.int64, scale: tl.float32,
    share: tl.int64, kept_scale: tl.float32, S: tl.constexpr,
):  # fmt: skip
    number, first = _own_tile(K_OFFSETS, batch, S)
    row = _row(Q_OFFSETS, K_OFFSETS, number, batch, queries, keys, nearest, farthest)
    q_start, q_length, k_start, k_length, least, most = row
    if (first >= 0) & (first < k_length):
        kv_head, j = tl.program_id(1), first + tl.arange(0, S.tile)
        k = _load(K, k_start, k_length, j, k_stride, kv_head, S.size, S)
        v = _load(V, k_start, k_length, j, v_stride, kv_head, S.value_size, S)
        k_total = tl.zeros((S.tile, S.block), tl.float32)
        v_total = tl.zeros((S.tile, S.block), tl.float32)
        begin = tl.maximum(first + least, 0) // 8 * 8  # where a mask's counter starts
        end = tl.minimum(first + S.tile + most, q_length)
        for head in range(kv_head * S.group, (kv_head + 1) * S.group):
            for at in range(begin, end, S.tile):
                i = at + tl.arange(0, S.tile)
                q = _load(Q, q_start, q_length, i, q_stride, head, S.size, S)
                out_grad = _load_output(OUT_GRAD, row, i, head, S)
                log_sums = tl.load(LOG_SUMS + head * queries + q_start + i, i < q_length, 0.0)
                means = tl.load(MEANS + head * queries + q_start + i, i < q_length, 0.0)
                mask = _mask(SEED, row, at, j, head, keys, share, kept_scale, S)
                scores, seen = _products(q, k, S) * scale, _seen(row, i, j)
                products = _products(out_grad, v, S)
                weights, grads = _backward(scores, seen, log_sums, products, mask, means)
                v_total = dot(tl.trans(_like(weights, v, S)), out_grad, v_total, S.precision)
                k_total = dot(tl.trans(_like(grads, k, S)), q, k_total, S.precision)
        KV_HEADS: tl.constexpr = S.heads // S.group
        _store(K_GRAD, k_total * scale, k_start, k_length, j, KV_HEADS, kv_head, S.size, S)
        _store(V_GRAD, v_total, k_start, k_length, j, KV_HEADS, kv_head, S.value_size, S)


@triton.jit
def _own_tile(OFFSETS, batch, S: tl.constexpr):
    """This program's row, and its tile's first step, which may lie past the row's end.

    Row `b` has the programs from `b + offsets[b] // tile`, which is at most one too many.
    """
    program = tl.program_id(0).to(tl.int64)
    low, high = program * 0, program * 0 + batch
    while high - low > 1:
        middle = (low + high) >> 1
        below = middle + tl.load(OFFSETS + middle) // S.tile <= program
        low, high = tl.where(below, middle, low), tl.where(below, high, middle)
    return low, ((program - low - tl.load(OFFSETS + low) // S.tile) * S.tile).to(tl.int32)


@triton.jit
def _row(Q_OFFSETS, K_OFFSETS, number, batch, queries, keys, nearest, farthest):
    """The start and length of its queries and of its keys, and the least and most `i - j` seen."""
    q_start, q_end = load_spans(None, Q_OFFSETS, number, number < batch, batch, queries)
    k_start, k_end = load_spans(None, K_OFFSETS, number, number < batch, batch, keys)
    q_length, k_length = q_end - q_start, k_end - k_start
    least = tl.maximum(nearest + q_length - k_length, -k_length).to(tl.int32)
    most = tl.minimum(farthest + q_length - k_length, q_length).to(tl.int32)
    return q_start, q_length.to(tl.int32), k_start, k_length.to(tl.int32), least, most


@triton.jit
def _keys_seen(row, first, S: tl.constexpr):
    _, _, _, k_length, least, most = row
    return tl.maximum(first - most, 0), tl.minimum(first + S.tile - least, k_length)


@triton.jit
def _seen(row, i, j):
    _, q_length, _, k_length, least, most = row
    ahead = i[:, None] - j[None, :]
    return (ahead >= least) & (ahead <= most) & (i < q_length)[:, None] & (j < k_length)[None, :]


@triton.jit
def _mask(SEED, row, first, j, head, keys, share, kept_scale, S: tl.constexpr):
    """Dropout's factors, as the reference draws them. `first` is a multiple of 8."""
    factors = 1.0
    if SEED is not None:
        leader = row[0] + first + 8 * tl.arange(0, S.tile // 8)
        counters = ((leader * S.heads + head) * keys + row[2])[:, None] + j[None, :]
        flags = kept(SEED, counters, share).reshape(S.tile // 8, S.tile, 8)
        factors = tl.where(flags.permute(0, 2, 1).reshape(S.tile, S.tile), kept_scale, 0.0)
    return factors


@triton.jit
def _backward(scores, seen, log_sums, products, mask, means):
    """The weights after dropout, and the gradients of the scores."""
    weights = tl.exp(scores - log_sums[:, None])
    grads = weights * (products * mask - means[:, None])
    return tl.where(seen, weights * mask, 0.0), tl.where(seen, grads, 0.0)


@triton.jit
def _products(a, b, S: tl.constexpr):
    return dot(a, tl.trans(b), tl.zeros((S.tile, S.tile), tl.float32), S.precision)


@triton.jit
def _like(x, other, S: tl.constexpr):
    return operand(x, other.dtype, S.precision)


@triton.jit
def _places(start, length, steps, stride, head, SIZE: tl.constexpr, S: tl.constexpr):
    column = tl.arange(0, S.block)[None, :]
    inside = (steps < length)[:, None] & (column < SIZE)
    return ((start + steps) * stride + head * SIZE)[:, None] + column, inside


@triton.jit
def _load(X, start, length, steps, stride, head, SIZE: tl.constexpr, S: tl.constexpr):
    at, inside = _places(start, length, steps, multiple(stride, S.vector), head, SIZE, S)
    return tl.load(X + at, inside, 0.0)


@triton.jit
def _load_output(X, row, i, head, S: tl.constexpr):
    at, inside = _places(row[0], row[1], i, S.heads * S.value_size, head, S.value_size, S)
    return tl.load(X + at, inside, 0.0)


@triton.jit
def _store(
    X, x, start, length, steps, HEADS: tl.constexpr, head, SIZE: tl.constexpr, S: tl.constexpr
):
    at, inside = _places(start, length, steps, HEADS * SIZE, head, SIZE, S)
    store(X + at, x, inside)

"""linear_topk from cuBLAS's scores and two launches, since the host's time is most of a call's.

A score and its id make one int64 key, and no two keys tie. A query's `V` keys form about `sqrt(V)`
groups. One kernel finds the best of each. The other takes the best of those `k` times, and each
time reads that one group again for its next best.
"""

import math

import torch
import triton
import triton.language as tl

from padless._core import projection
from padless._core.dtypes import without_autocast
from padless._core.gpu.faults import load_spans
from padless._core.gpu.launch import ceil_div, fitted, kernel, power_of_two
from padless._core.gpu.numbers import load, store
from padless.ops.linear_topk import _reference, _torch
from padless.ops.linear_topk._call import TopK, TopKCall

_MOST_RESULTS = 1024  # they are found one after another
_MOST_ROWS = 2**26  # a program holds a group, and the best of every group, in registers
_LARGEST = tl.constexpr(2**31 - 1)
_NO_KEY = tl.constexpr(-(2**63))
_EXCLUDED = tl.constexpr(0x7F800001)  # the bits of a signalling NaN, which no product gives


def run(call: TopKCall, out: TopK) -> None:
    x, weight, k = call.x, call.weight, call.k
    (queries, width), rows = x.shape, weight.shape[0]
    fits = queries and width and 0 < k <= _MOST_RESULTS and rows <= _MOST_ROWS
    if not (fits and weight.is_floating_point()):
        return _torch.run(call, out)
    _reference.check_excluded(call)
    if x.dtype != weight.dtype:
        x, weight = x.float(), weight.float()

    size = max(power_of_two(math.isqrt(rows - 1) + 1), 128)
    groups, warps = ceil_div(rows, size), max(size // 512, 4)
    tile = fitted(max(4096 // size, 1), groups)
    step, tiles = projection.whole_rows(queries, rows, width), ceil_div(groups, tile)
    best = out.ids.new_empty(step, groups)
    for first in range(0, queries, step):
        with without_autocast(x):
            block = x if step == queries else x[first : first + step]
            bits = projection.wide_product(block, weight.T).view(torch.int32)
        count = bits.shape[0]
        if call.excluded is not None:
            total = call.excluded.shape[0]
            _exclude((count,), bits, call.excluded, call.offsets, first, rows, queries, total)
        given = bits, call.bias, best
        _best_of_groups((count * tiles,), *given, rows, groups, tiles, tile, size, warps=warps)
        _take_best((count,), *given, *out, first, rows, groups, k, size, warps=warps)
        del bits, given  # so that the next chunk takes their memory


@kernel(unaligned=["EXCLUDED", "OFFSETS"])
def _exclude(
    BITS, EXCLUDED, OFFSETS, first: tl.int64, rows: tl.int64, queries: tl.int64, total: tl.int64
):
    query = tl.program_id(0).to(tl.int64)
    start, end = load_spans(None, OFFSETS, first + query, first + query < queries, queries, total)
    while start < end:
        at = start + tl.arange(0, 256)
        ids = tl.load(EXCLUDED + at, at < end, -1)
        marks = tl.full((256,), _EXCLUDED, tl.int32)
        tl.store(BITS + query * rows + ids, marks, (ids >= 0) & (ids < rows))
        start += 256


@kernel(unaligned=["BIAS"])
def _best_of_groups(
    BITS,  # [chunk, V]: of the float32 scores, without the bias
    BIAS,
    BEST,  # [chunk, groups], written
    rows: tl.int64,
    groups: tl.int64,
    tiles: tl.int64,
    TILE: tl.constexpr,  # groups for each program
    SIZE: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    query = program // tiles
    group = (program - query * tiles).to(tl.int32) * TILE + tl.arange(0, TILE)
    keys = _keys(BITS + query * rows, BIAS, group[:, None] * SIZE + tl.arange(0, SIZE), rows)
    tl.store(BEST + query * groups + group, tl.max(keys, 1), group < groups)


@kernel(unaligned=["BIAS"])
def _take_best(
    BITS,
    BIAS,
    BEST,
    SCORES,
    IDS,
    first: tl.int64,
    rows: tl.int64,
    groups: tl.int64,
    k: tl.int64,
    SIZE: tl.constexpr,  # of a group, and at least their number
):
    query, lane = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    best = tl.where(lane < groups, tl.load(BEST + query * groups + lane, lane < groups, 0), _NO_KEY)
    at = (first + query) * k
    end = at + k
    while at < end:
        key = tl.max(best)
        found = key != _NO_KEY
        row = tl.where(found, (key & _LARGEST).to(tl.int32) ^ _LARGEST, 0)
        score = _ordered((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
        store(SCORES + at, tl.where(found, score, float("-inf")), None)
        tl.store(IDS + at, tl.where(found, row, -1).to(tl.int64))
        group = row // SIZE
        keys = _keys(BITS + query * rows, BIAS, group * SIZE + lane, rows)
        best = tl.where(lane == group, tl.max(tl.where(keys < key, keys, _NO_KEY)), best)
        at += 1


@triton.jit
def _keys(BITS, BIAS, ids, rows):
    """Keys that rank NaN first, both zeros alike, and equal scores by their lower id."""
    inside = ids < tl.cast(rows, tl.int32)
    given = tl.load(BITS + ids, inside, _EXCLUDED)
    bits = given
    if BIAS is not None:
        scores = given.to(tl.float32, bitcast=True) + load(BIAS + ids, inside)
        bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & _LARGEST
    rank = tl.where(magnitude > 0x7F800000, _LARGEST, tl.where(magnitude == 0, 0, _ordered(bits)))
    keys = (rank.to(tl.int64) << 32) | (ids ^ _LARGEST).to(tl.int64)
    return tl.where(given == _EXCLUDED, _NO_KEY, keys)


@triton.jit
def _ordered(bits):
    """A float's bits as an integer that sorts as the float does, and back again."""
    return bits ^ ((bits >> 31) & _LARGEST)

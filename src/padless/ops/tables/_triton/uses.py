"""Kernels that take the ids one by one, so that their work does not depend on the bags' lengths.

A use is one position of one lookup. Its row gets `scale` times its bag's gradient.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from padless._core.gpu.arguments import Arguments, columns_of, job_of, multiple, vector_size
from padless._core.gpu.faults import check_ids, load_spans
from padless._core.gpu.launch import INTERPRETED, ceil_div, fitted, kernel, power_of_two
from padless._core.gpu.numbers import divide, load, only_if, store, wide_type
from padless.ops.tables import _call
from padless.ops.tables._triton.bags import summarize_bags
from padless.ops.tables._triton.specs import (
    EACH,
    FIRST,
    LAST,
    MAX,
    MIN,
    Spec,
    checked_spans,
    clip_of,
    divisor_of,
    load_ids,
    load_rows,
    load_spec,
    load_weights,
    pack_specs,
)

# The widest block, the most rows and the most elements in a tile of four warps.
TILE = (256, 8192, 2**18) if INTERPRETED else (256, 64, 2048)
# The uses of a program with one for each thread, and the columns that it reads of them at a time.
USES = (2**14, 64) if INTERPRETED else (128, 16)
_DIVIDE_OR_PICK = (_call.MEAN, _call.SQRTN, _call.FIRST, _call.LAST)


def tile_for(width: int, count: int) -> tuple[int, int]:
    """The rows and the columns of a tile."""
    widest, most_rows, elements = TILE
    block = min(power_of_two(width), widest)
    return fitted(min(elements // block, most_rows), count), block


def use_shape(longest: int, widest: int) -> tuple[int, int]:
    return fitted(USES[0], longest), fitted(USES[1], widest)


def summary_if_needed(specs: Sequence[Spec], bags: int, like: Tensor) -> Tensor | None:
    """What `use_gradients` needs to know of the bags, unless their lengths say it all."""
    for spec in specs:
        if (spec.weights or spec.padding != _call.UNSET) and spec.mode in _DIVIDE_OR_PICK:
            idle = spec._replace(total=0)
            return summarize_bags([each if each.offsets else idle for each in specs], bags, like)
    return None


def gather_rows(spec: Spec, table: Tensor, ids: Tensor, out: Tensor, faults: Tensor) -> None:
    """Write the results of an `EACH` lookup."""
    rows, block = tile_for(spec.width, spec.total)
    blocks = ceil_div(spec.width, block) or 1
    vector = vector_size(out.element_size(), spec.width | spec.column | spec.stride)
    _gather_rows(
        (ceil_div(spec.total, rows) * blocks,),
        *(out, table, ids, faults),
        *(spec.total, spec.rows, spec.width, spec.column, spec.stride, blocks),
        *(rows, block, vector),
    )


@kernel(unaligned=["IDS"])
def _gather_rows(
    OUT,
    TABLE,
    IDS,
    FAULTS,
    total: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    column: tl.int64,
    stride: tl.int64,
    blocks: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
):
    at = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = columns_of(tl.program_id(0) % blocks, BLOCK)
    width = multiple(width, VECTOR)
    ids = tl.load(IDS + at, at < total, 0).to(tl.int64)
    found = check_ids(FAULTS, ids, at, at < total, rows)
    values = tl.load(TABLE + ids[:, None] * width + columns, found[:, None] & (columns < width), 0)
    to = multiple(column, VECTOR) + at[:, None] * multiple(stride, VECTOR) + columns
    tl.store(OUT + to, values, (at < total)[:, None] & (columns < width))


def pool_gradient(spec: Spec, grad: Tensor, argmax: Tensor | None, out: Tensor) -> None:
    """Write the gradient of `pool`, where each row is used once."""
    bags = grad.shape[0]
    rows, block = tile_for(spec.width, spec.total)
    blocks = ceil_div(spec.width, block)
    arguments = Arguments(pack_specs([spec]))
    _pool_gradient(
        (ceil_div(spec.total, rows) * blocks,),
        *(out, grad, argmax, summary_if_needed([spec], bags, grad), arguments.upload(grad)),
        *(bags, blocks, rows, block, vector_size(grad.element_size(), spec.width)),
    )


@kernel(unaligned=["ARGS"])
def _pool_gradient(
    OUT,
    GRAD,
    ARGMAX,
    SUMMARY,
    ARGS,
    bags: tl.int64,
    blocks: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
):
    spec = load_spec(ARGS, 0, GRAD.dtype.element_ty, VECTOR)
    at = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = columns_of(tl.program_id(0) % blocks, BLOCK)
    inside = at < spec.total
    used, source, scale, place = use_gradients(
        spec, SUMMARY, at, inside, bags, wide_type(GRAD.dtype.element_ty)
    )
    values = load_gradients(GRAD, ARGMAX, source, place, used, columns, spec.width)
    mask = inside[:, None] & (columns < spec.width)
    store(OUT + at[:, None] * spec.width + columns, values * scale[:, None], mask)


@kernel(unaligned=["ARGS"])
def list_uses(
    KEYS,
    SOURCES,
    SCALES,
    PLACES,
    PULLS,
    GRAD,
    ARGMAX,
    SUMMARY,
    FAULTS,
    ARGS,
    specs_at: tl.int64,
    starts_at: tl.int64,
    jobs_at: tl.int64,
    lookups: tl.int64,
    bags: tl.int64,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Check every id and offset, and describe each use.

    `ARGS` has, from `starts_at`, where each lookup's uses start and its table's first key. A use
    that gets no gradient has the key after its table's last row. One whose row was shortened by
    `max_norm` also takes `pull` times that row from the row's gradient.
    """
    wide: tl.constexpr = SCALES.dtype.element_ty
    index, number = job_of(ARGS + jobs_at, lookups)
    spec = load_spec(ARGS + specs_at, index, GRAD.dtype.element_ty, VECTOR)
    at = number * SIZE + tl.arange(0, SIZE)
    inside = at < spec.total
    if spec.mode != EACH:
        checked_spans(FAULTS, spec, at, bags)
    ids = load_ids(spec, at, inside)
    used = check_ids(FAULTS, ids, at, inside, spec.rows, spec.label) & (ids != spec.padding)
    ITS_SUMMARY = None if SUMMARY is None else SUMMARY + index * bags
    used, source, scale, place = use_gradients(spec, ITS_SUMMARY, at, used, bags, wide)

    to = tl.load(ARGS + starts_at + 2 * index) + at
    if PULLS is not None:
        pull = tl.zeros((SIZE,), wide)
        if spec.max_norm >= 0:
            dot, squares = row_products(spec, GRAD, ARGMAX, ids, source, place, used, BLOCK)
            clip = clip_of(spec, squares)
            scale *= clip
            pull = tl.where(clip < 1, scale * divide(dot, squares), 0.0)
        tl.store(PULLS + to, pull, inside)
    key = tl.load(ARGS + starts_at + 2 * index + 1) + tl.where(used, ids, spec.rows)
    tl.store(KEYS + to, key.to(KEYS.dtype.element_ty), inside)
    tl.store(SOURCES + to, source, inside)
    tl.store(SCALES + to, scale, inside)
    if PLACES is not None:
        tl.store(PLACES + to, place, inside)


@triton.jit
def bag_of(spec, at, mask, bags):
    """The bag of each position. Bad offsets still give one from 0 to `bags - 1`."""
    bag = tl.zeros_like(at)
    span = bags + tl.zeros((), tl.int64)
    while span > 1:
        half = span >> 1
        bag = tl.where(tl.load(spec.offsets + bag + half, mask, 0) <= at, bag + half, bag)
        span -= half
    return bag


@triton.jit
def use_gradients(spec, SUMMARY, at, used, bags, wide: tl.constexpr):
    """Which positions get a gradient, where it starts, its scale, and their places for `argmax`.

    The place is -1 in the modes that have no argmax.
    """
    bag = at
    scale = tl.full(at.shape, 1, wide)
    place = tl.full(at.shape, -1, tl.int32)
    if spec.mode != EACH:
        used = only_if(bags > 0, used)
        bag = bag_of(spec, at, used, bags)
        start, end = load_spans(None, spec.offsets, bag, used, bags, spec.total)
        used &= (start <= at) & (at < end)
        picks = (spec.mode == FIRST) | (spec.mode == LAST)
        if SUMMARY is None:
            divisor = divisor_of(spec, (end - start).to(wide))
            chosen = tl.where(spec.mode == FIRST, start, end - 1)
        else:
            divisor = tl.load(SUMMARY + bag, only_if(~picks, used), 1.0)
            chosen = start + tl.load(
                (SUMMARY + bag).to(tl.pointer_type(tl.int32)), only_if(picks, used), 0
            )
        used &= ~only_if(picks, at != chosen)
        scale = tl.where(divisor == 0, 0.0, divide(load_weights(spec, at, used, wide), divisor))
        place = tl.where((spec.mode == MAX) | (spec.mode == MIN), (at - start).to(tl.int32), -1)
    return used, spec.column + bag * spec.stride, scale, place


@triton.jit
def load_gradients(GRAD, ARGMAX, source, place, used, columns, width):
    """The gradient of each use's bag, in the columns where it is the argmax, if there is one."""
    at, mask = source[:, None] + columns, used[:, None] & (columns < width)
    values = load(GRAD + at, mask)
    if ARGMAX is not None:
        argmax = tl.load(ARGMAX + at, mask & (place >= 0)[:, None], -1)
        values = tl.where(argmax == place[:, None], values, 0.0)
    return values


@triton.jit
def row_products(spec, GRAD, ARGMAX, ids, source, place, used, BLOCK: tl.constexpr):
    """The dot products of each use's row with its gradient, and with itself."""
    dots = tl.zeros((ids.shape[0], BLOCK), wide_type(GRAD.dtype.element_ty))
    squares = tl.zeros_like(dots)
    for block in range(tl.cdiv(spec.width, BLOCK).to(tl.int32)):
        columns = columns_of(block, BLOCK)
        rows = load_rows(spec, ids, used, columns)
        dots += rows * load_gradients(GRAD, ARGMAX, source, place, used, columns, spec.width)
        squares += rows * rows
    return tl.sum(dots, 1), tl.sum(squares, 1)

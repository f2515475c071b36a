"""Reducing bags: every lookup of a call in one launch.

A program of one warp takes BAGS bags and BLOCK columns, and reads STEP rows of each bag at a time.
A bag longer than `piece` is left to other programs, one for each multiple of `piece` among its
positions. They store their results, and the last to finish merges them in order. So no program
waits for another, and no bit of a result depends on timing.
"""

import functools
import operator
import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core.dtypes import wide_dtype
from padless._core.gpu.arguments import columns_of, job_of, last_at_most, real, upload, vector_size
from padless._core.gpu.faults import check_ids, load_spans
from padless._core.gpu.launch import INTERPRETED, ceil_div, fitted, kernel, power_of_two
from padless._core.gpu.numbers import divide, only_if, store, wide_type
from padless.ops.tables._call import UNSET
from padless.ops.tables._triton.specs import (
    EXTREME_MODES,
    FIRST,
    LAST,
    MAX,
    MIN,
    SPEC_FORMAT,
    SQRTN,
    Spec,
    checked_spans,
    clip_of,
    counted,
    divisor_of,
    load_ids,
    load_rows,
    load_spec,
    load_weights,
)

NOWHERE = tl.constexpr(2**31 - 1)
CHECKED = tl.constexpr(4096 if INTERPRETED else 256)  # ids at a time

# The widest block, the rows in a step, the most bags and the most elements in a tile. A thread then
# has 128 bytes in flight. The interpreter's cost is per operation, so its tiles are large.
TILE = (256, 256, 4096, 2**19) if INTERPRETED else (128, 8, 8, 1024)
# The shortest piece, and the most pieces: enough to fill a GPU, and few enough to merge quickly.
PIECES = (512, 8) if INTERPRETED else (512, 1024)


def reduce_bags(
    specs: Sequence[Spec],
    bags: int,
    out: Tensor,
    argmax: Tensor | None = None,
    faults: Tensor | None = None,
    empty: float = 0.0,
    reads: bool = True,
) -> None:
    """Write each lookup's results. With `faults`, also check all of its ids and offsets."""
    words, key, addresses = [empty], [], 0
    for spec in specs:
        words += spec
        key.append((spec.width, (spec.column | spec.stride) & 15, spec.mode, spec.max_norm))
        addresses |= spec.table
    layout, blocks, wide, constants = _shape(TILE, out.dtype, reads, addresses & 15, *key)
    together, step, block = constants[:3]
    if INTERPRETED:
        rows, step = together * step, fitted(step, max(s.total for s in specs) // max(bags, 1))
        together = fitted(min(rows // step, TILE[2]), bags)
        constants = (together, step, *constants[2:])

    work = programs = 0
    for place, spec in enumerate(specs):
        work += spec.total * blocks[place]
    piece = max(PIECES[0], -(-work // PIECES[1]))
    jobs_at = len(words)
    words.append(0)
    for place, spec in enumerate(specs):
        programs += -(-spec.total // piece) * blocks[place]
        words.append(programs)
    slots, tiles = programs, -(-bags // together) or 1
    for count in blocks:
        programs += tiles * count
        words.append(programs)

    packed = bytearray(layout.size + (slots + 1) // 2 * 8)  # it ends with the pieces' counters
    layout.pack_into(packed, 0, *words)
    partials = out.new_empty(slots * 2 * block, dtype=wide)
    _reduce_bags(
        (programs,),
        out,
        argmax,
        partials,
        faults,
        upload(packed, out),
        jobs_at,
        len(words),
        len(specs),
        bags,
        piece,
        *constants,
        warps=1,
    )


def summarize_bags(specs: Sequence[Spec], bags: int, like: Tensor) -> Tensor:
    """`[lookups, B]` divisors. First and last have, as an int32, the place of the chosen id."""
    out = like.new_empty(len(specs), bags, dtype=wide_dtype(like.dtype))
    narrow = [spec._replace(width=1, column=i * bags, stride=1) for i, spec in enumerate(specs)]
    reduce_bags(narrow, bags, out, reads=False)
    return out


@functools.lru_cache(maxsize=1024)
def _shape(
    limits: tuple[int, int, int, int],
    dtype: torch.dtype,
    reads: bool,
    addresses: int,
    *lookups: tuple[int, int, int, float],
) -> tuple[struct.Struct, list[int], torch.dtype, tuple[int, ...]]:
    """The words' layout, each lookup's blocks of columns, the sums' dtype, and the constants."""
    widths, places, modes, max_norms = zip(*lookups, strict=True)
    extremes = reads and any(mode in EXTREME_MODES for mode in modes)
    clips = reads and any(max_norm != UNSET for max_norm in max_norms)
    counts = functools.reduce(operator.or_, widths + places)
    vector = vector_size(dtype.itemsize, counts, addresses) if reads else 1
    widest, step, most_bags, elements = limits
    if extremes or clips or dtype.itemsize == 8:  # these take twice the registers
        step, elements = step // 2, elements // 2
    block = min(power_of_two(max(widths)), widest)
    together = min(elements // (step * block), most_bags)
    layout = struct.Struct(f"d{SPEC_FORMAT * len(lookups)}{2 * len(lookups) + 1}q")
    blocks = [ceil_div(width, block) or 1 for width in widths]
    return (
        layout,
        blocks,
        wide_dtype(dtype),
        (together, step, block, vector, reads, extremes, clips),
    )


@kernel(unaligned=["ARGS"])
def _reduce_bags(
    OUT,
    ARGMAX,
    PARTIALS,
    FAULTS,
    ARGS,
    jobs_at: tl.int64,
    counters_at: tl.int64,
    lookups: tl.int64,
    bags: tl.int64,
    piece: tl.int64,
    BAGS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    READS: tl.constexpr,
    EXTREMES: tl.constexpr,
    CLIPS: tl.constexpr,
):
    """The jobs are each lookup's pieces, and then each lookup's tiles of bags."""
    wide: tl.constexpr = wide_type(OUT.dtype.element_ty)
    job, number = job_of(ARGS + jobs_at, 2 * lookups)
    is_piece = job < lookups
    spec = load_spec(ARGS + 1, tl.where(is_piece, job, job - lookups), OUT.dtype.element_ty, VECTOR)
    blocks = tl.maximum(tl.cdiv(spec.width, BLOCK), 1).to(tl.int32)
    block, number = number.to(tl.int32) % blocks, (number.to(tl.int32) // blocks).to(tl.int64)
    columns = columns_of(block, BLOCK)
    lane = tl.arange(0, BAGS).to(tl.int64)
    picks = (spec.mode == FIRST) | (spec.mode == LAST)

    # Each lane reduces the positions from `start` to `end` of a bag that begins at `origin`.
    first = tl.zeros((), tl.int64)  # of the pieces of a long bag
    pieces = tl.zeros((), tl.int64)
    if is_piece:
        anchor = number * piece
        if FAULTS is not None:  # noqa: SIM102 - this one is settled by the compiler
            if (block == 0) & (spec.id_bytes != 0):
                _check(FAULTS, spec, anchor, tl.minimum(anchor + piece, spec.total))
        found = last_at_most(spec.offsets, bags, anchor)
        begin, stop = load_spans(None, spec.offsets, found, found < bags, bags, spec.total)
        if (stop - begin > piece) & (begin <= anchor) & (anchor < stop) & ~picks:
            first = tl.cdiv(begin, piece)
            pieces = tl.cdiv(stop, piece) - first
        low = tl.where(number == first, begin, anchor)
        high = tl.where(pieces > 0, tl.minimum(anchor + piece, stop), low)
        share = tl.cdiv(high - low, BAGS)
        start = tl.minimum(low + lane * share, high)
        end = tl.minimum(start + share, high)
        bag, origin, mine = found + 0 * lane, begin + 0 * lane, lane == 0
    else:
        bag = number * BAGS + lane
        origin, end = checked_spans(FAULTS, spec, bag, bags)
        start = origin
        if picks:
            start, end = _pick(spec, origin, end, STEP)
        mine = (bag < bags) & (end - start <= piece)
        end = tl.where(mine, end, start)

    place = tl.full((BAGS, BLOCK), NOWHERE, tl.int32)
    total = tl.zeros((BAGS,), wide)
    extreme = (spec.mode == MAX) | (spec.mode == MIN) if EXTREMES else False
    if extreme:
        value, place = _extreme(spec, origin, start, end, columns, wide, STEP, CLIPS)
    else:
        value, total = _sum(spec, start, end, columns, wide, STEP, READS, CLIPS)
    vacant = start == end

    done = ~is_piece
    if pieces > 0:
        slot = tl.program_id(0).to(tl.int64)
        _store_piece(PARTIALS + slot * (2 * BLOCK), value, place, total, extreme)
        # The barriers put all threads' stores before the release, and loads after the acquire.
        tl.debug_barrier()
        slot -= (number - first) * blocks
        COUNTERS = (ARGS + counters_at).to(tl.pointer_type(tl.int32))
        done = tl.atomic_add(COUNTERS + slot, 1, sem="acq_rel", scope="gpu") == pieces - 1
        tl.debug_barrier()
        if done:
            SLOTS, stride = PARTIALS + slot * (2 * BLOCK), blocks.to(tl.int64) * (2 * BLOCK)
            value, place, total = _merge(SLOTS, stride, pieces, extreme, BAGS, STEP, BLOCK)
            vacant = lane < 0

    if done:
        at = spec.column + bag * spec.stride
        divisor = divisor_of(spec, total)
        if READS:
            at = at[:, None] + columns
            mask = mine[:, None] & (columns < spec.width)
            empty = real(ARGS).to(wide)
            if extreme:
                value = tl.where(place == NOWHERE, empty, tl.where(spec.mode == MIN, -value, value))
                if ARGMAX is not None:
                    tl.store(ARGMAX + at, tl.where(place == NOWHERE, -1, place), mask)
            else:
                value = tl.where(divisor[:, None] == 0, 0.0, divide(value, divisor[:, None]))
                value = tl.where(vacant[:, None], empty, value)
            store(OUT + at, value, mask)
        else:
            chosen = tl.where(vacant, -1, start - origin).to(tl.int32)
            tl.store((OUT + at).to(tl.pointer_type(tl.int32)), chosen, only_if(picks, mine))
            tl.store(OUT + at, divisor, only_if(~picks, mine))


@triton.jit
def _check(FAULTS, spec, start, end):
    """Reporting takes a reduction, so it is done here and the loops over bags only mask."""
    while start < end:
        at = start + tl.arange(0, CHECKED)
        check_ids(FAULTS, load_ids(spec, at, at < end), at, at < end, spec.rows, spec.label)
        start += CHECKED


@triton.jit
def _pick(spec, start, end, STEP: tl.constexpr):
    """Narrow each bag to its first or last id that is not padding, or to nothing."""
    length = end - start
    skipped = length
    tried = tl.zeros((), tl.int64)
    while tl.max(skipped) > tried:
        distance = tried + tl.arange(0, STEP)[None, :]
        at = tl.where(spec.mode == FIRST, start[:, None] + distance, end[:, None] - 1 - distance)
        inside = distance < skipped[:, None]
        found = inside & (load_ids(spec, at, inside) != spec.padding)
        skipped = tl.min(tl.where(found, distance, skipped[:, None]), 1)
        tried += STEP
    chosen = tl.where(spec.mode == FIRST, start + skipped, end - 1 - skipped)
    return chosen, chosen + (skipped < length).to(tl.int64)


@triton.jit
def _rows(spec, ids, used, columns, CLIPS: tl.constexpr):
    rows = load_rows(spec, ids, used, columns)
    if CLIPS:  # noqa: SIM102 - this one is settled by the compiler
        if spec.max_norm >= 0:
            squares = rows * rows
            if spec.width > columns.shape[0]:
                squares = tl.zeros_like(rows)
                for block in range(tl.cdiv(spec.width, columns.shape[0]).to(tl.int32)):
                    part = load_rows(spec, ids, used, columns_of(block, columns.shape[0]))
                    squares += part * part
            rows *= clip_of(spec, tl.sum(squares, 2))[:, :, None]
    return rows


@triton.jit
def _sum(
    spec,
    start,
    end,
    columns,
    wide: tl.constexpr,
    STEP: tl.constexpr,
    READS: tl.constexpr,
    CLIPS: tl.constexpr,
):
    """Each lane's weighted sum of rows, and the total that its divisor comes from."""
    at = start[:, None] + tl.arange(0, STEP)[None, :]
    end = end[:, None]
    sums = tl.zeros((start.shape[0], STEP, columns.shape[0]), wide)
    totals = tl.zeros((start.shape[0], STEP), wide)
    left = tl.max(end - start[:, None])
    ids = load_ids(spec, at, at < end)
    while left > 0:
        # The next ids are on their way while these rows are.
        later = load_ids(spec, at + STEP, at + STEP < end)
        used = counted(spec, ids, at < end)
        weights = tl.where(used, load_weights(spec, at, at < end, wide), 0.0)
        if READS:
            sums += _rows(spec, ids, used, columns, CLIPS) * weights[:, :, None]
        totals += tl.where(spec.mode == SQRTN, weights * weights, weights)
        ids, at, left = later, at + STEP, left - STEP
    return tl.sum(sums, 1), tl.sum(totals, 1)


@triton.jit
def _extreme(
    spec, origin, start, end, columns, wide: tl.constexpr, STEP: tl.constexpr, CLIPS: tl.constexpr
):
    """Each lane's greatest values and their places in the bag. A min is the max of the negated."""
    at = start[:, None] + tl.arange(0, STEP)[None, :]
    end = end[:, None]
    best = tl.zeros((start.shape[0], STEP, columns.shape[0]), wide)
    places = tl.full(best.shape, NOWHERE, tl.int32)
    left = tl.max(end - start[:, None])
    while left > 0:
        ids = load_ids(spec, at, at < end)
        used = counted(spec, ids, at < end)
        rows = _rows(spec, ids, used, columns, CLIPS)
        place = tl.where(used, at - origin[:, None], NOWHERE).to(tl.int32)[:, :, None]
        best, places = _running_argmax(best, places, tl.where(spec.mode == MIN, -rows, rows), place)
        at, left = at + STEP, left - STEP
    return _argmax(best, places, 1)


@triton.jit
def _running_argmax(best, places, later, place):
    """The first NaN wins, and stays. Otherwise the first of the greatest does."""
    wins = (place != NOWHERE) & ((places == NOWHERE) | (~(later <= best) & (best == best)))
    return tl.where(wins, later, best), tl.where(wins, place, places)


@triton.jit
def _argmax(values, places, AXIS: tl.constexpr):
    """The same rule, along an axis."""
    present = places != NOWHERE
    nan_place = tl.min(tl.where(present & (values != values), places, NOWHERE), AXIS)
    top = tl.max(tl.where(present & (values == values), values, float("-inf")), AXIS)
    place = tl.min(tl.where(values == tl.expand_dims(top, AXIS), places, NOWHERE), AXIS)
    has_nan = nan_place != NOWHERE
    return tl.where(has_nan, float("nan"), top), tl.where(has_nan, nan_place, place)


@triton.jit
def _store_piece(SLOT, value, place, total, extreme):
    """A slot holds a block of values, and then their places or the one total."""
    column = tl.arange(0, value.shape[1])
    if extreme:
        best, its_place = _argmax(value, place, 0)
        tl.store(SLOT + column, best)
        tl.store((SLOT + value.shape[1]).to(tl.pointer_type(tl.int32)) + column, its_place)
    else:
        tl.store(SLOT + column, tl.sum(value, 0))
        tl.store(SLOT + value.shape[1], tl.sum(total))


@triton.jit
def _merge(
    SLOTS, stride, pieces, extreme, BAGS: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr
):
    """What a long bag's pieces come to, in every lane. Others wrote them, so loads skip L1."""
    column = tl.arange(0, BLOCK)
    values = tl.zeros((BAGS * STEP, BLOCK), SLOTS.dtype.element_ty)
    places = tl.full(values.shape, NOWHERE, tl.int32)
    totals = tl.zeros((BAGS * STEP,), SLOTS.dtype.element_ty)
    merged = tl.zeros((), tl.int64)
    while merged < pieces:
        number = merged + tl.arange(0, BAGS * STEP)
        SLOT, inside = SLOTS + number * stride, number < pieces
        part = tl.load(SLOT[:, None] + column, inside[:, None], 0.0, cache_modifier=".cg")
        if extreme:
            PLACES = (SLOT + BLOCK).to(tl.pointer_type(tl.int32))[:, None] + column
            its_places = tl.load(PLACES, inside[:, None], NOWHERE, cache_modifier=".cg")
            values, places = _running_argmax(values, places, part, its_places)
        else:
            values += part
            totals += tl.load(SLOT + BLOCK, inside, 0.0, cache_modifier=".cg")
        merged += BAGS * STEP
    value, place = tl.sum(values, 0), tl.full((BLOCK,), NOWHERE, tl.int32)
    if extreme:
        value, place = _argmax(values, places, 0)
    return (
        tl.broadcast_to(value[None, :], (BAGS, BLOCK)),
        tl.broadcast_to(place[None, :], (BAGS, BLOCK)),
        tl.zeros((BAGS,), totals.dtype) + tl.sum(totals),
    )

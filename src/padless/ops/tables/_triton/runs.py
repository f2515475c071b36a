"""Summing each distinct row's gradient once, and storing it or updating the row with it.

Uses are sorted by table and id, stably, and the sorted order is cut into tiles. A run of equal keys
belongs to the tile that it starts in, so a row has one writer and no sum needs an atomic. A run may
be very long, so a first kernel sums each piece of the order that lies wholly within one. Memory
follows the number of ids, and no bit of a result depends on timing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from padless._core.gpu.arguments import columns_of, job_of, last_at_most, multiple, pointer
from padless._core.gpu.launch import kernel
from padless._core.gpu.numbers import divide, load, only_if, store, wide_type
from padless.ops.tables._triton.bags import NOWHERE
from padless.ops.tables._triton.rules import (
    ROWWISE_ADAGRAD,
    TARGET_WORDS,
    accumulate_rows,
    is_refused,
    squares_of,
    update_tile,
)
from padless.ops.tables._triton.uses import load_gradients

DENSE, SPARSE, UPDATE = map(tl.constexpr, range(3))


class Table(NamedTuple):
    """One table's uses: from `start`, `total` of the sorted order, with keys from `base`.

    Attributes:
        rows: How many keys are rows. `UNSET` means that any integer is.
        stored: The table itself, where `max_norm` needs it.
        partials: Where the sums of its pieces start, in elements.
    """

    start: Any
    total: Any
    base: Any
    rows: Any
    width: Any
    stored: Any
    partials: Any


class Terms(NamedTuple):
    """The arguments that `list_uses` wrote, and the order that sorts them."""

    KEYS: Any
    ORDER: Any
    SOURCES: Any
    SCALES: Any
    PLACES: Any
    PULLS: Any
    GRAD: Any
    ARGMAX: Any


class Runs(NamedTuple):
    """A tile from `start` in the order. Its `last` row goes on as far as `end`."""

    start: Any
    rows: Any
    used: Any
    last: Any
    end: Any


TABLE_WORDS = tl.constexpr(len(Table._fields))


@triton.jit
def _load_table(TABLES, index, dtype: tl.constexpr, VECTOR: tl.constexpr):
    at = TABLES + index * TABLE_WORDS
    return Table(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        multiple(tl.load(at + 4), VECTOR),
        pointer(tl.load(at + 5), dtype, VECTOR),
        multiple(tl.load(at + 6), VECTOR),
    )


@triton.jit
def _load_rows(KEYS, table, at, mask):
    """The rows at some places in a table's order, and which of those are uses with a gradient."""
    mask &= at < table.total
    rows = tl.load(KEYS + table.start + at, mask, 0).to(tl.int64) - table.base
    return rows, mask & ~only_if(table.rows >= 0, rows >= table.rows)


@triton.jit
def _find_runs(KEYS, table, at):
    """The rows of a tile, which of them are used, and where a run starts."""
    rows, used = _load_rows(KEYS, table, at, at >= 0)
    before, follows = _load_rows(KEYS, table, at - 1, at > 0)
    return rows, used, used & ~(follows & (before == rows))


@triton.jit
def _load_terms(terms, table, at, rows, used, columns, VECTOR: tl.constexpr):
    """What the uses at some places in the order add to their rows' gradients."""
    use = tl.load(terms.ORDER + table.start + at, used, 0)
    if terms.SOURCES is None:
        values = load_gradients(
            terms.GRAD, None, use * table.width, None, used, columns, table.width
        )
    else:
        source = multiple(tl.load(terms.SOURCES + use, used, 0), VECTOR)
        place = None if terms.PLACES is None else tl.load(terms.PLACES + use, used, -1)
        values = load_gradients(terms.GRAD, terms.ARGMAX, source, place, used, columns, table.width)
        values *= tl.load(terms.SCALES + use, used, 0.0)[:, None]
    if terms.PULLS is not None:
        pull = tl.load(terms.PULLS + use, used, 0.0)[:, None]
        pulled = (pull != 0) & (columns < table.width)
        values -= pull * load(table.stored + rows[:, None] * table.width + columns, pulled)
    return values


@kernel(unaligned=["ARGS"])
def count_runs(
    COUNTS,
    KEYS,
    ARGS,
    tables_at: tl.int64,
    jobs_at: tl.int64,
    tables: tl.int64,
    TILE: tl.constexpr,
):
    index, number = job_of(ARGS + jobs_at, tables)
    table = _load_table(ARGS + tables_at, index, tl.float32, 1)
    _, _, heads = _find_runs(KEYS, table, number * TILE + tl.arange(0, TILE))
    tl.store(COUNTS + 1 + tl.program_id(0), tl.sum(heads.to(tl.int32)))


@kernel(unaligned=["ARGS"])
def sum_pieces(
    KEYS,
    ORDER,
    SOURCES,
    SCALES,
    PLACES,
    PULLS,
    GRAD,
    ARGMAX,
    PARTIALS,
    ARGS,
    tables_at: tl.int64,
    tables: tl.int64,
    jobs_at: tl.int64,
    TILE: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
):
    terms = Terms(KEYS, ORDER, SOURCES, SCALES, PLACES, PULLS, GRAD, ARGMAX)
    index, number = job_of(ARGS + jobs_at, tables)
    table = _load_table(ARGS + tables_at, index, GRAD.dtype.element_ty, VECTOR)
    start = number * PIECE
    row, _ = _load_rows(KEYS, table, start, start >= 0)
    last, used = _load_rows(KEYS, table, start + PIECE - 1, start >= 0)
    if used & (row == last):
        for block in range(tl.cdiv(table.width, BLOCK).to(tl.int32)):
            columns = columns_of(block, BLOCK)
            sums = tl.zeros((TILE, BLOCK), PARTIALS.dtype.element_ty)
            for step in range(0, PIECE, TILE):
                at = start + step + tl.arange(0, TILE)
                sums += _load_terms(terms, table, at, row + 0 * at, at >= 0, columns, VECTOR)
            to = table.partials + number * table.width + columns
            tl.store(PARTIALS + to, tl.sum(sums, 0), columns < table.width)


@kernel(unaligned=["ARGS", "LIKE", "OUTS"])
def sum_runs(
    KEYS,
    ORDER,
    SOURCES,
    SCALES,
    PLACES,
    PULLS,
    GRAD,
    ARGMAX,
    PARTIALS,
    ARGS,
    LIKE,
    OUTS,
    RANKS,
    tables_at: tl.int64,
    tables: tl.int64,
    jobs_at: tl.int64,
    outs_at: tl.int64,
    TILE: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
    BY_FREQUENCY: tl.constexpr,
    SINK: tl.constexpr,
    KIND: tl.constexpr,
    STATES: tl.constexpr,
):
    """`LIKE` has the dtype of what is written. `OUTS` says, table by table, where that is."""
    terms = Terms(KEYS, ORDER, SOURCES, SCALES, PLACES, PULLS, GRAD, ARGMAX)
    dtype: tl.constexpr = LIKE.dtype.element_ty
    index, number = job_of(ARGS + jobs_at, tables)
    table = _load_table(ARGS + tables_at, index, GRAD.dtype.element_ty, VECTOR)
    OUT = OUTS + outs_at + index * (TARGET_WORDS if SINK == UPDATE else 3 if SINK == SPARSE else 1)
    start = number * TILE
    at = start + tl.arange(0, TILE)
    rows, used, heads = _find_runs(KEYS, table, at)
    first = tl.min(tl.where(heads, tl.arange(0, TILE), NOWHERE))
    if SINK == UPDATE:
        first = tl.where(is_refused(OUT), NOWHERE, first)
    if first == NOWHERE:
        return
    used &= tl.arange(0, TILE) >= first  # the uses before that belong to an earlier tile

    # The tile's last run may go on past it, as far as `end`.
    end = start + TILE
    last, _ = _load_rows(KEYS, table, end - 1, end > 0)
    after, goes_on = _load_rows(KEYS, table, end, end > 0)
    if goes_on & (after == last):
        end += 1 + last_at_most(KEYS + table.start + end, table.total - end, last + table.base)
    runs = Runs(start, rows, used, last, end)

    to = rows
    if SINK == SPARSE:
        to = (
            tl.load(RANKS + tl.program_id(0)) - tl.load(OUT + 2) + tl.cumsum(heads.to(tl.int32)) - 1
        )
        tl.store(tl.load(OUT + 1).to(tl.pointer_type(tl.int64)) + to, rows, heads)
    counts = None
    if BY_FREQUENCY:
        counts = _add_within_runs(KEYS, table, runs, used.to(tl.int64)[:, None])
        counts += tl.where(rows == last, end - start - TILE, 0)[:, None]

    blocks = 1 if ONE_BLOCK else tl.cdiv(table.width, BLOCK).to(tl.int32)
    divisors = None
    if KIND == ROWWISE_ADAGRAD and not ONE_BLOCK:
        squares = tl.zeros((TILE,), wide_type(dtype))
        for block in range(blocks):
            columns = columns_of(block, BLOCK)
            sums = _run_sums(terms, PARTIALS, table, runs, counts, columns, PIECE, VECTOR)
            squares += squares_of(OUT, rows, heads, columns, table.width, sums, dtype, VECTOR)
        divisors = accumulate_rows(OUT, rows, heads, table.width, squares)
    for block in range(blocks):
        columns = columns_of(block, BLOCK)
        sums = _run_sums(terms, PARTIALS, table, runs, counts, columns, PIECE, VECTOR)
        if SINK == UPDATE:
            update_tile(
                OUT,
                rows,
                rows,
                heads,
                columns,
                table.width,
                sums,
                divisors,
                dtype,
                VECTOR,
                KIND,
                STATES,
            )
        else:
            TO = pointer(tl.load(OUT), dtype, VECTOR) + to[:, None] * table.width + columns
            store(TO, sums, heads[:, None] & (columns < table.width))


@triton.jit
def _run_sums(
    terms, PARTIALS, table, runs, counts, columns, PIECE: tl.constexpr, VECTOR: tl.constexpr
):
    """Each run's sum, in the lane where it starts."""
    lane = tl.arange(0, runs.rows.shape[0])
    size: tl.constexpr = lane.shape[0]
    sums = _load_terms(terms, table, runs.start + lane, runs.rows, runs.used, columns, VECTOR)
    sums = _add_within_runs(terms.KEYS, table, runs, sums)

    beyond = runs.start + size
    if runs.end > beyond:
        # The rest of the last run is some uses, some whole pieces, and some more uses.
        piece = tl.cdiv(beyond, PIECE)
        pieces_end = tl.maximum(runs.end // PIECE, piece)
        gap = (pieces_end - piece) * PIECE
        rest = tl.zeros_like(sums)
        while beyond + gap < runs.end:
            at = beyond + lane
            at += tl.where(at < piece * PIECE, 0, gap)
            rest += _load_terms(
                terms, table, at, runs.last + 0 * at, at < runs.end, columns, VECTOR
            )
            beyond += size
        while piece < pieces_end:
            PARTIAL = PARTIALS + table.partials + (piece + lane)[:, None] * table.width + columns
            rest += tl.load(
                PARTIAL, (piece + lane < pieces_end)[:, None] & (columns < table.width), 0.0
            )
            piece += size
        sums += tl.where((runs.rows == runs.last)[:, None], tl.sum(rest, 0)[None, :], 0.0)
    if counts is not None:
        sums = divide(sums, tl.maximum(counts, 1).to(sums.dtype))
    return sums


@triton.jit
def _add_within_runs(KEYS, table, runs, values):
    """Add to each lane the later lanes of its run, doubling the reach until no run is longer."""
    lane = tl.arange(0, runs.rows.shape[0])
    reach = tl.full((), 1, tl.int32)
    joined = _joined(KEYS, table, runs, reach)
    while tl.max(joined.to(tl.int32)) != 0:
        partner = tl.broadcast_to(tl.where(joined, lane + reach, lane)[:, None], values.shape)
        values += tl.where(joined[:, None], tl.gather(values, partner, 0), 0)
        reach *= 2
        joined = _joined(KEYS, table, runs, reach)
    return values


@triton.jit
def _joined(KEYS, table, runs, reach):
    """Which lanes are in the same run as the lane that is `reach` further on."""
    further = tl.arange(0, runs.rows.shape[0]) + reach
    rows, used = _load_rows(KEYS, table, runs.start + further, further < runs.rows.shape[0])
    return runs.used & used & (rows == runs.rows)

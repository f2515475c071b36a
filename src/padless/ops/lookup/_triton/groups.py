"""Summing each distinct row's gradient once, and storing it or updating the row with it.

Uses are sorted by table and id, stably, and the sorted order is cut into tiles. A run of equal keys
belongs to the tile that it starts in, so a row has one writer and no sum needs an atomic. A run may
be very long, so a first kernel sums each piece of the order that lies wholly within one. Memory
follows the number of ids, and no bit of a result depends on timing.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless.ops._gpu.launch import INTERPRETED, ceil_div, kernel
from padless.ops._gpu.numbers import divide, load, only_if, store, wide_type
from padless.ops._gpu.plans import Plan, columns_of, job_of, last_at_most, multiple, pointer
from padless.ops._gpu.rules import (
    ROWWISE_ADAGRAD,
    TARGET_WORDS,
    Form,
    accumulate_rows,
    is_refused,
    squares_of,
    update_tile,
)
from padless.ops.lookup._call import EACH
from padless.ops.lookup._triton import uses
from padless.ops.lookup._triton.bags import NOWHERE
from padless.ops.lookup._triton.specs import (
    Spec,
    add_specs,
    any_clips,
    any_extremes,
    vector_for,
    wide_dtype,
)
from padless.ops.lookup._triton.uses import load_gradients

DENSE, SPARSE, UPDATE = map(tl.constexpr, range(3))
TILES_IN_A_PIECE = 2 if INTERPRETED else 8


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
    WINNERS: Any


class Runs(NamedTuple):
    """A tile from `start` in the order. Its `last` row goes on as far as `end`."""

    start: Any
    rows: Any
    used: Any
    last: Any
    end: Any


_LAYOUT = struct.Struct(f"{len(Table._fields)}q")
TABLE_WORDS = tl.constexpr(len(Table._fields))


class Groups:
    """Add this to a plan, upload that, call `prepare`, and then one of the methods that sum."""

    def __init__(
        self,
        plan: Plan,
        tables: Sequence[Sequence[Spec]],
        grad: Tensor,
        winners: Tensor | None = None,
        by_frequency: bool = False,
    ) -> None:
        self._specs = specs = [spec for table in tables for spec in table]
        self._grad, self._by_frequency = grad, by_frequency
        self._winners = winners if any_extremes(specs) else None
        self._vector = vector_for(specs, grad)
        self._widths = [table[0].width for table in tables]
        longest = max([spec.total for spec in specs])
        self._tile, self._block = uses.tile_for(max(self._widths), longest)
        self._piece = piece = self._tile * TILES_IN_A_PIECE

        starts: list[int] = []
        packed, self._tiles, pieces = [], [], []
        self._total = self._keys = self._partials = 0
        for table in tables:
            start, first = self._total, table[0]
            for spec in table:
                starts += self._total, self._keys
                self._total += spec.total
            total = self._total - start
            fields = (start, total, self._keys, first.rows, first.width, first.table)
            packed.append(_LAYOUT.pack(*fields, self._partials))
            self._tiles.append(ceil_div(total, self._tile))
            pieces.append(ceil_div(total, piece))
            self._keys += first.rows + 1
            self._partials += pieces[-1] * first.width

        self._use_shape, bags = uses.use_shape(specs), grad.shape[0]
        size = self._use_shape[0]
        programs = [
            ceil_div(spec.total if spec.mode == EACH else max(spec.total, bags, 1), size)
            for spec in specs
        ]
        self._use_jobs = plan.add_jobs(programs)
        self._use_places = (add_specs(plan, specs), plan.add_integers(starts), self._use_jobs.at)
        self._tables_at = plan.add(b"".join(packed))
        self._piece_jobs, self._tile_jobs = plan.add_jobs(pieces), plan.add_jobs(self._tiles)

    def prepare(self, words: Tensor, faults: Tensor) -> None:
        """Check the ids and offsets, and put the uses in order."""
        specs, grad, total = self._specs, self._grad, self._total
        bags, wide = grad.shape[0], wide_dtype(grad)
        keys = grad.new_empty(total, dtype=torch.int32 if self._keys < 2**31 else torch.int64)
        terms = (
            grad.new_empty(total, dtype=torch.int64),
            grad.new_empty(total, dtype=wide),
            None if self._winners is None else grad.new_empty(total, dtype=torch.int32),
            grad.new_empty(total, dtype=wide) if any_clips(specs) else None,
            grad,
            self._winners,
        )
        uses.list_uses(
            (self._use_jobs.programs,),
            *(keys, *terms, uses.summary_if_needed(specs, bags, grad), faults, words),
            *(*self._use_places, len(specs), bags, *self._use_shape, self._vector),
        )
        self._words, self._terms = words, Terms(*keys.sort(stable=True), *terms)

    def prepare_any(self, words: Tensor, ids: Tensor) -> None:
        """Instead of `prepare`, for one table that has a row for every integer."""
        self._words = words
        self._terms = Terms(*ids.sort(stable=True), None, None, None, None, self._grad, None)

    def into_dense(self, outs_at: int) -> None:
        """Write the used rows of the tables whose addresses the plan has from `outs_at`."""
        self._sum(self._grad, self._words, outs_at, None, DENSE.value)

    def into_sparse(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """Each table's distinct rows and their sums. Their number means a wait for the device."""
        jobs, keys = self._tile_jobs, self._terms.KEYS
        counts = keys.new_zeros(jobs.programs + 1, dtype=torch.int64)
        numbers = (self._tables_at, jobs.at, len(self._tiles))
        _count_runs((jobs.programs,), counts, keys, self._words, *numbers, self._tile)
        ranks = counts.cumsum(0)
        known, tile = ranks.cpu().numpy(), 0
        results = []
        outs: list[int] = []
        for tiles, width in zip(self._tiles, self._widths, strict=True):
            before, count = int(known[tile]), int(known[tile + tiles] - known[tile])
            rows = keys.new_empty(count, dtype=torch.int64)
            values = keys.new_empty((count, width), dtype=dtype)
            results.append((rows, values))
            outs += values.data_ptr(), rows.data_ptr(), before
            tile += tiles
        plan = Plan()
        plan.add_integers(outs)
        self._sum(results[0][1], plan.upload(keys), 0, ranks, SPARSE.value)
        return results

    def into_targets(self, targets_at: int, param: Tensor, form: Form) -> None:
        """Update the targets, all of one form, that the plan has from `targets_at`."""
        self._vector = min(self._vector, form.vector)
        self._sum(param, self._words, targets_at, None, UPDATE.value, form)

    def _sum(
        self,
        like: Tensor,
        outs: Tensor,
        outs_at: int,
        ranks: Tensor | None,
        sink: int,
        form: Form | None = None,
    ) -> None:
        partials = self._grad.new_empty(self._partials, dtype=wide_dtype(self._grad))
        tensors = (*self._terms, partials, self._words)
        shape = (self._tile, self._piece, self._block, self._vector)
        tables = (self._tables_at, len(self._tiles))
        _sum_pieces((self._piece_jobs.programs,), *tensors, *tables, self._piece_jobs.at, *shape)
        _sum_runs(
            (self._tile_jobs.programs,),
            *(*tensors, like, outs, ranks, *tables, self._tile_jobs.at, outs_at, *shape),
            *(max(self._widths) <= self._block, self._by_frequency, sink),
            *((-1, 0) if form is None else (form.kind, form.states)),
        )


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
        values = load_gradients(
            terms.GRAD, terms.WINNERS, source, place, used, columns, table.width
        )
        values *= tl.load(terms.SCALES + use, used, 0.0)[:, None]
    if terms.PULLS is not None:
        pull = tl.load(terms.PULLS + use, used, 0.0)[:, None]
        pulled = (pull != 0) & (columns < table.width)
        values -= pull * load(table.stored + rows[:, None] * table.width + columns, pulled)
    return values


@kernel(unaligned=["PLAN"])
def _count_runs(
    COUNTS,
    KEYS,
    PLAN,
    tables_at: tl.int64,
    jobs_at: tl.int64,
    tables: tl.int64,
    TILE: tl.constexpr,
):
    index, number = job_of(PLAN + jobs_at, tables)
    table = _load_table(PLAN + tables_at, index, tl.float32, 1)
    _, _, heads = _find_runs(KEYS, table, number * TILE + tl.arange(0, TILE))
    tl.store(COUNTS + 1 + tl.program_id(0), tl.sum(heads.to(tl.int32)))


@kernel(unaligned=["PLAN"])
def _sum_pieces(
    KEYS,
    ORDER,
    SOURCES,
    SCALES,
    PLACES,
    PULLS,
    GRAD,
    WINNERS,
    PARTIALS,
    PLAN,
    tables_at: tl.int64,
    tables: tl.int64,
    jobs_at: tl.int64,
    TILE: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
):
    terms = Terms(KEYS, ORDER, SOURCES, SCALES, PLACES, PULLS, GRAD, WINNERS)
    index, number = job_of(PLAN + jobs_at, tables)
    table = _load_table(PLAN + tables_at, index, GRAD.dtype.element_ty, VECTOR)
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


@kernel(unaligned=["PLAN", "LIKE", "OUTS"])
def _sum_runs(
    KEYS,
    ORDER,
    SOURCES,
    SCALES,
    PLACES,
    PULLS,
    GRAD,
    WINNERS,
    PARTIALS,
    PLAN,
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
    terms = Terms(KEYS, ORDER, SOURCES, SCALES, PLACES, PULLS, GRAD, WINNERS)
    dtype: tl.constexpr = LIKE.dtype.element_ty
    index, number = job_of(PLAN + jobs_at, tables)
    table = _load_table(PLAN + tables_at, index, GRAD.dtype.element_ty, VECTOR)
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

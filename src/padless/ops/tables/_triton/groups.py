"""Grouping the uses of tables' rows by id, and launching the kernels of `runs.py` on them."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from padless._core.dtypes import wide_dtype
from padless._core.gpu.arguments import Arguments
from padless._core.gpu.launch import INTERPRETED, ceil_div
from padless.ops.tables._call import EACH
from padless.ops.tables._triton import uses
from padless.ops.tables._triton.rules import Form
from padless.ops.tables._triton.runs import (
    DENSE,
    SPARSE,
    UPDATE,
    Table,
    Terms,
    count_runs,
    sum_pieces,
    sum_runs,
)
from padless.ops.tables._triton.specs import (
    Spec,
    add_specs,
    any_clips,
    any_extremes,
    vector_for,
)

TILES_IN_A_PIECE = 2 if INTERPRETED else 8
_LAYOUT = struct.Struct(f"{len(Table._fields)}q")


class Groups:
    """Add this to the arguments, upload them, call `prepare`, and then an `into_` method."""

    def __init__(
        self,
        arguments: Arguments,
        tables: Sequence[Sequence[Spec]],
        grad: Tensor,
        argmax: Tensor | None = None,
        by_frequency: bool = False,
    ) -> None:
        self._specs = specs = [spec for table in tables for spec in table]
        self._grad, self._by_frequency = grad, by_frequency
        self._argmax = argmax if any_extremes(specs) else None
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
        self._use_jobs = arguments.add_jobs(programs)
        self._use_places = (
            add_specs(arguments, specs),
            arguments.add_integers(starts),
            self._use_jobs.at,
        )
        self._tables_at = arguments.add(b"".join(packed))
        self._piece_jobs, self._tile_jobs = (
            arguments.add_jobs(pieces),
            arguments.add_jobs(self._tiles),
        )

    def prepare(self, words: Tensor, faults: Tensor) -> None:
        """Check the ids and offsets, and put the uses in order."""
        specs, grad, total = self._specs, self._grad, self._total
        bags, wide = grad.shape[0], wide_dtype(grad.dtype)
        keys = grad.new_empty(total, dtype=torch.int32 if self._keys < 2**31 else torch.int64)
        terms = (
            grad.new_empty(total, dtype=torch.int64),
            grad.new_empty(total, dtype=wide),
            None if self._argmax is None else grad.new_empty(total, dtype=torch.int32),
            grad.new_empty(total, dtype=wide) if any_clips(specs) else None,
            grad,
            self._argmax,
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
        """Write the used rows of the tables whose addresses the arguments have from `outs_at`."""
        self._sum(self._grad, self._words, outs_at, None, DENSE.value)

    def into_sparse(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """Each table's distinct rows and their sums. Their number means a wait for the device."""
        jobs, keys = self._tile_jobs, self._terms.KEYS
        counts = keys.new_zeros(jobs.programs + 1, dtype=torch.int64)
        numbers = (self._tables_at, jobs.at, len(self._tiles))
        count_runs((jobs.programs,), counts, keys, self._words, *numbers, self._tile)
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
        arguments = Arguments()
        arguments.add_integers(outs)
        self._sum(results[0][1], arguments.upload(keys), 0, ranks, SPARSE.value)
        return results

    def into_targets(self, targets_at: int, param: Tensor, form: Form) -> None:
        """Update the targets, all of one form, that the arguments have from `targets_at`."""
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
        partials = self._grad.new_empty(self._partials, dtype=wide_dtype(self._grad.dtype))
        tensors = (*self._terms, partials, self._words)
        shape = (self._tile, self._piece, self._block, self._vector)
        tables = (self._tables_at, len(self._tiles))
        sum_pieces((self._piece_jobs.programs,), *tensors, *tables, self._piece_jobs.at, *shape)
        sum_runs(
            (self._tile_jobs.programs,),
            *(*tensors, like, outs, ranks, *tables, self._tile_jobs.at, outs_at, *shape),
            *(max(self._widths) <= self._block, self._by_frequency, sink),
            *((-1, 0) if form is None else (form.kind, form.states)),
        )

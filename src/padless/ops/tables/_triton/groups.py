"""Grouping the uses of tables' rows by id, and launching the kernels of `runs.py` on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from padless._core.dtypes import wide_dtype
from padless._core.gpu.arguments import Arguments
from padless._core.gpu.launch import INTERPRETED
from padless.ops.tables._call import EACH
from padless.ops.tables._triton import uses
from padless.ops.tables._triton.rules import Form
from padless.ops.tables._triton.runs import (
    DENSE,
    SPARSE,
    UPDATE,
    Terms,
    count_runs,
    sum_pieces,
    sum_runs,
)
from padless.ops.tables._triton.specs import (
    Spec,
    pack_specs,
    survey,
)

TILES_IN_A_PIECE = 2 if INTERPRETED else 8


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
        self._grad, self._by_frequency, self._wide = grad, by_frequency, wide_dtype(grad.dtype)
        self._widest, longest, self._vector, extremes, self._clips = survey(specs, grad.itemsize)
        self._argmax = argmax if extremes else None
        self._tile, self._block = tile, _ = uses.tile_for(self._widest, longest)
        self._use_shape = size, _ = uses.use_shape(longest, self._widest)
        piece, bags = tile * TILES_IN_A_PIECE, grad.shape[0]

        starts: list[int] = []
        fields: list[int] = []
        self._widths, self._tiles, pieces, programs = [], [], [], []
        uses_before = keys = partials = 0
        for table in tables:
            start, first = uses_before, table[0]
            for spec in table:
                starts += uses_before, keys
                uses_before += spec.total
                checked = spec.total if spec.mode == EACH else max(spec.total, bags, 1)
                programs.append(-(-checked // size))
            total = uses_before - start
            fields += start, total, keys, first.rows, first.width, first.table, partials  # `Table`
            self._widths.append(first.width)
            self._tiles.append(-(-total // tile))
            pieces.append(-(-total // piece))
            keys += first.rows + 1
            partials += pieces[-1] * first.width
        self._total, self._keys, self._partials = uses_before, keys, partials

        self._use_jobs = arguments.add_jobs(programs)
        self._specs_at = arguments.add(pack_specs(specs))
        self._starts_at = arguments.add_integers(starts + fields)
        self._tables_at = self._starts_at + len(starts)
        self._piece_jobs = arguments.add_jobs(pieces)
        self._tile_jobs = arguments.add_jobs(self._tiles)

    def prepare(self, words: Tensor, faults: Tensor) -> None:
        """Check the ids and offsets, and put the uses in order."""
        grad, total, bags = self._grad, self._total, self._grad.shape[0]
        keys = grad.new_empty(total, dtype=torch.int32 if self._keys < 2**31 else torch.int64)
        terms = (
            words.new_empty(total),
            grad.new_empty(total, dtype=self._wide),
            None if self._argmax is None else grad.new_empty(total, dtype=torch.int32),
            grad.new_empty(total, dtype=self._wide) if self._clips else None,
            grad,
            self._argmax,
        )
        jobs_at, lookups, programs = self._use_jobs
        uses.list_uses(
            (programs,),
            *(keys, *terms, uses.summary_if_needed(self._specs, bags, grad), faults, words),
            *(self._specs_at, self._starts_at, jobs_at, lookups, bags),
            *(*self._use_shape, self._vector),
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
        (jobs_at, tables, programs), keys = self._tile_jobs, self._terms.KEYS
        counts = keys.new_zeros(programs + 1, dtype=torch.int64)
        numbers = (self._tables_at, jobs_at, tables)
        count_runs((programs,), counts, keys, self._words, *numbers, self._tile)
        ranks = counts.cumsum(0)
        known, tile = ranks.cpu().numpy(), 0
        results = []
        outs: list[int] = []
        for tiles, width in zip(self._tiles, self._widths, strict=True):
            before, count = int(known[tile]), int(known[tile + tiles] - known[tile])
            rows = keys.new_empty(count, dtype=torch.int64)
            values = keys.new_empty(count, width, dtype=dtype)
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
        tensors = (
            *self._terms,
            self._grad.new_empty(self._partials, dtype=self._wide),
            self._words,
        )
        shape = (self._tile, self._tile * TILES_IN_A_PIECE, self._block, self._vector)
        jobs_at, tables, programs = self._piece_jobs
        sum_pieces((programs,), *tensors, self._tables_at, tables, jobs_at, *shape)
        jobs_at, tables, programs = self._tile_jobs
        sum_runs(
            (programs,),
            *(*tensors, like, outs, ranks, self._tables_at, tables, jobs_at, outs_at, *shape),
            *(self._widest <= self._block, self._by_frequency, sink),
            *((-1, 0) if form is None else (form.kind, form.states)),
        )

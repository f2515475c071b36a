"""One lookup of a call: its result, and what it sends back to its rows and weights."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from padless._core.dtypes import wide_dtype, widened
from padless.ops.segments import lengths_of, row_ids, running_sum
from padless.ops.tables._bounds import safe_ids, safe_offsets
from padless.ops.tables._call import (
    EACH,
    FIRST,
    LAST,
    MAX,
    MEAN,
    MIN,
    SUM,
    UNSET,
    Lookup,
    LookupCall,
)
from padless.ops.tables._torch.sums import Uses, sum_bags


class Bags:
    """A lookup whose ids and offsets can be indexed with.

    Attributes:
        table: None in the backward pass, unless that needs it.
        columns: Its part of the call's result.
        used: Which ids are not padding, or None if all are.
    """

    def __init__(self, op: str, call: LookupCall, spec: Lookup, column: int) -> None:
        rows, width = call.rows[spec.table], call.widths[spec.table]
        self.spec, self.columns = spec, slice(column, column + width)
        self.table: Any = call.tables[spec.table]
        self.total = rows if spec.ids is None else spec.ids.shape[0]
        self.offsets: Any = spec.offsets
        if spec.offsets is not None:
            self.offsets = safe_offsets(op, spec.offsets, self.total)
        self.ids = self._positions if spec.ids is None else safe_ids(op, spec.ids, rows)
        self.used = None if spec.padding_idx == UNSET else self.ids != spec.padding_idx

    @staticmethod
    def of(call: LookupCall) -> list["Bags"]:
        found, column = [], 0
        for place, spec in enumerate(call.lookups):
            op = f"{call.op}, lookup {place}" if len(call.lookups) > 1 else call.op
            found.append(Bags(op, call, spec, column))
            column += call.widths[spec.table]
        return found

    def reduce(self, out: Tensor, argmax: Tensor | None, empty: float) -> None:
        """Write this lookup's columns of `out` and `argmax`."""
        mode, out = self.spec.mode, out[:, self.columns]
        if not (self.total and out.numel()):
            out.fill_(empty)
            return
        if mode == EACH:
            out.copy_(self.table.index_select(0, self.ids))
            return
        if mode in (FIRST, LAST):
            result = self._read(self.ids[self._chosen()])
        elif mode in (MAX, MIN):
            result = self._extremes(None if argmax is None else argmax[:, self.columns])
        else:
            result = self._sums()
        if empty != 0 or mode in (FIRST, LAST, MAX, MIN):
            result = torch.where(self._counts[:, None] == 0, empty, result)
        out.copy_(result)

    def uses(self, grad: Tensor, argmax: Tensor | None) -> Uses:
        spec, terms = self.spec, widened(grad[:, self.columns]).contiguous()
        if not (self.total and len(terms)):
            nothing = torch.zeros_like(self.ids, dtype=torch.bool)
            return Uses(self.ids, terms.new_zeros(self.total, terms.shape[1]), used=nothing)
        uses = Uses(self.ids, terms, None if spec.mode == EACH else self._bag, None, self.used)
        if spec.mode in (FIRST, LAST):
            chosen = self._positions == self._chosen()[self._bag]
            uses = uses._replace(used=chosen if self.used is None else chosen & self.used)
        elif spec.mode in (MAX, MIN):
            assert argmax is not None
            taken = argmax[:, self.columns].index_select(0, self._bag) == self._places[:, None]
            terms = torch.where(taken, terms.index_select(0, self._bag), 0)
            uses = Uses(self.ids, terms, used=self.used)
        elif spec.mode == SUM:
            uses = uses._replace(scales=spec.weights)
        elif spec.mode != EACH:
            scales = self._over_divisors(terms.new_ones(len(terms), 1))[self._bag, 0]
            uses = uses._replace(scales=scales if spec.weights is None else scales * spec.weights)
        return uses if spec.max_norm == UNSET else self._through_max_norm(uses)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        weights: Any = self.spec.weights
        if not (self.total and len(grad)):
            return torch.zeros_like(weights)
        upstream = widened(grad[:, self.columns]).index_select(0, self._bag)
        dots = self._unless_padding((self._read_all() * upstream).sum(1))
        if self.spec.mode == SUM:
            return dots
        inverse = self._over_divisors(dots.new_ones(len(grad), 1))[self._bag, 0]
        result = self._total_of(dots * weights)[self._bag, 0] * inverse
        slope = 1 if self.spec.mode == MEAN else weights * inverse  # of the divisor
        return self._unless_padding((dots - result * slope) * inverse)

    def _sums(self) -> Tensor:
        spec, table = self.spec, self.table
        # On a GPU torch multiplies a weight by zeros for padding, which lets a NaN through.
        weights = None if spec.weights is None else self._unless_padding(spec.weights)
        if spec.max_norm == UNSET and table.dtype == wide_dtype(table.dtype):
            padding = None if spec.padding_idx == UNSET else spec.padding_idx
            sums = sum_bags(table, self.ids, self.offsets, weights, padding)
        else:
            sums = sum_bags(self._unless_padding(self._read_all()), None, self.offsets, weights)
        return sums if spec.mode == SUM else self._over_divisors(sums)

    def _over_divisors(self, values: Tensor) -> Tensor:
        """`[B, D]` values over what mean or sqrtn divides each bag by, or zeros where that is 0."""
        weights, is_mean = self.spec.weights, self.spec.mode == MEAN
        if weights is None:
            total = self._counts[:, None].to(values.dtype)
        else:
            total = self._total_of(weights if is_mean else weights.square())
        return (values / (total if is_mean else total.sqrt())).masked_fill_(total == 0, 0)

    def _extremes(self, argmax: Tensor | None) -> Tensor:
        """`torch.embedding_bag` has a max too, but a NaN wins it only as the first of a bag."""
        how, worst = ("amax", -torch.inf) if self.spec.mode == MAX else ("amin", torch.inf)
        rows = self._unless_padding(self._read_all(), worst)
        index, shape = self._bag[:, None].expand_as(rows), (len(self._counts), rows.shape[1])
        best = rows.new_full(shape, worst).scatter_reduce_(0, index, rows, how)
        if argmax is not None:
            equal = (rows == best.index_select(0, self._bag)) | rows.isnan()
            # Floats have a faster kernel, where they can hold every place.
            dtype = torch.float32 if self.total <= 2**24 else torch.int32
            places = self._places[:, None].to(dtype)
            places = torch.where(self._unless_padding(equal, False), places, self.total)
            first = places.new_full(shape, self.total).scatter_reduce_(0, index, places, "amin")
            argmax.copy_(first.masked_fill_(first == self.total, -1))
        return best

    def _chosen(self) -> Tensor:
        """The position of each bag's first or last id that is not padding. Any, if it has none."""
        is_first = self.spec.mode == FIRST
        chosen = self._ranks[:-1] if is_first else self._ranks[1:] - 1
        if self.used is not None:
            chosen = torch.searchsorted(self.used.cumsum(0), chosen + 1)
        return chosen.clamp(0, self.total - 1)

    def _read(self, ids: Tensor) -> Tensor:
        rows = widened(self.table.index_select(0, ids))
        if self.spec.max_norm == UNSET:
            return rows
        return rows * self._shortening(rows.square().sum(1, keepdim=True))

    def _read_all(self) -> Tensor:
        return widened(self.table) if self.spec.ids is None else self._read(self.ids)

    def _shortening(self, squares: Tensor) -> Tensor:
        norms = squares.sqrt()
        return torch.where(norms > self.spec.max_norm, self.spec.max_norm / norms, 1)

    def _through_max_norm(self, uses: Uses) -> Uses:
        """A row that was shortened gets no gradient along itself."""
        rows, terms = widened(self.table.index_select(0, self.ids)), uses.each()
        squares = rows.square().sum(1, keepdim=True)
        factors = self._shortening(squares)
        along = rows * ((rows * terms).sum(1, keepdim=True) / squares)
        terms = torch.where(factors < 1, (terms - along) * factors, terms)
        return Uses(self.ids, terms, used=uses.used)

    def _total_of(self, values: Tensor) -> Tensor:
        """`[B, 1]` sums of a number for each id."""
        return sum_bags(self._unless_padding(values)[:, None], None, self.offsets)

    def _unless_padding(self, values: Tensor, otherwise: float = 0) -> Tensor:
        if self.used is None:
            return values
        return torch.where(self.used.view(-1, *[1] * (values.dim() - 1)), values, otherwise)

    @cached_property
    def _positions(self) -> Tensor:
        return torch.arange(self.total, device=self.offsets.device)

    @cached_property
    def _bag(self) -> Tensor:
        return row_ids(self.offsets, self.total)

    @cached_property
    def _places(self) -> Tensor:
        """Each id's place in its bag, padding counted."""
        return (self._positions - self.offsets[self._bag]).int()

    @cached_property
    def _ranks(self) -> Tensor:
        """The offsets that the bags would have without their padding."""
        return self.offsets if self.used is None else running_sum(self.used)[self.offsets]

    @cached_property
    def _counts(self) -> Tensor:
        return lengths_of(self._ranks)

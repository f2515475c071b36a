"""The definition of the lookup op, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from padless import _torch
from padless._core.define import needs_grad
from padless._core.dtypes import widened
from padless._core.late_errors import await_checks
from padless.ops.segments import checked_offsets
from padless.ops.tables._bounds import check_ids
from padless.ops.tables._call import (
    EACH,
    FIRST,
    LAST,
    MAX,
    MEAN,
    MIN,
    SQRTN,
    UNSET,
    Lookup,
    LookupCall,
)


def lookup(call: LookupCall, argmax: Tensor | None = None) -> Tensor:
    """The `[B, width]` result. `argmax`, from a kernel, settles max and min without the values."""
    results: dict[int, Tensor] = {}
    widths = [call.widths[each.table] for each in call.lookups]
    known = [None] * len(widths) if argmax is None else argmax.split(widths, dim=1)
    for index, table in enumerate(call.tables):
        assert table is not None
        places = [place for place, each in enumerate(call.lookups) if each.table == index]
        bags = [_Bags(call.op, call.lookups[place], table) for place in places]
        rows = _gather(table, bags, call.sparse[index], call.by_frequency)
        for place, its_bags, its_rows in zip(places, bags, rows, strict=True):
            results[place] = its_bags.reduce(its_rows, call.empty, known[place]).to(table.dtype)
    return torch.cat([results[place] for place in range(len(widths))], dim=1)


def sum_by_id(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    distinct, inverse = ids.unique(return_inverse=True)
    return distinct.long(), _sum_into(distinct.shape[0], inverse, widened(values))


class _Bags:
    """One lookup's ids, the bag that each is in, and whether it counts."""

    def __init__(self, op: str, spec: Lookup, table: Tensor) -> None:
        self.spec = spec
        if spec.ids is not None:
            check_ids(op, spec.ids, table.shape[0])
        total = (table if spec.ids is None else spec.ids).shape[0]
        self.positions = torch.arange(total, device=table.device)
        self.ids = self.positions if spec.ids is None else spec.ids.long()
        self.used = self.ids != spec.padding_idx
        if spec.offsets is None:
            return
        self.offsets = checked_offsets(op, spec.offsets, total)[0]
        await_checks(self.offsets)
        self.count = self.offsets.shape[0] - 1
        self.bag = torch.searchsorted(self.offsets, self.positions, right=True) - 1
        if spec.mode in (FIRST, LAST):
            order = self.positions if spec.mode == FIRST else total - 1 - self.positions
            self.used = order == self._least(torch.where(self.used, order, total))[self.bag]
            self.used = self.used & (self.ids != spec.padding_idx)

    def reduce(self, rows: Tensor, empty: float, argmax: Tensor | None) -> Tensor:
        spec, used = self.spec, self.used[:, None]
        if spec.mode == EACH:
            return rows
        rows = torch.where(used, rows, 0)
        if spec.max_norm != UNSET:
            squares = rows.square().sum(1, keepdim=True)
            long = squares > spec.max_norm**2
            rows = torch.where(
                long, rows * spec.max_norm / torch.where(long, squares, 1).sqrt(), rows
            )
        if spec.mode in (MAX, MIN):
            rank = (self.positions - self.offsets[self.bag])[:, None]
            if argmax is None:
                argmax = self._argmax(rows.detach() if spec.mode == MIN else -rows.detach(), rank)
            rows = torch.where(rank == argmax[self.bag], rows, 0)

        weights = used.to(rows.dtype)
        if spec.weights is not None:
            weights = torch.where(used, spec.weights[:, None], 0)
        out = self._sum(rows * weights)
        if spec.mode in (MEAN, SQRTN):
            total = self._sum(weights if spec.mode == MEAN else weights.square())
            divisor = torch.where(total == 0, 1, total)
            out = torch.where(
                total == 0, 0, out / (divisor if spec.mode == MEAN else divisor.sqrt())
            )
        return torch.where(self._sum(used.long()) == 0, empty, out)

    def _argmax(self, rows: Tensor, rank: Tensor) -> Tensor:
        """For each bag and column, the rank of the first NaN, or else of the first least value."""
        used = self.used[:, None]
        least = self._least(torch.where(used, rows, torch.inf))[self.bag]
        wins = used & ((rows == least) | rows.isnan())
        return self._least(torch.where(wins, rank, self.positions.shape[0]))

    def _sum(self, values: Tensor) -> Tensor:
        return _sum_into(self.count, self.bag, values)

    def _least(self, values: Tensor) -> Tensor:
        bag = self.bag if values.dim() == 1 else self.bag[:, None].expand_as(values)
        start = values.new_zeros((self.count, *values.shape[1:]))
        return start.scatter_reduce(0, bag, values, "amin", include_self=False)


def _gather(table: Tensor, bags: list[_Bags], sparse: bool, by_frequency: bool) -> list[Tensor]:
    """Each lookup's `[N, D]` rows, such that the table's gradient is summed in at least float32."""
    if bags[0].spec.ids is None:
        return [widened(table)]
    ids = torch.cat([each.ids for each in bags])
    used = torch.cat([each.used for each in bags])
    transformed = _torch.functorch_active()
    if not needs_grad(table):
        rows = widened(functional.embedding(ids, table))
    elif sparse and not transformed and not table.is_meta:
        distinct = ids[used].unique()
        compact = widened(functional.embedding(distinct, table, sparse=True))
        rows = functional.pad(compact, (0, 0, 0, 1))[torch.searchsorted(distinct, ids)]
    else:
        rows = functional.embedding(ids, widened(table))

    stored = widened(functional.embedding(ids, table.detach()))
    if by_frequency:
        ordered = torch.where(used, ids, UNSET).sort().values
        uses = torch.searchsorted(ordered, ids, right=True) - torch.searchsorted(ordered, ids)
        rows = stored + (rows - stored).nan_to_num() / uses.clamp_min(1)[:, None]
    rows = torch.where(used[:, None], rows, stored)
    return list(rows.split([each.ids.shape[0] for each in bags]))


def _sum_into(count: int, index: Tensor, values: Tensor) -> Tensor:
    # index_add adds one at a time, which in float32 loses digits over a long sequence.
    terms = values.double() if values.is_floating_point() and values.is_cpu else values
    return terms.new_zeros((count, *terms.shape[1:])).index_add(0, index, terms).to(values.dtype)

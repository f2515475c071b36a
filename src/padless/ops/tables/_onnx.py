"""The lookup op as ONNX's Gather and ScatterElements, linear in the number of ids."""

import torch
from torch import Tensor

from padless._core.dtypes import widened
from padless.ops.segments import count_rows, onnx, with_spare_row
from padless.ops.tables._call import (
    FIRST,
    LAST,
    MAX,
    MEAN,
    MIN,
    SUM,
    UNSET,
    Lookup,
    LookupCall,
    Pooled,
    keeps_argmax,
)


def lookup(call: LookupCall) -> Pooled:
    out = torch.cat([_one(call, spec) for spec in call.lookups], dim=1)
    return Pooled(out, torch.zeros_like(out, dtype=torch.int32) if keeps_argmax(call) else None)


def _one(call: LookupCall, spec: Lookup) -> Tensor:
    rows = table = call.tables[spec.table]
    assert rows is not None and table is not None
    if spec.ids is not None:
        # Gather would count a negative id from the end, but it rejects one past the end.
        rows = table.index_select(0, torch.where(spec.ids < 0, table.shape[0], spec.ids.long()))
    if spec.offsets is None:
        return rows

    offsets = onnx.checked_offsets(call.op, spec.offsets, rows.shape[0])
    bags = _Bags(offsets, rows.shape[0], spec)
    rows = widened(rows)
    if spec.max_norm != UNSET:
        norms = (rows * rows).sum(1, keepdim=True).sqrt()
        limit = norms.new_full((), spec.max_norm)
        rows = torch.where(norms > limit, rows * limit / norms, rows)

    counts = bags.reduce(rows.new_ones(rows.shape[0], 1), "sum", 0)
    if spec.mode in (FIRST, LAST):
        out = _ends(bags, rows, spec.mode)
    elif spec.mode in (MAX, MIN):
        out = _extremes(bags, rows, spec.mode)
    else:
        out = _sums(bags, rows, spec, counts)
    return torch.where(counts == 0, out.new_full((), call.empty), out).to(table.dtype)


class _Bags:
    """Which bag each row is in. Rows of padding go to one more, which is thrown away."""

    def __init__(self, offsets: Tensor, total: int, spec: Lookup) -> None:
        self.count = offsets.shape[0] - 1
        self.bag = count_rows(offsets, total)
        if spec.ids is not None and spec.padding_idx != UNSET:
            self.bag = torch.where(spec.ids == spec.padding_idx, self.count, self.bag)

    def reduce(self, values: Tensor, how: str, start: float) -> Tensor:
        out = values.new_full((self.count + 1, values.shape[1]), start)
        return out.scatter_reduce(0, self.bag[:, None].expand_as(values), values, how)[:-1]


def _ends(bags: _Bags, rows: Tensor, mode: int) -> Tensor:
    total = rows.shape[0]
    positions = torch.arange(total, device=rows.device)[:, None]
    how, start = ("amin", total) if mode == FIRST else ("amax", 0)
    return with_spare_row(rows).index_select(0, bags.reduce(positions, how, start)[:, 0])


def _extremes(bags: _Bags, rows: Tensor, mode: int) -> Tensor:
    how, start = ("amax", -torch.inf) if mode == MAX else ("amin", torch.inf)
    # ONNX does not say that a NaN wins a max, but it does survive a sum.
    return bags.reduce(rows, how, start) + bags.reduce(torch.where(rows.isnan(), rows, 0), "sum", 0)


def _sums(bags: _Bags, rows: Tensor, spec: Lookup, counts: Tensor) -> Tensor:
    weights = None if spec.weights is None else spec.weights[:, None]
    out = bags.reduce(rows if weights is None else rows * weights, "sum", 0)
    if spec.mode == SUM:
        return out
    total = counts
    if weights is not None:
        total = bags.reduce(weights if spec.mode == MEAN else weights * weights, "sum", 0)
    return torch.where(total == 0, 0, out / (total if spec.mode == MEAN else total.sqrt()))

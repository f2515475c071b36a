"""The definition of the functions along rows, from torch's own kernels on any device."""

import torch
from torch import Tensor

from padless._core.dtypes import widened
from padless._core.late_errors import await_checks
from padless.ops.segments._checks import checked_offsets
from padless.ops.segments._moves import gather_items, scatter_items
from padless.ops.segments._rows import coordinates, lengths_of, row_ids, running_sum


def along_rows(function: str, x: Tensor, offsets: Tensor) -> Tensor:
    offsets, _ = checked_offsets(function, offsets, x.shape[0])
    if function.endswith("cumsum"):
        wide = widened(x) if x.is_floating_point() else x
        return _running_sums(wide, offsets, function == "reverse_cumsum").to(x.dtype)
    return from_row_sums(function, _widest(x), offsets).to(x.dtype)


def _widest(x: Tensor) -> Tensor:
    """Terms are added one at a time, in autograd too, which in float32 loses digits over a row."""
    if not x.is_floating_point():
        return x
    return x.float() if x.is_mps else x.double()


def from_row_sums(function: str, x: Tensor, offsets: Tensor) -> Tensor:
    """Every function but the running sums. None of these waits for a device."""
    rows, shape = row_ids(offsets, x.shape[0]), (offsets.shape[0] - 1, x.shape[1])
    index = rows[:, None].expand_as(x)

    def sums(terms: Tensor) -> Tensor:
        exact = _widest(terms)
        return exact.new_zeros(shape).scatter_add(0, index, exact).to(terms.dtype)

    if function in ("sum", "sum_each"):
        return sums(x) if function == "sum" else sums(x).index_select(0, rows)
    top = x.new_full(shape, -torch.inf).scatter_reduce(0, index, x.detach(), "amax")
    if function == "logsumexp":
        top = torch.where(top.isinf(), 0, top)
        return top + sums((x - top.index_select(0, rows)).exp()).log()
    shifted = x - top.index_select(0, rows)
    powers = shifted.exp()
    totals = sums(powers).index_select(0, rows)
    return powers / totals if function == "softmax" else shifted - totals.log()


def _running_sums(x: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    """Each row is padded to a power of two, and those of one width are summed together.

    One running sum over all the items would let a large value, or a NaN, reach later rows.
    """
    if x.is_meta or x.shape[0] == 0:
        return x.clone()
    await_checks(offsets)
    lengths = lengths_of(offsets).cpu()
    widths = torch.where(lengths > 0, 2 ** lengths.double().log2().ceil(), 0).long()
    widths, order = widths.sort()
    starts = torch.empty_like(order).scatter_(0, order, running_sum(widths)[:-1]).to(x.device)
    rows, steps = coordinates(offsets, x.shape[0])
    if reverse:
        steps = lengths_of(offsets).index_select(0, rows) - 1 - steps
    places = starts.index_select(0, rows) + steps
    sizes, counts = widths.unique_consecutive(return_counts=True)
    groups = scatter_items(x, places, int(widths.sum())).split((sizes * counts).tolist())
    sums = [
        group.unflatten(0, (count, size)).cumsum(1, dtype=x.dtype).flatten(0, 1)
        for group, size, count in zip(groups, sizes.tolist(), counts.tolist(), strict=True)
    ]
    return gather_items(torch.cat(sums), places)

"""Sums of rows by `torch.embedding_bag`, which stores no row and has a kernel on every device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from padless.ops.segments import lengths_of, longest_row, running_sum
from padless.ops.tables._bounds import on_device

# torch adds a bag's rows one by one, so a longer sum is made in pieces to keep its error small.
_PIECE = 256


class Uses(NamedTuple):
    """Row `ids[i]` of a table gets the gradient `scales[i] * terms[sources[i]]`, if `used[i]`.

    None stands for the positions themselves, scales of 1, and all used.
    """

    ids: Tensor
    terms: Tensor
    sources: Tensor | None = None
    scales: Tensor | None = None
    used: Tensor | None = None

    def each(self) -> Tensor:
        """`[N, D]`: the gradient of each use."""
        terms = self.terms if self.sources is None else self.terms.index_select(0, self.sources)
        if self.scales is not None:
            terms = terms * self.scales[:, None]
        return terms if self.used is None else torch.where(self.used[:, None], terms, 0)


def sum_bags(
    table: Tensor,
    ids: Tensor | None,
    offsets: Tensor,
    scales: Tensor | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    """Each bag's sum of scaled rows. Ids and offsets are valid, and None is each row once."""
    bags = offsets.shape[0] - 1
    if ids is None:
        ids = torch.arange(table.shape[0], device=table.device)
    if not (bags and ids.numel() and table.numel()):
        return table.new_zeros(bags, table.shape[1])

    if ids.shape[0] <= _PIECE or (not on_device(ids) and longest_row(offsets) <= _PIECE):
        return _add(table, ids, offsets, scales, padding_idx)
    cuts = torch.arange(0, ids.shape[0], _PIECE, device=ids.device)
    pieces = _add(table, ids, torch.cat([offsets, cuts]).sort().values, scales, padding_idx)
    firsts = torch.arange(bags + 1, device=ids.device) + (offsets + _PIECE - 1) // _PIECE
    return _add(pieces, torch.arange(pieces.shape[0], device=ids.device), firsts)


def _add(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scales: Tensor | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    # Detached, or torch prepares for a backward pass even where none is recorded.
    table, scales = table.detach(), None if scales is None else scales.detach()
    return torch.embedding_bag(table, ids, offsets, False, 0, False, scales, True, padding_idx)[0]


def join_uses(parts: Sequence[Uses]) -> Uses:
    """Several lookups' uses of one table."""
    if len(parts) == 1:
        return parts[0]
    whole, start = [], 0
    for ids, terms, sources, scales, used in parts:
        sources = torch.arange(len(ids), device=ids.device) if sources is None else sources
        scales = terms.new_ones(len(ids)) if scales is None else scales
        used = torch.ones_like(ids, dtype=torch.bool) if used is None else used
        whole.append((ids.long(), terms, sources + start, scales, used))
        start += len(terms)
    return Uses(*map(torch.cat, zip(*whole, strict=True)))


def sum_distinct_rows(uses: Uses, by_frequency: bool) -> tuple[Tensor, Tensor]:
    """The int64 rows that were used, ascending, and their gradients. This waits for the device."""
    if uses.used is None:
        keys, order = uses.ids.sort(stable=True)
    else:
        kept = uses.used.nonzero()[:, 0]
        keys, order = uses.ids.index_select(0, kept).sort(stable=True)
        order = kept.index_select(0, order)
    rows, counts = keys.unique_consecutive(return_counts=True)
    return rows.long(), _sum_in_order(uses, order, running_sum(counts), by_frequency)


def sum_every_row(uses: Uses, rows: int, by_frequency: bool) -> Tensor:
    """A table's whole gradient, with no wait. What is not used goes to a row past the last."""
    ids = uses.ids.long()
    keys, order = (ids if uses.used is None else torch.where(uses.used, ids, rows)).sort(
        stable=True
    )
    offsets = torch.searchsorted(keys, torch.arange(rows + 2, device=keys.device))
    return _sum_in_order(uses, order, offsets, by_frequency)[:rows]


def _sum_in_order(uses: Uses, order: Tensor, offsets: Tensor, by_frequency: bool) -> Tensor:
    sources = order if uses.sources is None else uses.sources.index_select(0, order)
    scales = None if uses.scales is None else uses.scales.index_select(0, order)
    sums = sum_bags(uses.terms, sources, offsets, scales)
    return sums.div_(lengths_of(offsets).clamp_min(1)[:, None]) if by_frequency else sums

"""The gradient of a sampled loss's table, which only the targets and the negatives reach."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from padless import _torch
from padless._core.define import define_op
from padless._core.memory import prefer_huge_pages
from padless._core.route import kernels, route_for
from padless.ops.linear_cross_entropy._call import LossCall
from padless.ops.linear_cross_entropy._reference import used_targets
from padless.ops.tables import sum_by_id

_MOST_HELD = 2**19  # elements of the targets' gradients


class _Terms(NamedTuple):
    """Row `targets[i]` gets `scales[i] * x[i]`, and row `negatives[j]` gets `rest[j]`."""

    targets: Tensor
    scales: Tensor
    x: Tensor | None  # None stands for ones
    negatives: Tensor
    rest: Tensor
    ignore_index: int
    rows: int
    sparse: bool
    dtype: torch.dtype


def table_gradient(call: LossCall, x: Tensor | None, of_targets: Tensor, rest: Tensor) -> Tensor:
    """The gradient of `weight`, or without `x` that of `bias`.

    Args:
        of_targets: `[N]`, the gradient of each target's logit.
        rest: `[K, D]` or `[K]`, the gradient of each negative's row.
    """
    assert call.negatives is not None
    rows, dtype = call.weight.shape[0], rest.dtype if x is None else call.weight.dtype
    given = call.targets, of_targets, x, call.negatives, rest[:, None] if x is None else rest
    *used, sums = _sum_terms(_Terms(*given, call.ignore_index, rows, call.sparse, dtype))
    sums = sums.view(-1) if x is None else sums
    if not call.sparse:
        return sums
    return _torch.sparse_rows(used[0], sums, (rows, *sums.shape[1:]), not _on_triton(rest))


def _on_triton(rest: Tensor) -> bool:
    return rest.dtype == torch.float32 and route_for(rest) == "triton"


def _empty_rows(terms: _Terms, count: int | torch.SymInt) -> Tensor:
    return terms.rest.new_empty(count, terms.rest.shape[1], dtype=terms.dtype)


def _fake(terms: _Terms) -> list[Tensor]:
    if not terms.sparse:
        return [_empty_rows(terms, terms.rows)]
    count = torch.library.get_ctx().new_dynamic_size()
    return [terms.targets.new_empty(count), _empty_rows(terms, count)]


@define_op("sampled_table_gradient", fake=_fake)
def _sum_terms(terms: _Terms) -> list[Tensor]:
    """The used ids and their rows, or the whole table."""
    step = max(_MOST_HELD // max(terms.rest.shape[1], 16), 1)
    parts: Iterable[tuple[Tensor, Tensor]] = _summed_parts(terms, step)
    if _on_triton(terms.rest):
        ids, values = kernels("padless.ops.linear_cross_entropy", "triton").list_terms(*terms[:7])
        if terms.sparse and terms.dtype == values.dtype:
            return [ids, values]  # ids repeat: to count the distinct ones is to wait for the device
        parts, step = [sum_by_id(ids, values)], len(ids)
    if terms.sparse and len(terms.targets) <= step:
        ((ids, sums),) = parts
        return [ids, sums.to(terms.dtype)]
    used = _used_ids(terms, step) if terms.sparse else None
    total = prefer_huge_pages(_empty_rows(terms, terms.rows if used is None else len(used))).zero_()
    for ids, sums in parts:
        places = ids if used is None else torch.searchsorted(used, ids)
        total.index_add_(0, places, sums.to(terms.dtype))
    return [total] if used is None else [used, total]


def _ids(terms: _Terms, first: int, count: int, others: Tensor) -> Tensor:
    targets = used_targets(
        terms.targets[first : first + count], terms.negatives, terms.ignore_index
    )
    return torch.cat([targets, others]).clamp_(0, terms.rows - 1)  # a device reports bad ids later


def _used_ids(terms: _Terms, step: int) -> Tensor:
    """In memory that follows the result, and not the number of items."""
    used, first = terms.negatives, 0
    while first < len(terms.targets):
        count = max(step, len(used))
        used, first = _ids(terms, first, count, used).unique(), first + count
    return used


def _summed_parts(terms: _Terms, step: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Ids and their sums, for `step` items at a time. The first part has the negatives too."""
    for first in range(0, max(len(terms.targets), 1), step):
        scales = terms.scales[first : first + step, None]
        count, extra = len(scales), 0 if first else len(terms.negatives)
        values = terms.rest.new_empty(count + extra, terms.rest.shape[1])
        values[count:] = terms.rest[:extra]
        if terms.x is None:
            values[:count] = scales
        else:
            torch.mul(terms.x[first : first + step], scales, out=values[:count])
            if not (scales.is_cpu and scales.all()):  # an ignored item's x may be NaN
                values[:count].masked_fill_(scales == 0, 0)
        yield sum_by_id(_ids(terms, first, step, terms.negatives[:extra]), values)

"""The gradient of a sampled loss's table, which only the targets and the negatives reach."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._core.define import define_op
from padless._core.memory import prefer_huge_pages
from padless.ops.linear_cross_entropy._call import LossCall
from padless.ops.linear_cross_entropy._reference import used_targets
from padless.ops.tables import sum_by_id

_MOST_HELD = 2**19  # elements of the targets' gradients


def table_gradient(call: LossCall, x: Tensor | None, of_targets: Tensor, rest: Tensor) -> Tensor:
    """The gradient of `weight`, or without `x` that of `bias`.

    Args:
        of_targets: `[N]`, the gradient of each target's logit.
        rest: `[K, D]` or `[K]`, the gradient of each negative's row.
    """
    assert call.negatives is not None
    rows, ids = call.weight.shape[0], torch.cat([used_targets(call), call.negatives])
    ids = ids.clamp_(0, rows - 1)  # a device reports a bad id later
    if x is None:
        *used, sums = _sum_rows(ids, None, of_targets, rest[:, None], rows, call.sparse, rest.dtype)
        sums = sums.view(-1)
    else:
        *used, sums = _sum_rows(ids, x, of_targets, rest, rows, call.sparse, call.weight.dtype)
    return _torch.sparse_rows(used[0], sums, (rows, *sums.shape[1:])) if call.sparse else sums


def _fake(*args: Any) -> list[Tensor]:
    ids, _, _, rest, rows, sparse, dtype = args
    if not sparse:
        return [rest.new_empty(rows, rest.shape[1], dtype=dtype)]
    count = torch.library.get_ctx().new_dynamic_size()
    return [ids.new_empty(count), rest.new_empty(count, rest.shape[1], dtype=dtype)]


@define_op("sampled_table_gradient", fake=_fake)
def _sum_rows(
    ids: Tensor,
    x: Tensor | None,
    scales: Tensor,
    rest: Tensor,
    rows: int,
    sparse: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Sum `cat([scales * x, rest])` by id, into the used ids and their rows, or a whole table."""
    step = max(_MOST_HELD // max(rest.shape[1], 16), 1)
    parts = _summed_parts(ids, x, scales, rest, step)
    if sparse and scales.shape[0] <= step:
        used, sums = next(parts)
        return [used, sums.to(dtype)]
    used = ids.unique() if sparse else ids
    total = rest.new_empty(used.shape[0] if sparse else rows, rest.shape[1], dtype=dtype)
    prefer_huge_pages(total).zero_()
    for part, sums in parts:
        total.index_add_(0, torch.searchsorted(used, part) if sparse else part, sums.to(dtype))
    return [used, total] if sparse else [total]


def _summed_parts(
    ids: Tensor, x: Tensor | None, scales: Tensor, rest: Tensor, step: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """`step` items at a time. The last part has `rest` too."""
    items = scales.shape[0]
    for first in range(0, max(items, 1), step):
        scale = scales[first : first + step, None]
        count = scale.shape[0]
        extra = rest if first + step >= items else rest[:0]
        values = rest.new_empty(count + extra.shape[0], rest.shape[1])
        values[count:] = extra
        if x is None:
            values[:count] = scale
        else:
            torch.mul(x[first : first + step], scale, out=values[:count])
            if not (scale.is_cpu and scale.all()):  # an ignored item's x may be NaN
                values[:count].masked_fill_(scale == 0, 0)
        yield sum_by_id(ids[first : first + values.shape[0]], values)

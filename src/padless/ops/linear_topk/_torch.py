"""linear_topk from torch's products and `topk`, a chunk of the scores at a time."""

import torch
from torch import Tensor

from padless._core import projection
from padless._core.dtypes import wide_dtype, without_autocast
from padless.ops import segments
from padless.ops.linear_topk import _reference
from padless.ops.linear_topk._call import TopK, TopKCall


@torch.no_grad()
def run(call: TopKCall, out: TopK) -> None:
    _reference.check_excluded(call)
    x, rows, wide = call.x, call.weight.shape[0], wide_dtype(call.x.dtype)
    queries, step = projection.chunk_shape(x, rows)
    step, excluded = max(step, call.k), None
    if call.excluded is not None and call.offsets is not None:
        excluded = segments.search_rows(call.offsets, call.excluded.shape[0]), call.excluded
    for first in range(0, x.shape[0] if call.k else 0, queries):
        # Scores in 16 bits would tie so often that the ranking would not be exact.
        block = x[first : first + queries].to(wide)
        best = block.new_empty(block.shape[0], 0)
        ids = best.long()
        for start in range(0, rows, step):
            with without_autocast(x):
                scores = block @ call.weight[start : start + step].to(wide).T
            if call.bias is not None:
                scores += call.bias[start : start + step]
            more = torch.arange(start, start + scores.shape[1], device=x.device).expand_as(scores)
            if excluded is not None:
                hidden = _mask(excluded[0] - first, excluded[1] - start, scores)
                scores, more = scores.masked_fill_(hidden, -torch.inf), more.masked_fill(hidden, -1)
            best, ids = _select(torch.cat([best, scores], 1), torch.cat([ids, more], 1), call.k)
        for to, found in zip(out, _reference.padded(call, best, ids, ids >= 0), strict=True):
            to[first : first + queries] = found


def _mask(rows: Tensor, columns: Tensor, like: Tensor) -> Tensor:
    """True at those of the places that lie within `like`. This does not wait for the device."""
    height, width = like.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    mask = like.new_zeros(height * width + 1, dtype=torch.bool)
    mask.index_fill_(0, torch.where(inside, rows * width + columns, height * width), True)
    return mask[:-1].view(height, width)


def _select(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best `k` columns of each row, in order. Ties go to the earlier one, unless its id is -1.

    `topk` finds the right scores, but among those equal to the k-th it may take any.
    """
    width = scores.shape[1]
    k = min(k, width)
    top, places = scores.topk(k)
    last = top[:, -1:]

    def equal_to_last(values: Tensor) -> Tensor:
        return (values == last) | (values.isnan() & last.isnan())

    earliness = torch.arange(width + 1, 1, -1, device=scores.device, dtype=torch.int32)
    tied = torch.where(ids >= 0, earliness, 1).mul_(equal_to_last(scores)).topk(k).indices
    is_tied = equal_to_last(top)
    places = torch.where(is_tied, tied.gather(1, (is_tied.cumsum(1) - 1).clamp_min(0)), places)

    places = places.gather(1, (places + width * (ids.gather(1, places) < 0)).argsort(1))
    top, order = scores.gather(1, places).sort(dim=1, descending=True, stable=True)
    return top, ids.gather(1, places.gather(1, order))

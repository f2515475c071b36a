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
    step, excluded = max(step, 8 * call.k), None  # so that merging stays a small part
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
            if call.scales is not None:
                scores *= call.scales[start : start + step].T
            if call.bias is not None:
                scores += call.bias[start : start + step]
            hidden = None
            if excluded is not None:
                hidden = _mask(excluded[0] - first, excluded[1] - start, scores)
                scores.masked_fill_(hidden, -torch.inf)
            places = _best_places(scores, hidden, call.k)
            more = places + start
            if hidden is not None:
                more.masked_fill_(hidden.gather(1, places), -1)
            best, ids = torch.cat([best, scores.gather(1, places)], 1), torch.cat([ids, more], 1)
            order = _order(best, ids, rows)[:, : call.k]
            best, ids = best.gather(1, order), ids.gather(1, order)
        for to, found in zip(out, _reference.padded(call, best, ids, ids >= 0), strict=True):
            to[first : first + queries] = found


def _mask(rows: Tensor, columns: Tensor, like: Tensor) -> Tensor:
    """True at those of the places that lie within `like`. This does not wait for the device."""
    height, width = like.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    mask = like.new_zeros(height * width + 1, dtype=torch.bool)
    mask.index_fill_(0, torch.where(inside, rows * width + columns, height * width), True)
    return mask[:-1].view(height, width)


def _best_places(scores: Tensor, hidden: Tensor | None, k: int) -> Tensor:
    """The best `k` columns of each row, in any order. Ties go to the first that is not hidden.

    `topk` finds the right scores, but among those equal to the k-th it may take any.
    """
    width = scores.shape[1]
    if width <= k:
        return torch.arange(width, device=scores.device).expand_as(scores)
    top, places = scores.topk(k + 1)
    last = top[:, k - 1 : k]

    def ties(values: Tensor) -> Tensor:
        return (values == last) | (values.isnan() & last.isnan())

    if scores.is_cpu and not ties(top[:, k:]).any():  # asking a device would mean a wait
        return places[:, :k]
    earliness = torch.arange(width + 1, 1, -1, device=scores.device, dtype=torch.int32)
    if hidden is not None:
        earliness = torch.where(hidden, 1, earliness)
    earliest, tied = (earliness * ties(scores)).topk(k).indices, ties(top[:, :k])
    return torch.where(tied, earliest.gather(1, (tied.cumsum(1) - 1).clamp_min(0)), places[:, :k])


def _order(scores: Tensor, ids: Tensor, rows: int) -> Tensor:
    """By score, and then by id, with -1 last."""
    by_id = ids.remainder(rows + 1).argsort(1)
    return by_id.gather(1, scores.gather(1, by_id).argsort(dim=1, descending=True, stable=True))

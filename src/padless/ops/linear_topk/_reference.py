"""linear_topk in plain PyTorch, which holds all the scores."""

import torch
from torch import Tensor
from torch.nn import functional

from padless._core.checks import first_true
from padless._core.dtypes import widened, without_autocast
from padless._core.late_errors import await_checks, check_contents
from padless.ops import segments
from padless.ops.linear_topk._call import OP, TopK, TopKCall


def linear_topk(call: TopKCall) -> TopK:
    check_excluded(call)
    await_checks(call.x)
    scores = all_scores(call)
    allowed = allowed_ids(call, call.excluded)
    order = scores.sort(dim=1, descending=True, stable=True).indices
    allowed = allowed.expand_as(order)
    allowed_first = allowed.gather(1, order).byte().sort(dim=1, descending=True, stable=True)
    ids = order.gather(1, allowed_first.indices[:, : call.k])
    return padded(call, scores.gather(1, ids), ids, allowed.gather(1, ids))


def all_scores(call: TopKCall) -> Tensor:
    with without_autocast(call.x):
        x = widened(call.x)
        scores = x @ call.weight.to(x.dtype).T
    if call.scales is not None:
        scores = scores * call.scales.T
    return scores if call.bias is None else scores + widened(call.bias)


def allowed_ids(call: TopKCall, excluded: Tensor | None) -> Tensor:
    """`[Q, V]` bools."""
    allowed = torch.ones(call.x.shape[0], call.weight.shape[0], device=call.x.device).bool()
    if excluded is None or call.offsets is None:
        return allowed
    queries = segments.row_ids(call.offsets, excluded.shape[0])
    return allowed.index_put((queries, excluded), torch.zeros_like(excluded, dtype=torch.bool))


def padded(call: TopKCall, scores: Tensor, ids: Tensor, real: Tensor) -> TopK:
    """The result, with -inf and -1 for the ids that are not `real`, and up to `k` columns."""
    missing = (0, call.k - ids.shape[1])
    scores = functional.pad(scores.masked_fill(~real, -torch.inf), missing, value=-torch.inf)
    return TopK(
        scores.to(call.dtype), functional.pad(ids.masked_fill(~real, -1), missing, value=-1)
    )


def check_excluded(call: TopKCall) -> None:
    if call.excluded is None or call.offsets is None or torch.compiler.is_compiling():
        return
    segments.checked_offsets(OP, call.offsets, call.excluded.shape[0])
    check_contents(_check_range, call.excluded, call.offsets, call.weight.shape[0])


def _check_range(ids: Tensor, offsets: Tensor, rows: int) -> None:
    outside = (ids < 0) | (ids >= rows)
    if outside.any():
        at = first_true(outside)
        query = int((offsets <= at).sum()) - 1
        raise IndexError(
            f"{OP}: id {int(ids[at])} at position {at - int(offsets[query])} of row {query} of "
            f"exclude is out of range for a table of {rows} rows."
        )

"""linear_cross_entropy in plain PyTorch, which holds all the logits."""

import torch
from torch import Tensor
from torch.nn import functional

from padless import _torch
from padless._core.checks import first_true
from padless._core.dtypes import widened, without_autocast
from padless._core.late_errors import await_checks, check_contents
from padless.ops.linear_cross_entropy._call import OP, LossCall


def linear_cross_entropy(call: LossCall) -> Tensor:
    check_ids(call)
    await_checks(call.targets)
    counted = call.targets != call.ignore_index
    x = torch.where(counted[:, None], widened(call.x), 0)
    with without_autocast(x):
        losses = _full(call, x) if call.negatives is None else _sampled(call, x, call.negatives)
    return reduce(call, torch.where(counted, losses, 0))


def reduce(call: LossCall, losses: Tensor) -> Tensor:
    if call.reduction == "none":
        return losses
    if call.reduction == "sum":
        return losses.sum()
    return losses.sum() / (call.targets != call.ignore_index).sum()


def used_targets(targets: Tensor, negatives: Tensor | None, ignore_index: int) -> Tensor:
    """The targets, with a row that is used anyway, if possible, for each that is ignored."""
    spare = 0 if negatives is None or negatives.shape[0] == 0 else negatives[0]
    return torch.where(targets == ignore_index, spare, targets)


def check_ids(call: LossCall) -> None:
    if torch.compiler.is_compiling():
        return
    rows, unwrap = call.weight.shape[0], torch.func.debug_unwrap
    check_contents(_check_range, "target", unwrap(call.targets), rows, call.ignore_index)
    if call.negatives is not None:
        check_contents(_check_range, "negative", unwrap(call.negatives), rows, None)


def _check_range(name: str, ids: Tensor, rows: int, ignored: int | None) -> None:
    ids = ids.flatten()
    outside = (ids < 0) | (ids >= rows)
    if ignored is not None:
        outside &= ids != ignored
    if outside.any():
        at = first_true(outside)
        raise IndexError(
            f"{OP}: {name} {int(ids[at])} at position {at} is out of range for a table of {rows} "
            "rows."
        )


def _full(call: LossCall, x: Tensor) -> Tensor:
    logits = x @ call.weight.to(x.dtype).T
    if call.bias is not None:
        logits = logits + call.bias.to(x.dtype)
    if call.log_q is not None:
        logits = logits - call.log_q.to(x.dtype)
    log_p = logits.log_softmax(1)
    targets = used_targets(call.targets, None, call.ignore_index)
    return _smoothed(call, log_p.gather(1, targets[:, None])[:, 0], log_p.mean(1))


def _sampled(call: LossCall, x: Tensor, negatives: Tensor) -> Tensor:
    targets, items = used_targets(call.targets, negatives, call.ignore_index), x.shape[0]
    ids = torch.cat([targets, negatives])
    sparse = call.sparse and not _torch.functorch_active() and not x.is_meta

    def rows_of(table: Tensor) -> Tensor:
        table = table if sparse else widened(table)  # so that its gradient is summed wide
        if table.dim() == 1:
            return table.gather(0, ids, sparse_grad=sparse).to(x.dtype)
        return functional.embedding(ids, table, sparse=sparse).to(x.dtype)

    rows, offsets = rows_of(call.weight), x.new_zeros(ids.shape)
    if call.bias is not None:
        offsets = offsets + rows_of(call.bias)
    if call.log_q is not None:
        offsets = offsets - rows_of(call.log_q)
    own = (x * rows[:items]).sum(1) + offsets[:items]
    # An ignored item's logits must give no NaN, whatever row stands in for its target.
    own = torch.where(call.targets == call.ignore_index, 0, own)
    logits = torch.cat([own[:, None], x @ rows[items:].T + offsets[items:]], 1)
    hidden = functional.pad(targets[:, None] == negatives, (1, 0))
    log_p = logits.masked_fill(hidden, -torch.inf).log_softmax(1)
    return _smoothed(call, log_p[:, 0], log_p.masked_fill(hidden, 0).sum(1) / (~hidden).sum(1))


def _smoothed(call: LossCall, at_target: Tensor, mean: Tensor) -> Tensor:
    # Either term may be infinite, so one of no weight is left out.
    if call.label_smoothing in (0, 1):
        return -mean if call.label_smoothing else -at_target
    return -(1 - call.label_smoothing) * at_target - call.label_smoothing * mean

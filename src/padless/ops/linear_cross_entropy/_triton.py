"""linear_cross_entropy from cuBLAS's products, and a kernel that turns logits into their gradient.

The host's time is most of a call's, so a chunk has whole rows of logits and takes one launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core import projection
from padless._core.dtypes import without_autocast
from padless._core.gpu.faults import BAD_NEGATIVE, BAD_TARGET, fault_record, report
from padless._core.gpu.launch import fitted, kernel
from padless._core.gpu.numbers import divide, load, store
from padless.ops.linear_cross_entropy import _torch
from padless.ops.linear_cross_entropy._call import OP, LossCall, Results, class_count

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_FEATURES = tl.constexpr(128)  # of a row of `x`, at a time


def run(call: LossCall, out: Results, upstream: Tensor | None, normalizers: Tensor | None) -> None:
    x, targets, sampled = call.x, call.targets, call.negatives is not None
    (items, width), rows, classes = x.shape, call.weight.shape[0], class_count(call)
    if not (items and width and classes):
        return _torch.run(call, out, upstream, normalizers)

    count = x.new_empty(1, dtype=torch.float32) if call.reduction == "mean" else None
    ids = targets, call.negatives, count, fault_record(OP, x)
    _check_ids((1,), *ids, items, classes, rows, call.ignore_index, fitted(2048, items), warps=8)
    negatives = None if call.negatives is None else call.negatives.clamp(0, rows - 1)
    table = call.weight if negatives is None else call.weight.index_select(0, negatives)
    table = table if table.dtype == x.dtype else table.to(x.dtype)

    losses = out.loss
    if losses is not None and call.reduction != "none":
        losses = losses.new_empty(items)
    step = projection.whole_rows(items, classes, width)
    x_grad = _for_sums(out.x_grad) if sampled else out.x_grad
    weight_grad = _for_sums(out.weight_grad) if step < items else out.weight_grad
    counted_x = None if weight_grad is None else x.new_empty(items, width)
    differentiate = x_grad is not None or weight_grad is not None or out.bias_grad is not None
    tensors = (
        *(x, targets, call.bias, call.log_q, count, upstream, losses, out.normalizers, counted_x),
        *((negatives, call.weight, x_grad, out.target_grad) if sampled else [None] * 4),
    )
    numbers = classes, rows, width, call.ignore_index, int(call.reduction == "none")
    # Few programs run on long rows, and each must keep many loads in flight.
    block, warps = (1024, 4) if classes <= 2**14 else (8192, 16)
    options = call.label_smoothing, call.label_smoothing > 0, fitted(block, classes)

    def chunk(tensor: Tensor, first: int) -> Tensor:
        return tensor if step == items else tensor[first : first + step]

    with without_autocast(x):
        for first in range(0, items, step):
            logits = projection.wide_product(chunk(x, first), table.T)
            grad = logits if differentiate else None
            if differentiate and x.dtype != logits.dtype:
                grad = x.new_empty(logits.shape)
            grid = (logits.shape[0],)
            _softmax_loss(grid, logits, grad, *tensors, first, *numbers, *options, warps=warps)
            if grad is not None:
                if x_grad is not None:
                    _product(grad, table, chunk(x_grad, first), add=sampled)
                if weight_grad is not None and counted_x is not None:
                    _product(grad.T, chunk(counted_x, first), weight_grad, add=first > 0)
                if out.bias_grad is not None and first:
                    out.bias_grad.add_(grad.sum(0, dtype=torch.float32))
                elif out.bias_grad is not None:
                    torch.sum(grad, 0, dtype=torch.float32, out=out.bias_grad)
            del logits, grad  # so that the next chunk takes their memory
    if losses is not None and losses is not out.loss:
        torch.sum(losses, 0, out=out.loss)
    for result, sums in ((out.x_grad, x_grad), (out.weight_grad, weight_grad)):
        if result is not None and sums is not None and sums is not result:
            result.copy_(sums)


def list_terms(
    targets: Tensor,
    scales: Tensor,
    x: Tensor | None,
    negatives: Tensor,
    rest: Tensor,
    ignore_index: int,
    rows: int,
) -> tuple[Tensor, Tensor]:
    """The `[N + K]` ids and `[N + K, D]` rows that add up to a sampled loss's table gradient."""
    items, (classes, width) = targets.shape[0], rest.shape
    ids, values = targets.new_empty(items + classes), rest.new_empty(items + classes, width)
    given = [t if t is None else t.contiguous() for t in (targets, scales, x, negatives, rest)]
    _list_terms((items + classes,), ids, values, *given, items, classes, rows, width, ignore_index)
    return ids, values


def _for_sums(result: Tensor | None) -> Tensor | None:
    if result is None or result.dtype == torch.float32:
        return result
    return torch.empty_like(result, dtype=torch.float32)


def _product(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    if out.dtype != a.dtype:
        (out.add_ if add else out.copy_)(projection.wide_product(a, b))
    elif add:
        out.addmm_(a, b)
    else:
        torch.mm(a, b, out=out)


@kernel(unaligned=["TARGETS", "NEGATIVES"])
def _check_ids(
    TARGETS,
    NEGATIVES,
    COUNT,  # written: how many targets are not ignored
    FAULTS,
    items: tl.int64,
    classes: tl.int64,
    rows: tl.int64,
    ignore_index: tl.int64,
    BLOCK: tl.constexpr,
):
    start, count = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while start < items:
        at = start + tl.arange(0, BLOCK)
        ids = tl.load(TARGETS + at, at < items, 0)
        counted = (at < items) & (ids != ignore_index)
        report(FAULTS, counted & ((ids < 0) | (ids >= rows)), BAD_TARGET, at, ids, rows)
        count += tl.sum(counted.to(tl.int32))
        start += BLOCK
    if COUNT is not None:
        tl.store(COUNT, count.to(tl.float32))
    if NEGATIVES is not None:
        start = tl.zeros((), tl.int64)
        while start < classes:
            place = start + tl.arange(0, BLOCK)
            negatives = tl.load(NEGATIVES + place, place < classes, 0)
            report(
                FAULTS, (negatives < 0) | (negatives >= rows), BAD_NEGATIVE, place, negatives, rows
            )
            start += BLOCK


@kernel(unaligned=["X", "TARGETS", "BIAS", "LOG_Q", "UPSTREAM", "WEIGHT"])
def _softmax_loss(
    LOGITS,  # [chunk, classes], float32, without the bias and log_q
    GRAD,  # like it, and may be it; None for the loss alone
    X,
    TARGETS,
    BIAS,
    LOG_Q,
    COUNT,  # for a mean
    UPSTREAM,
    LOSSES,  # [N], written: each item's part of the loss
    NORMALIZERS,
    COUNTED_X,  # written: `x` with zeros for ignored items, which may hold NaN
    NEGATIVES,  # this and the next three are for a sampled softmax
    WEIGHT,
    X_GRAD,  # written: the part that comes through the target's logit
    TARGET_GRAD,
    first: tl.int64,
    classes: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    ignore_index: tl.int64,
    upstream_stride: tl.int64,
    label_smoothing: tl.float32,
    SMOOTHED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program reads one item's logits twice: for the normalizers, and then for the gradient."""
    row = tl.program_id(0).to(tl.int64)
    item, zero = first + row, tl.zeros((), tl.float32)
    smoothing = tl.full((), label_smoothing, tl.float32)
    target = tl.load(TARGETS + item)
    counted = (target != ignore_index) & (target >= 0) & (target < rows)
    target = tl.where(counted, target, 0)
    # An item that does not count reads nothing.
    readable, features = tl.where(counted, classes, 0), tl.where(counted, width, 0)
    LOGITS += row * classes
    X += item * width

    if NEGATIVES is None:
        own = _offset(tl.load(LOGITS + target), BIAS, LOG_Q, target, counted)
        largest, total, summed, choices = zero + _LOWEST, zero, zero, zero + classes
    else:
        own = _offset(_dot(X, WEIGHT + target * width, features), BIAS, LOG_Q, target, counted)
        largest = tl.maximum(own, zero + _LOWEST)
        total, summed, choices = tl.exp(own - largest), own, zero + 1
    start = tl.zeros((), tl.int64)
    while start < readable:
        logits, shown = _logits(LOGITS, BIAS, LOG_Q, NEGATIVES, start, readable, target, BLOCK)
        raised = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(logits - raised))
        largest = raised
        if SMOOTHED:
            summed += tl.sum(tl.where(shown, logits, 0.0))
            if NEGATIVES is not None:
                choices += tl.sum(shown.to(tl.float32))
        start += BLOCK

    if LOSSES is not None:
        # Either term may be infinite, so one of no weight is left out.
        loss = tl.log(total) + tl.where(smoothing < 1, (1 - smoothing) * (largest - own), 0.0)
        if SMOOTHED:
            loss += smoothing * (largest - divide(summed, choices))
        loss = tl.where(counted, loss, 0.0)
        if COUNT is not None:
            loss = divide(loss, tl.load(COUNT))
        tl.store(LOSSES + item, loss)
    if NORMALIZERS is not None:
        tl.store(NORMALIZERS + 2 * item, tl.where(counted, largest, 0.0))
        tl.store(NORMALIZERS + 2 * item + 1, tl.where(counted, total, 1.0))

    if GRAD is not None:
        scale = zero + 1
        if UPSTREAM is not None:
            scale = load(UPSTREAM + item * upstream_stride, None)
        if COUNT is not None:
            scale = divide(scale, tl.load(COUNT))
        inverse, uniform = divide(zero + 1, total), divide(smoothing, choices)
        GRAD += row * classes
        start = tl.zeros((), tl.int64)
        while start < classes:
            again, used = _logits(LOGITS, BIAS, LOG_Q, NEGATIVES, start, readable, target, BLOCK)
            grad, lane = tl.exp(again - largest) * inverse - uniform, tl.arange(0, BLOCK)
            if NEGATIVES is None:
                grad -= tl.where(lane == target - start, 1 - smoothing, 0.0)
            store(GRAD + start + lane, tl.where(used, grad * scale, 0.0), lane < classes - start)
            start += BLOCK
        if COUNTED_X is not None:
            _scale_row(COUNTED_X + item * width, X, zero + 1, features, width)
        if NEGATIVES is not None:
            of_own = (tl.exp(own - largest) * inverse - uniform - (1 - smoothing)) * scale
            of_own = tl.where(counted, of_own, 0.0)
            if TARGET_GRAD is not None:
                tl.store(TARGET_GRAD + item, of_own)
            if X_GRAD is not None:
                _scale_row(X_GRAD + item * width, WEIGHT + target * width, of_own, features, width)


@kernel(unaligned=["TARGETS", "X", "NEGATIVES"])
def _list_terms(
    IDS,
    VALUES,
    TARGETS,
    SCALES,
    X,
    NEGATIVES,
    REST,
    items: tl.int64,
    classes: tl.int64,
    rows: tl.int64,
    width: tl.int64,
    ignore_index: tl.int64,
):
    term = tl.program_id(0).to(tl.int64)
    if term < items:
        row, scale = tl.load(TARGETS + term), tl.load(SCALES + term)
        # An ignored item adds zeros to a row that is used anyway.
        row = tl.where(row == ignore_index, tl.load(NEGATIVES, classes > 0, 0), row)
        if X is None:
            tl.store(VALUES + term, scale)
        else:
            features = tl.where(scale == 0, 0, width)
            _scale_row(VALUES + term * width, X + term * width, scale, features, width)
    else:
        row = tl.load(NEGATIVES + term - items)
        _scale_row(VALUES + term * width, REST + (term - items) * width, 1.0, width, width)
    tl.store(IDS + term, tl.minimum(tl.maximum(row, 0), rows - 1))


@triton.jit
def _logits(LOGITS, BIAS, LOG_Q, NEGATIVES, start, classes, target, BLOCK: tl.constexpr):
    """A block of logits, and which are among the item's classes. The others are -inf."""
    lane = tl.arange(0, BLOCK)
    shown = lane < classes - start
    logits = tl.load(LOGITS + start + lane, shown, 0.0)
    if NEGATIVES is None:
        ids = start + lane
    else:
        ids = tl.load(NEGATIVES + start + lane, shown, 0)
        shown = shown & (ids != target)
    return tl.where(shown, _offset(logits, BIAS, LOG_Q, ids, shown), float("-inf")), shown


@triton.jit
def _offset(logits, BIAS, LOG_Q, ids, mask):
    if BIAS is not None:
        logits += load(BIAS + ids, mask)
    if LOG_Q is not None:
        logits -= load(LOG_Q + ids, mask).to(tl.float32)
    return logits


@triton.jit
def _dot(A, B, width):
    start, sums = tl.zeros((), tl.int64), tl.zeros((_FEATURES,), tl.float32)
    while start < width:
        at = start + tl.arange(0, _FEATURES)
        sums += load(A + at, at < width) * load(B + at, at < width)
        start += _FEATURES
    return tl.sum(sums)


@triton.jit
def _scale_row(TO, FROM, scale, readable, width):
    """Elements from `readable` on are taken to be zeros."""
    start = tl.zeros((), tl.int64)
    while start < width:
        at = start + tl.arange(0, _FEATURES)
        store(TO + at, load(FROM + at, at < readable) * scale, at < width)
        start += _FEATURES

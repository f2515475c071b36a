"""linear_cross_entropy from torch's matrix products, a chunk of the logits at a time.

It has the CPU kernel's two passes, and never waits for the device.
"""

import torch
from torch import Tensor

from padless._core import projection
from padless._core.dtypes import wide_dtype, without_autocast
from padless.ops.linear_cross_entropy import _reference
from padless.ops.linear_cross_entropy._call import LossCall, Results, class_count


@torch.no_grad()
def run(call: LossCall, out: Results, upstream: Tensor | None, normalizers: Tensor | None) -> None:
    _reference.check_ids(call)
    wide, counted = wide_dtype(call.x.dtype), call.targets != call.ignore_index
    scales = counted.to(wide) if upstream is None else torch.where(counted, upstream, 0)
    if call.reduction == "mean":
        scales /= counted.sum().clamp_min(1)
    if call.negatives is not None:  # a device reports a bad id later, and must not read by it now
        call = call._replace(negatives=call.negatives.clamp(0, call.weight.shape[0] - 1))

    narrow = out.weight_grad
    if narrow is not None and narrow.dtype != wide:
        out = out._replace(weight_grad=torch.empty_like(narrow, dtype=wide))
    for sums in (out.weight_grad, out.bias_grad):
        if sums is not None:
            sums.zero_()
    losses = torch.zeros_like(scales)
    items, classes = projection.chunk_shape(call.x, class_count(call))
    with without_autocast(call.x):
        for first in range(0, call.x.shape[0], items):
            part = slice(first, first + items)
            block = _Block(call, part, classes)
            if normalizers is None:
                losses[part] = block.first_pass()
            else:
                block.largest, block.total = normalizers[part].split(1, 1)
            if out.normalizers is not None:
                out.normalizers[part] = torch.cat([block.largest, block.total], 1)
            if any(each is not None for each in (out.x_grad, out.weight_grad, out.bias_grad)):
                block.second_pass(scales[part, None], out)
    if out.loss is not None:
        out.loss.copy_(_reference.reduce(call, torch.where(counted, losses, 0)))
    if narrow is not None and out.weight_grad is not None and narrow.dtype != wide:
        narrow.copy_(out.weight_grad)


class _Block:
    """Some items. Whatever has one value for each is a column, `[items, 1]`."""

    largest: Tensor
    total: Tensor

    def __init__(self, call: LossCall, part: slice, step: int) -> None:
        self.call, self.part, self.wide = call, part, wide_dtype(call.x.dtype)
        rows = call.weight.shape[0]
        self.ignored = call.targets[part, None] == call.ignore_index
        self.targets = call.targets[part, None].clamp(0, rows - 1)
        self.x = call.x[part].to(projection.product_dtype(call.x)).masked_fill(self.ignored, 0)
        count = class_count(call)
        self.chunks = [slice(at, min(at + step, count)) for at in range(0, count, step)]
        self.classes: Tensor | int = rows
        self.kept: Tensor | None = None  # the last chunk's exp(logits - largest)

    def first_pass(self) -> Tensor:
        """Find the normalizers, and return the losses."""
        call, smoothing = self.call, self.call.label_smoothing
        zeros = self.x.new_zeros(self.targets.shape, dtype=self.wide)
        largest, total, summed, own = zeros + torch.finfo(self.wide).min, zeros, zeros, zeros
        if call.negatives is not None:
            ids = self.targets[:, 0]
            self.own_rows = call.weight[ids].to(self.wide).masked_fill_(self.ignored, 0)
            own = self._offset((self.x * self.own_rows).sum(1), ids)[:, None]
            own = summed = own.masked_fill_(self.ignored, 0)
            largest, self.classes = largest.maximum(own), zeros + 1
            total = (own - largest).exp()
        for chunk in self.chunks:
            logits, hidden = self._logits(chunk, self._rows(chunk))
            if hidden is None:
                inside, places = self._places(chunk)
                own = torch.where(inside, logits.gather(1, places), own)
            if smoothing and hidden is not None:
                summed = summed + logits.masked_fill(hidden, 0).sum(1, keepdim=True)
                self.classes = self.classes + (~hidden).sum(1, keepdim=True)
            elif smoothing:
                summed = summed + logits.sum(1, keepdim=True)
            before, largest = largest, largest.maximum(logits.amax(1, keepdim=True))
            self.kept = logits.sub_(largest).exp_()
            total = total * (before - largest).exp() + self.kept.sum(1, keepdim=True)
        self.largest, self.total, self.own = largest, total, own
        losses = total.log()
        if smoothing < 1:
            losses += (1 - smoothing) * (largest - own)
        if smoothing > 0:
            losses += smoothing * (largest - summed / self.classes)
        return losses[:, 0]

    def second_pass(self, scales: Tensor, out: Results) -> None:
        smoothing = self.call.label_smoothing
        factors, uniform = scales / self.total, scales * smoothing / self.classes
        at_target = scales * (smoothing - 1)
        x_grad = torch.zeros_like(self.x, dtype=self.wide)
        if self.call.negatives is not None:
            at_target += (self.own - self.largest).exp() * factors - uniform
            x_grad.addcmul_(self.own_rows, at_target)
            if out.target_grad is not None:
                out.target_grad[self.part] = at_target[:, 0]
        for chunk in reversed(self.chunks):
            rows, grad, self.kept = self._rows(chunk), self.kept, None
            if grad is None:
                grad = self._logits(chunk, rows)[0].sub_(self.largest).exp_()
            grad *= factors
            if smoothing:
                hidden = self._hidden(chunk)
                grad -= uniform if hidden is None else torch.where(hidden, 0, uniform)
            if self.call.negatives is None:
                inside, places = self._places(chunk)
                grad.scatter_add_(1, places, torch.where(inside, at_target, 0))
            if out.bias_grad is not None:
                out.bias_grad[chunk] += grad.sum(0)
            grad = grad.to(self.x.dtype)
            if out.x_grad is not None:
                _add_product(x_grad, grad, rows)
            if out.weight_grad is not None:
                _add_product(out.weight_grad[chunk], grad.T, self.x)
        if out.x_grad is not None:
            out.x_grad[self.part] = x_grad.masked_fill_(self.ignored, 0)

    def _ids(self, chunk: slice) -> Tensor | slice:
        return chunk if self.call.negatives is None else self.call.negatives[chunk]

    def _rows(self, chunk: slice) -> Tensor:
        return self.call.weight[self._ids(chunk)].to(self.x.dtype)

    def _hidden(self, chunk: slice) -> Tensor | None:
        return None if self.call.negatives is None else self.targets == self.call.negatives[chunk]

    def _logits(self, chunk: slice, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        logits = self._offset((self.x @ rows.T).to(self.wide), self._ids(chunk))
        hidden = self._hidden(chunk)
        return (logits if hidden is None else logits.masked_fill_(hidden, -torch.inf)), hidden

    def _offset(self, logits: Tensor, ids: Tensor | slice) -> Tensor:
        if self.call.bias is not None:
            logits += self.call.bias[ids]
        if self.call.log_q is not None:
            logits -= self.call.log_q[ids].to(self.wide)
        return logits

    def _places(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """Whether each target is in the chunk, and where."""
        places = self.targets.clamp(chunk.start, chunk.stop - 1)
        return places == self.targets, places - chunk.start


def _add_product(sums: Tensor, a: Tensor, b: Tensor) -> None:
    if sums.dtype == a.dtype:
        sums.addmm_(a, b)
    else:
        sums += a @ b

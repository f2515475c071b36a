"""linear_cross_entropy, forward and backward. The limit is three matrix products at the peak."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import padless
from padless.bench._harness import Call, Row, Settings, check_agreement, limit_ms, race
from padless.bench._memory import peak_megabytes
from padless.bench._workloads import Bags, zipf_ids

CHUNK = 128  # items, in the loop written by hand


@dataclass(frozen=True)
class Loss:
    name: str
    items: int
    rows: int
    dim: int
    negatives: int = 0


LOSSES = (
    Loss("films", 4096, 3416, 64),
    Loss("shop", 2048, 12_101, 64),
    Loss("words", 1024, 50_000, 128),
    Loss("catalogue", 256, 500_000, 64),
    Loss("sampled", 4096, 1_000_000, 64, negatives=512),
)


def run(settings: Settings) -> Iterator[Row]:
    bags = [each for each in settings.custom if isinstance(each, Bags)]
    own = [Loss(each.name, int(each.lengths.sum()), each.rows, each.dim) for each in bags]
    for loss in settings.chosen([*LOSSES, *own]):
        yield _sampled_row(loss, settings) if loss.negatives else _full_row(loss, settings)


def _inputs(loss: Loss, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    kind: Any = {"device": settings.device, "dtype": settings.dtype}
    x, weight = torch.randn(loss.items, loss.dim, **kind), torch.randn(loss.rows, loss.dim, **kind)
    targets = zipf_ids(loss.items, loss.rows).to(settings.device)
    return x.requires_grad_(), weight.mul_(0.1).requires_grad_(), targets


def _gradients(function: Any, x: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Call:
    return lambda: torch.autograd.grad(function(x, weight, targets, **options), (x, weight))


def _agreed_race(calls: dict[str, Any], settings: Settings) -> dict[str, float]:
    for ours, theirs in zip(calls["padless"](), calls["plain"](), strict=True):
        check_agreement("linear_cross_entropy", ours.to_dense(), theirs.to_dense())
    return race(calls, settings)


def _full_row(loss: Loss, settings: Settings) -> Row:
    inputs = x, weight, _ = _inputs(loss, settings)
    calls = {
        "padless": _gradients(padless.linear_cross_entropy, *inputs),
        "plain": _gradients(lambda x, w, y: functional.cross_entropy(x @ w.T, y), *inputs),
        "chunked by hand": functools.partial(by_hand, *inputs, x.new_empty(CHUNK, loss.rows)),
    }
    if options := getattr(torch.nn, "LinearCrossEntropyOptions", None):
        theirs = vars(functional)["linear_cross_entropy"]
        calls["torch chunked"] = _gradients(theirs, *inputs, options=options())
    ms = _agreed_race(calls, settings)
    notes = {}
    if peak := peak_megabytes(functools.partial(_prepare, loss, settings), settings.device):
        notes["extra MB"] = f"{max(float(peak) - (x.nbytes + weight.nbytes) / 2**20, 0):.0f}"
    limit = limit_ms(6 * loss.items * loss.rows * loss.dim, settings)
    return Row("Softmax loss, forward and backward", loss.name, ms, limit, notes)


def _prepare(loss: Loss, settings: Settings) -> Call:
    _gradients(padless.linear_cross_entropy, *_inputs(Loss("", 2, 2, 2), settings))()  # imports
    return _gradients(padless.linear_cross_entropy, *_inputs(loss, settings))


@torch.no_grad()
def by_hand(x: Tensor, weight: Tensor, targets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the summed loss in three products, with no autograd and not the loss."""
    x_grad, weight_grad = torch.empty_like(x), torch.zeros_like(weight)
    for first in range(0, len(x), CHUNK):
        items = slice(first, first + CHUNK)
        p = torch.mm(x[items], weight.T, out=logits[: len(x[items])])
        torch.softmax(p, 1, out=p)
        p[torch.arange(len(p), device=p.device), targets[items]] -= 1
        torch.mm(p, weight, out=x_grad[items])
        weight_grad.addmm_(p.T, x[items])
    return x_grad, weight_grad


def _sampled_row(loss: Loss, settings: Settings) -> Row:
    inputs = _inputs(loss, settings)
    negatives = zipf_ids(loss.negatives, loss.rows, seed=1).to(settings.device)
    sampling = {"negatives": negatives, "log_q": torch.randn_like(inputs[1][:, 0])}
    calls = {
        "padless": _gradients(padless.linear_cross_entropy, *inputs, **sampling, sparse=True),
        "plain": _gradients(_plain_sampled, *inputs, **sampling),
    }
    limit = limit_ms(6 * loss.items * loss.negatives * loss.dim, settings)
    return Row("Sampled softmax loss, sparse", loss.name, _agreed_race(calls, settings), limit)


def _plain_sampled(
    x: Tensor, weight: Tensor, targets: Tensor, negatives: Tensor, log_q: Tensor
) -> Tensor:
    rows = functional.embedding(torch.cat([targets, negatives]), weight, sparse=True)
    own_rows, shared_rows = rows.split([len(targets), len(negatives)])
    own = (x * own_rows).sum(1) - log_q[targets]
    others = functional.linear(x, shared_rows, -log_q[negatives])
    logits = torch.cat([own[:, None], others.masked_fill(targets[:, None] == negatives, -1e4)], 1)
    return functional.cross_entropy(logits, torch.zeros_like(targets))

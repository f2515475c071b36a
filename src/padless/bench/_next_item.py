"""A whole training step of a next-item model: an encoder, a tied full softmax, and Adam.

The peers sort by length and pad in groups before the clock starts, and take the loss on real items.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import padless
from padless.bench._harness import Call, Row, Settings, check_agreement, race
from padless.bench._workloads import log_normal_lengths, zipf_ids
from padless.bench.linear_cross_entropy import CHUNK, by_hand

WIDTH = 64
GROUP_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Histories:
    name: str
    lengths: Tensor
    items: int


HISTORIES = (
    Histories("films", log_normal_lengths(64, 4.4, 0.9, 200), 3416),
    Histories("shop", log_normal_lengths(256, 1.9, 0.6, 50), 12_101),
)

# Builds a model from padless's modules or torch's. It has a table, `items`, and turns ids into
# states: a Ragged for padless, and `[B, T]` for torch.
Build = Callable[[Any, Histories], Any]
# Given the states, the table and the targets, finds the gradients.
Backward = Callable[[Tensor, Tensor, Tensor], object]


def step_row(title: str, build: Build, workload: Histories, settings: Settings) -> Row:
    ours, theirs = (new_model(build, library, workload, settings) for library in (padless, torch))
    theirs.load_state_dict(ours.state_dict())
    batch = new_batch(workload, settings)
    ours_backward = ragged_backward(ours, batch)
    logits = ours.items.weight.new_empty(CHUNK, workload.items)
    losses: dict[str, Backward] = {
        "torch's loss": torch_loss,
        "loss chunked by hand": partial(_loss_chunked_by_hand, logits),
    }
    peers = {
        (name, count): padded_backward(theirs, batch, count, loss)
        for name, loss in losses.items()
        for count in GROUP_COUNTS
    }
    found = _gradients(ours, ours_backward)
    for name in losses:
        expected = _gradients(theirs, peers[name, GROUP_COUNTS[-1]])
        check_agreement(f"{title} on {workload.name}", found, expected)

    calls = {str(key): training_step(theirs, backward) for key, backward in peers.items()}
    ms = race({"padless": training_step(ours, ours_backward), **calls}, settings)
    best = {name: min(ms[str((name, count))] for count in GROUP_COUNTS) for name in losses}
    return Row(title, workload.name, {"padless": ms["padless"], **best})


def new_model(build: Build, library: Any, workload: Histories, settings: Settings) -> Any:
    model = build(library, workload)
    nn.init.normal_(model.items.weight, std=0.05)
    return model.to(settings.device, settings.dtype)


def new_batch(workload: Histories, settings: Settings) -> padless.Ragged:
    """Each row has one more id than the model reads, as the last target."""
    lengths = workload.lengths + 1
    ids = zipf_ids(int(lengths.sum()), workload.items)
    return padless.Ragged.from_lengths(ids, lengths).to(settings.device)


def ragged_backward(model: Any, batch: padless.Ragged) -> Call:
    ids, targets = batch[:, :-1], batch[:, 1:]
    return lambda: padless.linear_cross_entropy(model(ids), model.items.weight, targets).backward()


def padded_backward(model: Any, batch: padless.Ragged, groups: int, loss: Backward) -> Call:
    rows = sorted(batch.unbind(), key=len)
    size = -(-len(rows) // groups)
    padded = [_padded(rows[at : at + size]) for at in range(0, len(rows), size)]
    targets = torch.cat([row[1:] for row in rows])

    def backward() -> None:
        states = [model(ids).flatten(0, 1).index_select(0, real) for ids, real in padded]
        loss(torch.cat(states), model.items.weight, targets)

    return backward


def training_step(model: nn.Module, backward: Call) -> Call:
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        backward()
        optimizer.step()

    return step


def plain_loss(states: Tensor, table: Tensor, targets: Tensor) -> None:
    functional.cross_entropy(states @ table.T, targets).backward()


def torch_loss(states: Tensor, table: Tensor, targets: Tensor) -> None:
    """The best that torch offers: from 2.13, its own chunked loss."""
    options = getattr(nn, "LinearCrossEntropyOptions", None)
    if options is None:
        return plain_loss(states, table, targets)
    functional.linear_cross_entropy(states, table, targets, options=options()).backward()


def _loss_chunked_by_hand(logits: Tensor, states: Tensor, table: Tensor, targets: Tensor) -> None:
    grad_states, grad_table = by_hand(states, table, targets, logits)
    table.grad = grad_table.div_(len(states))
    states.backward(grad_states.div_(len(states)))


def _padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The inputs, and the places of the real ones once flattened."""
    ids = pad_sequence([row[:-1] for row in rows], batch_first=True, padding_value=-1)
    return ids.clamp(min=0), (ids >= 0).flatten().nonzero()[:, 0]


def _gradients(model: nn.Module, backward: Call) -> Tensor:
    for module in model.modules():  # no dropout, but cuDNN has a backward only in training
        module.training = isinstance(module, nn.RNNBase)
    model.zero_grad()
    backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])

"""SASRec beside the best forms of it in plain PyTorch: a training step, and one user's scores."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

import padless
from padless.bench import _next_item
from padless.bench._harness import Call, Row, Settings, check_agreement, race
from padless.bench._memory import peak_megabytes
from padless.bench._next_item import HISTORIES, WIDTH, Histories, new_batch, new_model

BLOCKS, HEADS, DROPOUT = 2, 2, 0.2


class SASRec(nn.Module):
    def __init__(self, library: Any, workload: Histories) -> None:
        super().__init__()
        longest = int(workload.lengths.max())
        self.items = library.nn.Embedding(workload.items, WIDTH)
        self.places = library.nn.Embedding(longest, WIDTH)
        options = {"dropout": DROPOUT, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            library.nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, **options)
            for _ in range(BLOCKS)
        )
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(longest))

    def forward(self, ids: Any) -> Any:
        if isinstance(ids, padless.Ragged):
            x, mask = self.items(ids) + self.places(ids.positions()), None
        else:
            steps = ids.shape[1]
            x, mask = self.items(ids) + self.places.weight[:steps], self.mask[:steps, :steps]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return x


def run(settings: Settings) -> Iterator[Row]:
    for workload in settings.chosen(HISTORIES):
        row = _next_item.step_row("A training step of SASRec", SASRec, workload, settings)
        peaks = {
            f"{name} peak MB": peak_megabytes(
                partial(_step, name, workload, settings), settings.device
            )
            for name in ("padless", "padded, plain loss")
        }
        yield replace(row, notes=peaks)
    for workload in settings.chosen(HISTORIES):
        for length in (10, int(workload.lengths.max())):
            yield _one_user(replace(workload, lengths=torch.tensor([length])), settings)


def _step(name: str, workload: Histories, settings: Settings) -> Call:
    """The first step on this workload, after one on a tiny batch that loads the code."""
    for each in (Histories("", torch.tensor([2, 1]), 8), workload):
        model = new_model(SASRec, padless if name == "padless" else torch, each, settings)
        batch = new_batch(each, settings)
        if name == "padless":
            backward = _next_item.ragged_backward(model, batch)
        else:
            backward = _next_item.padded_backward(model, batch, 1, _next_item.plain_loss)
        step = _next_item.training_step(model, backward)
        if each is not workload:
            step()
    return step


@torch.no_grad()
def _one_user(workload: Histories, settings: Settings) -> Row:
    ours, theirs = (new_model(SASRec, each, workload, settings).eval() for each in (padless, torch))
    theirs.load_state_dict(ours.state_dict())
    ids = new_batch(workload, settings)[:, 1:]
    padded = ids.to_padded()
    calls = {
        "padless": lambda: padless.pool(ours(ids), "last") @ ours.items.weight.T,
        "torch": lambda: theirs(padded)[:, -1] @ theirs.items.weight.T,
    }
    check_agreement("SASRec for one user", calls["padless"](), calls["torch"]())
    name = f"{workload.name}, {padded.shape[1]} events"
    return Row("SASRec's scores for one user", name, race(calls, settings))

"""The MovieLens model without padless, and a race between the two."""

import copy
import time
from typing import NamedTuple

import torch
from ratings import Histories
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from tqdm import tqdm

BUCKET_COUNTS = (2, 3, 4, 6, 8)


class Buckets(NamedTuple):
    """Groups of rows, each padded to its longest, laid end to end."""

    items: torch.Tensor  # the item at each place; padding repeats one
    shapes: list[torch.Size]  # each group's steps and rows
    real: torch.Tensor  # each item's place


class Plain(nn.Module):
    """A copy of `model`. Only its LSTM sees padding: the rest runs on the real items."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.films = nn.Embedding(*model.films.weight.shape)
        self.genres = nn.EmbeddingBag(*model.genres.weight.shape, include_last_offset=True)
        self.previous = nn.Embedding(*model.previous.weight.shape)
        self.lstm = nn.LSTM(model.lstm.input_size, model.lstm.hidden_size)
        self.dropout = nn.Dropout(model.residual.p)
        self.head = copy.deepcopy(model.head)
        self.load_state_dict(model.state_dict())
        self.to(model.films.weight.device)

    def forward(self, films, genres, genre_offsets, previous, layout):
        film = self.films(films) + self.genres(genres, genre_offsets)
        x = film + self.previous(previous)
        if isinstance(layout, Buckets):
            padded = x.index_select(0, layout.items).split([t * b for t, b in layout.shapes])
            parts = [part.unflatten(0, s) for part, s in zip(padded, layout.shapes, strict=True)]
            outputs = [self.lstm(part)[0].flatten(0, 1) for part in parts]
            h = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
            h = h.index_select(0, layout.real)
        else:
            h = self.lstm(rnn.PackedSequence(x, layout))[0].data
        h = self.dropout(h) + x
        return self.head(torch.cat([h, film, h * film], dim=-1)).squeeze(-1)


def by_length(lengths: torch.Tensor, buckets: int) -> tuple[torch.Tensor, ...]:
    """The rows in up to `buckets` groups of like length, cut so as to pad the least."""
    lengths, order = lengths.cpu().sort()
    # best[i] is the padded size of the i shortest rows, and where each of their groups starts.
    best = [(i * length, []) for i, length in enumerate([0, *lengths.tolist()])]
    for _ in range(buckets - 1):
        for i, length in reversed(list(enumerate(lengths.tolist(), 1))):
            cuts = [(best[j][0] + (i - j) * length, [*best[j][1], j]) for j in range(1, i)]
            best[i] = min([best[i], *cuts], key=lambda cut: cut[0])
    return order.tensor_split(best[-1][1])


def rearranged(batch: Histories, packed: bool, buckets: int = 1) -> tuple[tuple, torch.Tensor]:
    """Plain's arguments for a batch, and the labels in the order of its output."""
    items = batch.films.with_values(torch.arange(len(batch.films.values)).to(batch.films.device))
    if packed:
        order, layout, _, _ = items.to_packed()
    else:
        groups = [items[rows] for rows in by_length(items.lengths, buckets)]
        groups = [group.to_padded(-1, batch_first=False) for group in groups]
        places = torch.cat([group.flatten() for group in groups])
        real = (places >= 0).nonzero()[:, 0]
        order = places[real]
        layout = Buckets((places >= 0).cumsum(0) - 1, [group.shape for group in groups], real)
    genres = batch.genres.values[order]
    films, previous = batch.films.values[order], batch.previous.values[order]
    return (films, genres.values, genres.offsets, previous, layout), batch.liked.values[order]


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_steps(model: nn.Module, data: Histories, batch_size: int) -> dict[str, float]:
    """The ms of a training step in the fastest pass over the same few batches.

    The batches are sorted, padded and packed before the clock starts, which favours plain PyTorch.
    """
    batches = [data.select(rows) for rows in torch.randperm(len(data.films)).split(batch_size)[:4]]
    contenders = {
        "padless": (copy.deepcopy(model), [((batch,), batch.liked) for batch in batches]),
        "padded": (Plain(model), [rearranged(batch, packed=False) for batch in batches]),
        "packed": (Plain(model), [rearranged(batch, packed=True) for batch in batches]),
    }
    for count in BUCKET_COUNTS:
        steps = [rearranged(batch, packed=False, buckets=count) for batch in batches]
        contenders[f"{count} buckets"] = (Plain(model), steps)
    ms = {}
    for name, (module, steps) in tqdm(contenders.items(), desc="timing"):
        optimizer = torch.optim.Adam(module.train().parameters(), fused=True)
        passes = []  # the first warms up, and a slow contender gets fewer
        while len(passes) < 4 and sum(passes[1:]) < 1:
            start = clock()
            for args, labels in steps:
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(module(*args), labels).backward()
                optimizer.step()
            passes.append(clock() - start)
        ms[name] = min(passes) / len(batches) * 1e3
    buckets = {f"{count} buckets": ms.pop(f"{count} buckets") for count in BUCKET_COUNTS}
    best = min(buckets, key=buckets.get)
    return ms | {best: buckets[best]}

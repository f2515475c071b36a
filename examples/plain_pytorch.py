"""The MovieLens model without padless, and a race between the two."""

import copy
import time

import torch
from ratings import Histories
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from tqdm import tqdm


class Plain(nn.Module):
    """A copy of `model`. Its input is padded tensors, or the data of PackedSequences."""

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

    def forward(self, films, genres, genre_offsets, previous, real=None, batch_sizes=None):
        film = self.films(films) + self.genres(genres, genre_offsets).unflatten(0, films.shape)
        x = film + self.previous(previous)
        if batch_sizes is None:
            h, x, film = self.lstm(x)[0][real], x[real], film[real]
        else:
            h = self.lstm(rnn.PackedSequence(x, batch_sizes))[0].data
        h = self.dropout(h) + x
        return self.head(torch.cat([h, film, h * film], dim=-1)).squeeze(-1)


def rearranged(batch: Histories, packed: bool) -> tuple[tuple, torch.Tensor]:
    """Plain's arguments for a batch, and the labels in the order of its output."""
    items = batch.films.with_values(torch.arange(len(batch.films.values)).to(batch.films.device))
    if packed:
        index, batch_sizes, _, _ = items.to_packed()
        order, layout = index, (None, batch_sizes)
    else:
        index = items.to_padded(-1, batch_first=False)
        order, layout = index[index >= 0], (index >= 0, None)
    genres = batch.genres.values[index.flatten()]
    films, previous = batch.films.values[index], batch.previous.values[index]
    return (films, genres.values, genres.offsets, previous, *layout), batch.liked.values[order]


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_steps(model: nn.Module, data: Histories, batch_size: int) -> dict[str, float]:
    """The mean ms of a training step, on the same few batches, made before the clock starts."""
    batches = [data.select(rows) for rows in torch.randperm(len(data.films)).split(batch_size)[:4]]
    contenders = {
        "padless": (copy.deepcopy(model), [((batch,), batch.liked) for batch in batches]),
        "padded": (Plain(model), [rearranged(batch, packed=False) for batch in batches]),
        "packed": (Plain(model), [rearranged(batch, packed=True) for batch in batches]),
    }
    ms = {}
    for name, (module, steps) in tqdm(contenders.items(), desc="timing"):
        optimizer = torch.optim.Adam(module.train().parameters(), fused=True)
        for _ in ("warm up", "measure"):
            start = clock()
            for args, labels in steps:
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(module(*args), labels).backward()
                optimizer.step()
            ms[name] = (clock() - start) / len(steps) * 1e3
    return ms

"""The DIEN of clicks.py without padless, in three layouts, and a race between them all."""

import copy
import statistics
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

LAYOUTS = ("padded", "packed", "packed by hand")


class Plain(nn.Module):
    """A copy of `model`. Its items are in time-major order, with `sizes[t]` of them at step t."""

    def __init__(self, model: nn.Module, layout: str):
        super().__init__()
        self.layout, dien = layout, model.interest
        self.films, self.genres, self.ratings = (
            nn.Parameter(table.detach().clone())
            for table in (*model.films.parameters(), *model.ratings.parameters())
        )
        self.gru = nn.GRU(dien.gru.input_size, dien.gru.hidden_size)
        self.gru.load_state_dict(dien.gru.state_dict())
        shared = copy.deepcopy([dien.query, dien.of_x, dien.of_h, model.head])
        self.query, self.of_x, self.of_h, self.head = shared

    def forward(self, films, genres, genre_starts, ratings, rows, real, sizes):
        """The last `B` films are the candidates. `real` is `[T, B]`; `rows` has each item's row."""
        genres = F.embedding_bag(genres, self.genres, genre_starts, mode="mean")
        history, candidate = torch.cat([F.embedding(films, self.films), genres], 1).split(
            [len(rows), real.shape[1]]
        )
        history, zeros = history + F.embedding(ratings, self.ratings), torch.zeros_like(candidate)
        gru, query = self.gru, self.query(candidate)
        if self.layout == "padded":
            grid = history.unflatten(0, real.shape)
            total, interests = (grid * real[..., None]).sum(0), gru(grid)[0]
            scores = (interests * query).sum(2).masked_fill(~real, -torch.inf).softmax(0).flatten()
            interests = interests.flatten(0, 1)
        else:
            total = zeros.index_add(0, rows, history)
            if self.layout == "packed":
                interests = gru(PackedSequence(history, torch.tensor(sizes)))[0].data
            else:
                gates = F.linear(history, gru.weight_ih_l0, gru.bias_ih_l0)
                interests = torch.cat(loop(gates, None, zeros, sizes, *gru.all_weights[0][1::2]))
            scores = (interests * query.index_select(0, rows)).sum(1)
            scores = (
                torch.full(real.shape, -torch.inf).masked_scatter(real, scores).softmax(0)[real]
            )

        # In the padding a score is 0, which keeps the state.
        states = loop(self.of_x(interests), scores[:, None], zeros, sizes, *self.of_h.parameters())
        ended = [h[n:] for h, n in zip(states, [*sizes[1:], 0], strict=True) if n < len(h)]
        interest = torch.cat(ended[::-1])
        parts = [candidate, total / real.sum(0)[:, None], interest, interest * candidate]
        return self.head(torch.cat(parts, 1)).squeeze(1)


def loop(gates, scores, h, sizes, weight, bias) -> list[Tensor]:
    """The states of a GRU, or with `scores` of an attention-gated one."""
    states, scores = [], [None] * len(sizes) if scores is None else scores.split(sizes)
    widths = [2 * h.shape[1], h.shape[1]]
    x_rzs, x_ns = (part.split(sizes) for part in gates.split(widths, 1))
    for x_rz, x_n, score in zip(x_rzs, x_ns, scores, strict=True):
        h = h if len(h) == len(x_n) else h[: len(x_n)]
        h_rz, h_n = F.linear(h, weight, bias).split(widths, 1)
        r, z = (x_rz + h_rz).sigmoid().chunk(2, 1)
        new = torch.addcmul(x_n, r, h_n).tanh()
        h = new.lerp(h, z) if score is None else h.lerp(new, score * z)
        states.append(h)
    return states


def rearranged(features: dict, layout: str) -> tuple[tuple, Tensor]:
    """Plain's arguments for a batch, and the order of its rows: longest first."""
    order = features["film"].lengths.argsort(descending=True, stable=True)
    films, genres, ratings = (features[key][order] for key in ("film", "genres", "rating"))
    items = films.with_values(torch.arange(len(films.values)))
    grid = items.slice(0, -1).to_padded(-1, batch_first=False)
    real = grid >= 0
    taken = torch.ones_like(real) if layout == "padded" else real
    index = torch.cat([grid[taken], items[:, -1]])
    bags, levels = genres.values[index], ratings.to_padded(batch_first=False)[taken]
    rows, sizes = taken.nonzero()[:, 1], taken.sum(1).tolist()
    return (films.values[index], bags.values, bags.offsets[:-1], levels, rows, real, sizes), order


def time_steps(model: nn.Module, batches: list[tuple[dict, Tensor]]) -> dict[str, float]:
    """The median ms of a training step. The contenders take turns, on batches made beforehand."""
    contenders = {"padless": (copy.deepcopy(model), [((x,), labels) for x, labels in batches])}
    for layout in LAYOUTS:
        steps = [(*rearranged(x, layout), labels) for x, labels in batches]
        contenders[layout] = Plain(model, layout), [(x, y[order]) for x, order, y in steps]
    optimizers = [torch.optim.Adam(m.parameters(), fused=True) for m, _ in contenders.values()]
    times = {name: [] for name in contenders}
    for _ in range(3):
        for (name, (module, steps)), optimizer in zip(contenders.items(), optimizers, strict=True):
            for args, labels in steps:
                start = time.perf_counter()
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(module(*args), labels).backward()
                optimizer.step()
                times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(each[len(batches) :]) for name, each in times.items()}

"""Bags and top-k on tables frozen in int8, beside float32 and torch's int8 bags."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import padless
from padless.bench._harness import Row, Settings, race
from padless.bench._workloads import BAGS, Bags, zipf_ids
from padless.bench.embedding_bag import TINY
from padless.bench.linear_topk import SEARCHES, Search

FEW = Search("few", 8, 1_000_000, 64, 10)
# Each call takes the next, as a server's would, so that its rows are not left in the cache.
BATCHES = 8


def run(settings: Settings) -> Iterator[Row]:
    if settings.device.type != "cpu" or settings.dtype != torch.float32:
        return
    for workload in settings.chosen([*(each for each in BAGS if each.tables == 1), TINY]):
        yield from _bags(workload, settings)
    for search in settings.chosen([SEARCHES[0], FEW, *SEARCHES[1:]]):
        yield _search(search, settings)


def _bags(workload: Bags, settings: Settings) -> Iterator[Row]:
    layer = padless.nn.EmbeddingBag(workload.rows, workload.dim, mode="sum").requires_grad_(False)
    ours, theirs = padless.freeze(layer, torch.int8), torch.ops.quantized
    packed = theirs.embedding_bag_byte_prepack(layer.weight)
    offsets, count = workload.lengths.cumsum(0) - workload.lengths, int(workload.lengths.sum())
    lookups = {
        "padless": ours,
        "float32": layer,
        "torch int8": lambda *bags: theirs.embedding_bag_byte_rowwise_offsets(packed, *bags),
    }
    for law in ("Zipf", "uniform"):
        batches = [
            zipf_ids(count, workload.rows, seed)
            if law == "Zipf"
            else torch.randint(workload.rows, (count,))
            for seed in range(BATCHES)
        ]
        ids, first = itertools.cycle(batches), (batches[0], offsets)
        calls: Any = {
            name: lambda f=f, ids=ids: f(next(ids), offsets) for name, f in lookups.items()
        }
        error = (ours(*first) - layer(*first)).norm() / layer(*first).norm()
        yield Row(
            f"int8 bags, {law} ids",
            workload.name,
            race(calls, settings),
            notes={"error": f"{error:.2%}"},
        )


def _search(search: Search, settings: Settings) -> Row:
    layer = padless.nn.Embedding(search.rows, search.dim).requires_grad_(False)
    tables: dict[str, Tensor] = {
        "padless": padless.freeze(layer, torch.int8).weight,
        "float32": layer.weight,
    }
    x, many = torch.randn(search.queries, search.dim), torch.randn(256, search.dim)
    calls: Any = {
        name: lambda t=t: padless.linear_topk(x, t, search.k) for name, t in tables.items()
    }
    found, exact = (padless.linear_topk(many, table, 10)[1] for table in tables.values())
    recall = (exact[:, :, None] == found[:, None]).any(2).float().mean()
    return Row(
        "int8 top-k", search.name, race(calls, settings), notes={"recall@10": f"{recall:.3f}"}
    )

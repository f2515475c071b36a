"""Bags and top-k on tables frozen in int8, beside float32 and torch's int8 bags."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

import padless
from padless.bench._harness import Row, Settings, race
from padless.bench._workloads import BAGS, Bags, zipf_ids
from padless.bench.linear_topk import Search, searches

NARROW = Bags("narrow", BAGS[0].lengths, 4_000_000, 32)
FEW = Search("few", 8, 1_000_000, 64, 10)
# Each call takes the next batch, as a server's would, so that its rows are not left in the cache.
BATCHES = 8


def run(settings: Settings) -> Iterator[Row]:
    if settings.device.type != "cpu" or settings.dtype != torch.float32:
        return
    for workload in settings.chosen([*(each for each in BAGS if each.tables == 1), NARROW]):
        yield from _bags(workload, settings)
    for search in searches(settings, FEW):
        yield _search(search, settings)


def _bags(workload: Bags, settings: Settings) -> Iterator[Row]:
    rows, lengths, theirs = workload.rows, workload.lengths, torch.ops.quantized
    layer = padless.nn.EmbeddingBag(rows, workload.dim, mode="sum").requires_grad_(False)
    frozen = padless.freeze(layer, torch.int8)
    packed = theirs.embedding_bag_byte_prepack(layer.weight)
    by_torch = partial(theirs.embedding_bag_byte_rowwise_offsets, packed)
    lookups: dict[str, Callable[..., object]]
    lookups = {"padless": frozen, "float32": layer, "torch int8": by_torch}
    offsets, count = lengths.cumsum(0) - lengths, int(lengths.sum())
    laws = {
        "Zipf": [zipf_ids(count, rows, seed) for seed in range(BATCHES)],
        "uniform": [torch.randint(rows, (count,)) for _ in range(BATCHES)],
    }
    for law, batches in laws.items():
        exact, turns = layer(batches[0], offsets), itertools.cycle(batches)
        error = (frozen(batches[0], offsets) - exact).norm() / exact.norm()
        calls = {name: partial(_on_next, each, turns, offsets) for name, each in lookups.items()}
        notes = {"error": f"{error:.2%}"}
        yield Row(f"int8 bags, {law} ids", workload.name, race(calls, settings), notes=notes)


def _on_next(lookup: Callable[..., object], batches: Iterator[object], offsets: object) -> object:
    return lookup(next(batches), offsets)


def _search(search: Search, settings: Settings) -> Row:
    layer = padless.nn.Embedding(search.rows, search.dim).requires_grad_(False)
    tables = {"padless": padless.freeze(layer, torch.int8).weight, "float32": layer.weight}
    x, many = torch.randn(search.queries, search.dim), torch.randn(256, search.dim)
    calls = {name: partial(padless.linear_topk, x, each, search.k) for name, each in tables.items()}
    found, exact = (padless.linear_topk(many, each, 10)[1] for each in tables.values())
    notes = {"recall@10": f"{(exact[:, :, None] == found[:, None]).any(2).float().mean():.3f}"}
    return Row("int8 top-k", search.name, race(calls, settings), notes=notes)

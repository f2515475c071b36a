"""linear_topk beside torch and Faiss. The limit is the slower of the product and one read."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import padless
from padless.bench._harness import Call, Row, Settings, check_agreement, limit_ms, race
from padless.bench._workloads import Bags


@dataclass(frozen=True)
class Search:
    name: str
    queries: int
    rows: int
    dim: int
    k: int


SEARCHES = (
    Search("one", 1, 1_000_000, 64, 10),
    Search("batch", 256, 100_000, 64, 10),
    Search("deep", 64, 500_000, 128, 200),
)


def run(settings: Settings) -> Iterator[Row]:
    for search in searches(settings):
        yield _row(search, settings)


def searches(settings: Settings, *more: Search) -> list[Search]:
    bags = [each for each in settings.custom if isinstance(each, Bags)]
    own = [Search(b.name, len(b.lengths), b.rows, b.dim, min(b.rows, 10)) for b in bags]
    return settings.chosen([*SEARCHES, *more, *own])


def _row(search: Search, settings: Settings) -> Row:
    kind: Any = {"device": settings.device, "dtype": settings.dtype}
    x, weight = (torch.randn(n, search.dim, **kind) for n in (search.queries, search.rows))
    k, notes = search.k, {}
    calls: dict[str, Any] = {
        "padless": lambda: padless.linear_topk(x, weight, k),
        "plain": lambda: (x @ weight.T).topk(k),
        "chunked": lambda: _chunked(x, weight, k),
    }
    if importlib.util.find_spec("faiss") is None:
        notes["Faiss flat"] = "skipped: not installed"
    elif x.is_cpu and x.dtype == torch.float32:
        calls["Faiss flat"] = _faiss(x, weight, k)
    ours = calls["padless"]()[0]
    for name, call in calls.items():
        check_agreement(f"linear_topk and {name}", ours, torch.as_tensor(call()[0]))
    ms = race(calls | {"read": weight.sum}, settings)
    product = limit_ms(2 * search.queries * search.rows * search.dim, settings)
    limit = max(ms.pop("read"), product or 0)
    return Row("Exact top-k", search.name, ms, limit, notes)


def _chunked(x: Tensor, weight: Tensor, k: int) -> object:
    """Only the scores: keeping track of the ids would cost a little more."""
    parts = weight.split(max(8192, 2**21 // len(x)))
    return torch.cat([(x @ part.T).topk(min(k, len(part))).values for part in parts], 1).topk(k)


def _faiss(x: Tensor, weight: Tensor, k: int) -> Call:
    faiss = importlib.import_module("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    index, queries = faiss.IndexFlatIP(weight.shape[1]), x.numpy()
    index.add(weight.numpy())
    return lambda: index.search(queries, k)

"""Sharded tables on an endless stream of ids: what the policies cost, their memory, and deltas."""

import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from padless.bench._harness import Row, Settings, race
from padless.bench._memory import resident_bytes
from padless.bench._workloads import zipf_ids
from padless.distributed import Cluster

CAPACITY, BAGS, BAG_SIZE, SHARDS = 1_000_000, 1024, 20, 2
STREAM_IDS, DELTA_ROWS, LARGE_DIM = 100_000_000, 10_000_000, 16
POLICIES: dict[str, dict[str, int]] = {
    "ttl": {"ttl": 60},
    "capacity": {"capacity": CAPACITY},
    "admit_after": {"admit_after": 2},
    "all three": {"ttl": 600, "capacity": CAPACITY, "admit_after": 2},
}


def run(settings: Settings) -> Iterator[Row]:
    def wanted(name: str) -> bool:
        return not settings.workloads or name in settings.workloads

    for name, new in (("popular", 0.1), ("fleeting", 0.9)):
        for dim in (16, 64) if wanted(name) else ():
            yield from _cost_rows(name, new, dim, settings)
    jobs: list[Any] = [(_memory_row, x) for x in ("capacity", "all three") if wanted("stream")]
    for job in [*jobs, *([(_delta_row,)] if wanted("delta") else [])]:
        # A process each, so that the peak memory is the table's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(*job).result()


def _batch(step: int, new: float) -> Tensor:
    """A share of ids that occur in two steps or in one, and the rest by Zipf's law."""
    count = int(new * BAGS * BAG_SIZE)
    fresh = 2**40 + torch.arange(count) + step * (count * 9 // 10)
    return torch.cat([fresh, zipf_ids(BAGS * BAG_SIZE - count, CAPACITY, step)]).view(BAGS, -1)


def _trainer(dim: int, policies: dict[str, int]) -> tuple[Callable[[Tensor], float], Cluster]:
    """A function that takes one step of Adagrad, and returns its time in ms."""
    cluster, upstream = Cluster.local(SHARDS), torch.randn(BAGS, dim)
    layer = cluster.embedding_bag("item", dim, "sum", **policies)

    def step(ids: Tensor) -> float:
        start = time.perf_counter()
        layer(ids).backward(upstream)
        cluster.step()
        return (time.perf_counter() - start) * 1e3

    return step, cluster


def _cost_rows(name: str, new: float, dim: int, settings: Settings) -> Iterator[Row]:
    trainers = {key: _trainer(dim, POLICIES.get(key, {})) for key in ("none", *POLICIES)}
    for _, cluster in trainers.values():  # so that each is at its capacity from the start
        table = cluster.tables["item"]
        for ids in torch.arange(CAPACITY).split(BAGS * BAG_SIZE):
            table.write(ids, torch.zeros(ids.shape[0], dim))
            cluster.step()
    times: dict[str, list[float]] = {key: [] for key in trainers}
    for number in range(70 + max(int(100 * settings.seconds), 1)):
        ids = _batch(number, new)
        for key, (step, _) in trainers.items():
            times[key].append(step(ids))
    ms = {key: statistics.median(each[70:]) for key, each in times.items()}
    widths = itertools.pairwise([dim, 256, 256, 1])
    tower = nn.Sequential(*(nn.Sequential(nn.Linear(*each), nn.ReLU()) for each in widths))
    pooled = torch.randn(BAGS, dim, requires_grad=True)
    dense = race({"dense": lambda: tower(pooled).sum().backward()}, settings)["dense"]
    for key in POLICIES:
        notes = {
            "cost": f"{ms[key] / ms['none'] - 1:+.0%}",
            "with an MLP's step": f"{(ms[key] - ms['none']) / (ms['none'] + dense):+.0%}",
            "slowest / median": f"{max(times[key][70:]) / ms[key]:.1f}x",
            "the same, no policy": f"{max(times['none'][70:]) / ms['none']:.1f}x",
        }
        title = f"A step of a table alone, on {BAGS * BAG_SIZE:,} ids"
        pair = {"padless": ms[key], "no policy": ms["none"]}
        yield Row(title, f"{name}, dim {dim}, {key}", pair, notes=notes)


def _memory_row(policy: str) -> Row:
    torch.set_num_threads(1)
    _trainer(LARGE_DIM, {})[0](_batch(0, 0.9))  # the first step loads code
    empty, (step, cluster) = resident_bytes("VmRSS"), _trainer(LARGE_DIM, POLICIES[policy])
    steps, times, peaks = STREAM_IDS // (BAGS * BAG_SIZE), [], []
    for number in range(steps):
        times.append(step(_batch(number, 0.9)))
        if number + 1 in (steps // 10, steps):
            peaks.append((resident_bytes("VmHWM") - empty) / (2 * CAPACITY * LARGE_DIM * 4))
    counts = cluster.tables["item"].counts()
    notes = {
        "rows": f"{counts.rows:,}",
        "evictions": f"{counts.evictions:,}",
        "peak after a tenth": f"{peaks[0]:.2f}x",
        "at the end": f"{peaks[1]:.2f}x",
    }
    title = f"{STREAM_IDS:,} ids: memory over that of {CAPACITY:,} rows and their state"
    ms = {"padless": statistics.median(times)}
    return Row(title, f"dim {LARGE_DIM}, {policy}", ms, notes=notes)


def _delta_row() -> Row:
    cluster = Cluster.local(SHARDS)
    layer = cluster.embedding("item", LARGE_DIM)
    for ids in torch.arange(DELTA_ROWS).split(100_000):
        layer(ids)
    with tempfile.TemporaryDirectory() as folder:

        def save() -> tuple[float, int]:
            old, start = set(Path(folder).glob("*/*")), time.perf_counter()
            cluster.save(folder, delta=True)
            ms = (time.perf_counter() - start) * 1e3
            written = [*set(Path(folder).glob("*/*")) - old, Path(folder, "manifest.json")]
            return ms, sum(file.stat().st_size for file in written)

        full_ms, full_bytes = save()
        layer(torch.randperm(DELTA_ROWS)[: DELTA_ROWS // 100]).sum().backward()
        cluster.step()
        ms, size = save()
    notes = {"time": f"{ms / full_ms:.1%}", "bytes": f"{size / full_bytes:.2%}"}
    name = f"{DELTA_ROWS:,} rows, dim {LARGE_DIM}"
    return Row(
        "A delta after 1% of the rows changed",
        name,
        {"padless": ms, "full save": full_ms},
        notes=notes,
    )

"""Sharded tables beside a plain local one: a step's time and traffic, memory, balance and saving.

Servers are child processes that talk over loopback. The memory figures need Linux.
"""

import contextlib
import copy
import itertools
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import padless
from padless import Ragged
from padless.bench._harness import Call, Row, Settings, check_agreement, race
from padless.bench._memory import resident_bytes
from padless.bench._workloads import BAGS, Bags, zipf_ids
from padless.distributed import Cluster, shard_embeddings

LR = 0.1
LARGE_ROWS, LARGE_DIM, LARGE_SHARDS = 10_000_000, 16, 4
_SPAWN = multiprocessing.get_context("spawn")


def run(settings: Settings) -> Iterator[Row]:
    # One thread is what torchrun gives each rank. More share this machine's cores with the server.
    workloads, threads = settings.chosen(BAGS), torch.get_num_threads()
    cases = dict.fromkeys([(threads, True), (1, True), (1, False)] if workloads else [])
    try:
        for count, shared_memory in cases:
            torch.set_num_threads(count)
            label = f"{count} thread(s), {'shared memory' if shared_memory else 'sockets'}"
            with _served_cluster(shared_memory) as cluster:
                yield from (_step_row(each, label, cluster, settings) for each in workloads)
                if not shared_memory:
                    yield from _traffic_rows(cluster, settings)
    finally:
        torch.set_num_threads(threads)
    if not settings.workloads or "large" in settings.workloads:
        with ProcessPoolExecutor(1, _SPAWN) as pool:  # so that the peak memory is the table's
            yield pool.submit(_large_row, LARGE_ROWS).result()


def _step_row(workload: Bags, label: str, served: Cluster, settings: Settings) -> Row:
    device, count = settings.device, int(workload.lengths.sum())
    batches = [
        Ragged.from_lengths(zipf_ids(count, workload.rows, seed), workload.lengths).to(device)
        for seed in range(4)
    ]
    upstream = torch.randn(len(workload.lengths), workload.dim, device=device, dtype=settings.dtype)
    plain = padless.nn.EmbeddingBag(
        workload.rows, workload.dim, mode="sum", sparse=True, device=device, dtype=settings.dtype
    )

    def stepper(layer: Any, update: Callable[[], object]) -> Call:
        turns = itertools.cycle(batches)

        def step() -> None:
            layer(next(turns)).backward(upstream)
            update()
            layer.zero_grad()

        return step

    layers, calls = {"plain local": plain}, {}
    for name, cluster in (("padless", Cluster.local(shards=2)), ("server", served)):
        layer = copy.deepcopy(plain)
        layers[name] = shard_embeddings(
            layer, cluster, min_rows=0, prefix=f"{workload.name}.", lr=LR
        )
        calls[name] = stepper(layer, cluster.step)
    calls["plain local"] = stepper(plain, padless.optim.Adagrad(plain.parameters(), LR).step)
    for name, layer in layers.items():
        calls[name]()
        check_agreement(name, layer(batches[0]), plain(batches[0]))

    ms = race(calls, settings)
    server = ms.pop("server")
    notes = {
        "local / plain": f"{ms['padless'] / ms['plain local']:.2f}x",
        "server": f"{server:.1f}",
        "server / plain": f"{server / ms['plain local']:.2f}x",
    }
    title = "An Adagrad step through Cluster.local(shards=2), and through a server process"
    return Row(title, f"{workload.name}, {label}", ms, notes=notes)


def _traffic_rows(cluster: Cluster, settings: Settings) -> Iterator[Row]:
    layer = cluster.embedding_bag("traffic", 64, "sum")

    def step(ids: Tensor) -> None:
        layer(ids).sum().backward()
        cluster.step()

    def row(count: int, distinct: int) -> Row:
        ids = (torch.arange(count, device=settings.device) % distinct).view(-1, 50)
        before = cluster.bytes_sent + cluster.bytes_received
        step(ids)
        moved = cluster.bytes_sent + cluster.bytes_received - before
        notes = {"MB moved": f"{moved / 1e6:.2f}", "bytes a distinct id": f"{moved / distinct:.0f}"}
        ms = race({"padless": lambda: step(ids)}, settings)
        name = f"{count:,} ids, {distinct:,} distinct"
        return Row("Traffic of a step with a server, at dim 64", name, ms, notes=notes)

    for count, distinct in ((2_000, 2_000), (200_000, 2_000), (200_000, 20_000)):
        yield row(count, distinct)


def _large_row(rows: int) -> Row:
    cluster = Cluster.local(LARGE_SHARDS)
    layer = cluster.embedding_bag("large", LARGE_DIM, "sum", optimizer="adagrad")
    empty = resident_bytes("VmRSS")
    for start in range(0, rows, 100_000):
        ids = torch.arange(start, min(start + 100_000, rows)) * (LARGE_SHARDS << 20)
        layer(ids.view(-1, 10)).sum().backward()
        cluster.step()
    stored, grown = 2 * rows * LARGE_DIM * 4, resident_bytes("VmHWM")
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        cluster.save(folder)
        ms = (time.perf_counter() - began) * 1e3
    sizes = layer.table.shard_sizes()
    notes = {
        "rows + state, MB": f"{stored / 1e6:.0f}",
        "peak memory": f"{(grown - empty) / stored:.2f}x",
        "while saving": f"{(resident_bytes('VmHWM') - empty) / stored:.2f}x",
        "largest / smallest shard": f"{max(sizes) / min(sizes):.3f}",
    }
    name = f"{sum(sizes):,} strided ids, dim {LARGE_DIM}, {LARGE_SHARDS} shards"
    return Row("Saving a large table with Adagrad's state", name, {"padless": ms}, notes=notes)


@contextlib.contextmanager
def _served_cluster(shared_memory: bool) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        server = _SPAWN.Process(target=_serve, args=(store, torch.get_num_threads()))
        server.start()
        try:
            with _connect(store, 0, shared_memory) as cluster:
                yield cluster
            server.join()
        finally:
            server.kill()
            if dist.is_initialized():
                dist.destroy_process_group()


def _serve(store: str, threads: int) -> None:
    torch.set_num_threads(threads)
    _connect(store, 1, True).serve()


def _connect(store: str, rank: int, shared_memory: bool) -> Cluster:
    names = [name for _, name in socket.if_nameindex()]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if "lo0" in names else "lo"
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    return Cluster.from_process_group(servers=1, shared_memory=shared_memory)

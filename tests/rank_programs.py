"""What the ranks in tests/distributed run. They are here so that a new process can import them."""

import contextlib
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from padless import Ragged, columns
from padless.distributed import (
    CheckpointError,
    Cluster,
    ClusterError,
    _checkpoint,
    _files,
    _frames,
    _shared_memory,
    _store,
    _wire,
    shard_embeddings,
    to_local,
)

BATCH = 12


class Model(nn.Module):
    """Growing tables of several dtypes, one that was native, and a dense head."""

    def __init__(self, cluster):
        super().__init__()
        torch.manual_seed(0)
        ids = [columns.categorical_column_with_identity(key, 50) for key in ("item", "shop")]
        self.features = columns.DenseFeatures([columns.embedding_column(each, 3) for each in ids])
        shard_embeddings(self.features, cluster, min_rows=0, optimizer="adam", lr=0.05)
        self.history = cluster.embedding_bag("history", 5, "sum", lr=0.1, eps=1e-3)
        self.user = cluster.embedding("user", 1, optimizer="sgd", lr=0.1, dtype=torch.float64)
        self.head = nn.Linear(12, 1)

    def lookups(self, batch):
        return {self.features: batch, self.history: batch["history"], self.user: batch["user"]}

    def forward(self, batch):
        user = self.user(batch["user"]).float()
        x = torch.cat([self.features(batch), self.history(batch["history"]), user], dim=1)
        return self.head(x.tanh())[:, 0]


def batch_for(step, rows=slice(None)):
    torch.manual_seed(step)
    lengths = torch.randint(0, 6, (BATCH,))
    history = torch.randint(-20, 20, (int(lengths.sum()),)) * (2**40 + 1)
    batch = {key: torch.randint(0, 50, (BATCH,)) for key in ("item", "shop", "user")}
    batch |= {"history": Ragged.from_lengths(history, lengths), "target": torch.randn(BATCH)}
    return {key: value[rows] for key, value in batch.items()}


def contents(cluster):
    """Every id, row and piece of optimizer state."""
    found = {}
    for name, table in cluster.tables.items():
        ids = found[f"{name} ids"] = table.ids()
        found |= {f"{name} {part}": table.read(ids, part) for part in table._spec.parts}
    return found


def train(cluster, steps, path=None):
    """Train up to `steps`. With a path, resume from it and save there every other step."""
    model = Model(cluster)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    resumed = 0
    if path and (path / "manifest.json").exists():
        extra = cluster.load(path)
        model.load_state_dict(extra["model"])
        optimizer.load_state_dict(extra["optimizer"])
        assert extra["rank"] == cluster.rank
        resumed = cluster.steps
    wrapped = model
    if cluster.trainers > 1:
        wrapped = DistributedDataParallel(model, process_group=cluster.trainer_group)
    while cluster.steps < steps:
        batch = batch_for(cluster.steps, slice(cluster.rank, None, cluster.trainers))
        optimizer.zero_grad()
        (wrapped(batch) - batch["target"]).square().mean().backward()
        optimizer.step()
        cluster.step()
        if path and cluster.steps % 2 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            cluster.save(path, state | {"rank": cluster.rank})
    served = to_local(model).eval()(batch_for(99)).detach()
    return resumed, contents(cluster) | {"head": model.head.weight.detach(), "served": served}


def on_trainers(servers, program, *args, shared_memory=True):
    with Cluster.from_process_group(servers, shared_memory=shared_memory) as cluster:
        return cluster.serve() if cluster.is_server else program(cluster, *args)


def as_if_on_several_hosts(servers, program, *args):
    """One rank cannot reach the others' memory, so all must use sockets."""
    if dist.get_rank() == 1:
        _shared_memory.SharedMemory._open = lambda *_: False
    _shared_memory.SharedMemory.exchange_headers = None
    return on_trainers(servers, program, *args)


def kill_at(owner, name, count, signal_number=signal.SIGKILL):
    """Have this process signal itself as it enters its `count`th call of a function."""
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapper(*args, **kwargs):
        if next(calls) == count:
            os.kill(os.getpid(), signal_number)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


# With 2 trainers, 2 servers and 4 tables: the rank, and the call at which it dies.
DEATHS = {
    "a server, between two tables of step 4": (3, _store, "update_rows", 3 * 4 + 3),
    "a server, between two files of the second save": (2, _files, "write_synced", 4 + 2),
    "a trainer, as it writes its state in the second save": (1, os, "fsync", 2),
    "the first trainer, about to commit the second save": (0, Path, "replace", 2),
}


def train_and_die(path, death):
    rank, *where = DEATHS[death]
    if dist.get_rank() == rank:
        kill_at(*where)
    return on_trainers(2, train, 6, path)


def train_bounded(cluster, path, staleness):
    """Train with every policy, clipping and deltas, to step 12. It resumes from `path`."""
    _checkpoint.MAX_DELTAS = 2
    layer = cluster.embedding_bag("item", 3, "sum", lr=0.1, admit_after=2, ttl=5, capacity=14)
    cluster.embedding("ballast", 64).table.write(torch.arange(100), torch.ones(100, 64))
    with contextlib.suppress(FileNotFoundError):
        cluster.load(path)
    resumed, share = cluster.steps, slice(cluster.rank, None, cluster.trainers)
    batches = (batch_for(step, share)["history"] for step in range(cluster.steps, 12))
    if staleness is not None:
        batches = cluster.overlap(batches, lambda ids: {layer: ids}, staleness=staleness)
    for ids in batches:
        layer(ids).sin().sum().backward()
        if cluster.steps % 3 == 0:
            cluster.clip_grad_norm_([], 2.0)
        cluster.step()
        if cluster.steps % 2 == 0:
            cluster.save(path, delta=True)
    return resumed, contents(cluster) | {"counts": torch.tensor(layer.table.counts())}


# With 2 trainers and 2 servers, which save at every other step and compact at step 8.
BOUNDED_DEATHS = {
    "a server, in a delta": (4, 2, _files, "write_synced", 2 * 2 + 2),
    "the first trainer, about to commit a delta": (2, 0, Path, "replace", 2),
    "a server, in a compaction": (6, 3, _files, "write_synced", 3 * 2 + 2),
    "the first trainer, as it removes the compacted chain": (8, 0, shutil, "rmtree", 2),
    "a server, between evicting rows and counts": (None, 3, _store.Store, "evict", 6),
}


def train_bounded_and_die(path, staleness, death):
    _, rank, *where = BOUNDED_DEATHS[death]
    if dist.get_rank() == rank:
        kill_at(*where)
    return on_trainers(2, train_bounded, path, staleness, shared_memory=rank != 3)


def overlapped(cluster):
    """Trainers with uneven data: the rows that each read, and the norm of its last gradient."""
    layer = cluster.embedding("overlapped", 1, init_std=0, optimizer="sgd", lr=1)
    batches, seen = [torch.tensor([7])] * [4, 2][cluster.rank], []
    for ids in cluster.overlap(batches, lambda ids: {layer: ids}, empty=torch.arange(0)):
        seen += (rows := layer(ids))[:, 0].tolist()
        rows.sum().backward()
        cluster.step()
    (layer(torch.tensor([7, 8 + cluster.rank])) * (3 - 4 * cluster.rank)).sum().backward()
    return seen, layer.table.read([7]).item(), cluster.clip_grad_norm_([], 9, 1).item()


def reshard(source, target):
    def copy(cluster):
        cluster.save(target, cluster.load(source))
        return contents(cluster)

    return on_trainers(3, copy)


def freeze(rank, timeout, shared_memory):
    dist.barrier()
    cluster = Cluster.from_process_group(1, timeout=timeout, shared_memory=shared_memory)
    if cluster.rank == rank:
        kill_at(_wire.Wire, "exchange", 8, signal.SIGSTOP)
    start = time.monotonic()
    with pytest.raises(ClusterError) as caught:
        if cluster.is_server:
            cluster.serve()
        layer = cluster.embedding("item", 2)
        for _ in range(10):
            layer(torch.arange(5))
    return str(caught.value), time.monotonic() - start


DISAGREEMENTS = {
    "another table": lambda cluster, a, b: (b if cluster.rank else a)(torch.arange(2)),
    "a missed lookup": lambda cluster, a, b: cluster.step() if cluster.rank else a(torch.arange(2)),
    "evaluation": lambda cluster, a, b: a.train(cluster.rank == 0)(torch.arange(2)),
    "another width": lambda cluster, a, b: cluster.embedding("c", 2 + cluster.rank),
    "another rate": lambda cluster, a, b: (setattr(a.table, "lr", cluster.rank), cluster.step()),
    "leaving early": lambda cluster, a, b: cluster.close() if cluster.rank else cluster.barrier(),
}


def disagree():
    errors, clusters = {}, []
    for name, call in DISAGREEMENTS.items():
        clusters.append(cluster := Cluster.from_process_group(1))
        with pytest.raises(ClusterError) as caught:
            if cluster.is_server:
                cluster.serve()
            call(cluster, cluster.embedding("a", 2), cluster.embedding("b", 2))
        errors[name] = str(caught.value)
        with pytest.raises(ClusterError, match="cannot be used"):
            cluster.step()
    with pytest.raises(ClusterError) as caught:
        Cluster.from_process_group(dist.get_rank())
    dist.barrier()
    return errors | {"another number of servers": str(caught.value)}


def uneven(cluster):
    layer = cluster.embedding_bag("item", 1, "sum", init_std=0, optimizer="sgd", lr=1)
    batches = [torch.tensor([[step, 100 + cluster.rank]]) for step in range([3, 1][cluster.rank])]
    for ids in cluster.lockstep(batches, empty=torch.empty(0, 2, dtype=torch.int64)):
        layer(ids).sum().backward()
        cluster.step()
    output = layer(torch.tensor([[200]]))
    if cluster.rank == 1:  # so only one trainer has a gradient
        output.sum().backward()
    cluster.step()
    ids = layer.table.ids()
    return dict(zip(ids.tolist(), layer.table.read(ids)[:, 0].tolist(), strict=True))


def traffic(cluster):
    """The bytes sent and received in a step, by the number of ids and of distinct ones."""
    layer, moved = cluster.embedding_bag("wide", 16), {}
    for count, distinct in [(1000, 1000), (100_000, 1000), (100_000, 2000)]:
        sent, received = cluster.bytes_sent, cluster.bytes_received
        layer(torch.arange(count).view(-1, 10) % distinct).sum().backward()
        cluster.step()
        moved[count, distinct] = cluster.bytes_sent - sent, cluster.bytes_received - received
    return moved


def mixed_dtypes(cluster):
    """Rows of odd sizes, which leave those after them in a message unaligned."""
    dtypes = {"a": torch.bfloat16, "b": torch.float64, "c": torch.float16, "d": torch.float32}
    ids = {key: columns.categorical_column_with_identity(key, 9) for key in dtypes}
    tables = [cluster.embedding_column(ids[key], 3, dtype=dtype) for key, dtype in dtypes.items()]
    layer = columns.DenseFeatures(tables)
    layer({key: [1, 2, 3] for key in dtypes}).square().sum().backward()
    cluster.step()
    return contents(cluster)


def assorted():
    _frames.MAX_PAYLOAD = 20_000  # so that some payloads do not fit

    def run(shared_memory):
        def both(cluster):
            assert isinstance(cluster._engine.wire.transport, _frames.Frames) != shared_memory
            return uneven(cluster), traffic(cluster), threads(cluster), overlapped(cluster)

        first = on_trainers(2, both, shared_memory=shared_memory)
        return first, on_trainers(1, mixed_dtypes, shared_memory=shared_memory)

    return {"shared memory": run(True), "sockets": run(False)}


def fail_to_save_and_load(path, full_rank):
    """After each failure the ranks are in step, and nothing has been lost."""
    cluster = Cluster.from_process_group(2)
    if cluster.rank == full_rank:  # past this size, a write fails as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    if cluster.is_server:
        return cluster.serve()
    table = cluster.embedding("item", 4).table
    table.write(torch.arange(10), torch.ones(10, 4))
    cluster.save(path, "first")
    saved, files = contents(cluster), sorted(path.rglob("*"))

    table.write(torch.arange(10_000), torch.zeros(10_000, 4))
    with pytest.raises(OSError, match=r"too large.*\.safetensors"):
        cluster.save(path, torch.zeros(50_000) + cluster.rank)
    with pytest.raises(TypeError, match=r"extra\['f'\] is a type"):
        cluster.save(path, {"f": int if cluster.rank else 0})
    cluster.barrier()
    assert sorted(path.rglob("*")) == files
    live, last = contents(cluster), max(path.rglob("table*"))

    def flip():
        cluster.barrier()
        if cluster.rank == 0:
            last.write_bytes(last.read_bytes()[::-1])
        cluster.barrier()

    flip()
    with pytest.raises(CheckpointError, match=last.name):
        cluster.load(path)
    torch.testing.assert_close(contents(cluster), live, rtol=0, atol=0)
    flip()
    assert cluster.load(path) == "first"
    torch.testing.assert_close(contents(cluster), saved, rtol=0, atol=0)
    cluster.close()
    return "checked"


def threads(cluster):
    layer, ids = cluster.embedding("a", 4), torch.arange(20_000)
    expected = layer.table.read(ids)
    with ThreadPoolExecutor(4) as pool:
        rows = torch.cat(list(pool.map(layer, ids.split(1000))))
    return torch.equal(rows, expected) and torch.equal(layer.table.read(ids), expected)

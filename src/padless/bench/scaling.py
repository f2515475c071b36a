"""Time and peak memory of a training step as sequences grow, beside torch's packed run."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import torch

from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Call, Row, Settings, race
from padless.bench._workloads import Sequences
from padless.bench.recurrent import CELLS, random_batch, twins

BATCH, HIDDEN = 8, 128


def run(settings: Settings) -> Iterator[Row]:
    for cell, longest in product(CELLS, (200, 2000)):
        calls = {name: _step(name, cell, longest, settings) for name in ("padless", "packed")}
        ms = race(calls, settings)
        tokens = int(_workload(longest).lengths.sum())
        notes = {"tokens": str(tokens), "us a token": f"{ms['padless'] * 1e3 / tokens:.2f}"}
        for name in calls if settings.device.type == "cuda" or _STATUS.exists() else ():
            # A new process each time, as memory that an earlier step freed would hide this one's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(_peak_bytes, name, cell, longest, settings).result()
            notes[f"{name} peak MB"] = f"{peak / 2**20:.0f}"
        yield Row("Growth with length, training", f"{cell} up to {longest}", ms, None, notes)


_STATUS = Path("/proc/self/status")


def _workload(longest: int) -> Sequences:
    return Sequences("", torch.linspace(longest / 2, longest, BATCH).long(), HIDDEN, HIDDEN)


def _step(name: str, cell: str, longest: int, settings: Settings) -> Call:
    ours, theirs = twins(cell, HIDDEN, HIDDEN, settings)
    batch = random_batch(_workload(longest), settings)
    if name == "packed":
        return peers.packed(theirs, batch.unbind(), True)
    return peers.step(ours, lambda: [ours(batch)[0].values], [batch.values], True)


def _peak_bytes(name: str, cell: str, longest: int, settings: Settings) -> int:
    _step(name, cell, 2, settings)()  # loads the code
    call = _step(name, cell, longest, settings)
    if settings.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(settings.device)
        before = torch.cuda.memory_allocated(settings.device)
        call()
        return torch.cuda.max_memory_allocated(settings.device) - before
    before = _status("VmRSS")
    _STATUS.with_name("clear_refs").write_text("5")  # restarts the high-water mark
    call()
    return _status("VmHWM") - before


def _status(key: str) -> int:
    fields = dict(line.split(":", 1) for line in _STATUS.read_text().splitlines())
    return int(fields[key].split()[0]) * 1024

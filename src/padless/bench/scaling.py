"""Time and peak memory of a training step as sequences grow, beside torch's packed run."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Call, Row, Settings, race
from padless.bench._memory import peak_megabytes
from padless.bench._workloads import Sequences
from padless.bench.recurrent import CELLS, random_batch, twins

BATCH, HIDDEN = 8, 128


def run(settings: Settings) -> Iterator[Row]:
    for cell, longest in product(CELLS, (200, 2000)):
        calls = {name: _step(name, cell, longest, settings) for name in ("padless", "packed")}
        ms = race(calls, settings)
        tokens = int(_workload(longest).lengths.sum())
        notes = {"tokens": str(tokens), "us a token": f"{ms['padless'] * 1e3 / tokens:.2f}"}
        for name in calls:
            prepare = partial(_warm_step, name, cell, longest, settings)
            notes[f"{name} peak MB"] = peak_megabytes(prepare, settings.device)
        yield Row("Growth with length, training", f"{cell} up to {longest}", ms, None, notes)


def _workload(longest: int) -> Sequences:
    return Sequences("", torch.linspace(longest / 2, longest, BATCH).long(), HIDDEN, HIDDEN)


def _step(name: str, cell: str, longest: int, settings: Settings) -> Call:
    ours, theirs = twins(cell, HIDDEN, HIDDEN, settings)
    batch = random_batch(_workload(longest), settings)
    if name == "packed":
        return peers.packed(theirs, batch.unbind(), True)
    return peers.step(ours, lambda: [ours(batch)[0].values], [batch.values], True)


def _warm_step(name: str, cell: str, longest: int, settings: Settings) -> Call:
    _step(name, cell, 2, settings)()  # loads the code
    return _step(name, cell, longest, settings)

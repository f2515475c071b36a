"""Time and peak memory of a training step as sequences grow longer, and as batches grow."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Call, Row, Settings, race
from padless.bench._memory import peak_megabytes
from padless.bench._workloads import SEQUENCES, Sequences
from padless.bench.recurrent import CELLS, random_batch, twins

BATCH, HIDDEN = 8, 128
GROWTH = 10


def run(settings: Settings) -> Iterator[Row]:
    for cell, longest in product(CELLS, (200, 2000)):
        lengths = torch.linspace(longest / 2, longest, BATCH).long()
        workload = Sequences("", lengths, HIDDEN, HIDDEN)
        steps = {name: (name, cell, workload, settings) for name in ("padless", "packed")}
        ms = race({name: _step(*step) for name, step in steps.items()}, settings)
        tokens = int(lengths.sum())
        notes = {"tokens": str(tokens), "us a token": f"{ms['padless'] * 1e3 / tokens:.2f}"}
        for name, step in steps.items():
            notes[f"{name} peak MB"] = peak_megabytes(partial(_warm_step, *step), settings.device)
        yield Row("Growth with length, training", f"{cell} up to {longest}", ms, None, notes)
    for workload in settings.chosen(SEQUENCES):
        yield _more_sequences(workload, settings)


def _more_sequences(workload: Sequences, settings: Settings) -> Row:
    sizes = {
        "padless": workload,
        "more": replace(workload, lengths=workload.lengths.repeat(GROWTH)),
    }
    steps = {size: ("padless", "LSTM", each, settings) for size, each in sizes.items()}
    peaks = [peak_megabytes(partial(_warm_step, *s), settings.device) for s in steps.values()]
    ms = race({size: _step(*step) for size, step in steps.items()}, settings)
    more = ms.pop("more")
    notes = {
        f"{GROWTH}x the sequences": f"{more:.4g}",
        "ratio": f"{more / ms['padless']:.1f}",
        "peak MB": " / ".join(peaks),
    }
    return Row("Growth with the batch, LSTM training", workload.name, ms, None, notes)


def _step(name: str, cell: str, workload: Sequences, settings: Settings) -> Call:
    ours, theirs = twins(cell, workload.inputs, workload.hidden, settings)
    batch = random_batch(workload, settings)
    if name == "packed":
        return peers.packed(theirs, batch.unbind(), True)
    return peers.step(ours, lambda: [ours(batch)[0].values], [batch.values], True)


def _warm_step(name: str, cell: str, workload: Sequences, settings: Settings) -> Call:
    _step(name, cell, Sequences("", torch.tensor([2, 1]), 8, 8), settings)()  # loads the code
    return _step(name, cell, workload, settings)

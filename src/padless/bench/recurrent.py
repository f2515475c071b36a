"""One LSTM or GRU layer beside torch's, packed, padded and bucketed, and ONNX Runtime's.

Sorting, packing and padding are done before the clock starts, which favours the peers.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

import padless
from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Row, Settings, check_agreement, limit_ms, race
from padless.bench._workloads import SEQUENCES, Sequences

CELLS = ("LSTM", "GRU")


def run(settings: Settings) -> Iterator[Row]:
    for train, workload, cell in product((True, False), settings.chosen(SEQUENCES), CELLS):
        yield ragged_row(workload, cell, train, settings)


def twins(
    cell: str, inputs: int, hidden: int, settings: Settings, **options: int
) -> tuple[Any, Any]:
    """padless's module and torch's, with the same weights."""
    ours, theirs = (
        getattr(library.nn, cell)(
            inputs, hidden, device=settings.device, dtype=settings.dtype, **options
        )
        for library in (padless, torch)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def random_batch(workload: Sequences, settings: Settings) -> padless.Ragged:
    values = torch.randn(int(workload.lengths.sum()), workload.inputs, dtype=settings.dtype)
    return padless.Ragged.from_lengths(values, workload.lengths).to(settings.device)


def ragged_row(
    workload: Sequences,
    cell: str,
    train: bool,
    settings: Settings,
    title: str = "Recurrent layers",
    **options: int,
) -> Row:
    ours, theirs = twins(cell, workload.inputs, workload.hidden, settings, **options)
    batch = random_batch(workload, settings)
    rows: list[Tensor] = [row for row in batch.values.split(workload.lengths.tolist()) if len(row)]
    name = f"{workload.name} {cell}" + "".join(f" {key}={n}" for key, n in options.items())
    with torch.no_grad():
        expected = rnn.unpack_sequence(theirs(rnn.pack_sequence(rows, enforce_sorted=False))[0])
        check_agreement(name, ours(batch)[0].values, torch.cat(expected))

    on_cpu = settings.device.type == "cpu"
    buckets = {
        f"{count} buckets": peers.bucketed(theirs, rows, train, count)
        for count in (peers.BUCKET_COUNTS if on_cpu else ())
    }
    calls = {
        "packed": peers.packed(theirs, rows, train),
        "padded": peers.bucketed(theirs, rows, train, 1),
        **buckets,
    }
    notes = {}
    if not train and padless.backend(settings.device) != "torch":
        lengths = torch.tensor([len(row) for row in rows], dtype=torch.int32)
        feed = {"x": rnn.pad_sequence(rows), "lengths": lengths}
        notes = peers.add_onnx_runtime(calls, theirs, feed)
    call = peers.step(ours, lambda: [ours(batch)[0].values], [batch.values], train)
    ms = race({"padless": call, **calls}, settings)
    if buckets:
        ms["bucketed"] = min(ms.pop(name) for name in buckets)

    weights = sum(weight.numel() for weight in ours.parameters() if weight.dim() == 2)
    operations = (6 if train else 2) * weights * batch.values.shape[0]
    limit = limit_ms(operations, settings)
    return Row(f"{title}, {'training' if train else 'inference'}", name, ms, limit, notes)

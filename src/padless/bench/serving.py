"""Frozen LSTMs and GRUs, in float32 and int8, beside ONNX Runtime. Then layers that are not frozen.

Rows of equal length come as a tensor, with the state carried in. ONNX Runtime gets a ragged batch
sorted and padded, before the clock starts, in the number of length buckets at which it is fastest.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

import padless
from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Call, Row, Settings, check_agreement, race
from padless.bench._workloads import SEQUENCES, Sequences
from padless.bench.recurrent import CELLS, random_batch, twins

WORKLOADS = (
    Sequences("step", torch.tensor([1]), 64, 64),
    Sequences("user", torch.tensor([50]), 128, 128),
    Sequences("wide", torch.tensor([50]), 512, 512),
    Sequences("batch", torch.full((32,), 50), 256, 256),
    *SEQUENCES[:3],
)
PEER = "ONNX Runtime"
MOST_INT8_ERROR = 0.02


def run(settings: Settings) -> Iterator[Row]:
    has_kernel = settings.device.type == "cpu" and settings.dtype == torch.float32
    chosen = settings.chosen(WORKLOADS) if has_kernel else []
    for workload in chosen:
        yield from _frozen_rows(workload, settings)
    if not (settings.workloads and chosen):
        for steps, hidden, cell in product((50, 1), (64, 128, 256, 512), CELLS):
            yield _unfrozen_row(steps, hidden, cell, settings)


@torch.no_grad()
def _frozen_rows(workload: Sequences, settings: Settings) -> list[Row]:
    batch = random_batch(workload, settings)
    rows = [row for row in batch.values.split(workload.lengths.tolist()) if len(row)]
    padded, dense = rnn.pad_sequence(rows), bool(workload.lengths.min() == workload.lengths.max())
    lengths = torch.tensor([len(row) for row in rows], dtype=torch.int32)
    real = (torch.arange(len(padded)) < lengths[:, None])[..., None]
    h0, c0 = torch.randn(2, 1, len(rows), workload.hidden).tanh()

    calls: dict[str, Call] = {}
    errors = {}
    for cell, dtype in product(CELLS, (torch.float32, torch.int8)):
        name, int8 = f"{cell} {dtype}", dtype is torch.int8
        layer = twins(cell, workload.inputs, workload.hidden, settings)[1]
        state = None if not dense else (h0, c0) if cell == "LSTM" else h0
        expected = layer(padded, state)[0].transpose(0, 1).masked_select(real)
        calls[name] = call = partial(
            padless.freeze(layer, dtype), padded if dense else batch, state
        )
        output = call()[0]
        output = (output.transpose(0, 1) if dense else output.values).flatten()
        errors[name] = _error(output, expected)
        if not int8:
            check_agreement(name, output, expected)
        elif not errors[name] <= MOST_INT8_ERROR:
            raise RuntimeError(f"{name}: padless is off by {errors[name]:.1%} of the norm.")

        if peers.has_onnx_runtime() and (cell == "LSTM" or not int8):  # it has no int8 GRU
            feed = {"x": padded} | ({"h0": h0} if dense else {"lengths": lengths})
            feed |= {"c0": c0} if dense and cell == "LSTM" else {}
            on = peers.onnx_runtime(layer, feed, int8)
            theirs = torch.from_numpy(on(feed)()[0])[:, 0].transpose(0, 1).masked_select(real)
            errors[f"{PEER} {name}"] = _error(theirs, expected)
            calls[f"{PEER} {name}"] = on(feed) if dense else _fastest_buckets(on, rows, settings)
    ms = race(calls, settings)

    def row(table: str, label: str, name: str, **peer: float) -> Row:
        times, notes = {"padless": ms[name], **peer}, {}
        if "int8" in name:
            notes["error"] = f"{errors[name]:.2%}"
        if (key := f"{PEER} {name}") in ms:
            times[PEER] = ms[key]
            notes |= {"its error": f"{errors[key]:.2%}"} if notes else {}
        elif not peer:
            notes[PEER] = "skipped: not installed"
        return Row(f"{table}, on {'equal' if dense else 'ragged'} rows", label, times, None, notes)

    lstm, gru = (f"{cell} {torch.int8}" for cell in CELLS)
    return [
        *(row("Frozen in float32", f"{workload.name} {c}", f"{c} {torch.float32}") for c in CELLS),
        row("LSTM in int8", workload.name, lstm),
        row("GRU in int8", workload.name, gru, LSTM=ms[lstm]),
    ]


def _error(output: Tensor, expected: Tensor) -> float:
    return float((output - expected).norm() / expected.norm())


def _fastest_buckets(on: Any, rows: list[Tensor], settings: Settings) -> Call:
    def feed(group: list[Tensor]) -> dict[str, Tensor]:
        lengths = torch.tensor([len(row) for row in group], dtype=torch.int32)
        return {"x": rnn.pad_sequence(group), "lengths": lengths}

    def in_buckets(count: int) -> Call:
        groups = [on(feed(group)) for group in peers.by_length(rows, count)]
        return lambda: [group() for group in groups]

    calls = {str(count): in_buckets(count) for count in (1, *peers.BUCKET_COUNTS)}
    ms = race(calls, replace(settings, seconds=settings.seconds / 10))
    return calls[min(ms, key=ms.__getitem__)]


@torch.no_grad()
def _unfrozen_row(steps: int, hidden: int, cell: str, settings: Settings) -> Row:
    ours, theirs = twins(cell, hidden, hidden, settings)
    x, h0, c0 = (torch.randn(n, 1, hidden).to(ours.weight_ih_l0) for n in (steps, 1, 1))
    state, feed = (h0, c0) if cell == "LSTM" else h0, {"x": x, "h0": h0}
    check_agreement(cell, ours(x, state)[0], theirs(x, state)[0])

    calls: dict[str, Call] = {"padless": lambda: ours(x, state), "torch": lambda: theirs(x, state)}
    notes = peers.add_onnx_runtime(calls, theirs, feed | {"c0": c0} if cell == "LSTM" else feed)
    table = f"Serving one sequence of {steps} steps" if steps > 1 else "Serving one step"
    return Row(table, f"{cell} {hidden}", race(calls, settings), None, notes)

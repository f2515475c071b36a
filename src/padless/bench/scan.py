"""Cells written as a `step`, beside the packed loop that a careful user writes, in training.

The loop takes the input's product out, and its batch is packed before the clock starts.
"""

import functools
import time
from collections.abc import Callable, Iterator
from itertools import count, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

import padless
from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Call, Row, Settings, check_agreement, limit_ms, race
from padless.bench._memory import peak_megabytes
from padless.bench._workloads import SEQUENCES, Sequences, log_normal_lengths
from padless.bench.recurrent import ragged_row, random_batch

WORKLOADS = (*SEQUENCES[:2], Sequences("small", log_normal_lengths(128, 3.0, 1.0, 100), 36, 36))
GATES = {"layer-norm LSTM": 4, "attention-gated GRU": 3, "minGRU": 2}


def run(settings: Settings) -> Iterator[Row]:
    for workload, kind in product(settings.chosen(WORKLOADS), GATES):
        yield _cell_row(workload, kind, settings)
    for workload in settings.chosen(SEQUENCES):
        yield _lstm_row(workload, settings)
    for workload in settings.chosen(SEQUENCES):
        title = "Layers on scan"
        yield ragged_row(workload, "RNN", True, settings, title)
        yield ragged_row(workload, "LSTM", True, settings, title, proj_size=workload.hidden // 2)
    for kind in () if settings.workloads else GATES:
        yield _overhead_row(kind, settings)


class _Cell(nn.Module):
    """`inputs` needs no state, and `step` takes what it gives."""

    def __init__(self, kind: str, inputs: int, hidden: int) -> None:
        super().__init__()
        self.kind, self.hidden, rows = kind, hidden, GATES[kind] * hidden
        self.states = 2 if kind == "layer-norm LSTM" else 1
        self.w, self.b = (
            nn.Parameter(torch.randn(rows, *s) * inputs**-0.5) for s in ([inputs], [])
        )
        if kind != "minGRU":
            self.u = nn.Parameter(torch.randn(rows, hidden) * hidden**-0.5)
        if self.states == 2:
            self.of_x, self.of_h, self.of_c = (
                nn.Parameter(torch.ones(n)) for n in (rows, rows, hidden)
            )

    def inputs(self, x: Any) -> tuple[Any, ...]:
        if self.states == 2:
            return (layer_norm(linear(x, self.w), self.b.shape, self.of_x, self.b),)
        gates = linear(x, self.w, self.b)
        return (gates,) if self.kind == "minGRU" else (gates, x[..., :1].sigmoid())

    def step(self, state: list[Tensor], x: tuple[Tensor, ...]) -> tuple[list[Tensor], Tensor]:
        h = state[0]
        if self.states == 2:
            gates = x[0] + layer_norm(linear(h, self.u), x[0].shape[1:], self.of_h)
            i, f, g, o = gates.chunk(4, -1)
            c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            h = o.sigmoid() * layer_norm(c, (self.hidden,), self.of_c).tanh()
            return [h, c], h
        if self.kind == "minGRU":
            z, n = x[0].chunk(2, -1)
            h = torch.lerp(h, n, z.sigmoid())
        else:
            (xr, xz, xn), (hr, hz, hn) = x[0].chunk(3, -1), linear(h, self.u).chunk(3, -1)
            h = torch.lerp(h, (xn + (xr + hr).sigmoid() * hn).tanh(), x[1] * (xz + hz).sigmoid())
        return [h], h

    def zeros(self, rows: int) -> list[Tensor]:
        return [self.w.new_zeros(rows, self.hidden)] * self.states

    def whole_step(self, state: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor]:
        return self.step(state, self.inputs(x))

    def loop(self, x: Tensor, sizes: list[int]) -> Tensor:
        state, ys = self.zeros(sizes[0]), []
        for now in zip(*(part.split(sizes) for part in self.inputs(x)), strict=True):
            state, y = self.step([part[: len(now[0])] for part in state], now)
            ys.append(y)
        return torch.cat(ys)


def _cell_row(workload: Sequences, kind: str, settings: Settings) -> Row:
    batch = random_batch(workload, settings)
    batch = batch[batch.lengths > 0]
    cell, packed = _Cell(kind, workload.inputs, workload.hidden).to(batch.values), batch.to_packed()
    init, sizes = cell.zeros(len(batch)), packed.batch_sizes.tolist()

    def fused() -> list[Tensor]:
        return [padless.scan(cell.whole_step, init, batch)[1].values]

    def outside() -> list[Tensor]:
        xs = tuple(map(batch.with_values, cell.inputs(batch.values)))
        return [padless.scan(cell.step, init, xs)[1].values]

    with torch.no_grad():
        # Over many steps a layer-norm LSTM magnifies any rounding, so the first few are compared.
        ours, first = batch.with_values(fused()[0]).to_packed().data, sum(sizes[:8])
        check_agreement(kind, ours[:first], cell.loop(packed.data, sizes)[:first])
    calls = {
        "padless": peers.step(cell, fused, [batch.values], True),
        "outside": peers.step(cell, outside, [batch.values], True),
        "packed loop": peers.step(
            cell, lambda: [cell.loop(packed.data, sizes)], [packed.data], True
        ),
    }
    ms = race(calls, settings)
    notes = {"with the input's product outside": f"{ms['packed loop'] / ms.pop('outside'):.2f}x"}
    weights = sum(w.numel() for w in cell.parameters() if w.dim() == 2)
    limit = limit_ms(6 * weights * len(batch.values), settings)
    return Row("Cells as a step, training", f"{workload.name} {kind}", ms, limit, notes)


def _lstm_call(workload: Sequences, settings: Settings, as_step: bool) -> Call:
    batch, sizes = random_batch(workload, settings), (workload.inputs, workload.hidden)
    if not as_step:
        layer = padless.nn.LSTM(*sizes).to(batch.values)
        return peers.step(layer, lambda: [layer(batch)[0].values], [batch.values], True)
    cell, zeros = nn.LSTMCell(*sizes).to(batch.values), batch.values.new_zeros(len(batch), sizes[1])

    def step(state: Any, x: Tensor) -> tuple[Any, Tensor]:
        state = cell(x, state)
        return state, state[0]

    def scanned() -> list[Tensor]:
        return [padless.scan(step, (zeros, zeros), batch)[1].values]

    return peers.step(cell, scanned, [batch.values], True)


def _lstm_row(workload: Sequences, settings: Settings) -> Row:
    makers: dict[str, Callable[[], Call]] = {
        name: functools.partial(_lstm_call, workload, settings, name == "padless")
        for name in ("padless", "padless.nn.LSTM")
    }
    ms = race({name: make() for name, make in makers.items()}, settings)
    notes = {f"MB, {name}": peak_megabytes(make, settings.device) for name, make in makers.items()}
    return Row("LSTMCell as a step, training", workload.name, ms, None, notes)


def _overhead_row(kind: str, settings: Settings, widths: Iterator[int] = count(3)) -> Row:  # noqa: B008
    """One item, at a width that no earlier call has used."""
    batch = random_batch(Sequences("", torch.ones(1, dtype=torch.int64), next(widths), 4), settings)
    cell = _Cell(kind, batch.values.shape[1], batch.values.shape[1]).to(batch.values)
    call = functools.partial(padless.scan, cell.whole_step, cell.zeros(1), batch)
    start = time.perf_counter()
    call()[1].values.sum().backward()
    notes = {"first use, with backward": f"{(time.perf_counter() - start) * 1e3:.1f} ms"}
    return Row("Overhead of a scan, forward", kind, race({"padless": call}, settings), None, notes)

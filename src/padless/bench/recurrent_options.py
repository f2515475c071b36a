"""What each cell option costs in training, over the plain cell and beside a loop in Python."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import padless
from padless.bench._harness import Row, Settings, check_agreement, race
from padless.bench._recurrent_peers import step
from padless.bench._workloads import SEQUENCES, Sequences
from padless.bench.recurrent import random_batch

# The cell, and the keywords of its constructor or of its call.
OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("LSTM", {"peephole": True}),
    ("LSTM", {"cell_clip": 3.0}),
    ("LSTM", {"forget_bias": 1.0}),
    ("LSTM", {"recurrent_dropout": 0.2}),
    ("LSTM", {"resets": True}),
    ("LSTM", {"return_cells": True}),
    ("GRU", {"reset_after": False}),
]


def run(settings: Settings) -> Iterator[Row]:
    for workload in settings.chosen(SEQUENCES) if settings.workloads else SEQUENCES[:1]:
        for cell, option in OPTIONS:
            yield _row(workload, cell, option, settings)


def _row(workload: Sequences, cell: str, option: dict[str, Any], settings: Settings) -> Row:
    ((name, value),) = option.items()
    batch = random_batch(workload, settings)
    flags = batch.with_values(torch.rand(len(batch.values), device=settings.device) < 0.05)
    keywords = {"resets": {"resets": flags}, "return_cells": option}.get(name, {})
    plain, module = (
        getattr(padless.nn, cell)(workload.inputs, workload.hidden, **options).to(batch.values)
        for options in ({}, {} if keywords else option)
    )

    def fused() -> list[Tensor]:
        output, _, *cells = module(batch, **keywords)
        return [part.values for part in (output, *cells)]

    filled = batch.lengths > 0
    packed = batch[filled].to_packed()
    resets = flags[filled].to_packed().data if name == "resets" else None

    def loop() -> list[Tensor]:
        parts = _loop(module, packed.data, packed.batch_sizes.tolist(), resets)
        return parts if name == "return_cells" else parts[:1]

    with torch.no_grad():
        module.eval()
        check_agreement(name, batch.with_values(fused()[0])[filled].to_packed().data, loop()[0])
        module.train()
    calls = {
        "padless": step(module, fused, [batch.values], True),
        "Python loop": step(module, loop, [packed.data], True),
        "plain": step(plain, lambda: [plain(batch)[0].values], [batch.values], True),
    }
    ms = race(calls, settings)
    notes = {"over the plain cell": f"{ms['padless'] / ms.pop('plain') - 1:+.0%}"}
    return Row(
        f"Cell options, training on {workload.name}", f"{cell} {name}={value}", ms, None, notes
    )


def _loop(m: Any, x: Tensor, sizes: list[int], resets: Tensor | None) -> list[Tensor]:
    """What a careful user writes: one input product, then only the sequences still running."""
    h = c = x.new_zeros(sizes[0], m.hidden_size)
    mask = torch.dropout(h + 1, m.recurrent_dropout, m.training) if m.recurrent_dropout else None
    flags = None if resets is None else resets[:, None].split(sizes)
    outputs, cells = [], []
    for t, z in enumerate(linear(x, m.weight_ih_l0, m.bias_ih_l0 + m.bias_hh_l0).split(sizes)):
        h, c = h[: len(z)], c[: len(z)]
        if flags is not None:
            h, c = h.masked_fill(flags[t], 0), c.masked_fill(flags[t], 0)
        if m.mode == "GRU":
            z_ru, z_n = z.split(2 * m.hidden_size, dim=1)
            w_ru, w_n = m.weight_hh_l0.split(2 * m.hidden_size)
            r, u = (z_ru + linear(h, w_ru)).sigmoid().chunk(2, dim=1)
            h = torch.lerp((z_n + linear(r * h, w_n)).tanh(), h, u)
        else:
            seen = h if mask is None else h * mask[: len(z)]
            h, c = _lstm_step(m, z + linear(seen, m.weight_hh_l0), c)
        outputs.append(h)
        cells.append(c)
    return [torch.cat(outputs), torch.cat(cells)]


def _lstm_step(m: Any, z: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = z.chunk(4, dim=1)
    if m.peephole:
        i, f = i + m.weight_peephole_l0[0] * c, f + m.weight_peephole_l0[1] * c
    c = (f + m.forget_bias if m.forget_bias else f).sigmoid() * c + i.sigmoid() * g.tanh()
    if m.cell_clip:
        c = c.clamp(-m.cell_clip, m.cell_clip)
    if m.peephole:
        o = o + m.weight_peephole_l0[2] * c
    return o.sigmoid() * c.tanh(), c

"""The `torch` back end, which serves other devices, beside torch's own layers on this one.

A plain call is timed against the same call of torch's layer. A Ragged is timed against the best of
packed, padded and bucketed torch, whose batches are prepared before the clock starts.
"""

import os
from collections.abc import Iterator
from itertools import product
from typing import Any
from unittest import mock

import torch

from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Call, Row, Settings, race
from padless.bench._workloads import SEQUENCES
from padless.bench.recurrent import CELLS, ragged_row, twins

# The shape of the input: steps, batch and features, or a cell's batch and features.
PLAIN: list[tuple[str, tuple[int, ...]]]
PLAIN = list(product(CELLS, ((1, 1, 64), (100, 4, 8), (50, 32, 128))))
PLAIN += [(f"{cell}Cell", (32, 64)) for cell in CELLS]


def run(settings: Settings) -> Iterator[Row]:
    with mock.patch.dict(os.environ, PADLESS_BACKEND="torch"):
        rows = [
            _plain_row(cell, shape, train, settings)
            for train, (cell, shape) in product((True, False), PLAIN)
            if not settings.workloads or "plain" in settings.workloads
        ]
        rows += [
            ragged_row(workload, cell, train, settings, title="The torch back end on a Ragged")
            for train, workload, cell in product((True, False), settings.chosen(SEQUENCES), CELLS)
        ]
    yield from rows


def _plain_row(cell: str, shape: tuple[int, ...], train: bool, settings: Settings) -> Row:
    x = torch.randn(shape, device=settings.device, dtype=settings.dtype)

    def call(layer: Any) -> Call:
        def outputs() -> list[torch.Tensor]:
            found = layer(x)
            return [found[0] if isinstance(found, tuple) else found]

        return peers.step(layer, outputs, [x], train)

    ours, theirs = twins(cell, shape[-1], shape[-1], settings)
    ms = race({"padless": call(ours), "torch": call(theirs)}, settings)
    table = f"The torch back end on a plain call, {'training' if train else 'inference'}"
    return Row(table, f"{cell} {list(shape)}", ms)

"""Batch 1 without autograd: a whole sequence, and one step with the state carried in."""

from collections.abc import Iterator
from itertools import product

import torch

from padless.bench import _recurrent_peers as peers
from padless.bench._harness import Call, Row, Settings, check_agreement, race
from padless.bench.recurrent import CELLS, twins


def run(settings: Settings) -> Iterator[Row]:
    for steps, hidden, cell in product((50, 1), (64, 128, 256, 512), CELLS):
        yield _row(steps, hidden, cell, settings)


@torch.no_grad()
def _row(steps: int, hidden: int, cell: str, settings: Settings) -> Row:
    ours, theirs = twins(cell, hidden, hidden, settings)
    x, h0, c0 = (torch.randn(n, 1, hidden).to(ours.weight_ih_l0) for n in (steps, 1, 1))
    state, feed = (h0, c0) if cell == "LSTM" else h0, {"x": x, "h0": h0}
    check_agreement(cell, ours(x, state)[0], theirs(x, state)[0])

    calls: dict[str, Call] = {"padless": lambda: ours(x, state), "torch": lambda: theirs(x, state)}
    notes = peers.add_onnx_runtime(calls, theirs, feed | {"c0": c0} if cell == "LSTM" else feed)
    table = f"Serving one sequence of {steps} steps" if steps > 1 else "Serving one step"
    return Row(table, f"{cell} {hidden}", race(calls, settings), None, notes)

"""Softmax and cumsum along rows, beside padded torch. The limit is a plain copy of the values."""

from collections.abc import Iterator
from itertools import product

import torch

from padless import Ragged
from padless.bench._harness import Row, Settings, check_agreement, race

ITEMS = 2**20


def run(settings: Settings) -> Iterator[Row]:
    for function, kind, width in product(("softmax", "cumsum"), ("short", "long"), (1, 16)):
        yield _row(function, kind, width, settings)


def _row(function: str, kind: str, width: int, settings: Settings) -> Row:
    lengths = torch.randint(21, (ITEMS // 10,)) if kind == "short" else torch.tensor([ITEMS])
    values = torch.randn(int(lengths.sum()), width, dtype=settings.dtype).squeeze(1)
    x = Ragged.from_lengths(values, lengths).to(settings.device)
    padded = x.to_padded(-torch.inf if function == "softmax" else 0)
    ours, theirs = getattr(x, function), getattr(padded, function)
    exact = getattr(padded.double(), function)(1)
    check_agreement(function, ours(1).values, Ragged.from_padded(exact, lengths).values)
    calls = {"padless": lambda: ours(1), "padded torch": lambda: theirs(1), "copy": x.values.clone}
    ms = race(calls, settings)
    limit = ms.pop("copy")
    rows = "rows of 0 to 20" if kind == "short" else "one row"
    notes = {"copies": f"{ms['padless'] / limit:.1f}"}
    return Row("Functions along rows", f"{function}, {rows}, width {width}", ms, limit, notes)

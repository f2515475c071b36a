"""dropout_add beside eager torch. The limit is a plain add, which moves the same bytes."""

from collections.abc import Iterator

import torch
from torch.nn import functional

import padless
from padless.bench._harness import Row, Settings, check_agreement, race

P = 0.1


def run(settings: Settings) -> Iterator[Row]:
    for power in (20, 27) if settings.device.type == "cuda" else (20, 24):
        yield _row(power, settings)


def _row(power: int, settings: Settings) -> Row:
    x, y = torch.randn(2, 2**power, device=settings.device, dtype=settings.dtype)
    out = padless.dropout_add(x, y, P)
    check_agreement("dropout_add", out, torch.where(out == y, y, x / (1 - P) + y))
    calls = {
        "padless": lambda: padless.dropout_add(x, y, P),
        "eager torch": lambda: functional.dropout(x, P) + y,
        "add": lambda: x + y,
    }
    ms = race(calls, settings)
    limit = ms.pop("add")
    return Row("dropout_add, forward", f"2^{power} elements", ms, limit)

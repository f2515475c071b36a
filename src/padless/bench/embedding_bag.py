"""The forward pass of embedding_bag beside torch's."""

from collections.abc import Iterator
from functools import partial

import torch

from padless.bench._bags import Lookups
from padless.bench._harness import Row, Settings, check_agreement, race
from padless.bench._workloads import BAGS, Bags

TINY = Bags("tiny", torch.tensor([3, 1]), 100, 16)  # all overhead
PADDING = 0  # the most common id


def run(settings: Settings) -> Iterator[Row]:
    for workload in settings.chosen(BAGS):
        yield from _rows(workload, settings)
    for workload in settings.chosen([TINY]):
        lookups = Lookups.of(workload, settings)
        ms = race({"padless": lookups.in_padless, "torch": lookups.in_torch}, settings)
        yield Row("embedding_bag, the cost of a call", workload.name, ms)


def _rows(workload: Bags, settings: Settings) -> Iterator[Row]:
    lookups = Lookups.of(workload, settings)
    for mode in ("sum", "mean", "max"):
        calls = {
            "padless": partial(lookups.in_padless, mode),
            "torch": partial(lookups.in_torch, mode),
            "padless, padded": partial(lookups.in_padless, mode, PADDING),
            "torch, padded": partial(lookups.in_torch, mode, PADDING),
        }
        for suffix in ("", ", padded"):
            check_agreement(workload.name, calls[f"padless{suffix}"](), calls[f"torch{suffix}"]())
        ms = race(calls, settings)
        padded = f"{ms.pop('padless, padded'):.3g} / {ms.pop('torch, padded'):.3g}"
        notes = {"with padding_idx: padless / torch": padded}
        yield Row(f"embedding_bag, forward, {mode}", workload.name, ms, notes=notes)

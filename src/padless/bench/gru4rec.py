"""A whole training step of GRU4Rec beside the best forms of it in plain PyTorch."""

from collections.abc import Iterator
from typing import Any

from torch import nn

import padless
from padless.bench._harness import Row, Settings
from padless.bench._next_item import HISTORIES, WIDTH, Histories, step_row

DROPOUT = 0.2


class GRU4Rec(nn.Module):
    def __init__(self, library: Any, workload: Histories) -> None:
        super().__init__()
        self.items = library.nn.Embedding(workload.items, WIDTH)
        self.gru = library.nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, ids: Any) -> Any:
        x = self.items(ids)
        h = self.gru(x)[0]
        if isinstance(ids, padless.Ragged):
            return padless.dropout_add(h, x, DROPOUT, self.training)
        return nn.functional.dropout(h, DROPOUT, self.training) + x


def run(settings: Settings) -> Iterator[Row]:
    for workload in settings.chosen(HISTORIES):
        yield step_row("A training step of GRU4Rec", GRU4Rec, workload, settings)

"""The tables and ids of a workload, and its lookup in padless and in torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import padless
from padless.bench._harness import Settings
from padless.bench._workloads import Bags, zipf_ids
from padless.ops.tables import Mode


@dataclass(frozen=True)
class Lookups:
    ids: list[padless.Ragged]
    tables: list[Tensor]

    @staticmethod
    def of(workload: Bags, settings: Settings, spread: int = 1) -> "Lookups":
        ids = [
            zipf_ids(int(workload.lengths.sum()), workload.rows, seed).to(settings.device) * spread
            for seed in range(workload.tables)
        ]
        shape = workload.rows * spread, workload.dim
        return Lookups(
            [padless.Ragged.from_lengths(values, workload.lengths) for values in ids],
            [torch.rand(shape, device=settings.device, dtype=settings.dtype) for _ in ids],
        )

    def trainable(self) -> "Lookups":
        """New parameters over the same memory, so that each contender has its own gradients."""
        return Lookups(self.ids, [table.detach().requires_grad_() for table in self.tables])

    def in_padless(self, mode: Mode = "sum", padding_idx: int | None = None) -> Tensor:
        ids, tables = self.ids, self.tables
        if len(tables) > 1:
            return padless.embedding_bags(ids, tables, mode, padding_idx=padding_idx, sparse=True)
        return padless.embedding_bag(ids[0], tables[0], mode, padding_idx=padding_idx, sparse=True)

    def in_torch(self, mode: str = "sum", padding_idx: int | None = None) -> Tensor:
        parts = [
            functional.embedding_bag(
                ids.values,
                table,
                ids.offsets,
                mode=mode,
                sparse=mode != "max",
                include_last_offset=True,
                padding_idx=padding_idx,
            )
            for ids, table in zip(self.ids, self.tables, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

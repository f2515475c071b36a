"""Drop-in embedding layers. They hold only torch's attributes, so `accelerate` can swap a class."""

from typing import Any

import torch
from torch import Tensor, nn

from padless._core.checks import as_integers
from padless._core.memory import prefer_huge_pages
from padless.nn._module import Module
from padless.ops.embedding import look_up_bags, look_up_each
from padless.ops.segments import checked_offsets
from padless.ops.tables import checked_ids, renormalize_rows
from padless.ragged import Ragged


class Embedding(Module, nn.Embedding):
    """`torch.nn.Embedding`, with the same arguments and state dict, that also takes a Ragged.

    As in torch, `max_norm` rewrites the rows that are looked up.

    Example:
        >>> layer = Embedding.from_pretrained(torch.tensor([[1.0], [10.0]]))
        >>> layer(Ragged.from_list([[1, 0], [1]])).tolist()
        [[[10.0], [1.0]], [[10.0]]]
    """

    def reset_parameters(self) -> None:
        prefer_huge_pages(self.weight)
        super().reset_parameters()

    def forward(self, input: Any) -> Any:
        if isinstance(input, Tensor) and input.is_nested:
            if input.layout != torch.jagged:
                return torch.nested.as_nested_tensor([self.forward(row) for row in input.unbind()])
            rows = self.forward(input.values())
            jagged: Any = input
            return torch.nested.nested_tensor_from_jagged(rows, jagged.offsets(), jagged.lengths())
        if self.max_norm is not None:
            _renormalize("Embedding", self, input)
        return look_up_each(
            "Embedding", input, self.weight, self.padding_idx, self.sparse, self.scale_grad_by_freq
        )


class EmbeddingBag(Module, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with the same arguments and state dict, that also takes a Ragged.

    It has every mode of `padless.embedding_bag`, and takes weights with mean and sqrtn too. As in
    torch, `max_norm` rewrites the rows that are looked up.

    Example:
        >>> layer = EmbeddingBag.from_pretrained(torch.tensor([[1.0], [10.0]]), mode="sum")
        >>> layer(Ragged.from_list([[1, 0], []])).tolist()
        [[11.0], [0.0]]
    """

    def reset_parameters(self) -> None:
        prefer_huge_pages(self.weight)
        super().reset_parameters()

    def forward(
        self,
        input: Ragged | Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Ragged | Tensor | None = None,
    ) -> Any:
        ids, weights = _as_ragged(input), _as_ragged(per_sample_weights)
        if isinstance(ids, Tensor) and ids.dim() == 1:
            ids = self._split(ids, offsets)
        elif offsets is not None:
            raise ValueError(
                "EmbeddingBag: offsets must be None unless input is one-dimensional. Pass "
                "per_sample_weights by name."
            )
        if self.max_norm is not None:
            _renormalize("EmbeddingBag", self, ids)
        return look_up_bags(
            "EmbeddingBag",
            ids,
            self.weight,
            self.mode,
            weights,
            self.padding_idx,
            None,
            self.sparse,
            self.scale_grad_by_freq,
        )

    def _split(self, ids: Tensor, offsets: Tensor | None) -> Ragged:
        op = "EmbeddingBag"
        if offsets is None:
            raise ValueError(f"{op}: one-dimensional input needs offsets, got None.")
        offsets = as_integers(op, "offsets", offsets).to(ids.device)
        if not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        elif offsets.shape[0] == 0:
            checked_offsets(op, offsets, ids.shape[0])
        return Ragged._trusted(ids, offsets)  # the kernel checks the offsets


def _as_ragged(batch: Any) -> Any:
    return Ragged.from_nested(batch) if isinstance(batch, Tensor) and batch.is_nested else batch


def _renormalize(op: str, layer: Any, batch: Ragged | Tensor) -> None:
    ids = batch.flat_values if isinstance(batch, Ragged) else batch
    ids = checked_ids(op, ids, layer.weight)
    renormalize_rows(op, layer.weight.detach(), ids, float(layer.max_norm), float(layer.norm_type))

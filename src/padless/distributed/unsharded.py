"""For padless.compat: layers that are built with no cluster, and sharded later."""

from typing import Any

import torch
from torch import nn

import padless.nn
from padless.distributed import _initializers, _layers
from padless.distributed._frozen import FrozenTable
from padless.distributed._layers import as_batch

__all__ = ["as_batch", "has_no_rows", "unsharded_layer"]


def unsharded_layer(
    op: str, rows: int | None, dim: int, mode: str | None, padding_idx: int | None, initializer: Any
) -> nn.Module:
    """A layer that `shard_embeddings` always moves, under the name of the module that holds it.

    With `rows` it is an ordinary layer until then. Without, every id reads its initial row.
    """
    dtype = torch.get_default_dtype()
    values = _initializers.decode(_initializers.encode(op, initializer, dim, dtype), dim, dtype)
    assert values is not None
    values = values.to(torch.get_default_device())
    layer: Any
    if rows is None:
        ids = torch.tensor([] if padding_idx is None else [padding_idx], dtype=torch.int64)
        seed = int(torch.randint(2**48, (), device="cpu"))
        table = FrozenTable("", ids, torch.zeros(ids.shape[0], dim), seed, 0.0, values)
        kind = _layers.FrozenEmbedding if mode is None else _layers.FrozenEmbeddingBag
        layer = kind(table, dtype, padding_idx, None)
    else:
        choices = values.expand(dim, -1).T.to(dtype)
        weight = choices.gather(0, torch.randint(choices.shape[0], (rows, dim)))
        if padding_idx is not None:
            weight[padding_idx] = 0
        native: Any = padless.nn.Embedding if mode is None else padless.nn.EmbeddingBag
        layer = native.from_pretrained(weight, freeze=False, padding_idx=padding_idx)
    if mode is not None:
        layer.mode = mode
    layer._table_options = {"initializer": initializer}
    return layer


def has_no_rows(layer: Any) -> bool:
    """Whether it is a growing layer that has never been sharded, and so cannot learn."""
    return isinstance(getattr(layer, "table", None), FrozenTable) and not layer.table.name

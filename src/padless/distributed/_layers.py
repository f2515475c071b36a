"""Embedding layers over a sharded table, and over one that has been frozen for serving."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from padless import _torch
from padless.distributed._fetch import Fetched, Table, Wanted, fetch, untraced
from padless.distributed._table import ShardedTable
from padless.nn import EmbeddingBag
from padless.ops.embedding import look_up_bags, look_up_each
from padless.ragged import Ragged


class TableLayer(nn.Module):
    """The base of these layers. It has torch's attributes, so a layer can change class in place."""

    table: Table
    trainable = True
    num_embeddings: int | None = None
    scale_grad_by_freq = False
    _native: type[nn.Module] | None = None  # the class that it replaced

    def __init__(
        self, table: Table, dtype: torch.dtype, padding_idx: int | None, max_norm: float | None
    ) -> None:
        super().__init__()
        self.table, self.embedding_dim = table, table.dim
        self.padding_idx, self.max_norm = padding_idx, max_norm
        self._like = torch.empty(0, dtype=dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # It follows `.to` as a buffer would, but DDP does not broadcast it at every step.
        self._like = fn(self._like)
        return super()._apply(fn, recurse)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Set `trainable`, since there is no parameter to freeze."""
        self.trainable = requires_grad
        return self

    def _wanted(self, input: Any) -> Wanted:
        op, limit = self._op, self.num_embeddings
        return Wanted(op, self.table, as_batch(op, input), self.trainable, limit, self.padding_idx)

    def _fetch(self, ids: Any) -> Fetched:
        return fetch([self._wanted(ids)], self.training, self._like.dtype)[0]

    @property
    def _op(self) -> str:
        return f"{self.__class__.__name__}({self.table.name!r})"

    def extra_repr(self) -> str:
        options = {name: getattr(self, name, None) for name in ("mode", "padding_idx", "max_norm")}
        given = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return ", ".join([repr(self.table.name), f"dim={self.table.dim}", *given])


class EachLayer(TableLayer):
    def forward(self, input: Any) -> Any:
        """The row of each id, in a Ragged or a tensor like `input`. A sparse one gives a Ragged."""
        if isinstance(input, Tensor) and input.is_nested:
            return self.forward(Ragged.from_nested(input)).to_nested()
        rows, ids, padding = self._fetch(input)
        if self.max_norm is not None:
            norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
            long = norms > self.max_norm
            rows = rows * torch.where(long, self.max_norm / torch.where(long, norms, 1), 1)
        sparse = self.max_norm is None  # the gradient of that scaling must be dense
        return look_up_each(self._op, ids, rows, padding, sparse, self.scale_grad_by_freq)


class BagLayer(TableLayer):
    mode = "mean"
    include_last_offset = False
    _split: Any = EmbeddingBag._split

    def forward(
        self,
        input: Ragged | Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Ragged | Tensor | None = None,
        *,
        weights: Ragged | Tensor | None = None,
    ) -> Any:
        """A vector for each bag. `weights` is another name for `per_sample_weights`."""
        op, bags = self._op, as_batch(self._op, input)
        if weights is not None and per_sample_weights is not None:
            raise TypeError(f"{op}: pass weights or per_sample_weights, not both.")
        weights = per_sample_weights if weights is None else weights
        if _is_sparse(weights) and not (
            _is_sparse(input) and torch.equal(_entries(op, input)[0], _entries(op, weights)[0])
        ):
            raise ValueError(f"{op}: sparse weights must have the indices of sparse ids.")
        weights = as_batch(op, weights)
        if isinstance(bags, Tensor) and bags.dim() == 1:
            bags = self._split(bags, offsets)
        elif offsets is not None:
            raise ValueError(
                f"{op}: offsets must be None unless input is one-dimensional. Pass weights by name."
            )
        rows, ids, padding = self._fetch(bags)
        return look_up_bags(
            op, ids, rows, self.mode, weights, padding, self.max_norm, True, self.scale_grad_by_freq
        )


def as_batch(op: str, batch: Any) -> Any:
    """A nested or sparse tensor as a Ragged, and anything else as it is."""
    if _is_sparse(batch):
        (rows, _), values = _entries(op, batch)
        return Ragged.from_lengths(values, rows.bincount(minlength=batch.shape[0]))
    return Ragged.from_nested(batch) if isinstance(batch, Tensor) and batch.is_nested else batch


def _is_sparse(batch: Any) -> bool:
    return isinstance(batch, Tensor) and batch.layout != torch.strided and not batch.is_nested


def _entries(op: str, batch: Any) -> tuple[Tensor, Tensor]:
    """The `[2, N]` indices and the values that a sparse matrix stores, zeros included, in order."""
    if batch.dim() != 2 or batch.dense_dim():
        raise ValueError(f"{op}: a sparse tensor must have shape [B, L], got {list(batch.shape)}.")
    batch = batch if batch.is_sparse else batch.to_sparse_coo()
    indices = _torch.sparse_indices(batch)
    if ((indices < 0) | (indices >= indices.new_tensor(batch.shape)[:, None])).any():
        raise ValueError(f"{op}: a sparse tensor has an index outside its {list(batch.shape)}.")
    if batch.requires_grad or batch.is_coalesced():
        return (batch := batch.coalesce()).indices(), batch.values()
    # Coalescing would add up the ids that share an index.
    order = indices[1].argsort(stable=True)
    order = order[indices[0][order].argsort(stable=True)]
    return indices[:, order], _torch.sparse_values(batch)[order]


class ShardedEmbedding(EachLayer):
    """A row for each id, from a sharded table. `Cluster.embedding` makes one.

    Attributes:
        table: Its `ShardedTable`.
        trainable: Whether the table learns from this layer's lookups.
    """

    table: ShardedTable
    forward = untraced(EachLayer.forward)


class ShardedEmbeddingBag(BagLayer):
    """A pooled vector for each bag of ids, from a sharded table. `Cluster.embedding_bag` makes one.

    It is called as `padless.nn.EmbeddingBag` is, and has the attributes of `ShardedEmbedding`.
    """

    table: ShardedTable
    forward = untraced(BagLayer.forward)


class FrozenEmbedding(EachLayer):
    """What `to_local` makes of a `ShardedEmbedding` that grows. Its `table` is a `FrozenTable`."""


class FrozenEmbeddingBag(BagLayer):
    """What `to_local` makes of a `ShardedEmbeddingBag` that grows."""

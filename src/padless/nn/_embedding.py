"""Drop-in embedding layers. They hold only torch's attributes, so `accelerate` can swap a class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from padless import _torch
from padless._core.checks import as_integers, check_storage
from padless._core.dtypes import FLOAT_DTYPES
from padless._core.memory import prefer_huge_pages
from padless.nn._module import ORIGINAL, Module, is_frozen
from padless.ops.embedding import look_up_bags, look_up_each
from padless.ops.segments import checked_offsets
from padless.ops.tables import (
    OTHER_INTEGERS,
    Int8Table,
    checked_ids,
    gather_rows,
    padding_row,
    renormalize_rows,
    try_bags_on_cpu,
    try_embedding,
    try_embedding_bag,
    try_sparse_bags,
    try_torchs_embedding,
)
from padless.ragged import Ragged, in_outer_rows, innermost, with_same_rows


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

    def forward(self, input: Tensor) -> Tensor:
        # TorchScript compiles neither a Ragged in the signature nor the branch that it skips.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            # torch's own forward is about a microsecond of Python, and this has no more to spend.
            if self.max_norm is None:
                table, out = _torch.own_parameters(self).get("weight"), None
                padding, sparse, counted = self.padding_idx, self.sparse, self.scale_grad_by_freq
                if ORIGINAL in self.__dict__:  # swapped by `accelerate`
                    out = try_torchs_embedding(input, table, padding, sparse, counted)
                if out is None:
                    out = try_embedding("Embedding", input, table, padding, sparse, counted)
                if out is not None:
                    return out
            return _embed(self, input, _weight_of(self))
        else:
            return functional.embedding(
                input,
                self.weight,
                self.padding_idx,
                self.max_norm,
                self.norm_type,
                self.scale_grad_by_freq,
                self.sparse,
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
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return _pool_bags(self, input, _weight_of(self), offsets, per_sample_weights)
        else:
            return functional.embedding_bag(
                input,
                self.weight,
                offsets,
                self.max_norm,
                self.norm_type,
                self.scale_grad_by_freq,
                self.mode,
                self.sparse,
                per_sample_weights,
                self.include_last_offset,
                self.padding_idx,
            )

    def _split(self, ids: Tensor, offsets: Tensor | None) -> Ragged:
        op = "EmbeddingBag"
        if offsets is None:
            raise ValueError(f"{op}: one-dimensional input needs offsets, got None.")
        if isinstance(offsets, Tensor):
            check_storage(op, "offsets", offsets)
        offsets = as_integers(op, "offsets", offsets)
        if not (offsets.is_cpu and ids.is_cpu):
            offsets = offsets.to(ids.device)
        if not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        elif offsets.shape[0] == 0:
            checked_offsets(op, offsets, ids.shape[0])
        return Ragged._trusted(ids, offsets)  # the kernel checks the offsets


def _weight_of(layer: Any) -> Tensor:
    """`layer.weight` costs a tenth of a small lookup. Parametrized weights are not found here."""
    weight = _torch.own_parameters(layer).get("weight")
    return layer.weight if weight is None else weight


def _embed(layer: Embedding, ids: Any, table: Tensor) -> Any:
    op, options = "Embedding", (layer.padding_idx, layer.sparse, layer.scale_grad_by_freq)
    if isinstance(ids, Ragged):
        return ids.with_values(_embed(layer, ids.values, table))
    if isinstance(ids, Tensor) and ids.is_nested:
        # torch's own code for these has no backward pass, or no max_norm.
        if ids.layout != torch.jagged:
            return torch.nested.as_nested_tensor(
                [_embed(layer, row, table) for row in ids.unbind()]
            )
        if layer.sparse or layer.max_norm is not None:
            jagged: Any = ids
            rows = _embed(layer, ids.values(), table)
            return torch.nested.nested_tensor_from_jagged(rows, jagged.offsets(), jagged.lengths())
    is_odd = isinstance(table, Tensor) and (table.dtype not in FLOAT_DTYPES or table.is_sparse)
    if is_odd or _needs_torch(table, ids):
        return functional.embedding(_as_index(ids), table, **_torch_options(layer))
    if layer.max_norm is not None:
        table, ids, padding_idx = _renormalize(op, layer, table, ids)
        options = padding_idx, *options[1:]
    return look_up_each(op, ids, table, *options)


def _pool_bags(layer: EmbeddingBag, ids: Any, table: Tensor, offsets: Any, weights: Any) -> Any:
    op, options = "EmbeddingBag", (layer.padding_idx, layer.sparse, layer.scale_grad_by_freq)
    if layer.max_norm is None:
        given = op, ids, offsets, layer.include_last_offset, table, layer.mode, weights, *options
        as_torch = layer.sparse and ORIGINAL in layer.__dict__ and not layer.scale_grad_by_freq
        if as_torch and (out := try_sparse_bags(*given[1:8])) is not None:
            return out
        out = try_bags_on_cpu(*given)
        if out is not None or (out := try_embedding_bag(*given)) is not None:
            return out
    ids, weights = _as_ragged(ids), _as_ragged(weights)
    if _needs_torch(table, ids, offsets, weights) and _torch_has_options(layer, weights):
        return _pool_by_torch(layer, ids, table, offsets, weights)
    if isinstance(ids, Tensor) and ids.dim() == 1:
        ids = layer._split(ids, offsets)
    elif offsets is not None:
        raise ValueError(
            f"{op}: offsets must be None unless input is one-dimensional. Pass "
            "per_sample_weights by name."
        )
    padding_idx, sparse, by_frequency = options
    if layer.max_norm is not None:
        table, ids, padding_idx = _renormalize(op, layer, table, ids)
    return look_up_bags(
        op, ids, table, layer.mode, weights, padding_idx, None, sparse, by_frequency
    )


def _as_ragged(batch: Any) -> Any:
    return Ragged.from_nested(batch) if isinstance(batch, Tensor) and batch.is_nested else batch


def _renormalize(op: str, layer: Any, table: Tensor, batch: Any) -> tuple[Tensor, Any, int | None]:
    """The table, the ids and the padding row to look up."""
    ids = checked_ids(op, batch.flat_values if isinstance(batch, Ragged) else batch, table)
    limit, order = float(layer.max_norm), float(layer.norm_type)
    if not is_frozen(layer):
        renormalize_rows(op, check_storage(op, "weight", table).detach(), ids, limit, order)
        return table, batch, layer.padding_idx
    # Threads share a frozen table, so its rows are scaled as they are read.
    padding = padding_row(op, layer.padding_idx, table.shape[0])
    rows, places, padding = gather_rows(op, table, ids.flatten(), padding)
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    rows, places = (
        torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows),
        places.view(ids.shape),
    )
    batch = batch.with_flat_values(places) if isinstance(batch, Ragged) else places
    return rows, batch, None if layer.padding_idx is None else padding


def _needs_torch(table: Tensor, *others: Any) -> bool:
    """Whether only torch's own code knows these tensors, or can be recorded."""
    if torch.jit.is_tracing() or _is_subclass(table):  # type: ignore[attr-defined]
        return True
    if isinstance(table, Tensor) and table.is_meta:  # which takes ids from any device
        return True
    for each in others:
        if each is not None and _is_subclass(
            each.flat_values if isinstance(each, Ragged) else each
        ):
            return True
    return False


def _is_subclass(value: object) -> bool:
    """Such as a DTensor, a quantized table or an fx proxy, but not export's fake tensors."""
    kind = type(value)
    if kind in (Tensor, nn.Parameter, Int8Table) or not hasattr(kind, "__torch_function__"):
        return False
    return not torch.compiler.is_exporting() or hasattr(kind, "__tensor_flatten__")


def _as_index(ids: Any) -> Any:
    """torch takes only int32 and int64."""
    return ids.long() if type(ids) is Tensor and ids.dtype in OTHER_INTEGERS else ids


def _torch_options(layer: Any) -> dict[str, Any]:
    names = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
    return {name: getattr(layer, name) for name in names}


def _torch_has_options(layer: EmbeddingBag, weights: object) -> bool:
    if layer.mode == "max":
        return weights is None and not layer.sparse and not layer.scale_grad_by_freq
    return layer.mode == "sum" or (layer.mode == "mean" and weights is None)


def _pool_by_torch(
    layer: EmbeddingBag, batch: Any, table: Tensor, offsets: Any, weights: Any
) -> Any:
    ids, has_last = batch, layer.include_last_offset
    if isinstance(batch, Ragged) and offsets is None:
        if isinstance(weights, Ragged):
            weights = with_same_rows("EmbeddingBag", weights, batch).flat_values
        ids, offsets = batch.flat_values, innermost(batch)._rechecked("EmbeddingBag")[0]
        has_last = True
    out = functional.embedding_bag(
        _as_index(ids),
        table,
        offsets,
        mode=layer.mode,
        per_sample_weights=weights,
        include_last_offset=has_last,
        **_torch_options(layer),
    )
    return in_outer_rows(batch, out)

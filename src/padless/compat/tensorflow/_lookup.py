"""`tf.nn.safe_embedding_lookup_sparse`."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from padless import _torch
from padless._core.checks import check_choice, check_same_device
from padless.compat.tensorflow import _arguments
from padless.compat.tensorflow._arguments import Array
from padless.ops.embedding import look_up_bags
from padless.ops.tables import checked_ids
from padless.ragged import Ragged, in_outer_rows, innermost, with_same_rows

_OP = "safe_embedding_lookup_sparse"


def safe_embedding_lookup_sparse(
    embedding_weights: Array | Sequence[Array],
    sparse_ids: Ragged | Tensor,
    sparse_weights: Ragged | Tensor | None = None,
    combiner: Literal["sum", "mean", "sqrtn"] | None = "mean",
    default_id: int | None = None,
    max_norm: float | None = None,
    name: str | None = None,
    allow_fast_lookup: bool = False,
) -> Any:
    """Look up ids and pool their last axis, leaving out the negative ones.

    Args:
        embedding_weights: The `[V, ...]` table, or a list of its consecutive pieces.
        sparse_ids: A Ragged or a sparse COO tensor, of int32 or int64.
        sparse_weights: One for each id, in the table's dtype: the same kind as `sparse_ids` with
            the same entries, or an `[N]` tensor in the order of its values.
        combiner: With `"mean"` and `"sqrtn"`, ids whose weight is not above 0 are left out too.
        default_id: The row that a bag with nothing left in it gives, instead of zeros.
        max_norm: Longer rows are scaled down to this length as they are read.
        name: Ignored.
        allow_fast_lookup: Ignored.

    Returns:
        A tensor shaped like `sparse_ids`, with a row of the table in place of its last axis. For
        a Ragged of several levels, a Ragged of the outer ones.

    Example:
        >>> table, ids = torch.tensor([[1.0], [10.0], [100.0]]), Ragged.from_list([[0, -1, 1], []])
        >>> safe_embedding_lookup_sparse(table, ids, default_id=2).tolist()
        [[5.5], [100.0]]
    """
    combiner = "mean" if combiner is None else combiner
    check_choice(_OP, "combiner", combiner, ("sum", "mean", "sqrtn"))
    table = _whole_table(embedding_weights)
    if isinstance(sparse_ids, Ragged):
        bags, weights = _read_ragged(sparse_ids, sparse_weights, table)
    elif isinstance(sparse_ids, Tensor) and sparse_ids.is_sparse:
        bags, weights = _read_coo(sparse_ids, sparse_weights, table)
    else:
        raise TypeError(
            f"{_OP}: sparse_ids must be a Ragged or a sparse COO tensor, got {_kind(sparse_ids)}."
        )

    keep = bags.values >= 0
    if weights is not None and combiner != "sum":
        keep = keep & (weights > 0)
    if torch.compiler.is_compiling() or not keep.all():
        bags, weights = bags[bags.with_values(keep)], None if weights is None else weights[keep]
    if default_id is not None:
        bags, weights = _fill_empty(bags, weights, _default_row(default_id, table.shape[0]))

    rows = table if table.dim() == 2 else table.flatten(1)
    pooled = look_up_bags(_OP, bags, rows, combiner, weights, None, max_norm, False)
    if isinstance(sparse_ids, Ragged):
        return in_outer_rows(sparse_ids, pooled.unflatten(1, table.shape[1:]))
    return pooled.view(*sparse_ids.shape[:-1], *table.shape[1:])


def _whole_table(given: Array | Sequence[Array]) -> Tensor:
    name = "embedding_weights"
    if isinstance(given, (list, tuple, torch.nn.ParameterList)):
        named = {f"{name}[{place}]": piece for place, piece in enumerate(given)}
    else:
        named = {name: given}
    if not named:
        raise ValueError(f"{_OP}: {name} must hold at least one table, got an empty list.")
    pieces = _arguments.as_tensors(_OP, named)
    first_name, first = next(iter(pieces.items()))
    if first.dim() < 2:
        raise ValueError(f"{_OP}: {first_name} must have shape [V, D], got {list(first.shape)}.")
    shapes = {key: (*piece.shape[:1], *first.shape[1:]) for key, piece in pieces.items()}
    _arguments.check_shapes(_OP, pieces, shapes, first_name)
    return first if len(pieces) == 1 else torch.cat(list(pieces.values()))


def _read_ragged(ids: Ragged, weights: Any, table: Tensor) -> tuple[Ragged, Tensor | None]:
    bags = innermost(ids)
    bags = bags.with_values(_flat_ids(bags.values, table))
    if isinstance(weights, Ragged):
        weights = with_same_rows(_OP, weights, ids).flat_values
    return bags, None if weights is None else _checked_weights(weights, bags.values, table)


def _read_coo(ids: Tensor, weights: Any, table: Tensor) -> tuple[Ragged, Tensor | None]:
    # Coalescing would add up ids that share an index, so the entries are put in order here.
    indices, values = _torch.sparse_indices(ids), _flat_ids(_torch.sparse_values(ids), table)
    if (
        ids.dim() == 0
        or ((indices < 0) | (indices >= indices.new_tensor(ids.shape)[:, None])).any()
    ):
        raise ValueError(f"{_OP}: sparse_ids has an index outside its shape {list(ids.shape)}.")
    positions = indices[0]
    for size, index in zip(ids.shape[1:], indices[1:], strict=True):
        positions = positions * size + index
    positions, order = positions.sort(stable=True)
    starts = torch.arange(math.prod(ids.shape[:-1]) + 1, device=ids.device) * ids.shape[-1]
    bags = Ragged(values[order], torch.searchsorted(positions, starts))
    if weights is None:
        return bags, None
    if not (isinstance(weights, Tensor) and weights.is_sparse):
        return bags, _checked_weights(weights, values, table)[order]
    check_same_device(_OP, "sparse_weights", weights, "sparse_ids", ids)
    weights = weights.coalesce()
    if weights.shape != ids.shape or not torch.equal(weights.indices(), indices[:, order]):
        raise ValueError(
            f"{_OP}: sparse_weights must have the shape and the indices of sparse_ids, none twice. "
            f"It has {_torch.sparse_count(weights)} distinct entries in {list(weights.shape)}, "
            f"and sparse_ids has {_torch.sparse_count(ids)} in {list(ids.shape)}."
        )
    return bags, _checked_weights(weights.values(), values, table)


def _flat_ids(values: Tensor, table: Tensor) -> Tensor:
    values = checked_ids(_OP, values, table)
    if values.dim() != 1:
        raise ValueError(
            f"{_OP}: the values of sparse_ids must have shape [N], got {list(values.shape)}."
        )
    return values


def _checked_weights(weights: Any, ids: Tensor, table: Tensor) -> Tensor:
    if not isinstance(weights, Tensor) or weights.layout != torch.strided:
        raise TypeError(
            f"{_OP}: sparse_weights must be the same kind as sparse_ids, or an [N] tensor, "
            f"got {_kind(weights)}."
        )
    given = _arguments.as_tensors(_OP, {"embedding_weights": table, "sparse_weights": weights})
    given["sparse_ids' values"] = ids
    _arguments.check_shapes(_OP, given, {"sparse_weights": ids.shape}, "sparse_ids' values")
    return weights


def _default_row(default_id: int, rows: int) -> int:
    row = _arguments.as_integer(_OP, "default_id", default_id)
    if not 0 <= row < rows:
        raise IndexError(f"{_OP}: default_id {row} is out of range for a table of {rows} rows.")
    return row


def _fill_empty(bags: Ragged, weights: Tensor | None, row: int) -> tuple[Ragged, Tensor | None]:
    """Put the id `row`, with weight 1, in each empty bag."""
    bags._rechecked(_OP)
    lengths = bags.lengths.clamp_min(1)
    own = (bags.lengths > 0).repeat_interleave(lengths)
    ids = torch.full_like(own, row, dtype=bags.dtype).masked_scatter(own, bags.values)
    if weights is not None:
        weights = weights.new_ones(own.shape).masked_scatter(own, weights)
    return Ragged.from_lengths(ids, lengths), weights


def _kind(value: object) -> str:
    return f"a {value.layout} tensor" if isinstance(value, Tensor) else type(value).__name__

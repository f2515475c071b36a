"""Looking ids up in tables, one by one or in bags."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from padless import _torch
from padless._backend import backend_of
from padless._core.checks import check_same_device, check_storage
from padless.ops.segments import check_same_offsets
from padless.ops.tables import (
    EACH,
    Lookup,
    LookupCall,
    Mode,
    check_count,
    checked_ids,
    flat_weights,
    mode_number,
    norm_limit,
    one_table_call,
    padding_row,
    result_shape,
    run,
    table_shape,
    try_bags_on_cpu,
    try_embedding,
    try_embedding_bag,
)
from padless.ragged import Ragged, in_outer_rows, innermost

Ids = TypeVar("Ids", Tensor, Ragged)
Batch = Ragged | Tensor


def embedding(
    ids: Ids, weight: Tensor, *, padding_idx: int | None = None, sparse: bool = False
) -> Ids:
    """Replace each id with its row of a table.

    Args:
        ids: A Ragged or a tensor, of any integer type.
        weight: The `[V, D]` table.
        padding_idx: A row that gets no gradient. It is returned as it is stored. A negative one
            counts from the end.
        sparse: Whether the table's gradient is sparse, holding each row that was used once.

    Returns:
        The same kind as `ids`, with a last dimension of `D` added.

    Example:
        >>> table = torch.tensor([[1.0], [10.0], [100.0]])
        >>> embedding(Ragged.from_list([[2, 0], [1]]), table).tolist()
        [[[100.0], [1.0]], [[10.0]]]
    """
    return look_up_each("embedding", ids, weight, padding_idx, sparse)


def embedding_bag(
    ids: Batch,
    weight: Tensor,
    mode: Mode = "mean",
    *,
    weights: Batch | None = None,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    sparse: bool = False,
) -> Any:
    """Look up each bag of ids and pool its rows, without storing them. An empty bag gives zeros.

    Args:
        ids: `B` bags of integers: a Ragged, or a `[B, L]` tensor. A Ragged of two levels has a
            bag at each step.
        weight: The `[V, D]` table.
        mode: As in `pool`.
        weights: One for each id, as a Ragged like `ids` or a tensor like its values. The mean then
            divides by their sum and sqrtn by their norm, giving zeros if that is 0.
        padding_idx: An id to skip, as if it were not in the bag. A negative one counts from the
            end.
        max_norm: Longer rows are scaled down to this length as they are read. The table is left
            alone, and the gradient goes through the scaling.
        sparse: Whether the table's gradient is sparse, holding each row that was used once.

    Returns:
        A `[B, D]` tensor in the table's dtype, accumulated in at least float32. For two levels, a
        Ragged of the outer one.

    Example:
        >>> table = torch.tensor([[1.0], [10.0], [100.0]])
        >>> embedding_bag(Ragged.from_list([[0, 1], [], [2]]), table).tolist()
        [[5.5], [0.0], [100.0]]
    """
    return look_up_bags("embedding_bag", ids, weight, mode, weights, padding_idx, max_norm, sparse)


def embedding_bags(
    ids: Sequence[Batch],
    tables: Sequence[Tensor],
    mode: str | Sequence[str] = "mean",
    *,
    weights: Batch | Sequence[Batch | None] | None = None,
    padding_idx: int | Sequence[int | None] | None = None,
    max_norm: float | Sequence[float | None] | None = None,
    sparse: bool | Sequence[bool] = False,
) -> Any:
    """Do several `embedding_bag` lookups in one call, and lay their results side by side.

    Each option is one value for all lookups, or a list with a value for each.

    Args:
        ids: For each lookup, `B` bags.
        tables: For each lookup, its table. They share a dtype and a device but may differ in shape.
            A table that appears several times gets one merged gradient.

    Returns:
        A `[B, sum of widths]` tensor. For two levels, a Ragged of the outer one.

    Example:
        >>> users, items = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0, 20.0], [30.0, 40.0]])
        >>> ids = [Ragged.from_list([[1], [0]]), Ragged.from_list([[0, 1], []])]
        >>> embedding_bags(ids, [users, items], "sum").tolist()
        [[2.0, 40.0, 60.0], [1.0, 0.0, 0.0]]
    """
    op = "embedding_bags"
    for name, given in (("ids", ids), ("tables", tables)):
        if isinstance(given, (Tensor, Ragged)) or not hasattr(given, "__len__"):
            raise TypeError(f"{op}: {name} must be a list, got {type(given).__name__}.")
    count = len(ids)
    if count == 0 or len(tables) != count:
        raise ValueError(
            f"{op}: ids and tables must have the same length, at least 1, "
            f"got {count} and {len(tables)}."
        )
    options = zip(
        _for_each("mode", mode, count),
        _for_each("weights", weights, count),
        _for_each("padding_idx", padding_idx, count),
        _for_each("max_norm", max_norm, count),
        strict=True,
    )
    call = LookupCall(op, [], [], [], [], [])
    places: dict[Tensor, int] = {}
    for batch, table, its_options, is_sparse in zip(
        ids, tables, options, _for_each("sparse", sparse, count), strict=True
    ):
        label = f"{op}, lookup {len(call.lookups)}"
        shape = table_shape(label, "the table", table)
        place = places.setdefault(table, len(places))
        if place == len(call.tables):
            _add_table(label, call, table, shape, bool(is_sparse))
        elif call.sparse[place] != bool(is_sparse):
            raise ValueError(f"{label}: sparse must be the same for every lookup of one table.")
        call.lookups.append(_bags(label, place, batch, table, shape[0], *its_options))
    _check_same_bags(call, ids)
    return in_outer_rows(ids[0], run(call))


def look_up_each(
    op: str,
    ids: Any,
    table: Tensor,
    padding_idx: int | None,
    sparse: bool,
    by_frequency: bool = False,
) -> Any:
    if (out := try_embedding(op, ids, table, padding_idx, sparse, by_frequency)) is not None:
        return out
    if isinstance(ids, Ragged):
        rows = look_up_each(op, ids.values, table, padding_idx, sparse, by_frequency)
        return ids.with_values(rows)
    shape = table_shape(op, "weight", table)
    ids = checked_ids(op, ids, table)
    flat = ids.dim() == 1
    padding = padding_row(op, padding_idx, shape[0])
    spec = Lookup(0, (ids if flat else ids.flatten()).contiguous(), None, None, EACH, padding)
    out = run(one_table_call(op, table, spec, sparse, 0.0, by_frequency))
    return out if flat else _torch.unsafe_view(out, [*ids.shape, shape[1]])


def look_up_bags(
    op: str,
    ids: Batch,
    table: Tensor,
    mode: str,
    weights: Batch | None,
    padding_idx: int | None,
    max_norm: float | None,
    sparse: bool,
    by_frequency: bool = False,
) -> Any:
    options = padding_idx, sparse, by_frequency
    if max_norm is None:
        values, offsets = (ids._values, ids._offsets) if type(ids) is Ragged else (ids, None)
        aligned = type(weights) is Ragged and weights._offsets is offsets
        each = weights._values if aligned else weights  # type: ignore[union-attr]
        out = try_bags_on_cpu(op, values, offsets, True, table, mode, each, *options)
        if out is not None:
            return out
    # The first try spares the simplest call all checks. The second takes other forms of batch.
    by_torch = max_norm is None and isinstance(table, Tensor) and backend_of(table) == "torch"
    if by_torch and isinstance(ids, Ragged):
        out = try_embedding_bag(op, ids._values, ids._offsets, True, table, mode, weights, *options)
        if out is not None:
            return out
    shape = table_shape(op, "weight", table)
    spec = _bags(op, 0, ids, table, shape[0], mode, weights, padding_idx, max_norm)
    if by_torch:
        out = try_embedding_bag(
            op, spec.ids, spec.offsets, True, table, mode, spec.weights, *options
        )
        if out is not None:
            return in_outer_rows(ids, out)
    return in_outer_rows(ids, run(one_table_call(op, table, spec, sparse, 0.0, by_frequency)))


def _bags(
    op: str,
    place: int,
    batch: Batch,
    table: Tensor,
    rows: int,
    mode: str,
    weights: Batch | None,
    padding_idx: int | None,
    max_norm: float | None,
) -> Lookup:
    if isinstance(batch, Ragged):
        inner = innermost(batch)
        ids = checked_ids(op, inner._values, table)
        offsets = check_storage(op, "offsets", inner._offsets)
        if ids.dim() != 1:
            raise ValueError(f"{op}: the values of ids must have shape [N], got {list(ids.shape)}.")
    else:
        batch = checked_ids(op, batch, table)
        if batch.dim() != 2:
            raise ValueError(
                f"{op}: a tensor of ids must have shape [B, L], got {list(batch.shape)}. "
                "Ragged(ids, offsets) makes bags of different lengths."
            )
        ids = batch.flatten()
        offsets = torch.arange(batch.shape[0] + 1, device=ids.device) * batch.shape[1]
    number = mode_number(op, mode)
    if mode in ("max", "min"):
        check_count(op, ids.shape[0], 31)
    return Lookup(
        place,
        ids.contiguous(),
        offsets.contiguous(),
        None if weights is None else flat_weights(op, weights, batch, number, table),
        number,
        padding_row(op, padding_idx, rows),
        norm_limit(op, max_norm),
    )


def _for_each(name: str, option: Any, count: int) -> Sequence[Any]:
    if not isinstance(option, (list, tuple)):
        return [option] * count
    if len(option) != count:
        raise ValueError(
            f"embedding_bags: {name} must be one value or one for each of the {count} lookups, "
            f"got {len(option)}."
        )
    return option


def _add_table(
    op: str, call: LookupCall, table: Tensor, shape: tuple[int, int], sparse: bool
) -> None:
    if call.tables and (first := call.tables[0]) is not None:
        check_same_device(op, "the table", table, "the first table", first)
        if table.dtype != first.dtype:
            raise TypeError(f"{op}: the table is {table.dtype} but the first is {first.dtype}.")
    call.tables.append(table.contiguous())
    call.rows.append(shape[0])
    call.widths.append(shape[1])
    call.sparse.append(sparse)


def _check_same_bags(call: LookupCall, ids: Sequence[Batch]) -> None:
    bags, outer = result_shape(call)[0], _outer_levels(ids[0])
    for place in range(1, len(ids)):
        levels, offsets = _outer_levels(ids[place]), call.lookups[place].offsets
        if len(levels) != len(outer):
            raise ValueError(
                f"{call.op}: ids[{place}] has {len(levels) + 1} ragged dimension(s) but ids[0] has "
                f"{len(outer) + 1}."
            )
        for level in range(len(outer)):
            if levels[level] is not outer[level]:
                check_same_offsets(call.op, level, outer[level], levels[level])
        if offsets is not None and offsets.shape[0] - 1 != bags:
            raise ValueError(
                f"{call.op}: ids[{place}] has {offsets.shape[0] - 1} bags but ids[0] has {bags}."
            )


def _outer_levels(batch: Batch) -> tuple[Tensor, ...]:
    nested = isinstance(batch, Ragged) and isinstance(batch._values, Ragged)
    return batch._levels[:-1] if nested else ()  # type: ignore[union-attr]

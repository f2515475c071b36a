"""From a log of events to a row for each key. pyarrow is imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padless.ops import segments
from padless.ragged import _arrow, _ragged

_OP = "group"


def group(frame: Any, by: str, order_by: str | Sequence[str] | None = None) -> dict[str, Any]:
    """Gather the events of a log into one row for each key.

    Args:
        frame: A pandas or polars frame, an Arrow table, or a dict of columns.
        by: The column of keys. The rows are in ascending order of key.
        order_by: The column or columns that order each row's events, ascending. Ties, and all
            events if this is None, stay in the frame's order.

    Returns:
        The `B` keys under the name `by`, and each other column as a Ragged with the same rows.
        Times and dates become integers in their column's own unit. Text cannot be a tensor, so
        such keys are a list, and such a column is an Arrow list array, which `padless.columns`
        reads.

    Example:
        >>> log = {"user": [7, 3, 7], "item": [10, 20, 30], "time": [2, 5, 1]}
        >>> rows = group(log, "user", order_by="time")
        >>> rows["user"].tolist(), rows["item"].tolist()
        ([3, 7], [[20], [30, 10]])
    """
    columns = _columns(frame)
    several = isinstance(order_by, (list, tuple))
    names: Any = [by, *(order_by if several else [] if order_by is None else [order_by])]  # type: ignore[misc]
    for argument, name in zip(["by", *["order_by"] * len(names)], names, strict=False):
        if not isinstance(name, (str, int)) or name not in columns:
            raise ValueError(f"{_OP}: {argument} must be one of {list(columns)}, got {name!r}.")
    ranks = [_ranks(name, columns[name]) for name in names]
    order = _stable_order(ranks)
    keys = ranks[0][order]
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)])
    offsets = torch.from_numpy(np.append(starts, len(keys)))

    result = {}
    for name, column in columns.items():
        chosen = order[starts] if name == by else order
        if _is_text(column.type):
            result[name] = _text(column, chosen, None if name == by else offsets)
            continue
        values, index = _numbers(name, column), torch.from_numpy(chosen)
        items = (
            values[index]
            if isinstance(values, _ragged.Ragged)
            else segments.select_items(values, index)
        )
        result[name] = items if name == by else _ragged.Ragged._trusted(items, offsets)
    return result


def _columns(frame: Any) -> dict[Any, Any]:
    """Each column as one Arrow array, with no encoding."""
    import pyarrow as pa

    names = list(frame) if isinstance(frame, Mapping) else getattr(frame, "column_names", None)
    names = getattr(frame, "columns", None) if names is None else names
    if names is None or hasattr(frame, "collect"):
        raise TypeError(
            f"{_OP}: frame must be a pandas or polars DataFrame, an Arrow table or a dict of "
            f"columns, got {type(frame).__name__}."
        )
    if len(set(names)) != len(names):
        raise ValueError(f"{_OP}: two columns have the same name, among {list(names)}.")
    columns = {}
    for name in names:
        try:
            columns[name] = _arrow.as_arrow(frame[name])
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"{_OP}: column {name!r}, of type {type(frame[name]).__name__}, cannot be read "
                f"({error})."
            ) from error
    if len({len(column) for column in columns.values()}) > 1:
        sizes = {name: len(column) for name, column in columns.items()}
        raise ValueError(f"{_OP}: the columns must be equally long, got {sizes}.")
    return columns


def _is_text(kind: Any) -> bool:
    import pyarrow as pa

    text = (pa.large_string(), pa.large_binary())
    return kind in text or pa.types.is_fixed_size_binary(kind)


def _text(column: Any, index: NDArray[np.int64], offsets: torch.Tensor | None) -> Any:
    import pyarrow as pa

    items = column.take(index)
    return (
        items.to_pylist()
        if offsets is None
        else pa.LargeListArray.from_arrays(offsets.numpy(), items)
    )


def _numbers(name: Any, column: Any) -> Any:
    """A tensor, or a Ragged for a column of lists, in which alone a null has a meaning."""
    import pyarrow as pa

    if not pa.types.is_nested(column.type):
        _refuse_missing(name, column.is_null() if column.null_count else None, "null")
    if pa.types.is_temporal(column.type) and column.type.bit_width <= 64:
        column = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32()).cast(
            pa.int64()
        )
    return _arrow.from_items(f"{_OP}: column {name!r}", column)


def _refuse_missing(name: Any, missing: Any, what: str) -> None:
    if missing is not None and (rows := np.flatnonzero(missing)).size:
        raise ValueError(
            f"{_OP}: column {name!r} is {what} in row {rows[0]}, and in {rows.size} of "
            f"{len(missing)} rows in all. Fill or drop those rows first."
        )


def _ranks(name: Any, column: Any) -> NDArray[np.uint64]:
    """Numbers from 0 up that order and tie as the column's values do."""
    import pyarrow as pa
    import pyarrow.compute as pc

    _refuse_missing(name, column.is_null() if column.null_count else None, "null")
    if pa.types.is_nested(column.type):
        raise TypeError(f"{_OP}: cannot group or order by column {name!r}, of {column.type}.")
    if _is_text(column.type) or pa.types.is_decimal(column.type):
        encoded = column.dictionary_encode()
        return pc.rank(encoded.dictionary).to_numpy()[encoded.indices.to_numpy()]
    values = _numbers(name, column).numpy()
    if values.dtype.kind == "f":
        _refuse_missing(name, np.isnan(values), "NaN")
        # A float's bits order as it does, once the negative ones are flipped. -0 becomes 0.
        bits = np.add(values, 0.0, dtype=np.float64).view(np.int64)
        values = bits ^ ((bits >> 63) & (2**63 - 1))
    if values.size == 0:
        return values.astype(np.uint64)
    ranks = values.view(np.uint64) if values.itemsize == 8 else values.astype(np.uint64)
    return np.subtract(ranks, np.uint64(int(values.min()) % 2**64), out=ranks)


def _stable_order(ranks: list[NDArray[np.uint64]]) -> NDArray[np.int64]:
    """The order of the events by the first of `ranks`, then by the next, and then as they came.

    NumPy sorts plain integers with SIMD, far faster than it finds a stable order. So as many of the
    leading bits as fit are packed above each event's place, and sorted. The events that tie on
    those bits, which are usually few, are then ordered by the rest in the same way.
    """
    count = len(ranks[0])
    while ranks and (ranks[-1][1:] >= ranks[-1][:-1]).all():  # a log is often in order of time
        ranks = ranks[:-1]
    place_bits = max(count - 1, 1).bit_length()
    packed, free, rest = np.arange(count, dtype=np.uint64), 64 - place_bits, []
    for column in ranks:
        bits = int(column.max()).bit_length()
        left = max(bits - free, 0)
        if left < bits:
            free -= bits - left
            digit = column >> np.uint64(left)
            digit <<= np.uint64(free + place_bits)
            packed |= digit
        rest += [(column, np.uint64(2**left - 1))] if left else []
    packed.sort()
    order = (packed & np.uint64(2**place_bits - 1)).view(np.int64)
    if rest:
        packed >>= np.uint64(place_bits)
        as_last = np.concatenate([[False], packed[1:] == packed[:-1], [False]])
        if (tied := np.flatnonzero(as_last[1:] | as_last[:-1])).size:
            events, runs = order[tied], np.cumsum(~as_last[tied], dtype=np.uint64)
            order[tied] = events[_stable_order([runs, *[c[events] & mask for c, mask in rest]])]
    return order

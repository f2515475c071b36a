"""Building a batch from Python lists, and joining batches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.ops import segments
from padless.ragged import _numbers, _ragged

_DEEPEST = 32


def from_list(
    op: str, rows: list[Any], dtype: torch.dtype | None, ragged_dims: int | None, depth: int = 0
) -> _ragged.Ragged:
    if depth == 3:  # rare, so the common shapes pay nothing for this
        _check_depth(op, rows)
    kinds = set(map(type, rows))
    if all(issubclass(kind, list | tuple | range) for kind in kinds):
        values = _from_items(op, list(chain.from_iterable(rows)), dtype, ragged_dims, depth)
        return _ragged.Ragged.from_lengths(values, [len(row) for row in rows])

    if len(kinds) == 1 and (found := _join_alike(op, rows, dtype, ragged_dims)) is not None:
        return found

    rows = [_as_row(op, number, row, dtype, depth) for number, row in enumerate(rows)]
    lengths = [_ragged.count_items(op, row) for row in rows]
    values = _join(op, rows)
    for _ in range((ragged_dims or 1) - 1 - _depth(values)):
        values = _split_features(op, values)
    return _ragged.Ragged.from_lengths(values, lengths)


def _join_alike(
    op: str, rows: list[Any], dtype: torch.dtype | None, ragged_dims: int | None
) -> _ragged.Ragged | None:
    """Rows of one type and dtype, joined with a few reads of each. None for any others.

    The join itself checks their shapes, and the general way says what is wrong with them.
    """
    kind = type(rows[0])
    if torch.compiler.is_compiling() or kind not in (Tensor, np.ndarray, _ragged.Ragged):
        return None
    nested = kind is _ragged.Ragged
    parts = [row._values for row in rows] if nested else rows
    if ragged_dims not in (None, 1 + nested) or (nested and set(map(type, parts)) != {Tensor}):
        return None
    if len({part.dtype for part in parts}) > 1 or parts[0].dtype == object:
        return None
    try:
        lengths = [part.shape[0] for part in parts]
        if not any(lengths):
            return None
        joined = np.concatenate(parts) if kind is np.ndarray else torch.cat(parts)
    except (IndexError, RuntimeError, ValueError):
        return None
    convert: Any = _numbers.to_tensor if kind is np.ndarray else _numbers.cast
    values = convert(op, joined, dtype)
    if nested:
        return _join_offsets(values, [row._offsets for row in rows])
    return _ragged.Ragged.from_lengths(values, np.array(lengths))


def _join_offsets(values: Tensor, offsets: list[Tensor]) -> _ragged.Ragged:
    """A batch of two levels, from the joined values of its rows and the offsets of each."""
    counts = np.array([each.shape[0] - 1 for each in offsets])
    # The differences of the joined offsets are the lengths, but for one between each two rows.
    places = np.arange(counts.sum()) + np.repeat(np.arange(len(counts)), counts)
    lengths = torch.cat(offsets).diff()[torch.from_numpy(places)]
    return _ragged.Ragged.from_lengths(_ragged.Ragged.from_lengths(values, lengths), counts)


def _as_row(op: str, number: int, row: Any, dtype: torch.dtype | None, depth: int) -> Any:
    if isinstance(row, torch.masked.MaskedTensor):
        raise TypeError(f"{op}: row {number} is a MaskedTensor. Fill or drop its masked items.")
    if isinstance(row, np.ndarray):
        row = list(row) if row.dtype == object else _numbers.to_tensor(op, row, dtype)
    if isinstance(row, list | tuple | range):
        return _from_items(op, list(row), dtype, None, depth)
    if isinstance(row, _ragged.Ragged) or (isinstance(row, Tensor) and row.dim() > 0):
        return _numbers.cast(op, row, dtype)
    raise TypeError(
        f"{op}: each row must be a tensor, an array, a list or a Ragged, but row {number} is "
        f"{row!r:.80}."
    )


def _from_items(
    op: str, items: list[Any], dtype: torch.dtype | None, ragged_dims: int | None, depth: int
) -> Any:
    """The values that hold `items`, which are numbers, vectors or sequences."""
    deeper = None if ragged_dims is None else ragged_dims - 1
    if not items and deeper:
        return from_list(op, [], dtype, deeper)
    if not items or not is_sequence(items[0]):
        if deeper:
            raise ValueError(f"{op}: ragged_dims is more than the lists are nested.")
        return _numbers.to_tensor(op, items, dtype)

    inner = from_list(op, items, dtype, 1 if deeper == 0 else deeper, depth + 1)
    if deeper:
        return inner
    width = inner._longest or 0
    uniform = isinstance(inner.values, Tensor) and inner.values.shape[0] == width * len(items)
    if uniform and (deeper == 0 or (width > 0 and inner.dtype.is_floating_point)):
        return inner.values.unflatten(0, (len(items), width))
    if deeper == 0:
        raise ValueError(
            f"{op}: the lists below the last ragged dimension must be equally long, but their "
            f"lengths run from {int(inner.lengths.min())} to {width}. Raise ragged_dims."
        )
    return inner


def _check_depth(op: str, rows: list[Any]) -> None:
    """Each list is visited once a level, as one that holds itself twice would double every time."""
    for _ in range(_DEEPEST):
        lists = {id(row): row for row in rows if _may_nest(row)}
        if not (rows := list(chain.from_iterable(lists.values()))):
            return
    raise ValueError(f"{op}: a list holds itself, or lists are nested over {_DEEPEST} deep.")


def _may_nest(row: Any) -> bool:
    return isinstance(row, (list, tuple)) or (isinstance(row, np.ndarray) and row.dtype == object)


def is_sequence(item: Any) -> bool:
    return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


def _depth(values: Any) -> int:
    return len(values._levels) if isinstance(values, _ragged.Ragged) else 0


def _split_features(op: str, values: Any) -> _ragged.Ragged:
    """Make the first feature dimension a ragged one."""
    if isinstance(values, _ragged.Ragged):
        return values.with_values(_split_features(op, values.values))
    if values.dim() < 2:
        raise ValueError(f"{op}: ragged_dims is more than the rows have dimensions.")
    return _ragged.Ragged.from_lengths(values.flatten(0, 1), [values.shape[1]] * values.shape[0])


def _join(op: str, rows: list[Any]) -> Any:
    """Lay rows end to end. An empty row need not have the others' shape or dtype."""
    if torch.compiler.is_compiling():
        return concatenate(op, rows)
    real = [number for number, row in enumerate(rows) if _ragged.count_items(op, row)] or [0]
    first = rows[real[0]]
    item_shape = first.shape[1:]
    for number in real:
        if rows[number].shape[1:] != item_shape:
            raise ValueError(
                f"{op}: rows may differ only in length, but row {real[0]} has shape "
                f"{list(first.shape)} and row {number} has shape {list(rows[number].shape)}."
            )
    if len(real) < len(rows):
        # Empty rows that fit stay in, so that autograd gives them their empty gradient.
        rows = [
            row
            for row in rows
            if row.shape[0] or (row.shape[1:] == item_shape and row.dtype == first.dtype)
        ]
    return concatenate(op, _numbers.to_common_dtype(op, rows))


def concatenate(op: str, parts: Sequence[Any]) -> Any:
    """Join tensors, or batches, along their first dimension."""
    if all(isinstance(part, Tensor) for part in parts):
        return torch.cat(parts)  # type: ignore[arg-type]
    if not all(isinstance(part, _ragged.Ragged) for part in parts):
        raise TypeError(f"{op}: cannot join a Ragged and a tensor along dimension 0.")
    values = concatenate(op, [part.values for part in parts])
    offsets = segments.running_sum(torch.cat([part.lengths for part in parts]))
    longest = [part._longest for part in parts]
    return _ragged.Ragged._trusted(values, offsets, None if None in longest else max(longest))

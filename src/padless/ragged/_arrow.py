"""Conversions to and from Arrow list arrays. pyarrow is imported on first use."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from padless.ragged import _lists, _numbers, _ragged

_OP = "Ragged.from_arrow"


def from_arrow(array: Any) -> _ragged.Ragged:
    import pyarrow as pa

    _refuse_objects(f"{_OP}: the array", array)
    if not isinstance(array, pa.Array | pa.ChunkedArray):
        if hasattr(array, "__arrow_c_array__"):
            array = pa.array(array)
        elif hasattr(array, "__arrow_c_stream__"):
            array = pa.chunked_array(array)
        else:
            raise TypeError(f"{_OP}: expected an Arrow array, got {type(array).__name__}.")
    if not _is_list(_stored(array.type)):
        raise TypeError(f"{_OP}: expected an array of lists, got one of {array.type}.")
    if isinstance(array, pa.Array):
        return _from_rows(array)
    # Joining the chunks in Arrow instead could overflow their 32-bit offsets.
    batches = [_from_rows(chunk) for chunk in array.chunks or [pa.nulls(0, array.type)]]
    if len(batches) > 1:  # only one chunk's decimals may need uint64
        batches = _numbers.to_common_dtype(_OP, batches)
    return batches[0] if len(batches) == 1 else _lists.concatenate(_OP, batches)


def as_arrow(column: Any) -> Any:
    """A frame's column as one array. Text takes the large types, whose offsets cannot overflow."""
    import pyarrow as pa

    _refuse_objects("a column", column)
    if isinstance(column, Tensor):
        return to_arrow(column)
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        column = column.to_arrow() if hasattr(column, "to_arrow") else pa.array(column)
    chunks = (
        column.chunks or [pa.nulls(0, column.type)]
        if isinstance(column, pa.ChunkedArray)
        else [column]
    )
    large = dict.fromkeys([pa.string(), pa.string_view()], pa.large_string())
    large |= dict.fromkeys([pa.binary(), pa.binary_view()], pa.large_binary())
    if kind := next((new for old, new in large.items() if old == _stored(column.type)), None):
        chunks = [_as_text(chunk, kind) for chunk in chunks]
    return decoded(chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks))


def _as_text(array: Any, kind: Any) -> Any:
    if hasattr(array, "dictionary"):  # Arrow cannot decode one of views
        return array.dictionary.cast(kind).take(array.indices)
    return decoded(array).cast(kind)


def _refuse_objects(what: str, column: Any) -> None:
    if "Object" in str(getattr(column, "dtype", "")):  # polars would export their addresses
        raise TypeError(f"{what} must hold numbers or lists, got {column.dtype}.")


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _stored(kind: Any) -> Any:
    """The type under any extension type or encoding."""
    import pyarrow as pa

    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _stored(kind.value_type)
    return _stored(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def decoded(array: Any) -> Any:
    """`array` as its `_stored` type, unless it holds tensors, whose shape is in their type."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type):
        return decoded(array.dictionary_decode())
    if pa.types.is_run_end_encoded(array.type):
        return decoded(pc.run_end_decode(array))
    if isinstance(array, pa.ExtensionArray) and not isinstance(array, pa.FixedShapeTensorArray):
        return decoded(array.storage)
    return array


def _from_rows(array: Any) -> _ragged.Ragged:
    import pyarrow as pa

    array = decoded(array)
    if not isinstance(array, pa.FixedShapeTensorArray):
        return _from_lists(_OP, array)
    rows = from_items(_OP, array.drop_null())
    lengths = array.is_valid().to_numpy(zero_copy_only=False) * rows.shape[1]
    return _ragged.Ragged.from_lengths(rows.flatten(0, 1), lengths)


def _from_lists(op: str, array: Any) -> _ragged.Ragged:
    import pyarrow.compute as pc

    # Unlike `.values`, `flatten` honours slicing and skips what lies under a null row.
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    return _ragged.Ragged.from_lengths(from_items(op, array.flatten()), lengths)


def from_items(op: str, items: Any) -> Any:
    import pyarrow as pa

    items = decoded(items)
    kind = items.type
    if (
        _is_list(kind)
        and not isinstance(kind, pa.FixedShapeTensorType)
        and not pa.types.is_fixed_size_list(kind)
    ):
        return _from_lists(op, items)
    if items.null_count:
        raise ValueError(
            f"{op}: a row may be null, but an item may not, and item "
            f"{items.is_null().index(True)} of {len(items)} is. Fill or drop the null items first."
        )
    if isinstance(items, pa.FixedShapeTensorArray):
        stored = from_items(op, items.storage).unflatten(1, kind.shape)
        return stored.permute(0, *[axis + 1 for axis in kind.permutation or range(len(kind.shape))])
    if pa.types.is_decimal(kind):
        dtype = torch.float64 if kind.scale > 0 else None if len(items) else torch.int64
        return _numbers.to_tensor(op, items.to_pylist(), dtype)
    if pa.types.is_fixed_size_list(kind):
        inner = from_items(op, items.flatten())
        if isinstance(inner, Tensor):
            return inner.unflatten(0, (len(items), kind.list_size))
        return _ragged.Ragged.from_lengths(inner, [kind.list_size] * len(items))
    if pa.types.is_null(kind):
        return torch.empty(0)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise TypeError(
            f"{op}: the items must be numbers or booleans, got {kind}. Cast them, or turn "
            "strings into ids with padless.columns."
        )
    # Arrow's memory is read-only, and a tensor cannot be.
    return torch.from_numpy(items.to_numpy(zero_copy_only=False, writable=True))


def to_arrow(values: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, _ragged.Ragged):
        offsets, _ = values._rechecked("Ragged.to_arrow")
        return pa.LargeListArray.from_arrays(to_arrow(offsets), to_arrow(values.values))
    if values.is_complex():
        raise TypeError(f"Ragged.to_arrow: Arrow has no type for values of {values.dtype}.")
    if 0 in values.shape[1:]:
        raise ValueError(
            f"Ragged.to_arrow: Arrow cannot hold values of shape {list(values.shape)}, whose "
            "items are empty."
        )
    if values.dim() > 1:
        return pa.FixedSizeListArray.from_arrays(to_arrow(values.flatten(0, 1)), values.shape[1])
    dtype = torch.float32 if values.dtype == torch.bfloat16 else values.dtype
    return pa.array(values.detach().to("cpu", dtype, copy=True).numpy())

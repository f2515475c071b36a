"""Conversions to and from Arrow list arrays. pyarrow is imported on first use."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from padless.ragged import _lists, _ragged

_OP = "Ragged.from_arrow"


def from_arrow(array: Any) -> _ragged.Ragged:
    import pyarrow as pa

    if not isinstance(array, pa.Array | pa.ChunkedArray):
        if hasattr(array, "__arrow_c_array__"):
            array = pa.array(array)
        elif hasattr(array, "__arrow_c_stream__"):
            array = pa.chunked_array(array)
        else:
            raise TypeError(f"{_OP}: expected an Arrow array, got {type(array).__name__}.")
    if not _is_list(array.type):
        raise TypeError(f"{_OP}: expected an array of lists, got one of {array.type}.")
    if isinstance(array, pa.Array):
        return _from_lists(array)
    # Joining the chunks in Arrow instead could overflow their 32-bit offsets.
    batches = [_from_lists(chunk) for chunk in array.chunks or [pa.array([], array.type)]]
    return batches[0] if len(batches) == 1 else _lists.concatenate(_OP, batches)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _from_lists(array: Any) -> _ragged.Ragged:
    import pyarrow.compute as pc

    # Unlike `.values`, `flatten` honours slicing and skips what lies under a null row.
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    return _ragged.Ragged.from_lengths(_from_items(array.flatten()), lengths)


def _from_items(items: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_dictionary(items.type):
        items = items.dictionary_decode()
    kind = items.type
    if _is_list(kind) and not pa.types.is_fixed_size_list(kind):
        return _from_lists(items)
    if items.null_count:
        raise ValueError(
            f"{_OP}: a row may be null, but an item may not, and item "
            f"{items.is_null().index(True)} of {len(items)} is. Fill or drop the null items first."
        )
    if pa.types.is_fixed_size_list(kind):
        inner = _from_items(items.flatten())
        if isinstance(inner, Tensor):
            return inner.unflatten(0, (len(items), kind.list_size))
        return _ragged.Ragged.from_lengths(inner, [kind.list_size] * len(items))
    if pa.types.is_null(kind):
        return torch.empty(0)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise TypeError(
            f"{_OP}: the items must be numbers or booleans, got {kind}. Cast them, or turn "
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

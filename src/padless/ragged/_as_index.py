"""`tensor[batch]`: a Ragged of ids as the index of a tensor."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from padless._core.checks import as_int64
from padless.ragged import _ragged
from padless.ragged._rows import with_same_rows

_OP = "Tensor[Ragged]"
_SEQUENCE_ITEM = 44  # Py_sq_item, in CPython's stable ABI


def hide_from_sequence_protocol(kind: type) -> None:
    """Make C code see `kind` as subscriptable, but not as a sequence.

    torch reads an index that is a sequence of under 32 tensors as a tuple of indices, before it
    looks for `__torch_function__`, so `table[ids]` would mean `table[ids[0], ids[1], ...]`. Python
    makes any class with `__getitem__` a sequence, and has no way to say otherwise. `batch[i]`,
    `len` and iteration use other slots of the type than the one that this clears.
    """
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)
    function = get_slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _SEQUENCE_ITEM)
    count = type.__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    words = (ctypes.c_size_t * count).from_address(id(kind))
    if function:
        words[list(words).index(function)] = 0


def gather(op: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each id gives way to its row of the tensor. Other indices apply to those rows."""
    table, key = args
    parts = list(key) if isinstance(key, (tuple, list)) else [key]
    batches = [part for part in parts if isinstance(part, _ragged.Ragged)]
    others = [part for part in parts if not isinstance(part, _ragged.Ragged)]
    basic = all(part is None or part is ... or isinstance(part, (int, slice)) for part in others)
    if not isinstance(table, Tensor) or not isinstance(parts[0], _ragged.Ragged) or not basic:
        raise IndexError(
            f"{_OP}: the Ragged must be the first index, and the others integers, slices or "
            "Raggeds. Otherwise index with ids.values, and put the rows back with ids.with_values."
        )
    rows = with_same_rows(_OP, *batches)
    flat = [_ids(part) if isinstance(part, _ragged.Ragged) else part for part in parts]
    return rows.with_flat_values(table[tuple(flat)])


def refuse_writing(op: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise TypeError(
        f"{_OP}: cannot assign through a Ragged, or assign one to a tensor. Use its flat values, "
        "as in table[ids.values] = rows.values."
    )


def _ids(batch: _ragged.Ragged) -> Tensor:
    ids = batch.flat_values
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise IndexError(f"{_OP}: the index must hold integers, got {ids.dtype}.")
    return as_int64(_OP, "the index", ids, IndexError)

"""The int8 copies of a frozen model's other large matrices, each made when it is first scanned."""

import threading
import weakref
from typing import Any

from torch import Tensor

from padless import _torch
from padless._core.route import tracing
from padless.ops.tables import Int8Table, quantize_table

_copies: "weakref.WeakValueDictionary[int, Int8Copy]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Int8Copy:
    """While this lives, `linear_topk` scans `tensors[name]` in int8. Pickles name this class.

    `tensors` are a module's own parameters or buffers, which loading and `.to` may replace.
    """

    def __init__(self, tensors: dict[str, Any], name: str) -> None:
        self._tensors, self._name = tensors, name
        self._made: tuple[Any, int, Int8Table | None] = (lambda: None, 0, None)
        _copies[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Int8Copy, (self._tensors, self._name)

    def _table(self, whole: Tensor) -> Int8Table | None:
        if whole.is_inference():  # which does not count its writes
            return None
        storage, version = whole.untyped_storage(), _torch.version(whole)
        with _lock:
            if self._made[0]() is not storage or self._made[1] != version:
                try:
                    table = quantize_table("", "", whole) if whole.is_cpu else None
                except ValueError:  # it is not finite, which the float scan can take
                    table = None
                self._made = weakref.ref(storage), version, table
            return self._made[2]


def int8_copy_of(weight: Tensor) -> Tensor | None:
    """The int8 form of `weight`, if it is such a matrix, or a run of its rows."""
    if tracing() or not _copies or weight.requires_grad or _torch.transformed():
        return None
    storage = weight.untyped_storage()
    for reference in _copies.valuerefs():
        if (copy := reference()) is None or (whole := copy._tensors.get(copy._name)) is None:
            continue
        if whole is weight:
            return copy._table(whole)
        if whole.untyped_storage() is storage and (rows := _rows_of(whole, weight)):
            table = copy._table(whole)
            return None if table is None else table[rows]
    return None


def _rows_of(whole: Tensor, view: Tensor) -> slice | None:
    rows, width = view.shape
    alike = whole.shape[1:] == (width,) and whole.dtype is view.dtype
    if not (alike and width and whole.is_contiguous() and view.is_contiguous()):
        return None
    first, rest = divmod(int(view.storage_offset() - whole.storage_offset()), width)
    return slice(first, first + rows) if not rest and 0 <= first <= whole.shape[0] - rows else None

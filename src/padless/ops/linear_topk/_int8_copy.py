"""The int8 copies of a frozen model's other large matrices, each made when it is first scanned."""

import threading
import weakref
from typing import Any

from torch import Tensor

from padless import _torch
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
        storage, version = whole.untyped_storage(), _torch.version(whole)
        with _lock:
            if self._made[0]() is not storage or self._made[1] != version:
                try:
                    table = quantize_table("", "", whole)
                except ValueError:  # it is not finite, which the float scan can take
                    table = None
                self._made = weakref.ref(storage), version, table
            return self._made[2]


def int8_copy_of(weight: Tensor) -> Tensor | None:
    """The int8 form of `weight`, if it is such a matrix, or a run of its rows."""
    if not _copies or weight.requires_grad or not (weight.is_cpu and weight.is_contiguous()):
        return None
    storage = weight.untyped_storage()
    for reference in _copies.valuerefs():
        copy = reference()
        whole = None if copy is None else copy._tensors.get(copy._name)
        if copy is None or whole is None or whole.untyped_storage() is not storage:
            continue
        rows, width = weight.shape
        first, rest = divmod(weight.storage_offset() - whole.storage_offset(), max(width, 1))
        fits = whole.shape[1:] == (width,) and not rest and 0 <= first <= whole.shape[0] - rows
        # An inference tensor does not count its writes.
        if (
            fits
            and whole.dtype is weight.dtype
            and whole.is_contiguous()
            and not whole.is_inference()
        ):
            table = copy._table(whole)
            if table is not None:
                return table if rows == whole.shape[0] else table[first : first + rows]
    return None

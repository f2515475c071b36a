"""Host memory for tables and messages, which avoids copies and page faults."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from padless import _torch
from padless._backend import native

_HUGE_PAGE = 2**21


class Growable:
    """An array whose first dimension grows. Room that is not yet written takes no memory."""

    def __init__(self, row_shape: Sequence[int], dtype: torch.dtype) -> None:
        self._row_shape, self._dtype = tuple(row_shape), dtype
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self._view: Tensor | None = None

    def view(self, rows: int) -> Tensor:
        """The first `rows`. While a caller keeps a view, growing has to copy."""
        if self._view is None or self._view.shape[0] != rows:
            with torch.inference_mode(False):
                data = torch.from_numpy(np.frombuffer(self._memory, np.uint8))
                data = data[: rows * self._row_bytes].view(self._dtype)
                self._view = data.view(rows, *self._row_shape)
        return self._view

    def reserve(self, rows: int) -> None:
        needed, size = rows * self._row_bytes, len(self._memory)
        if needed <= size:
            return
        size = max(needed, size * 5 // 4)
        page = _HUGE_PAGE if size >= 4 * _HUGE_PAGE else mmap.PAGESIZE
        size += -size % page
        self._view = None
        try:
            self._memory.resize(size)  # moves the pages, not their contents
        except (BufferError, SystemError):  # a view lives, or the system has no mremap
            larger = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            larger.write(self._memory)
            self._memory = larger
        if page == _HUGE_PAGE:
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)


def recycled(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialized tensor. Faulting in a large one afresh would cost more than filling it."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**18:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    memory = _torch.from_dlpack(native().scratch_tensor([(size + 7) // 8 * 2]))
    return memory.view(torch.uint8)[:size].view(dtype).view(*shape)


def join(pieces: Sequence[Tensor]) -> Tensor:
    """`torch.cat` of contiguous host tensors, with no copy if they lie end to end already."""
    first, *rest = [piece for piece in pieces if piece.numel()] or pieces[:1]
    if not rest:
        return first
    shape = (first.shape[0] + sum(piece.shape[0] for piece in rest), *first.shape[1:])
    storage, end = first.untyped_storage().data_ptr(), first.data_ptr() + first.nbytes
    for piece in rest:
        if piece.data_ptr() != end or piece.untyped_storage().data_ptr() != storage:
            return torch.cat([first, *rest], out=recycled(shape, first.dtype))
        end += piece.nbytes
    return first.as_strided((math.prod(shape),), (1,)).view(shape)

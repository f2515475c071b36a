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
    """An array whose first dimension grows. Room that is not yet written takes no memory.

    Attributes:
        tensor: The rows that were last reserved. While a caller keeps it, growing has to copy.
    """

    def __init__(self, row_shape: Sequence[int], dtype: torch.dtype) -> None:
        self._row_shape, self._dtype = tuple(row_shape), dtype
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self.tensor = self._view(0)

    def reserve(self, rows: int) -> None:
        size = max(rows * self._row_bytes, len(self._memory))
        page = _HUGE_PAGE if size >= 4 * _HUGE_PAGE else mmap.PAGESIZE
        size += -size % page
        try:
            del self.tensor
            self._memory.resize(size)  # moves the pages, not their contents
        except (BufferError, SystemError):  # a view lives, or the system has no mremap
            larger = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            larger.write(self._memory)
            self._memory = larger
        finally:
            self.tensor = self._view(min(rows, len(self._memory) // self._row_bytes))
        if page == _HUGE_PAGE:
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)

    def _view(self, rows: int) -> Tensor:
        with torch.inference_mode(False):
            data = torch.from_numpy(np.frombuffer(self._memory, np.uint8))
            return data[: rows * self._row_bytes].view(self._dtype).view(rows, *self._row_shape)


def recycled(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialized tensor. Faulting in a large one afresh would cost more than filling it."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**18:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    memory = _torch.from_dlpack(native().scratch_tensor([(size + 7) // 8 * 2]))
    return memory.view(torch.uint8)[:size].view(dtype).view(*shape)


def split(tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """`tensor.split(sizes)`, at a fraction of the cost when there are few."""
    return (tensor,) if len(sizes) == 1 else tensor.split_with_sizes(list(sizes))


def join(pieces: Sequence[Tensor]) -> Tensor:
    """`torch.cat` of contiguous host tensors, with no copy if they lie end to end already."""
    if len(pieces) == 1:
        return pieces[0]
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

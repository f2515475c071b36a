"""Large CPU tensors without the cost of faulting in their pages one by one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._backend import CPU_BUILDS, backend_for, native

# Below this, torch's allocator reuses memory by itself.
_SMALLEST_POOLED = 2**20
_CPU = torch.device("cpu")


def pooled_empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialized CPU tensor whose memory returns to the kernels' pool when it dies.

    Its storage cannot be resized, so use it for what backward needs and for gradients, and not
    for results that users get.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED or backend_for("cpu") not in CPU_BUILDS:
        return torch.empty(size=shape, dtype=dtype, device=_CPU)  # by position it parses slowly
    memory = _torch.from_dlpack(native().scratch_tensor([(size + 3) // 4]))
    empty: Any = torch.empty(0, dtype=dtype, device="cpu")  # the stubs of `set_` require strides
    return empty.set_(memory.untyped_storage(), 0, shape)


def prefer_huge_pages(table: Tensor) -> Tensor:
    """Ask for huge pages under a table that is not yet written, so rows cost fewer TLB misses."""
    plain = type(table) in (Tensor, torch.nn.Parameter) and table.is_cpu and table.is_contiguous()
    if plain and table.nbytes >= 2**22 and backend_for("cpu") in CPU_BUILDS:
        native().prefer_huge_pages(table.detach().view(-1).view(torch.uint8))
    return table

"""The definition of dropout_add and of its mask, in plain PyTorch."""

import torch
from torch import Tensor

from padless._core.dtypes import wide_dtype
from padless._core.philox import cutoff, philox


def dropout_add(x: Tensor, y: Tensor | None, seed: Tensor, p: float, scale: float) -> Tensor:
    wide = wide_dtype(x.dtype)
    base = x.new_zeros((), dtype=wide) if y is None else y.to(wide)
    kept = draws(seed, x.numel()).reshape(x.shape) >= cutoff(seed, p)
    return torch.where(kept, x.to(wide) * scale + base, base).to(x.dtype)


def draws(seed: Tensor, count: int) -> Tensor:
    """The 16-bit numbers of the Philox stream of `seed`, from counter 0."""
    return philox(seed, torch.arange((count + 7) // 8, device=seed.device)).flatten()[:count]

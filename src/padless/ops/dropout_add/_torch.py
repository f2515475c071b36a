"""dropout_add from torch's own kernels."""

import torch
from torch import Tensor

from padless.ops.dropout_add import _reference


def with_stored_mask(x: Tensor, y: Tensor | None, p: float, scale: float) -> Tensor:
    """With torch's random numbers: the reference's would take some hundred launches."""
    dropped = torch.empty_like(x, dtype=torch.bool, memory_format=torch.contiguous_format)
    # A product with the mask would let a dropped infinity or NaN through.
    kept = torch.where(dropped.bernoulli_(p), 0, x)
    return kept * scale if y is None else torch.add(y, kept, alpha=scale)


def dropout_add(
    x: Tensor, y: Tensor | None, out: Tensor, seed: Tensor, p: float, scale: float
) -> None:
    """For a program that was exported on another back end, whose backward pass redraws the mask."""
    out.copy_(_reference.dropout_add(x, y, seed, p, scale))

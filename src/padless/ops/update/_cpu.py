"""The update kernel. Another back end is a module with this same function."""

from collections.abc import Sequence

import torch

from padless._backend import native
from padless.ops.lookup._cpu import sum_by_id
from padless.ops.update._rules import Update


def update(op: str, updates: Sequence[Update]) -> None:
    """Apply updates whose tensors are contiguous, or raise IndexError and apply none of them."""
    kernel = native()
    merged = []
    for target, rows, grad, keys, distinct in updates:
        if rows is not None and not distinct and not kernel.ascending(rows):
            rows, grad = sum_by_id(rows, grad.view(rows.shape[0], target.width))
        merged.append((target, rows, grad, keys))
    kernel.update(op, merged, torch.get_num_threads())

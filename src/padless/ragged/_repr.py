"""The text form of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless.ragged import _ragged

# Longer dimensions show this many entries at each end.
_EDGE = 3
_LINE = 70


def describe(batch: _ragged.Ragged) -> str:
    flat = batch.flat_values
    if not isinstance(flat, Tensor) or not isinstance(batch.offsets, Tensor):
        # A pytree can put anything in place of the tensors.
        return f"Ragged(values={batch.values!r}, offsets={batch.offsets!r})"
    details = [f"shape={batch.shape}"]
    if flat.dtype not in (torch.get_default_dtype(), torch.int64, torch.bool):
        details.append(f"dtype={flat.dtype}")
    if not flat.is_cpu:
        details.append(f"device='{flat.device}'")
    if flat.requires_grad:
        details.append("requires_grad=True")
    try:
        rows = _format(batch, indent=len("Ragged("))
    except RuntimeError:
        # Meta tensors, and those of a trace or a torch.func transform, have no data to show.
        rows = "[...]"
    return f"Ragged({rows}, {', '.join(details)})"


def _format(value: Any, indent: int) -> str:
    if value.dim() == 0:
        number = value.item()
        return repr(float(f"{number:.4g}")) if isinstance(number, float) else repr(number)
    count = len(value)
    shown: Sequence[int | None] = range(count)
    if count > 2 * _EDGE + 1:
        shown = [*range(_EDGE), None, *range(count - _EDGE, count)]
    entries = ["..." if at is None else _format(value[at], indent + 1) for at in shown]
    line = ", ".join(entries)
    if value.dim() > 1 and len(line) > _LINE:
        line = (",\n" + " " * (indent + 1)).join(entries)
    return f"[{line}]"

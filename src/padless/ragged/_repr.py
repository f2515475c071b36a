"""The text form of a batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from padless.ragged import _ragged

# Longer dimensions show this many entries at each end.
_EDGE = 3
_LINE = 100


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
        rows = _entries(batch)
    except RuntimeError:
        # Meta tensors, and those of a trace or a torch.func transform, have no data to show.
        rows = ["..."]
    suffix = ", ".join(details)
    text = f"Ragged([{', '.join(rows)}], {suffix})"
    if len(text) <= _LINE:
        return text
    return "Ragged([" + ",\n        ".join(rows) + f"], {suffix})"


def _entries(values: Any) -> list[str]:
    count = len(values)
    if count <= 2 * _EDGE + 1:
        return [_format(values[at]) for at in range(count)]
    head, tail = range(_EDGE), range(count - _EDGE, count)
    return [*(_format(values[at]) for at in head), "...", *(_format(values[at]) for at in tail)]


def _format(value: Any) -> str:
    if value.dim() > 0:
        return f"[{', '.join(_entries(value))}]"
    number = value.item()
    return repr(float(f"{number:.4g}")) if isinstance(number, float) else repr(number)

"""Conversions between rows laid end to end and a padded tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from padless._core.checks import Integers, as_integers, check_choice, check_fill, check_integer
from padless._core.late_errors import await_checks
from padless.ops import segments


def checked_lengths(
    op: str, padded: Tensor, lengths: Integers, batch_first: bool
) -> tuple[Tensor, Tensor, int | None]:
    """Check `lengths` against a padded tensor. Returns lengths, offsets and the longest length."""
    if not isinstance(padded, Tensor):
        raise TypeError(f"{op}: the padded batch must be a tensor, got {type(padded).__name__}.")
    if padded.dim() < 2:
        raise ValueError(
            f"{op}: the padded batch must have shape {'[B, T' if batch_first else '[T, B'}, ...], "
            f"got {list(padded.shape)}."
        )
    count, width = padded.shape[:2] if batch_first else (padded.shape[1], padded.shape[0])
    lengths = as_integers(op, "lengths", lengths)
    if lengths.shape[0] != count:
        raise ValueError(
            f"{op}: the padded batch has {count} rows (batch_first={batch_first}), but lengths "
            f"has {lengths.shape[0]}."
        )
    return lengths, *segments.offsets_from_lengths(op, lengths, width=width)


def unpad(
    op: str, padded: Tensor, lengths: Integers, batch_first: bool, side: str = "right"
) -> tuple[Tensor, Tensor, int | None]:
    """The real items of a padded tensor, their offsets, and the longest length."""
    check_choice(op, "padding_side", side, ("left", "right"))
    lengths, offsets, longest = checked_lengths(op, padded, lengths, batch_first)
    total = None
    if not torch.compiler.is_compiling():
        # The result's size has to reach the host in any case, so it can check the lengths too.
        if longest is None:
            return unpad(op, padded, lengths.cpu(), batch_first, side)
        total = int(offsets[-1])
    offsets = segments.to_device(offsets, padded.device)
    rows, steps = segments.coordinates(offsets, total)
    if side == "left":
        width = padded.shape[1 if batch_first else 0]
        steps = steps + (width - segments.lengths_of(offsets)).index_select(0, rows)
    return segments.from_grid(padded, rows, steps, batch_first), offsets, longest


def pad(
    values: Tensor,
    offsets: Tensor,
    longest: int | None,
    fill: float,
    width: int | None,
    batch_first: bool,
    side: str,
) -> Tensor:
    op = "Ragged.to_padded"
    if side not in ("left", "right"):
        raise ValueError(f"{op}: padding_side must be 'left' or 'right', got {side!r}.")
    check_fill(op, "fill", fill, values.dtype)
    lengths = segments.lengths_of(offsets)
    if width is None:
        width = longest if longest is not None else segments.padded_width(lengths)
    elif not isinstance(width, torch.SymInt) and (width := check_integer(op, "length", width)) < 0:
        raise ValueError(f"{op}: length must be at least 0, got {width}.")
    elif longest is None or longest > width:
        offsets, _ = segments.offsets_from_lengths(op, lengths, width=width)

    rows, steps = segments.coordinates(offsets, values.shape[0])
    if side == "left":
        steps = steps + (width - lengths).index_select(0, rows)
    if longest is None:
        # Stay in bounds while the device's check of the lengths is still to come.
        steps = steps.clamp(0, width - 1)
        if not torch.compiler.is_compiling() and values.shape[0] > lengths.shape[0] * width:
            await_checks(offsets)  # it is certain to be bad, and the grid may be empty
    if batch_first:
        return segments.to_grid(values, rows, steps, (lengths.shape[0], width), fill)
    return segments.to_grid(values, steps, rows, (width, lengths.shape[0]), fill)

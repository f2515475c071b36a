"""Checks of ids and offsets for torch's kernels, which would kill a CUDA context on a bad one.

On the CPU the `safe_` functions raise at once. On a GPU they return a copy that is in range, and a
later call raises.
"""

from typing import Any

import torch
from torch import Tensor

from padless._core.checks import first_true
from padless._core.define import define_op
from padless._core.late_errors import await_checks, check_contents
from padless.ops.segments import checked_offsets

# Up to this many numbers, a list is quicker to check than a tensor.
_FEW = 128
# Up to this many ids on a device are checked by the host, which saves a launch and a copy.
_MOST_COPIED = 2**14


def check_ids(op: str, ids: Tensor, rows: int) -> None:
    """Raise IndexError unless every id is a row of the table. This waits for the device."""
    if not torch.compiler.is_compiling():
        check_contents(_check_ids, op, torch.func.debug_unwrap(ids), rows)
        await_checks(ids)


def safe_ids(op: str, ids: Tensor, rows: int) -> Tensor:
    if not on_device(ids):
        _check_ids(op, ids, rows)
        return ids
    if rows == 0 or ids.numel() == 0:
        check_ids(op, ids, rows)
        return ids

    def check(least: Tensor, most: Tensor) -> None:
        if least < 0 or int(most) >= rows:
            _check_ids(op, ids.cpu(), rows)
            bad = least if least < 0 else most  # the ids have been overwritten since
            raise IndexError(f"{op}: id {int(bad)} is out of range for a table of {rows} rows.")

    if ids.numel() <= _MOST_COPIED:
        check_contents(_check_ids, op, ids, rows)
    else:
        check_contents(check, *ids.aminmax())
    return ids.clamp(0, min(rows - 1, torch.iinfo(ids.dtype).max))


def safe_offsets(op: str, offsets: Tensor, total: int) -> Tensor:
    if not on_device(offsets):
        return offsets if offsets_rise(offsets, total) else checked_offsets(op, offsets, total)[0]
    safe = checked_offsets(op, offsets, total)[0].clamp(0, total)
    safe[0].zero_()
    safe[-1].fill_(total)
    return safe.cummax(0).values


def offsets_rise(offsets: Tensor, total: int, has_last: bool = True) -> bool:
    """Whether offsets on the CPU go from 0 to `total`, or towards it, and never fall."""
    if offsets.numel() <= _FEW:
        values: Any = offsets.tolist()
        never_fall = values == sorted(values)
    else:
        values = offsets.numpy()
        never_fall = bool((values[1:] >= values[:-1]).all())
    ends = values[-1] == total if has_last else values[-1] <= total
    return never_fall and values[0] == 0 and ends


def on_device(tensor: Tensor) -> bool:
    """Whether reading `tensor` would mean a wait."""
    return not tensor.is_cpu


@define_op(
    "signed_ids",
    fake=lambda op, ids, rows: ids.long(),
    onnx=lambda op, ids, rows: ids.long(),
)
def signed_ids(op: str, ids: Tensor, rows: int) -> Tensor:
    """uint64 ids as int64. They are checked first, or an error would name a negative id."""
    check_contents(_check_ids, op, torch.func.debug_unwrap(ids), rows)
    return ids.long()


def _check_ids(op: str, ids: Tensor, rows: int) -> None:
    signed, count = ids.long() if ids.dtype == torch.uint64 else ids, ids.numel()
    values = signed.tolist() if count <= _FEW and ids.ndim == 1 else None
    if count and values is None:
        values = [bound.item() for bound in signed.aminmax()]
    if values and (min(values) < 0 or max(values) >= rows):
        at = first_true(((signed < 0) | (signed.long() >= rows)).flatten())
        raise IndexError(
            f"{op}: id {ids.flatten()[at].item()} at position {at} is out of range for a table of "
            f"{rows} rows."
        )

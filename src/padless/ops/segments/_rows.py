"""From offsets to lengths, row ids and positions, and back."""

from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._core.define import define_op
from padless._core.late_errors import await_checks

# NumPy's ops start sooner than torch's, and use one thread.
_MOST_FOR_NUMPY = 2**15


def running_sum(lengths: Tensor) -> Tensor:
    """The offsets of rows of these lengths, which are not checked."""
    return torch.constant_pad_nd(lengths.cumsum(0), (1, 0))


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def count_above(sizes: Tensor, least: int = 0) -> Tensor:
    """How many `sizes` are above 0, above 1, and so on: at least `least` counts.

    This turns lengths into a PackedSequence's batch sizes, and those back into sorted lengths.
    """
    return sizes.shape[0] - sizes.bincount(minlength=least + 1).cumsum(0)[:-1]


def row_ids(offsets: Tensor, total: int | None = None) -> Tensor:
    """For each item, the row that it is in."""
    if torch.compiler.is_exporting():
        return count_rows(offsets, total)
    if total is None or offsets.is_cpu:
        return torch.repeat_interleave(lengths_of(offsets), output_size=total)
    return search_rows(offsets, total)


def search_rows(offsets: Tensor, total: int) -> Tensor:
    """Slower on a CPU, but it names real rows even if the offsets later fail their check."""
    return torch.searchsorted(offsets[1:-1], torch.arange(total, device=offsets.device), right=True)


def count_rows(offsets: Tensor, total: Any) -> Tensor:
    """By counting the rows that have ended: ONNX has no search, and its repeat is quadratic."""
    if total is None:
        total = offsets[-1].item()
        _torch.check(total >= 0)
    ends = offsets[1:].clamp(0, total)
    ended = ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)
    return ended[:-1].clamp(max=ends.shape[0] - 1)


def coordinates(offsets: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For each item, its row and its step within that row.

    Passing `total`, the last offset, saves a wait for the device.
    """
    rows = row_ids(offsets, total)
    items = torch.arange(rows.shape[0], device=offsets.device)
    return rows, items - offsets.index_select(0, rows)


def steps_in_rows(offsets: Tensor, total: int) -> Tensor:
    """For each item, its step within its row. The offsets have been checked."""
    eager = type(offsets) is Tensor and not (torch.compiler.is_compiling() or _torch.intercepted())
    if not (eager and offsets.is_cpu and total <= _MOST_FOR_NUMPY):
        return coordinates(offsets, total)[1]
    bounds = offsets.numpy()
    starts = torch.from_numpy(bounds[:-1].repeat(bounds[1:] - bounds[:-1]))
    return torch.arange(total, device=offsets.device).sub_(starts)


def padded_width(lengths: Tensor) -> int:
    """The longest length. This waits for the device."""
    await_checks(lengths)
    return _exported_width(lengths) if torch.compiler.is_exporting() else longest_length(lengths)


def longest_length(lengths: Tensor, least: int = 0) -> int:
    longest: int = torch.constant_pad_nd(lengths, (1, 0)).max().item()  # type: ignore[assignment]
    _torch.check(longest >= least)
    return longest


# Attention, for one, asks whether a size is 0 or 1, which an export cannot answer of one that
# depends on data. As an op, this gives the answer again each time that the graph is traced.
@define_op(
    "padded_width",
    fake=lambda lengths: _torch.assume_general(torch.library.get_ctx().new_dynamic_size()),
    onnx=lambda lengths: longest_length(lengths, least=2),  # ONNX drops the assertion
)
def _exported_width(lengths: Tensor) -> int:
    return longest_length(lengths)

"""Moving items from one layout to another, with one copy each way.

An index here never names a position twice. So `take` and `spread` are each other's gradient,
and neither has to accumulate.
"""

from typing import Any

import torch
from torch import Tensor

from padless.ragged._checks import await_checks


def take(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`."""
    if torch.compiler.is_compiling():
        if torch.fx.experimental.symbolic_shapes.statically_known_true(source.shape[0] == 0):
            # Inductor cannot index an empty tensor, even with an index that will be empty.
            source = torch.cat([source, source.new_zeros(1, *source.shape[1:])])
    elif source.requires_grad and torch.is_grad_enabled():
        return _Take.apply(source, index)
    return source.index_select(0, index)


def spread(values: Tensor, index: Tensor, size: int, fill: float = 0) -> Tensor:
    """A tensor of `size` items, with `values` at `index` and `fill` everywhere else."""
    if not torch.compiler.is_compiling() and index.shape[0] == size:
        # A permutation leaves nothing to fill, and gathering is twice as fast as scattering.
        return take(values, invert(index))
    return values.new_full((size, *values.shape[1:]), fill).index_put_((index,), values)


def invert(permutation: Tensor) -> Tensor:
    positions = torch.arange(permutation.shape[0], device=permutation.device)
    # Where a GPU has yet to report bad lengths, some places are not written.
    start = torch.empty_like if permutation.is_cpu else torch.zeros_like
    return start(permutation).scatter_(0, permutation, positions)


class _Take(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, index: Tensor) -> Tensor:
        return source.index_select(0, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        source, index = inputs
        ctx.size = source.shape[0]
        ctx.save_for_backward(index)
        ctx.save_for_forward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        return spread(grad, index, ctx.size), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return take(tangent, *ctx.saved_tensors)


def row_of_each_item(offsets: Tensor, total: int | None = None) -> Tensor:
    if torch.compiler.is_exporting():
        return count_rows(offsets, total)
    if total is None or offsets.is_cpu:
        return torch.repeat_interleave(offsets[1:] - offsets[:-1], output_size=total)
    return search_rows(offsets, total)


def search_rows(offsets: Tensor, total: int) -> Tensor:
    """Slower on a CPU, but it names real rows even if the offsets later fail their check."""
    return torch.searchsorted(offsets[1:-1], torch.arange(total, device=offsets.device), right=True)


def count_rows(offsets: Tensor, total: Any) -> Tensor:
    """By counting the rows that have ended: ONNX has no search, and its repeat is quadratic."""
    if total is None:
        total = offsets[-1].item()
        torch._check(total >= 0)
    ends = offsets[1:].clamp(0, total)
    ended = ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)
    return ended[:-1].clamp(max=ends.shape[0] - 1)


def coordinates(offsets: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For each item, its row and its step within that row.

    Passing `total`, the last offset, saves a wait for the device.
    """
    rows = row_of_each_item(offsets, total)
    items = torch.arange(rows.shape[0], device=offsets.device)
    return rows, items - offsets.index_select(0, rows)


def from_grid(grid: Tensor, rows: Tensor, steps: Tensor, batch_first: bool) -> Tensor:
    """The items at (`rows`, `steps`) of a padded tensor."""
    if not torch.compiler.is_compiling() and grid.stride(0) < grid.stride(1):
        # Flattening a transposed tensor would copy all its padding.
        grid, batch_first = grid.transpose(0, 1), not batch_first
    outer, inner = (rows, steps) if batch_first else (steps, rows)
    return take(grid.flatten(0, 1), outer * grid.shape[1] + inner)


def to_grid(
    values: Tensor, outer: Tensor, inner: Tensor, shape: tuple[int, int], fill: float
) -> Tensor:
    """A padded tensor that starts with `shape`, with `values` at (`outer`, `inner`)."""
    flat = spread(values, outer * shape[1] + inner, shape[0] * shape[1], fill)
    return flat.view(*shape, *values.shape[1:])


def to_device(index: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    """Move offsets or indices, without waiting for the work that is queued on a GPU."""
    if index.device == device:
        return index
    await_checks(index)
    if not (index.is_cpu and device.type == "cuda") or torch.compiler.is_compiling():
        return index.to(device)
    # Pageable memory is staged before the call returns, so later writes cannot reach the copy.
    return index.to(device, non_blocking=non_blocking or not index.is_pinned())

"""Moving items from one layout to another, with one copy each way.

An index here never names a position twice. So `gather_items` and `scatter_items` are each other's
gradient, and neither has to accumulate.
"""

from typing import Any

import torch
from torch import Tensor

from padless._core.late_errors import await_checks

# torch cannot index these dtypes, so their bits are moved as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def gather_items(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`."""
    if torch.compiler.is_compiling():
        if torch.fx.experimental.symbolic_shapes.statically_known_true(source.shape[0] == 0):
            # Inductor cannot index an empty tensor, even with an index that will be empty.
            source = with_spare_row(source)
    elif source.requires_grad and torch.is_grad_enabled():
        return _Gather.apply(source, index)
    return select_items(source, index)


def select_items(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`, for an index that may repeat."""
    if source.dtype in _SIGNED:
        return source.view(_SIGNED[source.dtype]).index_select(0, index).view(source.dtype)
    return source.index_select(0, index)


def scatter_items(values: Tensor, index: Tensor, size: int, fill: float = 0) -> Tensor:
    """A tensor of `size` items, with `values` at `index` and `fill` everywhere else."""
    if not torch.compiler.is_compiling() and index.shape[0] == size:
        # A permutation leaves nothing to fill, and gathering is twice as fast as scattering.
        return gather_items(values, invert(index))
    out = values.new_full((size, *values.shape[1:]), fill)
    if values.dtype not in _SIGNED:
        return out.index_put_((index,), values)
    out.view(_SIGNED[out.dtype]).index_put_((index,), values.view(_SIGNED[out.dtype]))
    return out


def invert(permutation: Tensor) -> Tensor:
    positions = torch.arange(permutation.shape[0], device=permutation.device)
    # Where a GPU has yet to report bad lengths, some places are not written.
    start = torch.empty_like if permutation.is_cpu else torch.zeros_like
    return start(permutation).scatter_(0, permutation, positions)


class _Gather(torch.autograd.Function):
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
        return scatter_items(grad, index, ctx.size), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return gather_items(tangent, *ctx.saved_tensors)


def from_grid(grid: Tensor, rows: Tensor, steps: Tensor, batch_first: bool) -> Tensor:
    """The items at (`rows`, `steps`) of a padded tensor."""
    if not torch.compiler.is_compiling() and grid.stride(0) < grid.stride(1):
        # Flattening a transposed tensor would copy all its padding.
        grid, batch_first = grid.transpose(0, 1), not batch_first
    outer, inner = (rows, steps) if batch_first else (steps, rows)
    return gather_items(grid.flatten(0, 1), outer * grid.shape[1] + inner)


def to_grid(
    values: Tensor, outer: Tensor, inner: Tensor, shape: tuple[int, int], fill: float
) -> Tensor:
    """A padded tensor that starts with `shape`, with `values` at (`outer`, `inner`)."""
    flat = scatter_items(values, outer * shape[1] + inner, shape[0] * shape[1], fill)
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


def with_spare_row(values: Tensor) -> Tensor:
    """`values` and then a row of zeros, for the positions that have nothing to read."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])

"""The lookup op's kernels. Another back end is a module with these same functions.

Every tensor is contiguous. Every function that takes a `Call` checks its ids and offsets itself,
and raises IndexError or ValueError before it changes a table. `grad` and `winners` are
`[B, width]`. Only `sparse_gradients` and `sum_by_id`, whose sizes depend on the ids, need to wait
for a device.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from padless._backend import native
from padless.ops.lookup._call import Call

if TYPE_CHECKING:
    from padless.ops.update._rules import Target

Rows = tuple[Tensor, Tensor]


def forward(call: Call, out: Tensor, winners: Tensor | None) -> None:
    """Write all of `out`.

    In the columns of max and min lookups, int32 `winners` gets the place in its bag, padding
    counted, of the row that each result came from, or -1 for an empty bag.
    """
    native().lookup(call, out, winners, torch.get_num_threads())


def weight_gradients(call: Call, grad: Tensor, outs: Sequence[Tensor | None]) -> None:
    """For each lookup whose `outs` is not None, write the `[N]` gradient of its weights."""
    native().weight_gradients(call, grad, outs, torch.get_num_threads())


def dense_gradients(
    call: Call, grad: Tensor, winners: Tensor | None, outs: Sequence[Tensor | None]
) -> None:
    """For each table whose `outs` is not None, write all of its gradient, summed in float32."""
    if call.lookups[0].ids is None:
        native().spread_gradient(call, grad, winners, outs[0], torch.get_num_threads())
    else:
        native().dense_gradients(call, grad, winners, outs, torch.get_num_threads())


def sparse_gradients(
    call: Call, grad: Tensor, winners: Tensor | None, wanted: Sequence[bool]
) -> list[Rows]:
    """For each wanted table, the `[U]` int64 rows used, ascending, and their `[U, D]` gradients.

    Padding is not used, nor are the ids that first and last pass over.
    """
    results: list[Any] = []

    def allocate(counts: list[int]) -> list[Rows | None]:
        for count, (_, width), is_wanted in zip(counts, call.shapes, wanted, strict=True):
            results.append(_new_rows(count, width, grad.dtype) if is_wanted else None)
        return results

    native().sparse_gradients(call, grad, winners, wanted, allocate, torch.get_num_threads())
    return [rows for rows in results if rows is not None]


def update_tables(
    call: Call, grad: Tensor, winners: Tensor | None, targets: Sequence["Target | None"]
) -> None:
    """Apply to each table's target what `sparse_gradients` would return, without storing it."""
    native().update_tables(call, grad, winners, targets, torch.get_num_threads())


def sum_by_id(ids: Tensor, values: Tensor) -> Rows:
    """See `padless.ops.lookup.sum_by_id`."""
    results: list[Rows] = []

    def allocate(counts: list[int]) -> list[Rows]:
        dtype = torch.promote_types(values.dtype, torch.float32)
        results.append(_new_rows(counts[0], values.shape[1], dtype))
        return results

    native().sum_by_id(ids, values, allocate, torch.get_num_threads())
    return results[0]


def _new_rows(count: int, width: int, dtype: torch.dtype) -> Rows:
    ids = torch.empty(count, dtype=torch.int64, device="cpu")
    size = count * width * dtype.itemsize
    if size < 2**20:
        return ids, torch.empty(count, width, dtype=dtype, device="cpu")
    # Faulting in fresh pages would cost more than the rest of the step.
    memory = from_dlpack(native().scratch_tensor([(size + 3) // 4]))
    values = torch.empty(0, dtype=dtype, device="cpu")
    return ids, values.set_(memory.untyped_storage(), 0, (count, width), (width, 1))

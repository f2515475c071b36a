"""From what users pass to the fields of a `Lookup`."""

import math
import operator

import torch
from torch import Tensor

from padless._core.checks import (
    check_choice,
    check_floats,
    check_number,
    check_same_device,
    check_storage,
    is_integer,
)
from padless._core.dtypes import wide_dtype
from padless.ops.tables._bounds import signed_ids
from padless.ops.tables._call import MODES, SQRTN, UNSET
from padless.ragged import Ragged, with_same_rows

# Ids that are converted, since the kernels read only int32 and int64.
OTHER_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.uint64)


def table_shape(op: str, name: str, table: Tensor) -> tuple[int, int]:
    shape = check_storage(op, name, check_floats(op, name, table)).shape
    if len(shape) != 2:
        raise ValueError(f"{op}: {name} must have shape [rows, width], got {list(shape)}.")
    return shape[0], shape[1]


def checked_ids(op: str, ids: object, table: Tensor) -> Tensor:
    """`ids` as int32 or int64."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"{op}: ids must be a Ragged or a tensor, got {type(ids).__name__}.")
    if ids.layout != torch.strided or ids.is_nested:
        raise TypeError(f"{op}: ids must be a Ragged or a dense tensor, got layout {ids.layout}.")
    if not (ids.is_cpu and table.is_cpu):
        check_same_device(op, "ids", ids, "the table", table)
    check_count(op, check_storage(op, "ids", ids).numel(), 32)
    dtype = ids.dtype
    if dtype == torch.int64 or dtype == torch.int32:
        return ids
    if dtype == torch.uint64:
        return signed_ids(op, ids, table.shape[0])
    # Empty lists make a tensor of floats, so with no ids any dtype will do.
    if dtype not in OTHER_INTEGERS and ids.numel():
        raise TypeError(f"{op}: ids must be integers, got {dtype}.")
    return ids.long()


def check_count(op: str, count: int, bits: int) -> None:
    """The kernels number a table's ids in 32 bits, and the argmax of a max or min in 31."""
    if not torch.compiler.is_compiling() and count >= 1 << bits:
        raise ValueError(
            f"{op}: got {count} ids or items, but this takes fewer than 2^{bits} in a call. "
            "Use smaller batches."
        )


def mode_number(op: str, mode: str) -> int:
    check_choice(op, "mode", mode, MODES)
    return MODES[mode]


def padding_row(op: str, padding_idx: int | None, rows: int) -> int:
    if padding_idx is None:
        return UNSET
    if type(padding_idx) is int and 0 <= padding_idx < rows:
        return padding_idx
    if not is_integer(padding_idx):
        raise TypeError(f"{op}: padding_idx must be an integer or None, got {padding_idx!r}.")
    row = padding_idx if isinstance(padding_idx, int) else operator.index(padding_idx)
    if not -rows <= row < rows:
        raise ValueError(f"{op}: padding_idx {row} is out of range for a table of {rows} rows.")
    return row + rows if row < 0 else row


def norm_limit(op: str, max_norm: float | None) -> float:
    if max_norm is None:
        return float(UNSET)
    check_number(op, "max_norm", max_norm)
    if not max_norm >= 0:
        raise ValueError(f"{op}: max_norm must be at least 0, got {max_norm!r}.")
    return float(UNSET if max_norm == math.inf else max_norm)


def flat_weights(
    op: str, weights: Ragged | Tensor, batch: Ragged | Tensor, mode: int, table: Tensor
) -> Tensor:
    """`[N]` weights, one for each item of `batch`, in the dtype that `table` is summed in."""
    if mode > SQRTN:
        raise ValueError(
            f"{op}: weights need mode 'sum', 'mean' or 'sqrtn', got {list(MODES)[mode]!r}."
        )
    if isinstance(batch, Ragged):
        if isinstance(weights, Ragged):
            weights = with_same_rows(op, weights, batch).flat_values
        shape = batch.flat_values.shape[:1]
    else:
        shape = batch.shape
    flat = check_storage(op, "weights", check_floats(op, "weights", weights))
    if flat.shape != shape:
        raise ValueError(
            f"{op}: weights must have shape {list(shape)}, one for each item, "
            f"got {list(flat.shape)}."
        )
    check_same_device(op, "weights", flat, "what they weigh", table)
    return flat.flatten().to(wide_dtype(table.dtype)).contiguous()

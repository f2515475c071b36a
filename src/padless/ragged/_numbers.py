"""Turning Python's and NumPy's numbers into a tensor, with none changed in silence."""

import struct
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

_QUICK_KINDS = (float, np.int64, np.int32, np.float64, np.float32)
_FEWEST_ITEMS = 32


def to_tensor(op: str, items: Any, dtype: torch.dtype | None) -> Tensor:
    """`items` is an array, or a list of numbers."""
    if isinstance(items, np.ndarray):
        if np.ma.is_masked(items):
            raise ValueError(f"{op}: an array has masked items. Fill or drop them first.")
        native = items.dtype.newbyteorder("=")
        return cast(op, _convert(op, np.require(items, native, ["C", "W", "E"]), None), dtype)
    if items and isinstance(items[0], Tensor):
        return cast(op, _convert(op, items, None), dtype)
    if items and isinstance(items[0], Decimal):
        items = _from_decimals(items)
    # Converting straight to a narrow integer dtype could wrap a number around.
    values = _convert(op, items, dtype if dtype is None or not _is_integer(dtype) else None, dtype)
    if dtype is None and values.is_floating_point():
        _check_integers_kept(op, items, values)
    return cast(op, values, dtype)


def cast(op: str, values: Any, dtype: torch.dtype | None) -> Any:
    """`values.to(dtype)`, for a tensor or a Ragged, unless that would wrap an integer around."""
    if dtype is None or values.dtype == dtype:
        return values
    flat = getattr(values, "flat_values", values)
    if _is_integer(dtype) and flat.dtype != torch.bool and _has_data(flat):
        # torch cannot compare most unsigned integers.
        numbers = (flat.double() if flat.is_floating_point() else flat).detach().cpu().numpy()
        limits = torch.iinfo(dtype)
        for extreme in (numbers.min().item(), numbers.max().item()):
            if not limits.min - 1 < extreme < limits.max + 1:
                raise ValueError(f"{op}: {extreme} does not fit in {dtype}.")
    return values.to(dtype)


def to_common_dtype(op: str, rows: list[Any]) -> list[Any]:
    """Rows, as tensors or Raggeds, in one dtype that holds each integer among them exactly."""
    dtypes = {row.dtype for row in rows}
    if len(dtypes) == 1:
        return rows
    if all(map(_is_integer, dtypes)) and dtypes & {torch.uint16, torch.uint32, torch.uint64}:
        return [
            cast(op, row, torch.uint64 if torch.uint64 in dtypes else torch.int64) for row in rows
        ]
    common = rows[0].dtype
    for dtype in dtypes:
        common = torch.promote_types(common, dtype)
    for row in rows:
        flat = getattr(row, "flat_values", row)
        if _is_integer(flat.dtype) and common.is_floating_point and _has_data(flat):
            _check_integers_kept(op, flat.flatten().tolist(), flat.flatten().to(common))
    return [row.to(common) for row in rows]


def _convert(op: str, items: Any, dtype: torch.dtype | None, wanted: Any = None) -> Tensor:
    try:
        if isinstance(items, np.ndarray):
            return torch.from_numpy(items)
        if items and isinstance(items[0], Tensor):
            return torch.stack(items)
        values = _from_one_kind(items) if dtype is None else None
        values = torch.as_tensor(items, dtype=dtype) if values is None else values
        if wanted is not None and dtype is None and values.is_floating_point():
            return torch.as_tensor(items, dtype=wanted)  # not by way of float32
        return values
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        if dtype is None and (integers := _wide_integers(items)) is not None:
            return integers
        raise TypeError(
            f"{op}: the items must all be numbers of at most 64 bits, nested equally deeply, got "
            f"{items[:8]!r:.80} ({error}). To turn strings into ids, use padless.columns."
        ) from error


def _from_one_kind(items: list[Any]) -> Tensor | None:
    """What `torch.as_tensor` gives, in a fraction of its time, for the usual lists of numbers."""
    if torch.compiler.is_compiling() or len(items) < _FEWEST_ITEMS:
        return None
    kind = type(items[0])
    if kind is int:
        try:
            return torch.tensor(np.frombuffer(struct.pack(f"{len(items)}q", *items), np.int64))
        except (struct.error, TypeError):  # one is not an integer, or is too large
            return None
    if kind not in _QUICK_KINDS or len(set(map(type, items))) > 1:
        return None
    dtype = torch.get_default_dtype() if kind is float else None
    return torch.tensor(np.fromiter(items, kind, len(items)), dtype=dtype)


def _wide_integers(items: Any) -> Tensor | None:
    """Integers that torch finds no dtype for: those of 2^63 and above, or of mixed NumPy types."""
    if not all(isinstance(item, (int, np.integer)) for item in items):
        return None
    integers = [int(item) for item in items]
    for kind in (np.int64, np.uint64):
        if np.iinfo(kind).min <= min(integers) and max(integers) <= np.iinfo(kind).max:
            return torch.from_numpy(np.array(integers, kind))
    return None


def _from_decimals(items: list[Any]) -> list[Any]:
    """Decimals written without a fraction, as databases store ids, are integers."""
    decimals = [item for item in items if isinstance(item, Decimal)]
    whole = all(item.is_finite() and int(item.as_tuple().exponent) >= 0 for item in decimals)
    convert = int if whole else float
    return [convert(item) if isinstance(item, Decimal) else item for item in items]


def _check_integers_kept(op: str, items: list[Any], values: Tensor) -> None:
    exact_below = 2 / torch.finfo(values.dtype).eps
    if not _has_data(values) or not (values.abs() >= exact_below).any():
        return
    for item, value in zip(items, values.tolist(), strict=True):
        if isinstance(item, (int, np.integer)) and int(item) != value:
            raise ValueError(
                f"{op}: the integer {item} is among floats, and {values.dtype} would round it. "
                "Pass a dtype, or make the items all of one kind."
            )


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _has_data(values: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not values.is_meta and values.numel() > 0

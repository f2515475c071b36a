"""From lists, arrays, tensors and the columns of data frames to a `Feature`."""

from collections.abc import Iterator
from numbers import Integral, Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from padless._core.checks import first_true
from padless.columns._arguments import WrongTypeError
from padless.columns._feature import Feature, row_of
from padless.ops.segments import running_sum
from padless.ragged import Ragged

_ARROW_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_VIEWS_AS = {
    pa.string().id: pa.binary(),
    pa.binary().id: pa.binary(),
    pa.large_string().id: pa.large_binary(),
    pa.large_binary().id: pa.large_binary(),
}
_TEXT_TYPES = {*_VIEWS_AS, pa.string_view().id, pa.binary_view().id, pa.binary(1).id}


def read(op: str, key: str, data: Any) -> Feature:
    if isinstance(data, Ragged):
        level = data
        while isinstance(level, Ragged):
            level._rechecked(f"{op}: feature {key!r}")
            level = level.values
        return _from_tensor(key, data.flat_values, data._levels)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf" and not np.ma.isMA(data):
        # torch takes neither read-only memory, negative strides nor a foreign byte order.
        data = torch.from_numpy(np.array(data, data.dtype.newbyteorder("="), order="C"))
    if isinstance(data, Tensor):
        if data.is_nested:
            return read(op, key, Ragged.from_nested(data))
        if data.dim() == 0 or data.layout != torch.strided:
            raise WrongTypeError(
                f"{op}: feature {key!r} must be a dense tensor with a row for each example, got "
                f"shape {list(data.shape)} and layout {data.layout}."
            )
        return _from_tensor(key, data, ())
    if isinstance(data, np.ndarray) and data.ndim > 1:
        levels = regular_levels(data.shape, None)
        return _from_arrow(op, key, _to_arrow(op, key, data.reshape(-1), data), levels, data.shape)
    return _from_arrow(op, key, _to_arrow(op, key, data, data), (), (len(data),))


def regular_levels(shape: tuple[int, ...], device: torch.device | None) -> tuple[Tensor, ...]:
    levels, count = [], shape[0]
    for size in shape[1:]:
        steps = torch.arange(count + 1, device=device or "cpu")
        levels.append(steps if size == 1 else steps * size)
        count *= size
    return tuple(levels)


def _from_tensor(key: str, values: Tensor, ragged: tuple[Tensor, ...]) -> Feature:
    shape = tuple(values.shape)
    levels = (*ragged, *regular_levels(shape, values.device))
    levels = levels or regular_levels((shape[0], 1), values.device)
    return Feature(key, values.reshape(-1), levels, None if ragged else shape[1:])


def _to_arrow(op: str, key: str, data: Any, rows: Any) -> Any:
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data
    if isinstance(data, str | bytes | dict | set) or not hasattr(data, "__len__") or _is_0d(data):
        raise WrongTypeError(
            f"{op}: feature {key!r} must have a value for each example, got {data!r:.80}."
        )
    if hasattr(data, "to_arrow"):  # polars
        return data.to_arrow()
    if getattr(data, "ndim", 1) != 1:
        raise ValueError(f"{op}: the batch has several features named {key!r}.")
    if isinstance(data, np.ndarray) and data.dtype.kind in "US":
        data = data.astype(object)  # Arrow would cut these at the first zero byte
    try:
        return pa.array(data)
    except _ARROW_ERRORS:
        pass
    try:
        # NaN for a missing string, and rows that are tensors, need a second look.
        return pa.array([_plain(row) for row in data], from_pandas=True)
    except _ARROW_ERRORS as error:
        raise WrongTypeError(f"{op}: {_find_misfit(key, rows) or error}.") from None


def _is_0d(data: Any) -> bool:
    return getattr(data, "ndim", 1) == 0


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _find_misfit(key: str, rows: Any) -> str | None:
    """Say which row Arrow could not put beside those before it."""

    def leaves(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
        if isinstance(value, list):
            for item in value:
                yield from leaves(item, depth + 1)
        elif value is not None and (value == value) is True:
            yield value, depth

    first = None
    for row, content in enumerate(map(_plain, rows)):
        for value, depth in leaves(content, 0):
            where = f"row {row} of feature {key!r} holds {content!r:.80}"
            if not isinstance(value, str | bytes | Number):
                return f"expected strings or numbers, but {where}"
            if isinstance(value, Integral) and not -(2**63) <= int(value) < 2**63:
                return f"integers must fit in int64, but {where}"
            kind = (isinstance(value, Number), isinstance(value, bool), depth)
            first = first or (kind, f"row {row} holds {content!r:.80}")
            if kind != first[0]:
                return f"a feature must be of one type, but {where} and {first[1]}"
    return None


def _from_arrow(
    op: str, key: str, array: Any, outer: tuple[Tensor, ...], sizes: tuple[int, ...]
) -> Feature:
    levels, shape, dense = list(outer), list(sizes[1:]), True
    array = _decoded(array)
    while pa.types.is_nested(array.type) and hasattr(array.type, "value_type"):
        if pa.types.is_fixed_size_list(array.type):
            size = array.type.list_size
            shape.append(size)
            lengths = torch.full((len(array),), size, device="cpu")
            array = _items_of_fixed_lists(array)
        else:
            dense = False
            lengths = torch.from_numpy(
                pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
            )
            array = pc.list_flatten(array)
        levels.append(running_sum(lengths))
        array = _decoded(array)
    offsets = tuple(levels) or regular_levels((len(array), 1), None)

    present = _to_tensor(array.is_valid()) if array.null_count else None
    values = _convert(array)
    if values is None:
        item = 0 if present is None else first_true(present)
        found = ""
        if len(array):
            row = row_of(Feature(key, None, offsets, None).row_starts, item)
            found = f" (row {row} holds {array[item].as_py()!r:.80})"
        raise WrongTypeError(
            f"{op}: feature {key!r} must hold strings or numbers, got {array.type}{found}."
        )
    return Feature(key, values, offsets, tuple(shape) if dense else None, present)


def _decoded(array: Any) -> Any:
    """Undo the dictionary, run-end and extension encodings."""
    if isinstance(array, pa.ChunkedArray) and array.num_chunks == 1:
        array = array.chunk(0)
    kind = array.type
    if pa.types.is_dictionary(kind):
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        parts = [_unviewed(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        return _decoded(pa.chunked_array(parts, None if parts else kind.value_type))
    if pa.types.is_run_end_encoded(kind):
        return _decoded(pc.run_end_decode(array))
    if isinstance(kind, pa.FixedShapeTensorType):
        return array.cast(kind.storage_type)
    return array


def _unviewed(array: Any) -> Any:
    views = pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type)
    return array.cast(pa.large_binary()) if views else array


def _items_of_fixed_lists(array: Any) -> Any:
    """The items of every list, with a null list counting as a list of nulls."""
    items = pc.list_flatten(array)
    if not array.null_count:
        return items
    valid = np.repeat(array.is_valid().to_numpy(zero_copy_only=False), array.type.list_size)
    return items.take(pa.array(valid.cumsum() - 1, mask=~valid))


def _convert(array: Any) -> Any:
    """A tensor of numbers or one array of binary, without nulls; None for any other type."""
    kind = array.type
    if kind.id in _TEXT_TYPES:
        if isinstance(array, pa.Array) and kind.id in _VIEWS_AS:
            array = array.view(_VIEWS_AS[kind.id])
        else:  # with 64-bit offsets, chunks can be joined whatever their size
            array = array.cast(pa.large_binary())
            array = array if isinstance(array, pa.Array) else array.combine_chunks()
        return array.fill_null(b"") if array.null_count else array
    if pa.types.is_null(kind):
        return torch.zeros(len(array), dtype=torch.int64, device="cpu")
    if pa.types.is_decimal(kind):
        array = array.cast(pa.float64())
    elif not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or kind == pa.bool_()):
        return None
    if array.null_count:
        array = array.fill_null(pa.scalar(0).cast(array.type))
    return _to_tensor(array)


def _to_tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array.to_numpy(zero_copy_only=False)))

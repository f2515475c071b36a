"""From lists, arrays, tensors and the columns of data frames to a `Feature`."""

import math
import reprlib
import sys
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless._core.checks import first_true
from padless.columns._arguments import WrongTypeError
from padless.columns._feature import Feature, row_of, to_tensor
from padless.columns._objects import ARROW_ERRORS, objects_to_arrow
from padless.ops.segments import running_sum
from padless.ragged import Ragged

_VIEWS_AS = {
    pa.string().id: pa.binary(),
    pa.binary().id: pa.binary(),
    pa.large_string().id: pa.large_binary(),
    pa.large_binary().id: pa.large_binary(),
}
_TEXT_TYPES = {*_VIEWS_AS, pa.string_view().id, pa.binary_view().id, pa.binary(1).id}
_NOT_IN_ARROW = ("Object", "Int128", "UInt128", "Struct")  # for an object, polars gives its address
_PLAIN_EXTENSIONS = ("arrow.json", "arrow.bool8")


def read(op: str, key: str, data: Any) -> Feature:
    if isinstance(data, Ragged):
        level = data
        while isinstance(level, Ragged):
            level._rechecked(f"{op}: feature {key!r}")
            level = level.values
        return _from_tensor(op, key, data.flat_values, data._levels)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf" and not np.ma.isMA(data):
        # torch takes neither read-only memory, negative strides nor a foreign byte order.
        dtype = data.dtype.newbyteorder("=") if data.itemsize <= 8 else np.float64
        data = torch.from_numpy(np.array(data, dtype, order="C"))
    if isinstance(data, torch.masked.MaskedTensor):
        return read(op, key, data.get_data()).without(~data.get_mask().flatten())
    if isinstance(data, Tensor):
        if data.is_nested:
            return read(op, key, Ragged.from_nested(data))
        return _from_tensor(op, key, data, ())
    if isinstance(data, np.ndarray) and data.ndim > 1:
        try:
            array, sizes = to_arrow(op, key, data.reshape(-1)), data.shape[1:]
        except WrongTypeError:
            objects_to_arrow(op, key, list(data))  # which names the row, and not the item
            raise
        levels = regular_levels(data.shape, None)
    else:
        array, sizes, levels = to_arrow(op, key, data), (), ()
    try:
        return _from_arrow(op, key, array, list(levels), list(sizes))
    except pa.ArrowException as error:
        raise WrongTypeError(
            f"{op}: feature {key!r} of type {array.type} cannot be read: {error}."
        ) from None


def regular_levels(shape: tuple[int, ...], device: torch.device | None) -> tuple[Tensor, ...]:
    """The offsets of each dimension after the first, in a dense tensor of this shape."""
    levels, count = [], shape[0]
    for size in shape[1:]:
        steps = torch.arange(count + 1, device=device or "cpu")
        levels.append(steps if size == 1 else steps * size)
        count = count * size
    return tuple(levels)


def _from_tensor(op: str, key: str, values: Tensor, ragged: tuple[Tensor, ...]) -> Feature:
    shape = tuple(values.shape)
    if not shape or values.layout != torch.strided:
        raise WrongTypeError(
            f"{op}: feature {key!r} must be a dense tensor with a row for each example, got "
            f"shape {list(shape)} and layout {values.layout}."
        )
    if values.is_complex() or values.is_quantized:
        raise WrongTypeError(f"{op}: feature {key!r} must hold real numbers, got {values.dtype}.")
    if not torch.compiler.is_compiling() and _is_freed(values):
        raise ValueError(f"{op}: the storage of feature {key!r} has been freed.")
    levels = (*ragged, *regular_levels(shape, values.device))
    levels = levels or regular_levels((shape[0], 1), values.device)
    return _of_numbers(key, values.reshape(-1), levels, None if ragged else shape[1:], None)


def _is_freed(values: Tensor) -> bool:
    with suppress(NotImplementedError):  # a tensor of torch.func has no storage
        return values.numel() > 0 and values.untyped_storage().nbytes() == 0
    return False


def _of_numbers(
    key: str, values: Tensor, levels: tuple[Tensor, ...], shape: Any, present: Tensor | None
) -> Feature:
    wrapped = None
    if values.dtype == torch.uint64:
        values = values.long()
        wrapped = values < 0
    elif values.is_floating_point() and values.itemsize == 1:  # torch has few ops on float8
        values = values.float()
    return Feature(key, values, levels, shape, present, wrapped)


def to_arrow(op: str, key: str, data: Any) -> Any:
    """A feature in any container of one dimension, as an Arrow array, which may be chunked."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data
    single = isinstance(data, str | bytes | Mapping | Set) or getattr(data, "ndim", 1) == 0
    if single or not hasattr(data, "__len__"):
        raise WrongTypeError(
            f"{op}: feature {key!r} must have a value for each example, got {reprlib.repr(data)}."
        )
    if len(getattr(data, "shape", ())) > 1:
        raise ValueError(f"{op}: the batch has several features named {key!r}.")
    polars = sys.modules.get("polars")
    if polars and isinstance(data, polars.Series):
        return _from_polars(op, key, data, polars)
    if hasattr(data, "to_arrow"):
        return data.to_arrow()
    dtype = getattr(data, "dtype", None)
    if getattr(dtype, "name", None) == "category":  # Arrow would convert the unused ones too
        categorical = getattr(data, "array", data)
        valid = categorical.codes >= 0
        used = to_arrow(op, key, categorical.categories.take(categorical.codes[valid]))
        return _with_nulls(used, valid)
    if isinstance(dtype, np.dtype) and dtype.kind in "OUS":  # Arrow cuts U and S at a zero byte
        return objects_to_arrow(op, key, data.tolist())
    if dtype is not None or hasattr(data, "__arrow_c_array__"):
        with suppress(*ARROW_ERRORS):
            return pa.array(data)
    return objects_to_arrow(op, key, data if type(data) is list else list(data))


def _from_polars(op: str, key: str, series: Any, polars: Any) -> Any:
    # Asking an Enum for its dtype, or for its Arrow form, reads every category.
    outer, leaf = _nesting(series.to_physical().dtype, polars)
    if leaf in ("UInt8", "UInt16", "UInt32") and hasattr(polars.selectors, "enum"):
        coded, text = polars.selectors.enum() | polars.selectors.categorical(), polars.String
        for each in reversed(outer):
            if isinstance(each, polars.List):
                coded, text = polars.selectors.list(coded), polars.List(text)
            else:
                coded, text = polars.selectors.array(coded), polars.Array(text, each.size)
        if series.to_frame().select(coded).width:
            series = series.cast(text)
    elif leaf in _NOT_IN_ARROW and _nesting(series.dtype, polars)[1] in _NOT_IN_ARROW:
        return objects_to_arrow(op, key, series.to_list())
    return series.to_arrow()


def _nesting(dtype: Any, polars: Any) -> tuple[list[Any], str]:
    """The list types of a polars dtype, outermost first, and the name of what they hold."""
    outer = []
    while isinstance(dtype, polars.List | polars.Array):
        outer.append(dtype)
        dtype = dtype.inner
    return outer, dtype.base_type().__name__


def _from_arrow(op: str, key: str, array: Any, levels: list[Tensor], sizes: list[int]) -> Feature:
    dense, array = True, _decoded(array)
    while True:
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType | pa.FixedSizeListType):
            items, shape = _items_of_fixed_size(array)
            levels += regular_levels((len(array), *shape), None)
            sizes += shape
        elif _is_list(kind):
            lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
            levels.append(running_sum(torch.from_numpy(lengths)))
            dense, items = False, pc.list_flatten(array)
        else:
            break
        array = _decoded(items)
    offsets = tuple(levels) or regular_levels((len(array), 1), None)
    layout = (offsets, tuple(sizes) if dense else None)
    present = to_tensor(array.is_valid()) if array.null_count else None

    if kind.id in _TEXT_TYPES:
        return Feature(key, _as_binary(array), *layout, present)
    if pa.types.is_null(kind):
        nothing = torch.zeros(len(array), dtype=torch.int64, device="cpu")
        return Feature(key, nothing, *layout, present)
    if pa.types.is_decimal(kind):
        values = to_tensor(array.cast(pa.float64()).fill_null(0))
        return Feature(key, values, *layout, present, decimals=array)
    if pa.types.is_floating(kind):
        floats = np.array(array.to_numpy(zero_copy_only=False))  # in which a null is NaN
        missing = np.isnan(floats)
        if not np.count_nonzero(missing):
            return Feature(key, torch.from_numpy(floats), *layout)
        floats[missing] = 0
        return Feature(key, torch.from_numpy(floats), *layout, torch.from_numpy(~missing))
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        array = array if present is None else array.fill_null(pa.scalar(0).cast(kind))
        return _of_numbers(key, to_tensor(array), *layout, present)

    found = ""
    with suppress(*ARROW_ERRORS, IndexError):
        item = 0 if present is None else first_true(present)
        row = row_of(Feature(key, None, *layout).row_starts, item)
        found = f" (row {row} holds {array[item].as_py()!r:.80})"
    raise WrongTypeError(f"{op}: feature {key!r} must hold strings or numbers, got {kind}{found}.")


def _is_list(kind: Any) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type") and not pa.types.is_map(kind)


def _decoded(array: Any) -> Any:
    """Undo the dictionary and run-end encodings, and extensions that only name their storage."""
    if isinstance(array, pa.ChunkedArray) and array.num_chunks == 1:
        array = array.chunk(0)
    kind = array.type
    if isinstance(kind, pa.DictionaryType):
        return _decoded(_map_chunks(_decode_dictionary, array, kind.value_type))
    if isinstance(kind, pa.RunEndEncodedType):
        return _decoded(pc.run_end_decode(array))
    if not isinstance(kind, pa.BaseExtensionType) or isinstance(kind, pa.FixedShapeTensorType):
        return array
    # The numbers in any other extension, such as a period of pandas, do not mean themselves.
    if kind.extension_name in _PLAIN_EXTENSIONS or _is_list(kind.storage_type):
        return _decoded(_storage(array))
    return array


def _map_chunks(function: Any, array: Any, kind: Any) -> Any:
    if isinstance(array, pa.Array):
        return function(array)
    return pa.chunked_array([function(chunk) for chunk in array.chunks], kind)


def _storage(array: Any) -> Any:
    return _map_chunks(lambda chunk: chunk.storage, array, array.type.storage_type)


def _decode_dictionary(array: Any) -> Any:
    try:
        return array.dictionary.take(array.indices)
    except pa.ArrowNotImplementedError:  # for string views, whose cast would read every entry
        return pa.array(array.to_pylist(), array.type.value_type)


def _items_of_fixed_size(array: Any) -> tuple[Any, list[int]]:
    """The items of fixed-size lists or tensors in row-major order, and the shape of one."""
    kind = array.type
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    shape = list(kind.shape) if is_tensor else [kind.list_size]
    lists = _storage(array) if is_tensor else array
    items = _decoded(pc.list_flatten(lists))
    if lists.null_count:  # a null list counts as a list of nulls
        valid = lists.is_valid().to_numpy(zero_copy_only=False)
        items = _with_nulls(items, np.repeat(valid, math.prod(shape)))
    if is_tensor and kind.permutation:
        stored = np.arange(len(items)).reshape(len(array), *shape)
        logical = stored.transpose(0, *(axis + 1 for axis in kind.permutation))
        items, shape = items.take(logical.reshape(-1)), list(logical.shape[1:])
    return items, shape


def _with_nulls(items: Any, valid: NDArray[np.bool_]) -> Any:
    """`items` in the places where `valid` is true, and null in the others."""
    if items.type in (pa.string_view(), pa.binary_view()):  # which Arrow cannot take from
        items = items.cast(pa.large_binary())
    return items.take(pa.array(valid.cumsum() - 1, mask=~valid))


def _as_binary(array: Any) -> Any:
    """One array of binary, without nulls."""
    if isinstance(array, pa.Array) and array.type.id in _VIEWS_AS:
        array = array.view(_VIEWS_AS[array.type.id])
    else:  # with 64-bit offsets, chunks can be joined whatever their size
        array = _map_chunks(large_binary, array, pa.large_binary())
        array = array if isinstance(array, pa.Array) else array.combine_chunks()
    return array.fill_null(b"") if array.null_count else array


def large_binary(strings: Any) -> Any:
    # Arrow's cast of a slice allocates offsets for all that lies before it.
    return (pa.concat_arrays([strings]) if strings.offset else strings).cast(pa.large_binary())

"""From Python objects to an Arrow array.

Arrow is given only flat lists of plain values. Left to itself it drops the masks of rows, casts
some rows to the dtype of others, and overflows the stack on a list that holds itself.
"""

import reprlib
from collections.abc import Iterator, Sequence, Set, ValuesView
from decimal import Decimal
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa

from padless.columns._arguments import WrongTypeError

ARROW_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
MAX_DEPTH = 16

_TEXT = (str, bytes, bytearray, memoryview)
_LISTS = {list, tuple}
_LEAVES = {str, bytes, int, float, bool, type(None)}


def objects_to_arrow(op: str, key: str, rows: Sequence[Any]) -> Any:
    """`rows` are values, or lists or arrays of them to any one depth."""
    try:
        return _convert(rows, 0)
    except RecursionError:
        raise ValueError(
            f"{op}: feature {key!r} has a list that holds itself, or is over {MAX_DEPTH} deep."
        ) from None
    except ARROW_ERRORS as error:
        found = _find_misfit(key, rows) or f"feature {key!r} cannot be read: {error}"
        raise WrongTypeError(f"{op}: {found}.") from None


def is_null(value: Any) -> bool:
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # those of pandas


def _convert(items: Sequence[Any], depth: int) -> Any:
    kinds = set(map(type, items))
    if kinds == {np.ndarray} and _are_vectors_of_one_dtype(items):
        return _lists(items, pa.array(np.concatenate(items)))
    present = kinds - {type(None)}
    if len(present) == 1 and present <= {np.float16, np.float32}:
        return pa.array(items)  # its dtype tells which ids are exact
    if not kinds <= _LEAVES | _LISTS:
        items = list(map(_plain, items))
        kinds = set(map(type, items))
    if not kinds & _LISTS:
        return _leaves(items, kinds)
    if kinds - _LISTS:
        items = [() if is_null(item) else item for item in items]
        if set(map(type, items)) - _LISTS:
            raise TypeError("it mixes lists and single values")
    # Before they are joined, since a list that holds itself twice would double at each level.
    _check_depth(items if depth else items[:1], depth)
    return _lists(items, _convert(list(chain.from_iterable(items)), depth + 1))


def _are_vectors_of_one_dtype(arrays: Sequence[Any]) -> bool:
    (dtype, ndim), *others = {(array.dtype, array.ndim) for array in arrays}
    return not others and ndim == 1 and dtype.kind in "biuf" and dtype.itemsize <= 8


def _lists(rows: Sequence[Any], items: Any) -> Any:
    offsets = np.fromiter(chain([0], map(len, rows)), np.int64, len(rows) + 1).cumsum()
    return pa.LargeListArray.from_arrays(offsets, items)


def _leaves(items: Sequence[Any], kinds: set[type]) -> Any:
    if not all(issubclass(kind, (*_TEXT, Number, type(None))) for kind in kinds - _LEAVES):
        raise TypeError("it holds objects")
    try:
        return pa.array(items, from_pandas=True)
    except ARROW_ERRORS:
        if not kinds <= {int, float, Decimal, type(None)}:
            raise
    # Neither int64 nor float64 holds all these numbers, but a decimal does.
    try:
        return pa.array([None if is_null(item) else Decimal(str(item)) for item in items])
    except ARROW_ERRORS:
        raise TypeError("no one type holds all its numbers exactly") from None


def _plain(value: Any) -> Any:
    """An array or any other collection as a list, and a scalar as Python's own."""
    if type(value) in _LEAVES or type(value) in _LISTS:
        return value
    if is_null(value):
        return None
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        return value  # a time in nanoseconds would become an integer
    for method in ("as_py", "to_pylist", "to_list", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    is_list = isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, _TEXT)
    return list(value) if is_list else value


def _check_depth(items: Sequence[Any], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if not set(map(type, items)) <= _LEAVES:
        for item in map(_plain, items):
            if type(item) in _LISTS:
                _check_depth(item, depth + 1)


def _find_misfit(key: str, rows: Sequence[Any]) -> str | None:
    """Name the first row that holds an object, or another type than the rows before it."""

    def leaves(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
        value = _plain(value)
        if type(value) in _LISTS and depth <= MAX_DEPTH:
            for item in value:
                yield from leaves(item, depth + 1)
        elif not is_null(value):
            yield value, depth

    first = None
    for row, content in enumerate(rows):
        for value, depth in leaves(content, 0):
            kind = (isinstance(value, Number), isinstance(value, bool), depth)
            first = first or (kind, f"row {row} holds {reprlib.repr(_plain(content))}")
            readable = isinstance(value, (*_TEXT, Number)) and not isinstance(value, complex)
            if not readable or kind != first[0]:
                where = f"row {row} of feature {key!r} holds {reprlib.repr(_plain(content))}"
                if not readable:
                    return f"expected strings or numbers, but {where}"
                return f"a feature must be of one type, but {where} and {first[1]}"
    return None

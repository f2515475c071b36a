"""Checks on the arguments of columns, and the errors that columns raise."""

from typing import Any

import numpy as np

from padless._core import checks


# TensorFlow raises ValueError for both of these, and code that moves here may catch that.
class WrongTypeError(TypeError, ValueError):
    """An argument or a feature is of the wrong type."""


class MissingFeatureError(KeyError, ValueError):
    """The batch lacks a feature."""

    def __str__(self) -> str:
        return str(self.args[0])


class IdOutOfRangeError(IndexError, ValueError):
    """An id is too large to be any table's row."""


def check_key(op: str, name: str, key: object) -> str:
    if not isinstance(key, str) or not key:
        raise WrongTypeError(f"{op}: {name} must be a string that is not empty, got {key!r:.80}.")
    return str(key)


def check_integer(op: str, name: str, value: Any, least: int = -(2**63)) -> int:
    try:
        number = checks.check_integer(op, name, value, least)
    except TypeError as error:
        raise WrongTypeError(*error.args) from None
    if number >= 2**63:
        raise ValueError(f"{op}: {name} must fit in int64, got {number}.")
    return number


def check_shape(op: str, shape: Any) -> tuple[int, ...]:
    sizes = shape if hasattr(shape, "__iter__") else [shape]
    return tuple(check_integer(op, "each size in shape", size, 1) for size in sizes)


def check_function(op: str, name: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise WrongTypeError(f"{op}: {name} must be a function or None, got {function!r:.80}.")
    return function


def dtype_kind(op: str, dtype: Any, *allowed: str) -> str:
    """`"string"`, `"integer"` or `"float"`, for a dtype of Python, NumPy, torch or TensorFlow."""
    if isinstance(dtype, type | np.dtype):
        name = np.dtype(dtype).name
    else:
        name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    starts = {
        "string": ("str", "bytes", "object"),
        "integer": ("int", "uint"),
        "float": ("float", "bfloat"),
    }
    for kind in allowed:
        if name.startswith(starts[kind]):
            return kind
    raise WrongTypeError(f"{op}: dtype must be {' or '.join(allowed)}, got {dtype!r}.")


def keyed_op(function: str, key: object) -> str:
    """How errors name the column that `function` makes for the feature `key`."""
    return f"{function}({check_key(function, 'key', key)!r})"

"""Paddle's ways of giving a table's size and dtype."""

import operator
from typing import Any

import numpy as np
import torch

from padless._core.dtypes import FLOAT_DTYPES

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def table_size(op: str, size: Any) -> tuple[int, int]:
    try:
        rows, width = (operator.index(each) for each in size)
    except (TypeError, ValueError):
        rows = width = 0
    if rows < 1 or width < 1:
        raise ValueError(f"{op}: size must be two positive integers [rows, width], got {size!r}.")
    return rows, width


def table_dtype(op: str, dtype: Any) -> torch.dtype:
    """`dtype`, given by name or as NumPy's or torch's."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise TypeError(f"{op}: dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}.")
    return _DTYPES[name]

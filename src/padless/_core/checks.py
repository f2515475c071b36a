"""Argument checks that several parts share. Each error names the op, the argument and the value."""

import operator
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padless import _torch
from padless._core.dtypes import FLOAT_DTYPES

Integers: TypeAlias = Tensor | Sequence[int] | np.ndarray[Any, Any]


def check_floats(op: str, name: str, value: object) -> Tensor:
    """Return `value`, once it is known to be a dense tensor of a dtype that the kernels read."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}.")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, got {value.dtype}."
        )
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor, got layout {value.layout}.")
    return value


def check_storage(op: str, name: str, value: Tensor) -> Tensor:
    """Return `value`, unless it is a view of freed storage, on which torch's own ops can crash."""
    if torch.compiler.is_compiling():
        return value
    try:
        freed = not value.untyped_storage().nbytes() and value.numel()
    except NotImplementedError:  # a tensor of torch.func has no storage
        return value
    if freed:
        raise ValueError(f"{op}: {name} has no storage: it has been freed.")
    return value


def check_same_device(op: str, name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{op}: {name} is on {value.device} but {other_name} is on {other.device}."
        )


def check_choice(op: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        options = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{op}: {name} must be one of {options}, got {value!r}.")


def check_number(op: str, name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}.")


def check_integer(
    op: str, name: str, value: Any, least: int | None = None, most: int | None = None
) -> int:
    """Return `value` as an int. A traced size stays symbolic."""
    if not is_integer(value):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}.")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if least is not None and most is not None and not least <= number <= most:
        raise ValueError(f"{op}: {name} must be from {least} to {most}, got {number}.")
    if least is not None and number < least:
        raise ValueError(f"{op}: {name} must be at least {least}, got {number}.")
    return number


def check_probability(op: str, name: str, value: float) -> None:
    check_number(op, name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{op}: {name} must be between 0 and 1, got {value!r}.")


def is_integer(value: Any) -> bool:
    """Whether `operator.index` takes `value`, which is no bool. Every tensor has `__index__`."""
    if isinstance(value, (int, torch.SymInt)):
        return not isinstance(value, bool)
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def as_list(op: str, name: str, items: Iterable[Any]) -> list[Any]:
    try:
        iterator = iter(items)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a list or an iterable, got {items!r:.80}.") from None
    return list(iterator)


def check_packed(op: str, packed: PackedSequence) -> None:
    """The types and shapes of a PackedSequence's parts, which anyone can put together by hand."""
    for name, part in zip(packed._fields, packed, strict=True):
        if part is None and name.endswith("indices"):
            continue
        if not isinstance(part, Tensor) or part.layout != torch.strided:
            kind = part.layout if isinstance(part, Tensor) else type(part).__name__
            raise TypeError(f"{op}: a PackedSequence's {name} must be a dense tensor, got {kind}.")
        if part.dim() == 0 or (part.dim() > 1 and name != "data"):
            raise ValueError(
                f"{op}: a PackedSequence's {name} cannot have the shape {list(part.shape)}."
            )


def as_integers(op: str, name: str, data: Integers) -> Tensor:
    """`data` as a contiguous one-dimensional int64 tensor, on the device where it lies."""
    if not isinstance(data, Tensor):
        data = from_array(op, name, data)
    if data.dim() != 1:
        raise ValueError(f"{op}: {name} must be one-dimensional, got shape {list(data.shape)}.")
    if data.dtype != torch.int64:
        if data.is_floating_point() or data.is_complex() or data.dtype == torch.bool:
            raise TypeError(f"{op}: {name} must be integers, got {data.dtype}{_sample(data)}.")
        data = as_int64(op, name, data)
    return data.contiguous()


def from_array(op: str, name: str, data: Any) -> Tensor:
    """A copy of a list of integers, or of an array of NumPy's, pandas's, polars's or Arrow's."""
    if isinstance(data, np.ma.MaskedArray) and data.mask.any():
        raise ValueError(f"{op}: {name} has masked items, got {data!r:.80}.")
    try:
        # The copy keeps later writes to an array from undoing the checks.
        tensor = torch.tensor(np.array(data) if hasattr(data, "__array__") else data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{op}: {name} must be integers, got {data!r:.80}.") from error
    return tensor if tensor.numel() else tensor.long()


def as_int64(op: str, name: str, data: Tensor, error: type[Exception] = ValueError) -> Tensor:
    """`data.long()`, unless that would turn a uint64 negative."""
    integers = data.long()
    if data.dtype == torch.uint64 and not torch.compiler.is_compiling() and (integers < 0).any():
        raise error(f"{op}: {name} holds {int(integers.min()) + 2**64}, which is out of range.")
    return integers


def _sample(data: Tensor) -> str:
    if torch.compiler.is_compiling() or data.is_meta or data.numel() == 0:
        return ""
    row = first_true(data != data.round()) if data.is_floating_point() else 0
    return f" (row {row} is {data[row].item()})"


def first_true(mask: Tensor) -> int:
    return int(mask.byte().argmax())


def differ(size: int, other: int) -> bool:
    """`size != other`. Traced sizes that depend on data are compared when the graph runs."""
    if not torch.compiler.is_compiling():
        return size != other
    if torch.fx.experimental.symbolic_shapes.guard_or_false(size != other):
        return True
    _torch.check(size == other)
    return False


def check_fill(op: str, name: str, fill: float, dtype: torch.dtype) -> None:
    """torch would drop the fraction of a value that is to stand among integers."""
    if fill is None or isinstance(fill, (str, list)) or getattr(fill, "ndim", 0) > 0:
        raise TypeError(f"{op}: {name} must be a number, got {fill!r:.80}.")
    if not (dtype.is_floating_point or dtype.is_complex) and fill % 1 != 0:
        raise ValueError(
            f"{op}: {name} must be a whole number for values of {dtype}, got {fill!r}. Convert "
            "them first, with batch.float()."
        )

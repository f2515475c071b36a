"""What the ops that score items against a whole table, `x @ weight.T + bias`, have in common."""

import torch
from torch import Tensor

from padless._core.checks import Integers, as_integers, check_floats, check_same_device, differ
from padless._core.dtypes import autocasts, wide_dtype
from padless._core.route import Route, route_for


def check_projection(op: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Check what `functional.linear` would, and return the result's dtype: float32 in autocast."""
    check_floats(op, "x", x)
    if check_floats(op, "weight", weight).dim() != 2:
        raise ValueError(f"{op}: weight must have shape [rows, width], got {list(weight.shape)}.")
    if x.dim() == 0 or differ(x.shape[-1], weight.shape[1]):
        raise ValueError(
            f"{op}: x of shape {list(x.shape)} must end in the width of weight, which has shape "
            f"{list(weight.shape)}."
        )
    check_same_device(op, "weight", weight, "x", x)
    if bias is not None:
        check_per_row(op, "bias", bias, weight)
    mixed = autocasts(x)
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None and each.dtype != x.dtype and not (mixed and autocasts(each)):
            raise TypeError(f"{op}: {name} is {each.dtype} but x is {x.dtype}.")
    return torch.float32 if mixed else x.dtype


def check_per_row(op: str, name: str, value: Tensor, weight: Tensor) -> None:
    if check_floats(op, name, value).dim() != 1 or differ(value.shape[0], weight.shape[0]):
        raise ValueError(
            f"{op}: {name} must have shape [{weight.shape[0]}], one value for each row of weight, "
            f"got {list(value.shape)}."
        )
    check_same_device(op, name, value, "weight", weight)


def as_ids(op: str, name: str, ids: Integers) -> Tensor:
    """`as_integers`. Empty lists make a tensor of floats, so with no ids any dtype will do."""
    empty = isinstance(ids, Tensor) and ids.is_floating_point() and ids.numel() == 0
    return as_integers(op, name, ids.long() if empty else ids)  # type: ignore[union-attr]


def projection_route(x: Tensor, weight: Tensor) -> Route:
    """The kernels work in float32, on a table that is not empty and has 32-bit ids."""
    route = route_for(x)
    if route not in ("cpu", "triton"):
        return route
    rows, width = weight.shape
    return route if x.dtype != torch.float64 and width and 0 < rows < 2**32 else "torch"


def product_dtype(x: Tensor) -> torch.dtype:
    """What the `torch` back end multiplies in. Only accelerators are faster in 16 bits."""
    return wide_dtype(x.dtype) if x.is_cpu else x.dtype


def chunk_shape(x: Tensor, rows: int) -> tuple[int, int]:
    """How many items, and how many of a table's `rows`, the `torch` back end scores at a time."""
    # A CPU wants the scores in its cache, and an accelerator wants few launches.
    scores = 2**20 // wide_dtype(x.dtype).itemsize if x.is_cpu else 2**25
    width = x.shape[1]
    items = min(max(scores // max(rows, width, 1), 128), max(x.shape[0], 1))
    return items, max(scores // max(items, width), 1)


def whole_rows(items: int, rows: int, width: int) -> int:
    """How many of some `items` the Triton back end scores at a time, against all `rows`."""
    # Every chunk reads the whole table, so against a long one the scores may grow to its size.
    most = max(2**26 // rows, min(width, 128))
    chunks = -(-items // most)
    return -(-items // chunks)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float32, for matrices of one dtype. It is never rounded to 16 bits."""
    if a.dtype == torch.float32:
        return torch.mm(a, b)
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else torch.mm(a.float(), b.float())

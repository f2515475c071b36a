"""Keeping integers exact on their way to floats, and warning where they cannot be."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ARITHMETIC = """add sub subtract mul multiply div divide truediv true_divide floordiv floor_divide
mod remainder fmod pow reciprocal sqrt rsqrt log log1p log2 log10 exp expm1 sin cos tanh asinh
sigmoid clamp clamp_min clamp_max clip maximum minimum where lt le gt ge eq ne""".split()  # noqa: SIM905
# The functions that promote integers to the default dtype. Dynamo can compare only their names.
_PROMOTING = tuple(
    form.format(stem) for stem in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")
)
# Those that refuse float64 beside the weights of a float32 model.
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "batch_norm")


class _PromoteToFloat64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _PRODUCTS and len(args) > 1 and _is_float(args[1]):
            args = (args[0].to(args[1].dtype), *args[1:])
        result = func(*args, **kwargs)
        promotes = func.__name__ in _PROMOTING and any(map(_is_int64, args))
        if promotes and any(map(_is_float, [result, *args, *kwargs.values()])):
            return func(*[arg.double() if _is_int64(arg) else arg for arg in args], **kwargs)
        return result


def _is_int64(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)


def call_in_float64(function: Callable[[Tensor], Any], values: Tensor) -> Any:
    """`function(values)`, in which arithmetic that makes floats of integers makes float64.

    A null or a fraction in one row makes a whole feature float64, and the other rows must get the
    same results then. torch would compute `timestamps - 1.7e9` in float32, to the nearest 128.
    """
    if values.dtype == torch.int64 and values.device.type != "mps":
        try:
            with _PromoteToFloat64():
                return function(values)
        except RuntimeError:  # some other function refused float64
            pass
    return function(values)


def to_floats(op: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, with a warning if whole numbers are too large to stay apart.

    Half precision rounds nearly everything, so the limit is never below that of float32.
    """
    if values.dtype == dtype:
        return values
    if values.itemsize == 8 and is_readable(values):
        limit = 2**53 if dtype == torch.float64 else 2**24
        given = values.detach()
        if not given.abs().max().item() <= limit:
            changed = (given.to(dtype).to(given.dtype) != given) & (given % 1 == 0)
            if (changed & (given.abs() > limit)).any():
                warnings.warn(
                    f"{op}: whole numbers beyond {limit} are rounded in {dtype}, so that different "
                    "ones may become equal. Subtract an origin in a normalizer_fn, or make the "
                    "layer float64.",
                    stacklevel=2,
                )
    return values.to(dtype)


def is_readable(values: Tensor) -> bool:
    """Whether there are values to look at, with no wait for a device and no break in a graph."""
    if torch.compiler.is_compiling() or not values.is_cpu or values.numel() == 0:
        return False
    return torch.func.debug_unwrap(values) is values  # not so under vmap

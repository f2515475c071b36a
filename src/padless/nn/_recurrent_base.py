"""What the recurrent layers and cells share: their options, their weights and their checks."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from padless import _torch
from padless._core.checks import check_floats, check_same_device
from padless._core.dtypes import autocasts
from padless.nn._module import Module
from padless.ops.recurrent import CELLS, Layer, Weights

Device = torch.device | str | int | None

_NAMES = Weights("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "weight_peephole")  # type: ignore[arg-type]
_OPTIONS = ("peephole", "cell_clip", "forget_bias", "reset_after", "recurrent_dropout")
_PLAIN = {nn.Parameter, Tensor, type(None)}


class RecurrentModule(Module):
    # On the class, so that a torch module which `accelerate` has turned into one of ours has them.
    peephole = False
    cell_clip: float | None = None
    forget_bias = 0.0
    reset_after = True
    recurrent_dropout = 0.0

    bias: bool
    input_size: int
    hidden_size: int

    def extra_repr(self) -> str:
        changed = [n for n in _OPTIONS if getattr(self, n) != getattr(RecurrentModule, n)]
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)}" for name in changed)

    def _frozen(self, dtype: torch.dtype | None) -> nn.Module:
        from padless.nn._frozen_recurrent import freeze_layer  # whose classes derive from this

        return freeze_layer(self, dtype)

    def _has_options(self) -> bool:
        options = self.peephole or self.cell_clip or self.forget_bias or self.recurrent_dropout
        return bool(options) or not self.reset_after

    def _has_unusual_weights(self) -> bool:
        """Such as DTensors and quantized tensors, which only torch's own functions understand."""
        if torch.compiler.is_compiling():
            return False
        return not _PLAIN.issuperset(map(type, _torch.own_parameters(self).values()))

    def _add_peephole(self, suffix: str, like: Tensor) -> None:
        bound = self.hidden_size**-0.5  # as for every other weight
        weight = like.new_empty(3, self.hidden_size).uniform_(-bound, bound)
        self.register_parameter(f"weight_peephole{suffix}", nn.Parameter(weight))

    def _weights(self, suffix: str, projected: bool = False) -> Weights:
        """They are looked up on each call, as weight norm and parametrizations replace them."""
        own, names = (
            _torch.own_parameters(self),
            weight_names(suffix, self.bias, projected, self.peephole),
        )
        return Weights(*[n and (own[n] if n in own else getattr(self, n)) for n in names])

    def _check_weights(self, op: str, layer: Layer, w: Weights, suffix: str, inputs: int) -> None:
        x, dtype, device = layer.x, layer.x.dtype, layer.x.device
        present = True, True, self.bias, self.bias, layer.proj_size, self.peephole
        shapes = _shapes(layer.cell, inputs, layer.hidden, layer.proj_size)
        for name, weight, shape, has in zip(_NAMES, w, shapes, present, strict=True):
            if has and not _is_like(weight, shape, dtype, device):
                _check_companion(op, f"{name}{suffix}", weight, shape, x)


def _shapes(cell: str, inputs: int, hidden: int, proj_size: int) -> Sequence[tuple[int, ...]]:
    """For each field of `Weights`."""
    rows, width = CELLS[cell].gates * hidden, proj_size or hidden
    return (rows, inputs), (rows, width), (rows,), (rows,), (width, hidden), (3, hidden)


def weight_shapes(
    cell: str, suffix: str, inputs: int, hidden: int, proj_size: int
) -> list[tuple[str, tuple[int, ...]]]:
    """The name and shape of each parameter that one direction of a layer may have."""
    names = weight_names(suffix, True, bool(proj_size), False)
    pairs = zip(names, _shapes(cell, inputs, hidden, proj_size), strict=True)
    return [(name, shape) for name, shape in pairs if name]


def weight_names(suffix: str, bias: bool, projected: bool, peephole: bool) -> list[Any]:
    """For each field of `Weights`, its parameter's name, or None."""
    present = Weights(True, True, bias, bias, projected, peephole)  # type: ignore[arg-type]
    return [f"{name}{suffix}" if has else None for name, has in zip(_NAMES, present, strict=True)]


@functools.cache
def weight_reader(suffix: str, bias: bool, peephole: bool) -> Callable[[Any], Weights]:
    """`_weights` for `serve`, from a module's own parameters. A computed one is a KeyError."""
    names = weight_names(suffix, bias, False, peephole)
    if peephole:
        return lambda own: Weights(*[name and own[name] for name in names])
    read = operator.itemgetter(*filter(None, names))
    return lambda own: Weights(*read(own))


def check_lstm_options(op: str, cell_clip: float | None, forget_bias: float) -> None:
    if cell_clip is not None and not (isinstance(cell_clip, Real) and cell_clip > 0):
        raise ValueError(f"{op}: cell_clip must be a positive number or None, got {cell_clip!r}.")
    if not isinstance(forget_bias, Real) or not math.isfinite(forget_bias):
        raise ValueError(f"{op}: forget_bias must be a finite number, got {forget_bias!r}.")


def check_input(op: str, x: Tensor, input_size: int) -> None:
    if x.shape[-1] != input_size:
        raise ValueError(
            f"{op}: input must have {input_size} features (input_size), got {x.shape[-1]}."
        )


def read_state(
    op: str, hx: Any, h_shape: tuple[int, ...], c_shape: tuple[int, ...] | None, x: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`h0` and `c0`, from a pair if the cell has a `c` and otherwise from a tensor."""
    dtype, device = x.dtype, x.device
    if c_shape is None:
        if not _is_like(hx, h_shape, dtype, device):
            _check_companion(op, "hx", hx, h_shape, x)
        return hx, None
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        size = f" of {len(hx)}" if isinstance(hx, (tuple, list)) else ""
        raise TypeError(f"{op}: hx must be a pair (h0, c0), got a {type(hx).__name__}{size}.")
    h0, c0 = hx
    if not (_is_like(h0, h_shape, dtype, device) and _is_like(c0, c_shape, dtype, device)):
        _check_companion(op, "hx[0]", h0, h_shape, x)
        _check_companion(op, "hx[1]", c0, c_shape, x)
    return h0, c0


def contiguous_input(x: Tensor) -> Tensor | None:
    """`x` for `serve`, copied if it is strided. None if it has no elements to copy."""
    if x.layout is not torch.strided:
        return None
    return x if x.is_contiguous() else x.contiguous() if x.untyped_storage().nbytes() else None


def unchecked_state(hx: Any, has_c: bool, shape: tuple[int, ...]) -> tuple[Any, Any] | None:
    """`h0` and `c0` for `serve`, whose kernel checks all but their shape; None if that is wrong."""
    if hx is None:
        return None, None
    if not has_c:
        return (hx, None) if type(hx) is Tensor and hx.shape == shape else None
    if type(hx) not in (tuple, list) or len(hx) != 2:
        return None
    h0, c0 = hx
    return hx if type(h0) is type(c0) is Tensor and h0.shape == c0.shape == shape else None


def _is_like(value: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    return (
        isinstance(value, Tensor)
        and value.shape == shape
        and value.dtype == dtype
        and value.device == device
    )


def _check_companion(op: str, name: str, value: Any, shape: Sequence[int], x: Tensor) -> None:
    """A weight or an initial state must have this shape, and suit the input `x`."""
    check_same_device(op, name, check_floats(op, name, value), "input", x)
    if value.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(value.shape)}.")
    if value.dtype != x.dtype and not (autocasts(x) and autocasts(value)):
        raise ValueError(
            f"{op}: input is {x.dtype} but {name} is {value.dtype}. Convert one with .to()."
        )

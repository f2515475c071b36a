"""The operators and tensor methods of a Ragged. `_functions` holds their rules."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from padless import _torch
from padless.ragged import _allowed, _functions

_OPERANDS = (int, float, complex, Tensor, np.ndarray, np.generic, torch.SymInt, torch.SymFloat)

# Each function that is given a torch function is `only_inlined`. After a graph break, torch.compile
# would start a graph at it with no guard on which it was given, and the graph made for an addition
# would then serve a subtraction.


def _unary(func: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @_torch.only_inlined
    def method(self: Any) -> Any:
        return self.with_flat_values(func(self.flat_values))

    return method


def _binary(op: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    func = getattr(operator, f"__{op}__")

    @_torch.only_inlined
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (Operators, *_OPERANDS)):
            return NotImplemented
        return _functions.elementwise(op, func, (other, self) if reflected else (self, other), {})

    return method


class _NotATensorError(TypeError, AttributeError):
    """Says what to do instead, and still lets `hasattr` answer False."""


class Operators:
    """Makes a batch act like a tensor wherever that keeps its rows apart."""

    __slots__ = ()
    # Without this, NumPy would treat a batch on its right as a sequence of objects.
    __array_ufunc__ = None

    @classmethod
    @_torch.only_inlined
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _functions.dispatch(func, tuple(args), kwargs or {})

    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(torch.abs), _unary(operator.invert)
    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", reflected=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __and__, __rand__ = _binary("and"), _binary("and", reflected=True)
    __or__, __ror__ = _binary("or"), _binary("or", reflected=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", reflected=True)
    __lshift__, __rlshift__ = _binary("lshift"), _binary("lshift", reflected=True)
    __rshift__, __rrshift__ = _binary("rshift"), _binary("rshift", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __hash__ = object.__hash__

    def __matmul__(self, other: Tensor) -> Any:
        return _functions.dispatch(torch.matmul, (self, other), {})

    def __bool__(self) -> bool:
        raise TypeError(
            "The truth value of a Ragged is ambiguous. Use len(batch) to count its rows, "
            "torch.equal(a, b) to compare two, or batch.values.any()."
        )

    @property
    def is_nested(self) -> NoReturn:
        """The first thing that torch's attention modules ask of their input."""
        raise _NotATensorError(
            "A Ragged is not a tensor, and torch's attention modules do not take one. Use "
            "padless.nn.MultiheadAttention, TransformerEncoderLayer or TransformerEncoder, which "
            "have the same arguments and state dicts."
        )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...


def _method(name: str, func: Callable[..., Any], rule: _functions.Rule) -> Callable[..., Any]:
    @_torch.only_inlined
    def method(*args: Any, **kwargs: Any) -> Any:
        return rule(name, func, args, kwargs)

    method.__name__, method.__doc__ = name, f"`Tensor.{name}`, within each row."
    return method


# The first two would also take further dims one by one, which no rule checks. The compiler cannot
# trace `Tensor.unflatten` as a function.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "flip": lambda values, dims: values.flip(dims),
    "squeeze": lambda values, dim: values.squeeze(dim),
    "unflatten": torch.unflatten,
}


def _add_tensor_methods() -> None:
    for name in _allowed.ELEMENTWISE_METHODS.split():
        setattr(Operators, name, _method(name, getattr(Tensor, name), _functions.elementwise))
    for name, rule in _functions.RULES_BY_NAME.items():
        if hasattr(Tensor, name) and not name.startswith("__"):
            setattr(
                Operators, name, _method(name, _STAND_INS.get(name, getattr(Tensor, name)), rule)
            )


_add_tensor_methods()

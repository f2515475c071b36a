"""torch's elementwise functions as nodes, with torch's gradients at ties and corners too.

Each takes torch's arguments, with its tensors as nodes of one width.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from padless.ops.scan._graph import Node, Operand, apply, sign, where
from padless.ops.scan._values import UnfusableError

absolute, exp, expm1, log, log1p, sqrt, floor, sigmoid, tanh, equal, detach = (
    partial(apply, op)
    for op in "abs exp expm1 log log1p sqrt floor sigmoid tanh eq detach".split()  # noqa: SIM905
)


def is_true(x: Node) -> Node:
    return 1 - equal(x, 0)


def relu(x: Node) -> Node:
    return where(x <= 0, 0, x)


def finite_part(x: Node) -> Node:
    """What to subtract before `exp`, given the largest exponent."""
    return detach(where(absolute(x) < math.inf, x, 0))


def _trunc(x: Node) -> Node:
    return sign(x) * floor(absolute(x))


def _div(a: Node, other: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":  # torch corrects the quotient by the exact remainder
        raise UnfusableError("divides with rounding_mode='floor'")
    return _trunc(a / other) if rounding_mode else a / other


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def _hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _pow(x: Operand, exponent: Operand) -> Node:
    if not isinstance(x, Node) or isinstance(exponent, Node):
        return apply("pow", x, exponent)
    if abs(exponent) not in (0.5, 1, 2, 3):
        return apply("pow", x, exponent)
    power = sqrt(x) if abs(exponent) == 0.5 else math.prod([x] * int(abs(exponent)), start=1)
    return power if exponent > 0 else 1 / power  # type: ignore[return-value]


def _elu(x: Node, alpha: float = 1.0) -> Node:
    return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = x * beta
    linear = scaled > threshold
    return where(linear, x, log1p(exp(where(linear, 0, scaled))) / beta)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def _logaddexp(a: Node, other: Node) -> Node:
    shift = finite_part(apply("maximum", a, other))
    return log(exp(a - shift) + exp(other - shift)) + shift


def _logit(x: Node, eps: float | None = None) -> Node:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


def _nan_to_num(
    x: Node, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Node:
    largest = torch.finfo(torch.float32).max
    x = where(equal(x, math.inf), largest if posinf is None else posinf, x)
    x = where(equal(x, -math.inf), -largest if neginf is None else neginf, x)
    return where(equal(x, x), x, nan or 0)


def _asinh(x: Node) -> Node:
    side = where(x < 0, -1, 1)
    size = x * side
    return side * log1p(size + size * (size / (1 + sqrt(1 + size * size))))


Table = dict[str, Callable[..., Any]]

# A Python number in a call of these stays a variable, so a new value needs no new program. Each key
# lists the names of one function.
ARITHMETIC: Table = {
    "add __add__ __radd__ __iadd__": lambda a, other, alpha=1: a + other * alpha,
    "sub subtract __sub__ __isub__": lambda a, other, alpha=1: a - other * alpha,
    "rsub __rsub__": lambda a, other, alpha=1: other - a * alpha,
    "mul multiply __mul__ __rmul__ __imul__": lambda a, other: a * other,
    "div divide true_divide __truediv__ __itruediv__ __idiv__": _div,
    "__rtruediv__ __rdiv__": lambda a, other: other / a,
    "lerp": lambda a, end, weight: apply("lerp", a, end, weight),
    "addcmul": lambda a, tensor1, tensor2, value=1: a + tensor1 * tensor2 * value,
    "addcdiv": lambda a, tensor1, tensor2, value=1: a + tensor1 / tensor2 * value,
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
}

# These take numbers in the same way, and may give booleans.
LOGIC: Table = {
    "lt less __lt__": lambda a, other: a < other,
    "le less_equal __le__": lambda a, other: a <= other,
    "gt greater __gt__": lambda a, other: a > other,
    "ge greater_equal __ge__": lambda a, other: a >= other,
    "eq __eq__": lambda a, other: equal(a, other),
    "ne not_equal __ne__": lambda a, other: 1 - equal(a, other),
    "logical_not bitwise_not __invert__": lambda a: equal(a, 0),
    "logical_and bitwise_and __and__ __iand__": lambda a, other: is_true(a) * is_true(other),
    "logical_or bitwise_or __or__ __ior__": lambda a, other: 1 - equal(a, 0) * equal(other, 0),
    "logical_xor bitwise_xor __xor__": lambda a, other: 1 - equal(equal(a, 0), equal(other, 0)),
    "isnan": lambda x: 1 - equal(x, x),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isfinite": lambda x: absolute(x) < math.inf,
    "torch.where": lambda condition, input, other: where(condition, input, other),
    "Tensor.where": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clone": lambda x, memory_format=None: x,
    "detach": detach,
}

FUNCTIONS: Table = {
    **{op: partial(apply, op) for op in ("exp", "expm1", "log", "log1p", "erf", "tanh", "sqrt")},
    **{op: partial(apply, op) for op in ("floor", "round", "sin", "cos", "maximum", "minimum")},
    "sigmoid expit": sigmoid,
    "abs absolute __abs__": absolute,
    "neg negative __neg__": lambda x: -x,
    "positive __pos__": lambda x: x,
    "sign sgn": sign,
    "ceil": lambda x: -floor(-x),
    "trunc fix": _trunc,
    "frac": lambda x: x - _trunc(x),
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow __pow__ __ipow__": _pow,
    "__rpow__": lambda x, base: _pow(base, x),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logit": _logit,
    "logaddexp": _logaddexp,
    "erfc": lambda x: 1 - apply("erf", x),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan arctan": lambda x: apply("atan2", x, 1),
    "atan2 arctan2": partial(apply, "atan2"),
    "asin arcsin": lambda x: apply("atan2", x, sqrt((1 - x) * (1 + x))),
    "acos arccos": lambda x: apply("atan2", sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "asinh arcsinh": _asinh,
    "atanh arctanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "nan_to_num": _nan_to_num,
    "relu": relu,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: where(x > 0, x, _elu(x / alpha, alpha)),
    "selu": lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805,
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(_softplus(x)),
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + absolute(x)),
    "logsigmoid": lambda x: -_softplus(-x),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "tanhshrink": lambda x: x - tanh(x),
    "softshrink": lambda x, lambd=0.5: where(absolute(x) <= lambd, 0, x - sign(x) * lambd),
    "hardshrink": lambda x, lambd=0.5: where(absolute(x) <= lambd, 0, x),
}

"""torch's reductions, norms, products and cells as nodes. Each takes torch's arguments."""

import math
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from padless.ops.scan._elementwise import (
    Table,
    absolute,
    detach,
    equal,
    exp,
    finite_part,
    is_true,
    log,
    relu,
    sigmoid,
    sqrt,
    tanh,
)
from padless.ops.scan._graph import (
    Node,
    apply,
    cat,
    columns,
    constant,
    expand,
    reduce,
    select,
    where,
)
from padless.ops.scan._values import UnfusableError, Value

Dims = int | Sequence[int] | None
_MOST_PRODUCTS = 64  # in one call, such as one for each head


def _grouped(x: Value, dim: Dims) -> tuple[Node, int, int]:
    """`x` as `[outer, n, inner]`, where `n` covers the dimensions `dim`. No dimension means all."""
    axes = sorted(x.axis(each) for each in ([dim] if isinstance(dim, int) else dim or [0]))
    n, together = math.prod(x.shape[axis] for axis in axes), range(axes[0], axes[0] + len(axes))
    moved = np.moveaxis(x.positions(), axes, list(together))
    return select(x.node, moved), n, math.prod(moved.shape[together.stop :])


def _reduction(function: Callable[[Node, int, int], Node]) -> Callable[..., Node]:
    return lambda x, dim=None, keepdim=False, dtype=None: function(*_grouped(x, dim))


def _logsumexp(x: Node, n: int, inner: int) -> Node:
    shift = finite_part(reduce("max", x, n, inner))
    return log(reduce("sum", exp(x - expand(shift, n, inner)), n, inner)) + shift


def _root(x: Node) -> Node:
    """A square root whose gradient at zero is zero, as that of a norm is."""
    return where(x, sqrt(where(x, x, 1)), 0)


def _variance(
    x: Value, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Node:
    node, n, inner = _grouped(x, None if isinstance(dim, bool) else dim)
    centered = node - expand(reduce("sum", node, n, inner) / n, n, inner)
    freedom = max(n - (unbiased if correction is None else correction), 0)
    return reduce("sum", centered * centered, n, inner) / freedom


def _norm(x: Value, p: Any = 2, dim: Dims = None, keepdim: bool = False, **unused: Any) -> Node:
    node, n, inner = _grouped(x, dim)
    if p in (2, "fro", None):
        return _root(reduce("sum", node * node, n, inner))
    if p not in (1, math.inf):
        raise UnfusableError(f"takes a norm of order {p}")
    return reduce("sum" if p == 1 else "max", absolute(node), n, inner)


def _unit(x: Value, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Node:
    size = _norm(x, p, dim)
    return x.node / expand(where(size < eps, eps, size), *x.along(dim))


def _extreme(side: int, x: Value, dim: int = 0, keepdim: bool = False) -> tuple[Node, Node]:
    """The largest of `side * x`, and its index. The first of a tie gets the gradient."""
    n, inner = x.along(dim)
    signed = x.node * side
    best = equal(signed, expand(reduce("max", signed, n, inner), n, inner))
    ramp = cat([constant(-k, 1) for k in range(n)])
    negated = select(ramp, x.positions() // inner % n)
    first = reduce("max", where(best + (1 - equal(signed, signed)), negated, -n), n, inner)
    chosen = where(equal(negated, expand(first, n, inner)), x.node, 0)
    return reduce("sum", chosen, n, inner), -first


def _softmax(x: Value, dim: int, dtype: Any = None, _stacklevel: int = 0, *, logs: bool) -> Node:
    along = x.along(dim)
    shifted = x.node - expand(detach(reduce("max", x.node, *along)), *along)
    powers = exp(shifted)
    total = reduce("sum", powers, *along)
    return shifted - expand(log(total), *along) if logs else powers * expand(1 / total, *along)


def _cumsum(x: Value, dim: int, dtype: Any = None) -> Node:
    (n, inner), total, positions = x.along(dim), x.node, x.positions()
    for distance in (2**power for power in range((n - 1).bit_length())):
        before = positions - distance * inner
        source = np.where(positions // inner % n < distance, positions + total.width, before)
        total += select(cat([total, constant(0, total.width)]), source)
    return total


def _glu(x: Value, dim: int = -1) -> Node:
    a, b = (select(x.node, half) for half in np.split(x.positions(), 2, x.axis(dim)))
    return a * sigmoid(b)


def _affine(node: Node, weight: Any, bias: Any, spread: Callable[[Value], Node]) -> Node:
    node = node if weight is None else node * spread(weight)
    return node if bias is None else node + spread(bias)


def _layer_norm(
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
    *,
    centered: bool = True,
) -> Node:
    n = math.prod(x.shape[x.axis(-len(normalized_shape)) :])
    node = Node("normalize", x.node.width, [x.node], [n, float(eps), centered])
    return _affine(node, weight, bias, lambda each: each.broadcast(x.shape))


def _rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _layer_norm(x, normalized_shape, weight, None, eps, centered=False)


def _by_channel(x: Value, each: Value) -> Node:
    if each.per_row:
        raise UnfusableError("uses rows as channels")
    return select(each.node, x.positions() // x.along(1)[1] % each.node.width)


def _group_norm(
    x: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    node = Node("normalize", x.node.width, [x.node], [x.node.width // num_groups, eps, True])
    return _affine(node, weight, bias, partial(_by_channel, x))


def _batch_norm(
    x: Value,
    running_mean: Value,
    running_var: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    if training:
        raise UnfusableError("takes a batch norm's statistics over rows")
    node = (x.node - _by_channel(x, running_mean)) / sqrt(_by_channel(x, running_var) + eps)
    return _affine(node, weight, bias, partial(_by_channel, x))


def _contract(a: Value, a_labels: str, b: Value, b_labels: str, labels: str) -> Node:
    """`einsum` of two operands, with a label for every dimension."""
    if not a.per_row:
        a, a_labels, b, b_labels = b, b_labels, a, a_labels
    row, rest = a_labels[:1], a_labels[1:] + b_labels[b.per_row :]
    aligned = labels[:1] == row and (not b.per_row or b_labels[0] == row)
    if not a.per_row or not aligned or row in rest:
        raise UnfusableError("multiplies along dimension 0, the rows")
    if any(len(set(each)) < len(each) for each in (a_labels, b_labels)):
        raise UnfusableError("takes a diagonal in einsum")
    a_labels, b_labels, labels = a_labels[1:], b_labels[b.per_row :], labels[1:]
    dims = [*zip(a_labels, a.shape, strict=True), *zip(b_labels, b.shape, strict=True)]
    sizes = dict(sorted(dims, key=lambda dim: dim[1]))

    def count(names: str) -> int:
        return math.prod(sizes[name] for name in names)

    def arranged(node: Node, shape: Sequence[int], old: str, new: str) -> Node:
        missing = [name for name in new if name not in old]
        positions = np.arange(node.width).reshape([*shape, *[1] * len(missing)])
        positions = positions.transpose([[*old, *missing].index(name) for name in new])
        return select(node, np.broadcast_to(positions, [sizes[name] for name in new]))

    def among(names: str, test: Callable[[str], bool]) -> str:
        return "".join(filter(test, names))

    summed = among("".join(dict.fromkeys(b_labels + a_labels)), lambda name: name not in labels)
    heads = among(b_labels, lambda name: name in a_labels and name in labels)
    free = among(a_labels, lambda name: name not in b_labels and name in labels)
    units = among(b_labels, lambda name: name not in a_labels and name in labels)
    is_matrix = b_labels in (heads + summed + units, heads + units + summed)
    is_matrix &= b.node.op == "parameter" and b.node.width == count(b_labels)
    if not is_matrix or count(heads + free) > _MOST_PRODUCTS:
        left = arranged(a.node, a.shape, a_labels, labels + summed)
        right = arranged(b.node, b.shape, b_labels, labels + summed)
        return reduce("sum", left * right, count(summed), 1)

    left = arranged(a.node, a.shape, a_labels, heads + free + summed)
    depth, width, transposed = count(summed), count(units), b_labels != heads + summed + units
    parts = []
    for at in range(count(heads + free)):
        matrix = [b.node.attrs[0], transposed, at // count(free) * depth * width]
        parts.append(Node("product", width, [columns(left, at * depth, depth)], matrix))
    order = heads + free + units
    return arranged(cat(parts), [sizes[name] for name in order], order, labels)


def _rank(x: Value) -> int:
    return len(x.shape) + x.per_row


def _leading(count: int) -> str:
    """Labels for dimensions that broadcast, which align at their ends."""
    return string.ascii_uppercase[:count][::-1]


def _einsum(equation: str, *operands: Any) -> Node:
    operands = (
        operands[0] if len(operands) == 1 and not isinstance(operands[0], Value) else operands
    )
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow:
        raise UnfusableError("calls einsum without two operands and an explicit result")
    (a, b), named = operands, terms.split(",")
    extra = [
        _rank(x) - len(term) + 3 if "..." in term else 0
        for x, term in zip(operands, named, strict=True)
    ]
    a_labels, b_labels, labels = (
        term.replace("...", string.digits[:count][::-1])
        for term, count in zip([*named, result], [*extra, max(extra)], strict=True)
    )
    return _contract(a, a_labels, b, b_labels, labels)


def _matmul(a: Value, other: Value) -> Node:
    m, n = "m" * (_rank(a) > 1), "n" * (_rank(other) > 1)
    counts = [max(_rank(x) - 2, 0) for x in (a, other)]
    a_labels, b_labels = f"{_leading(counts[0])}{m}k", f"{_leading(counts[1])}k{n}"
    return _contract(a, a_labels, other, b_labels, _leading(max(counts)) + m + n)


def _linear(input: Value, weight: Value, bias: Value | None = None) -> Node:
    if weight.per_row or not input.per_row:
        raise UnfusableError("uses rows as the units of a linear layer")
    outer, n = _leading(_rank(input) - 1), "n" * (_rank(weight) > 1)
    node = _contract(input, f"{outer}k", weight, f"{n}k", outer + n)
    return node if bias is None else node + bias.broadcast(input.shape[:-1] + weight.shape[:-1])


def _addmm(x: Value, mat1: Value, mat2: Value, beta: float = 1, alpha: float = 1) -> Node:
    node = _matmul(mat1, mat2) * alpha
    return node + x.broadcast([node.width]) * beta if beta else node


def _chunks(node: Node, count: int) -> list[Node]:
    return [columns(node, k * node.width // count, node.width // count) for k in range(count)]


def _gates(
    x: Value, h: Value, w_ih: Value, w_hh: Value, b_ih: Any = None, b_hh: Any = None
) -> Node:
    return _linear(x, w_ih, b_ih) + _linear(h, w_hh, b_hh)


def _lstm_cell(x: Value, hx: Sequence[Value], *weights: Any) -> tuple[Node, Node]:
    i, f, g, o = _chunks(_gates(x, hx[0], *weights), 4)
    c = sigmoid(f) * hx[1].broadcast(hx[0].shape) + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def _gru_cell(x: Value, h: Value, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Node:
    xr, xz, xn = _chunks(_linear(x, w_ih, b_ih), 3)
    hr, hz, hn = _chunks(_linear(h, w_hh, b_hh), 3)
    return apply("lerp", tanh(xn + sigmoid(xr + hr) * hn), h.node, sigmoid(xz + hz))


FUNCTIONS: Table = {
    "sum": _reduction(partial(reduce, "sum")),
    "mean": _reduction(lambda x, n, inner: reduce("sum", x, n, inner) / n),
    "amax": _reduction(partial(reduce, "max")),
    "amin": _reduction(lambda x, n, inner: -reduce("max", -x, n, inner)),
    "logsumexp": _reduction(_logsumexp),
    "var": _variance,
    "std": lambda *args, **kwargs: _root(_variance(*args, **kwargs)),
    "torch.norm Tensor.norm": _norm,
    "vector_norm": lambda x, ord=2, dim=None, keepdim=False: _norm(x, ord, dim),
    "normalize": _unit,
    "softmax": partial(_softmax, logs=False),
    "log_softmax": partial(_softmax, logs=True),
    "cumsum": _cumsum,
    "glu": _glu,
    "prelu": lambda x, weight: where(x.node > 0, x.node, x.node * _by_channel(x, weight)),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "functional.group_norm": _group_norm,
    "functional.batch_norm": _batch_norm,
    "linear": _linear,
    "matmul mm bmm mv __matmul__": _matmul,
    "__rmatmul__": lambda a, other: _matmul(other, a),
    "addmm": _addmm,
    "einsum": _einsum,
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    "rnn_tanh_cell": lambda *args: tanh(_gates(*args)),
    "rnn_relu_cell": lambda *args: relu(_gates(*args)),
}


def _max_or_min(side: int, x: Value, dim: Any = 0, keepdim: bool = False) -> Any:
    if not isinstance(dim, Value):
        return _extreme(side, x, dim)
    shape = np.broadcast_shapes(*((1,) * each.per_row + each.shape for each in (x, dim)))[1:]
    return apply("maximum" if side > 0 else "minimum", x.broadcast(shape), dim.broadcast(shape))


# These may give booleans or indices, which are exact.
EXACT: Table = {
    "max": partial(_max_or_min, 1),
    "min": partial(_max_or_min, -1),
    "argmax": lambda *args, **kwargs: _extreme(1, *args, **kwargs)[1],
    "argmin": lambda *args, **kwargs: _extreme(-1, *args, **kwargs)[1],
    "any": _reduction(lambda x, n, inner: reduce("max", is_true(x), n, inner)),
    "all": _reduction(lambda x, n, inner: 1 - reduce("max", equal(x, 0), n, inner)),
}

"""The forward and backward programs of a graph.

The backward pass is a scan too. It runs the other way, and its state is the state's gradient. The
forward pass saves the states and products that it needs, and it works out the rest again.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from padless.ops.scan._graph import (
    Node,
    ancestors,
    apply,
    cat,
    columns,
    constant,
    dependents,
    expand,
    parse,
    reduce,
    sign,
    where,
)


class Pass(NamedTuple):
    """A step with its effects, which are nodes of three more operations.

    output (k, column)   writes to the k-th output
    accumulate (k)       adds to the k-th sum
    outer (k, at)        adds the outer product of two nodes to the k-th sum, at element `at`
    """

    states: list[Node]
    effects: list[Node]


class Wanted(NamedTuple):
    """What a backward pass is given and what it finds, as the flags of each output, input and
    parameter. Its inputs are those of the step, then what was saved, then the outputs' gradients.
    """

    outputs: tuple[bool, ...]
    inputs: tuple[bool, ...]
    parameters: tuple[bool, ...]


def forward_pass(text: str, save: bool) -> Pass:
    """With `save`, one more output holds what the backward pass needs."""
    states, outputs = _fused(text)
    effects = [Node("output", y.width, [y], [k, 0]) for k, y in enumerate(outputs)]
    for node, column in _saved(text).items() if save else ():
        effects.append(Node("output", node.width, [node], [len(outputs), column]))
    return _optimized(states, effects)


@functools.lru_cache(256)
def saved_width(text: str) -> int:
    return sum(node.width for node in _saved(text))


def backward_pass(text: str, wanted: Wanted) -> Pass:
    states, effects = _differentiate(text, wanted)
    new = {
        node: Node("input", node.width, attrs=[len(wanted.inputs), column])
        for node, column in _saved(text).items()
    }
    for node in ancestors([*states, *effects], new):
        if node not in new:
            new[node] = Node(node.op, node.width, [new[arg] for arg in node.args], node.attrs)
    return _optimized([new[node] for node in states], [new[node] for node in effects])


@functools.lru_cache(256)
def _fused(text: str) -> tuple[list[Node], list[Node]]:
    graph = parse(text)
    roots = _fuse([*graph.states, *graph.outputs], elementwise=False)
    return roots[: len(graph.states)], roots[len(graph.states) :]


@functools.lru_cache(256)
def _saved(text: str) -> dict[Node, int]:
    """The column of each node that a backward pass may read."""
    states, outputs = _fused(text)
    kept = {node for node in ancestors([*states, *outputs]) if node.op in ("state", "product")}
    states, effects = _differentiate(text, None)
    nodes = [node for node in ancestors([*states, *effects], kept) if node in kept]
    return dict(zip(nodes, itertools.accumulate((n.width for n in nodes), initial=0), strict=False))


def _optimized(states: list[Node], effects: list[Node]) -> Pass:
    roots = _fuse([*states, *effects], elementwise=True)
    return Pass(roots[: len(states)], roots[len(states) :])


def _fuse(roots: list[Node], elementwise: bool) -> list[Node]:
    """Fold each addition into the product, or the `elementwise` one, that nothing else uses."""
    order = ancestors(roots)
    uses = Counter([*roots, *(arg for node in order for arg in node.args)])
    old_recurrent = dependents(order, lambda node: node.op == "state")
    new: dict[Node, Node] = {}
    used_once: set[Node] = set()
    recurrent: set[Node] = set()

    def add(a: Node, b: Node) -> Node:
        for term, other in sorted([(a, b), (b, a)], key=lambda pair: pair[0] not in recurrent):
            # A product that can run outside the time loop must not wait for the state.
            free = term in recurrent or other not in recurrent
            if term.op == "product" and term in used_once and free:
                start = add(term.args[1], other) if len(term.args) > 1 else other
                return Node("product", term.width, [term.args[0], start], term.attrs)
        for term, other in ((a, b), (b, a)):
            if elementwise and term.op == "mul" and term in used_once:
                return apply("multiply_add", *term.args, other)
        return a + b

    for node in order:
        args = [new[arg] for arg in node.args]
        made = add(*args) if node.op == "add" else Node(node.op, node.width, args, node.attrs)
        new[node] = made
        if uses[node] == 1:
            used_once.add(made)
        if node in old_recurrent:
            recurrent.add(made)
    return [new[root] for root in roots]


def _differentiate(text: str, wanted: Wanted | None) -> Pass:
    """With no `wanted`, all gradients. The result refers to the nodes of the forward pass."""
    states, outputs = _fused(text)
    order = ancestors([*states, *outputs])

    def is_source(node: Node) -> bool:
        if node.op in ("input", "parameter", "product"):
            flags = wanted and (wanted.inputs if node.op == "input" else wanted.parameters)
            return flags is None or flags[node.attrs[0]]
        return node.op == "state"

    active = dependents(order, is_source)
    # The terms of each node's gradient, with the column at which each starts.
    terms: dict[Node, list[tuple[int, Node]]] = defaultdict(list)
    for k, node in enumerate(states):
        terms[node].append((0, Node("state", node.width, attrs=[k])))
    places = itertools.count(len(wanted.inputs) + 1 if wanted else 0)
    for k, node in enumerate(outputs):
        if wanted is None or wanted.outputs[k]:
            terms[node].append((0, Node("input", node.width, attrs=[next(places), 0])))

    previous, effects = [constant(0, node.width) for node in states], []
    for node in reversed(order):
        if node not in active or not terms[node]:
            continue
        grad, k = _total(terms[node], node.width), node.attrs[0] if node.attrs else 0
        if node.op == "state":
            previous[k] = grad
        elif node.op == "input":
            effects.append(Node("output", node.width, [grad], [_place(wanted, "inputs", k), 0]))
        elif node.op == "parameter":
            effects.append(
                Node("accumulate", node.width, [grad], [_place(wanted, "parameters", k)])
            )
        elif node.op == "slice":
            terms[node.args[0]].append((k, grad))
        elif node.op not in _NO_GRADIENT:
            found = _RULES[node.op](node, grad, *node.args)
            for arg, term in zip(node.args, found, strict=False):
                if term is not None:
                    terms[arg].append((0, term))
        if node.op == "product" and is_source(node):
            pair = [grad, node.args[0]] if node.attrs[1] else [node.args[0], grad]
            attrs = [_place(wanted, "parameters", k), node.attrs[2]]
            effects.append(Node("outer", pair[0].width, pair, attrs))
    return Pass(previous, effects)


def _place(wanted: Wanted | None, kind: str, k: int) -> int:
    """Among the gradients that are found."""
    return k if wanted is None else sum(getattr(wanted, kind)[:k])


def _total(terms: Sequence[tuple[int, Node]], width: int) -> Node:
    cuts = sorted({0, width, *(at for start, term in terms for at in (start, start + term.width))})
    parts = []
    for begin, end in itertools.pairwise(cuts):
        here = [
            columns(term, begin - start, end - begin)
            for start, term in terms
            if start <= begin < start + term.width
        ]
        parts.append(sum(here[1:], here[0]) if here else constant(0, end - begin))
    return cat(parts)


def _of_cat(y: Node, g: Node, *parts: Node) -> list[Node]:
    starts = itertools.accumulate((part.width for part in parts), initial=0)
    return [columns(g, start, part.width) for start, part in zip(starts, parts, strict=False)]


def _of_max(y: Node, g: Node, a: Node) -> list[Node]:
    """Ties share the gradient."""
    largest = apply("eq", a, expand(y, *y.attrs))
    return [largest * expand(g / reduce("sum", largest, *y.attrs), *y.attrs)]


def _of_extremum(g: Node, a: Node, b: Node) -> list[Node]:
    """Those of `maximum(a, b)`, which are also those of `minimum(b, a)`."""
    shared = where(apply("eq", a, b), g * 0.5, g)
    return [where(a < b, 0, shared), where(b < a, 0, shared)]


def _of_pow(y: Node, g: Node, a: Node, b: Node) -> list[Node]:
    of_base = where(b, g * b * apply("pow", a, b - 1), 0)
    return [of_base, where(apply("eq", a, 0) * (b >= 0), 0, g * y * apply("log", a))]


def _of_product(y: Node, g: Node, a: Node, *start: Node) -> list[Node]:
    k, transposed, at = y.attrs
    return [Node("product", a.width, [g], [k, not transposed, at]), g]


_NO_GRADIENT = {"detach", "lt", "le", "eq", "floor", "round"}

# Each takes the node, its gradient and its arguments, and gives the gradients of those.
_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda y, g, a, b: [g, g],
    "sub": lambda y, g, a, b: [g, -g],
    "mul": lambda y, g, a, b: [g * b, g * a],
    "div": lambda y, g, a, b: [g / b, -g * (y / b)],
    "abs": lambda y, g, a: [g * sign(a)],
    "exp": lambda y, g, a: [g * y],
    "expm1": lambda y, g, a: [g * (y + 1)],
    "log": lambda y, g, a: [g / a],
    "log1p": lambda y, g, a: [g / (a + 1)],
    "erf": lambda y, g, a: [g * apply("exp", -a * a) * (2 / math.sqrt(math.pi))],
    "sigmoid": lambda y, g, a: [apply("sigmoid_gradient", y, g)],
    "tanh": lambda y, g, a: [apply("tanh_gradient", y, g)],
    "sqrt": lambda y, g, a: [g / (y + y)],
    "sin": lambda y, g, a: [g * apply("cos", a)],
    "cos": lambda y, g, a: [-g * apply("sin", a)],
    "pow": _of_pow,
    "atan2": lambda y, g, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)],
    "maximum": lambda y, g, a, b: _of_extremum(g, a, b),
    "minimum": lambda y, g, a, b: _of_extremum(g, b, a),
    "lerp": lambda y, g, a, b, w: [g * (1 - w), g * w, g * (b - a)],
    "where": lambda y, g, c, a, b: [None, where(c, g, 0), where(c, 0, g)],
    "cat": _of_cat,
    "gather": lambda y, g, a: [Node("scatter", a.width, [g], y.attrs)],
    "expand": lambda y, g, a: [reduce("sum", g, *y.attrs)],
    "sum": lambda y, g, a: [expand(g, *y.attrs)],
    "max": _of_max,
    "normalize": lambda y, g, a: [Node("normalize_gradient", a.width, [a, g], y.attrs)],
    "product": _of_product,
}

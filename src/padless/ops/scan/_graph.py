"""A recorded step: a graph whose nodes each give one vector of `width` floats for each row.

Shapes are flattened away, and booleans are 0 and 1. Exported programs store a graph as its `text`,
so an operation may be added here but never changed.

    state (k)                      the k-th part of the state
    input (k, column)              features of the k-th input
    parameter (k)                  a tensor that the step closes over, the same for every row
    number (k), constant (value)   a Python number: given with each call, or part of the graph
    uniform (draw)                 random numbers in [0, 1)
    slice (column), cat, detach
    gather (*indices)              out[j] = a[indices[j]]; `scatter` is its transpose
    expand (n, inner)              [outer, inner] to [outer, n, inner]; `sum` and `max` go back
    normalize (n, eps, centered)   a layer or RMS norm of each n features
    product (k, transposed, at)    a times the matrix at element `at` of parameter k, plus b

The rest are elementwise, and are listed in `_reference.py`.
"""

import functools
import json
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_VERSION = 1


class Node:
    __slots__ = ("args", "attrs", "op", "width")

    def __init__(
        self, op: str, width: int, args: Sequence["Node"] = (), attrs: Sequence[Any] = ()
    ) -> None:
        self.op, self.width, self.args, self.attrs = op, width, tuple(args), tuple(attrs)

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return self if other == 1 else apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return self if other == 1 else apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return self * -1

    def __lt__(self, other: "Operand") -> "Node":
        return apply("lt", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return apply("le", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("lt", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return apply("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | float


class Graph(NamedTuple):
    states: list[Node]  # the next state
    outputs: list[Node]
    shapes: list[list[int]]  # of the outputs' features
    random: bool = False

    def text(self) -> str:
        """The graph as JSON, with equal nodes merged."""
        numbers: dict[Node, int] = {}
        merged: dict[str, int] = {}
        for node in ancestors([*self.states, *self.outputs]):
            entry = json.dumps([node.op, node.width, [numbers[a] for a in node.args], node.attrs])
            numbers[node] = merged.setdefault(entry, len(merged))
        states, outputs = ([numbers[n] for n in nodes] for nodes in (self.states, self.outputs))
        return f"[{_VERSION}, [{', '.join(merged)}], {states}, {outputs}, {self.shapes}]"


@functools.lru_cache(256)
def parse(text: str) -> Graph:
    version, *parts = json.loads(text)
    if version != _VERSION:
        raise ValueError(f"scan: this step was recorded by a later padless (format {version}).")
    entries, states, outputs, shapes = parts
    nodes: list[Node] = []
    for op, width, args, attrs in entries:
        nodes.append(Node(op, width, [nodes[at] for at in args], attrs))
    random = any(node.op == "uniform" for node in nodes)
    return Graph([nodes[at] for at in states], [nodes[at] for at in outputs], shapes, random)


def ancestors(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """The roots and all that they need, arguments first, without looking behind `leaves`."""
    found: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready or node in leaves:
            found[node] = None
        elif node not in found:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(found)


def dependents(order: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """The sources among `order`, and all that follows from them."""
    found: set[Node] = set()
    for node in order:
        if is_source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def constant(value: float, width: int) -> Node:
    return Node("constant", width, attrs=[float(value)])


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise operation."""
    (width,) = {each.width for each in operands if isinstance(each, Node)}
    return Node(op, width, [x if isinstance(x, Node) else constant(x, width) for x in operands])


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition, a, b)


def sign(x: Node) -> Node:
    return (x > 0) - (x < 0)


def columns(node: Node, start: int, width: int) -> Node:
    if width == node.width:
        return node
    if node.op == "constant":
        return constant(node.attrs[0], width)
    return Node("slice", width, [node], [start])


def cat(parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Node("cat", sum(p.width for p in parts), parts)


def expand(node: Node, n: int, inner: int) -> Node:
    if node.op == "constant":
        return constant(node.attrs[0], node.width * n)
    return node if n == 1 else Node("expand", node.width * n, [node], [n, inner])


def reduce(op: str, node: Node, n: int, inner: int) -> Node:
    return node if n == 1 else Node(op, node.width // n, [node], [n, inner])


def select(node: Node, indices: np.ndarray[Any, Any]) -> Node:
    """`node[indices]`, by the cheapest operations that give it."""
    indices = indices.reshape(-1)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    inner = len(runs[0])
    if len(runs) > 1 and len(indices) % inner == 0:
        blocks = indices.reshape(-1, inner)
        n = int(np.append((blocks != blocks[0]).any(1), True).argmax())
        if n > 1 and len(blocks) % n == 0:
            groups = blocks.reshape(-1, n, inner)
            if (groups == groups[:, :1]).all():
                return expand(select(node, groups[:, 0]), n, inner)
    if len(runs) <= 2 + len(indices) // 16:
        return cat([columns(node, int(run[0]), len(run)) for run in runs])
    return Node("gather", len(indices), [node], indices.tolist())

"""From a pass to the instructions and buffers that `csrc/scan/program.h` describes.

Products that do not need the state run on a whole chunk of tokens before its steps, and those that
the next state does not need run after them. The operations between two products form a stage, which
runs on a few rows at a time, so that what lives only within it stays in the L1 cache.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from padless.ops.scan._derivative import Pass
from padless.ops.scan._graph import Node, ancestors, dependents

_ONCE, _BEFORE, _EACH_STEP, _AFTER = range(4)
_SHARED, _TILE, _BLOCK, _CHUNK = range(4)

_VIEWS = ("slice", "detach")
_PRODUCTS = ("product", "outer")
_EFFECTS = ("output", "accumulate", "outer", "update")

Stage = tuple[int, int]  # the phase, and a place in it that is odd for products
Operand = tuple[int, int]  # a buffer and a column
_NONE = (-1, 0)


class Program(NamedTuple):
    instructions: Tensor
    buffers: Tensor
    indices: Tensor
    constants: list[float]  # these come before the call's numbers


def schedule(step: Pass, operations: Sequence[str]) -> Program:
    """`operations` are the kernel's, by their numbers."""
    updates = [Node("update", node.width, [node], [k]) for k, node in enumerate(step.states)]
    order = ancestors([*updates, *step.effects])
    stages = _stages(order, updates)
    place = {node: at for at, node in enumerate(order)}

    def when(node: Node) -> tuple[Stage, float]:
        if node.op == "update":  # only once nothing reads the old state any more
            return stages[node], len(order)
        is_effect = node.op in _EFFECTS
        return stages[node], max(place[a] for a in node.args) + 0.5 if is_effect else place[node]

    order = sorted((node for node in order if node.op not in _VIEWS), key=when)
    return _Assembler(order, stages, [node.width for node in updates], operations).program()


def _stages(order: list[Node], updates: list[Node]) -> dict[Node, Stage]:
    varying = dependents(order, lambda node: node.op in ("state", "input", "uniform", *_EFFECTS))
    recurrent = dependents(order, lambda node: node.op == "state")
    needed_by_state = set(ancestors(updates))

    stages: dict[Node, Stage] = {}
    for node in order:  # as early as can be
        first = _EACH_STEP if node.op == "state" else _BEFORE if node in varying else _ONCE
        phase, level = max([(first, 0), *(stages[arg] for arg in node.args)])
        if node.op in _PRODUCTS:
            deferred = node.op == "outer" or (node in recurrent and node not in needed_by_state)
            level = 0 if deferred and phase != _AFTER else level
            stages[node] = _AFTER if deferred else phase, level + 1 + level % 2
        else:
            stages[node] = phase, level + level % 2
    last = max((level for phase, level in stages.values() if phase == _EACH_STEP), default=0)
    stages.update(dict.fromkeys(updates, (_EACH_STEP, last + last % 2)))

    latest: dict[Node, Stage] = {}
    for node in reversed(order):  # what needs no state is cheaper beside its first use
        if node in latest and node in varying and node not in recurrent:
            stages[node] = stages[node] if node.op in _PRODUCTS else latest[node]
        phase, level = stages[node]
        for arg in node.args:
            latest[arg] = min(latest.get(arg, (_AFTER + 1, 0)), (phase, level - level % 2))
    return stages


def _viewed(node: Node) -> tuple[Node, int]:
    """The node that holds the numbers of this one, and the column where they start."""
    column = 0
    while node.op in _VIEWS:
        column += node.attrs[0] if node.op == "slice" else 0
        node = node.args[0]
    return node, column


class _Assembler:
    def __init__(
        self,
        order: list[Node],
        stages: dict[Node, Stage],
        state_widths: list[int],
        operations: Sequence[str],
    ) -> None:
        self.order, self.stages = order, stages
        self.codes = {name: code for code, name in enumerate(operations)}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in order:
            for arg in node.args:
                self.readers[_viewed(arg)[0]].append(node)
        self.buffers = [(_BLOCK, width) for width in state_widths]
        self.homes: dict[Node, int] = {}
        self.idle_tiles: dict[int, list[int]] = defaultdict(list)
        self.instructions: list[list[int]] = []
        self.indices: list[int] = []
        self.constants = [node.attrs[0] for node in order if node.op == "constant"]
        self.constants += [node.attrs[1] for node in order if node.op.startswith("normalize")]

    def program(self) -> Program:
        for node in self.order:
            self._assemble(node)
            for read in dict.fromkeys(_viewed(arg)[0] for arg in node.args):
                space, width = self.buffers[self.homes[read]]
                if space == _TILE and self.readers[read][-1] is node:
                    self.idle_tiles[width].append(self.homes[read])
        tables = (self.instructions, self.buffers, self.indices)
        instructions, buffers, indices = (
            torch.tensor(table, dtype=torch.int64, device="cpu") for table in tables
        )
        return Program(instructions, buffers, indices, self.constants)

    def _assemble(self, node: Node) -> None:
        op, attrs = node.op, node.attrs
        args = [(self.homes[read], column) for read, column in map(_viewed, node.args)]

        def emit(
            name: str, operands: list[Operand], *numbers: int, width: int = node.width
        ) -> None:
            flat = [number for operand in (operands + [_NONE] * 3)[:4] for number in operand]
            head = [self.stages[node][0], self.codes[name], width]
            self.instructions.append([*head, *flat, *map(int, (*numbers, 0, 0, 0, 0)[:4])])

        if op == "state" and not self._outlives_its_step(node):
            self.homes[node] = attrs[0]
            return
        out = _NONE if op in _EFFECTS else (self._allocate(node), 0)
        if op == "state":
            emit("copy", [out, (attrs[0], 0)])
        elif op == "update":
            emit("copy", [(attrs[0], 0), *args])
        elif op == "cat":  # from left to right, as each copy runs over its end
            column = 0
            for part, source in zip(node.args, args, strict=True):
                emit("copy", [(out[0], column), source], width=part.width)
                column += part.width
        elif op == "constant":
            emit("fill", [out], self._constant(attrs[0]))
        elif op == "number":
            emit("fill", [out], len(self.constants) + attrs[0])
        elif op in ("gather", "scatter"):
            emit(op, [out, *args], len(self.indices), node.args[0].width)
            self.indices += attrs
        elif op.startswith("normalize"):
            emit(op, [out, *args], attrs[0], self._constant(attrs[1]), attrs[2])
        elif op == "product":
            emit(op, [out, *args], attrs[0], node.args[0].width, *attrs[1:])
        elif op == "outer":
            emit(op, [out, *args], attrs[0], node.args[1].width, 0, attrs[1])
        else:
            emit(op, [out, *args], *attrs)

    def _constant(self, value: float) -> int:
        return next(at for at, each in enumerate(self.constants) if each is value)

    def _outlives_its_step(self, state: Node) -> bool:
        readers = self.readers[state]
        return any(each.op == "update" or self.stages[each][0] == _AFTER for each in readers)

    def _allocate(self, node: Node) -> int:
        stage, used = self.stages[node], {self.stages[each] for each in self.readers[node]}
        if stage[0] == _ONCE:
            space = _SHARED
        elif used == {stage}:
            space = _TILE
        else:
            space = _BLOCK if {phase for phase, _ in used | {stage}} == {_EACH_STEP} else _CHUNK

        start = node.args[1] if node.op == "product" and len(node.args) > 1 else None
        if start and self._may_overwrite(start, node, space):
            home = self.homes[start]
        elif space == _TILE and self.idle_tiles[node.width]:
            home = self.idle_tiles[node.width].pop()
        else:
            home = len(self.buffers)
            self.buffers.append((space, node.width))
        self.homes[node] = home
        return home

    def _may_overwrite(self, start: Node, product: Node, space: int) -> bool:
        if start.op in ("state", *_VIEWS) or self.readers[start] != [product]:
            return False
        return space != _SHARED and self.buffers[self.homes[start]][0] >= space

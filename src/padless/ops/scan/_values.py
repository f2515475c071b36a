"""The tensors of a step while it is recorded: nodes, with their shapes and dtypes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from padless.ops.scan._graph import Node, select


class UnfusableError(Exception):
    """The step does something that a graph cannot hold. The message completes "as it ..."."""


class Value:
    """A tensor of shape `[rows, *shape]` if it is `per_row`, and else of `shape`, or a number."""

    __slots__ = ("dtype", "node", "per_row", "shape")

    def __init__(self, node: Node, shape: Sequence[int], dtype: Any, per_row: bool) -> None:
        if 0 in shape:
            raise UnfusableError("has a tensor with no elements")
        self.node, self.shape, self.dtype, self.per_row = node, tuple(shape), dtype, per_row

    @property
    def is_integer(self) -> bool:
        """Whether it is a tensor of integers, which a float32 may not hold exactly."""
        return isinstance(self.dtype, torch.dtype) and is_integer(self.dtype)

    def sample(self, rows: int) -> Any:
        """Something real to give torch, to learn the shape and dtype of a result."""
        if not isinstance(self.dtype, torch.dtype):
            return self.dtype(1)
        shape = (rows, *self.shape) if self.per_row else self.shape
        return torch.zeros(shape, dtype=self.dtype, device="cpu")

    def positions(self) -> np.ndarray[Any, Any]:
        return np.arange(self.node.width).reshape(self.shape)

    def broadcast(self, shape: Sequence[int]) -> Node:
        """As it takes part in a result of shape `[rows, *shape]`."""
        positions = self.positions()
        if not self.per_row and len(self.shape) > len(shape):
            if self.shape[0] != 1:
                raise UnfusableError(f"lines up rows with a tensor of shape {list(self.shape)}")
            positions = positions[0]
        elif self.per_row and len(self.shape) != len(shape):
            raise UnfusableError("broadcasts rows against features")
        return select(self.node, np.broadcast_to(positions, tuple(shape)))

    def axis(self, dim: int) -> int:
        """The place in `shape` of torch's dimension `dim`."""
        if not self.per_row or dim % (len(self.shape) + 1) == 0:
            raise UnfusableError("works along dimension 0, the rows")
        return dim % (len(self.shape) + 1) - 1

    def along(self, dim: int) -> tuple[int, int]:
        """The size of a dimension, and the number of features in one step along it."""
        axis = self.axis(dim)
        return self.shape[axis], math.prod(self.shape[axis + 1 :])


class RowCount(torch.SymInt):
    """Stands for the number of rows, which differs from step to step. It fits only in a shape."""

    def __init__(self) -> None:
        pass

    @property
    def node(self) -> NoReturn:
        """All arithmetic on a SymInt reads this."""
        raise UnfusableError("uses the number of rows")

    def __eq__(self, other: object) -> bool:
        return other is self or self.node

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return "rows"


ROWS = RowCount()


class Call(NamedTuple):
    """A call of a torch function, with a `Value` for each tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    draw: int  # how many calls before it may have drawn random numbers
    shape: tuple[int, ...] = ()  # of the first result's features
    dtype: torch.dtype = torch.float32

    def values(self) -> list[Value]:
        found: list[Value] = []
        self.substitute(found.append)
        return found

    def substitute(self, change: Callable[[Value], Any], rows: Any = ROWS) -> tuple[Any, Any]:
        """The positional and keyword arguments, with each value changed."""

        def walk(item: Any) -> Any:
            if isinstance(item, (tuple, list)):
                return type(item)(map(walk, item))
            return change(item) if isinstance(item, Value) else rows if item is ROWS else item

        return walk(self.args), {name: walk(item) for name, item in self.kwargs.items()}


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool

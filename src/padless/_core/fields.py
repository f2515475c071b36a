"""From the annotated fields of a NamedTuple to an op's schema, and to flat arguments and back.

A field is a tensor, a number, a string or a dtype; any of those or None; a list of any of those;
another NamedTuple; or a list of NamedTuples, which is flattened to one list for each field.
"""

import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_TYPES[torch.dtype] = "ScalarType"
REQUIRED = ...


class Argument(NamedTuple):
    """One entry of a schema."""

    type: str
    name: str
    default: Any = REQUIRED


class _Leaf:
    """A field that a schema takes as it is."""

    def __init__(self, argument: Argument) -> None:
        self.arguments = [argument]

    def flatten(self, value: Any) -> list[Any]:
        return [value]

    def unflatten(self, flat: Iterator[Any]) -> Any:
        return next(flat)


class _OptionalTensors:
    """Autograd cannot see into a list that holds None, so this is the tensors and a mask."""

    def __init__(self, name: str) -> None:
        self.arguments = [Argument("Tensor[]", name), Argument("bool[]", f"has_{name}")]

    def flatten(self, value: Any) -> list[Any]:
        return [[each for each in value if each is not None], [each is not None for each in value]]

    def unflatten(self, flat: Iterator[Any]) -> Any:
        present = iter(next(flat))
        return [next(present) if has else None for has in next(flat)]


class _Records:
    def __init__(self, name: str, kind: Any) -> None:
        hints = typing.get_type_hints(kind).items()
        self.kind, self.item = kind, Fields.of(kind)
        self.columns = [_node(f"{name}_{field}", list[hint]) for field, hint in hints]  # type: ignore[valid-type]
        self.arguments = [argument for column in self.columns for argument in column.arguments]

    def flatten(self, value: Any) -> list[Any]:
        flat: list[Any] = []
        for at, column in enumerate(self.columns):
            flat += column.flatten([item[at] for item in value])
        return flat

    def unflatten(self, flat: Iterator[Any]) -> Any:
        columns = [column.unflatten(flat) for column in self.columns]
        return [self.kind(*row) for row in zip(*columns, strict=True)]


class Fields:
    """The fields of a NamedTuple, or the parameters of a function, which `make` puts together."""

    def __init__(
        self, make: Callable[..., Any], hints: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        self.make = make
        self.nodes = [_node(name, hints[name], defaults.get(name, REQUIRED)) for name in hints]
        self.arguments = [argument for node in self.nodes for argument in node.arguments]
        # Where the tensors are, so that an eager call need not look at any other field.
        self._tensors, self._lists, self._nested, self._records = [], [], [], []
        for at, node in enumerate(self.nodes):
            if isinstance(node, Fields):
                self._nested.append((at, node))
            elif isinstance(node, _Records):
                if any(each.type.startswith("Tensor") for each in node.arguments):
                    self._records.append((at, node.item))
            elif node.arguments[0].type == "Tensor[]":
                self._lists.append(at)
            elif node.arguments[0].type.startswith("Tensor"):
                self._tensors.append(at)
        self._only_tensors = len(self._tensors) == len(self.nodes)

    @staticmethod
    def of(kind: Any) -> "Fields":
        return Fields(kind, typing.get_type_hints(kind), kind._field_defaults)

    def flatten(self, value: Sequence[Any]) -> list[Any]:
        """The arguments of the schema, in order."""
        flat: list[Any] = []
        for node, field in zip(self.nodes, value, strict=True):
            flat += node.flatten(field)
        return flat

    def unflatten(self, flat: Iterator[Any]) -> Any:
        return self.make(*[node.unflatten(flat) for node in self.nodes])

    def split(self, value: Sequence[Any], tensors: list[Any]) -> list[Any]:
        """Append what is in each place for a tensor, None included, and return all the rest."""
        if self._only_tensors:
            tensors += value
            return []
        rest = list(value)
        for at in self._lists:
            tensors += rest[at]
            rest[at] = len(rest[at])
        for at in self._tensors:
            tensors.append(rest[at])
            rest[at] = None
        for at, inner in self._nested:
            rest[at] = inner.split(rest[at], tensors)
        for at, inner in self._records:
            rest[at] = [inner.split(item, tensors) for item in rest[at]]
        return rest

    def join(self, rest: list[Any], tensors: Iterator[Any]) -> Any:
        """The inverse of `split`. Anything may stand in the place of the tensors."""
        if self._only_tensors:
            return self.make(*islice(tensors, len(self.nodes)))
        value = list(rest)
        for at in self._lists:
            value[at] = list(islice(tensors, value[at]))
        for at in self._tensors:
            value[at] = next(tensors)
        for at, inner in self._nested:
            value[at] = inner.join(value[at], tensors)
        for at, inner in self._records:
            value[at] = [inner.join(item, tensors) for item in value[at]]
        return self.make(*value)

    def map(self, function: Callable[[Tensor], Any], value: Sequence[Any]) -> Any:
        """`value`, with `function` applied to each of its tensors."""
        tensors: list[Any] = []
        rest = self.split(value, tensors)
        return self.join(rest, (None if each is None else function(each) for each in tensors))


def is_record(hint: Any) -> bool:
    return hasattr(hint, "_fields")


def schema_type(hint: Any) -> str:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return "str"
    if origin is list:
        return f"{schema_type(inner[0])}[]"
    if origin in (types.UnionType, typing.Union) and inner[1:] == (types.NoneType,):
        return f"{schema_type(inner[0])}?"
    if hint not in _TYPES:
        raise TypeError(f"an op cannot take or return a {hint}.")
    return _TYPES[hint]


def _node(name: str, hint: Any, default: Any = REQUIRED) -> Any:
    if is_record(hint):
        return Fields.of(hint)
    if typing.get_origin(hint) is list and is_record(item := typing.get_args(hint)[0]):
        return _Records(name, item)
    kind = schema_type(hint)
    return _OptionalTensors(name) if kind == "Tensor?[]" else _Leaf(Argument(kind, name, default))

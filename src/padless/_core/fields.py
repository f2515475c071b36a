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
    """The fields of a NamedTuple, or the parameters of a function, which `make` puts together.

    Attributes:
        split: `split(value, tensors)` appends what is in each place for a tensor, None included,
            and returns a list of all the rest, by field. Lists of tensors go first.
        join: `join(rest, iterator)` is its inverse. Anything may stand in place of the tensors.
    """

    def __init__(
        self, make: Callable[..., Any], hints: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        self.make = make
        self.nodes = [_node(name, hints[name], defaults.get(name, REQUIRED)) for name in hints]
        self.arguments = [argument for node in self.nodes for argument in node.arguments]
        self.split, self.join = _write_split_and_join(make, self.nodes)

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

    def map(self, function: Callable[[Tensor], Any], value: Sequence[Any]) -> Any:
        """`value`, with `function` applied to each of its tensors."""
        tensors: list[Any] = []
        rest = self.split(value, tensors)
        return self.join(rest, (None if each is None else function(each) for each in tensors))


def _write_split_and_join(make: Any, nodes: Sequence[Any]) -> tuple[Any, Any]:
    """A call with its backward pass runs these eight times. Written out for these fields, as
    `dataclasses` writes its methods, they take a third of the time of a loop over the fields.
    """
    scope: dict[str, Any] = {"make": make, "islice": islice, "new": tuple.__new__}
    names = [f"f{at}" for at in range(len(nodes))]
    # The rank of each field that holds tensors, and its lines in the two functions.
    steps: list[tuple[Any, ...]] = []
    for f, node in zip(names, nodes, strict=True):
        if not any(each.type.startswith("Tensor") for each in node.arguments):
            continue
        if isinstance(node, Fields | _Records):
            inner = node if isinstance(node, Fields) else node.item
            scope |= {f"split_{f}": inner.split, f"join_{f}": inner.join}
            call = "{0}_{1}({1}, t)" if inner is node else "[{0}_{1}(each, t) for each in {1}]"
            steps.append((2, *(f"{f} = {call.format(verb, f)}" for verb in ("split", "join"))))
        elif node.arguments[0].type == "Tensor[]":
            steps.append((0, f"t += {f}; {f} = len({f})", f"{f} = list(islice(t, {f}))"))
        else:
            steps.append((1, f"t.append({f}); {f} = None", f"{f} = next(t)"))
    steps.sort(key=lambda step: step[0])
    fields = "".join(f"{name}, " for name in names)
    made = f"new(make, ({fields}))" if is_record(make) else f"make({fields})"
    for which, verb, result in ((1, "split", f"[{fields}]"), (2, "join", made)):
        lines = [f"[{fields}] = value", *(step[which] for step in steps), f"return {result}"]
        exec("\n    ".join([f"def {verb}(value, t):", *lines]), scope)
    return scope["split"], scope["join"]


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

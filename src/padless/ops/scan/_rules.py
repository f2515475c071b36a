"""Which torch functions a step may call, and how a call becomes nodes.

Each new call is first made on real tensors of zeros. So torch itself checks the arguments, and says
what the results' shapes and dtypes are, autocast included.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless import _torch
from padless.ops.scan import _elementwise, _features
from padless.ops.scan._elementwise import Table, is_true, log, sqrt
from padless.ops.scan._graph import Node, apply, cat, columns, constant, select, where
from padless.ops.scan._values import ROWS, Call, UnfusableError, Value, is_integer

_SAMPLE_ROWS = 2


class Rule(NamedTuple):
    lower: Callable[[Call], Any]  # gives a node for each result
    lifts_numbers: bool = False  # whether Python numbers arrive as values
    exact: bool = False  # whether it may give booleans
    moves: bool = False  # whether it only moves elements, of any dtype
    random: bool = False
    in_place: bool = False


class Lowered(NamedTuple):
    values: list[Value]
    container: Any  # the type of the results, or None for a single one
    is_view: bool  # whether they share memory with an argument


def lower(rule: Rule, call: Call) -> Lowered:
    values = call.values()
    with _torch.unobserved(), torch.no_grad(), torch.random.fork_rng([], device_type="cpu"):
        samples = {value: value.sample(_SAMPLE_ROWS) for value in values}
        args, kwargs = call.substitute(samples.__getitem__, _SAMPLE_ROWS)
        result = call.function(*args, **kwargs)
        parts = [result] if isinstance(result, Tensor) else list(result)
        kwargs = {name: v for name, v in call.kwargs.items() if v is not None and name != "inplace"}
        kwargs = call.kwargs if rule.moves else kwargs
        shape, dtype = tuple(parts[0].shape[1:]), parts[0].dtype
        nodes = rule.lower(call._replace(kwargs=kwargs, shape=shape, dtype=dtype))
        memory = {s.untyped_storage().data_ptr() for s in samples.values() if isinstance(s, Tensor)}
        is_view = parts[0].untyped_storage().data_ptr() in memory

    # One tensor of integers may meet floats or small numbers: rounding it then changes nothing.
    integers = sum(value.is_integer for value in values)
    compares = dtype == torch.bool and rule.exact and rule.lifts_numbers and integers == 1
    if not (dtype.is_floating_point or rule.moves or compares or (rule.exact and not integers)):
        raise UnfusableError("computes with integers or booleans")
    if is_integer(dtype) and rule.lifts_numbers:
        raise UnfusableError("computes with integers")
    if dtype == torch.float64 and all(value.dtype != dtype for value in values):
        raise UnfusableError("makes a float64 tensor")
    found = []
    for node, part in zip([nodes] if isinstance(nodes, Node) else nodes, parts, strict=True):
        if part.shape[:1] != (_SAMPLE_ROWS,) or node.width != part[0].numel() or not part.is_cpu:
            raise UnfusableError("moves rows out of dimension 0, or to another device")
        found.append(Value(node, part.shape[1:], part.dtype, True))
    return Lowered(found, None if isinstance(result, Tensor) else type(result), is_view)


def _on_nodes(function: Callable[..., Node], call: Call) -> Node:
    args, kwargs = call.substitute(lambda value: value.broadcast(call.shape))
    return function(*args, **kwargs)


def _on_values(function: Callable[..., Any], call: Call) -> Any:
    return function(*call.args, **call.kwargs)


def _moved(call: Call) -> list[Node]:
    """A function that only moves elements: run on their numbers, it shows where each one goes."""
    first = call.args[0]
    sources = list(dict.fromkeys(first if isinstance(first, (tuple, list)) else [first]))
    if len(call.values()) != (1 if isinstance(first, Value) else len(first)):
        raise UnfusableError("indexes by a tensor")
    if any(isinstance(item, torch.dtype) for item in (*call.args, *call.kwargs.values())):
        raise UnfusableError("views a tensor as another dtype")
    widths = [value.node.width for value in sources]
    starts, total = dict(zip(sources, np.cumsum([0, *widths]), strict=False)), sum(widths)
    row_stride = np.repeat([total * value.per_row for value in sources], widths)

    def trial(rows: int) -> list[Any]:
        def numbered(value: Value) -> Tensor:
            numbers = value.positions() + starts[value]
            by_row = np.add.outer(np.arange(rows) * total, numbers) if value.per_row else numbers
            return torch.from_numpy(np.array(by_row))

        args, kwargs = call.substitute(numbered, rows)
        result = call.function(*args, **kwargs)
        found = []
        for part in [result] if isinstance(result, Tensor) else result:
            if part.numel() == 0:
                raise UnfusableError("has a tensor with no elements")
            table = part.numpy().reshape(rows, -1) if part.shape[:1] == (rows,) else None
            if table is None or table[0].max() >= total:
                raise UnfusableError("moves or indexes dimension 0, the rows")
            if (table != table[0] + np.outer(np.arange(rows), row_stride[table[0]])).any():
                raise UnfusableError("moves or indexes dimension 0, the rows")
            found.append(table[0].tolist())
        return found

    if (tables := trial(_SAMPLE_ROWS)) != trial(_SAMPLE_ROWS + 3):
        raise UnfusableError("depends on the number of rows")
    joined = cat([value.node for value in sources])
    return [select(joined, np.array(table)) for table in tables]


def _like(function: Callable[..., Tensor]) -> Callable[[Call], Any]:
    """`view_as` and its kin read only the shape of their second tensor."""

    def rule(call: Call) -> Any:
        x, other = call.args
        shape = (ROWS, *other.shape) if other.per_row else other.shape
        return _moved(call._replace(function=function, args=(x, shape)))

    return rule


def _converted(call: Call) -> Node:
    x = call.args[0]
    if not x.per_row or call.dtype.is_complex or (is_integer(call.dtype) and x.dtype != call.dtype):
        raise UnfusableError(f"converts a tensor to {call.dtype}")
    return is_true(x.node) if call.dtype == torch.bool else x.node


def _width_of_new(call: Call) -> int:
    """Of a tensor that is made from nothing, once it is known to have a row for each row."""
    like = call.args[0] if call.function.__name__.endswith("_like") else None
    flat = [item for arg in (*call.args, *call.kwargs.values()) for item in _items(arg)]
    sizes = [item for item in flat if item is ROWS or type(item) is int]
    has_rows = like.per_row if like else sizes[0] is ROWS and sum(s is ROWS for s in sizes) == 1
    if (
        not has_rows
        or is_integer(call.dtype)
        or call.kwargs.keys() & {"generator", "requires_grad"}
    ):
        raise UnfusableError("makes a tensor that is not floats, with a row for each row")
    return math.prod(call.shape)


def _items(arg: Any) -> Any:
    return arg if isinstance(arg, (tuple, list)) else [arg]


def _filled(value: float | None, call: Call) -> Node:
    value = call.kwargs.get("fill_value", call.args[-1]) if value is None else value
    return constant(bool(value) if call.dtype == torch.bool else value, _width_of_new(call))


def _uniform(call: Call, width: int) -> Node:
    return Node("uniform", width, attrs=[call.draw])


def _normal(call: Call) -> Node:
    """By the transform of Box and Muller."""
    width = _width_of_new(call)
    u, v = (columns(_uniform(call, 2 * width), at, width) for at in (0, width))
    return sqrt(log(1 - u) * -2) * apply("cos", v * (2 * math.pi))


def _dropout(call: Call) -> Node:
    def dropout(x: Node, p: float = 0.5, training: bool = True, train: bool = True) -> Node:
        if not (training and train and p):
            return x
        return x * where(_uniform(call, x.width) < p, 0, 1 / (1 - p) if p < 1 else 0)

    return _on_nodes(dropout, call)


def _bernoulli(call: Call) -> Node:
    def bernoulli(x: Node, p: Any = None) -> Node:
        default = 0.5 if call.function.__name__.endswith("_") else x
        return _uniform(call, x.width) < (default if p is None else p)

    return _on_nodes(bernoulli, call)


_MOVES = (
    "view reshape flatten unflatten squeeze unsqueeze contiguous __getitem__ narrow select chunk "
    "split tensor_split split_with_sizes unbind transpose swapaxes swapdims permute movedim "
    "moveaxis t flip roll expand broadcast_to repeat tile repeat_interleave diagonal cat concat "
    "concatenate stack hstack column_stack"
)


@functools.cache
def rules() -> dict[Any, Rule]:
    """By torch function. A name covers each function and method that has it, and in place too."""

    def each(table: Table, adapter: Any, **options: bool) -> dict[str, Rule]:
        return {n: Rule(functools.partial(adapter, f), **options) for n, f in table.items()}

    named = {
        **each(_elementwise.ARITHMETIC, _on_nodes, lifts_numbers=True),
        **each(_elementwise.LOGIC, _on_nodes, lifts_numbers=True, exact=True),
        **each(_elementwise.FUNCTIONS, _on_nodes),
        **each(_features.FUNCTIONS, _on_values),
        **each(_features.EXACT, _on_values, exact=True),
        _MOVES: Rule(_moved, moves=True),
        "view_as reshape_as": Rule(_like(Tensor.reshape), moves=True),
        "expand_as": Rule(_like(Tensor.expand), moves=True),
        "to type_as float half bfloat16 double bool cpu": Rule(_converted, moves=True),
        "zeros zeros_like new_zeros": Rule(functools.partial(_filled, 0), exact=True),
        "empty empty_like new_empty": Rule(functools.partial(_filled, 0), exact=True),
        "ones ones_like new_ones": Rule(functools.partial(_filled, 1), exact=True),
        "full full_like new_full": Rule(functools.partial(_filled, None), exact=True),
        "rand rand_like": Rule(lambda call: _uniform(call, _width_of_new(call)), random=True),
        "randn randn_like": Rule(_normal, random=True),
        "dropout": Rule(_dropout, random=True),
        "bernoulli": Rule(_bernoulli, random=True, exact=True),
    }
    owners = {"torch": torch, "Tensor": Tensor, "functional": torch.nn.functional}
    owners |= {"special": torch.special, "linalg": torch.linalg}
    found = {Tensor.mT.__get__: named[_MOVES]}  # type: ignore[attr-defined]
    for names, rule in named.items():
        for owner, _, name in (full.rpartition(".") for full in names.split()):
            in_place = name.startswith("__i") and name != "__invert__"
            for module in [owners[owner]] if owner else owners.values():
                if callable(function := getattr(module, name, None)):
                    found[function] = rule._replace(in_place=in_place)
                if callable(function := getattr(module, f"{name}_", None)):
                    found[function] = rule._replace(in_place=True)
    return found

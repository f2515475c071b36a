"""Recording a step, by calling it on placeholders.

Every scan records its step anew, so nothing that the step reads can be stale. What it computes from
closed-over tensors alone runs for real, under autograd, and the results become the parameters.
Only the translation of each call is remembered, which makes a recording a few microseconds a call.
"""

import functools
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from padless import _torch
from padless.ops.scan._graph import Graph, Node, ancestors
from padless.ops.scan._loop import FlatStep
from padless.ops.scan._rules import lower, rules
from padless.ops.scan._values import ROWS, Call, RowCount, UnfusableError, Value

_MOST_REMEMBERED = 20_000
_remembered: dict[Any, Any] = {}
# Making a tensor takes as long as recording a call, so a finished recording leaves its own here.
_spare_placeholders: list[list[Any]] = []

_PLAIN = {int, str, type(None), type(...), RowCount, torch.dtype, torch.device}
_PLAIN |= {torch.layout, torch.memory_format}
_READS_DATA = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"}
_READS_DATA |= {"is_nonzero", "equal", "allclose", "__array__", "__contains__"}
# Run once and not at each step, these would give another result.
_RANDOM = re.compile("rand|dropout|bernoulli|^normal$|multinomial|poisson|gumbel|rrelu|^_?sample")
_WRITES = re.compile(r"[^_]_$|^__(set|setitem|i(add|sub|mul|div|truediv|pow|and|or|xor))__$")


class Recording(NamedTuple):
    graph: str
    dtypes: list[torch.dtype]  # of the outputs
    parameters: list[Tensor]
    numbers: list[float]


class Placeholder(Tensor):
    """A tensor with a row for each running sequence, and no data."""

    value: Value
    is_viewed: bool
    device = torch.device("cpu")  # each has its own; this hides the descriptor of Tensor

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return (ROWS, *self.value.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.value.shape) + 1

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> NoReturn:
        raise UnfusableError("uses the number of rows; x.shape[0] can stand in a shape")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a placeholder of padless.scan, {list(self.shape)}, {self.dtype}>"

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            "scan: a tensor from inside step was used outside it, where it has no data. Return it "
            "as a part of y."
        )


def record(
    step: FlatStep, initial: Sequence[Tensor], inputs: Sequence[Tensor], dims: int, source: Any
) -> Recording:
    """`inputs` have `dims` dimensions of rows. `source` tells one kind of step from another.

    Raises:
        UnfusableError: Also in place of any error of the step's own, which a real call repeats.
    """
    if len(_remembered) > _MOST_REMEMBERED:
        _remembered.clear()
    recorder = _Recorder(inputs[0])
    states, outputs = recorder.run(step, initial, inputs, dims)
    if (found := _remembered.get(key := (source, states, outputs))) is None:
        # Another thread may have replaced what was remembered, so the graphs are compared as text.
        found, again = _describe_graph(states, outputs), _Recorder(inputs[0])
        same = _describe_graph(*again.run(step, initial, inputs, dims)) == found
        if not same or repr(again.numbers) != repr(recorder.numbers):
            raise ValueError(
                "scan: step did something else when it was called again. It is not called once "
                "for each time step, so it cannot count them or draw from Python's generators. "
                "Carry a counter in the state, and draw with torch.rand_like or dropout."
            )
        _remembered[key] = found
    return Recording(found[0], found[1], recorder.parameters, recorder.numbers)


def _describe_graph(states: Sequence[Value], outputs: Sequence[Value]) -> tuple[str, list[Any]]:
    for value in (*states, *outputs):
        # Indices from `argmax` are small. Integers from elsewhere may not be.
        if value.is_integer and all(node.op != "max" for node in ancestors([value.node])):
            raise UnfusableError("carries or returns integers")
    shapes = [list(value.shape) for value in outputs]
    graph = Graph([value.node for value in states], [value.node for value in outputs], shapes)
    return graph.text(), [value.dtype for value in outputs]


def _leaf(op: str, k: int, shape: Sequence[int], dtype: Any) -> Value:
    try:
        value = _remembered.get(key := (op, k, shape, dtype))
    except TypeError:  # a traced size, which this fixes
        return _leaf(op, k, tuple(map(int, shape)), dtype)
    if value is None:
        if getattr(dtype, "is_complex", False):
            raise UnfusableError("has complex numbers")
        node = Node(op, torch.Size(shape).numel(), attrs=[k, 0] if op == "input" else [k])
        value = _remembered[key] = Value(node, shape, dtype, op in ("state", "input"))
    return value


def _new_placeholder() -> Placeholder:
    with _torch.unobserved(), torch.inference_mode(False):
        return _torch.make_subclass(Placeholder, torch.empty(0, device="meta"))


@functools.lru_cache(1024)
def _effect(name: str) -> str | None:
    if _RANDOM.search(name):
        return f"calls {name} without a row of its arguments"
    return f"writes to a tensor that it closes over, in {name}" if _WRITES.search(name) else None


class _Recorder(TorchFunctionMode):
    def __init__(self, like: Tensor) -> None:
        self.parameters: list[Tensor] = []
        self.numbers: list[float] = []
        self.captured: dict[int, Value] = {}
        self.draws = 0
        self.failure: Exception | None = None  # kept, in case the step catches it
        self.device, self.records_grad = like.device, torch.is_grad_enabled()
        self.rules, self.used = rules(), 0
        try:
            self.placeholders = _spare_placeholders.pop()
        except IndexError:
            self.placeholders = []

    def run(
        self, step: FlatStep, initial: Sequence[Tensor], inputs: Sequence[Tensor], dims: int
    ) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
        state = [self.wrap(_leaf("state", k, s.shape[1:], s.dtype)) for k, s in enumerate(initial)]
        items = [
            self.wrap(_leaf("input", k, x.shape[dims:], x.dtype)) for k, x in enumerate(inputs)
        ]
        try:
            with self:
                new, ys = step(state, items)
            found = tuple([part.value for part in new]), tuple([y.value for y in ys])  # type: ignore[attr-defined]
        except Exception as error:
            self.failure = self.failure or error
        _spare_placeholders.append(self.placeholders)
        if isinstance(self.failure, UnfusableError):
            raise self.failure
        if self.failure is not None:
            reason = f"{type(self.failure).__name__}: {self.failure}".splitlines()[0]
            raise UnfusableError(f"fails on tensors without data ({reason:.200})")
        return found

    def wrap(self, value: Value) -> Any:
        if self.used == len(self.placeholders):
            self.placeholders.append(_new_placeholder())
        placeholder = self.placeholders[self.used]
        placeholder.value, placeholder.device, placeholder.is_viewed = value, self.device, False
        self.used += 1
        return placeholder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            if Placeholder in types or (func in self.rules and _names_rows(args, kwargs)):
                return self._record(func, args, kwargs)
            effect = _effect(getattr(func, "__name__", ""))
            if kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None):
                effect = "writes to a tensor that it closes over"
            if effect and not (kwargs and kwargs.get("training") is False):
                raise UnfusableError(effect)
        except Exception as error:
            self.failure = self.failure or error
            raise
        return func(*args, **kwargs) if kwargs else func(*args)

    def _record(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
        if (rule := self.rules.get(func)) is None:
            name = _name_of(func)
            raise UnfusableError(
                f"has control flow on data, or reads data ({name})"
                if name in _READS_DATA
                else f"uses {name}, which has no fused form"
            )
        if self.records_grad and not torch.is_grad_enabled():
            raise UnfusableError("uses no_grad or an autograd.Function; detach() can be fused")
        lifts, in_place, describe = rule.lifts_numbers, rule.in_place, self._describe
        given = tuple([a.value if type(a) is Placeholder else describe(a, lifts) for a in args])
        named: Any = ()
        if kwargs:
            named = tuple([(name, describe(item, lifts)) for name, item in kwargs.items()])
            in_place = in_place or kwargs.get("inplace", False)
        draw = self.draws if rule.random else 0
        self.draws += rule.random
        autocast = _torch.any_autocast() and _autocast_dtype()
        if (found := _remembered.get(key := (func, given, named, draw, autocast))) is None:
            keywords = {name: _decode(item) for name, item in named}
            call = Call(func, tuple(map(_decode, given)), keywords, draw)
            found = _remembered[key] = _lower(rule, call)

        values, container, is_view = found
        if in_place:
            if type(target := args[0]) is not Placeholder or target.is_viewed:
                raise UnfusableError("writes to a view, or to a tensor that it closes over")
            target.value = values[0]
            return target
        if container is None and not is_view:
            return self.wrap(values[0])
        results = [self.wrap(value) for value in values]
        if is_view:
            for tensor in (*args[:1], *results):
                if type(tensor) is Placeholder:
                    tensor.is_viewed = True
        return results[0] if container is None else container(results)

    def _describe(self, item: Any, lifts: bool) -> Any:
        """An argument as part of a key. Tags keep apart what Python holds equal, as 1 and 1.0."""
        kind = type(item)
        if kind is Placeholder:
            return item.value
        if lifts and (kind is float or (kind is int and abs(item) < 2**24)):
            self.numbers.append(float(item))
            return _leaf("number", len(self.numbers) - 1, (), kind)
        if kind is int and lifts:
            raise UnfusableError(f"has the integer {item}, which float32 may not hold")
        if kind in _PLAIN:
            return item
        if isinstance(item, Tensor):
            return self.captured.get(id(item)) or self._capture(item)
        if kind is bool:
            return kind, item
        if kind is float:
            return kind, item or str(item)  # 0.0 equals -0.0
        if isinstance(item, (tuple, list)):
            return list if kind is list else tuple, *[self._describe(each, False) for each in item]
        if kind is slice:
            return slice, *[
                self._describe(end, False) for end in (item.start, item.stop, item.step)
            ]
        if isinstance(item, (numbers.Real, torch.SymInt)):
            return self._describe(
                float(item) if not hasattr(item, "__index__") else int(item), lifts
            )
        raise UnfusableError(f"passes torch a {kind.__name__}")

    def _capture(self, tensor: Tensor) -> Value:
        plain = type(tensor) in (Tensor, torch.nn.Parameter) or torch.compiler.is_compiling()
        if not plain or tensor.layout is not torch.strided or tensor.device != self.device:
            kind = f"{type(tensor).__name__} ({tensor.layout}, on {tensor.device})"
            raise UnfusableError(f"uses a {kind}")
        value = _leaf("parameter", len(self.parameters), tensor.shape, tensor.dtype)
        self.parameters.append(tensor)
        self.captured[id(tensor)] = value
        return value


def _lower(rule: Any, call: Call) -> Any:
    try:
        return lower(rule, call)
    except UnfusableError as error:
        raise UnfusableError(f"{error}, in {_name_of(call.function)}") from None
    except Exception as error:
        reason = f"{error}".partition("\n")[0]
        raise UnfusableError(
            f"calls {_name_of(call.function)} in a way that has no fused form ({reason:.200})"
        ) from None


def _names_rows(args: Any, kwargs: dict[str, Any] | None) -> bool:
    """Whether a call is like `torch.zeros(h.shape[0], 3)`."""
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if arg is ROWS or (type(arg) in (tuple, list) and any(item is ROWS for item in arg)):
            return True
    return False


def _autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return f".{func.__self__.__name__}" if name in ("__get__", "__set__") else name


def _decode(item: Any) -> Any:
    if type(item) is not tuple:
        return item
    kind, *parts = item
    if kind is float or kind is bool:
        return kind(parts[0])
    return slice(*map(_decode, parts)) if kind is slice else kind(map(_decode, parts))

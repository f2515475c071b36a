"""`scan`: a step written in PyTorch, run over every sequence of a batch.

On the CPU, `_record` turns the step into a `_graph`, `_derivative` gives its forward and backward
passes, and `_schedule` lays each out for the interpreter in `csrc/scan`. Elsewhere, and for a step
that cannot be recorded, `_loop` calls the step itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._backend import warn_once
from padless._core.checks import check_same_device, differ
from padless._core.random import draw_seed
from padless._core.route import route_for, tracing
from padless.ops.scan import _op, _trees
from padless.ops.scan._call import Rows, Scan
from padless.ops.scan._graph import parse
from padless.ops.scan._loop import packed_loop, refuse_mixing
from padless.ops.scan._record import Recording, record
from padless.ops.scan._values import UnfusableError
from padless.ragged import Ragged, with_same_rows

__all__ = ["Rows", "scan", "scan_rows"]

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, init: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` along every sequence, as `jax.lax.scan` does along one.

    On the CPU the step is fused into one kernel, and so is its gradient. One that cannot be fused
    runs in a Python loop, with a warning that says why. Gradients reach `init`, `xs` and all that
    the step closes over.

    Args:
        step: It takes and gives `[rows, ...]` tensors, with a row for each running sequence, and
            must treat rows alike and apart. It may use tensors, modules and numbers from outside.
            It must have no side effects, because it is not called once for each time step.
        init: The initial state: a `[B, ...]` tensor, or a tuple of them.
        xs: A Ragged of `B` sequences, or a tuple of them with the same rows.
        reverse: Go from each sequence's last item to its first. `ys` keeps the order of `xs`.

    Returns:
        The final state, shaped like `init`, and `ys`: a Ragged for each tensor of `y`, which may
        also be a tuple or None. The final state of an empty sequence is its initial one.

    Example:
        >>> xs = Ragged.from_lengths(torch.tensor([1.0, 2.0, 3.0]), [2, 0, 1])
        >>> final, ys = scan(lambda total, x: (total + x, total), torch.zeros(3), xs)
        >>> final.tolist(), ys.tolist()
        ([3.0, 0.0, 3.0], [[0.0, 1.0], [], [0.0]])
    """
    if torch.compiler.is_dynamo_compiling():
        return _outside_the_graph(step, init, xs, reverse)
    return _scan(step, init, xs, reverse)


def _scan(step: Step, init: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    if not callable(step):
        raise TypeError(f"scan: step must be a function, got {type(step).__name__}.")
    if not isinstance(reverse, bool):
        raise TypeError(f"scan: reverse must be True or False, got {reverse!r:.80}.")
    batches: list[Any] = []
    skeleton = _trees.flatten(xs, batches)
    for batch in batches or [xs]:
        if not isinstance(batch, Ragged):
            raise TypeError(
                f"scan: xs must be a Ragged or a tuple of them, got {type(batch).__name__}."
            )
        if isinstance(batch.values, Ragged):
            raise ValueError(
                "scan: xs has more than one ragged level. Pool the inner one first, or scan over "
                "xs.values."
            )
        check_same_device("scan", "a part of xs", batch.values, "the first", batches[0].values)
    first = with_same_rows("scan: xs", *batches) if len(batches) > 1 else batches[0]
    rows = Rows("ragged", first.offsets, first.offsets.shape[0] - 1, reverse)
    values = _trees.unflatten(skeleton, (batch.values for batch in batches))
    return scan_rows(step, init, values, rows, first.with_values)


_outside_the_graph = _torch.disable_dynamo(_scan)


def scan_rows(
    step: Step, init: Any, xs: Any, rows: Rows, wrap: Callable[[Tensor], Any] = lambda y: y
) -> tuple[Any, Any]:
    """`scan` over plain tensors in any layout. Each output goes through `wrap`."""
    flat = _FlatStep(step, init, xs)
    for part in flat.initial:
        _check_initial(part, flat.inputs[0], rows.batch)
    final, outputs = _run(flat, rows)
    return (
        _trees.unflatten(flat.state_skeleton, iter(final)),
        _trees.unflatten(flat.output_skeleton, map(wrap, outputs)),
    )


def _check_initial(part: Any, x: Tensor, batch: int) -> None:
    if not isinstance(part, Tensor) or part.layout is not torch.strided or part.is_nested:
        kind = part.layout if isinstance(part, Tensor) else type(part).__name__
        raise TypeError(f"scan: init must be a dense tensor or a tuple of them, got {kind}.")
    if part.dim() == 0 or differ(part.shape[0], batch):
        raise ValueError(
            f"scan: init must have a row for each of the {batch} sequences, got shape "
            f"{list(part.shape)}."
        )
    check_same_device("scan", "init", part, "xs", x)


def _run(step: "_FlatStep", rows: Rows) -> tuple[list[Tensor], list[Tensor]]:
    initial, inputs, traced = step.initial, step.inputs, tracing()
    cause: str | None = ""
    if traced or route_for(inputs[0], has_triton=False) == "cpu":
        try:
            recording, cause = record(step, initial, inputs, rows.dims, step.source), None
        except UnfusableError as error:
            if traced:
                raise NotImplementedError(
                    f"scan: step cannot be exported, as it {error}."
                ) from None
            cause = f"it {error}"
        else:
            tensors = (*initial, *inputs, *recording.parameters)
            dtypes = {tensor.dtype for tensor in tensors}
            if torch.float64 not in dtypes or traced:
                return _run_recording(recording, initial, inputs, rows, dtypes)
    if cause is not None:
        refuse_mixing(
            step, initial, [x.flatten(0, rows.dims - 1) for x in inputs], rows.batch, cause
        )
    found = packed_loop(step, initial, inputs, rows)
    if cause:
        warn_once(f"padless.scan runs {step.name} in a Python loop, as {cause}.")
    return found


def _run_recording(
    recording: Recording, initial: list[Tensor], inputs: list[Tensor], rows: Rows, dtypes: set[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    graph, output_dtypes, parameters, numbers = recording
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    operands = [initial, inputs, parameters]
    if dtypes != {dtype}:
        operands = [[tensor.to(dtype) for tensor in part] for part in operands]
    seed = draw_seed(inputs[0]) if parse(graph).random else None
    final, outputs, _ = _op.forward(Scan(graph, rows, *operands, numbers, seed))  # type: ignore[arg-type, call-arg]
    return _cast(final, [part.dtype for part in initial]), _cast(outputs, output_dtypes)


def _cast(tensors: list[Tensor], dtypes: list[torch.dtype]) -> list[Tensor]:
    return [x if x.dtype is to else x.to(to) for x, to in zip(tensors, dtypes, strict=True)]


class _FlatStep:
    """The user's step on lists of tensors, with checks of what it returns."""

    def __init__(self, step: Step, init: Any, xs: Any) -> None:
        self.step = step
        self.source = getattr(step, "__code__", type(step))
        self.initial: list[Tensor] = []
        self.inputs: list[Tensor] = []
        self.state_skeleton = _trees.flatten(init, self.initial)
        self.input_skeleton = _trees.flatten(xs, self.inputs)
        self.output_skeleton: Any = None

    @property
    def name(self) -> str:
        return getattr(self.step, "__qualname__", type(self.step).__name__)

    def __call__(
        self, state: list[Tensor], items: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        count, shapes = items[0].shape[0], [(part.shape, part.dtype) for part in state]
        result = self.step(
            _trees.unflatten(self.state_skeleton, iter(state)),
            _trees.unflatten(self.input_skeleton, iter(items)),
        )
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            size = f" of {len(result)}" if isinstance(result, (tuple, list)) else ""
            raise TypeError(
                f"scan: step must return a pair (state, y), got a {type(result).__name__}{size}."
            )
        new: list[Any] = []
        ys: list[Any] = []
        skeleton = _trees.flatten(result[0], new)
        self.output_skeleton = _trees.flatten(result[1], ys)
        if skeleton != self.state_skeleton:
            got, expected = _trees.describe(skeleton), _trees.describe(self.state_skeleton)
            if got != expected:
                raise TypeError(f"scan: step must return a state like init, {expected}, got {got}.")
        for part in (*new, *ys):
            if not isinstance(part, Tensor):
                raise TypeError(f"scan: step must return tensors, got {type(part).__name__}.")
        for y in ys:
            if y.shape[:1] != (count,):
                raise ValueError(
                    f"scan: step must return a y with a row for each of its {count} rows, got "
                    f"shape {list(y.shape)}."
                )
        return [_like_state(part, *like) for part, like in zip(new, shapes, strict=True)], ys


def _like_state(part: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    if part.shape != shape:
        raise ValueError(
            f"scan: step must return a state of the shape that it was given, {list(shape)}, got "
            f"{list(part.shape)}."
        )
    if part.dtype is dtype:
        return part
    if not (_torch.any_autocast() and part.is_floating_point() and dtype.is_floating_point):
        raise TypeError(f"scan: init is {dtype}, but step returned a state of {part.dtype}.")
    return part.to(dtype)

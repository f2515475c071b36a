"""Programs and buffers for the interpreter in `csrc/scan`."""

import functools
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless._backend import native
from padless._core.memory import pooled_empty
from padless.ops.scan._call import Gradients, Scan, Scanned, Upstream
from padless.ops.scan._derivative import Wanted, backward_pass, forward_pass, saved_width
from padless.ops.scan._graph import parse
from padless.ops.scan._schedule import Program, schedule


class _Operands(NamedTuple):
    layout: str
    index: Tensor | None  # type: ignore[assignment]  # hides tuple.index
    batch: int
    reverse: bool
    inputs: list[Any]
    initial: list[Any]
    parameters: list[Tensor]
    outputs: list[Tensor]
    final: list[Tensor]
    sums: list[Tensor]
    numbers: list[float]
    seed: int


def forward(call: Scan) -> Scanned:
    x, save = call.inputs[0], call.for_backward
    rows = x.shape[: call.rows.dims]
    final = [x.new_empty(state.shape) for state in call.initial]
    outputs = [x.new_empty(*rows, *shape) for shape in parse(call.graph).shapes]
    saved = [pooled_empty((*rows, saved_width(call.graph)))] if save else []
    program = _forward_program(call.graph, save)
    _run(program, call, call.rows.reverse, call.inputs, call.initial, outputs + saved, final, [])
    return Scanned(final, outputs, *saved)


def backward(call: Scan, given: Upstream) -> Gradients:
    saved = given.saved
    if saved is None:  # the program was exported under no_grad, or on another back end
        saved = forward(call._replace(for_backward=True)).saved
    has_grad = tuple(grad is not None for grad in given.output_grads)
    wanted = Wanted(has_grad, tuple(given.of_inputs), tuple(given.of_parameters))
    program, written = _backward_program(call.graph, wanted)
    found = Gradients(
        [state.new_empty(state.shape) for state in call.initial],
        [pooled_empty(x.shape) for x in compress(call.inputs, wanted.inputs)],
        [w.new_empty(w.shape) for w in compress(call.parameters, wanted.parameters)],
    )
    for k, grad in enumerate(found.inputs):
        if k not in written:
            grad.zero_()
    inputs = [*call.inputs, saved, *compress(given.output_grads, has_grad)]
    initial, reverse = given.final_grads, not call.rows.reverse
    _run(program, call, reverse, inputs, initial, found.inputs, found.initial, found.parameters)
    return found


def _run(
    program: Program,
    call: Scan,
    reverse: bool,
    inputs: list[Any],
    initial: list[Any],
    outputs: list[Tensor],
    final: list[Tensor],
    sums: list[Tensor],
) -> None:
    layout, index, batch, _ = call.rows
    operands = _Operands(
        layout,
        None if index is None else index.contiguous(),
        batch,
        reverse,
        [x.contiguous() for x in inputs],
        [None if state is None else state.contiguous() for state in initial],
        [weight.contiguous() for weight in call.parameters],
        outputs,
        final,
        sums,
        program.constants + call.numbers,
        0 if call.seed is None else int(call.seed),
    )
    native().scan(program, operands, torch.get_num_threads())


@functools.lru_cache(256)
def _forward_program(graph: str, save: bool) -> Program:
    return schedule(forward_pass(graph, save), native().scan_operations())


@functools.lru_cache(256)
def _backward_program(graph: str, wanted: Wanted) -> tuple[Program, set[int]]:
    """The program, and the inputs' gradients that it writes. The others are zero."""
    step = backward_pass(graph, wanted)
    written = {node.attrs[0] for node in step.effects if node.op == "output"}
    return schedule(step, native().scan_operations()), written

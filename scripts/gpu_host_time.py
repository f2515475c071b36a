"""The host's time for calls on a GPU, measured without one.

Calls go through the real routing and launch code, over the stand-in driver of `tests/offline.py`,
which launches nothing. Tensors are tiny and on the CPU, so torch's own ops cost only their calls.

    python scripts/gpu_host_time.py [--profile NAME]
"""

import argparse
import cProfile
import pstats
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import padless
from padless import Ragged

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from offline import CARDS, pretend

LENGTHS = [3, 1, 4, 2]
ROUNDS, CALLS_IN_A_ROUND = 30, 50


def lstm_training() -> Callable[[], object]:
    """Forward, and backward to the input and the weights."""
    lstm = padless.nn.LSTM(64, 64)
    batch = Ragged.from_lengths(torch.zeros(sum(LENGTHS), 64, requires_grad=True), LENGTHS)
    leaves, upstream = [batch.values, *lstm.parameters()], torch.zeros(sum(LENGTHS), 64)
    return lambda: torch.autograd.grad(lstm(batch)[0].values, leaves, upstream)


def adagrad_step() -> Callable[[], object]:
    """`embedding_bag`, a backward pass that updates the table, and `step()`."""
    table, upstream = torch.zeros(100, 64, requires_grad=True), torch.zeros(len(LENGTHS), 64)
    optimizer, ids = padless.optim.Adagrad([table], step_in_backward=True), _ids()

    def step() -> None:
        padless.embedding_bag(ids, table, sparse=True).backward(upstream)
        optimizer.step()

    return step


def embedding_bag() -> Callable[[], object]:
    """Forward alone."""
    table, ids = torch.zeros(100, 64), _ids()
    return lambda: padless.embedding_bag(ids, table)


def lstm_floor() -> Callable[[], object]:
    """torch's part of `lstm_training`: a module, a Python autograd node and the allocations."""

    def allocate(like: Tensor, count: int) -> tuple[Tensor, ...]:
        return tuple([like.new_empty(10, 64) for _ in range(count)])

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
            results = allocate(x, 6)[:5]
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(x, *weights, *results[3:])
            return results

        @staticmethod
        def backward(ctx: Any, grad: Tensor, *others: None) -> tuple[Tensor, ...]:
            return allocate(ctx.saved_tensors[0], 12)[:5]

    module, upstream = torch.nn.Module(), torch.zeros(10, 64)
    module.forward = Node.apply
    leaves = [torch.zeros(10, 64, requires_grad=True) for _ in range(5)]
    return lambda: torch.autograd.grad(module(*leaves)[0], leaves, upstream)


def adagrad_floor() -> Callable[[], object]:
    """torch's part of `adagrad_step`: a node, the allocations, a sort and an empty `step()`."""

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, table: Tensor) -> Tensor:
            table.new_empty(128)
            return table.new_empty(4, 64)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> None:
            for _ in range(4):
                grad.new_empty(10)
            ids.sort(stable=True)

    class Idle(torch.optim.Optimizer):
        def step(self, closure: Any = None) -> Any:
            pass

    table, upstream = torch.zeros(100, 64, requires_grad=True), torch.zeros(4, 64)
    optimizer, ids = Idle([table], {}), torch.arange(10)

    def step() -> None:
        Node.apply(table).backward(upstream)
        optimizer.step()

    return step


CASES = {
    case.__name__: case
    for case in (lstm_training, lstm_floor, adagrad_step, adagrad_floor, embedding_bag)
}


def _ids() -> Ragged:
    return Ragged.from_lengths(torch.arange(sum(LENGTHS)), LENGTHS)


def microseconds(call: Callable[[], object], launches: list[object]) -> float:
    """The mean over the fastest round."""
    best = float("inf")
    for _ in range(ROUNDS):
        launches.clear()
        start = time.perf_counter()
        for _ in range(CALLS_IN_A_ROUND):
            call()
        best = min(best, time.perf_counter() - start)
    return best / CALLS_IN_A_ROUND * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--profile", choices=CASES, help="print where one call's time goes")
    profiled = parser.parse_args().profile
    # Kernels that do not run would fail the comparison that a new shape gets.
    trusted = mock.patch("padless.ops.recurrent._self_check._compare", return_value=None)
    with pretend(CARDS["sm_90"], forced=False) as launches, trusted:
        for name in [profiled] if profiled else CASES:
            call = CASES[name]()
            call()  # compiles
            took = microseconds(call, launches)
            print(f"{name:14} {took:6.1f} us, {len(launches) // CALLS_IN_A_ROUND} launches")
            if profiled:
                with cProfile.Profile() as profile:
                    microseconds(call, launches)
                pstats.Stats(profile).sort_stats("cumulative").print_stats(60)


if __name__ == "__main__":
    main()

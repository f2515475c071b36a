"""Public calls that launch every GPU kernel between them, each compared with the reference.

Each case compiles a few kernels, so that they can all run at once. They need no pytest.
"""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import padless
from padless import Ragged, optim
from padless.nn import GRU, LSTM

# Makes random numbers of a shape, on the device and in the dtype that a case runs in.
Random = Callable[..., Tensor]
Case = Callable[[Random], list[Tensor]]

LENGTHS = [3, 0, 1, 4, 2]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def with_gradients(random: Random, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    grads = torch.autograd.grad(outputs, inputs, [random(*output.shape) for output in outputs])
    return [*outputs, *(grad.to_dense() for grad in grads)]


def dropout_add(random: Random) -> list[Tensor]:
    x, y = random(5000).requires_grad_(), random(5000).requires_grad_()
    return with_gradients(random, [padless.dropout_add(x, y, 0.25)], [x, y])


def recurrent(kind: Any, hidden: int, random: Random, **options: Any) -> list[Tensor]:
    x = random(sum(LENGTHS), 24).requires_grad_()
    hidden = hidden if x.is_cuda else min(hidden, 256)  # the interpreter holds all the weights
    layer = kind(24, hidden, device=x.device, dtype=x.dtype, **options)
    for parameter in layer.parameters():
        parameter.detach().copy_(random(*parameter.shape) / 16)
    output = layer(Ragged.from_lengths(x, LENGTHS))[0].values
    return with_gradients(random, [output], [x, *layer.parameters()])


def attention(random: Random) -> list[Tensor]:
    lengths = [*LENGTHS, 70]
    x = random(sum(lengths), 3, 2, 24).requires_grad_()
    q, k, v = Ragged.from_lengths(x, lengths).unbind(2)
    return with_gradients(random, [padless.attention(q, k, v, causal=True).values], [x])


def ids_for(table: Tensor) -> Ragged:
    """One bag is long enough to be split among programs, and most rows are used many times."""
    lengths = [*LENGTHS, 700]
    ids = torch.randint(len(table), (sum(lengths),))
    return Ragged.from_lengths(ids, lengths).to(table.device)


def lookup(random: Random) -> list[Tensor]:
    table = random(50, 24).requires_grad_()
    return with_gradients(random, [padless.embedding(ids_for(table), table).values], [table])


def pool(mode: str, random: Random) -> list[Tensor]:
    x = random(sum(LENGTHS), 24).requires_grad_()
    return with_gradients(random, [padless.pool(Ragged.from_lengths(x, LENGTHS), mode)], [x])


def weighted_bags(random: Random) -> list[Tensor]:
    table = random(50, 24).requires_grad_()
    ids = ids_for(table)
    weights = (random(len(ids.values)).abs() + 1).requires_grad_()
    out = padless.embedding_bag(ids, table, "mean", weights=weights, sparse=True)
    return with_gradients(random, [out], [table, weights])


def step(kind: Any, random: Random, sparse: bool = True, **options: Any) -> list[Tensor]:
    table = random(50, 24).requires_grad_()
    start, optimizer = table.detach().clone(), kind([table], lr=0.5, **options)
    for _ in range(2):
        optimizer.zero_grad()
        out = padless.embedding_bag(ids_for(table), table, "sum", sparse=sparse)
        out.backward(random(*out.shape))
        optimizer.step()
    return [table - start]


def given_gradients(random: Random) -> list[Tensor]:
    table = random(50, 24).requires_grad_()
    optimizer = optim.SGD([table], lr=0.5)
    for rows, distinct in (([1, 7, 9], True), ([7, 1, 7], False)):
        indices = torch.tensor([rows], device=table.device)
        table.grad = torch.sparse_coo_tensor(
            indices, random(3, 24), table.shape, is_coalesced=distinct, check_invariants=False
        )
        optimizer.step()
    return [table]


def softmax_loss(random: Random, **options: Any) -> list[Tensor]:
    inputs = x, weight, bias = [random(*s).requires_grad_() for s in [(5, 24), (1500, 24), (1500,)]]
    targets = torch.tensor([3, -100, 1499, 0, 3], device=x.device)
    loss = padless.linear_cross_entropy(x, weight, targets, bias, label_smoothing=0.1, **options)
    return with_gradients(random, [loss], inputs)


def top_k(random: Random) -> list[Tensor]:
    x, weight, bias = random(3, 24), random(1500, 24), random(1500)
    seen = Ragged.from_lengths(torch.randint(1500, (900,)), [0, 899, 1]).to(x.device)
    return list(padless.linear_topk(x, weight, 10, bias, exclude=seen))


def bad_id(random: Random) -> list[Tensor]:
    table = random(50, 24)
    try:
        for last in (50, 49):  # on a GPU it is the second call that raises
            padless.embedding(torch.tensor([1, last], device=table.device), table).cpu()
    except IndexError:
        return [padless.embedding(torch.tensor([1, 49], device=table.device), table)]
    raise AssertionError("an id outside the table was not reported")


float32, float16, bfloat16 = TOLERANCE
# On an H100, 64 units take one program, 256 a team, and 1,100 stream their weights.
CASES: dict[str, tuple[torch.dtype, Case]] = {
    "lstm 64 float16": (float16, partial(recurrent, LSTM, 64, bidirectional=True)),
    "lstm 256 bfloat16": (bfloat16, partial(recurrent, LSTM, 256, peephole=True)),
    "lstm 1100 float16": (float16, partial(recurrent, LSTM, 1100)),
    "gru 50 float32": (float32, partial(recurrent, GRU, 50)),
    "gru 256 float32": (float32, partial(recurrent, GRU, 256, reset_after=False)),
    "dropout_add": (bfloat16, dropout_add),
    "attention": (float32, attention),
    "embedding": (float32, lookup),
    "pool mean": (float16, partial(pool, "mean")),
    "pool max": (float32, partial(pool, "max")),
    "weighted bags": (float32, weighted_bags),
    "sparse Adagrad": (float32, partial(step, optim.Adagrad, initial_accumulator_value=1)),
    "dense Adam": (float32, partial(step, optim.Adam, sparse=False, eps=0.1)),
    "step in backward": (float32, partial(step, optim.RowwiseAdagrad, step_in_backward=True)),
    "sparse SGD": (float32, given_gradients),
    "softmax loss": (bfloat16, partial(softmax_loss, reduction="none")),
    "sampled loss": (float32, partial(softmax_loss, negatives=[3, 8, 8, 70])),
    "top-k": (float32, top_k),
    "bad id": (float32, bad_id),
}


def run(case: Case, device: str, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        # Numbers that every dtype holds exactly, so that rounding the inputs is not an error.
        return ((torch.randn(shape, generator=generator) * 16).round() / 32).to(device, dtype)

    torch.manual_seed(0)
    return [result.detach().cpu().double() for result in case(random)]


def check(name: str, device: str) -> None:
    dtype, case = CASES[name]
    torch.backends.cudnn.rnn.fp32_precision = "ieee"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "padless is using")  # something other than its kernels
        found = run(case, device, dtype)
    own_mask = name == "dropout_add" and padless.backend(device) == "torch"  # drawn as torch does
    with mock.patch.dict(os.environ, PADLESS_BACKEND="torch" if own_mask else "reference"):
        expected = run(case, device, torch.float64)
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
    print(f"{name}: relative errors", *(f"{error:.0e}" for error in errors))
    if not all(error <= TOLERANCE[dtype] for error in errors):
        raise AssertionError(f"{name}: an error is over {TOLERANCE[dtype]:.0e}")

import io
import operator

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from padless import Ragged


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def random_batch(lengths):
    return Ragged.from_lengths(torch.randn(sum(lengths), 4, requires_grad=True), lengths)


def assert_same(actual, expected):
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    assert_close(pytree.tree_leaves(actual), pytree.tree_leaves(expected))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4), nn.ReLU(), nn.Dropout(0.0))
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x, y):
        z = self.scale * self.layers(torch.cat([x, torch.tanh(y)], dim=-1)) + x
        return torch.where(z > 0, z, -z / 2).softmax(-1)[..., 0], z.sum(2).double()


class Reshaper(nn.Module):
    def forward(self, x, y):
        change = x[:, 1:] - y[:, :-1]
        rebuilt = Ragged.from_lengths(x.values, x.lengths) + Ragged(y.values, y.offsets)
        padded = rebuilt.to_padded()
        return F.gelu(change), padded, Ragged.from_padded(padded, x.lengths)


@pytest.mark.parametrize("module", [Block, Reshaper])
def test_one_compiled_graph_serves_every_shape(module):
    model = module()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([3, 0, 2, 1, 5], [1, 9], [0, 0, 7, 2, 2, 2, 1]):
            x, y = random_batch(lengths), random_batch(lengths)
            actual, expected = compiled(x, y), model(x, y)
            assert_same(actual, expected)
            assert_close(
                torch.autograd.grad(actual[0].values.sum(), [x.values, y.values]),
                torch.autograd.grad(expected[0].values.sum(), [x.values, y.values]),
            )


@pytest.mark.parametrize(("module", "strict"), [(Block, False), (Block, True), (Reshaper, False)])
def test_an_exported_program_serves_every_shape(module, strict):
    model = module()
    dynamic = [{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}]
    example = random_batch([3, 0, 2, 6]), random_batch([3, 0, 2, 6])
    file = io.BytesIO()
    exported = torch.export.export(model, example, dynamic_shapes=[dynamic, dynamic], strict=strict)
    torch.export.save(exported, file)
    program = torch.export.load(file).module()

    x, y = random_batch([1, 9]), random_batch([1, 9])
    assert_same(program(x, y), model(x, y))
    with pytest.raises(ValueError, match=r"row 0 has length \d in one and \d in another"):
        program(x, random_batch([2, 8]))


def test_compiled_graphs_keep_the_checks():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def total(x, y, offsets):
        return (x + y).values.sum() + Ragged(x.values, offsets).lengths.max()

    x = random_batch([1, 2])
    with pytest.raises(ValueError, match="row 0 has length 1 in one and 2 in another"):
        total(x, random_batch([2, 1]), torch.tensor([0, 2, 3]))
    with pytest.raises(ValueError, match="position 2 holds 3 after 4"):
        total(x, random_batch([1, 2]), torch.tensor([0, 4, 3]))


def test_indexing_and_broadcasting_compile():
    def select(x, rows, per_row):
        picked = x[rows]
        return picked[:, -2:], picked[:, -1], x[1], x[1:], x[x[..., 0] > 0], per_row * x

    inputs = random_batch([3, 0, 2]), torch.tensor([2, 0, -1]), torch.randn(3, 1, 4)
    assert_same(torch.compile(select, fullgraph=True, backend="eager")(*inputs), select(*inputs))


def test_compiled_operators_keep_their_operands_in_order():
    names = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
    operators = [getattr(operator, name) for name in names.split()]

    def apply(x, tensor):
        shifted = x
        shifted -= tensor
        return shifted / np.float32(2), [
            (op(x, tensor), op(tensor, x), op(2, x)) for op in operators
        ]

    inputs = Ragged.from_list([[1, 2], [], [5]]), torch.tensor([2])
    whole = torch.__version__ >= "2.13"  # 2.11 breaks the graph at `2 & x`
    assert_same(torch.compile(apply, fullgraph=whole, backend="eager")(*inputs), apply(*inputs))


def test_functions_are_not_confused_after_a_graph_break():
    calls = [operator.add, operator.sub, torch.mul, torch.div, torch.maximum]
    methods = [Ragged.exp, Ragged.log, operator.neg, operator.abs, torch.sin]

    def apply(x, tensor):
        results = []
        for call, method in zip(calls, methods, strict=True):
            results += call(tensor, x), call(x, tensor), method(x)
            torch._dynamo.graph_break()  # inside a loop, so the whole function runs eagerly
        return results

    inputs = Ragged.from_list([[1.0, 3.0], [], [5.0]]), torch.tensor([2.0])
    assert_same(torch.compile(apply, backend="eager")(*inputs), apply(*inputs))

import pytest
import torch
from bags import bags_of, five_rows
from support import assert_near, strided
from torch import nn

import padless
from padless import Ragged
from padless.ops.tables._call import EACH, MAX, MEAN, Lookup, LookupCall
from padless.ops.tables._lookup import lookup


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.sparse = sparse
        self.steps = padless.nn.Embedding(9, 4, padding_idx=0, sparse=sparse)
        self.bags = padless.nn.EmbeddingBag(9, 3, sparse=sparse)
        self.shared = nn.Parameter(torch.randn(9, 2))
        self.weights = nn.Parameter(torch.rand(9) + 1)

    def forward(self, ids):
        shared = padless.embedding_bags(
            [ids, ids],
            [self.shared, self.shared],
            ["sqrtn", "min"],
            weights=[self.weights[ids.values], None],
            max_norm=1.0,
            sparse=self.sparse,
        )
        pooled = padless.pool(self.steps(ids), "max")
        return torch.cat([pooled, self.bags(ids.values, ids.offsets[:-1]), shared], dim=1)


BATCHES = [[[1, 2, 2], [], [0, 8]], [[3], [4, 5], [6, 1, 1], [7]]]


@pytest.mark.parametrize("sparse", [False, True])
def test_compiled_training_matches_eager(sparse):
    model = Model(sparse)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for ids in map(bags_of, BATCHES):
        results = [run(ids) for run in (compiled, model)]
        assert_near(*results)
        ours, eager = (torch.autograd.grad(y.exp().sum(), model.parameters()) for y in results)
        for actual, expected in zip(ours, eager, strict=True):
            assert actual.layout == expected.layout
            assert_near(actual.to_dense(), expected.to_dense())


def test_inductor_trains_a_table_in_backward():
    table = five_rows()
    optimizer = padless.optim.SGD([table], lr=1.0, step_in_backward=True)
    lookup = torch.compile(padless.embedding_bag, fullgraph=True)
    lookup(bags_of([[0, 1], [1]]), table, "sum", sparse=True).backward(torch.ones(2, 1))
    optimizer.step()
    assert (table.flatten().tolist(), table.grad) == ([0, 8, 100, 1000, 10000], None)


def test_compiled_max_norm_rewrites_the_table():
    layer = padless.nn.Embedding.from_pretrained(five_rows(), freeze=False, max_norm=2.0)
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.tensor([1]))
    assert out.item() == pytest.approx(2)
    assert layer.weight.flatten().tolist() == pytest.approx([1, 2, 100, 1000, 10000])


def test_an_exported_model_takes_other_sizes_and_still_checks_ids():
    model, dynamic = Model(), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (bags_of(BATCHES[0]),), dynamic_shapes=([dynamic] * 2,))
    assert_near(program.module()(bags_of(BATCHES[1])), model(bags_of(BATCHES[1])))
    with pytest.raises(IndexError):
        program.module()(bags_of([[1, 9], [2]]))


@pytest.mark.parametrize("kind", ["bags", "each", "pool"])
def test_opcheck(kind):
    ids = Ragged.from_list([[0, 1], [4, 1, 2]])
    weights = torch.rand(5, requires_grad=True)
    lookups = {
        "bags": [
            Lookup(0, ids.values, ids.offsets, weights, MEAN, 2, 5.0),
            Lookup(0, ids.values, ids.offsets, None, MAX),
        ],
        "each": [Lookup(0, ids.values, None, None, EACH)],
        "pool": [Lookup(0, None, ids.offsets, None, MAX)],
    }[kind]
    table = torch.randn(5, 3, requires_grad=True)
    call = LookupCall("test", [table], [5], [3], lookups, [False], for_backward=True)
    torch.library.opcheck(lookup.registered, tuple(lookup.flatten(call)))


def test_the_meta_device_gives_shapes():
    assert Model().to("meta")(bags_of(BATCHES[0], "meta")).shape == (3, 11)


def test_a_program_exported_for_inference_trains_on_strided_ids():
    model, ids = Model(), bags_of(BATCHES[0])
    with torch.no_grad():
        program = torch.export.export(model, (ids,)).module()
    results = [program(ids.with_values(strided(ids.values))), model(ids)]
    found = [torch.autograd.grad(y.sum(), model.steps.weight)[0] for y in results]
    assert_near(*found)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_takes_other_sizes():
    def bags(ids):
        return padless.embedding_bag(ids, five_rows().detach(), "sqrtn")

    other = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0], [1, 1, 1, 1]])
    assert_near(torch.jit.trace(bags, torch.tensor([[0, 1], [2, 3]]))(other), bags(other))

"""Layers exported on raw numeric tensors give what they give eagerly."""

import pytest
import torch
from torch.testing import assert_close

from padless import Ragged
from padless import columns as fc

X = fc.numeric_column("x", default_value=1, normalizer_fn=lambda x: x * 2)
BUCKETS = fc.bucketized_column(X, [0, 2])
ID = fc.categorical_column_with_identity("id", 9, default_value=0)
KNOWN = fc.categorical_column_with_vocabulary_list(
    "big", [99, -7, 5, 2**40, 0], num_oov_buckets=1009
)
EDGES = [
    -(2**63),
    2**63 - 1,
    *(sign * 10**p + d for p in range(19) for sign in (1, -1) for d in (0, -1)),
]


class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, batch):
        out = self.layer(batch)
        return (out.values, out.offsets) if isinstance(out, Ragged) else (out,)


def dense():
    columns = [
        X,
        BUCKETS,
        fc.numeric_column("id", 2, normalizer_fn=lambda x: x / 3),
        fc.embedding_column(fc.weighted_categorical_column(ID, "w"), 2),
        fc.embedding_column(KNOWN, 2),
        fc.embedding_column(fc.crossed_column(["big", ID, BUCKETS, "id"], 1009), 2),
    ]
    return Model(fc.DenseFeatures(columns)).eval()


def sequence():
    number = fc.sequence_numeric_column("w", normalizer_fn=torch.neg)
    item = fc.sequence_categorical_column_with_identity("steps", 9)
    columns = [number, fc.bucketized_column(number, [-0.5]), fc.embedding_column(item, 2)]
    return Model(fc.SequenceFeatures(columns)).eval()


def batch_of(big):
    rows = len(big)
    x = torch.randn(rows).index_fill(0, torch.tensor(1), torch.nan)
    ids = (
        torch.randint(-1, 3, (rows, 2)) * torch.tensor([1, 7]) ** (torch.arange(rows) % 2)[:, None]
    )
    steps = torch.stack([torch.randint(-1, 3, (rows,)), torch.randint(9, (rows,))], dim=1)
    return {"x": x, "id": ids, "w": torch.rand(rows, 2), "big": torch.tensor(big), "steps": steps}


def exported(model, export):
    batch, rows = batch_of([5, 6, -1]), torch.export.Dim("rows")
    return export(model, (batch,), dynamic_shapes=({key: {0: rows} for key in batch},))


def test_buckets_export_and_compile_whole():
    layer, batch = fc.DenseFeatures([BUCKETS]), {"x": torch.tensor([-1.0, 0.5, 1.0])}
    programs = [torch.export.export(layer, (batch,), strict=s).module() for s in (False, True)]
    for run in (*programs, torch.compile(layer, fullgraph=True, backend="eager")):
        assert torch.equal(run(batch), torch.eye(3))


def test_a_normalizer_of_integers_compiles_whole_and_runs_under_vmap():
    column = fc.numeric_column("t", default_value=0, normalizer_fn=lambda t: (t - 1.7e9) / 2)
    layer, times = fc.DenseFeatures([column]), torch.tensor([1_700_000_037])
    assert torch.compile(layer, fullgraph=True, backend="eager")({"t": times}).item() == 18.5
    assert torch.export.export(layer, ({"t": times},), strict=True).module()({"t": times}) == 18.5
    assert torch.vmap(layer)({"t": times.double()[None]}).item() == 18.5


def test_strings_and_floats_for_ids_are_refused():
    for dtype, data, message in [
        (str, ["cat"], "on the result of layer.encode"),
        (int, torch.ones(2), "must be an integer tensor"),
    ]:
        column = fc.indicator_column(fc.categorical_column_with_hash_bucket("a", 3, dtype))
        with pytest.raises(TypeError, match=f"column 'a': .*{message}"):
            torch.export.export(fc.DenseFeatures([column]), ({"a": data},))


@pytest.mark.integration
@pytest.mark.parametrize("make", [dense, sequence])
def test_every_kind_of_column_exports(make):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, batch = make(), batch_of([*EDGES, 99, -7, 2**40])
    program = exported(model, torch.export.export)
    assert_close(program.module()(batch), model(batch))

    graph = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(graph)
    feed = {e.name: batch[e.name.removeprefix("batch_")].numpy() for e in session.get_inputs()}
    assert_close(tuple(map(torch.from_numpy, session.run(None, feed))), model(batch))


@pytest.mark.integration
def test_raggeds_export():
    def raggeds(lengths):
        ids = Ragged.from_lengths(torch.randint(9, (sum(lengths),)), lengths)
        return {"steps": ids, "w": ids.with_values(torch.rand(sum(lengths)))}

    bags = fc.weighted_categorical_column(fc.categorical_column_with_identity("steps", 9), "w")
    for model in (sequence(), Model(fc.DenseFeatures([fc.embedding_column(bags, 2)]))):
        program, batch = torch.export.export(model, (raggeds([2, 0, 3]),)), raggeds([1, 4, 0])
        assert_close(program.module()(batch), model(batch))

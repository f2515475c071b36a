"""shard_embeddings, to_local, and the sharded columns."""

import copy
import pickle

import onnxruntime
import pytest
import torch
from support import assert_near
from torch import nn

import padless
from padless import Ragged, columns
from padless.distributed import (
    Cluster,
    FrozenEmbeddingBag,
    ShardedEmbedding,
    ShardedEmbeddingColumn,
    _table,
    shard_embeddings,
    to_local,
)

BATCH = {
    "ad": [["x", "y"], [], ["x"]],
    "bid": [[0.5, -1.0], [], [2.0]],
    "day": [1, 2, 1],
    "age": [3.0, 4.0, 5.0],
    "item": [[7], [9], [1999]],
    "seen": [[7, 8, 7], [], [3]],
    "words": [["a"], ["b", "c"], []],
}
IDS = Ragged.from_list([[1, 0, 1499], [], [1, 5]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        ad = columns.categorical_column_with_hash_bucket("ad", 1200)
        item, seen = columns.shared_embeddings(
            [
                columns.categorical_column_with_identity("item", 2000),
                columns.sequence_categorical_column_with_identity("seen", 2000),
            ],
            3,
        )
        words = columns.sequence_categorical_column_with_hash_bucket("words", 1000)
        self.context = columns.DenseFeatures(
            [
                columns.embedding_column(
                    columns.weighted_categorical_column(ad, "bid"), 4, "sqrtn", max_norm=0.5
                ),
                columns.embedding_column(columns.categorical_column_with_identity("day", 7), 2),
                columns.numeric_column("age"),
                item,
            ]
        )
        self.history = columns.SequenceFeatures([seen])
        self.text = columns.SequenceFeatures([columns.embedding_column(words, 2, trainable=False)])
        self.each = nn.Embedding(1500, 3, padding_idx=0)
        self.bags = nn.EmbeddingBag(1500, 3, mode="sum", padding_idx=0)
        self.bags.weight = self.each.weight
        self.ragged = padless.nn.Embedding(1500, 2, scale_grad_by_freq=True)

    def forward(self):
        outputs = [
            self.context(BATCH),
            self.history(BATCH).values,
            self.text(BATCH).values,
            self.each(IDS.to_padded()),
            self.bags(IDS.values, IDS.offsets[:-1], torch.arange(5.0)),
            self.ragged(IDS).values,
        ]
        return torch.cat([output.flatten() for output in outputs])


def train(model, cluster=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        model().sin().sum().backward()
        optimizer.step()
        if cluster:
            cluster.step()


def test_a_sharded_model_trains_alike_and_comes_back_as_it_was(monkeypatch):
    monkeypatch.setattr(_table, "CHUNK_BYTES", 5000)
    plain, cluster = Model(), Cluster.local(3)
    model = copy.deepcopy(plain)
    assert shard_embeddings(model, cluster, optimizer="sgd", lr=0.5) is model
    assert [c.name for c in model.context.columns] == [c.name for c in plain.context.columns]
    assert [list(p.shape) for p in model.parameters()] == [[7, 2]]
    assert len(cluster.tables) == 5
    assert torch.equal(model(), plain())

    train(plain)
    train(model, cluster)
    sharded_output = model()
    assert_near(sharded_output, plain())

    snapshot = to_local(copy.deepcopy(model))
    assert type(model.each) is ShardedEmbedding
    assert to_local(model) is model
    cluster.close()
    assert torch.equal(model(), sharded_output)
    assert torch.equal(pickle.loads(pickle.dumps(snapshot))(), sharded_output)
    assert repr(model) == repr(plain)
    for ours, theirs in zip(model.named_parameters(), plain.named_parameters(), strict=True):
        assert (ours[0], ours[1].requires_grad) == (theirs[0], theirs[1].requires_grad)
        assert_near(ours[1], theirs[1])
    plain.load_state_dict(model.state_dict())


def test_a_layer_call_is_one_exchange_in_which_each_id_travels_once(monkeypatch):
    cluster = Cluster.local(2)
    a, b, c = (columns.categorical_column_with_identity(key, 2**62) for key in "abc")
    layer = columns.DenseFeatures(
        [*cluster.shared_embeddings([a, c], 2, "sum"), cluster.embedding_column(b, 3)]
    )
    asked, ask = [], cluster._engine.ask_all
    monkeypatch.setattr(cluster._engine, "ask_all", lambda r: asked.extend(r) or ask(r))
    batch = {"a": [[5, 5], [2**61]], "b": [[5], [5]], "c": [[2**61, 6], [-1]]}
    output = layer(layer.encode(batch))
    assert len(asked) == 1
    assert sum(len(ids) for request in asked[0].messages for ids in request.ids) == 4
    five, six, far = cluster.tables["a_c_shared_embedding"].read([5, 6, 2**61])
    assert_near(
        output[0], torch.cat([2 * five, cluster.tables["b_embedding"].read([5])[0], far + six])
    )


def growing_model(cluster):
    words = columns.sequence_categorical_column_with_hash_bucket("words", 2**60)
    return nn.ModuleDict(
        {
            "each": cluster.embedding("item", 3, padding_idx=-1, max_norm=0.8),
            "bags": cluster.embedding_bag("item", 3, padding_idx=-1, lr=0.01),
            "text": columns.SequenceFeatures([cluster.embedding_column(words, 2)]),
        }
    )


def outputs(model, ids, words):
    ids = Ragged.from_list(ids)
    results = [
        model["each"](ids).values,
        model["bags"](ids),
        model["text"]({"words": words}).values,
    ]
    return torch.cat([result.flatten() for result in results])


def test_a_growing_table_comes_back_frozen():
    cluster = Cluster.local(2, seed=4)
    model = growing_model(cluster)
    outputs(model, [[5, 2**40 + 5], [-9, -1]], [["a", "b"]]).sum().backward()
    cluster.step()
    test = [[5, 6, -1], [], [2**63 - 1, -9, -(2**63)]], [["b", "new"], []]
    expected = outputs(model.eval(), *test)

    to_local(model)
    cluster.close()
    assert type(model["bags"]) is FrozenEmbeddingBag
    assert model["bags"].table is model["each"].table
    assert model["bags"].table.ids.tolist() == [-9, -1, 5, 2**40 + 5]
    assert torch.equal(outputs(model, *test), expected)
    assert torch.equal(outputs(pickle.loads(pickle.dumps(model)), *test), expected)

    fresh = to_local(growing_model(Cluster.local()))
    assert not torch.equal(outputs(fresh, *test), expected)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(outputs(fresh, *test), expected)

    ids = torch.tensor([[5, -1], [-9, 77]])
    exported = torch.export.export(model["bags"], (ids,)).module()
    assert torch.equal(exported(ids + 1), model["bags"](ids + 1))


def test_a_replaced_table_keeps_its_bounds():
    model = shard_embeddings(Model(), Cluster.local())
    for bad in (1500, -1):
        with pytest.raises(IndexError, match=f"'each'.*id {bad} is out of range .* 1500 rows"):
            model.each(torch.tensor([3, bad]))
    with pytest.raises(IndexError, match=f"id {2**63 + 3} is out of range"):
        model.each(torch.tensor([3, 2**63 + 3], dtype=torch.uint64))
    with pytest.raises(IndexError, match=r"'item_shared_embedding'.*id 2000"):
        model.context(BATCH | {"item": [[1], [2], [2000]]})


def test_a_table_on_the_meta_device_takes_no_memory():
    layer = nn.Embedding(10**12, 4, padding_idx=0, device="meta")
    shard_embeddings(layer, Cluster.local())
    rows = layer(torch.tensor([0, 10**12 - 1]))
    assert rows.count_nonzero(dim=1).tolist() == [0, 4]
    assert layer.table.shard_sizes() == [2]


def test_an_untrainable_layer_trains_no_sharded_column():
    column = Cluster.local().embedding_column(columns.categorical_column_with_identity("a", 9), 2)
    assert isinstance(column, ShardedEmbeddingColumn)
    assert not columns.DenseFeatures([column], trainable=False)({"a": [1]}).requires_grad


def test_tables_that_other_code_needs_stay_local_with_a_warning():
    class Scaled(nn.Embedding):
        pass

    model = nn.Sequential(
        nn.Embedding(1000, 2),
        nn.Linear(2, 1000),
        Scaled(1000, 2),
        nn.Embedding(1000, 2, max_norm=1, norm_type=1),
    )
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning) as caught:
        shard_embeddings(model, cluster := Cluster.local())
    assert not cluster.tables
    for warning, reason in zip(caught, ["tied to '1'", "Scaled has", "norm_type"], strict=True):
        assert reason in str(warning.message)


def test_a_refused_call_leaves_the_model_alone():
    cluster, model = Cluster.local(), Model()
    with pytest.raises(TypeError, match="no option 'rate'"):
        shard_embeddings(model, cluster, rate=1)
    cluster.embedding("ragged", 2)
    with pytest.raises(ValueError, match="has a table 'ragged' already"):
        shard_embeddings(model, cluster)
    assert type(model.each) is nn.Embedding
    assert list(cluster.tables) == ["ragged"]
    shard_embeddings(model, cluster, prefix="second.", min_rows=0)
    assert not list(model.parameters())


@pytest.mark.parametrize("load_first", [False, True])
def test_a_checkpoint_wins_over_a_fresh_model(tmp_path, load_first):
    cluster = Cluster.local(2)
    model = shard_embeddings(Model(), cluster, optimizer="adam")
    train(model, cluster)
    cluster.save(tmp_path, model.state_dict())

    other, fresh = Cluster.local(), Model()
    if not load_first:
        shard_embeddings(fresh, other, optimizer="adam")
    dense = other.load(tmp_path)
    if load_first:
        shard_embeddings(fresh, other)
    fresh.load_state_dict(dense)
    assert torch.equal(fresh(), model())


@pytest.mark.parametrize("kind", ["layers", "columns"])
def test_sharding_walks_the_model_a_fixed_number_of_times(monkeypatch, kind):
    def visits(tables):
        sources = [columns.categorical_column_with_identity(f"k{i}", 2) for i in range(tables)]
        model = nn.ModuleList(nn.Embedding(2, 1) for _ in sources)
        if kind == "columns":
            model = columns.DenseFeatures([columns.embedding_column(each, 1) for each in sources])
        calls.clear()
        shard_embeddings(model, Cluster.local(), min_rows=0)
        return len(calls)

    calls, walk = [], nn.Module.named_modules
    monkeypatch.setattr(
        nn.Module, "named_modules", lambda *args, **kw: calls.append(0) or walk(*args, **kw)
    )
    assert visits(40) <= 4 * visits(10)


@pytest.mark.integration
def test_a_frozen_table_exports_to_onnx_with_the_rows_of_unseen_ids():
    class Both(nn.ModuleDict):
        def forward(self, ids):
            return self["each"](ids) + self["uniform"](ids), self["bags"](ids)

    cluster = Cluster.local()
    model = Both(
        {
            "each": cluster.embedding("a", 3),
            "uniform": cluster.embedding("b", 3, initializer="uniform"),
            "bags": cluster.embedding_bag("a", 3, "sum", padding_idx=-1),
        }
    )
    known = torch.tensor([[-(2**63), -1, 5, 2**40, 2**62 + 1, 2**62 + 2, 2**63 - 1]])
    model["each"].table.write(known[0], torch.randn(7, 3))
    to_local(model).eval()
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.onnx.export(model, (known.repeat(2, 1),), dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    ids = torch.cat([known, known + 1, known - 1, torch.randint(-(2**63), 2**63 - 1, (9, 7))])
    each, bags = map(torch.from_numpy, session.run(None, {"ids": ids.numpy()}))
    assert torch.equal(each, model(ids)[0])
    assert_near(bags, model(ids)[1])


@pytest.mark.parametrize("encoded", [False, True])
def test_overlap_fetches_for_weighted_shared_and_sequence_columns(encoded):
    def run(overlaps):
        torch.manual_seed(0)
        model = shard_embeddings(Model(), cluster := Cluster.local(2))
        layers = [model.context, model.history, model.text]
        batches = [[(layer, layer.encode(BATCH) if encoded else BATCH) for layer in layers]] * 3
        for pairs in cluster.overlap(batches, list, staleness=0) if overlaps else batches:
            context, history, _ = (layer(batch) for layer, batch in pairs)
            (context.sin().sum() + history.values.sum()).backward()
            cluster.step()
        return model()

    assert_near(run(True), run(False))

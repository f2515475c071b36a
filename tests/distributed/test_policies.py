"""Admission, ttl, capacity and deletion, against a table that is a plain dict."""

import copy

import pytest
import torch
from rank_programs import contents
from torch import nn
from torch.testing import assert_close

from padless import columns
from padless.distributed import Cluster, _ids, shard_embeddings, to_local

ADAGRAD = {"initializer": 1.0, "optimizer": "adagrad", "lr": 0.5}


class Reference:
    """Rows of width 1 that start at 1, under Adagrad with a gradient of 1."""

    def __init__(self, admit_after=1, ttl=None, capacity=None, max_candidates=None):
        self.admit_after, self.ttl = admit_after, ttl
        self.rows, self.counts, self.last_use, self.step, self.evictions = {}, {}, {}, 0, 0
        self.bounds = [(self.rows, capacity), (self.counts, max_candidates)]

    def read(self, id_, trains):
        is_due = self.counts.get(id_, 0) + 1 >= self.admit_after
        return self.rows.get(id_, [float(is_due and (trains or self.admit_after == 1))])[0]

    def train(self, ids):
        for id_ in ids:
            self.last_use[id_] = self.step
            if id_ not in self.rows:
                self.counts[id_] = self.counts.get(id_, 0) + 1
                if self.counts[id_] < self.admit_after:
                    continue
                del self.counts[id_]
            weight, total = self.rows.get(id_, (1.0, 0))
            self.rows[id_] = weight - 0.5 / (total + 1) ** 0.5, total + 1
        for kept, most in self.bounds:
            hashes = dict(zip(kept, _ids.mix(torch.tensor([*kept]).long()).tolist(), strict=True))
            for id_ in sorted(kept, key=lambda id_: (self.last_use[id_], hashes[id_] % 2**64)):
                if self.step - self.last_use[id_] >= (self.ttl or 1e9) or len(kept) > (most or 1e9):
                    del kept[id_]
                    self.evictions += kept is self.rows
        self.step += 1

    def delete(self, ids):
        for id_ in ids:
            self.rows.pop(id_, None), self.counts.pop(id_, None)


def stream(steps):
    """Distinct ids for each step: popular and rare ones, in batches of very different sizes."""
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        size = [30, 3, 0, 400, 12, 5, 1, 60][step % 8]
        yield ((2000 ** torch.rand(size, generator=generator)).long() * (2**40 + 1) - 7).unique()


POLICIES = [
    {"admit_after": 3},
    {"ttl": 1},
    {"ttl": 6},
    {"capacity": 1},
    {"capacity": 150},
    {"admit_after": 2, "max_candidates": 70},
    {"admit_after": 2, "ttl": 9, "capacity": 40, "max_candidates": 200},
]


@pytest.mark.parametrize("policies", POLICIES, ids=str)
def test_a_table_follows_its_policies_through_deltas_and_resharding(backend, tmp_path, policies):
    cluster, expected = Cluster.local(3), Reference(**policies)
    layer = cluster.embedding("item", 1, **ADAGRAD, **policies)
    for step, ids in enumerate(stream(48)):
        assert_close(
            layer.eval()(ids)[:, 0].tolist(),
            [expected.read(i, False) for i in ids.tolist()],
            atol=1e-5,
            rtol=0,
        )
        rows = layer.train()(ids)
        assert_close(
            rows[:, 0].tolist(), [expected.read(i, True) for i in ids.tolist()], atol=1e-5, rtol=0
        )
        rows.sum().backward()
        cluster.step()
        expected.train(ids.tolist())
        if step % 7 == 3:
            layer.table.delete(ids[::3])
            expected.delete(ids[::3].tolist())
        assert layer.table.ids().tolist() == sorted(expected.rows)
        counts = layer.table.counts()
        assert (counts.evictions, counts.candidates) == (expected.evictions, len(expected.counts))
        if step % 4 == 1:
            cluster.save(tmp_path, delta=True)
        if step % 16 == 13:
            cluster = Cluster.local([1, 7, 2][step // 16])
            cluster.load(tmp_path)
            layer = cluster.embedding("item", 1)
            assert layer.table.counts() == counts


def test_a_large_import_is_evicted_in_the_same_order_on_any_number_of_shards(backend):
    def train(shards):
        cluster = Cluster.local(shards)
        layer = cluster.embedding("item", 3, capacity=5000, optimizer="adam", dtype=torch.bfloat16)
        layer.table.write(torch.arange(20_000), torch.ones(20_000, 3))
        for step in range(30):
            layer(torch.arange(step, 40_000, 151)).sin().sum().backward()
            cluster.step()
        assert layer.table.counts().rows == 5000
        return contents(cluster)

    assert_close(train(1), train(4), rtol=0, atol=0)


def test_memory_is_reused_however_many_ids_pass():
    cluster = Cluster.local()
    layer = cluster.embedding("item", 1, admit_after=2, capacity=100, max_candidates=300)
    for step in range(200):
        once = torch.arange(100) - 100 * (step + 1)
        layer(torch.cat([torch.arange(100) + 50 * step, once])).sum().backward()
        cluster.step()
    assert layer.table.counts() == (100, 9950, 9850, 0, 300)
    kinds = cluster._engine._shards[0]._stores["item"].kinds
    assert [each.index.end() for each in kinds.values()] == [150, 400]


def test_a_step_counts_once_and_only_with_a_gradient():
    cluster, one = Cluster.local(), torch.tensor([1, 1])
    layer = cluster.embedding("item", 1, admit_after=2)
    layer(one).sum().backward()
    cluster.zero_grad()
    cluster.step()
    for _ in range(3):
        layer(one).sum().backward()
    cluster.step()
    assert layer.table.counts() == (0, 0, 0, 0, 1)
    layer.table.write([1], torch.ones(1, 1))
    assert layer.table.counts() == (1, 1, 0, 0, 0)


def test_a_frozen_layer_keeps_its_rows_alive_and_evaluation_does_not():
    cluster = Cluster.local()
    layer = cluster.embedding("item", 1, ttl=2).requires_grad_(False)
    layer.table.write([1, 2], torch.ones(2, 1))
    for _ in range(3):
        layer.train()(torch.tensor([1, 3]))
        layer.eval()(torch.tensor([2]))
        cluster.step()
    assert layer.table.ids().tolist() == [1]


def test_a_reused_row_starts_with_ftrls_initial_state():
    cluster, ids = Cluster.local(), torch.tensor([1, 2, 1])
    layer = cluster.embedding("item", 2, optimizer="ftrl", learning_rate=0.5, capacity=1)
    states = []
    for id_ in ids:
        layer(id_[None]).sum().backward()
        cluster.step()
        states.append(contents(cluster))
    assert_close(states[2], states[0], rtol=0, atol=0)
    assert_close(states[0]["item accumulator"], torch.full((1, 2), 1.1))


def test_momentum_moves_only_the_rows_that_remain():
    cluster = Cluster.local()
    layer = cluster.embedding("item", 1, init_std=0, optimizer="sgd", lr=1, momentum=0.5)
    for ids in ([1, 2], [3], [2]):
        layer(torch.tensor(ids)).sum().backward()
        cluster.step()
        if ids == [1, 2]:
            layer.table.delete([2, 99])
    assert layer.table.read([1, 2, 3])[:, 0].tolist() == [-1.75, -1, -1.5]
    assert layer.table.counts() == (3, 4, 0, 1, 0)


@pytest.mark.parametrize("policies", [{"ttl": 1}, {"admit_after": 2}], ids=str)
def test_padding_stays_zero_and_a_local_copy_reads_what_evaluation_does(policies):
    cluster, ids = Cluster.local(2), torch.arange(-1, 5)
    grown = cluster.embedding("grown", 2, padding_idx=0, **policies)
    native = shard_embeddings(nn.Embedding(1000, 2, padding_idx=0), cluster, **policies)
    for layer in (grown, native):
        for some in ([0, 1, 2], [2, 3], [2]):
            layer(torch.tensor(some)).sum().backward()
            cluster.step()
        assert not layer(ids[1:2]).any()
        cluster.step()
    for layer, some in ((grown, ids), (native, ids[1:])):
        expected = layer.eval()(some)
        assert not expected[some == 0].any()
        assert torch.equal(to_local(copy.deepcopy(layer))(some), expected)


def test_columns_take_policies_and_a_pretrained_table_is_spared():
    cluster, source = Cluster.local(2), columns.categorical_column_with_identity("k", 1000)
    grown = columns.DenseFeatures([cluster.embedding_column(source, 2, capacity=3)])
    model = nn.ModuleDict(
        {
            "trained": columns.DenseFeatures([columns.embedding_column(source, 2)]),
            "fixed": nn.Embedding.from_pretrained(torch.ones(1000, 2)),
        }
    )
    shard_embeddings(model, cluster, capacity=5)
    (grown({"k": list(range(9))}) + model["trained"]({"k": list(range(9))})).sum().backward()
    cluster.step()
    assert [table.counts().rows for table in cluster.tables.values()] == [3, 5, 1000]


def test_a_declared_policy_wins_over_the_checkpoint_and_applies_to_its_rows(tmp_path):
    cluster = Cluster.local()
    cluster.embedding("item", 1, admit_after=4).table.write(torch.arange(9), torch.ones(9, 1))
    cluster.save(tmp_path)
    cluster = Cluster.local(2)
    table = cluster.embedding("item", 1, capacity=5).table
    cluster.load(tmp_path)
    cluster.step()
    cluster.save(tmp_path, delta=True)  # a full one, since rows now have a last use
    cluster.load(tmp_path)
    assert table.counts() == (5, 9, 4, 0, 0)
    assert table.read([99]).item() == 0


@pytest.mark.parametrize("name", ["admit_after", "ttl", "capacity", "max_candidates"])
@pytest.mark.parametrize("value", [0, -1, 2.5, 1.0, True, "9", 2**70])
def test_a_bad_policy_is_refused(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be .*, got '?{value}"):
        Cluster.local().embedding("item", 1, **{name: value})

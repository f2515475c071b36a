"""Chains of delta checkpoints, and a serving model that follows them."""

import copy
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from checkpoints import after_first_call, assert_same_tables, rewrite
from rank_programs import contents
from torch import nn

from padless import columns
from padless.distributed import (
    CheckpointError,
    Cluster,
    Follower,
    _checkpoint,
    _files,
    _manifest,
    shard_embeddings,
    to_local,
)

SAMPLE = Path(__file__).parent / "checkpoint_v2"


def chain(path):
    return _manifest.folders(_manifest.read(path))


def train(cluster, layer, ids):
    layer(torch.as_tensor(ids)).sin().sum().backward()
    cluster.step()


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_the_committed_chain_opens_and_trains_on(shards):
    """Every later release must pass this. Never remake the sample."""
    cluster = Cluster.local(shards)
    assert cluster.load(SAMPLE) == {"epoch": 2}
    item, shop = cluster.embedding("item", 2), cluster.tables["shop"]
    assert item.table.ids().tolist() == [-3, 8, 2**40]
    assert item.table.read([-3, 8, 2**40, 5]).tolist() == [[0, 0], [-1, -1], [0, 0], [0, 0]]
    assert item.table.counts() == (3, 5, 1, 1, 1)
    assert shop.read([1, 2]).tolist() == [[9], [0.5]]
    item(torch.tensor([7])).sum().backward()  # its second step, which admits it
    cluster.step()
    assert item.table.ids().tolist() == [7, 8, 2**40]


def test_a_delta_holds_only_what_changed(tmp_path):
    cluster = Cluster.local(2)
    layer = cluster.embedding("item", 8)
    train(cluster, layer, range(5000))
    cluster.save(tmp_path, "old", delta=True)
    train(cluster, layer, [1, 2, 9000, 9001])
    layer.table.delete([2, 3, 9001])
    train(cluster, layer, [3])
    layer.eval()(torch.arange(10_000))
    cluster.save(tmp_path, "new", delta=True)

    files = [safetensors.torch.load_file(f) for f in (tmp_path / chain(tmp_path)[1]).glob("table*")]
    assert sorted(torch.cat([each["ids"] for each in files]).tolist()) == [1, 3, 9000]
    assert sorted(torch.cat([each["removed"] for each in files]).tolist()) == [2, 3]
    assert len(list(tmp_path.rglob("extra-*"))) == 1
    other = Cluster.local(3)
    assert other.load(tmp_path) == "new"
    assert_same_tables(other, contents(cluster))


@pytest.mark.parametrize(("changed", "longest"), [(1, 5), (400, 4)])
def test_a_long_or_large_chain_is_compacted(tmp_path, monkeypatch, changed, longest):
    monkeypatch.setattr(_checkpoint, "MAX_DELTAS", 4)
    cluster, lengths = Cluster.local(), []
    layer = cluster.embedding("item", 4)
    for step in range(7):
        train(cluster, layer, range(changed if step else 1000))
        cluster.save(tmp_path, delta=True)
        lengths.append(len(list(tmp_path.glob("step-*"))))
    assert lengths == [1 + step % longest for step in range(7)]


def test_a_delta_follows_version_1(tmp_path):
    path, cluster = (
        shutil.copytree(SAMPLE.with_name("checkpoint_v1"), tmp_path / "c"),
        Cluster.local(),
    )
    cluster.load(path)
    train(cluster, cluster.embedding("item", 2), [5, 6])
    cluster.save(path, delta=True)
    (other := Cluster.local(2)).load(path)
    assert len(chain(path)) == 2
    assert_same_tables(other, contents(cluster))


INTERRUPTIONS = {
    "a save elsewhere": lambda cluster, path: cluster.save(path.with_name("best")),
    "another job's save": lambda cluster, path: (
        (other := Cluster.local()).embedding("item", 2),
        other.save(path),
    ),
    "a new table": lambda cluster, path: cluster.embedding("shop", 2),
    "a lost file": lambda cluster, path: next(path.glob("*/table*")).unlink(),
    "a lost manifest": lambda cluster, path: (path / "manifest.json").unlink(),
}


@pytest.mark.parametrize("event", INTERRUPTIONS)
def test_a_delta_with_nothing_to_follow_is_a_full_save(tmp_path, event):
    cluster, path = Cluster.local(), tmp_path / "last"
    layer = cluster.embedding("item", 2)
    train(cluster, layer, range(50))
    cluster.save(path)
    train(cluster, layer, [1])
    INTERRUPTIONS[event](cluster, path)
    cluster.save(path, delta=True)
    (other := Cluster.local()).load(path)
    assert len(chain(path)) == 1
    assert_same_tables(other, contents(cluster))


def test_the_changes_of_a_failed_delta_go_into_the_next(tmp_path, monkeypatch):
    cluster = Cluster.local()
    layer = cluster.embedding("item", 2)
    train(cluster, layer, range(50))
    cluster.save(tmp_path)
    train(cluster, layer, [1])
    layer.table.delete([2])
    after_first_call(monkeypatch, _files, "write_synced", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cluster.save(tmp_path, delta=True)
    cluster.save(tmp_path, delta=True)
    (other := Cluster.local()).load(tmp_path)
    assert len(chain(tmp_path)) == 2
    assert_same_tables(other, contents(cluster))


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "checkpoint")


def check_refused(path, message):
    cluster = Cluster.local(2)
    layer = cluster.embedding("item", 2, optimizer="sgd")
    train(cluster, layer, [5, 42])
    before, served = contents(cluster), to_local(copy.deepcopy(layer))
    for read in (lambda: cluster.load(path), Follower(served, path).poll):
        with pytest.raises(CheckpointError, match=message):
            read()
    assert_same_tables(cluster, before)
    assert served.table.ids.tolist() == [5, 42]


@pytest.mark.parametrize("link", [0, 1, 2])
def test_a_damaged_or_missing_link_changes_nothing(sample, link):
    folder = sample / chain(sample)[link]
    file = next(folder.glob("table0-*"))
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    check_refused(sample, re.escape(str(file)))
    shutil.rmtree(folder)
    check_refused(sample, f"{folder.name}.* is missing")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["parents"].pop(0), "is damaged: it holds"),
        (lambda m: m["parents"].append(m["parents"][1]), "listed twice"),
        (lambda m: m["parents"][0].update(folder=".."), "does not have the form"),
        (lambda m: m["parents"][1]["files"].pop("shop"), "does not have the tables"),
        (lambda m: m["parents"][1].update(files=[]), "is damaged"),
        (lambda m: m["tables"][0].update(clock=0), "last_used is not from 0 to 0"),
        (lambda m: m["tables"][0].update(capacity=0), "capacity must be"),
        (lambda m: m["tables"][0]["initializer"].update(values="AAAA"), "is damaged"),
        (lambda m: m["tables"][0]["initializer"].update(columns=0), "is damaged"),
    ],
)
def test_a_chain_that_is_wrong_despite_its_checksum_is_refused(sample, edit, message):
    rewrite(sample, edit)
    check_refused(sample, message)


def serving_model(cluster, **policies):
    torch.manual_seed(0)
    source = columns.categorical_column_with_identity("k", 60)
    model = nn.ModuleDict(
        {
            "native": nn.Embedding(60, 2, padding_idx=0),
            "column": columns.DenseFeatures([columns.embedding_column(source, 2)]),
        }
    )
    shard_embeddings(model, cluster, min_rows=0, prefix="m.", **policies)
    model["grown"] = cluster.embedding("grown", 2, padding_idx=3, initializer="normal", **policies)
    return model


def outputs(model, ids):
    return torch.cat([model["native"](ids), model["column"]({"k": ids}), model["grown"](ids)], 1)


@pytest.mark.parametrize("policies", [{}, {"ttl": 3}, {"admit_after": 2, "capacity": 9}], ids=str)
def test_a_follower_serves_what_the_cluster_evaluates(tmp_path, monkeypatch, policies):
    monkeypatch.setattr(_checkpoint, "MAX_DELTAS", 5)
    cluster, every = Cluster.local(2), torch.arange(60)
    model = serving_model(cluster, **policies)
    served = to_local(serving_model(Cluster.local(seed=1)))
    follower = Follower(served, tmp_path, prefix="m.")
    assert not follower.poll()
    for step in range(14):
        ids = torch.randint(0, 60 if step % 3 else 8, (12,))
        outputs(model.train(), ids).sin().sum().backward()
        cluster.step()
        for table in cluster.tables.values() if step % 4 == 2 else ():
            table.delete([3, 0, int(ids[0])])
        cluster.save(tmp_path, {"step": step}, delta=True)
        if step % 5 != 3:  # so that it sometimes has two deltas to apply
            assert follower.poll()
            assert (follower.steps, follower.extra) == (step + 1, {"step": step})
            assert torch.equal(outputs(served, every), outputs(model.eval(), every))
            assert not follower.poll()


def test_a_follower_reads_only_new_links_and_updates_in_place(tmp_path):
    cluster = Cluster.local()
    layer = cluster.embedding("item", 2)
    train(cluster, layer, range(50))
    cluster.save(tmp_path)
    served = to_local(copy.deepcopy(layer))
    (follower := Follower(served, tmp_path)).poll()
    weight = served.table.weight
    train(cluster, layer, [4])
    cluster.save(tmp_path, delta=True)
    shutil.rmtree(tmp_path / chain(tmp_path)[0])
    assert follower.poll()
    assert served.table.weight is weight
    assert torch.equal(weight, layer.table.read(range(50)))


@pytest.mark.parametrize(
    ("name", "dim", "message"), [("film", 2, "no table 'film'"), ("item", 3, "dim 2, not 3")]
)
def test_a_follower_refuses_tables_that_do_not_fit(name, dim, message):
    with pytest.raises(CheckpointError, match=message):
        Follower(to_local(Cluster.local().embedding(name, dim)), SAMPLE).poll()
    with pytest.raises(CheckpointError, match="has none of the tables"):
        Follower(nn.Embedding(5, 2), SAMPLE).poll()

"""Initializers, sparse input, clipping, loss scaling and overlap, on a local cluster."""

import copy
import math
import pickle

import pytest
import torch
from rank_programs import Model, batch_for, contents
from support import assert_near
from torch import nn
from torch.testing import assert_close

import padless
from padless import Ragged
from padless.distributed import Cluster, shard_embeddings, to_local

IDS = torch.arange(-4000, 4000) * (2**40 + 1)


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "largest"),
    [
        ("uniform", 0, 0.05 / 3**0.5, 0.05),
        ("normal", 0, 0.05, 0.2),
        ("truncated_normal", 0, 0.05 * 0.8796, 0.1),
        ("glorot_uniform", 0, 0.25, 3**0.5 / 4),
        ("he_normal", 0, 0.125**0.5, 0.81),
        ("zeros", 0, 0, 0),
        (0.25, 0.25, 0, 0.25),
        (nn.init.ones_, 1, 0, 1),
        (lambda rows: nn.init.uniform_(rows, 1, 3), 2, 3**-0.5, 3),
        (lambda rows: torch.randn_like(rows) * 2, 0, 2, 8),
    ],
)
def test_an_initializer_gives_its_distribution(initializer, mean, std, largest):
    state = torch.get_rng_state()
    layer = Cluster.local(2).embedding("item", 16, initializer=initializer)
    assert torch.equal(torch.get_rng_state(), state)
    rows = layer(IDS).detach()
    assert abs(rows.mean() - mean) <= 0.02 * std
    assert abs(rows.std() - std) <= 0.02 * std
    assert rows.abs().max() <= largest
    assert len(rows.unique(dim=0)) == (len(IDS) if std else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("initializer", [nn.init.normal_, lambda x: x.copy_(torch.arange(67) / 3)])
def test_an_initializer_goes_wherever_its_table_does(backend, tmp_path, dtype, initializer):
    cluster, ids = Cluster.local(3), IDS[:50]
    layer = cluster.embedding("item", 67, initializer=initializer, dtype=dtype)
    expected = layer.table.read(ids)
    cluster.save(tmp_path)
    (other := Cluster.local()).load(tmp_path)
    assert torch.equal(other.embedding("item", 67)(ids), expected)
    served, fresh = to_local(layer), to_local(Cluster.local().embedding("item", 67, dtype=dtype))
    fresh.load_state_dict(served.state_dict())
    for each in (served, fresh, pickle.loads(pickle.dumps(served))):
        assert torch.equal(each(ids), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initializer": "orthogonal"}, "one of 'zeros'.* got 'orthogonal'"),
        ({"initializer": torch.ones(5, 2)}, "got Tensor.*table.write"),
        ({"initializer": math.inf}, "finite numbers"),
        ({"initializer": lambda rows: None}, "finite numbers"),
        ({"initializer": lambda rows: rows.normal_().mul_(torch.tensor([1, 5]))}, "columns"),
        ({"initializer": "ones", "init_std": 1}, "not both"),
    ],
)
def test_a_bad_initializer_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Cluster.local().embedding("item", 2, **options)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", ["coo", "coalesced", "csr"])
def test_a_sparse_tensor_is_a_batch_of_its_stored_values(layout):
    def sparse(values):
        indices = [[2, 0, 0], [1, 3, 0]]
        tensor = torch.sparse_coo_tensor(indices, values, (4, 5), check_invariants=True)
        return {"coo": tensor, "coalesced": tensor.coalesce(), "csr": tensor.to_sparse_csr()}[
            layout
        ]

    cluster, same = Cluster.local(2), Ragged.from_list([[0, 2**40], [], [-5], []])
    bags, each = cluster.embedding_bag("item", 2), cluster.embedding("item", 2)
    ids, weights = sparse([-5, 2**40, 0]), sparse([1.0, 2.0, 3.0])
    assert each(ids).tolist() == each(same).tolist()
    assert torch.equal(bags(ids, weights=weights), bags(same, weights=torch.tensor([3.0, 2, 1])))
    assert torch.equal(to_local(copy.deepcopy(bags))(ids), bags(same))
    with pytest.raises(ValueError, match="the indices of sparse ids"):
        bags(ids, weights=weights.to_dense().flip(1).to_sparse())


def test_sparse_ids_that_share_an_index_are_not_added():
    layer = Cluster.local().embedding_bag("item", 2, "sum")
    ids = torch.sparse_coo_tensor([[0, 0], [0, 0]], [1, 2], (1, 1), check_invariants=True)
    assert torch.equal(layer(ids), layer(torch.tensor([[1, 2]])))


def twins(shards=3):
    """A small model, and the same with its tables on a cluster, each with an optimizer."""
    plain = nn.Sequential(nn.EmbeddingBag(50, 4, sparse=True), nn.Linear(4, 1))
    model = shard_embeddings(
        copy.deepcopy(plain), cluster := Cluster.local(shards), min_rows=0, optimizer="sgd", lr=1
    )
    optimizers = [padless.optim.SGD(each.parameters(), lr=1) for each in (plain, model)]
    return plain, model, cluster, optimizers


def assert_same_weights(model, plain):
    assert_near(model[0].table.read(range(50)), plain[0].weight)
    assert_near(model[1].weight, plain[1].weight)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[("clip_grad_norm_", (0.3, order)) for order in (2, 1, 3.5, math.inf)],
        ("clip_grad_norm_", (1e9,)),
        ("clip_grad_value_", (0.05,)),
    ],
)
def test_clipping_takes_in_the_tables(name, arguments):
    plain, model, cluster, optimizers = twins()
    for step in range(4):
        for _ in range(1 + step % 2):  # gradients may still be added after clipping
            ids = torch.randint(0, 50, (9, 3))
            for each in (plain, model):
                each(ids).square().sum().backward()
            expected = getattr(padless.optim, name)(plain.parameters(), *arguments)
            assert_close(getattr(cluster, name)(model.parameters(), *arguments), expected)
        for optimizer in optimizers if step != 2 else ():
            optimizer.param_groups[0]["lr"] = model[0].table.lr = 0.01
            optimizer.step()
        for each in (*optimizers, cluster) if step == 2 else optimizers:
            each.zero_grad()
        cluster.step()
        assert_same_weights(model, plain)


def test_the_norm_has_the_same_bits_on_any_number_of_shards():
    def norm(shards):
        cluster = Cluster.local(shards)
        layer = cluster.embedding("item", 33, dtype=torch.float64)
        (layer(IDS[:500]) * 30).exp().sum().backward()
        cluster.clip_grad_norm_([], 1.0)
        cluster.step()
        return contents(cluster)

    assert_close(norm(1), norm(300), rtol=0, atol=0)


@pytest.mark.parametrize("overflows", ["table", "dense"])
def test_a_grad_scaler_unscales_the_tables_and_skips_with_them(overflows):
    plain, model, cluster, optimizers = twins()
    scalers = [torch.amp.GradScaler("cpu", 1024.0, growth_interval=2) for _ in optimizers]
    for step in range(5):
        ids = torch.randint(0, 50, (9, 3))
        for each, optimizer, scaler in zip((plain, model), optimizers, scalers, strict=True):
            optimizer.zero_grad()
            loss = each(ids).sin().mean()
            if step == 1:
                part = each[0](ids[:1]) if overflows == "table" else each[1].bias
                loss = loss + part.sum() * 1e38
            scaler.scale(loss).backward()
            if each is model:
                cluster.unscale_(scaler, optimizer)
                cluster.clip_grad_norm_(each.parameters(), 0.5)
            else:
                scaler.unscale_(optimizer)
                padless.optim.clip_grad_norm_(each.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        cluster.step()
        assert_same_weights(model, plain)
    assert scalers[1].get_scale() == scalers[0].get_scale() == 1024


def test_a_grad_scaler_needs_no_dense_optimizer():
    cluster, scaler = Cluster.local(), torch.amp.GradScaler("cpu")
    layer = cluster.embedding("item", 1, init_std=0, optimizer="sgd", lr=1)
    for factor in (math.inf, 3):
        scaler.scale(layer(torch.tensor([1])).sum() * factor).backward()
        cluster.unscale_(scaler)
        cluster.step()
        scaler.update()
    assert (layer.table.read([1]).item(), scaler.get_scale()) == (-3, 2**15)


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_overlap_reads_rows_that_are_exactly_so_stale(staleness):
    cluster, seen = Cluster.local(2), []
    layer = cluster.embedding("item", 1, init_std=0, optimizer="sgd", lr=1)
    batches = [torch.tensor([7, step]) for step in range(100, 106)]
    for ids in cluster.overlap(batches, lambda ids: {layer: ids}, staleness=staleness):
        rows = layer.train()(ids)
        seen.append(-rows[0].item())
        rows.sum().backward()
        cluster.step()
        assert layer.eval()(ids)[0].item() == -cluster.steps
    assert seen == [max(step - staleness, 0) for step in range(6)]
    assert layer.table.read(range(100, 106)).tolist() == [[-1]] * 6


def test_overlap_with_no_staleness_changes_no_bit():
    def train(overlaps):
        cluster = Cluster.local(2)
        model, batches = Model(cluster), [batch_for(step) for step in range(6)]
        loop = cluster.overlap(batches, model.lookups, staleness=0) if overlaps else batches
        for number, batch in enumerate(loop):
            model(batch).square().sum().backward()
            if number % 3:
                cluster.step()
        return contents(cluster)

    assert_close(train(True), train(False), rtol=0, atol=0)


def test_overlap_serves_two_lookups_of_a_table_and_refuses_a_third():
    cluster = Cluster.local()
    each = cluster.embedding("item", 1, initializer=1, optimizer="sgd", lr=1)
    bags, other = cluster.embedding_bag("item", 1, "sum"), cluster.embedding("other", 1)
    batch = torch.tensor([[1, 2]]), torch.tensor([2])
    for history, target in cluster.overlap([batch] * 9, lambda b: [(each, b[1]), (bags, b[0])]):
        pooled = torch.utils.checkpoint.checkpoint(bags, history, use_reentrant=False)
        (pooled + 10 * each(target) + other(target)).sum().backward()
        cluster.step()
        with pytest.raises(RuntimeError, match="must name every training lookup"):
            each(target + 1)
        break
    assert each(torch.tensor([1, 2])).tolist() == [[0], [-10]]
    with pytest.raises(TypeError, match=r"sharded layers.*got Linear"):
        next(cluster.overlap([batch], lambda b: {nn.Linear(1, 1): b}))

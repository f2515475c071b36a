"""Sharded layers on a local cluster, against plain tables under padless.optim."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near

import padless
from padless import Ragged
from padless.distributed import Cluster, ClusterError, _ids, _initializers, _store
from padless.distributed._memory import Growable

EXTREMES = [0, -1, 5, 2**40 + 5, 2**63 - 1, -(2**63)]
ROWS = 40
# Row r of the plain table stands for this id.
IDS = torch.tensor(EXTREMES + [(r - 20) * 2**33 + 7 for r in range(ROWS - len(EXTREMES))])

OPTIMIZERS = [
    ("sgd", padless.optim.SGD, {}),
    ("sgd", padless.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("adagrad", padless.optim.Adagrad, {"initial_accumulator_value": 0.5, "lr_decay": 0.1}),
    ("rowwise_adagrad", padless.optim.RowwiseAdagrad, {}),
    ("adam", padless.optim.Adam, {"amsgrad": True, "betas": (0.8, 0.9)}),
    ("adamw", padless.optim.AdamW, {}),
    ("ftrl", padless.optim.Ftrl, {"l1_regularization_strength": 0.5, "beta": 0.1}),
    ("ftrl", padless.optim.Ftrl, {"learning_rate_power": -0.3, "l2_regularization_strength": 1}),
]


def random_bags(count=9):
    lengths = torch.randint(0, 5, (count,))
    return Ragged.from_lengths(torch.randint(0, ROWS, (int(lengths.sum()),)), lengths)


def as_ids(rows):
    return rows.with_flat_values(IDS[rows.flat_values]) if isinstance(rows, Ragged) else IDS[rows]


def plain_copy(layer):
    weight = layer.table.read(IDS)
    layer.table.write(IDS, weight)
    return weight.requires_grad_()


@given(ids=st.lists(st.sampled_from(EXTREMES) | st.integers(-50, 50) | st.integers(0, 2**63 - 1)))
@pytest.mark.parametrize("shards", [1, 7])
def test_routing_sends_each_id_once_to_the_shard_of_its_bucket(backend, ids, shards):
    ids = torch.tensor(ids, dtype=torch.int64)
    distinct, positions, sizes = _ids.route(ids, shards)
    assert torch.equal(distinct[positions], ids)
    assert len(distinct) == len(ids.unique())
    for shard, its_ids in enumerate(distinct.split(sizes)):
        assert all(b in _ids.bucket_range(shard, shards) for b in _ids.buckets_of(its_ids).tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_initial_rows_have_the_same_bits_on_every_back_end(backend, dtype):
    table = Cluster.local(3).embedding("t", 67, dtype=dtype, init_std=0.3).table
    assert torch.equal(
        table.read(IDS), _initializers.initial_rows(IDS, 67, table._spec.seed, 0.3, dtype)
    )


def test_a_new_row_depends_on_seed_table_and_id_alone():
    def rows(seed, name, shards):
        return Cluster.local(shards, seed).embedding(name, 16)(torch.arange(4000)).detach()

    first = rows(0, "a", 1)
    assert torch.equal(first, rows(0, "a", 3))
    assert abs(first.mean()) < 0.005
    assert abs(first.std() - 0.25) < 0.005
    for other in (rows(1, "a", 1), rows(0, "b", 1), first.roll(1, 0), first.roll(1, 1)):
        assert abs(torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1]) < 0.02


def test_rows_are_created_in_training_only_and_never_collide():
    layer = Cluster.local(2).embedding("item", 4)
    ids = torch.tensor(EXTREMES)
    with torch.no_grad():
        unseen = layer(ids)
    with torch.inference_mode():
        layer(ids)
    layer.eval()(ids)
    assert layer.table.shard_sizes() == [0, 0]
    assert torch.equal(layer.train()(ids), unseen)
    assert len(unseen.unique(dim=0)) == len(ids)
    assert layer.table.ids().tolist() == sorted(EXTREMES)


def test_a_table_keeps_its_rows_as_it_grows_and_strided_ids_spread_evenly(backend):
    table = Cluster.local(3).embedding("item", 2, optimizer="sgd").table
    ids, rows = (torch.arange(150_000) - 1000) * (3 << 32), torch.randn(150_000, 2)
    for some, values in zip(ids.split(20_001), rows.split(20_001), strict=True):
        table.write(some, values)
    assert torch.equal(table.ids(), ids)
    assert torch.equal(table.read(ids), rows)
    assert max(table.shard_sizes()) < 1.05 * min(table.shard_sizes())


def test_growing_leaves_an_older_view_readable():
    array = Growable((2,), torch.float32)
    array.reserve(3)
    view = array.tensor[:3].fill_(7)
    array.reserve(2**21)
    assert view.tolist() == array.tensor[:3].tolist() == [[7, 7]] * 3


@pytest.mark.parametrize(("name", "optimizer_class", "options"), OPTIMIZERS)
def test_training_matches_the_local_optimizer(backend, name, optimizer_class, options):
    cluster = Cluster.local(3)
    layer = cluster.embedding_bag("item", 19, "sum", optimizer=name, lr=0.1, **options)
    weight = plain_copy(layer)
    optimizer = optimizer_class([weight], lr=0.1, **options)
    for step in range(5):
        layer.table.lr = optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        optimizer.zero_grad()
        for _ in range([1, 2, 0, 20, 1][step]):
            bags = random_bags()
            layer(as_ids(bags)).sin().sum().backward()
            padless.embedding_bag(bags, weight, "sum", sparse=True).sin().sum().backward()
        cluster.step()
        optimizer.step()
    assert_near(layer.table.read(IDS), weight)
    for part in optimizer.state[weight].keys() - {"step"}:
        assert_near(layer.table.read(IDS, part), optimizer.state[weight][part])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_number_of_shards_changes_no_bit(dtype):
    def train(shards):
        torch.manual_seed(0)
        cluster = Cluster.local(shards)
        layer = cluster.embedding_bag("item", 5, optimizer="adam", lr=0.01, dtype=dtype)
        for count in (400, 1, 2, 400):  # in the small batches, some shards get no id
            layer(as_ids(random_bags(count))).sin().sum().backward()
            cluster.step()
        return layer.table.read(IDS)

    assert torch.equal(train(1), train(5))


def check_like_plain(cluster, layer, weight, actual, expected):
    actual, expected = (x.flat_values if isinstance(x, Ragged) else x for x in (actual, expected))
    assert_near(actual, expected)
    upstream = torch.randn_like(actual)
    actual.backward(upstream)
    expected.backward(upstream)
    cluster.step()
    assert_near(layer.table.read(IDS), weight - weight.grad)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max", "min", "first", "last"])
@pytest.mark.parametrize("max_norm", [None, 0.9])
def test_bags_match_embedding_bag(backend, mode, max_norm):
    cluster = Cluster.local(2)
    layer = cluster.embedding_bag(
        "item", 3, mode, padding_idx=-1, max_norm=max_norm, optimizer="sgd", lr=1
    )
    weight, bags = plain_copy(layer), random_bags(60)
    weights = None
    if mode in ("sum", "mean", "sqrtn"):
        weights = torch.rand(len(bags.values), requires_grad=True)
    actual = layer(as_ids(bags), weights=weights)
    expected = padless.embedding_bag(
        bags, weight, mode, weights=weights, padding_idx=1, max_norm=max_norm
    )
    if weights is not None:
        grads = [torch.autograd.grad(y.sum(), weights, None, True)[0] for y in (actual, expected)]
        assert_near(*grads)
    check_like_plain(cluster, layer, weight, actual, expected)


@pytest.mark.parametrize("max_norm", [None, 0.9])
@pytest.mark.parametrize("kind", ["ragged", "two levels", "tensor"])
def test_each_id_matches_embedding(backend, max_norm, kind):
    cluster = Cluster.local(2)
    layer = cluster.embedding("item", 3, padding_idx=-1, max_norm=max_norm, optimizer="sgd", lr=1)
    weight = plain_copy(layer)
    assert weight[1].tolist() == [0, 0, 0]
    rows = {
        "ragged": random_bags(60),
        "two levels": Ragged.from_lengths(random_bags(60), [10, 0, 50]),
        "tensor": torch.randint(0, ROWS, (5, 4, 6)).transpose(0, 2),
    }[kind]
    clipped = weight if max_norm is None else weight.renorm(2, 0, max_norm)
    actual, expected = layer(as_ids(rows)), padless.embedding(rows, clipped, padding_idx=1)
    assert actual.shape == expected.shape
    check_like_plain(cluster, layer, weight, actual, expected)


def test_empty_input_trains_nothing():
    cluster = Cluster.local(2)
    bags, each = cluster.embedding_bag("item", 3), cluster.embedding("item", 3)
    none = torch.empty(0, dtype=torch.int32)
    for lengths in ([], [0, 0]):
        ids = Ragged.from_lengths(none, lengths)
        assert torch.equal(bags(ids), torch.zeros(len(lengths), 3))
        (bags(ids).sum() + each(ids).values.sum()).backward()
        cluster.step()
    assert bags.table.shard_sizes() == [0, 0]


def test_backward_only_buffers_and_a_step_sums():
    cluster = Cluster.local()
    layer = cluster.embedding("w", 1, optimizer=padless.optim.Adagrad, lr=1)
    layer.table.write([1], torch.tensor([[10.0]]))
    for _ in range(2):
        layer(torch.tensor([1])).sum().backward()
    assert layer.table.read([1]).item() == 10
    cluster.step()
    cluster.step()
    assert layer.table.read([1]).item() == 9
    assert layer.table.read([1, 2], "sum").tolist() == [[4], [0]]


def test_gradients_can_be_scaled_dropped_or_not_wanted():
    cluster, one = Cluster.local(), torch.tensor([1])
    layer = cluster.embedding("w", 1, init_std=0, optimizer="sgd", lr=1)
    (layer(one).sum() * 1024).backward()
    cluster.step(scale=1 / 512)
    layer(one).sum().backward()
    cluster.zero_grad()
    factor = torch.ones((), requires_grad=True)
    torch.autograd.grad(layer(one).sum() * factor, factor)
    cluster.step()
    assert layer.table.read(one).item() == -2
    layer.trainable = False
    assert not layer(one).requires_grad


def test_a_layer_follows_to_and_works_under_compile_and_checkpointing():
    cluster, bags = Cluster.local(2), torch.tensor([[1, 2], [2, 2]])
    layer = cluster.embedding_bag("w", 1, "sum", init_std=0, optimizer="sgd", lr=1).double()
    assert layer(bags).dtype == torch.float64
    torch.compile(lambda ids: layer(ids) * 2, backend="aot_eager")(bags).sum().backward()
    torch.utils.checkpoint.checkpoint(layer, bags, use_reentrant=False).sum().backward()
    cluster.step()
    assert layer.table.read([1, 2]).tolist() == [[-3], [-9]]


def test_copies_share_the_table_and_pickles_are_refused():
    layer = Cluster.local().embedding("item", 2)
    assert copy.deepcopy(layer).table is layer.table
    with pytest.raises(TypeError, match="'item' lives on a cluster"):
        pickle.dumps(layer)


def test_lockstep_alone_yields_the_batches():
    assert list(Cluster.local().lockstep([None, 0, 3], empty=9)) == [None, 0, 3]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: Cluster.local(0), ValueError, "shards must be from 1"),
        (lambda c: Cluster.from_process_group(), RuntimeError, "init_process_group first"),
        (lambda c: c.serve(), RuntimeError, "rank 0 is a trainer"),
        (lambda c: c.embedding("", 2), TypeError, "name must be"),
        (lambda c: c.embedding("b", 0), ValueError, "dim must be from 1"),
        (lambda c: c.embedding("b", 2, optimizer="lion"), ValueError, "optimizer .* 'lion'"),
        (lambda c: c.embedding("b", 2, learning_rate=1), TypeError, "no option 'learning_rate'"),
        (lambda c: c.embedding("b", 2, lr=-1), ValueError, "lr must be at least 0"),
        (lambda c: c.embedding("b", 2, dtype=torch.int8), TypeError, "dtype .* torch.int8"),
        (lambda c: c.embedding("b", 2, init_std=float("nan")), ValueError, "init_std .* nan"),
        (lambda c: c.embedding("b", 2, padding_idx=2**64), ValueError, "padding_idx must be"),
        (lambda c: c.embedding_bag("b", 2, "median"), ValueError, "mode .* 'median'"),
        (lambda c: c.embedding_bag("b", 2, max_norm=-1), ValueError, "max_norm .* -1"),
        (lambda c: c.embedding("a", 3), ValueError, "exists as dim 2.* not dim 3"),
        (lambda c: c.embedding("a", 2, lr=5), ValueError, "'a' is already declared"),
        (lambda c: c.embedding("a", 2)(torch.ones(2)), TypeError, "integers, got torch.float32"),
        (lambda c: c.embedding("a", 2)([1]), TypeError, "got list"),
        (lambda c: c.tables["a"].write([4, 4], torch.ones(2, 2)), ValueError, "4 is repeated"),
        (lambda c: c.tables["a"].read([1, 2**64]), ValueError, "got 18446744073709551616"),
        (lambda c: c.tables["a"].read([1.0]), TypeError, "got 1.0"),
        (lambda c: c.tables["a"].read([Decimal("1.5")]), TypeError, "1.5"),
        (lambda c: c.tables["a"].read(np.ma.array([1], mask=True)), ValueError, "masked"),
        (lambda c: c.embedding("a", 2)(torch.tensor([True])), TypeError, "got torch.bool"),
        (lambda c: c.tables["a"].write([4], torch.ones(2)), ValueError, r"shape \[1, 2\]"),
        (lambda c: c.tables["a"].read([4], "exp_avg"), ValueError, "'weight', 'sum'"),
        (lambda c: setattr(c.tables["a"], "lr", "fast"), TypeError, "lr must be a number"),
        (lambda c: c.step(float("inf")), ValueError, "scale must be"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, error, message):
    cluster = Cluster.local()
    table = cluster.embedding("a", 2).table
    with pytest.raises(error, match=message):
        call(cluster)
    assert list(cluster.tables) == ["a"]
    assert table.shard_sizes() == [0]


def test_a_closed_cluster_says_so():
    with Cluster.local() as cluster:
        layer = cluster.embedding("a", 2)
    with pytest.raises(ClusterError, match="it is closed"):
        layer(torch.tensor([1]))


def test_a_batch_of_empty_lists_needs_no_dtype():
    layer = Cluster.local().embedding_bag("item", 1)
    assert layer(Ragged.from_list([[], []])).tolist() == [[0], [0]]


def test_requires_grad_freezes_a_layer_and_thaws_it():
    layer, ids = Cluster.local().embedding("item", 1), torch.tensor([3])
    assert not layer.requires_grad_(False)(ids).requires_grad
    assert layer.requires_grad_()(ids).requires_grad


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_ids_of_any_integer_type_reach_the_same_rows(dtype):
    ids = np.array([np.iinfo(dtype).min, 7, np.iinfo(dtype).max], dtype)
    keys = ids.astype(np.int64)
    cluster = Cluster.local(2)
    each, bags = cluster.embedding("item", 2), cluster.embedding_bag("item", 2, "sum")
    expected = each.table.read(keys)
    assert len(expected.unique(dim=0)) == 3
    assert torch.equal(each(torch.from_numpy(ids)), expected)
    assert torch.equal(bags(torch.from_numpy(ids), torch.arange(3)), expected)
    for same in (ids, ids.tolist(), list(ids), [Decimal(each) for each in ids.tolist()]):
        assert torch.equal(each.table.read(same), expected)
    assert each.table.ids().tolist() == sorted(keys)


def test_the_largest_uint64_can_be_the_padding():
    layer = Cluster.local().embedding_bag("item", 2, "mean", padding_idx=2**64 - 1)
    ids = torch.tensor([[2**64 - 1, 5]], dtype=torch.uint64)
    assert torch.equal(layer(ids), layer.table.read([5]))


def test_threads_that_look_up_step_and_save_lose_nothing(tmp_path):
    cluster, ids = Cluster.local(2), torch.arange(100_000)
    layer = cluster.embedding("a", 4, init_std=0, optimizer="sgd", lr=1)

    def work(thread):
        for some in ids.split(2500)[thread::4]:
            rows = layer(some)
            assert not rows.any()
            (rows * some[:, None]).sum().backward()
            cluster.step()
        cluster.save(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    cluster.load(tmp_path)
    assert cluster.steps == 40
    assert torch.equal(layer.table.read(ids), -ids[:, None].expand(-1, 4).float())


def test_a_signal_handler_cannot_save_half_a_step(tmp_path, monkeypatch):
    cluster = Cluster.local()
    cluster.embedding("a", 2)(torch.arange(3)).sum().backward()
    monkeypatch.setattr(_store, "update_rows", lambda *_, **__: cluster.save(tmp_path))
    with pytest.raises(RuntimeError, match="in the middle of another call"):
        cluster.step()
    assert not (tmp_path / "manifest.json").exists()

import copy

import pytest
import torch
from support import assert_near
from torch import nn

from padless import Ragged
from padless.compat.elasticdl import Embedding
from padless.distributed import Cluster, Follower, shard_embeddings, to_local

IDS = torch.tensor([[1, 2, 0], [3, 0, 0]])


@pytest.mark.parametrize("input_dim", [None, 0, 9])
def test_it_gives_keras_uniform_rows_before_and_after_sharding(input_dim):
    layer = Embedding(500, input_dim, input_length=3)
    for _ in range(2):
        rows = layer(IDS)
        assert rows.shape == (2, 3, 500)
        assert 0.045 < rows.abs().max() <= 0.05
        assert torch.equal(rows[0, 2], rows[1, 1])
        assert layer.compute_mask(IDS) is None
        shard_embeddings(layer, Cluster.local())


@pytest.mark.parametrize("input_dim", [None, 9])
@pytest.mark.parametrize(("combiner", "two"), [("sum", 2), ("mean", 1), ("sqrtn", 2**0.5)])
def test_a_combiner_pools_each_kind_of_input(input_dim, combiner, two):
    layer = Embedding(1, input_dim, "ones", mask_zero=True, combiner=combiner)
    indices = [[1, 0, 0, 1], [0, 2, 1, 1]]
    sparse = torch.sparse_coo_tensor(indices, [3, 2, 1, -1], (2, 3), check_invariants=True)
    for _ in range(2):
        for ids in (IDS, sparse, Ragged.from_list([[1, 2], [3]])):
            assert_near(layer(ids), torch.tensor([[two], [1.0]]))
        shard_embeddings(layer, Cluster.local(2))
    assert layer.compute_mask(IDS).tolist() == [[True, True, False], [True, False, False]]


@pytest.mark.parametrize("input_dim", [None, 9])
def test_it_trains_on_a_cluster_and_comes_back(tmp_path, input_dim):
    def build():
        return nn.ModuleDict({"item": Embedding(1, input_dim, "ones", mask_zero=True)})

    cluster = Cluster.local(2)
    model = shard_embeddings(build(), cluster, optimizer="sgd", lr=0.25)
    assert (list(cluster.tables), list(model.parameters())) == (["item"], [])
    model["item"](IDS).sum().backward()
    cluster.step()
    cluster.save(tmp_path)
    Follower(fresh := build(), tmp_path).poll()
    for each in (model, to_local(copy.deepcopy(model)), fresh):
        assert each["item"](torch.arange(5))[:, 0].tolist() == [0, 0.75, 0.75, 0.75, 1]


def test_with_no_cluster_it_learns_only_if_it_has_a_size():
    bounded = Embedding(1, 4, "zeros")
    bounded(IDS).sum().backward()
    torch.optim.SGD(bounded.parameters(), lr=1).step()
    assert bounded(torch.arange(4))[:, 0].tolist() == [-3, -1, -1, -1]
    with pytest.raises(RuntimeError, match="learns only on a cluster"):
        Embedding(1)(IDS).sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Embedding(0), ValueError, "output_dim must be from 1"),
        (lambda: Embedding(2, combiner="max"), ValueError, "combiner .* 'max'"),
        (lambda: Embedding(2, None, "eye"), ValueError, "initializer .* 'eye'"),
        (lambda: Embedding(2)(IDS.to_sparse()), ValueError, "sparse input needs combiner"),
        (lambda: Embedding(2, input_length=4)(IDS), ValueError, r"is 4, .* \[2, 3\]"),
        (lambda: Embedding(2, 3)(IDS), IndexError, "id 3"),
        (lambda: shard_embeddings(Embedding(2, 3), Cluster.local())(IDS), IndexError, "id 3"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""Whole models whose tables are frozen in int8."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support import assert_near
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import padless
from padless import Ragged, columns, freeze, linear_topk
from padless.distributed import Cluster, Follower, shard_embeddings, to_local

IDS = torch.tensor([[3, 0, 7], [7, 7, 1]])
BAGS = Ragged.from_list([[3, 0], [], [7, 7, 1]])


class Recommender(nn.Module):
    def __init__(self, rows=500, width=48):
        super().__init__()
        self.items = nn.Embedding(rows, width, padding_idx=0)
        self.tags = nn.EmbeddingBag(rows, width, mode="sum", padding_idx=0)
        self.head = nn.Linear(width, rows)
        self.head.weight = self.items.weight

    def forward(self, ids):
        h = self.items(ids).mean(1) + self.tags(ids)
        return self.head(h), *linear_topk(h, self.items.weight[1:], 5)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def is_int8(model, *keys):
    state = model.state_dict()
    return all(state[f"{key}_int8"].dtype == torch.int8 and key not in state for key in keys)


@pytest.mark.filterwarnings("ignore:padless.scan runs")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_function_can_read_a_table(mode):
    table = freeze(nn.Embedding(9, 6), torch.int8).weight
    rows, x, offsets = table.clone(), torch.randn(3, 6), torch.tensor([0, 2])
    assert type(rows) is torch.Tensor and isinstance(table, nn.Parameter)
    lstm, heads = freeze(nn.LSTM(6, 6)), Ragged.from_lengths(torch.randn(4, 9, 2), [3, 1])
    uses = [
        lambda w: x @ w.T,
        lambda w: x @ w[1:].t(),
        lambda w: functional.linear(x, w.data),
        lambda w: torch.einsum("bd,vd->bv", x, w.detach()),
        lambda w: (w[IDS], w[-1], w[2, 3], w[:, 1:4], w[IDS[0], 2], w[rows[:, 0] > 0], w[None]),
        lambda w: (w.index_select(0, IDS[0]), w.index_select(1, IDS[0, :2]), w.gather(0, IDS)),
        lambda w: (w[-IDS], w[1:] + 0, w[1:] + 0, w[1:4] + 0, w[IDS[None, None]], w[IDS[0, 0]]),
        lambda w: (w[BAGS].values, w.view(-1), w.reshape(3, -1), w.unbind(), w.split(4)[1] + 0),
        lambda w: (torch.cat([w, w]), w.mean(0), w.double() + 0, w.long(), functional.normalize(w)),
        lambda w: (w.tolist(), w.numpy(), len(w), w.size(1), w.new_zeros(2), w.narrow(0, 1, 2) * 2),
        lambda w: functional.embedding(IDS, w, padding_idx=0),
        lambda w: functional.embedding_bag(IDS.flatten(), w, offsets, padding_idx=7),
        lambda w: functional.embedding_bag(IDS, w, mode="max"),
        lambda w: padless.linear_cross_entropy(x, w, IDS[0]),
        lambda w: padless.pool(Ragged.from_lengths(w[:5], [2, 3]), "max"),
        lambda w: padless.dropout_add(x, w[:3], 0.0),
        lambda w: padless.attention(heads, heads, heads, causal=True, relative_bias=w).values,
        lambda w: padless.scan(lambda h, i: (h + w[i], h), x, BAGS)[0],
        lambda w: padless.scan(lambda h, i: (h @ w[:6], h), w[:3], BAGS)[0],
        lambda w: Ragged.from_lengths(w, [4, 5]).cumsum(1).values,
        lambda w: lstm(Ragged.from_lengths(w, [4, 5]))[0].values,
        lambda w: linear_topk(w[:2], w, 3),
    ]
    for use in uses:
        with mode():
            assert_close(use(table), use(rows))


def test_a_large_table_dequantizes_to_its_stored_rows():
    frozen = freeze(nn.Embedding(9000, 33), torch.int8)
    codes, scales = frozen.state_dict().values()
    assert torch.equal(frozen.weight.clone(), codes * scales[:, None])


def test_a_table_cannot_be_edited():
    table = freeze(nn.Embedding(9, 6), torch.int8).weight
    for write in (
        table.zero_,
        table.data[1:].sqrt_,
        table.requires_grad_,
        lambda: table.__setitem__(0, 0.0),
    ):
        with pytest.raises(RuntimeError, match="A frozen int8 table cannot be written"):
            write()


def test_outputs_are_near_and_ties_are_kept():
    model = Recommender()
    frozen = freeze(model, torch.int8)
    assert frozen.head.weight is frozen.items.weight and type(model.items.weight) is nn.Parameter
    for actual, expected in zip(frozen(IDS)[:2], model(IDS), strict=False):
        assert_near(actual, expected, 0.02)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(frozen, [IDS] * 12):
            assert_close(result, frozen(IDS))
    assert is_int8(frozen.double(), "items.weight") and frozen(IDS)[0].dtype == torch.float64


@pytest.mark.parametrize("width", [48, 64])
def test_it_is_saved_in_a_quarter_of_the_bytes_and_loads_on_another_cpu(width, monkeypatch):
    model = Recommender(3000, width)
    frozen = freeze(model, torch.int8)
    expected, whole, state = frozen(IDS), saved(frozen), saved(frozen.state_dict())
    assert max(len(whole), len(state)) < 0.29 * len(saved(model.state_dict()))
    monkeypatch.setenv("PADLESS_BACKEND", "baseline")
    copies = [torch.load(io.BytesIO(whole), weights_only=False), copy.deepcopy(frozen)]
    copies += [freeze(frozen), freeze(frozen, torch.int8)]
    state = torch.load(io.BytesIO(state), weights_only=True)
    for given, assign in ((state, False), (state, True), (model.state_dict(), False)):
        copies.append(freeze(Recommender(3000, width), torch.int8))
        copies[-1].load_state_dict(given, assign=assign)
    frozen.load_state_dict(Recommender(3000, width).state_dict())
    for each in copies:
        assert is_int8(each, "items.weight", "tags.weight", "head.weight")
        assert_close(each(IDS), expected)


def test_the_stored_layout_and_safetensors(tmp_path):
    layer = nn.Embedding.from_pretrained(torch.tensor([[1.0, -127.0], [0.0, 0.0], [254.0, 7.2]]))
    state = safetensors.torch.load(safetensors.torch.save(freeze(layer, torch.int8).state_dict()))
    assert {key: value.tolist() for key, value in state.items()} == {
        "weight_int8": [[1, -127], [0, 0], [127, 4]],
        "weight_scale": [1.0, 0.0, 2.0],
    }
    first, second = (freeze(Recommender(), torch.int8) for _ in range(2))
    safetensors.torch.save_model(first, tmp_path / "tied.safetensors")
    safetensors.torch.load_model(second, tmp_path / "tied.safetensors")
    assert_close(second(IDS), first(IDS))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    frozen = freeze(nn.Embedding(9, 6), torch.int8)
    rows, state = frozen.weight.clone(), freeze(nn.Embedding(9, 6), torch.int8).state_dict()
    for change, message in (
        ({"weight_scale": -state["weight_scale"]}, "finite and not negative"),
        ({"weight_int8": state["weight_int8"][:8]}, r"must be .*\[9, 6\].* got .*\[8, 6\]"),
        ({"weight_int8": state["weight_int8"].float()}, "got .*float32"),
        ({"weight_scale": None}, 'Missing key.*"weight_scale"'),
    ):
        with pytest.raises(RuntimeError, match=message):
            frozen.load_state_dict(state | change)
    assert torch.equal(frozen.weight, rows)
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        nn.Embedding(9, 6).load_state_dict(state)


def test_a_table_that_is_not_finite_is_refused():
    model = Recommender()
    model.tags.weight.detach()[77, 3] = torch.nan
    with pytest.raises(ValueError, match=r"finite weights, but tags.weight holds nan in row 77"):
        freeze(model, torch.int8)


@pytest.mark.parametrize("dtype", [None, torch.int8])
@pytest.mark.parametrize("order", [1.0, 2.0])
def test_max_norm_scales_what_is_read_and_leaves_the_table(dtype, order):
    options = {"max_norm": 1.0, "norm_type": order, "padding_idx": 7}
    for layer in (
        padless.nn.Embedding(9, 16, **options),
        padless.nn.EmbeddingBag(9, 16, **options),
    ):
        frozen = freeze(layer, dtype)
        before = frozen.weight.clone()
        assert_near(frozen(IDS), layer(IDS), 0.02 if dtype else None)
        assert_near(frozen(BAGS)[2], layer(BAGS)[2], 0.02 if dtype else None)
        assert torch.equal(frozen.weight, before)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


class Direct(nn.Embedding):
    def forward(self, ids):
        return functional.embedding(ids, self.weight, max_norm=self.max_norm)


class Merging(nn.Embedding):
    def train(self, mode=True):
        self.weight.detach().add_(self.training - mode)
        return super().train(mode)


@pytest.mark.filterwarnings("ignore:accelerate")
@pytest.mark.parametrize("kind", [Scaled, Direct, Merging, parametrizations.weight_norm])
def test_layers_with_code_of_their_own(kind):
    layer = kind(9, 16, max_norm=3.0) if isinstance(kind, type) else kind(nn.Embedding(9, 16))
    frozen = torch.load(io.BytesIO(saved(freeze(layer, torch.int8))), weights_only=False)
    assert is_int8(frozen, "weight")
    assert_near(frozen(IDS), layer.eval()(IDS), 0.02)


@pytest.mark.usefixtures("cpu_kernels")
def test_other_large_matrices_are_scanned_in_int8():
    def scans_int8(weight):
        table = freeze(nn.Embedding.from_pretrained(weight), torch.int8).weight
        return torch.equal(linear_topk(x, weight, 3)[0], linear_topk(x, table, 3)[0])

    model, x = nn.Linear(64, 1100), torch.randn(2, 64)
    model.register_buffer("items", torch.randn(1100, 64))
    first = freeze(model, torch.int8)
    assert torch.equal(first(x), model(x))
    for frozen in (
        first,
        copy.deepcopy(first),
        torch.load(io.BytesIO(saved(first)), weights_only=False),
    ):
        assert all(map(scans_int8, (frozen.weight, frozen.weight.detach()[7:], frozen.items)))
        frozen.load_state_dict(nn.Linear(64, 1100).state_dict(), strict=False)
        assert scans_int8(frozen.weight)
    assert not scans_int8(freeze(model).weight) and not scans_int8(model.weight.detach())
    assert not scans_int8(first.weight.view(-1)[1:-63].view(-1, 64))


def test_feature_columns():
    a, b, c = (columns.categorical_column_with_identity(key, 9) for key in "abc")
    layer = columns.DenseFeatures(
        [*columns.shared_embeddings([a, b], 12), columns.embedding_column(c, 64, max_norm=0.5)]
    )
    batch, frozen = dict.fromkeys("abc", BAGS), freeze(layer, torch.int8)
    assert is_int8(frozen, "state.c_embedding.embedding_weights")
    assert_near(frozen(batch), layer(batch), 0.02)
    for parameter in layer.parameters():
        parameter.detach().normal_()
    frozen.load_state_dict(freeze(layer, torch.int8).state_dict())
    assert_near(
        torch.load(io.BytesIO(saved(frozen)), weights_only=False)(batch), layer(batch), 0.02
    )


def test_sharded_tables_and_following_their_checkpoints(tmp_path):
    cluster = Cluster.local(shards=2)
    model = shard_embeddings(nn.ModuleDict({"fixed": nn.Embedding(9, 8)}), cluster, min_rows=1)
    model["grows"] = cluster.embedding_bag("grows", 8)
    model["grows"].table.write([7, 3], torch.randn(2, 8))

    def assert_current(frozen):
        assert is_int8(frozen, "fixed.weight", "grows.table.weight")
        for name, layer in model.eval().items():
            assert_near(frozen[name](IDS), layer(IDS), 0.02)

    assert_current(frozen := freeze(model, torch.int8))
    earlier, follower = (
        freeze(to_local(copy.deepcopy(model)), torch.int8),
        Follower(frozen, tmp_path),
    )
    for ids in ([1], [0, 7], [3]):
        for layer in model.values():
            layer.table.write(ids, torch.randn(len(ids), 8))
        cluster.save(tmp_path, delta=True)
        assert follower.poll()
        assert_current(frozen)
    earlier.load_state_dict(frozen.state_dict())
    assert_current(earlier)


@pytest.mark.parametrize("how", ["reference", "compile", "export"])
def test_it_runs_without_the_kernels(how, monkeypatch):
    frozen = freeze(Recommender(), torch.int8)
    expected = frozen(IDS)
    if how == "reference":
        monkeypatch.setenv("PADLESS_BACKEND", how)
    elif how == "compile":
        frozen = torch.compile(frozen, backend="aot_eager", fullgraph=True)
    else:
        torch.export.save(torch.export.export(frozen, (IDS,)), file := io.BytesIO())
        frozen = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(frozen(IDS), expected)
    with pytest.raises(IndexError, match="id -1 at position 1 is out of range"):
        frozen(IDS - 1)

"""When a lookup is left to torch, and the `torch` back end as it runs on another device."""

import sys

import pytest
import torch
from bags import MODES, WEIGHTED, bag_by_bag, bags_of, exact, five_rows, random_bags
from support import INTERPRETED, KERNELS, assert_near
from torch.autograd import grad, gradgradcheck

import padless
from padless import embedding, embedding_bag, embedding_bags, optim, pool
from padless.ops.segments import _checks
from padless.ops.tables import _bounds, _direct

OURS = "TableLookupBackward"
IDS = torch.tensor([1, 4, 4])


def node_of(out):
    return type(out.grad_fn).__name__


@pytest.fixture
def on_torch(monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "torch")


@pytest.fixture
def late_checks(on_torch, monkeypatch):
    """Has the CPU stand in for a GPU. These are the checks that a later call would run."""
    checks, on_device = [], _bounds.on_device
    for name, module in list(sys.modules.items()):
        if name.startswith("padless.") and vars(module).get("on_device") is on_device:
            monkeypatch.setattr(module, "on_device", lambda tensor: True)
    for module in (_bounds, _checks):
        monkeypatch.setattr(module, "check_contents", lambda *check: checks.append(check))
    return checks


def run_checks(checks):
    for check, *args in checks:
        check(*args)


def test_the_cpu_kernels_leave_few_dense_ids_to_torch(monkeypatch):
    monkeypatch.delenv("PADLESS_BACKEND", raising=False)
    table, many = five_rows(), torch.ones(_direct._MOST_IDS + 1, dtype=torch.int64)
    assert node_of(embedding(IDS, table)) == "EmbeddingBackward0"
    assert node_of(embedding(many, table)) == OURS
    assert node_of(embedding(IDS, table, sparse=True)) == OURS
    assert node_of(embedding(IDS, five_rows(dtype=torch.bfloat16))) == OURS


@pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler")
@pytest.mark.parametrize(
    ("forced", "sparse", "ours"), [(False, False, False), (True, False, True), (False, True, True)]
)
def test_a_card_leaves_a_plain_embedding_to_torch(forced, sparse, ours):
    pytest.importorskip("triton")
    from offline import CARDS, pretend

    layer, ids = padless.nn.Embedding(5, 4, sparse=sparse), IDS.repeat(2000)
    with pretend(CARDS["sm_86"], forced=forced) as launches:
        out = layer(ids)
    assert [launch.name for launch in launches] == ["_gather_rows"] * ours
    assert ours or torch.equal(out, layer.weight[ids])


def test_plain_calls_are_torchs_own(on_torch):
    table, bags = five_rows(), bags_of([[0, 1], [4]])
    assert node_of(embedding(IDS.repeat(2000), table)) == "EmbeddingBackward0"
    for options in ({}, {"padding_idx": 1}, {"mode": "sum", "weights": torch.ones(3)}):
        assert node_of(embedding_bag(bags, table, **options)) == "EmbeddingBagBackward0"
    for options in ({"mode": "max"}, {"sparse": True}, {"max_norm": 1}, {"weights": torch.ones(3)}):
        assert node_of(embedding_bag(bags, table, **options)) == OURS


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_torchs_bags_have_second_derivatives(on_torch, mode):
    bags = bags_of([[0, 1, 1], [], [2, 0]])

    def pooled(table):
        weights = table[bags.values, 0] if mode == "sum" else None
        return embedding_bag(bags, table, mode, weights=weights, padding_idx=2).exp()

    table = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(pooled, table, fast_mode=True)
    assert_near(
        *(grad(pooled(table).sum(), table, create_graph=again)[0] for again in (True, False))
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("lengths", [[3, 0, 600, 1, 256], [0, 0], []], ids=str)
def test_on_a_device_bags_match_a_loop(late_checks, mode, plain, lengths):
    ids, table = random_bags(lengths, 9), torch.randn(9, 3, requires_grad=True)
    weights = torch.rand(sum(lengths)) + 0.5 if mode in WEIGHTED and not plain else None
    padding, max_norm = (None, None) if plain else (2, 1.5)
    actual = embedding_bag(
        ids, table, mode, weights=weights, padding_idx=padding, max_norm=max_norm
    )
    table64, upstream = exact(table), torch.randn_like(actual)
    weights64 = None if weights is None else weights.double()
    expected = bag_by_bag(ids, table64, mode, weights64, padding, max_norm)
    assert_near(actual, expected)
    assert_near(grad(actual, table, upstream)[0], grad(expected, table64, upstream.double())[0])
    run_checks(late_checks)


CALLS = {
    "each": lambda ids, table: embedding(ids, table).values,
    "each, sparse": lambda ids, table: embedding(ids, table, sparse=True).values,
    "bags": embedding_bag,
    "several": lambda ids, table: embedding_bags([ids] * 3, [table] * 3, ["max", "last", "sqrtn"]),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("bad", [-1, 5, 2**40])
@pytest.mark.parametrize("copied", [0, _bounds._MOST_COPIED])
def test_on_a_device_a_bad_id_reaches_no_kernel_and_is_raised_later(
    late_checks, monkeypatch, call, bad, copied
):
    monkeypatch.setattr(_bounds, "_MOST_COPIED", copied)
    table = five_rows()
    CALLS[call](bags_of([[0], [1, bad]]), table).sum().backward()
    with pytest.raises(IndexError, match=f"id {bad} at position 2 .* 5 rows"):
        run_checks(late_checks)


@pytest.mark.parametrize(("position", "value"), [(0, 1), (1, 9), (1, -1), (2, 0), (3, 2), (3, 9)])
def test_on_a_device_bad_offsets_reach_no_kernel_and_are_raised_later(late_checks, position, value):
    ids, table = bags_of([[0], [1, 2], [3]]), five_rows()
    ids.offsets[position] = value
    pooled = pool(ids.with_values(table[ids.values]), "mean")
    for out in (CALLS["bags"](ids, table), CALLS["several"](ids, table), pooled):
        grad(out.sum(), table)
    with pytest.raises(ValueError, match="offsets must"):
        run_checks(late_checks)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.Adagrad, {"lr_decay": 0.1}),
        (optim.RowwiseAdagrad, {}),
        (optim.Adam, {"amsgrad": True}),
        (optim.AdamW, {}),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_updates_match_the_reference(monkeypatch, kind, options, dtype, sparse, fused):
    from padless.ops.tables._torch import updates

    if not fused:
        usual = updates._options
        monkeypatch.setattr(updates, "_options", lambda step, batch, *_: usual(step, batch))
    start, upstream, tables = torch.randn(5, 3, dtype=dtype), torch.randn(3, 3, dtype=dtype), []
    for name in ("torch", "reference"):
        monkeypatch.setenv("PADLESS_BACKEND", name)
        tables.append(table := start.clone().requires_grad_())
        optimizer = kind([table], lr=0.1, weight_decay=0.1, maximize=True, **options)
        torch.nn.functional.embedding(IDS, table, sparse=sparse).backward(upstream)
        for _ in range(3):
            optimizer.step()
    assert_near(*tables)


# On the torch back end a plain sum has torch's rounding.
@pytest.mark.parametrize("backend", KERNELS, indirect=True, ids=lambda backend: backend.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_short_bags_of_every_width_are_summed_exactly(backend, dtype):
    lengths = [*torch.randint(4, (60,)).tolist(), 257, 1, 2]
    ids = random_bags(lengths, 9, backend.device)
    rows = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    for width in [5, 36] if INTERPRETED else range(1, 280, 5):
        table = torch.randint(-3, 4, (9, width)).float()
        expected = torch.zeros(len(lengths), width).index_add(0, rows, table[ids.values.cpu()])
        actual = embedding_bag(ids, table.to(backend.device, dtype), "sum")
        assert torch.equal(actual.cpu(), expected.to(dtype)), width


@pytest.mark.parametrize("bad", [-1, 9, 2**62, -(2**63)])
@pytest.mark.parametrize("position", [0, 100, 299])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_bad_id_among_short_bags_is_named(cpu_kernels, mode, position, bad):
    ids = random_bags([2] * 150, 9)
    ids.values[position] = bad
    with pytest.raises(IndexError, match=f"id {bad} at position {position} "):
        embedding_bag(ids, torch.ones(9, 32), mode)


def test_one_table_on_the_cpu_skips_the_op(cpu_kernels, monkeypatch):
    monkeypatch.setattr("padless.ops.embedding.run", None)
    table, weights = five_rows(), torch.ones(2, 2, requires_grad=True)
    embedding_bag(torch.tensor([[0, 1], [1, 4]]).T, table, "sum", weights=weights).sum().backward()
    embedding(IDS, table, sparse=True).sum().backward()
    assert table.grad.flatten().tolist() == [1, 3, 0, 0, 3]
    assert weights.grad.tolist() == [[1, 10], [10, 10000]]

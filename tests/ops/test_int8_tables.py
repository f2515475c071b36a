"""Lookups and top-k on a table frozen in int8 give what they do on its dequantized rows."""

import pytest
import torch
from bags import MODES, WEIGHTED, bag_by_bag, bags_of, random_bags
from support import also_on_torch, assert_near, raises_soon
from torch import nn
from torch.testing import assert_close

import padless
from padless import Ragged, freeze, linear_topk
from padless._backend import CPU_BUILDS, native


def frozen_table(values):
    """A table in int8, and its rows in float64."""
    table = freeze(nn.Embedding.from_pretrained(values), torch.int8).weight
    return table, table.double().clone().cpu()


def random_table(rows, width, device="cpu"):
    return frozen_table((torch.randn(rows, width) * torch.rand(rows, 1)).to(device))


@pytest.fixture(params=[True, False], ids=["dot products", "multiply-add"])
def products(request, backend):
    """Runs a test with the CPU's dot product instructions, if it has them, and without."""
    switch = native().use_int8_dot_product if backend.name in CPU_BUILDS else lambda _: False
    if switch(request.param) != request.param:
        pytest.skip("no dot product instructions")
    yield
    switch(True)


def test_each_row_is_within_half_a_step_of_its_own_scale():
    values = torch.randn(6, 19) * torch.tensor([1, 0, 1e-30, 1e30, 1e-3, 1e-44])[:, None]
    table, rows = frozen_table(values)
    steps = values.double().abs().amax(1, keepdim=True) / 127
    assert ((rows - values).abs() <= steps * 0.5001 + 1e-43).all()
    assert table.shape == values.shape and table.dtype == torch.float32


# Under a vector, with a tail, several tiles; and both with and without scales among the codes.
@also_on_torch
@pytest.mark.parametrize("width", [1, 3, 6, 16, 19, 64, 77, 128, 150])
def test_every_mode_and_option(backend, width):
    table, rows = random_table(40, width, backend.device)
    for at, mode in enumerate(MODES):
        kind = torch.int32 if (at + width) % 3 == 0 else torch.int64
        ids = random_bags([0, 1, 300, 5, 0, 33, 2], 40, backend.device, kind)
        weights = torch.rand(341) + 0.1 if mode in WEIGHTED else None
        for options in (
            {},
            {"padding_idx": -3, "weights": weights},
            {"padding_idx": int(ids.values[0]), "max_norm": 0.5, "weights": weights},
        ):
            on = {"weights": options["weights"].to(backend.device)} if options and at < 3 else {}
            wide = {"weights": weights.double()} if on else {}
            actual = padless.embedding_bag(ids, table, mode, **options | on)
            assert_near(actual, bag_by_bag(ids.to("cpu"), rows, mode, **options | wide))
    grid = ids.values[:340].view(20, 17)
    assert_near(padless.embedding(grid, table, padding_idx=3), rows[grid.cpu()])
    assert_near(padless.embedding(grid.T.short(), table), rows[grid.T.cpu()])
    assert_near(padless.embedding_bag(grid, table), rows[grid.cpu()].mean(1))


@also_on_torch
def test_several_tables_slices_and_threads(backend):
    (a, rows_a), (b, rows_b) = (random_table(99, width, backend.device) for width in (64, 10))
    ids = random_bags([20, 0, 70] * 40, 40, backend.device)
    plain = rows_b.float().to(backend.device)
    parts = [padless.embedding_bag(ids.to("cpu"), rows) for rows in (rows_a, rows_b[5::2], rows_a)]
    results = []
    for threads, middle in ((1, b), (3, b), (3, plain)):
        torch.set_num_threads(threads)
        results.append(padless.embedding_bags([ids] * 3, [a, middle[5::2], a]))
        assert_near(results[-1], torch.cat(parts, 1))
    assert torch.equal(results[0], results[1])


@also_on_torch
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_results_have_the_tables_dtype(backend, dtype):
    table, rows = frozen_table(torch.randn(30, 20, dtype=dtype, device=backend.device))
    ids, x = random_bags([3, 0, 9], 30, backend.device), table[:3].clone()
    tolerance = 1e-6 if dtype is torch.float64 else None
    pooled, (scores, _) = padless.embedding_bag(ids, table), linear_topk(x, table, 4)
    assert pooled.dtype == scores.dtype == padless.embedding(ids, table).dtype == dtype
    assert_near(pooled, bag_by_bag(ids.to("cpu"), rows, "mean"), tolerance)
    assert_near(scores, (x.cpu().double() @ rows.T).topk(4).values, tolerance)


@also_on_torch
@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_bad_ids_get_the_errors_of_a_float_table(backend, bad):
    table, ids = random_table(5, 8, backend.device)[0], bags_of([[1], [2, bad]], backend.device)
    message = f"id {bad} at position 2 is out of range for a table of 5 rows"
    for mode in ("sum", "max", "first"):
        with raises_soon(IndexError, f"embedding_bag: {message}"):
            padless.embedding_bag(ids, table, mode)
    with raises_soon(IndexError, f"embedding: {message}"):
        padless.embedding(ids.values, table)
    with raises_soon(IndexError, f"embedding_bags, lookup 1: {message}"):
        padless.embedding_bags([bags_of([[], []], backend.device), ids], [table, table])
    with raises_soon(IndexError, f"id {bad} at position 1 of row 1 of exclude"):
        linear_topk(table[:2].clone(), table, 1, exclude=ids)


def test_bad_offsets_and_weights():
    bag = freeze(nn.EmbeddingBag(5, 8, mode="sum"), torch.int8)
    ids = torch.tensor([1, 2, 3, 4])
    for offsets, message in (([0, 3, 2], "not decrease"), ([1], "start at 0"), ([0, 9], "not dec")):
        with pytest.raises(ValueError, match=f"EmbeddingBag: offsets must {message}"):
            bag(ids, torch.tensor(offsets))
    with pytest.raises(ValueError, match=r"weights must have shape \[2, 2\]"):
        bag(ids.view(2, 2), per_sample_weights=torch.ones(4))
    with pytest.raises(ValueError, match="weights need mode 'sum', 'mean' or 'sqrtn'"):
        padless.embedding_bag(ids.view(2, 2), bag.weight, "max", weights=torch.ones(2, 2))
    with pytest.raises(ValueError, match="one-dimensional input needs offsets"):
        bag(ids)


def test_weights_and_queries_get_their_gradients():
    (table, rows), ids = random_table(30, 12), random_bags([3, 0, 9], 30)
    weights, x = torch.rand(12, requires_grad=True), torch.randn(2, 12, requires_grad=True)

    def gradients(table):
        pooled, scores = (
            padless.embedding_bag(ids, table, weights=weights),
            linear_topk(x, table, 3),
        )
        return torch.autograd.grad(pooled.square().sum() + scores[0].sum(), [weights, x])

    assert_close(gradients(table), gradients(rows.float()))


def assert_best(x, table, rows, k, bias=None, exclude=None):
    """The scores are the best there are, and are those of their ids."""
    scores, ids = linear_topk(x, table, k, bias, exclude=exclude)
    every = x.cpu().double() @ rows.T + (0 if bias is None else bias.cpu())
    if exclude is not None:
        every[exclude.row_ids().values.cpu(), exclude.values.cpu()] = -torch.inf
    for found in (scores.cpu().double(), every.gather(1, ids.cpu())):
        error = (found - every.topk(k).values).abs()
        assert (error <= 1e-5 * every.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)).all()


@also_on_torch
@pytest.mark.parametrize("width", [1, 7, 16, 50, 64, 100, 300])
def test_top_k_is_exact_for_the_dequantized_rows(backend, products, width):
    table, rows = random_table(1501, width, backend.device)
    for queries, k, threads in ((1, 10, 2), (2, 1, 1), (9, 200, 3), (17, 5, 1), (150, 10, 2)):
        torch.set_num_threads(threads)
        x = torch.randn(queries, width, device=backend.device)
        assert_best(x, table, rows, k)
        seen, bias = random_bags([40] * queries, 1500, backend.device), x.new_empty(1500).normal_()
        assert_best(x, table[1:], rows[1:], k, bias, seen)


def test_top_k_with_queries_that_int8_would_ruin(backend, products):
    """One huge feature hides the rest; and constant rows and queries make the largest sums."""
    values = torch.randn(700, 48)
    values[:, 0] = 0
    values[600:610], values[610:620] = 5 + torch.rand(10, 1), -5 - torch.rand(10, 1)
    table, rows = frozen_table(values.to(backend.device))
    x = torch.randn(8, 48)
    x[0, 0], x[1], x[2], x[3], x[4, ::4] = 1e4, 1, -1, x[3].sign(), 300
    x[5], x[6] = x[5] * 1e-33, x[6] * 1e32
    assert_best(x.to(backend.device), table, rows, 30)
    assert_best(x.to(backend.device), table[:600], rows[:600], 30)


def test_top_k_when_rounding_errs_the_way_of_the_best_row(backend, products):
    """That row scores 0 in integers, and wins by exactly what the bound allows for."""
    signs = torch.randn(32).sign()
    x = torch.cat([torch.tensor([124.0]), torch.zeros(15), 0.49 * signs]).expand(2, 48)
    values = torch.zeros(300, 48)
    values[:, 0], values[299] = 0.99 * 0.49 * 32 / 124, torch.cat([torch.zeros(16), signs])
    table, _ = frozen_table(values.to(backend.device))
    assert linear_topk(x.to(backend.device), table, 1)[1].tolist() == [[299], [299]]


@pytest.mark.parametrize("queries", [1, 3])
def test_top_k_ties_zeros_and_nan(backend, products, queries):
    table, _ = frozen_table(torch.randn(1, 20, device=backend.device).expand(250, 20))
    for value, score in ((0.5, None), (0.0, 0.0), (torch.nan, torch.nan)):
        scores, ids = linear_topk(table.new_full((queries, 20), value), table, 252)
        assert ids.tolist() == [[*range(250), -1, -1]] * queries
        expected = scores[0, 0].item() if score is None else score
        assert_close(scores[:, :250], torch.full_like(scores[:, :250], expected), equal_nan=True)


@pytest.mark.large
def test_recall_on_a_normal_table():
    values, x = torch.randn(30_000, 64), torch.randn(300, 64)
    exact, found = (linear_topk(x, table, 10)[1] for table in (values, frozen_table(values)[0]))
    assert (exact[:, :, None] == found[:, None]).any(2).float().mean() >= 0.98


def test_a_table_with_no_rows_or_no_columns():
    empty = Ragged.from_lengths(torch.zeros(0, dtype=torch.int64), [0, 0])
    for shape in ((0, 4), (3, 0)):
        table, _ = frozen_table(torch.zeros(shape))
        assert torch.equal(padless.embedding_bag(empty, table), torch.zeros(2, shape[1]))
        assert linear_topk(torch.ones(2, shape[1]), table, 1)[1].tolist() == [[-(not shape[0])]] * 2

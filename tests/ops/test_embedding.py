import pytest
import torch
from bags import (
    MODES,
    WEIGHTED,
    bag_by_bag,
    bag_lengths,
    bags_of,
    dtypes,
    exact,
    five_rows,
    random_bags,
    widths,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INTERPRETED, also_on_torch, assert_near, raises_soon, strided, thread_counts
from torch.autograd import grad, gradgradcheck
from torch.nn import functional

from padless import Ragged, embedding, embedding_bag, embedding_bags, pool
from padless.ops.tables import sum_by_id

id_types = st.sampled_from([torch.int64, torch.int32])
paddings = st.sampled_from([None, 0, -1])
THREADS = (1,) if INTERPRETED else (1, 2, 3, 4)
row_counts = st.sampled_from([2, 9, 5000])


def assert_each_row_once(gradient):
    rows = gradient._indices()[0]
    assert (rows[1:] > rows[:-1]).all()


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=20)
@given(bag_lengths, row_counts, widths, dtypes, paddings, st.data())
def test_bags_and_gradients_match_a_loop(backend, mode, lengths, rows, width, dtype, padding, data):
    torch.manual_seed(0)
    torch.set_num_threads(data.draw(thread_counts))
    weighted = mode in WEIGHTED and data.draw(st.booleans())
    sparse = data.draw(st.booleans())
    # In one dimension the gradient of a shortened row is nothing but rounding error.
    max_norm = data.draw(st.sampled_from([None, width**0.5 - 0.01])) if width > 1 else None
    ids = random_bags(lengths, rows, backend.device, data.draw(id_types))
    table = torch.randn(rows, width, dtype=dtype, device=backend.device, requires_grad=True)
    weights = (torch.rand(sum(lengths), device=backend.device) + 0.5).requires_grad_()
    upstream = torch.randn(len(lengths), width, dtype=dtype, device=backend.device)

    actual = embedding_bag(
        ids.with_values(strided(ids.values)),
        table if sparse else strided(table),
        mode,
        weights=ids.with_values(strided(weights)) if weighted else None,
        padding_idx=padding,
        max_norm=max_norm,
        sparse=sparse,
    )
    table64, weights64 = exact(table), exact(weights)
    expected = bag_by_bag(ids, table64, mode, weights64 if weighted else None, padding, max_norm)

    assert actual.dtype == dtype
    assert_near(actual, expected)
    found = grad(actual, [table, weights][: 1 + weighted], strided(upstream))
    wanted = grad(expected, [table64, weights64][: 1 + weighted], upstream.cpu().double())
    assert found[0].is_sparse == sparse
    assert_near(found[0].to_dense(), wanted[0])
    if sparse:
        assert_each_row_once(found[0])
    if weighted:  # in a bag of one, the terms of a weight's gradient cancel to nothing
        torch.testing.assert_close(found[1].cpu().double(), wanted[1], rtol=1e-5, atol=1e-4)


@given(bag_lengths, row_counts, widths, dtypes, id_types, paddings, st.booleans())
def test_embedding_matches_torch(backend, lengths, rows, width, dtype, id_type, padding, sparse):
    torch.manual_seed(0)
    ids = random_bags(lengths, rows, backend.device, id_type)
    table = torch.randn(rows, width, dtype=dtype, device=backend.device, requires_grad=True)
    upstream = torch.randn(sum(lengths), width, dtype=dtype, device=backend.device)

    actual = embedding(ids, table, padding_idx=padding, sparse=sparse)
    table64 = exact(table)
    expected = functional.embedding(ids.values.cpu(), table64, padding)

    assert actual.lengths.tolist() == lengths
    assert torch.equal(actual.values.cpu().double(), expected)
    found = grad(actual.values, table, upstream)[0]
    assert_near(found.to_dense(), grad(expected, table64, upstream.cpu().double())[0])
    if sparse:
        assert_each_row_once(found)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("lengths", [[3, 0, 1], [1, 6, 0, 4] * 800], ids=["few", "many"])
def test_many_tables_match_separate_lookups_on_any_thread_count(backend, lengths, sparse):
    shapes = [(50, 3), (70_000, 16), (9, 20)]
    tables = [torch.randn(shape, device=backend.device, requires_grad=True) for shape in shapes]
    which = [0, 1, 2, 1, 1, 0]
    modes = ["sum", "mean", "max", "last", "min", "sqrtn"]
    ids = [random_bags(lengths, shapes[t][0], backend.device) for t in which]
    options = {
        "weights": [torch.rand(sum(lengths), device=backend.device), *[None] * 5],
        "padding_idx": [None, 3, -1, None, None, 0],
        "max_norm": [None, 4.0, None, None, 3.0, None],
    }
    tables64 = [table.detach().double().requires_grad_() for table in tables]
    parts = [
        embedding_bag(ids[i], tables64[t], modes[i], **{k: v[i] for k, v in options.items()})
        for i, t in enumerate(which)
    ]
    expected = torch.cat(parts, dim=1)
    upstream = torch.randn_like(expected)
    wanted = [expected, *grad(expected, tables64, upstream)]

    for threads in THREADS:
        torch.set_num_threads(threads)
        actual = embedding_bags(ids, [tables[t] for t in which], modes, **options, sparse=sparse)
        gradients = grad(actual, tables, upstream.float())
        for ours, theirs in zip([actual, *gradients], wanted, strict=True):
            assert_near(ours.to_dense(), theirs)
        if sparse:
            assert_each_row_once(gradients[1])


def test_one_large_table_gives_the_same_bits_on_any_thread_count(backend):
    ids = random_bags([40, 0, 2] * 1000, 5_000_000, backend.device)
    table = torch.randn(5_000_000, 1, device=backend.device, requires_grad=True)
    upstream = torch.randn(3000, 1, device=backend.device)
    expected = functional.embedding_bag(ids.values, table, ids.offsets[:-1], sparse=True)
    wanted = grad(expected, table, upstream)[0].coalesce()
    results = []
    for threads in THREADS:
        torch.set_num_threads(threads)
        results.append(grad(embedding_bag(ids, table, sparse=True), table, upstream)[0])
        assert torch.equal(results[-1]._indices(), wanted.indices())
        assert_near(results[-1]._values(), wanted.values())
        assert backend.device != "cpu" or torch.equal(results[-1]._values(), results[0]._values())


@pytest.mark.parametrize("mode", MODES)
def test_empty_bags_give_zeros(backend, mode):
    table = five_rows(backend.device)
    assert embedding_bag(bags_of([[], [1]], backend.device), table, mode).tolist() == [[0], [10]]
    out = embedding_bag(bags_of([[], []], backend.device), table, mode)
    assert out.tolist() == [[0], [0]]
    assert not grad(out.sum(), table)[0].any()


@pytest.mark.parametrize(("mode", "expected"), [("mean", 7.75), ("sqrtn", 9.803)])
def test_weights_set_the_divisor(backend, mode, expected):
    ids, table = bags_of([[0, 1], [2, 3]], backend.device), five_rows(backend.device)
    weights = torch.tensor([1.0, 3.0, 0.0, 0.0], device=backend.device, requires_grad=True)
    out = embedding_bag(ids, table, mode, weights=weights)
    assert out.flatten().tolist() == pytest.approx([expected, 0], abs=1e-3)
    table_grad, weights_grad = grad(out.sum(), [table, weights])
    assert table_grad[2:].tolist() == [[0]] * 3
    assert weights_grad[2:].tolist() == [0, 0]


@pytest.mark.parametrize("mode", MODES)
def test_padding_has_no_effect_whatever_it_holds(backend, mode):
    table = torch.tensor([[torch.nan], [2.0]], device=backend.device, requires_grad=True)
    weights = torch.tensor([torch.nan, 1, torch.nan, 1], device=backend.device)
    out = embedding_bag(
        bags_of([[0, 1, 0], [0]], backend.device),
        table,
        mode,
        weights=weights if mode in WEIGHTED else None,
        padding_idx=0,
        sparse=True,
    )
    assert out.tolist() == [[2], [0]]
    gradient = grad(out.sum(), table)[0]
    assert (gradient._indices().tolist(), gradient._values().tolist()) == ([[1]], [[1]])


@also_on_torch
def test_the_weight_of_padding_does_not_reach_a_dense_gradient(backend):
    table = torch.tensor([[torch.nan], [2.0]], device=backend.device, requires_grad=True)
    weights = torch.tensor([torch.nan, 3], device=backend.device, requires_grad=True)
    ids = bags_of([[0, 1]], backend.device)
    out = embedding_bag(ids, table, "sum", weights=weights, padding_idx=0)
    assert out.tolist() == [[6]]
    assert [each.tolist() for each in grad(out.sum(), (table, weights))] == [[[0], [3]], [0, 2]]


def test_max_norm_leaves_the_table_alone(backend):
    table = torch.tensor([[3.0, 4.0], [0.0, 0.0]], device=backend.device)
    ids = bags_of([[0], [1]], backend.device)
    assert_near(embedding_bag(ids, table, max_norm=1), table / 5)
    assert embedding_bag(ids, table, max_norm=0).tolist() == [[0, 0], [0, 0]]
    assert table.tolist() == [[3, 4], [0, 0]]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("function", [embedding, embedding_bag])
def test_a_bfloat16_gradient_is_summed_in_float32(backend, function, sparse):
    table = five_rows(backend.device, torch.bfloat16)
    ids = torch.ones(1000, 1, dtype=torch.int64, device=backend.device)
    function(ids, table, sparse=sparse).sum().backward()
    assert table.grad.to_dense().flatten().tolist() == [0, 1000, 0, 0, 0]


def test_two_levels_give_a_bag_at_each_step(backend):
    table = five_rows(backend.device)
    ids = Ragged.from_lengths(bags_of([[0, 1], [], [2]], backend.device), [2, 0, 1])
    assert embedding_bag(ids, table, "sum").tolist() == [[[11], [0]], [], [[100]]]
    assert embedding_bags([ids, ids], [table, table], ["min", "max"]).tolist()[0] == [
        [1, 10],
        [0, 0],
    ]
    assert embedding(ids, table).tolist() == [[[[1], [10]], []], [], [[[100]]]]


@pytest.mark.parametrize("bad", [7, 5, -1, 2**40])
@pytest.mark.parametrize("function", [embedding, embedding_bag])
def test_an_id_out_of_range_is_named(backend, function, bad):
    table, ids = five_rows(backend.device), bags_of([[0, bad]], backend.device)
    with raises_soon(IndexError, match=f"id {bad} at position 1 .* 5 rows"):
        function(ids, table).tolist()
    assert ids.tolist() == [[0, bad]]
    assert torch.equal(table, five_rows(backend.device))
    assert embedding_bag(bags_of([[1]], backend.device), table).tolist() == [[10]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [-(2**63), -1, 2**40, 2**63 - 1])
def test_bad_input_is_caught_whichever_thread_meets_it(backend, mode, bad):
    torch.set_num_threads(3)
    table, ids = five_rows(backend.device), random_bags([2] * 4000, 5, backend.device)
    ids.values[7001] = bad
    with raises_soon(IndexError, match=f"id {bad} at position 7001"):
        embedding_bag(ids, table, mode, max_norm=1).tolist()
    ids.values[7001] = 0
    ids.offsets[1000:3000] = bad
    with raises_soon(ValueError, match="offsets must not decrease"):
        embedding_bag(ids, table, mode).tolist()


@pytest.mark.parametrize(("position", "value"), [(0, 1), (1, 9), (1, -1), (2, 2), (2, 4)])
def test_offsets_changed_in_place_are_caught(backend, position, value):
    ids = bags_of([[0, 1], [2]], backend.device)
    ids.offsets[position] = value
    with raises_soon(ValueError, match=r"offsets must .* position"):
        embedding_bag(ids, five_rows(backend.device)).tolist()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_second_derivatives_and_torch_func(mode, max_norm):
    ids = bags_of([[0, 1, 3, 1], [], [2, 0]])
    table = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    weights = (torch.rand(6, dtype=torch.float64) + 0.5).requires_grad_()

    def pooled(table, weights):
        tied = [weights, weights] if mode in WEIGHTED else None
        options = {"weights": tied, "padding_idx": 3, "max_norm": max_norm}
        return embedding_bags([ids, ids], [table, table], mode, **options).exp()

    assert gradgradcheck(pooled, (table, weights), fast_mode=True)
    expected = torch.autograd.functional.jacobian(lambda t: pooled(t, weights), table)
    assert_near(torch.func.jacrev(pooled)(table, weights), expected)
    first = grad(pooled(table, weights).sum(), table, create_graph=True)[0]
    assert_near(first, expected.sum((0, 1)))


def test_batched_upstream_gradients():
    table, ids = five_rows(), bags_of([[0, 1], [4]])
    found = torch.autograd.functional.jacobian(
        lambda t: embedding_bag(ids, t), table, vectorize=True
    )
    assert found.view(2, 5).tolist() == [[0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1]]


def test_ids_changed_behind_autograd_are_caught_in_backward(backend):
    table, ids = five_rows(backend.device), bags_of([[0, 1]], backend.device)
    out = embedding_bag(ids, table)
    ids.values.data[1] = 7
    if backend == ("torch", "cuda"):  # which has kept a checked copy of the ids
        assert grad(out.sum(), table)[0].flatten().tolist() == [0.5, 0.5, 0, 0, 0]
        return
    with raises_soon(IndexError, match="id 7 at position 1"):
        grad(out.sum(), table)[0].tolist()


@given(st.lists(st.sampled_from([-(2**63), -1, 0, 5, 2**40 + 5, 2**63 - 1])), widths, dtypes)
def test_sum_by_id_takes_any_ids(backend, ids, width, dtype):
    values = torch.randn(len(ids), width, dtype=dtype, device=backend.device)
    tensor = torch.tensor(ids, dtype=torch.int64, device=backend.device)
    distinct, sums = sum_by_id(tensor, values)
    assert distinct.tolist() == sorted(set(ids))
    assert_near(sums, (distinct[:, None] == tensor).double() @ values.double())


def test_per_sample_gradients():
    table, ids = five_rows(), torch.tensor([[0, 1], [4, 4]])
    each = torch.func.vmap(torch.func.grad(lambda t, i: embedding(i, t).sum()), (None, 0))
    assert each(table, ids).squeeze(2).tolist() == [[1, 1, 0, 0, 0], [0, 0, 0, 0, 2]]


def test_autocast_keeps_the_dtype_of_the_table(backend):
    table, ids = five_rows(backend.device), bags_of([[0, 4]], backend.device)
    weights = torch.ones(2, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    with torch.autocast(backend.device, torch.bfloat16):
        out = embedding_bag(ids, table, "sum", weights=weights)
    assert out.tolist() == [[10001]]
    assert grad(out.sum(), weights)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("width", [77, 300])
def test_many_bags_of_wide_rows(width):
    """Such rows take several tiles, which take turns over runs of bags."""
    lengths = torch.randint(0, 20, (301,))
    ids = Ragged.from_lengths(torch.randint(0, 200, (int(lengths.sum()),)), lengths)
    table, upstream = torch.randn(200, width, requires_grad=True), torch.randn(301, width)
    out = embedding_bag(ids, table, "sum")
    expected = functional.embedding_bag(ids.values, table.double(), ids.offsets[:-1], mode="sum")
    assert_near(out, expected)
    assert_near(grad(out, table, upstream)[0], grad(expected, table, upstream.double())[0].double())


def test_a_table_of_no_width_or_no_rows(backend):
    table = torch.ones(3, 0, device=backend.device, requires_grad=True)
    out = embedding_bag(bags_of([[1], [2]], backend.device), table)
    assert (out.shape, grad(out.sum(), table)[0].shape) == ((2, 0), (3, 0))
    table = torch.ones(0, 2, device=backend.device, requires_grad=True)
    out = embedding_bag(bags_of([[]], backend.device), table)
    assert (out.tolist(), grad(out.sum(), table)[0].shape) == ([[0, 0]], (0, 2))


IDS, W = bags_of([[0, 1], [2]]), five_rows()
STEPS = Ragged.from_lengths(IDS, [2, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: embedding([0], W), TypeError, "ids must be a Ragged or a tensor, got list"),
        (lambda: embedding(torch.ones(1), W), TypeError, "ids must be integers, got torch.float32"),
        (lambda: embedding(IDS, W[0]), ValueError, r"weight must have shape .* got \[1\]"),
        (lambda: embedding(IDS, W.long()), TypeError, "weight must be float16.* got torch.int64"),
        (lambda: embedding(IDS, W.to("meta")), ValueError, "on cpu but the table is on meta"),
        (
            lambda: embedding(IDS.values.to("meta"), W),
            ValueError,
            "on meta but the table is on cpu",
        ),
        (lambda: embedding(IDS, W, padding_idx=5), ValueError, "padding_idx 5 .* 5 rows"),
        (lambda: embedding(IDS, W, padding_idx=-6), ValueError, "padding_idx -6 .* 5 rows"),
        (lambda: embedding(IDS, W, padding_idx=1.0), TypeError, "an integer or None, got 1.0"),
        (lambda: embedding_bag(IDS.values, W), ValueError, r"shape \[B, L\], got \[3\]"),
        (lambda: embedding_bag(IDS, W, "avg"), ValueError, "mode must be one of .* got 'avg'"),
        (lambda: embedding_bag(IDS, W, max_norm=-1), ValueError, "max_norm .* got -1"),
        (lambda: embedding_bag(IDS, W, weights=IDS), TypeError, "weights must be float16"),
        (lambda: embedding_bags(IDS, [W]), TypeError, "ids must be a list, got Ragged"),
        (lambda: embedding_bags([IDS], [W, W]), ValueError, "same length.* got 1 and 2"),
        (lambda: embedding_bags([IDS], [W], ["sum"] * 2), ValueError, "mode must be one value"),
        (lambda: embedding_bags([IDS] * 2, [W, W.half()]), TypeError, "lookup 1: .*float16"),
        (lambda: embedding_bags([IDS] * 2, [W, W], sparse=[1, 0]), ValueError, "sparse must be"),
        (lambda: embedding_bags([IDS, bags_of([[0]])], [W, W]), ValueError, "1 bags .* has 2"),
        (lambda: embedding_bags([IDS, STEPS], [W, W]), ValueError, "2 ragged dimension"),
        (
            lambda: embedding_bags([STEPS, Ragged.from_lengths(IDS, [1, 1])], [W, W]),
            ValueError,
            "same lengths",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_batch_of_empty_lists_needs_no_dtype():
    ids, table = Ragged.from_list([[], []]), torch.ones(5, 1, requires_grad=True)
    assert embedding(ids, table).tolist() == [[], []]
    assert embedding_bags([ids, torch.tensor([[], []])], [table] * 2).tolist() == [[0, 0], [0, 0]]
    out = embedding_bag(ids, table, weights=ids)
    assert out.tolist() == [[0], [0]]
    assert not grad(out.sum(), table)[0].any()


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "uint16", "uint32", "uint64"])
def test_ids_of_any_integer_type(backend, name):
    dtype, table = getattr(torch, name), torch.arange(70_000.0, device=backend.device)[:, None]
    top = min(torch.iinfo(dtype).max, 69_999)
    ids = Ragged.from_lengths(torch.tensor([1, 2, top], dtype=dtype), [2, 1]).to(backend.device)
    assert embedding(ids, table).tolist() == [[[1], [2]], [[top]]]
    assert embedding_bag(ids, table, "sum").tolist() == [[3], [top]]
    assert embedding_bags([ids.values[None]], [table], "max").tolist() == [[top]]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [embedding, embedding_bag])
def test_a_uint64_beyond_int64_is_named(function, compiled):
    call = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    for bad in (2**63, 2**64 - 1):
        with pytest.raises(IndexError, match=f"id {bad} at position 1 .* 5 rows"):
            call(torch.tensor([[0, bad]], dtype=torch.uint64), W)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("name", ["ids", "table", "offsets", "weights"])
def test_a_view_of_freed_storage_is_refused(backend, name, start, step):
    given = {"ids": IDS.values, "offsets": IDS.offsets, "table": W, "weights": torch.ones(3)}
    given = {key: value.detach().to(backend.device) for key, value in given.items()}
    whole = torch.cat([given[name][:start], given[name].repeat_interleave(step, 0)])
    given[name] = whole[start::step]
    bags = Ragged._trusted(given["ids"], given["offsets"])
    items = Ragged._trusted(given["table"][:3], given["offsets"])
    calls = [lambda: embedding_bag(bags, given["table"], "sum", weights=given["weights"])]
    if name in ("ids", "table"):
        calls.append(lambda: embedding(given["ids"], given["table"]))
    if name != "ids":
        calls.append(lambda: pool(items, "sum", weights=given["weights"]))
    whole.untyped_storage().resize_(0)  # as sharding wrappers free a parameter
    for call in calls:
        with pytest.raises(ValueError, match="has no storage"):
            call()


@pytest.mark.parametrize("sparse", [False, True])
def test_results_can_be_detached_in_place(backend, sparse):
    ids, table = torch.tensor([[0, 1]], device=backend.device), five_rows(backend.device)
    rows = embedding(ids, table, sparse=sparse)
    for out in (pool(Ragged.from_lengths(rows, [1]), "sum"), embedding_bag(ids, table), rows):
        assert not out.detach_().requires_grad

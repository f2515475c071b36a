import copy
import pickle

import pytest
import torch
from bags import bags_of, five_rows, random_bags, widths
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near, raises_soon, thread_counts
from torch.nn import functional

import padless
from padless import embedding, embedding_bag, optim
from padless.ops.tables import initial_state, make_rule, update_rows
from padless.ops.tables._update_reference import round_stochastically

ALL = [optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.Adam, optim.AdamW, optim.Ftrl]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def twins(*shape, **options):
    ours = torch.randn(shape, **options, requires_grad=True)
    return ours, ours.detach().clone().requires_grad_()


def train(optimizer, table, ids, lookup=embedding):
    optimizer.zero_grad()
    lookup(ids, table, sparse=True).sin().sum().backward()
    optimizer.step()


def assert_same_state(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        assert_near(value, torch.as_tensor(theirs[name]).to_dense())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1, "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.5, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
        ("Adam", {"eps": 0.01, "weight_decay": 0.1}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.3), "maximize": True}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_dense_steps_match_torch(backend, name, options, dtype):
    torch.set_num_threads(3)
    shapes = [(), (0, 2), (19,), (3, 4, 5), (300, 700)]
    pairs = [twins(*shape, dtype=dtype, device=backend.device) for shape in shapes]
    pairs.append([p.detach().t().requires_grad_() for p in twins(3, 5, device=backend.device)])
    optimizers = [
        getattr(library, name)(params, lr=0.1, **options)
        for library, params in zip((optim, torch.optim), zip(*pairs, strict=True), strict=True)
    ]
    for _ in range(3):
        for ours, theirs in pairs:
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for ours, theirs in pairs:
        assert_near(ours, theirs)
        assert_same_state(optimizers[0].state[ours], optimizers[1].state[theirs])


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.SGD, torch.optim.SGD, {}),
        (optim.SGD, torch.optim.SGD, {"momentum": 0.9}),
        (optim.Adagrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
        (optim.Adam, torch.optim.SparseAdam, {"eps": 0.01}),
    ],
    ids=["sgd", "momentum", "adagrad", "adam"],
)
@settings(max_examples=12)
@given(widths, st.sampled_from([0, 7, 3000]), st.booleans(), st.booleans(), thread_counts)
def test_sparse_steps_match_torch(
    backend, ours, theirs, options, width, count, in_backward, own_lookup, threads
):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    tables = twins(2000, width, device=backend.device)
    optimizers = [
        ours(tables[:1], lr=0.1, **options, step_in_backward=in_backward),
        theirs(tables[1:], lr=0.1, **options),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    for _ in range(3):
        ids = torch.randint(2000, (count,), device=backend.device)
        train(optimizers[0], tables[0], ids, embedding if own_lookup else functional.embedding)
        train(optimizers[1], tables[1], ids, functional.embedding)
        for schedule in schedules:
            schedule.step()
    assert_near(*tables)
    assert_same_state(optimizers[0].state[tables[0]], optimizers[1].state[tables[1]])


@pytest.mark.parametrize("sparse", [False, True])
def test_rowwise_adagrad_keeps_the_mean_square_of_each_row(backend, sparse):
    table, expected = twins(4, 19, device=backend.device)
    optimizer = optim.RowwiseAdagrad([table], lr=0.5, initial_accumulator_value=0.1)
    total = torch.full((4,), 0.1, device=backend.device)
    for ids in torch.tensor([[0, 2, 2], [2, 3, 0]], device=backend.device):
        optimizer.zero_grad()
        embedding(ids, table, sparse=sparse).sin().sum().backward()
        optimizer.step()
        gradient = table.grad.to_dense()
        total += gradient.square().mean(1)
        expected = expected - 0.5 * gradient / total.sqrt()[:, None]
    assert_near(table, expected)
    assert_near(optimizer.state[table]["sum"], total)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad", "adam", "adamw", "ftrl"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_rows_are_rounded_as_in_the_reference(backend, monkeypatch, name, dtype):
    rule = make_rule("test", name, lr=1e-3, weight_decay=0.1)
    start = (torch.randn(6, 77) * torch.logspace(-6, 1, 77)).to(backend.device, dtype)
    rows, keys = torch.tensor([[4, 0, 3], [-9, 2**40, 1]], device=backend.device)
    gradient = torch.randn(3, 77, device=backend.device) * start[0].abs()
    results = []
    for forced in (backend.name, "reference"):
        monkeypatch.setenv("PADLESS_BACKEND", forced)
        results.append(start.clone())
        update_rows(rule, 7, results[-1], initial_state(rule, start), rows, gradient, keys=keys)
    assert not torch.equal(results[0], start)
    assert (results[0] != results[1]).sum() <= 2  # where float32 itself rounds differently


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_leaves_exact_and_special_values_alone(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]
    table = values.to(backend.device, copy=True).requires_grad_()
    table.grad = torch.zeros_like(table)
    optim.SGD([table]).step()
    for result in (table.cpu(), round_stochastically(values.float(), torch.tensor([3]), 5, dtype)):
        torch.testing.assert_close(result.to(dtype), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("in_backward", [pytest.param(False, marks=pytest.mark.large), True])
@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 2e-4), (torch.float16, 2e-5)], ids=str)
def test_small_updates_are_not_rounded_away(backend, in_backward, dtype, lr):
    table = torch.ones(2, 64, dtype=dtype, device=backend.device, requires_grad=True)
    optimizer = optim.SGD([table], lr=lr, step_in_backward=in_backward)
    for _ in range(100):
        optimizer.zero_grad()
        embedding(torch.tensor([1], device=backend.device), table, sparse=True).sum().backward()
        optimizer.step()
    moved = 1 - table.detach().double()
    assert not moved[0].any()
    assert moved[1].mean().item() == pytest.approx(100 * lr, rel=0.05)
    assert (moved[1] - 100 * lr).abs().max() <= torch.finfo(dtype).eps


def test_accumulated_gradients_are_summed_before_the_step(backend):
    table = five_rows(backend.device)
    optimizer = optim.Adagrad([table], lr=1)
    for _ in range(2):
        embedding_bag(bags_of([[1]], backend.device), table, sparse=True).sum().backward()
    optimizer.step()
    assert table.flatten().tolist() == [1, 9, 100, 1000, 10000]


def test_a_gradient_is_marked_coalesced_only_while_its_rows_are_distinct(backend):
    table, ids = five_rows(backend.device), torch.tensor([3, 1, 3], device=backend.device)
    embedding(ids, table, sparse=True).sum().backward()
    assert table.grad.is_coalesced() or backend.name != "triton"  # the CPU looks for itself
    table.grad = None
    sum(f(ids, table, sparse=True) for f in (embedding, functional.embedding)).sum().backward()
    assert not table.grad.is_coalesced()
    optim.Adagrad([table], lr=1).step()
    assert table.flatten().tolist() == pytest.approx([1, 9, 100, 999, 10000])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_gradient_can_be_accumulated_copied_and_cleared(backend, dtype):
    table = torch.zeros(9000, 64, dtype=dtype, device=backend.device, requires_grad=True)
    optimizer = optim.SGD([table], lr=1)
    for count in (9000, 8500):
        ids = torch.arange(count, device=backend.device)
        embedding(ids, table, sparse=True).sum().backward()
        assert copy.deepcopy(table.grad).to_dense()[-1].tolist() == [1] * 64
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert table.unique(dim=1).flatten().tolist() == [-2] * 8500 + [-1] * 500


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("kind", ALL[:-1])
def test_weight_decay_reaches_dense_parameters_and_the_rows_used(backend, kind, in_backward):
    table, dense = five_rows(backend.device), five_rows(backend.device)
    groups = [{"params": [table], "step_in_backward": in_backward}, {"params": [dense]}]
    optimizer = kind(groups, lr=0.1, weight_decay=0.5)
    ids = torch.tensor([1, 3], device=backend.device)
    (0 * (embedding(ids, table, sparse=True).sum() + dense.sum())).backward()
    optimizer.step()
    start = five_rows(backend.device)
    assert (dense < start).all()
    assert_near(table[ids], dense[ids])
    assert torch.equal(table[::2], start[::2])


@pytest.mark.parametrize("in_backward", [False, True])
def test_int32_ids_reach_beyond_two_billion_elements(backend, in_backward):
    # Only the pages that are written take up memory.
    storage = torch.UntypedStorage(2 * (2**31 + 128), device=backend.device)
    table = torch.tensor([], dtype=torch.bfloat16, device=backend.device).set_(storage).view(-1, 64)
    last = len(table) - 1
    table[1], table[last] = 3, 5
    optimizer = optim.SGD([table.requires_grad_()], lr=1, step_in_backward=in_backward)
    ids = torch.tensor([[last]], dtype=torch.int32, device=backend.device)
    out = embedding_bag(ids, table, sparse=True)
    out.sum().backward()
    optimizer.step()
    assert [rows.unique().tolist() for rows in (out, table[last], table[1])] == [[5], [4], [3]]


@pytest.mark.parametrize("kind", ALL)
def test_a_refused_step_changes_nothing(backend, kind):
    good, bad = five_rows(backend.device), five_rows(backend.device)
    optimizer = kind([good, bad])
    before = copy.deepcopy(optimizer.state_dict()["state"])
    good.grad = torch.ones_like(good)
    bad.grad = torch.sparse_coo_tensor(
        [[0, 7]], [[1.0], [1.0]], (5, 1), device=backend.device, check_invariants=False
    )
    with raises_soon(IndexError, match=r"id 7 .* 5 rows"):
        optimizer.step()
    assert torch.equal(good, five_rows(backend.device))
    assert torch.equal(bad, good)
    if before or backend.device == "cpu":  # a GPU refuses after the initial state has been made
        torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("in_backward", [False, True])
def test_training_resumes_exactly_from_a_state_dict_or_a_copy(kind, in_backward):
    ids = torch.tensor([1, 3, 3])
    table = torch.randn(5, 19, dtype=torch.bfloat16, requires_grad=True)
    optimizer = kind([table], lr=0.01, step_in_backward=in_backward)
    train(optimizer, table, ids)
    loaded_table = table.detach().clone().requires_grad_()
    loaded = kind([loaded_table], lr=5, step_in_backward=in_backward)
    loaded.load_state_dict(optimizer.state_dict())
    runs = [(optimizer, table), (loaded, loaded_table), copy.deepcopy((optimizer, table))]
    for its_optimizer, its_table in runs:
        train(its_optimizer, its_table, ids)
        assert (its_table.grad is None) == in_backward
        assert torch.equal(its_table, table)
        torch.testing.assert_close(its_optimizer.state[its_table], optimizer.state[table])


@pytest.mark.parametrize(
    ("name", "options", "sparse"),
    [
        ("SGD", {"momentum": 0.5, "dampening": 0.5}, True),
        ("Adagrad", {}, True),
        ("AdamW", {}, False),
    ],
)
def test_state_dicts_load_to_and_from_torch(name, options, sparse):
    def lookup(ids, table, **_):
        return functional.embedding(ids, table, sparse=sparse and name != "SGD")

    ids = torch.tensor([1, 3, 3])
    table, expected = twins(5, 3)
    steady = getattr(torch.optim, name)([expected], lr=0.1, **options)
    saved = None
    for library in (torch.optim, optim, torch.optim):
        optimizer = getattr(library, name)([table], lr=0.1, **options)
        if saved:
            optimizer.load_state_dict(saved)
        train(optimizer, table, ids, lookup)
        train(steady, expected, ids, lookup)
        saved = optimizer.state_dict()
    assert_near(table, expected)


def test_state_of_the_wrong_shape_is_refused():
    table = torch.ones(5, 3, requires_grad=True)
    optimizer = optim.RowwiseAdagrad([table], lr=0.5)
    with pytest.raises(ValueError, match=r"'sum' has shape \[5, 3\].* needs \[5\]"):
        optimizer.load_state_dict(optim.Adagrad([table]).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_grad_scaler_unscales_and_skips(backend):
    table = five_rows(backend.device)
    optimizer, scaler = optim.SGD([table], lr=1), torch.amp.GradScaler(backend.device)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        out = embedding_bag(bags_of([[1]], backend.device), table, sparse=True)
        scaler.scale(out.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert table.flatten().tolist() == [1, 9, 100, 1000, 10000]


def test_a_step_takes_a_closure_and_marks_the_parameter_changed():
    table = five_rows()
    stale = table.square().sum()
    assert optim.SGD([table], lr=1).step(lambda: (table.sum().backward(), 3)[1]) == 3
    assert table[0] == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("lookup", [embedding, functional.embedding])
def test_clipping_sums_a_row_before_taking_its_norm(backend, lookup):
    table = five_rows(backend.device)
    lookup(torch.tensor([1, 1], device=backend.device), table, sparse=True).sum().backward()
    assert optim.clip_grad_norm_(table, 1).item() == 2
    assert table.grad.to_dense().flatten().tolist() == pytest.approx([0, 1, 0, 0, 0])


@pytest.mark.parametrize("order", [1, 2, torch.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clipping_matches_torch_on_the_dense_gradients(backend, order, max_norm):
    layers = [padless.nn.EmbeddingBag(9, 4, sparse=sparse) for sparse in (True, False, True)]
    for layer, lengths in zip(layers, [[5, 9], [3], [0]], strict=True):
        layer.to(backend.device)(random_bags(lengths, 9, backend.device)).sin().sum().backward()
    ours = [layer.weight for layer in layers]
    theirs = [param.detach().clone() for param in ours]
    for param, twin in zip(ours, theirs, strict=True):
        twin.grad = param.grad.to_dense().clone()
    norm = optim.clip_grad_norm_(iter(ours), max_norm, order)
    assert_near(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, order))
    for param, twin in zip(ours, theirs, strict=True):
        assert_near(param.grad.to_dense(), twin.grad)


@pytest.mark.parametrize("library", [optim, torch.nn.utils], ids=["ours", "torch"])
@pytest.mark.parametrize("lookup", [embedding, functional.embedding])
@pytest.mark.parametrize("ids", [[], [1, 3, 1, 1]], ids=str)
def test_either_librarys_clipping_takes_the_sparse_gradients_of_our_optimizer(library, lookup, ids):
    table, dense, ids = five_rows(), torch.ones(1, 1, requires_grad=True), torch.tensor(ids).long()
    optimizer = optim.SGD([table, dense], lr=1)
    counts = ids.bincount(minlength=5)[:, None].float()
    for _ in range(2):
        (lookup(ids, table, sparse=True).sum() + dense.sum()).backward()
    assert library.clip_grad_norm_([table, dense], 100, torch.inf) == max(2 * counts.max(), 2)
    library.clip_grad_value_([table, dense], 4)
    expected = (2 * counts).clamp(max=4)
    norm = library.clip_grad_norm_([table, dense], 1)
    assert_near(norm, (expected.square().sum() + 4).sqrt())
    for grad in (copy.deepcopy(table.grad), pickle.loads(pickle.dumps(table.grad))):
        assert type(grad) is torch.Tensor
        assert_near(grad.to_dense(), expected / norm)
    optimizer.step()
    assert_near(table, five_rows() - expected / norm)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (optim.SGD, {"lr": -1}, ValueError, "SGD: lr must be at least 0.* got -1"),
        (optim.SGD, {"nesterov": True}, ValueError, "nesterov needs a momentum"),
        (optim.Adagrad, {"eps": torch.nan}, ValueError, "eps must be .* got nan"),
        (optim.Adam, {"betas": (0.9, 1.0)}, ValueError, "betas .* below 1, got 1.0"),
        (optim.Adam, {"betas": 0.9}, TypeError, "betas must be a pair of numbers, got 0.9"),
        (optim.Ftrl, {"learning_rate_power": 1}, ValueError, "power must be at most 0.* got 1"),
        (optim.Ftrl, {"beta": -1}, ValueError, "Ftrl: beta must be at least 0.* got -1"),
        (optim.AdamW, {"lr": "0.1"}, TypeError, "lr must be a number, got '0.1'"),
    ],
)
def test_bad_options_are_named(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind([five_rows()], **options)


@pytest.mark.parametrize("step_in_backward", [False, True])
def test_state_follows_a_converted_model(step_in_backward):
    layer = padless.nn.Embedding.from_pretrained(torch.tensor([[10.0]]), False, sparse=True)
    optimizer = optim.Adagrad(layer.parameters(), lr=1, eps=0, step_in_backward=step_in_backward)
    for dtype, gradient in ((torch.float64, 3), (torch.float32, 4)):
        optimizer.zero_grad()
        (layer.to(dtype)(torch.tensor([0])) * gradient).sum().backward()
        optimizer.step()
    assert layer.weight.item() == pytest.approx(10 - 3 / 3 - 4 / 5)

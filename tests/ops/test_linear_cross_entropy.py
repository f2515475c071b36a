import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import INTERPRETED, TOLERANCE, also_on_torch, assert_near, raises_soon, strided
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import padless
from padless import Ragged, linear_cross_entropy
from padless._core import projection
from padless.ops.linear_cross_entropy import _cpu, _op, _sampled

REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture
def device(backend, monkeypatch):
    """The back end's device. The torch and Triton back ends get chunks of a few scores."""
    monkeypatch.setattr(projection, "chunk_shape", lambda x, rows: (37, 5 + rows // 3))
    monkeypatch.setattr(projection, "whole_rows", lambda items, *_: min(items, 5 + items // 3))
    return backend.device


def problem(items=9, rows=11, width=5, negatives=None, dtype=torch.float32, device="cpu"):
    floats = {"x": (items, width), "weight": (rows, width), "bias": (rows,), "log_q": (rows,)}
    made = {name: torch.randn(shape) for name, shape in floats.items()}
    made["weight"] *= 2 / max(width, 1) ** 0.5
    made = {name: each.to(device, dtype).requires_grad_() for name, each in made.items()}
    made["targets"] = torch.randint(rows, (items,), device=device)
    made["targets"][2::5] = -100
    if negatives is not None:
        made["negatives"] = torch.randint(rows, (negatives,), device=device)
    return made


def with_gradients(arguments, function=linear_cross_entropy):
    loss = function(**arguments)
    upstream = torch.arange(loss.numel(), device=loss.device).view(loss.shape) % 5 - 1.5
    leaves = [each for each in arguments.values() if getattr(each, "requires_grad", False)]
    grads = torch.autograd.grad(loss, leaves, upstream.to(loss.dtype))
    return [loss, *(grad.to_dense() for grad in grads)]


def in_float64(arguments, function=linear_cross_entropy):
    def widen(each):
        if isinstance(each, torch.Tensor) and each.is_floating_point():
            return each.detach().double().requires_grad_(each.requires_grad)
        return each

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADLESS_BACKEND", "reference")
        return with_gradients({name: widen(each) for name, each in arguments.items()}, function)


def assert_right(arguments, tolerance=None, function=linear_cross_entropy):
    pairs = zip(with_gradients(arguments, function), in_float64(arguments), strict=True)
    for actual, expected in pairs:
        assert_near(actual, expected, tolerance)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("negatives", [None, 20])
def test_the_reference_is_torchs_loss_over_each_items_classes(negatives, smoothing, reduction):
    def by_item(x, weight, bias, log_q, targets, reduction, label_smoothing, negatives=None):
        logits, losses = functional.linear(x, weight, bias) - log_q, []
        for row, target in zip(logits, targets, strict=True):
            if negatives is not None and target >= 0:
                row, target = row[[target, *negatives[negatives != target]],], target * 0
            loss = functional.cross_entropy(
                row, target, reduction="sum", label_smoothing=label_smoothing
            )
            losses.append(loss)
        losses = torch.stack(losses)
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / 7}[reduction]

    arguments = problem(negatives=negatives, dtype=torch.float64)
    assert_right(arguments | {"reduction": reduction, "label_smoothing": smoothing}, 1e-12, by_item)


@given(
    items=st.sampled_from([2, 9] if INTERPRETED else [2, 9, 70, 210]),
    rows=st.sampled_from([7, 97, 400]),
    width=st.sampled_from([1, 8, 19, 32]),
    negatives=st.sampled_from([None, None, 12, 130]),
    dtype=st.sampled_from([torch.float32, *TOLERANCE]),
    reduction=st.sampled_from(REDUCTIONS),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    absent=st.sets(st.sampled_from(["bias", "log_q"])),
    frozen=st.sampled_from([[], [], ["x"], ["weight"]]),
    contiguous=st.booleans(),
    sparse=st.booleans(),
    threads=st.sampled_from([1, 2, 3]),
)
@also_on_torch
def test_the_loss_and_its_gradients_match_the_reference(
    device, items, rows, width, negatives, dtype, reduction, smoothing, absent, frozen, contiguous,
    sparse, threads,
):  # fmt: skip
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    arguments = problem(items, rows, width, negatives, dtype, device)
    arguments = {name: each for name, each in arguments.items() if name not in absent}
    arguments |= {name: arguments[name].detach() for name in frozen}
    if not contiguous:
        arguments = {name: strided(each) for name, each in arguments.items()}
    arguments |= {"reduction": reduction, "label_smoothing": smoothing}
    assert_right(arguments | {"sparse": sparse and negatives is not None})


@pytest.mark.large
@pytest.mark.parametrize(
    ("items", "rows", "width", "threads"),
    [
        (50, 90_000, 3, 2),  # too many exponentials to keep
        (1500, 20, 9, 5),  # a team for each thread
        (260, 700, 130, 16),  # teams of several
        (30, 100, 1025, 3),
    ],
)
def test_each_way_to_share_the_work_is_right_and_repeats(backend, items, rows, width, threads):
    arguments = problem(items, rows, width, device=backend.device) | {"label_smoothing": 0.1}
    expected = in_float64(arguments)
    torch.set_num_threads(threads)
    first, second = with_gradients(arguments), with_gradients(arguments)
    torch.set_num_threads(1)
    for actual, again, right in zip(first, second, expected, strict=True):
        assert_near(actual, right)
        assert torch.equal(actual, again)


@pytest.mark.parametrize(
    ("rows", "negatives"),
    [(1100, None), (17_000, None), pytest.param(50, 1100, marks=pytest.mark.large)],
)
def test_many_classes_and_features(device, rows, negatives):
    arguments = problem(3, rows, 130, negatives, device=device)
    assert_right(arguments | {"label_smoothing": 0.1})


def test_a_16_bit_tables_gradient_is_summed_in_parts(backend, monkeypatch):
    monkeypatch.setattr(_cpu, "_MOST_SUMMED", 40 * 5)
    assert_right(problem(30, 101, 5, None, torch.bfloat16, backend.device))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_targets_gradients_are_scattered_in_parts(backend, monkeypatch, sparse):
    monkeypatch.setattr(_sampled, "_MOST_HELD", 7 * 16)
    assert_right(problem(30, negatives=4, device=backend.device) | {"sparse": sparse})


def test_products_in_16_bits_as_on_a_gpu(monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "torch")
    monkeypatch.setattr(projection, "product_dtype", lambda x: x.dtype)
    for negatives in (None, 8):
        assert_right(problem(40, 30, 8, negatives, torch.bfloat16), 2e-2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("negatives", [None, 40])
@also_on_torch
def test_large_logits_stay_finite(device, negatives, reduction):
    arguments = problem(20, 200, 8, negatives, device=device) | {"reduction": reduction}
    arguments["x"].data *= 1e8
    assert_right(arguments)


@pytest.mark.parametrize("negatives", [None, 40])
@also_on_torch
def test_a_bias_of_minus_infinity_removes_a_class(device, negatives):
    arguments = problem(20, 300, 8, negatives, device=device)
    arguments["bias"].data[:200] = -torch.inf
    arguments["targets"] = torch.arange(200, 220, device=device)
    assert_right(arguments)
    assert not with_gradients(arguments)[2][:200].any()


@pytest.mark.parametrize("negatives", [None, 4])
@also_on_torch
def test_a_nan_reaches_its_own_items_loss_unless_that_is_ignored(device, negatives):
    arguments = problem(negatives=negatives, device=device) | {"reduction": "none"}
    arguments["x"].data[2] = torch.nan
    assert_right(arguments)
    arguments["x"].data[3, 0] = torch.nan
    assert linear_cross_entropy(**arguments).isnan().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("negatives", [None, 0, 3])
@pytest.mark.parametrize("items", [0, 4])
@also_on_torch
def test_with_no_items_that_count_the_gradients_are_zero(device, items, negatives, reduction):
    arguments = problem(items, negatives=negatives, device=device) | {"reduction": reduction}
    arguments["targets"].fill_(3)
    loss, *grads = with_gradients(arguments | {"ignore_index": 3})
    assert loss.isnan() if reduction == "mean" else not loss.any()
    assert not any(grad.any() for grad in grads)


@also_on_torch
def test_no_negatives_give_no_loss_and_no_features_leave_the_bias(device):
    assert not any(each.any() for each in with_gradients(problem(negatives=0, device=device)))
    assert_right(problem(width=0, device=device))


@pytest.mark.parametrize("route", [None, "reference"])
@also_on_torch
def test_a_bad_id_names_its_position(device, route, monkeypatch):
    if route:
        monkeypatch.setenv("PADLESS_BACKEND", route)
    device = "cpu" if route else device
    for name, wrong in [("target", 11), ("target", -1), ("negative", 2**40), ("negative", -100)]:
        arguments = problem(negatives=5, device=device)
        arguments[f"{name}s"][3] = wrong
        with raises_soon(IndexError, f"{name} {wrong} at position 3 is out of range .* 11 rows"):
            linear_cross_entropy(**arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(9, 4)}, ValueError, r"x of shape \[9, 4\] must end in the width"),
        ({"weight": torch.ones(11, 5).double()}, TypeError, "weight is torch.float64 but x is"),
        ({"targets": torch.zeros(8).long()}, ValueError, r"shape \[9\], got \[8\]"),
        ({"targets": torch.zeros(9)}, TypeError, "targets must be integers"),
        ({"log_q": torch.ones(3)}, ValueError, r"log_q must have shape \[11\]"),
        ({"negatives": torch.zeros(9, 2).long()}, ValueError, "negatives must be one-dimensional"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"ignore_index": 2**70}, ValueError, "ignore_index must fit in int64"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"sparse": True}, ValueError, "sparse=True needs negatives"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(**problem() | change)


def test_any_shape_of_items():
    x, weight, targets = torch.randn(6, 5), torch.randn(11, 5), torch.randint(11, (6,))
    expected = functional.cross_entropy(x @ weight.T, targets, reduction="none")

    def losses(x, targets):
        return linear_cross_entropy(x, weight, targets, reduction="none")

    assert_near(losses(x.view(2, 3, 5), targets.view(2, 3).int()), expected.view(2, 3))
    assert_near(losses(x[0], targets[0]), expected[0])
    batch = Ragged(Ragged.from_lengths(x, [2, 0, 4]), [0, 1, 3])
    for given_targets in (targets, batch.with_flat_values(targets)):
        actual = losses(batch, given_targets)
        assert_near(actual.flat_values, expected)
        assert actual.values.lengths.tolist() == [2, 0, 4]
    assert losses(Ragged.from_lengths(x[:0], [0]), Ragged.from_list([[]])).tolist() == [[]]
    with pytest.raises(ValueError, match="same lengths"):
        losses(batch.values, Ragged.from_lengths(targets, [2, 1, 3]))


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="new in torch 2.13")
@pytest.mark.parametrize("class_weights", [None, torch.linspace(1, 2, 11)])
def test_torchs_function_takes_a_ragged(class_weights):
    x, weight, targets = torch.randn(6, 5), torch.randn(11, 5), torch.tensor([1, 0, 5, 0, 9, 2])
    options = {"linear_bias": torch.randn(11), "weight": class_weights, "ignore_index": 0}
    batch = Ragged.from_lengths(x, [2, 4])
    for reduction in REDUCTIONS:
        options |= {"reduction": reduction, "label_smoothing": 0.1}
        loss = functional.linear_cross_entropy(batch, weight, batch.with_values(targets), **options)
        expected = functional.linear_cross_entropy(x, weight, targets, **options)
        assert_near(loss.values if reduction == "none" else loss, expected)


def tied_loss(table, ids, **options):
    x = padless.embedding(ids[:-1], table, sparse=options.get("sparse", False))
    return linear_cross_entropy(x.tanh(), table, ids[1:], **options)


@pytest.mark.parametrize("options", [{}, {"negatives": [3, 8, 3], "sparse": True}])
def test_a_tied_table_gets_both_gradients(backend, options):
    table = torch.randn(11, 5, device=backend.device, requires_grad=True)
    arguments = {"table": table, "ids": torch.arange(6, device=backend.device)} | options
    expected = in_float64(arguments, tied_loss)
    assert_near(with_gradients(arguments, tied_loss)[1], expected[1])


def sampled_steps(optimizer, sparse, **options):
    torch.manual_seed(0)
    arguments = problem(rows=50, negatives=6) | {"log_q": None, "sparse": sparse}
    tables = [arguments["weight"], arguments["bias"]]
    optimizer = optimizer(tables, lr=0.1, **options)
    for _ in range(3):
        optimizer.zero_grad()
        linear_cross_entropy(**arguments).backward()
        optimizer.step()
    return tables


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_steps_equal_torchs_dense_ones(name, in_backward):
    ours = sampled_steps(getattr(padless.optim, name), True, step_in_backward=in_backward)
    for actual, expected in zip(
        ours, sampled_steps(getattr(torch.optim, name), False), strict=True
    ):
        assert_near(actual, expected)


def test_a_tied_table_steps_in_backward_only_if_the_loss_is_sparse():
    before, ids = torch.randn(11, 5), torch.arange(4)

    def step(table, in_backward, **options):
        optimizer = padless.optim.Adagrad([table], lr=0.1, step_in_backward=in_backward)
        x = padless.embedding(ids, table, sparse=True)
        linear_cross_entropy(x, table, ids + 1, **options).backward()
        optimizer.step()

    tables = [torch.nn.Parameter(before.clone()) for _ in range(3)]
    step(tables[0], True, negatives=[3, 8], sparse=True)
    step(tables[1], False, negatives=[3, 8], sparse=True)
    assert_near(tables[0] - before, tables[1] - before)
    with pytest.raises(RuntimeError, match="step_in_backward"):
        step(tables[2], True)
    assert torch.equal(tables[2], before)


def test_a_sparse_gradient_holds_only_the_rows_that_were_used(backend):
    arguments = problem(rows=1000, negatives=6, device=backend.device)
    linear_cross_entropy(**arguments, sparse=True).backward()
    used = {*arguments["targets"].tolist(), *arguments["negatives"].tolist()} - {-100}
    for name in ("weight", "bias", "log_q"):
        assert set(arguments[name].grad.coalesce().indices()[0].tolist()) == used


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("negatives", [None, 6])
def test_backward_twice_gives_the_same_whatever_became_of_the_first(backend, negatives, reduction):
    arguments = problem(negatives=negatives, device=backend.device)
    leaves = [arguments[name] for name in ("x", "weight", "bias")]
    loss = 3 * linear_cross_entropy(**arguments, reduction=reduction).sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    expected = [grad.clone() for grad in first]
    for grad in first:
        grad.zero_()
    assert all(map(torch.equal, torch.autograd.grad(loss, leaves), expected))


def test_only_the_gradients_that_are_needed_are_found(monkeypatch):
    asked, run = [], _op._run

    def record(call, out, *rest):
        asked.append({name for name, each in out._asdict().items() if each is not None})
        return run(call, out, *rest)

    monkeypatch.setattr(_op, "_run", record)
    arguments = problem() | {"bias": None, "log_q": None}
    with torch.no_grad():
        linear_cross_entropy(**arguments)
    linear_cross_entropy(**arguments | {"weight": arguments["weight"].detach()}).backward()
    assert asked == [{"loss"}, {"loss", "x_grad"}]


@pytest.mark.parametrize("negatives", [None, 6])
def test_second_derivatives_and_transforms(negatives):
    arguments = problem(4, 5, 2, negatives, torch.float64)
    x, weight = arguments.pop("x"), arguments.pop("weight")

    def loss(x, weight):
        return linear_cross_entropy(x, weight, **arguments)

    assert torch.autograd.gradcheck(loss, (x, weight), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, (x, weight))
    expected = torch.autograd.grad(loss(x, weight), weight)[0]
    assert_near(torch.func.grad(loss, 1)(x, weight), expected)
    assert_near(torch.vmap(loss, (0, None))(torch.stack([x, x]), weight)[1], loss(x, weight))
    again = checkpoint(loss, x, weight, use_reentrant=False)
    assert_near(torch.autograd.grad(2 * again, weight)[0], 2 * expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("negatives", [None, 6])
@also_on_torch
def test_autocast_takes_16_bit_items_and_a_float32_table(device, negatives, dtype):
    arguments = problem(negatives=negatives, device=device)
    arguments["x"] = arguments["x"].detach().to(dtype).requires_grad_()
    under_autocast = torch.autocast(device, dtype)(linear_cross_entropy)
    assert under_autocast(**arguments).dtype == torch.float32
    assert_right(arguments, 2e-2, under_autocast)


@pytest.mark.large
def test_a_scaled_float16_gradient_does_not_underflow(backend):
    arguments = problem(2000, dtype=torch.float16, device=backend.device)
    arguments["weight"].data *= 1e-3
    (linear_cross_entropy(**arguments) * -1.5 * 2**14).backward()
    assert_near(arguments["x"].grad, in_float64(arguments)[1] * 2**14, 3e-3)


@pytest.mark.large
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"negatives": 6}, {"negatives": 6, "sparse": True}],
    ids=str,
)
def test_compiled_whole(options):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    arguments = options | problem(negatives=options.get("negatives"))
    assert_right(arguments | {"log_q": None}, function=compiled)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace():
    x, weight, _, _, targets = problem().values()
    traced = torch.jit.trace(lambda *args: linear_cross_entropy(*args), (x, weight, targets))
    assert_near(
        traced(x[:4], weight, targets[:4]), linear_cross_entropy(x[:4], weight, targets[:4])
    )


@pytest.mark.large
def test_an_exported_loss_takes_other_sizes_and_trains():
    class Loss(torch.nn.Module):
        def forward(self, x, weight, targets):
            return linear_cross_entropy(x, weight, targets)

    def arguments(items):
        return {name: problem(items)[name] for name in ("x", "weight", "targets")}

    items = torch.export.Dim("items")
    shapes = {"x": {0: items}, "weight": None, "targets": {0: items}}
    program = torch.export.export(Loss(), (), arguments(9), dynamic_shapes=shapes)
    assert_right(arguments(14), function=program.module())


MEMORY = """
import torch, padless
from padless.bench._memory import _peak_bytes

def extra_bytes(items, rows, width, threads, dtype=torch.float32):
    torch.set_num_threads(threads)
    x, weight = (torch.ones(n, width, dtype=dtype, requires_grad=True) for n in (items, rows))
    targets = torch.arange(items) % rows
    step = lambda: (2 * padless.linear_cross_entropy(x, weight, targets)).backward()
    return _peak_bytes(lambda: step, x.device) - x.nbytes - weight.nbytes

extra_bytes(500, 500, 64, 16)  # loads code, and starts the threads
print(extra_bytes({}))
"""


@pytest.mark.large
@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    "case",
    ["64, 400_000, 32, 2", "200, 3000, 1024, 16", "8, 400_000, 32, 2, torch.bfloat16"],
)
def test_memory_beyond_the_gradients_is_under_16_megabytes(case):
    # In a new process, where no memory that other tests freed can hide this one's.
    printed = subprocess.check_output([sys.executable, "-c", MEMORY.format(case)])
    assert int(printed) < 16e6

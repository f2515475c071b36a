"""What `scan` does with any step: it is never stale, falls back or refuses, and can be traced."""

import collections
import io
import itertools
import warnings

import pytest
import torch
from scans import check_scan, each_row_alone, scan_values
from support import assert_near
from torch import nn
from torch.nn import functional as F

import padless
from padless import Ragged
from padless._backend import warn_once

pytestmark = pytest.mark.filterwarnings("error:padless.scan")

LENGTHS = [3, 0, 4, 1]


class Model(nn.Module):
    def __init__(self, reverse=False):
        super().__init__()
        self.cell, self.norm, self.dropout = nn.GRUCell(3, 5), nn.LayerNorm(5), nn.Dropout(0.0)
        self.scale, self.reverse = 0.5, reverse

    def step(self, h, x):
        h = self.dropout(self.norm(self.cell(x, h))) * self.scale
        return h, h + 1

    def forward(self, xs):
        init = xs.values.new_zeros(xs.offsets.shape[0] - 1, 5)
        final, ys = padless.scan(self.step, init, xs, reverse=self.reverse)
        return final, ys.values

    def check(self, run, lengths=LENGTHS):
        x = torch.randn(sum(lengths), 3, requires_grad=True)
        found = []
        for final, ys in (
            run(Ragged.from_lengths(x, lengths)),
            each_row_alone(self.step, torch.zeros(len(lengths), 5), x, lengths, self.reverse),
        ):
            found.append([final, ys, *torch.autograd.grad(final.sum() + ys.sin().sum(), x)])
        for ours, theirs in zip(*found, strict=True):
            assert_near(ours, theirs, 1e-4)


def test_nothing_that_a_step_reads_is_stale():
    model = Model()
    changes = [
        lambda: None,
        lambda: model.cell.weight_hh.data.mul_(2),
        lambda: model.norm.bias.detach().numpy().fill(1),
        lambda: setattr(model.norm, "weight", nn.Parameter(torch.randn(5))),
        lambda: setattr(model, "scale", 0.25),
        lambda: setattr(model, "scale", torch.tensor(2.0)),
        lambda: setattr(model.norm, "eps", 0.3),
        lambda: setattr(model.dropout, "p", 1.0),
        model.eval,
        lambda: setattr(model, "norm", nn.Tanh()),
        lambda: nn.utils.parametrizations.weight_norm(model.cell, "weight_hh"),
        lambda: padless.accelerate(model),
    ]
    for change in changes:
        change()
        model.check(model)


def test_a_new_number_needs_no_new_program():
    from padless.ops.scan._cpu import _forward_program

    model, misses = Model(), []
    for model.scale in (0.1, 0.2, 0.3):
        model.check(model)
        misses.append(_forward_program.cache_info().misses)
    assert len(set(misses)) == 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def write_to_a_view(h):
    h[:, 0].mul_(2)
    return h


def swallow_the_failure(h):
    try:
        return h.sort(1).values
    except Exception:
        return h


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda h: h if h.isfinite().all(1).min() else -h, "dimension 0"),
        (lambda h: h if h.sum(1).tolist() else -h, "control flow on data"),
        (lambda h: h.sort(1).values, "uses sort"),
        (lambda h: torch.stack([h, h * h]).sum(0), "dimension 0"),
        (lambda h: h[:, torch.tensor([2, 0, 1])], "indexes by a tensor"),
        (lambda h: h * (h.detach().to(torch.int64) + 1), "int64"),
        (Reversed.apply, "autograd.Function"),
        (write_to_a_view, "writes to a view"),
        (swallow_the_failure, "uses sort"),
    ],
)
@pytest.mark.usefixtures("cpu_kernels")
def test_a_step_that_cannot_be_fused_is_right_and_warns_once(function, cause):
    def make_step(w):
        return lambda h, x: (function(h @ w + x).tanh(), h)

    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for reverse in (False, True):
            given = torch.randn(4, 3), torch.randn(8, 3)
            check_scan(make_step, [torch.randn(3, 3)], *given, LENGTHS, reverse)
    assert len(caught) == 1
    assert cause in str(caught[0].message)


@pytest.mark.usefixtures("cpu_kernels")
def test_random_numbers_without_rows_are_drawn_at_each_step():
    with pytest.warns(RuntimeWarning, match="calls randn"):
        _, ys = scan_values(lambda _, x: (None, x + torch.randn(1)), None, torch.zeros(5), [5])
    assert len(ys.values.unique()) == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda h: h - h.mean(0),
        lambda h: h / (1 + h.norm()),
        lambda h: h.softmax(0),
        lambda h: h.flip(0),
        lambda h: h.cumsum(0),
        lambda h: h + h[0],
        lambda h: h / h.shape[0],
        lambda h: h @ h.T @ h,
        lambda h: F.batch_norm(h, None, None, training=True),
        lambda h: F.dropout(h, 0.1) - h.mean(0),
    ],
)
def test_a_step_that_mixes_rows_is_refused(function, dtype):
    init, x = torch.zeros(4, 3, dtype=dtype), torch.randn(8, 3, dtype=dtype)
    with pytest.raises(ValueError, match="mixes rows"):
        scan_values(lambda h, x: (function(h) + x, h), init, x, LENGTHS)


def test_a_closed_over_tensor_with_a_row_for_each_sequence_is_refused():
    context = torch.randn(4, 3)
    with pytest.raises(ValueError, match=r"only on all 4.*init"):
        scan_values(lambda h, x: (h + context, h), context, torch.randn(8, 3), LENGTHS)


@pytest.mark.usefixtures("cpu_kernels")
def test_a_step_that_counts_its_calls_is_refused():
    counter = itertools.count()
    for _ in range(2):
        with pytest.raises(ValueError, match="called again"):
            scan_values(lambda _, x: (None, x * next(counter)), None, torch.ones(3), [3])


@pytest.mark.usefixtures("cpu_kernels")
def test_a_tensor_that_escapes_from_a_step_says_so():
    kept = []
    scan_values(lambda _, x: (kept.append(x), x), None, torch.ones(3), [3])
    with pytest.raises(RuntimeError, match="used outside"):
        kept[0] + 1


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"step": 3}, TypeError, "step must be a function"),
        ({"xs": torch.ones(8, 3)}, TypeError, "xs must be a Ragged"),
        ({"xs": ()}, TypeError, "xs must be a Ragged"),
        ({"xs": Ragged.from_list([[[1], [2]]])}, ValueError, "ragged level"),
        (
            {"xs": (Ragged.from_list([[1], []]), Ragged.from_list([[], [1]]))},
            ValueError,
            "scan: xs",
        ),
        ({"init": 0.0}, TypeError, "init must be a dense tensor"),
        ({"init": torch.ones(3, 3)}, ValueError, "each of the 4 sequences"),
        ({"init": torch.ones(4, 3, device="meta")}, ValueError, "init is on meta"),
        ({"reverse": "yes"}, TypeError, "reverse"),
        ({"step": lambda h, x: h}, TypeError, "a pair"),
        ({"step": lambda h, x: ((h, h), h)}, TypeError, r"tensor, got \(tensor, tensor\)"),
        ({"step": lambda h, x: (h[:, :2], h)}, ValueError, "the shape that it was given"),
        ({"step": lambda h, x: (h.double(), h)}, TypeError, "init is torch.float32"),
        ({"step": lambda h, x: (h, 1)}, TypeError, "must return tensors"),
        ({"step": lambda h, x: (h, h.sum())}, ValueError, "a y with a row"),
        ({"step": lambda h, x: (h @ torch.ones(2, 2), h)}, RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_arguments(change, error, match):
    xs = Ragged.from_lengths(torch.ones(8, 3), LENGTHS)
    given = {"step": lambda h, x: (h, x), "init": torch.ones(4, 3), "xs": xs}
    with pytest.raises(error, match=match):
        padless.scan(**(given | change))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_no_items(lengths, dtype):
    w = torch.ones(3, 2, dtype=dtype, requires_grad=True)
    init = torch.randn(len(lengths), 3, dtype=dtype, requires_grad=True)
    final, ys = scan_values(lambda h, x: (h + x, h @ w), init, init.new_ones(0, 3), lengths)
    (final.sum() + ys.values.sum()).backward()
    assert torch.equal(final, init)
    assert ys.values.shape == (0, 2)
    assert torch.equal(init.grad, torch.ones_like(init))
    assert not w.grad.any()


def test_trees_flags_and_strides():
    State = collections.namedtuple("State", "total seen")

    def step(state, x):
        total = torch.where(x["tag"][:, None] == 2, 0, state.total) + x["value"]
        return State(total, state.seen | x["flag"]), [total.argmax(1), None, {"seen": state.seen}]

    init = State(torch.randn(3, 4).T, torch.zeros(4, dtype=torch.bool))
    xs = {"value": torch.randn(3, 8).T, "tag": torch.arange(8) % 3, "flag": torch.arange(8) == 4}
    final, (best, nothing, rest) = scan_values(step, init, xs, LENGTHS)
    expected = each_row_alone(step, init, xs, LENGTHS)
    assert type(final) is State
    torch.testing.assert_close(
        [final, [best.values, nothing, {"seen": rest["seen"].values}]], expected
    )


def test_second_derivatives_see_the_step_as_it_was_called():
    model, x = Model(), torch.randn(8, 3, requires_grad=True)
    ours = model(Ragged.from_lengths(x, LENGTHS))[1]
    theirs = each_row_alone(model.step, torch.zeros(4, 5), x, LENGTHS)[1]
    model.scale, found = 9.0, []
    for y in (ours, theirs):
        (grad,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), model.cell.weight_hh)[0])
    assert_near(*found, 1e-4)


def test_torch_func():
    model, x = Model(), torch.randn(2, 8, 3)

    def loss(x):
        return model(Ragged.from_lengths(x, LENGTHS))[1].sin().sum()

    expected = [torch.autograd.grad(loss(each), each)[0] for each in x.clone().requires_grad_()]
    assert_near(torch.func.vmap(torch.func.grad(loss))(x), torch.stack(expected), 1e-4)
    assert_near(torch.func.jvp(loss, (x[0],), (x[1],))[1], (expected[0] * x[1]).sum(), 1e-4)


@pytest.mark.parametrize("route", ["", "torch"])
def test_autocast_keeps_the_state_s_dtype_and_gives_y_torch_s(route, monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", route)
    layer, x = nn.Linear(3, 3), torch.randn(8, 3)

    def step(h, x):
        h = layer(h + x).tanh()
        return h, h

    expected = scan_values(step, torch.zeros(4, 3), x, LENGTHS)
    with torch.autocast("cpu", torch.bfloat16):
        final, ys = scan_values(step, torch.zeros(4, 3), x, LENGTHS)
    assert (final.dtype, ys.dtype) == (torch.float32, torch.bfloat16)
    assert_near(ys.values, expected[1].values)
    ys.values.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.integration
def test_compile():
    model = Model(reverse=True)
    compiled = torch.compile(model, backend="aot_eager")
    model.check(compiled)
    model.scale = 0.9
    model.check(compiled, [2, 5])


def test_an_exported_program_takes_other_batches_on_any_back_end(monkeypatch):
    model, stored = Model(reverse=True), io.BytesIO()
    example, free = Ragged.from_lengths(torch.randn(8, 3), LENGTHS), {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=[[free, free]]), stored)
    program = torch.export.load(stored).module()
    for route in ("", "reference"):
        monkeypatch.setenv("PADLESS_BACKEND", route)
        model.check(program, [2, 0, 7])

    model.norm = nn.Softmin(0)
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        torch.export.export(model, (example,))

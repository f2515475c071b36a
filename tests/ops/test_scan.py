"""The fused kernel of `scan` against each row alone in float64."""

import math
import random

import pytest
import torch
from scans import check_scan, scan_values
from support import BACKENDS, assert_near
from torch.nn import functional as F

from padless._backend import CPU_BUILDS, native
from padless.ops.scan import _cpu

CPU_KERNELS = [backend for backend in BACKENDS if backend.name in CPU_BUILDS]

# A step that fell back to the loop would prove nothing here.
pytestmark = pytest.mark.filterwarnings("error:padless.scan")

# Each takes two tensors [rows, 6] of numbers near [-2, 2].
EXPRESSIONS = """
a + b; a - 2; 1 - a; 3 * a * b; a / (b * b + 1); 2 / (a.abs() + 1); -a; torch.add(a, b, alpha=0.5)
a.exp(); a.expm1(); a.exp2(); (a * a + 0.1).log(); a.abs().log1p(); (a * a + 1).log2(); a.erf()
(a * a + 1).sqrt(); (a * a + 1).rsqrt(); a**2 + b**3; (a * a + 1) ** -1.7; (a * a + 1) ** b; 2**a
a.sin() + b.cos(); (a / 3).tan(); a.atan(); torch.atan2(a, b); a.sinh() + b.cosh(); a.asinh()
(a / 9).asin() + (b / 9).acos() * (a / 9).atanh(); a.erfc(); a.sigmoid().logit(); a.square()
a.sign() * b; a.floor() + b.ceil() + a.round() + b.trunc() + a.frac(); (a * a + 1).reciprocal()
a.tanh(); F.relu(a); F.relu6(a * 5); F.leaky_relu(a, 0.2); F.elu(a, 0.7); F.selu(a); F.celu(a, 2)
F.gelu(a); F.gelu(a, approximate="tanh"); F.silu(a); F.mish(a); F.softplus(a * 9, 2); F.softsign(a)
F.logsigmoid(a * 20); F.hardtanh(a); F.hardsigmoid(a * 3); F.hardswish(a * 3); F.tanhshrink(a)
F.softshrink(a); F.hardshrink(a); F.threshold(a, 0.1, 2.0); F.glu(a); F.prelu(a, v)
a.clamp(-0.5, 0.5); a.clamp(max=b); a.clamp_min(0); torch.maximum(a, b); torch.min(a, b)
torch.maximum(a.relu(), b.relu()); torch.logaddexp(a, b); a.lerp(b, 0.3); torch.lerp(a, b, a)
torch.addcmul(a, a, b, value=2); torch.where(a > b, a, 0.5); a.where((a < 0) | ~(b >= 1), b)
a.masked_fill((a <= b) & (b != 0), 1); (a > 0).float() * b; (a > 0) * b; a.detach() * a
a * (a > 0).any(1, keepdim=True) + (b > -1).all(-1)[:, None]; (a / 0).nan_to_num(0, 1, -1).detach()
a.sum(1); a.mean(-1, keepdim=True) * b; a.amax(1); a.amin(1); a.relu().amax(1); a.logsumexp(1)
a.max(1).values; a.round().add(a - a.detach()).min(1)[0]; a * a.argmax(1, keepdim=True)
a.var(1); a.std(-1, correction=0); a.norm(dim=1); torch.linalg.vector_norm(a, 1, 1); F.normalize(a)
a.softmax(1); F.log_softmax(a, -1); a.view(-1, 2, 3).softmax(1); a.cumsum(1)
a.view(-1, 3, 2).cumsum(1); a.view(-1, 3, 1, 2).sum((1, 3)); (a[:, :, None] + w).logsumexp(1)
F.layer_norm(a, (6,), v, v); F.rms_norm(a, [6], v); F.layer_norm(a.view(-1, 2, 3), (3,))
F.group_norm(a, 2, v, v); F.batch_norm(a, v.detach(), v.detach() ** 2, v, v)
a[:, 1:4] * b[:, ::2]; a[..., -1]; torch.cat([a, b[:, :1], a], 1); torch.stack([a, b], -1)
a.chunk(4, 1)[2]; a.split([1, 5], -1)[1]; a.unbind(1)[3]; a.flip(1); a.roll(2, 1); a[:, [0, 0, 5]]
a.view(a.size(0), 2, 3).transpose(1, 2).flatten(1); a.repeat(1, 2); a[:, :1].expand_as(b)
torch.cat([v.expand(a.shape[0], -1), a], 1); a + torch.zeros(a.shape) + a.new_ones(a.size(0), 1)
torch.full_like(a, 2) * a; a * v + v[0]; a * v[None]; F.linear(F.linear(a, w, v).tanh(), w[:4])
a @ w + b @ w.T; a @ v; torch.addmm(v, a, w, alpha=2); a.view(-1, 2, 3) @ w[:3]
(w @ a[:, :, None]); torch.bmm(a.view(-1, 2, 3), b.view(-1, 3, 2)); a @ w * w.sum(0)
torch.einsum("bhd,hde->bhe", a.view(-1, 2, 3), w.view(2, 3, 6)); torch.einsum("bi,bj->bij", a, b)
torch.einsum("...i,ji->...j", a, w); a.clone().mul_(b).add_(1); F.relu(a + b, inplace=True)
"""
LINES = [line.split("; ") for line in EXPRESSIONS.strip().splitlines()]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[0])
def test_each_function_and_its_gradient(backend, line):
    for text in line:

        def make_step(w, v, text=text):
            names = {"torch": torch, "F": F, "w": w, "v": v}
            return lambda a, b: (b, eval(text, {**names, "a": a, "b": b}))

        weights = torch.randn(6, 6), torch.randn(6)
        try:
            check_scan(make_step, weights, torch.randn(2, 6), torch.randn(3, 6), [2, 1])
        except AssertionError as error:
            raise AssertionError(f"{text}: {error}") from None


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "erf", "sigmoid", "tanh", "sqrt"])
def test_elementary_functions_hold_over_the_whole_range(backend, name):
    sizes = torch.cat([torch.logspace(-30, 38, 300), torch.linspace(0, 86, 300)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan, 88.7, -1])])[None]
    _, ys = scan_values(lambda _, x: (None, getattr(x, name)()), None, x, [1])
    expected = getattr(x.double(), name)().float()
    torch.testing.assert_close(ys.values, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


def generate(seed):
    """A random step: its weights, the widths of its state and inputs, and a maker of it."""
    draw, weights, plan = random.Random(seed), [], []
    sizes = [draw.choice([1, 3, 8, 17, 32, 70]) for _ in range(2)]
    states, inputs = ([draw.choice(sizes) for _ in range(draw.randint(1, 3))] for _ in range(2))
    widths = states + inputs

    def weight(*shape):
        if (
            reused := [k for k, w in enumerate(weights) if w.shape == shape]
        ) and draw.random() < 0.3:
            return draw.choice(reused)
        weights.append(torch.randn(shape) * shape[-1] ** -0.5)
        return len(weights) - 1

    def add(width, function):
        plan.append(function)
        widths.append(width)
        return len(widths) - 1

    def pick(width=None):
        a = draw.randrange(len(widths)) if draw.random() < 0.6 else len(widths) - 1
        if width in (None, widths[a]):
            return a
        if widths[a] > width and draw.random() < 0.7:
            start = draw.randint(0, widths[a] - width)
            return add(width, lambda v, w: v[a][:, start : start + width])
        return linear(a, width)

    def linear(a, width):
        k, bias = weight(width, widths[a]), weight(width) if draw.random() < 0.5 else None
        return add(width, lambda v, w: F.linear(v[a], w[k], None if bias is None else w[bias]))

    def grow():
        a, kind = pick(), draw.randrange(9)
        n = widths[a]
        if kind < 2:
            linear(a, draw.choice(sizes))
        elif kind < 5:
            b = pick(draw.choice([n, n, n, 1]))
            f = draw.choice([torch.add, torch.add, torch.sub, lambda x, y: x * y.sigmoid()])
            add(n, lambda v, w: f(v[a], v[b]))
        elif kind == 5:
            f = draw.choice([torch.tanh, F.silu, F.softplus, lambda x: x.softmax(1), torch.sin])
            add(n, lambda v, w: f(v[a]))
        elif kind == 6:
            b = pick()
            add(n + widths[b], lambda v, w: torch.cat([v[a], v[b]], 1))
        elif kind == 7:
            k, norm = weight(n), draw.choice([F.layer_norm, F.rms_norm])
            add(n, lambda v, w: norm(v[a], (n,), w[k], eps=0.5))
        else:
            f = draw.choice([torch.mean, torch.logsumexp])
            add(1, lambda v, w: f(v[a], 1, keepdim=True))

    def bounded(a):
        return a if a < len(states + inputs) else add(widths[a], lambda v, w: v[a].tanh() / 2)

    for _ in range(draw.randint(0, 14)):
        grow()
    new, ys = [bounded(pick(n)) for n in states], [pick() for _ in range(draw.randint(0, 2))]

    def make_step(*w):
        def step(state, x):
            v = [*state, *x]
            for function in plan:
                v.append(function(v, w))
            return tuple(v[k] for k in new), tuple(v[k] for k in ys)

        return step

    return weights, states, inputs, make_step


@pytest.mark.parametrize("seed", range(40))
def test_generated_programs(backend, seed):
    weights, states, inputs, make_step = generate(seed)
    lengths = [[4, 0, 1, 6, 2], [1], [0, 3], [2] * 7][seed % 4]
    init = tuple(torch.randn(len(lengths), n) for n in states)
    xs = tuple(torch.randn(sum(lengths), n) for n in inputs)
    # Where scan is a loop over torch's functions, float32 would measure only their rounding.
    exact = {} if backend.name in CPU_BUILDS else {"dtype": torch.float64, "tolerance": 1e-10}
    check_scan(make_step, weights, init, xs, lengths, reverse=seed % 3 == 0, **exact)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seed", range(100, 104))
def test_many_blocks_chunks_and_threads_agree_with_the_float64_loop(backend, seed, threads):
    torch.set_num_threads(threads)
    weights, states, inputs, make_step = generate(seed)
    lengths = [*torch.randint(9, (310,)).tolist(), 40]
    given = [*weights, *(torch.randn(311, n) for n in states)]
    given += [torch.randn(sum(lengths), n) for n in inputs]

    def run(dtype):
        leaves = [x.to(dtype).requires_grad_() for x in given]
        step, rest = make_step(*leaves[: len(weights)]), leaves[len(weights) :]
        init, xs = tuple(rest[: len(states)]), tuple(rest[len(states) :])
        final, ys = scan_values(step, init, xs, lengths, reverse=seed % 2 == 0)
        found = torch.cat([y.flatten() for y in (*final, *(y.values for y in ys))])
        grads = torch.autograd.grad(found.sin().sum(), leaves, materialize_grads=True)
        return found, torch.cat([grad.flatten() for grad in grads])

    for ours, theirs in zip(run(torch.float32), run(torch.float64), strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize("hidden", [5, 300])  # the second is deeper than a block of a product
def test_torch_s_cells(backend, kind, hidden):
    cell = getattr(torch.nn, kind)(7, hidden)
    names, weights = zip(*((n, w.detach()) for n, w in cell.named_parameters()), strict=True)

    def make_step(*weights):
        def step(state, x):
            state = torch.func.functional_call(
                cell, dict(zip(names, weights, strict=True)), (x, state)
            )
            return state, state[0] if kind == "LSTMCell" else state

        return step

    h = torch.randn(3, hidden)
    check_scan(
        make_step, weights, (h, -h) if kind == "LSTMCell" else h, torch.randn(5, 7), [3, 0, 2]
    )


def test_dropout_draws_for_each_item_and_backward_sees_the_same(backend):
    x = torch.ones(3000, 19, requires_grad=True)

    def run():
        def step(_, x):
            return None, (F.dropout(x, 0.25), F.dropout(x, 0.25), torch.randn_like(x))

        return [y.values for y in scan_values(step, None, x, [30] * 100)[1]]

    torch.manual_seed(3)
    first, second, normal = run()
    kept = (first > 0).float()
    assert_near(first.unique(), torch.tensor([0, 4 / 3]))
    for others in (second, first.roll(1, 0), first.roll(1, 1), first.roll(30, 0), run()[0]):
        assert abs((kept * (others > 0)).mean() - 0.75**2) < 0.01
    assert abs(normal.mean()) < 0.02
    assert abs(normal.std() - 1) < 0.02
    for twice in (False, True):  # the second goes through the graph's reference
        (grad,) = torch.autograd.grad(first.sum(), x, retain_graph=True, create_graph=twice)
        assert torch.equal(grad, first)
    torch.manual_seed(3)
    torch.set_num_threads(1)
    assert torch.equal(run()[0], first)


@pytest.mark.parametrize("backend", CPU_KERNELS, indirect=True, ids=lambda backend: backend.name)
def test_a_damaged_program_is_refused_or_stays_within_its_memory(backend, monkeypatch):
    """The second half is for the sanitizer to judge."""
    module, calls, w = native(), [], torch.randn(5, 5, requires_grad=True)

    def step(h, x):
        h = F.layer_norm(h @ w + x, (5,)).softmax(1)[:, [4, 0, 0, 2, 2]] * w[0]
        return h, F.dropout(h)

    kernel = module.scan
    monkeypatch.setattr(module, "scan", lambda *args: (calls.append(args), kernel(*args)))
    scan_values(step, torch.ones(2, 5), torch.ones(4, 5), [3, 1])[1].values.sum().backward()
    assert len(calls) == 2
    draw, refused = random.Random(0), 0
    for _ in range(1500):
        program, operands, _ = draw.choice(calls)
        name = draw.choice(["instructions"] * 6 + ["buffers", "indices"])
        table = getattr(program, name).clone()
        table.view(-1)[draw.randrange(table.numel())] = draw.choice(
            [-2, -1, 0, 1, 2, 3, 7, 44, 2**40]
        )
        try:
            kernel(program._replace(**{name: table}), operands, 1)
        except ValueError:
            refused += 1
    assert 500 < refused < 1500


@pytest.mark.usefixtures("cpu_kernels")
def test_inference_saves_nothing_and_an_lstm_saves_six_numbers_a_unit(monkeypatch):
    cell, sizes, pooled = torch.nn.LSTMCell(3, 8), [], _cpu.pooled_empty
    monkeypatch.setattr(_cpu, "pooled_empty", lambda shape: (sizes.append(shape), pooled(shape))[1])

    def run():
        init = torch.zeros(2, 8), torch.zeros(2, 8)
        scan_values(lambda state, x: (cell(x, state), None), init, torch.ones(5, 3), [2, 3])

    with torch.no_grad():
        run()
    assert sizes == []
    run()
    assert sizes == [(5, 6 * 8)]

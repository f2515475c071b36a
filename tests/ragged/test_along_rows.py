"""Along the ragged dimension, a function means what it does on each row alone."""

import math

import pytest
import torch
from support import also_on_torch, assert_near
from torch.nn import functional as F
from torch.testing import assert_close

from padless import Ragged

KERNELS = ["softmax", "log_softmax", "logsumexp", "cumsum", "sum", "mean"]
X = Ragged.from_list([[3.0, 1.0, 3.0, 2.0], [], [5.0]])


def joined(result):
    return result.values if isinstance(result, Ragged) else result


def by_rows(name, values, lengths):
    rows = [getattr(row, name)(0) for row in values.split(lengths)]
    return torch.stack(rows) if name in ("logsumexp", "sum", "mean") else torch.cat(rows)


@also_on_torch
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("lengths", "item", "scale"),
    [
        ([*range(1, 40), 1, 1], (), 1),
        ([3, 17, 1] * 9, (), 60),  # beyond what needs no shift
        ([5, 4097, 2, 2048, 2049], (), 1),
        ([9, 1, 1500], (2,), 30),
        ([2, 600, 7], (2, 2), 1),
        ([4, 1, 2100], (3,), 1),
        ([1, 6, 530, 3], (70,), 1),
    ],
    ids=["short", "large", "long", "pairs", "fours", "odd", "wide"],
)
def test_results_and_gradients_match_each_row_alone(backend, name, lengths, item, scale):
    values = (torch.randn(sum(lengths), *item) * scale).to(backend.device).requires_grad_()
    exact = values.detach().double().requires_grad_()
    actual = joined(getattr(Ragged.from_lengths(values, lengths), name)(1))
    expected = by_rows(name, exact, lengths)
    upstream = torch.randn_like(actual)
    assert_near(actual, expected)
    assert_near(
        torch.autograd.grad(actual, values, upstream)[0],
        torch.autograd.grad(expected, exact, upstream.double())[0],
    )


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("length", [2, 3000])
@pytest.mark.parametrize("item", [(), (5,)], ids=str)
def test_empty_rows_nans_and_infinities_stay_in_their_rows(backend, name, length, item):
    inf = math.inf
    starts = [[1.0], [math.nan], [2.0], [inf], [-inf], [1e30], [0.5]]
    rows = [torch.tensor(start + [0.25] * length) for start in starts]
    rows += [torch.zeros(0), torch.tensor([-inf] * length), torch.tensor([-inf] * length + [1.0])]
    lengths = [len(row) for row in rows]
    values = torch.cat(rows).view(-1, *[1] * len(item)).expand(-1, *item).to(backend.device)
    actual = joined(getattr(Ragged.from_lengths(values, lengths), name)(1))
    assert_close(actual, by_rows(name, values.double(), lengths).float(), equal_nan=True)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes_and_batches_with_nothing_in_them(backend, name, dtype):
    values = torch.randn(400, 3, device=backend.device).to(dtype)
    actual = joined(getattr(Ragged.from_lengths(values, [399, 1]), name)(1))
    assert actual.dtype == dtype
    assert_near(actual, by_rows(name, values.double(), [399, 1]))
    for lengths in ([], [0, 0]):
        assert getattr(Ragged.from_lengths(values[:0], lengths), name)(1).shape[0] == len(lengths)


@pytest.mark.large
@pytest.mark.parametrize("name", ["softmax", "cumsum"])
def test_the_thread_count_changes_no_bit(backend, name):
    x = Ragged.from_lengths(torch.randn(300_000), [7] * 10_000 + [230_000]).to(backend.device)
    found = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(getattr(x, name)(1).values)
    assert torch.equal(*found) or backend.device != "cpu"


@pytest.mark.parametrize("name", KERNELS)
def test_second_derivatives_and_vmap(name):
    def function(values):
        return joined(getattr(Ragged.from_lengths(values, [3, 1, 2]), name)(1))

    def second(values):
        (first,) = torch.autograd.grad(function(values).sin().sum(), values, create_graph=True)
        return torch.autograd.grad(first.square().sum(), values)[0]

    values = torch.randn(6, 2, requires_grad=True)
    assert_close(second(values), second(values.double()).float())
    assert_close(torch.func.vmap(function)(torch.stack([values, -values]))[1], function(-values))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, dim: x.amax(dim),
        lambda x, dim: torch.amin(x, dim=[dim], keepdim=True),
        lambda x, dim: x.argmax(dim),
        lambda x, dim: x.argmin(dim=dim),
        lambda x, dim: x.max(dim).values,
        lambda x, dim: torch.min(x, dim).indices,
        lambda x, dim: x.flip(dim),
        lambda x, dim: torch.flip(x, [dim]),
        lambda x, dim: x.diff(dim=dim),
        lambda x, dim: torch.diff(x, 2, dim),
        lambda x, dim: x.sort(dim=dim, stable=True).values,
        lambda x, dim: x.sort(dim=dim, descending=True, stable=True).indices,
        lambda x, dim: (x + 0.01 * x.cumsum(dim)).topk(1, dim).values,
        lambda x, dim: x.gather(dim, x.argsort(dim=dim, stable=True).flip(dim)),
        lambda x, dim: torch.cat([x, 2 * x.flip(dim), x], dim),
        lambda x, dim: F.softmin(x, dim),
        lambda x, dim: F.log_softmax(x, dim=dim, dtype=torch.float64),
        lambda x, dim: (x > 0).any(dim),
        lambda x, dim: (x >= 0).all(dim),
        lambda x, dim: (x > 0).cumsum(dim),
        lambda x, dim: (x.long() * 2**55 + 1).sum(dim),
        lambda x, dim: x - x.mean(dim, keepdim=True),
    ],
)
@pytest.mark.parametrize("item", [(), (3,)], ids=str)
def test_each_function_matches_each_row_alone_at_either_level(function, item):
    values = torch.randint(-2, 3, (14, *item)).float().requires_grad_()
    x = Ragged.from_lengths(values, [4, 1, 7, 2])
    found, expected = list(function(x, 1)), [function(row, 0) for row in x]
    assert_close(found, expected)
    if expected[0].requires_grad:
        losses = [
            sum((i + 1) * r.sin().sum() for i, r in enumerate(rows)) for rows in (found, expected)
        ]
        assert_close(*(torch.autograd.grad(loss, values) for loss in losses))
    nested = function(Ragged.from_lengths(x, [1, 0, 3]), 2)
    assert_close(list(nested.values), expected)


def test_the_worked_examples():
    assert X.positions().tolist() == [[0, 1, 2, 3], [], [0]]
    assert X.row_ids().tolist() == [[0, 0, 0, 0], [], [2]]
    assert X.shift().tolist() == [[0, 3, 1, 3], [], [0]]
    assert X.shift(-2, fill=9).tolist() == [[3, 2, 9, 9], [], [9]]
    assert X.shift(10**30).tolist() == [[0] * 4, [], [0]]
    assert X.slice(1, 3).tolist() == [[1, 3], [], []]
    assert X.slice(torch.tensor([-3, 5, 0]), [-1, 9, 9]).tolist() == [[1, 3], [], [5]]
    assert X.windows(2, 2).tolist() == [[[3, 1], [3, 2]], [], []]
    assert X.windows(3).tolist() == [[[3, 1, 3], [1, 3, 2]], [], []]
    assert X.diff(dim=1).tolist() == [[-2, 2, -1], [], []]
    assert [part.tolist() for part in X.topk(2, 1)] == [[[3, 3], [], [5]], [[0, 2], [], [0]]]
    assert torch.cat([torch.zeros(3, 1), X], 1).tolist() == [[0, 3, 1, 3, 2], [0], [0, 5]]
    assert X[[0, 2]].gather(1, torch.tensor([[3], [0]])).tolist() == [[2], [5]]
    nested = Ragged.from_list([[[1], [2, 3]], [[4]]])
    assert nested.flip(1).tolist() == [[[2, 3], [1]], [[4]]]
    assert torch.cat([nested, nested.slice(1)], 1).tolist() == [[[1], [2, 3], [2, 3]], [[4]]]


def test_gradients_flow_through_shifts_and_windows():
    values = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    for function in (lambda x: x.shift(1), lambda x: x.windows(2), lambda x: x.slice([1, 0, 0])):
        assert torch.autograd.gradcheck(lambda v, f=function: f(X.with_values(v)).values, values)


@pytest.mark.parametrize("batch_first", [True, False])
def test_left_padding_comes_back(batch_first):
    padded = X.to_padded(math.nan, 6, batch_first, padding_side="left")
    assert torch.equal(Ragged.from_padded(padded, X.lengths, batch_first, padding_side="left"), X)


def test_row_dropout_has_one_mask_for_a_row():
    x = Ragged.from_lengths(torch.ones(7, 200), [4, 0, 3])
    first, _, last = x.row_dropout(0.75)
    assert first.unique().tolist() == [0, 4]
    assert (first == first[0]).all() and (last == last[0]).all() and (first[0] != last[0]).any()
    assert (x * math.inf).row_dropout(1.0).values.eq(0).all()
    assert x.row_dropout(training=False) is x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: X.amax(1), IndexError, "amax: row 1 is empty. padless.pool"),
        (lambda: X.long().softmax(1), TypeError, "floating point, got torch.int64"),
        (lambda: X.gather(1, X.long()), IndexError, "index 5 is out of range for row 2"),
        (lambda: torch.cat([X, X[:2]], 1), ValueError, "3 rows and another 2"),
        (lambda: X.slice([0, 1]), ValueError, "start must be .* each of the 3 rows, got 2"),
        (lambda: X.windows(0), ValueError, "size must be at least 1, got 0"),
        (lambda: X.long().shift(fill=0.5), ValueError, "fill must be a whole number"),
        (lambda: Ragged.from_lengths(X, [3]).sum(1), ValueError, "inner ragged dimension first"),
        (lambda: X.narrow(1, 0, 1), ValueError, r"Use batch\.slice"),
        (lambda: torch.roll(X, 1, 1), TypeError, r"Use batch\.shift"),
    ],
)
def test_a_refusal_says_what_to_do(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Everything(torch.nn.Module):
    def forward(self, x):
        weights = torch.cat([x, x.shift().flip(1)], 1).softmax(1).cumsum(1)
        places = x.positions()[..., None] + x.row_ids()[..., None]
        parts = [weights.sum(1), (x * places).mean(1), x.amax(1), x.logsumexp(1), x.argmax(1)]
        parts += [x.log_softmax(1).diff(dim=1).sum(1), x.windows(2).sum(2).sum(1)]
        return torch.cat([*parts, x.slice(x.lengths // 2).sum(1)], 1)


class Sorted(torch.nn.Module):
    def forward(self, x):
        return x.sort(1).values.topk(2, 1).values.sum(1)


def batch(lengths):
    return Ragged.from_lengths(torch.randn(sum(lengths), 3), lengths)


@pytest.mark.integration
@pytest.mark.parametrize("model", [Everything(), Sorted()], ids=["everything", "sorted"])
def test_compiling_whole_and_exporting(model):
    x = batch([3, 1, 5])
    x.values.requires_grad_()
    torch.compiler.reset()
    runs = (model, torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), x.values)) for y in (r(x) for r in runs)))
    dynamic = [[{0: torch.export.Dim.DYNAMIC}] * 2]
    program, other = (
        torch.export.export(model, (batch([3, 2]),), dynamic_shapes=dynamic),
        batch([1, 9, 2]),
    )
    assert_close(program.module()(other), model(other))


@pytest.mark.integration
def test_the_common_functions_reach_onnx():
    import onnxruntime

    model, dynamic = Everything().eval(), [[{0: torch.export.Dim.DYNAMIC}] * 2]
    program = torch.onnx.export(model, (batch([3, 2]),), dynamic_shapes=dynamic, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for x in (batch([1, 9, 2]), batch([1])):
        (found,) = session.run(None, {"x_values": x.values.numpy(), "x_offsets": x.offsets.numpy()})
        assert_close(torch.from_numpy(found), model(x))

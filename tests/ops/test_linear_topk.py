import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    INTERPRETED,
    KERNELS,
    TOLERANCE,
    also_on_torch,
    assert_near,
    raises_soon,
    strided,
)

from padless import Ragged, linear_topk
from padless._core import projection

INF, NAN = torch.inf, torch.nan


@pytest.fixture
def device(backend, monkeypatch):
    """The back end's device. The torch and Triton back ends get chunks of a few scores."""
    monkeypatch.setattr(projection, "chunk_shape", lambda x, rows: (37, 5 + rows // 3))
    monkeypatch.setattr(projection, "whole_rows", lambda items, *_: min(items, 5 + items // 3))
    return backend.device


def whole_numbers(*shape, device="cpu"):
    """Their products are exact in any order, and often tie."""
    return torch.randint(-3, 4, shape, device=device).float()


def histories(queries, rows, longest, device="cpu"):
    lengths = torch.randint(longest + 1, (queries,))
    return Ragged.from_lengths(torch.randint(rows, (int(lengths.sum()),)), lengths).to(device)


def reference(*args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADLESS_BACKEND", "reference")
        return linear_topk(*args, **kwargs)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_the_reference_sorts_each_querys_remaining_ids():
    x, weight, bias = whole_numbers(6, 3), whole_numbers(12, 3), whole_numbers(12)
    exclude = histories(6, 12, 20)
    scores, ids = reference(x, weight, 7, bias, exclude=exclude)
    for q, row in enumerate((x @ weight.T + bias).tolist()):
        best = sorted((-row[i], i) for i in range(12) if i not in exclude[q]) + [(INF, -1)] * 7
        assert list(zip((-scores[q]).tolist(), ids[q].tolist(), strict=True)) == best[:7]


@given(
    queries=st.sampled_from([0, 1, 3] if INTERPRETED else [0, 1, 3, 5, 17, 140]),
    rows=st.sampled_from([1, 7, 100, 613]),
    width=st.sampled_from([0, 1, 8, 19]),
    k=st.sampled_from([0, 1, 10] if INTERPRETED else [0, 1, 10, 10, 90, 700]),
    longest=st.sampled_from([None, 3, 200]),
    dtype=st.sampled_from([torch.float32, *TOLERANCE]),
    biased=st.booleans(),
    contiguous=st.booleans(),
    threads=st.sampled_from([1, 2, 3]),
)
@also_on_torch
def test_the_result_is_the_references(
    device, queries, rows, width, k, longest, dtype, biased, contiguous, threads
):
    torch.set_num_threads(threads)
    shapes = [(queries, width), (rows, width), (rows,)]
    x, weight, bias = (whole_numbers(*shape, device=device).to(dtype) for shape in shapes)
    if not contiguous:
        x, weight, bias = map(strided, (x, weight, bias))
    exclude = None if longest is None else histories(queries, rows, longest, device)
    arguments = x, weight, k, bias if biased else None
    assert_same(linear_topk(*arguments, exclude=exclude), reference(*arguments, exclude=exclude))


@pytest.mark.parametrize(("queries", "rows", "k"), [(8, 300, 3), (1, 17_000, 12), (1, 1200, 1100)])
def test_many_queries_rows_or_results(device, queries, rows, k):
    shapes = [(queries, 4), (rows, 4), (rows,)]
    x, weight, bias = (whole_numbers(*shape, device=device) for shape in shapes)
    arguments, exclude = (x, weight, k, bias), histories(queries, rows, 600, device)
    assert_same(linear_topk(*arguments, exclude=exclude), reference(*arguments, exclude=exclude))


# torch's products round an entry according to its place, so only the CPU kernels promise this.
@pytest.mark.parametrize("backend", KERNELS, indirect=True, ids=lambda backend: backend.name)
@pytest.mark.large
@pytest.mark.parametrize(("queries", "rows"), [(1, 30_011), (9, 9001), (530, 301)])
def test_equal_rows_tie_exactly_with_any_number_of_threads(backend, queries, rows):
    x, distinct = torch.randn(queries, 33), torch.randn(rows // 3 + 1, 33)
    weight, exclude = distinct.repeat(3, 1)[:rows], histories(queries, rows, 30)
    torch.set_num_threads(1)
    scores, ids = linear_topk(x, weight, rows)
    by_id = torch.zeros_like(scores).scatter(1, ids, scores)
    assert_near(by_id, x.double() @ weight.double().T)
    assert torch.equal(by_id, by_id[:, : len(distinct)].repeat(1, 3)[:, :rows])
    assert torch.equal(ids, by_id.argsort(dim=1, descending=True, stable=True))
    expected = linear_topk(x, weight, 20, exclude=exclude)
    for threads in (2, 7, 16):
        torch.set_num_threads(threads)
        assert_same(linear_topk(x, weight, 20, exclude=exclude), expected)


@pytest.mark.parametrize("queries", [1] if INTERPRETED else [1, 9])
@pytest.mark.parametrize("k", [1, 3, 40, 97, 100])
@also_on_torch
def test_nan_comes_first_and_minus_infinity_before_the_padding(device, queries, k):
    bias = torch.tensor([-INF, 0.0, -NAN, INF, -0.0, NAN, -1.0, -INF, 1e-42, -3e38] * 10)
    x, weight = torch.zeros(queries, 2, device=device), torch.ones(100, 2, device=device)
    exclude = Ragged.from_list([[0, 2, 97]] * queries).to(device)
    ranked = [[2, 5], [3], [8], [1, 4], [6], [9], [0, 7]]
    expected = [i for same in ranked for i in range(100) if i % 10 in same and i not in (0, 2, 97)]
    scores, ids = linear_topk(x, weight, k, bias.to(device), exclude=exclude)
    assert ids.tolist() == [[*expected, -1, -1, -1][:k]] * queries
    assert_same(scores.cpu(), torch.cat([bias, torch.tensor([-INF])])[ids.cpu()])


@pytest.mark.large
@pytest.mark.parametrize("sign", [1, -1])
@also_on_torch
def test_scores_in_order(device, sign):
    weight = sign * torch.arange(2000.0, device=device)[:, None]
    ids = linear_topk(torch.ones(9, 1, device=device), weight, 300)[1]
    assert ids.tolist() == [list(range(2000))[::-sign][:300]] * 9


def test_any_shape_of_queries_and_an_empty_table():
    x, weight = whole_numbers(6, 4), whole_numbers(9, 4)
    scores, ids = linear_topk(x, weight, 3)
    assert_same(linear_topk(x[1], weight, 3), (scores[1], ids[1]))
    assert_same(linear_topk(x.view(2, 3, 4), weight, 3)[1], ids.view(2, 3, 3))
    batch = linear_topk(Ragged.from_lengths(x, [2, 4]), weight, 3)[1]
    assert batch.tolist() == [ids[:2].tolist(), ids[2:].tolist()]
    assert_same(linear_topk(x, weight, 3, exclude=Ragged.from_list([[]] * 6))[1], ids)
    assert linear_topk(x, weight[:0], 2)[1].tolist() == [[-1, -1]] * 6


@pytest.mark.parametrize("wrong", [-1, 9, 2**32])
@also_on_torch
def test_a_bad_excluded_id_names_its_place(device, wrong):
    x, weight = torch.ones(3, 2, device=device), torch.ones(9, 2, device=device)
    exclude = Ragged.from_list([[1], [], [4, wrong]]).to(device)
    with raises_soon(IndexError, f"id {wrong} at position 1 of row 2 of exclude .* 9 rows"):
        linear_topk(x, weight, 2, exclude=exclude)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": -1}, ValueError, "k must be at least 0"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must have shape \[9\]"),
        ({"exclude": torch.zeros(3, 2).long()}, TypeError, "exclude must be a Ragged"),
        ({"exclude": Ragged.from_list([[1]])}, ValueError, "exclude has 1 rows, but x has 3"),
        ({"exclude": Ragged.from_list([[0.5]] * 3, ragged_dims=1)}, TypeError, "must be integers"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        linear_topk(**{"x": torch.ones(3, 2), "weight": torch.ones(9, 2), "k": 2} | change)


def test_scores_are_differentiable():
    leaves = [torch.randn(s, dtype=torch.float64).requires_grad_() for s in [(2, 3), (5, 3), (5,)]]
    exclude = Ragged.from_list([[0, 1, 3], []])

    def scores(x, weight, bias):
        return linear_topk(x, weight, 3, bias, exclude=exclude)[0].clamp_min(-99)

    assert torch.autograd.gradcheck(scores, leaves, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(scores, leaves)
    expected = torch.autograd.grad(scores(*leaves).sum(), leaves[0])[0]
    assert_near(torch.func.grad(lambda x: scores(x, *leaves[1:]).sum())(leaves[0]), expected)


@also_on_torch
def test_autocast_ranks_in_float32(device):
    x, weight = torch.randn(5, 8, device=device).bfloat16(), torch.randn(300, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = linear_topk(x, weight, 20)
    assert_same(actual, linear_topk(x.float(), weight, 20))


class Recommender(torch.nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k, self.weight = k, torch.nn.Parameter(whole_numbers(12, 3))
        self.bias = torch.nn.Parameter(torch.tensor([-INF, 1.0, 0.0] * 4))

    def forward(self, x, ids, offsets):
        return linear_topk(x, self.weight, self.k, self.bias, exclude=Ragged(ids, offsets))


def request(queries):
    seen = histories(queries, 12, 15)
    return whole_numbers(queries, 3), seen.values, seen.offsets


DYNAMIC = [{0: torch.export.Dim.DYNAMIC}] * 3


@pytest.mark.large
def test_compiled_and_exported():
    model, other = Recommender(8), request(7)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(model, request(5), dynamic_shapes=DYNAMIC).module()
    assert_same(exported(*other), model(*other))
    assert_same(compiled(*other), model(*other))
    grads = [torch.autograd.grad(f(*other)[0].sum(), model.weight) for f in (compiled, model)]
    assert_same(*grads)


@pytest.mark.large
@pytest.mark.integration
@pytest.mark.parametrize("k", [8, 14])
def test_onnx(k):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = Recommender(k).eval()
    program = torch.onnx.export(model, request(5), dynamic_shapes=DYNAMIC, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(inputs):
        pairs = zip(session.get_inputs(), inputs, strict=True)
        return tuple(
            map(torch.from_numpy, session.run(None, {a.name: b.numpy() for a, b in pairs}))
        )

    nothing_seen = whole_numbers(1, 3), torch.arange(0), torch.tensor([0, 0])
    for inputs in (request(7), nothing_seen):
        assert_same(run(inputs), model(*inputs))
    with pytest.raises(Exception, match="out of data bounds"):
        run((whole_numbers(1, 3), torch.tensor([-1]), torch.tensor([0, 1])))

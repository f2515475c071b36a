"""The lookup and update kernels on tiles so small that little data takes every path.

Each address is checked, as is each claim of alignment, and errors wait as they do on a GPU.
"""

import copy

import numpy as np
import pytest
import torch
from support import INTERPRETED, assert_near
from torch.autograd import grad

import padless
from padless import Ragged, embedding, embedding_bag, embedding_bags, optim, pool
from padless._core import late_errors
from padless.ops.tables import sum_by_id

if not INTERPRETED:
    pytest.skip("needs TRITON_INTERPRET=1", allow_module_level=True)

import interpreter
from bags import bag_by_bag, bags_of, exact, five_rows
from triton.runtime.interpreter import TensorHandle

from padless._core.gpu import launch
from padless.ops.tables._triton import bags, updates, uses

# One bag is in several pieces, and one row's uses fill several pieces of the sorted order.
LENGTHS = [2, 0, 27, 1]
IDS = [3, 0, *[1] * 11, 0, 2, 4, 2, *[1] * 10, 2, 0, 4]


@pytest.fixture
def launches(backend, monkeypatch):
    """The kernels launched so far. Their faults are raised only by `raise_deferred`."""
    monkeypatch.setattr(bags, "TILE", (4, 4, 2, 32))
    monkeypatch.setattr(bags, "PIECES", (12, 64))
    monkeypatch.setattr(uses, "TILE", (4, 4, 16))
    monkeypatch.setattr(uses, "USES", (16, 4))
    monkeypatch.setattr(updates, "_BLOCK", 16)
    for module in ("interpreter", "padless._core.route"):
        monkeypatch.setattr(f"{module}.raise_deferred", lambda: None)

    # Arguments hold addresses, so a kernel may also touch any tensor whose address has been taken.
    named, data_ptr, check = {}, torch.Tensor.data_ptr, interpreter.bounds_checked

    def note(tensor):
        named[id(tensor)] = tensor
        return data_ptr(tensor)

    def bounds_checked(tensors):
        records = [torch.from_numpy(np.asarray(record.words)) for record in late_errors.records]
        return check([*tensors, *named.values(), *records])

    def claim(handle, name, values):
        assert name != "tt.divisibility" or not (handle.data % values[0]).any()

    monkeypatch.setattr(torch.Tensor, "data_ptr", note)
    monkeypatch.setattr(interpreter, "bounds_checked", bounds_checked)
    monkeypatch.setattr(TensorHandle, "set_attr", claim)
    with interpreter.emulate(launch._STAND_IN) as launched:
        yield launched
    late_errors.raise_deferred()


def batch(dtype=torch.int64):
    return Ragged.from_lengths(torch.tensor(IDS, dtype=dtype), LENGTHS)


def misaligned(*shape):
    return torch.randn(np.prod(shape) + 1)[1:].view(shape).requires_grad_()


@pytest.mark.parametrize(
    ("modes", "sparse", "max_norm"),
    [(["sqrtn", "max", "last"], False, 2.0), (["mean", "first", "min"], True, None)],
)
def test_lookups_of_every_kind_share_a_launch(launches, modes, sparse, max_norm):
    tables = [misaligned(5, 6), torch.randn(5, 2, requires_grad=True)]
    weights = (torch.rand(len(IDS)) + 0.5).requires_grad_()
    ids, which = [batch(), batch(torch.int32), batch()], [0, 1, 1]
    options = {"padding_idx": 0, "max_norm": max_norm}
    actual = embedding_bags(
        ids,
        [tables[t] for t in which],
        modes,
        weights=[weights, None, None],
        **options,
        sparse=sparse,
    )
    assert len(launches) == 1
    inputs = [exact(each) for each in (*tables, weights)]
    parts = [
        bag_by_bag(ids[i], inputs[t], modes[i], None if i else inputs[2], **options)
        for i, t in enumerate(which)
    ]
    expected, upstream = torch.cat(parts, 1), torch.randn_like(actual)
    assert_near(actual, expected)
    wanted = grad(expected, inputs, upstream.double())
    for ours, theirs in zip(grad(actual, [*tables, weights], upstream), wanted, strict=True):
        assert_near(ours.to_dense(), theirs)


def test_the_first_nan_and_the_first_of_a_tie_win_across_pieces(launches):
    values = torch.zeros(40, 5)
    values[[15, 30], 0], values[[20, 39], 1], values[3, 1], values[:, 2] = (
        1,
        torch.nan,
        9,
        -torch.inf,
    )
    out = pool(Ragged.from_lengths(values.requires_grad_(), [1, 39]), "max")
    assert out[1].nan_to_num(7, neginf=-7).tolist() == [1, 7, -7, 0, 0]
    assert grad(out[1].sum(), values)[0].argmax(0).tolist() == [15, 20, 1, 1, 1]


def test_a_row_is_divided_by_its_uses_across_tiles(launches):
    layer = padless.nn.Embedding(5, 6, scale_grad_by_freq=True)
    out = layer(torch.tensor(IDS))
    assert torch.equal(out, layer.weight[IDS])
    assert grad(out.sum(), layer.weight)[0].unique().tolist() == [1]


def test_any_integers_are_summed(launches):
    ids = torch.tensor([-(2**63), -1, 0, 2**40, 2**63 - 1])
    rows, sums = sum_by_id(ids[IDS], torch.ones(len(IDS), 4, dtype=torch.bfloat16))
    assert torch.equal(rows, ids)
    assert torch.equal(sums, torch.tensor(IDS).bincount()[:, None].expand(5, 4).float())


def test_keys_widen_when_the_tables_have_two_billion_rows_in_all(launches):
    # Only the pages that are written take up memory.
    memory = [torch.UntypedStorage(2 * (2**30 + 1)) for _ in range(2)]
    tables = [torch.tensor([], dtype=torch.float16).set_(each).view(-1, 1) for each in memory]
    for table in tables:
        table[-1] = 5
    optimizer = optim.SGD([each.requires_grad_() for each in tables], lr=1, step_in_backward=True)
    embedding_bags([bags_of([[2**30]])] * 2, tables, sparse=True).sum().backward()
    optimizer.step()
    assert [table[-1].item() for table in tables] == [4, 4]


@pytest.mark.parametrize("route", ["in backward", "repeated rows", "dense"])
def test_rows_wider_than_a_tile_are_updated_whole(launches, monkeypatch, route):
    start, results = torch.randn(5, 6), []
    for name in ("triton", "reference"):
        monkeypatch.setenv("PADLESS_BACKEND", name)
        table = misaligned(5, 6)
        table.detach().copy_(start)
        fused = route == "in backward"
        optimizer = optim.RowwiseAdagrad([table], lr=1, weight_decay=0.1, step_in_backward=fused)
        if fused:
            embedding_bag(batch(), table, max_norm=2.0, sparse=True).sin().sum().backward()
        else:
            rows = torch.nn.functional.embedding(torch.tensor(IDS), table, sparse=route != "dense")
            rows.sin().sum().backward()
        optimizer.step()
        results.append([table, *optimizer.state[table].values()])
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs)


def test_a_step_in_backward_is_a_few_launches_for_any_number_of_tables(launches):
    tables = [five_rows() for _ in range(6)]
    optimizer = optim.Adagrad(tables, lr=1, step_in_backward=True)
    embedding_bags([bags_of([[1]])] * 6, tables, sparse=True).sum().backward()
    optimizer.step()
    assert len(launches) == 5
    assert [table[1].item() for table in tables] == [9] * 6


@pytest.mark.parametrize(
    ("offsets", "bad_id", "message"),
    [
        ([0, 2, 2, 29, 30], -(2**62), f"lookup 1: id {-(2**62)} at position 20"),
        ([0, 2**50, -7, 29, 30], 1, "lookup 1: offsets must"),
        ([0, 28, 1, 2**31, 45], 1, "lookup 1: offsets must"),
    ],
)
def test_bad_input_stays_in_bounds_and_stops_the_whole_step(launches, offsets, bad_id, message):
    params = *tables, other, dense = [five_rows() for _ in range(4)]
    optimizer = optim.Adagrad(params, step_in_backward=True)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    ids = batch()
    ids.values[20] = bad_id
    ids.offsets.copy_(torch.tensor(offsets))
    weights = [None, torch.ones(len(IDS), requires_grad=True)]
    good = bags_of([[1], [], [], []])
    loss = embedding_bags([good, ids], tables, ["max", "mean"], weights=weights, sparse=True).sum()
    (loss + embedding(good.values, other, sparse=True).sum() + dense.sum()).backward()
    optimizer.step()

    assert all(torch.equal(param, five_rows()) for param in params)
    with pytest.raises((IndexError, ValueError), match=message):
        optimizer.state_dict()
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    optimizer.step()
    assert (dense < five_rows()).all()


@pytest.mark.parametrize("coalesced", [False, True])
def test_a_bad_row_in_a_gradient_stops_the_whole_step(launches, coalesced):
    class Unseen(optim.SGD):
        """Its errors have a name, and so a record, that no earlier step has used."""

    Unseen.__name__ += str(coalesced)
    good, bad = five_rows(), five_rows()
    good.grad = torch.ones_like(good)
    bad.grad = torch.sparse_coo_tensor(
        [[0, 2**40]], [[1.0], [1.0]], (5, 1), is_coalesced=coalesced, check_invariants=False
    )
    Unseen([good, bad]).step()
    assert torch.equal(good, five_rows())
    assert torch.equal(bad, good)
    with pytest.raises(IndexError, match=f"id {2**40} at position 1"):
        late_errors.raise_deferred()


def test_ids_outside_every_bag_are_reported(launches):
    padless.nn.EmbeddingBag(5, 2)(torch.tensor([1]), torch.tensor([], dtype=torch.int64))
    with pytest.raises(ValueError, match="offsets must start at 0"):
        late_errors.raise_deferred()


@pytest.mark.parametrize(
    ("kind", "options"),
    [(optim.AdamW, {"weight_decay": 0.5}), (optim.SGD, {"momentum": 0.5, "dampening": 0.5})],
)
def test_a_replayed_step_follows_the_count_and_the_learning_rate(launches, kind, options):
    ours, theirs = (five_rows(dtype=torch.float64) for _ in range(2))
    ours.grad, theirs.grad = torch.ones_like(ours), torch.ones_like(ours)
    lr = torch.tensor(0.1, dtype=torch.float64)
    optimizer = kind([ours], lr=lr, **options)
    peer = getattr(torch.optim, kind.__name__)([theirs], lr=0.1, **options)
    optimizer.step()
    peer.step()

    # Like a CUDA graph, this repeats the upload and the launches, and none of the host's code.
    recorded = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch.Kernel, "__call__", lambda *args: recorded.append(args))
        optimizer.step()
    uploads = [(args[2], args[2].clone()) for args in recorded]
    for rate in (0.2, 0.05):
        lr.fill_(rate)
        for words, fresh in uploads:
            words.copy_(fresh)
        for kernel, *args in recorded:
            kernel(*args)
        peer.param_groups[0]["lr"] = rate
        peer.step()
    assert_near(ours, theirs)
    for name, value in peer.state[theirs].items():
        assert_near(optimizer.state[ours][name], value)


def test_state_that_does_not_fit_its_parameter_is_refused(launches):
    table = five_rows()
    optimizer = optim.Adagrad([table])
    table.data, table.grad = torch.zeros(6, 1), torch.ones(6, 1)
    with pytest.raises(ValueError, match=r"needs state of 6 torch\.float32"):
        optimizer.step()

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from recorded import assert_matches, load, recordings

from padless import Ragged
from padless.compat import paddle

TABLE = torch.tensor([[1.0], [10.0], [100.0], [1000.0], [10000.0]])


def lod(rows):
    ids = Ragged.from_list(rows, dtype=torch.int64)
    return ids.with_values(ids.values[:, None])


def embed(ids, table=TABLE, **kwargs):
    return paddle.fused_embedding_seq_pool(ids, table.shape, param_attr=table, **kwargs)


@recordings("paddle_embedding/fused_*.npz")
def test_embedding_matches_paddle(backend, path):
    _, attrs, case = load(path, backend.device)
    given, grads = case["in"], case["grad_out"]
    table = given["w"].requires_grad_()
    ids = Ragged.from_lengths(given["ids"], given["lengths"])
    output = paddle.fused_embedding_seq_pool(ids, param_attr=table, **attrs)
    assert_matches(output, case["out"]["out"])

    output.backward(case["grad_in"]["out_grad"])
    assert table.grad.is_sparse == attrs.get("is_sparse", False)
    if table.grad.is_sparse:
        rows, values = grads["w_grad_rows"], grads["w_grad_values"]
        grads["w_grad"] = torch.zeros_like(table).index_add(0, rows, values)
        if attrs.get("padding_idx") is not None:  # Paddle's sparse gradient wrongly has this row
            grads["w_grad"][attrs["padding_idx"]] = 0
    assert_matches(table.grad.to_dense(), grads["w_grad"])


@recordings("paddle_embedding/pool_*.npz")
def test_pooling_matches_paddle(backend, path):
    _, attrs, case = load(path, backend.device)
    given = case["in"]
    x = Ragged.from_lengths(given["input"].requires_grad_(), given["lengths"])
    if "outer_lengths" in given:
        outer = paddle.sequence_pool(Ragged.from_lengths(x, given["outer_lengths"]), **attrs)
        assert torch.equal(outer.lengths, given["outer_lengths"])
        output = outer.values
    else:
        output = paddle.sequence_pool(x, **attrs)
    assert_matches(output, case["out"]["out"])
    output.backward(case["grad_in"]["out_grad"])
    assert_matches(given["input"].grad, case["grad_out"]["input_grad"])


@recordings("paddle_dropout/*.npz")
def test_dropout_matches_paddle_wherever_the_masks_agree(backend, path):
    _, attrs, case = load(path, backend.device)
    draws = 32  # enough that every element agrees in one of them

    def repeated(value):
        return value.expand(draws, *value.shape)

    x, y = (repeated(case["in"][name]).clone().requires_grad_() for name in "xy")
    output = paddle.fused_dropout_add(x, y, **attrs)
    output.backward(repeated(case["grad_in"]["out_grad"]))
    agree = torch.ones_like(x, dtype=torch.bool)
    if "mask" in case["in"]:
        agree = (x.grad != 0) == case["in"]["mask"]
    assert agree.any(0).all()
    recorded = [case["out"]["out"], case["grad_out"]["x_grad"], case["grad_out"]["y_grad"]]
    for actual, expected in zip([output, x.grad, y.grad], recorded, strict=True):
        assert_matches(actual[agree], repeated(expected)[agree])


@pytest.mark.parametrize(("padding_idx", "skipped"), [(None, -1), (5, 5), (-7, -2), (-5, 0)])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_skipped_id_need_not_be_a_row(backend, padding_idx, skipped, is_sparse):
    table = TABLE.to(backend.device, copy=True)
    table[0] = math.nan
    values = torch.tensor([[1, skipped], [skipped, 2], [skipped, skipped]], device=backend.device)
    ids = Ragged.from_lengths(values[..., None], [2, 1])
    output = embed(ids, table.requires_grad_(), padding_idx=padding_idx, is_sparse=is_sparse)
    assert output.tolist() == [[10, 100], [0, 0]]
    output.sum().backward()
    assert table.grad.to_dense().flatten().tolist() == [0, 1, 1, 0, 0]


def test_batches_that_paddle_fails_on(backend):
    assert not embed(lod([[], []]).to(backend.device), TABLE.to(backend.device)).any()
    x = Ragged.from_list([[], [], [], [1.0, math.nan], [2.0]], device=backend.device)
    assert paddle.sequence_pool(x, "MAX", pad_value=7).nan_to_num(-1).tolist() == [7, 7, 7, -1, 2]


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), torch.float16])
def test_a_named_table_is_created_once_as_paddle_would(dtype):
    with paddle.scope_guard(paddle.Scope()) as scope:
        for ids in ([[3], []], [[4, 3]]):
            output = paddle.fused_embedding_seq_pool(lod(ids), [90, 6], param_attr="w", dtype=dtype)
    [table] = scope.parameters()
    assert table.dtype == output.dtype == torch.float16
    assert 0.24 < table.abs().max() <= 0.25
    torch.testing.assert_close(output[0], table[4] + table[3])
    assert "w" in scope and "w" not in paddle.global_scope()


def test_the_nth_unnamed_call_gets_the_nth_table():
    def forward(scope):
        with paddle.scope_guard(scope):
            first = paddle.fused_embedding_seq_pool(ids, [5, 2])
            paddle.fused_embedding_seq_pool(ids, [5, 9], param_attr="named")
            return first, paddle.fused_embedding_seq_pool(
                ids, [5, 3], param_attr=paddle.ParamAttr()
            )

    ids, scope, loaded = lod([[4]]), paddle.Scope(), paddle.Scope()
    for _ in range(2):
        sum(out.sum() for out in forward(scope)).backward()
    loaded.load_state_dict(scope.state_dict())

    assert [table.shape[1] for table in scope.parameters()] == [2, 9, 3]
    assert scope["fused_embedding_seq_pool_1.w_0"].grad[4].tolist() == [2, 2, 2]
    torch.testing.assert_close(forward(loaded), forward(scope))


def test_unnamed_calls_that_would_never_train_are_refused():
    with pytest.raises(ValueError, match="outside a scope_guard"):
        paddle.fused_embedding_seq_pool(lod([[4]]), [5, 2])
    with paddle.scope_guard(paddle.Scope()), pytest.raises(RuntimeError, match="each forward"):
        for _ in range(2):
            paddle.fused_embedding_seq_pool(lod([[4]]), [5, 2]).sum().backward()


@pytest.mark.parametrize("initializer", [TABLE, TABLE.numpy(), lambda table: table.copy_(TABLE)])
@pytest.mark.parametrize("trainable", [True, False])
def test_param_attr(initializer, trainable):
    attr = paddle.ParamAttr("w", initializer, trainable=trainable)
    with paddle.scope_guard(paddle.Scope()) as scope:
        out = paddle.fused_embedding_seq_pool(lod([[0, 2]]), [5, 1], param_attr=attr)
    assert out.tolist() == [[101]] and out.requires_grad == scope["w"].requires_grad == trainable
    with pytest.raises(NotImplementedError, match="learning_rate must be 1"):
        paddle.ParamAttr(learning_rate=0.1)


def test_create_lod_tensor():
    rows, flat = [[4, 1], [], [2]], np.array([[4], [1], [2]])
    for data in (rows, flat, torch.tensor(flat), lod([[4], [1, 2]])):
        ids = paddle.create_lod_tensor(data, [[2, 0, 1]], "cpu")
        assert ids.tolist() == lod(rows).tolist() and ids.dtype == torch.int64
    for data in (flat, [rows[:2], rows[2:]]):
        nested = paddle.create_lod_tensor(data, [[2, 1], [2, 0, 1]])
        assert nested.tolist() == [[[[4], [1]], []], [[[2]]]]
    for data, lengths, message in [
        (rows, [[1, 1, 1]], r"have lengths \[2, 0, 1\]"),
        (flat, [[1, 1]], "add up to 2"),
        (flat, [2, 1], "a list of lists"),
    ]:
        with pytest.raises(ValueError, match=message):
            paddle.create_lod_tensor(data, lengths)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = paddle.Scope()

    def forward(self, ids):
        with paddle.scope_guard(self.tables):
            return paddle.fused_embedding_seq_pool(ids, [5, 2], True, param_attr="emb_0.w_0")


def test_named_tables_train_and_save_with_their_model(tmp_path):
    model, ids = Model(), lod([[1, 1], [2]])
    with torch.inference_mode():
        before = model(ids)
    model(ids).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(model(ids), before - torch.tensor([[4.0], [1.0]]))

    torch.save(model.state_dict(), tmp_path / "model.pt")
    fresh = Model()
    fresh.load_state_dict(torch.load(tmp_path / "model.pt"))
    for other in (fresh, copy.deepcopy(model)):
        assert torch.equal(other(ids), model(ids))
    assert fresh.double()(ids).dtype == torch.float64


def test_a_compiled_model_creates_its_table_once():
    model, ids = Model(), lod([[1, -1], [2]])
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        assert torch.equal(compiled(ids), model.tables["emb_0.w_0"][1:3])


def test_a_guard_ends_with_its_block_and_stays_in_its_thread():
    outer = paddle.global_scope()
    with pytest.raises(KeyError, match="no table is named 'w'"), paddle.scope_guard(paddle.Scope()):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(paddle.global_scope).result() is outer
        paddle.global_scope()["w"]
    assert paddle.global_scope() is outer


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"param_attr": paddle.ParamAttr("w", TABLE[:2])}, ValueError, r"have shape \[5, 1\]"),
        ({"param_attr": TABLE.long()}, TypeError, "param_attr must be float16"),
        ({"param_attr": 3}, TypeError, "param_attr must be a tensor or a name"),
        ({"param_attr": "training"}, ValueError, "'training' is empty or taken"),
        ({"param_attr": "made"}, ValueError, r"size is \[5, 1\] but the table 'made' has shape"),
        ({"param_attr": "new", "dtype": "int32"}, TypeError, "dtype must be one of"),
        ({"dtype": "float64"}, TypeError, "dtype is torch.float64 but param_attr is torch.float32"),
        ({"size": [5]}, ValueError, "size must be two positive integers"),
        ({"combiner": "mean"}, NotImplementedError, "combiner must be 'sum'"),
        ({"padding_idx": 1.0}, TypeError, "padding_idx must be an integer"),
        ({"input": lod([[5]])}, IndexError, "id 5 .* 5 rows"),
        ({"input": lod([[-1]]), "padding_idx": 0}, IndexError, "id -1"),
        ({"input": Ragged.from_list([[0]])}, ValueError, r"\[N, 1\] or \[N, slots, 1\], got \[1\]"),
        ({"input": Ragged(torch.zeros(1, 2).long(), [0, 1])}, ValueError, r"got \[1, 2\]"),
        ({"input": lod([[0]]).to(torch.int32)}, ValueError, "input must be int64"),
        ({"input": torch.tensor([[0]])}, ValueError, "input must be a Ragged"),
        ({"input": Ragged(lod([[0]]), [0, 1])}, ValueError, "at most 1 ragged"),
    ],
)
def test_a_bad_embedding_call_is_refused_and_creates_no_table(wrong, error, message):
    with paddle.scope_guard(paddle.Scope()) as scope, pytest.raises(error, match=message):
        scope.create_parameter("made", [3, 3])
        good = {"input": lod([[0]]), "size": [5, 1], "param_attr": TABLE}
        paddle.fused_embedding_seq_pool(**good | wrong)
    assert list(scope.state_dict()) == ["made"]


def test_bad_pooling_is_refused():
    x = Ragged.from_list([[1.0]])
    for pool_type in ("mean", "min", None):
        with pytest.raises(ValueError, match="pool_type must be one of"):
            paddle.sequence_pool(x, pool_type)
    with pytest.raises(ValueError, match="at most 2 ragged"):
        paddle.sequence_pool(Ragged(Ragged(x, [0, 1]), [0, 1]), "sum")
    with pytest.raises(TypeError, match="input must be float16"):
        paddle.sequence_pool(lod([[1]]), "sum")


def test_dropout_reads_p_as_paddle_does():
    x = torch.ones(2)
    assert paddle.fused_dropout_add(x, x, torch.tensor([1.0])).tolist() == [1, 1]
    assert paddle.fused_dropout_add(x, x, 0, mode="unknown").tolist() == [2, 2]
    for wrong in ({"p": 1.5}, {"p": math.nan}, {"p": x}, {"mode": "unknown"}):
        with pytest.raises(ValueError, match=f"fused_dropout_add: {next(iter(wrong))} must"):
            paddle.fused_dropout_add(x, x, **wrong)

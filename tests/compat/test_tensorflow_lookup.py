import json
import math

import pytest
import torch
from recorded import assert_matches, recordings

from padless import Ragged
from padless.compat.tensorflow import safe_embedding_lookup_sparse as look_up

TABLE = torch.tensor([[1.0], [10.0], [100.0], [1000.0], [10000.0]])
IDS = Ragged.from_list([[0, 1], []])


def coo(indices, values, shape):
    indices = torch.as_tensor(indices, dtype=torch.int64, device=values.device)
    return torch.sparse_coo_tensor(
        indices.view(-1, len(shape)).T, values, shape, check_invariants=False
    )


def shuffled_coo(indices, values, shape):
    order = torch.randperm(len(values))
    return coo(torch.tensor(indices)[order], values[order], shape)


def ragged(indices, values, shape):
    lengths = torch.zeros(shape[:-1], dtype=torch.int64)
    for index in indices:
        lengths[tuple(index[:-1])] += 1
    batch = Ragged.from_lengths(values, lengths.flatten())
    return batch if len(shape) == 2 else Ragged.from_lengths(batch, [shape[1]] * shape[0])


@recordings("tf_lookup/*.json")
@pytest.mark.parametrize("build", [coo, shuffled_coo, ragged])
def test_lookup_matches_tensorflow(backend, path, build):
    case = json.loads(path.read_text())

    def tensor(data, **kwargs):
        return torch.tensor(data, device=backend.device, **kwargs)

    indices, shape = case["sparse_ids"]["indices"], case["sparse_ids"]["dense_shape"]
    ids = build(indices, tensor(case["sparse_ids"]["values"], dtype=torch.int64), shape)
    for call in case["calls"]:
        leaves, weights = {"table_grad": tensor(case["table"], requires_grad=True)}, None
        if case["sparse_weights"]:
            leaves["weights_grad"] = tensor(case["sparse_weights"]["values"], requires_grad=True)
            weights = build(indices, leaves["weights_grad"], shape)
        output = look_up(leaves["table_grad"], ids, weights, **call["kwargs"])
        output = output.to_padded() if isinstance(output, Ragged) else output
        assert_matches(output, tensor(call["expected"]["output"]), str(call["kwargs"]))
        output.backward(tensor(case["output_grad"]))
        for name, leaf in leaves.items():
            assert_matches(leaf.grad, tensor(call["expected"][name]), f"{call['kwargs']} {name}")


def test_a_list_of_tables_is_one_table():
    pieces = [piece.clone().requires_grad_() for piece in TABLE.split(2)]
    output = look_up(pieces, Ragged.from_list([[4, 0], [3]], dtype=torch.int32), combiner="sum")
    assert output.tolist() == [[10001], [1000]]
    output.sum().backward()
    assert [piece.grad.flatten().tolist() for piece in pieces] == [[1, 0], [0, 1], [1]]


def test_rows_may_have_any_shape_and_ids_any_rank():
    table = torch.randn(5, 2, 3)
    torch.testing.assert_close(look_up(table.numpy(), IDS)[0], table[:2].mean(0))
    one_bag = coo([[3], [1]], torch.tensor([2, 4]), [6])
    torch.testing.assert_close(look_up(table, one_bag), table[[2, 4]].mean(0))


def test_ids_that_share_an_index_are_not_added_up():
    ids = coo([[1, 0], [0, 0], [0, 0]], torch.tensor([4, 1, 2]), [2, 1])
    weights = torch.tensor([1.0, 2.0, 3.0])
    assert look_up(TABLE, ids, weights, "sum").tolist() == [[320], [10000]]


def test_a_nan_weight_is_left_out_of_a_mean_only():
    weights = torch.tensor([math.nan, 2.0])
    assert look_up(TABLE, IDS, weights).tolist() == [[10], [0]]
    assert look_up(TABLE, IDS, weights, "sum")[0].isnan()


ONE_ID = coo([[0, 0]], torch.tensor([1]), [2, 2])


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"sparse_ids": Ragged.from_list([[0, 7]])}, IndexError, "id 7 .* 5 rows"),
        ({"sparse_ids": torch.tensor([[0]])}, TypeError, "sparse_ids must be a Ragged or a sparse"),
        ({"sparse_ids": Ragged.from_list([[0.0]])}, TypeError, "must be integers"),
        ({"sparse_ids": coo([[0, 2]], torch.tensor([1]), [2, 2])}, ValueError, "outside its shape"),
        ({"combiner": "max"}, ValueError, "combiner must be one of"),
        ({"default_id": 5}, IndexError, "default_id 5"),
        ({"max_norm": -1.0}, ValueError, "max_norm must be at least 0"),
        ({"embedding_weights": []}, ValueError, "at least one table"),
        ({"embedding_weights": [TABLE, torch.ones(2, 2)]}, ValueError, r"weights\[1\] must have"),
        ({"sparse_weights": torch.ones(3)}, ValueError, r"sparse_weights must have shape \[2\]"),
        ({"sparse_weights": torch.ones(2).double()}, TypeError, "sparse_weights is torch.float64"),
        ({"sparse_weights": Ragged.from_list([[1.0], [1.0]])}, ValueError, "the same"),
        ({"sparse_weights": ONE_ID.float()}, TypeError, "sparse_weights must be the same kind"),
        (
            {"sparse_ids": ONE_ID, "sparse_weights": coo([[1, 0]], torch.ones(1), [2, 2])},
            ValueError,
            "the indices of sparse_ids",
        ),
    ],
)
def test_bad_input_is_refused(wrong, error, message):
    with pytest.raises(error, match=message):
        look_up(**{"embedding_weights": TABLE, "sparse_ids": IDS} | wrong)


def test_a_batch_of_empty_lists_needs_no_dtype():
    assert look_up(TABLE, Ragged.from_list([[], []]), default_id=1).tolist() == [[10], [10]]


def test_a_combiner_of_none_is_the_mean():
    table, ids = torch.tensor([[1.0], [10.0]]), Ragged.from_list([[0, 1]])
    assert look_up(table, ids, None, None).tolist() == [[5.5]]

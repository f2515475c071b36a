import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from padless import Ragged
from padless.ragged import with_same_rows

FORMS = [list, np.array, torch.tensor, lambda x: torch.tensor(x, dtype=torch.int32)]


@pytest.mark.parametrize("form", FORMS)
def test_offsets_and_lengths_become_int64_tensors(form):
    values = torch.arange(3.0)
    for batch in (Ragged(values, form([0, 1, 1, 3])), Ragged.from_lengths(values, form([1, 0, 2]))):
        assert batch.values is values
        assert batch.offsets.dtype == torch.int64
        assert batch.tolist() == [[0], [], [1, 2]]
        assert (len(batch), batch.lengths.tolist(), batch._longest) == (3, [1, 0, 2], 2)


def test_later_writes_to_an_array_do_not_reach_the_offsets():
    offsets = np.array([0, 1, 3])
    batch = Ragged(torch.arange(3), offsets)
    offsets[1] = 99
    assert batch.offsets.tolist() == [0, 1, 3]


def test_a_batch_may_have_no_rows():
    for batch in (Ragged(torch.ones(0), [0]), Ragged.from_lengths(torch.ones(0), [])):
        assert (len(batch), batch.tolist(), batch.unbind(), batch._longest) == (0, [], (), 0)
    assert Ragged.from_list([]).to_padded().shape == (0, 0)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 3, 1], "position 2 holds 1 after 3"),
        ([0, 2], "values, 3, but position 1 holds 2"),
        ([0, 1, 4], "values, 3, but position 2 holds 4"),
        ([1, 3], "position 0 holds 1"),
        ([], "position 0"),
        ([[0, 3]], r"shape \[1, 2\]"),
    ],
)
def test_bad_offsets_are_named(offsets, message):
    with pytest.raises(ValueError, match=message):
        Ragged(torch.ones(3), offsets)


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([4, -1], ValueError, "row 1 has length -1"),
        ([1, 1], ValueError, "add up to 2, but there are 3"),
        ([2**63 - 1, 2**63 - 1, 5], ValueError, "add up to"),
        ([1.0, 1.5], TypeError, "row 1 is 1.5"),
        ([True, True, True], TypeError, "torch.bool"),
        (["3"], TypeError, "must be integers"),
    ],
)
def test_bad_lengths_are_named(lengths, error, message):
    with pytest.raises(error, match=message):
        Ragged.from_lengths(torch.ones(3), lengths)


def test_bad_values_are_named():
    with pytest.raises(TypeError, match="got list"):
        Ragged([1, 2], [0, 2])
    with pytest.raises(ValueError, match="scalar"):
        Ragged(torch.tensor(1), [0, 1])
    with pytest.raises(ValueError, match="hold 2 items, but values has 3"):
        Ragged.from_list([[1, 2]]).with_values(torch.ones(3))


@pytest.mark.parametrize("name", ["values", "offsets", "lengths"])
def test_attributes_are_read_only(name):
    with pytest.raises(AttributeError):
        setattr(Ragged.from_list([[1]]), name, torch.ones(1))


@pytest.mark.parametrize(
    ("rows", "options", "shape"),
    [
        ([[1, 2], [], [3]], {}, (3, None)),
        ([[], []], {}, (2, None)),
        ([[[1, 2], [3]], [], [[]]], {}, (3, None, None)),
        ([[[1, 2], [3, 4]], [[5, 6]]], {}, (2, None, None)),
        ([[[1, 2], [3, 4]], [[5, 6]]], {"ragged_dims": 1}, (2, None, 2)),
        ([[[1.0, 2.0], [3.0, 4.0]], []], {}, (2, None, 2)),
        ([[[1.0, 2.0], [3.0, 4.0]], []], {"ragged_dims": 2}, (2, None, None)),
        ([[[1.0], [3.0, 4.0]]], {}, (1, None, None)),
        ([[[[1.0, 2.0]], []]], {}, (1, None, None, 2)),
        ([[], []], {"ragged_dims": 2}, (2, None, None)),
    ],
)
def test_nested_lists_round_trip(rows, options, shape):
    batch = Ragged.from_list(rows, **options)
    assert (batch.tolist(), batch.shape) == (rows, shape)
    assert [row.tolist() for row in batch] == rows


def test_rows_may_be_tensors_arrays_lists_or_batches():
    mixed = Ragged.from_list([[], torch.tensor([1, 2]), np.array([4, 3])[::-1], torch.tensor([])])
    assert (mixed.tolist(), mixed.dtype) == ([[], [1, 2], [3, 4], []], torch.int64)
    assert Ragged.from_list([mixed, mixed[:2]]).tolist() == [mixed.tolist(), [[], [1, 2]]]
    assert Ragged.from_list([[torch.tensor([1]), torch.tensor([2, 3])]]).tolist() == [[[1], [2, 3]]]
    assert Ragged.from_list([torch.ones(2, 3)], ragged_dims=2).shape == (1, None, None)
    assert Ragged.from_list([[0.1]], dtype=torch.float64).tolist() == [[0.1]]


def test_gradients_reach_every_row_of_a_list():
    rows = [torch.ones(length, 2, requires_grad=True) for length in (2, 0, 1)]
    grads = torch.autograd.grad(Ragged.from_list(rows).values.sum(), rows)
    assert all(map(torch.equal, grads, rows))


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        ([torch.ones(1, 2), torch.ones(2, 3)], {}, ValueError, r"row 1 has shape \[2, 3\]"),
        ([[1], 2], {}, TypeError, "row 1 is 2"),
        ([["a"]], {}, TypeError, "padless.columns"),
        ([[1, [2]]], {}, TypeError, "equally deeply"),
        ([[[1], [2, 3]]], {"ragged_dims": 1}, ValueError, "from 1 to 2"),
        ([[1]], {"ragged_dims": 2}, ValueError, "ragged_dims"),
        ([[1]], {"ragged_dims": 0}, ValueError, "got 0"),
    ],
)
def test_bad_lists_are_named(rows, options, error, message):
    with pytest.raises(error, match=message):
        Ragged.from_list(rows, **options)


def test_another_device_keeps_int64_offsets_and_the_longest_length():
    batch = Ragged.from_list([[1, 2], [3]])
    for moved in (batch.to("meta", torch.half), batch.with_values(torch.ones(3, device="meta"))):
        assert (moved.offsets.device.type, moved.offsets.dtype) == ("meta", torch.int64)
        # A meta tensor has no data, so none of this can have read the device.
        assert (moved + moved)._longest == 2
        assert moved.to_padded().shape == (2, 2)
    lengths = torch.empty(2, dtype=torch.int64, device="meta")
    assert Ragged.from_lengths(torch.ones(3, device="meta"), lengths)._longest is None


def test_rows_are_compared_at_every_level():
    batch = Ragged.from_list([[[1], [2, 3]]])
    assert with_same_rows("op", batch, Ragged.from_list([[[4], [5, 6]]])) is batch
    for other, message in [
        ([[[4, 5], [6]]], "op: .* inner row 0 has length 1 in one and 2 in another"),
        ([[[4]], [[5, 6]]], "one has 1 rows and another has 2"),
        ([[4, 5]], "nested equally deeply"),
    ]:
        with pytest.raises(ValueError, match=message):
            with_same_rows("op", batch, Ragged.from_list(other))


def saved_and_loaded(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "round_trip",
    [
        copy.copy,
        copy.deepcopy,
        saved_and_loaded,
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: pytree.tree_map(torch.clone, batch),
    ],
)
def test_copies_keep_both_levels(round_trip):
    rows = [[[1], [2, 3]], []]
    assert round_trip(Ragged.from_list(rows)).tolist() == rows


def test_a_file_with_bad_offsets_is_refused():
    with pytest.raises(ValueError, match="position 1 holds 9"):
        saved_and_loaded(Ragged._trusted(torch.ones(2), torch.tensor([0, 9])))


def test_repr_is_short_and_needs_no_data():
    batch = Ragged.from_list([[1 / 3, 2], []], dtype=torch.float64)
    assert repr(batch) == "Ragged([[0.3333, 2.0], []], shape=(2, None), dtype=torch.float64)"
    assert "device='meta'" in repr(batch.to("meta"))
    assert repr(pytree.tree_map(lambda _: 0, batch)) == "Ragged(values=0, offsets=0)"
    large = repr(Ragged.from_lengths(torch.arange(10_000), [100] * 100))
    assert len(large.splitlines()) == 7
    assert "[9900, 9901, 9902, ..., 9997, 9998, 9999]" in large

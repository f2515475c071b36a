import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import rnn
from torch.testing import assert_close

from padless import Ragged
from padless.ops import segments

LENGTHS = st.lists(st.integers(0, 5), min_size=1, max_size=6)
FEATURES = st.sampled_from([(), (3,), (2, 0), (2, 3)])


def random_batch(lengths, features=(2,)):
    values = torch.randn(sum(lengths), *features, dtype=torch.float64, requires_grad=True)
    return Ragged.from_lengths(values, lengths)


@given(LENGTHS, FEATURES, st.booleans(), st.sampled_from(["left", "right"]))
def test_to_padded_matches_torch(lengths, features, batch_first, side):
    batch = random_batch(lengths, features)
    expected = rnn.pad_sequence(batch.unbind(), batch_first, -7, side)
    assert_close(batch.to_padded(-7, batch_first=batch_first, padding_side=side), expected)


@given(LENGTHS, FEATURES, st.booleans(), st.booleans())
def test_from_padded_never_reads_the_padding(lengths, features, batch_first, transposed):
    batch = random_batch(lengths, features)
    padded = batch.to_padded(torch.nan, 7, batch_first != transposed).detach().requires_grad_()
    back = Ragged.from_padded(
        padded.transpose(0, 1) if transposed else padded, lengths, batch_first
    )
    assert torch.equal(back, batch)
    (grad,) = torch.autograd.grad(back.values, padded, back.values)
    assert_close(grad, padded.nan_to_num(0))


@given(LENGTHS)
def test_the_search_that_a_gpu_uses_finds_each_items_row(lengths):
    offsets = random_batch(lengths).offsets
    assert_close(segments.search_rows(offsets, sum(lengths)), segments.row_ids(offsets))
    assert (segments.search_rows(offsets.flip(0) - 2, 40) < len(lengths)).all()


def test_two_levels_are_both_padded():
    padded = Ragged.from_list([[[1, 2], [3]], []]).to_padded(9, length=3)
    assert padded.tolist() == [[[1, 2], [3, 9], [9, 9]], [[9, 9]] * 3]


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([5, 2], ValueError, "row 0 has length 5, but the padded width is 3"),
        ([2], ValueError, "has 2 rows .* lengths has 1"),
        ([2, -1], ValueError, "row 1 has length -1"),
        ([2, 1.5], TypeError, "row 1 is 1.5"),
    ],
)
def test_lengths_that_do_not_fit_the_padding_are_named(lengths, error, message):
    with pytest.raises(error, match=message):
        Ragged.from_padded(torch.ones(2, 3, 4), lengths)


def test_to_padded_drops_nothing():
    with pytest.raises(ValueError, match="row 1 has length 3, but the padded width is 2"):
        Ragged.from_list([[1], [1, 2, 3]]).to_padded(length=2)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=40))
def test_packing_matches_torch(lengths):
    batch = random_batch(lengths)
    expected = rnn.pack_sequence(batch.unbind(), enforce_sorted=False)
    assert_close(tuple(batch.to_packed()), tuple(expected))
    assert torch.equal(Ragged.from_packed(expected), batch)


def test_what_a_packed_sequence_cannot_hold_is_refused():
    with pytest.raises(ValueError, match=r"row 1 is empty.*Ragged"):
        Ragged.from_list([[1], []]).to_packed()
    with pytest.raises(ValueError, match="one ragged dimension"):
        Ragged.from_list([[[1]]]).to_packed()


@pytest.mark.parametrize(
    ("batch_sizes", "order", "message"),
    [
        ([1, 2], None, "never rise"),
        ([2, 2], None, "add up to 4, but data has 3"),
        ([2, 1], [0, 0], "each of the 2 rows once"),
    ],
)
def test_an_inconsistent_packed_sequence_is_refused(batch_sizes, order, message):
    order = order and torch.tensor(order)
    packed = rnn.PackedSequence(torch.ones(3), torch.tensor(batch_sizes), order, order)
    with pytest.raises(ValueError, match=message):
        Ragged.from_packed(packed)


@pytest.mark.parametrize(
    "convert",
    [
        lambda batch: batch.to_padded(),
        lambda batch: Ragged.from_padded(batch.to_padded(), [1, 0, 2]).values,
        lambda batch: batch.to_packed().data,
        lambda batch: Ragged.from_packed(batch.to_packed()).values,
        lambda batch: batch[:, 1:].values,
        lambda batch: batch[[2, 2, 0]].values,
    ],
)
def test_conversions_are_differentiable_in_every_mode(convert):
    batch = random_batch([2, 1, 3])

    def function(values):
        return convert(batch.with_values(values)) ** 2

    assert torch.autograd.gradcheck(function, batch.values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, batch.values)
    expected = torch.autograd.functional.jacobian(function, batch.values)
    assert_close(torch.func.jacrev(function)(batch.values), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors():
    batch = random_batch([2, 0, 3])
    nested = batch.to_nested()
    assert_close(nested.unbind(), batch.unbind())
    assert_close(nested.to_padded_tensor(0.0), batch.to_padded())
    back = Ragged.from_nested(nested * 2)
    assert torch.equal(back, batch * 2)
    assert (torch.autograd.grad(back.values.sum(), batch.values)[0] == 2).all()

    assert torch.equal(Ragged.from_nested(torch.nested.as_nested_tensor(list(batch))), batch)
    holes = torch.nested.nested_tensor_from_jagged(
        torch.arange(6), torch.tensor([1, 3, 6]), torch.tensor([1, 2])
    )
    assert Ragged.from_nested(holes).tolist() == [[1], [3, 4]]
    with pytest.raises(ValueError, match="must be 1, got 2"):
        Ragged.from_nested(nested.transpose(1, 2))


@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list, pa.list_view])
def test_arrow_lists_may_be_null_sliced_and_chunked(list_type):
    array = pa.array([[1, 2], None, [], [3], [4, 5]], list_type(pa.int32()))
    rows = [[1, 2], [], [], [3], [4, 5]]
    assert Ragged.from_arrow(array).tolist() == rows
    assert Ragged.from_arrow(array).dtype == torch.int32
    assert Ragged.from_arrow(array[1:4]).tolist() == rows[1:4]
    assert Ragged.from_arrow(pa.chunked_array([array[3:], array[:0], array])).tolist() == (
        rows[3:] + rows
    )
    assert len(Ragged.from_arrow(pa.chunked_array([], array.type))) == 0


def test_values_under_a_null_arrow_row_are_skipped():
    array = pa.ListArray.from_arrays([0, 2, 3], [1, 2, 3], mask=pa.array([True, False]))
    assert Ragged.from_arrow(array).tolist() == [[], [3]]
    fixed = pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int64(), 2))
    assert Ragged.from_arrow(fixed[1:]).tolist() == [[], [3, 4]]


@pytest.mark.parametrize(
    "batch",
    [
        Ragged.from_list([[True], []]),
        Ragged.from_list([[[1], [], [2, 3]], []]),
        random_batch([2, 0, 1], (2, 3)),
        Ragged.from_list([]),
    ],
)
def test_arrow_round_trip(batch):
    array = batch.to_arrow()
    assert array.to_pylist() == batch.tolist()
    assert torch.equal(Ragged.from_arrow(array), batch)
    assert torch.equal(Ragged.from_arrow(array[1:]), batch[1:])


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (pa.array([[1, None]]), ValueError, "item 1 of 2"),
        (pa.array([["a"]]), TypeError, "got string"),
        (pa.array([1]), TypeError, "array of lists"),
        ([[1]], TypeError, "got list"),
    ],
)
def test_bad_arrow_input_is_named(array, error, message):
    with pytest.raises(error, match=message):
        Ragged.from_arrow(array)


@pytest.mark.parametrize("fill", [0.5, torch.nan, -torch.inf])
def test_integers_are_padded_only_with_whole_numbers(fill):
    batch = Ragged.from_list([[1], []])
    assert batch.to_padded(-1.0).tolist() == [[1], [-1]]
    with pytest.raises(ValueError, match=f"fill must be a whole number .* got {fill}"):
        batch.to_padded(fill)

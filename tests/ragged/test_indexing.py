import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from padless import Ragged

ROWS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9]]
BAGS = [[[1, 2], [], [3]], [], [[4, 5, 6]], [[7], [8, 9]]]
BOUNDS = [None, 0, 2, -1, -4, 10**30, -(10**30)]
SLICES = [slice(*parts) for parts in itertools.product(BOUNDS, BOUNDS, [None, 2, -1, -3])]


@pytest.mark.parametrize("rows", [ROWS, BAGS])
def test_slices_follow_pythons_rules(rows):
    batch = Ragged.from_list(rows)
    for part in SLICES:
        assert batch[part].tolist() == rows[part]
        assert batch[:, part].tolist() == [row[part] for row in rows]


@given(st.sampled_from([ROWS, BAGS]), st.lists(st.integers(-4, 3)))
def test_rows_are_selected_in_any_order(rows, index):
    batch = Ragged.from_list(rows)
    for form in (index, np.array(index), torch.tensor(index, dtype=torch.int32)):
        assert batch[form].tolist() == [rows[at] for at in index]
    for at in index:
        assert batch[at].tolist() == batch[torch.tensor(at)].tolist() == rows[at]


def test_masks_select_rows_or_items():
    batch, bags = Ragged.from_list(ROWS), Ragged.from_list(BAGS)
    assert batch[batch.lengths > 1].tolist() == [ROWS[0], ROWS[3]]
    assert batch[batch % 2 == 0].tolist() == [[2], [], [4], [6, 8]]
    assert bags[bags > 4].tolist() == [[[], [], []], [], [[5, 6]], [[7], [8, 9]]]
    long_bags = bags.with_values(bags.values.lengths > 1)
    assert bags[long_bags].tolist() == [[[1, 2]], [], [[4, 5, 6]], [[8, 9]]]


def test_inner_rows_are_sliced():
    assert Ragged.from_list(BAGS)[2:, :, -1:].tolist() == [[[6]], [[7], [9]]]
    assert Ragged.from_list(BAGS)[2:, 0].tolist() == [[4, 5, 6], [7]]


@pytest.mark.parametrize(
    "key",
    [
        np.s_[...],
        np.s_[..., 0],
        np.s_[..., None],
        np.s_[:, :, None, 1],
        np.s_[:, -1],
        np.s_[:, 1, 1:],
        np.s_[1, 1:, 0],
        np.s_[[1, 0], 1:, ..., :2],
        np.s_[:, :, [3, 0]],
        np.s_[:, :, 0, [True, False, True, False, True]],
    ],
    ids=str,
)
def test_equal_lengths_index_like_a_dense_tensor(key):
    dense = torch.randn(2, 3, 4, 5)
    assert Ragged.from_list(dense)[key].tolist() == dense[key].tolist()


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (4, IndexError, "row 4 is out of range for a batch of 4"),
        ([0, -5], IndexError, "row -5 is out of range"),
        ([True], IndexError, "1 entries for 4 rows"),
        (np.s_[:, 0], IndexError, "step 0 is out of range for row 1, of length 0"),
        (np.s_[2:, -2], IndexError, "row 0, of length 1"),
        (np.s_[:, :, 0], IndexError, "3 indices"),
        (np.s_[:, None], IndexError, "integer or a slice"),
        (np.s_[:, [0]], IndexError, "integer or a slice"),
        (np.s_[[0], [0]], IndexError, "only one index"),
        (np.s_[:, ::0], ValueError, "step"),
        (None, IndexError, "feature dimension"),
        ([0.5], IndexError, "float32"),
        ("a", TypeError, "'a'"),
        (Ragged.from_list(ROWS), IndexError, "one boolean per item"),
        (Ragged.from_list(ROWS[::-1]) > 0, ValueError, "row 0 has length 3"),
    ],
)
def test_bad_indices_are_named(key, error, message):
    with pytest.raises(error, match=message):
        Ragged.from_list(ROWS)[key]

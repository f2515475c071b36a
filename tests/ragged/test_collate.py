from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from padless import Ragged, collate


class Pair(NamedTuple):
    ids: object
    label: object


@dataclass
class Record:
    ids: object
    label: object


@pytest.mark.parametrize("record", [Pair, Record])
def test_records_keep_their_type(record):
    batch = collate([record([1, 2], 0), record([], 1)])
    assert type(batch) is record
    assert (batch.ids.tolist(), batch.label.tolist()) == ([[1, 2], []], [0, 1])


def test_a_field_is_ragged_by_its_type_and_not_by_its_lengths():
    sample = {
        "steps": (torch.ones(2, 3), np.array([1, 2])),
        "bags": [[1], [2]],
        "profile": [1.0, 2.0],
        "words": ["a", "b"],
        "score": torch.tensor(1.0),
        "extra": None,
    }
    batch = collate([sample, sample], dense=["profile"])
    assert [field.shape for field in batch["steps"]] == [(2, None, 3), (2, None)]
    assert batch["bags"].shape == (2, None, None)
    assert (batch["profile"].shape, batch["score"].shape) == ((2, 2), (2,))
    assert (batch["words"], batch["extra"]) == ([["a", "b"]] * 2, [None] * 2)


@pytest.mark.parametrize(
    ("samples", "dense", "message"),
    [
        ([], (), "empty"),
        ([{"a": 1}, {"b": 1}], (), r"sample 1 has \['b'\]"),
        ([{"a": [1]}, {"a": 2}], (), r"collate\['a'\].*row 1 is 2"),
        ([{"a": 1}, {"a": None}], (), "sample 1 is None"),
        ([{"a": [1]}, {"a": []}], ["a"], "must keep its length"),
        ([{"a": 1}], ["b"], "no sample has such a field"),
    ],
)
def test_bad_samples_are_named(samples, dense, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collate(samples, dense=dense)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_batches_come_back_from_workers(start_method):
    rows = [[1, 2], [], [3], []]
    loader = DataLoader(
        rows, 3, collate_fn=collate, num_workers=1, multiprocessing_context=start_method
    )
    assert [batch.tolist() for batch in loader] == [rows[:3], rows[3:]]


def test_the_data_loader_pins_every_tensor(monkeypatch):
    # Real pinning needs an accelerator.
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x.tolist()) or x)
    batch = pin_memory({"bags": Ragged.from_list([[[7], [8, 9]]])})["bags"]
    assert pinned == [[7, 8, 9], [0, 1, 3], [0, 2]]
    assert batch.tolist() == [[[7], [8, 9]]]


@pytest.mark.parametrize(
    ("items", "dtype"),
    [
        ([7, -(2**63), True], torch.int64),
        ([7, 0.5], torch.float32),
        ([7, 2**63], torch.uint64),
        ([0.1, 1e39], torch.float32),
        ([0.1, np.float64(0.2)], torch.float64),
        ([np.int32(7)], torch.int32),
        ([np.float32(0.1)], torch.float32),
        ([True, False], torch.bool),
    ],
    ids=str,
)
def test_long_lists_are_read_as_short_ones_are(items, dtype):
    short, long = collate([items]), collate([items] * 40)
    assert short.dtype == long.dtype == dtype
    assert long.tolist() == short.tolist() * 40


def test_rows_that_are_batches_become_two_levels():
    rows = [[[1, 2], []], [], [[3]], [[], [4, 5]]]
    assert collate([Ragged.from_list(row, dtype=torch.int32) for row in rows]).tolist() == rows


@pytest.mark.parametrize("rows", [[[1, 2], [], [3], [4, 5]], [[[1], []], [], [[3]], [[4, 5]]]])
def test_a_batch_is_a_dataset(rows):
    def load(collate_fn):
        return next(
            iter(
                DataLoader(
                    Ragged.from_list(rows), batch_sampler=[[3, 1, -4]], collate_fn=collate_fn
                )
            )
        )

    def reverse(samples):
        samples.reverse()
        return collate(samples)

    chosen = [rows[3], rows[1], rows[0]]
    assert load(collate).tolist() == [row.tolist() for row in load(list)] == chosen
    assert load(reverse).tolist() == chosen[::-1]

"""From a log of events to batches."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import padless
from padless import TokenBatchSampler, group

FRAMES = [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
LOG = {
    "user": [7, 3, 7, 7, 3],
    "item": [10, 20, 30, 40, 50],
    "tags": [[1], [], [2, 3], [4], [5]],
    "word": ["a", "b", "c", "d", "e"],
    "time": [datetime.datetime(2024, 1, day) for day in (2, 9, 1, 2, 8)],
}


@pytest.mark.parametrize("frame", FRAMES)
def test_events_are_ordered_within_keys_and_ties_keep_their_order(frame):
    rows = group(frame(LOG), "user", order_by="time")
    assert list(rows) == list(LOG)
    assert rows["user"].tolist() == [3, 7]
    assert rows["item"].tolist() == [[50, 20], [30, 10, 40]]
    assert rows["tags"].tolist() == [[[5], []], [[2, 3], [1], [4]]]
    assert rows["word"].to_pylist() == [["e", "b"], ["c", "a", "d"]]
    assert rows["time"].diff(dim=1).sign().tolist() == [[1], [1, 0]]
    assert group(frame(LOG), "user")["item"].tolist() == [[20, 50], [10, 30, 40]]


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([2**63 - 1, -(2**63), 2**63 - 1, 0]),
        pa.array([2**64 - 1, 1, 2**64 - 1, 2**63], pa.uint64()),
        pa.array([5, -100, 5, 0], pa.int8()),
        pa.array([np.inf, -1.5, np.inf, -0.0], pa.float32()),
        pa.array([Decimal(2**62 + 2), Decimal(1), Decimal(2**62 + 2), Decimal(2**62 + 1)]),
        pa.array(["z", "a", "z", "b"], pa.string_view()),
        pa.chunked_array([pa.array(each).dictionary_encode() for each in (["z", "a"], ["z", "b"])]),
        pl.Series(["z", "a", "z", "b"], dtype=pl.Categorical),
        pd.Series(["z", "a", "z", "b"], dtype="category", index=[9, 8, 7, 6]),
        pa.array([9, -3, 9, 4], pa.date32()),
    ],
    ids=lambda keys: str(getattr(keys, "type", type(keys).__module__))[:20],
)
def test_keys_of_any_type_are_kept_apart_and_sorted(keys):
    rows = group({"key": keys, "place": [0, 1, 2, 3]}, "key")
    assert rows["place"].tolist() == [[1], [3], [0, 2]]
    assert len(rows["key"]) == 3


def test_a_large_log_matches_a_stable_sort_and_is_left_unchanged():
    draw = np.random.default_rng(0).integers
    log = {
        "user": draw(50, size=5000) << 57,
        "day": draw(3, size=5000),
        "time": draw(4, size=5000) * 2**60 - 5,
    }
    log["place"], before = np.arange(5000), {name: column.copy() for name, column in log.items()}
    rows = group(log, "user", ["day", "time"])
    assert (
        rows["place"].values.tolist() == np.lexsort([log["time"], log["day"], log["user"]]).tolist()
    )
    assert all(np.array_equal(log[name], before[name]) for name in before)


def test_an_empty_log_gives_no_rows():
    rows = group(pa.table(LOG).slice(0, 0), "user", "time")
    assert (len(rows["user"]), rows["item"].tolist(), rows["item"].dtype) == (0, [], torch.int64)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("name", ["user", "time", "item"])
def test_a_null_is_refused_by_column_and_row(frame, name):
    spoiled = LOG | {name: [*LOG[name][:3], None, LOG[name][4]]}
    with pytest.raises(ValueError, match=f"column '{name}' is null in row 3"):
        group(frame(spoiled), "user", "time")


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((LOG, "usr"), ValueError, "by must be one of .* got 'usr'"),
        ((LOG, "user", ["time", "day"]), ValueError, "order_by must be one of .* got 'day'"),
        ((LOG, "tags"), TypeError, "cannot group or order by column 'tags'"),
        (({"a": np.array([1.0, np.nan])}, "a"), ValueError, "column 'a' is NaN in row 1"),
        (({"a": [1], "b": [1, 2]}, "a"), ValueError, "equally long"),
        (({"a": [1], "b": [{"c": 1}]}, "a"), TypeError, "column 'b': .* got struct"),
        (({"a": pl.Series([object()], dtype=pl.Object)}, "a"), TypeError, "'a', .* cannot be"),
        ((pl.LazyFrame(LOG), "user"), TypeError, "got LazyFrame"),
        (([1], "a"), TypeError, "got list"),
    ],
)
@pytest.mark.filterwarnings("ignore:Determining the column names")
def test_bad_logs_are_named(args, error, message):
    with pytest.raises(error, match=message):
        group(*args)


LENGTHS = np.random.default_rng(0).integers(30, size=200)


def test_an_epoch_has_each_row_once_in_full_batches():
    sampler = TokenBatchSampler(LENGTHS, 100)
    batches = list(sampler)
    assert sorted(row for batch in batches for row in batch) == list(range(200))
    assert len(sampler) == len(batches)
    for batch, following in zip(batches, [*batches[1:], None], strict=True):
        assert LENGTHS[batch].sum() <= 100
        assert following is None or LENGTHS[[*batch, following[0]]].sum() > 100
    assert (
        list(TokenBatchSampler(LENGTHS, 100))
        == batches
        != list(TokenBatchSampler(LENGTHS, 100, seed=1))
    )
    sampler.set_epoch(1)
    assert list(sampler) != batches
    assert list(TokenBatchSampler([], 5)) == []


@pytest.mark.parametrize("ranks", [2, 3, 7, 64])
def test_ranks_get_equally_many_batches_and_share_the_rows(ranks):
    shares = [
        list(TokenBatchSampler(LENGTHS, 100, num_replicas=ranks, rank=r)) for r in range(ranks)
    ]
    assert len(set(map(len, shares))) == 1
    assert sorted(row for share in shares for batch in share for row in batch) == list(range(200))
    assert all(batch and LENGTHS[batch].sum() <= 100 for share in shares for batch in share)


def test_too_few_rows_are_repeated_and_ranks_come_from_the_process_group(monkeypatch):
    for name, answer in (("is_initialized", True), ("get_world_size", 3), ("get_rank", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    assert list(TokenBatchSampler([1, 1], 5, shuffle=False)) == [[0]]


def test_it_feeds_a_loader_and_refuses_a_row_that_cannot_fit():
    rows = [[1] * length for length in (2, 0, 3, 4)]
    sampler = TokenBatchSampler([2, 0, 3, 4], 5, shuffle=False)
    loader = torch.utils.data.DataLoader(rows, batch_sampler=sampler, collate_fn=padless.collate)
    assert [batch.lengths.tolist() for batch in loader] == [[2, 0, 3], [4]]
    with pytest.raises(ValueError, match="max_tokens, 5, but row 1 has length 6"):
        TokenBatchSampler([1, 6], 5)

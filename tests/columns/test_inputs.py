"""Every container and dtype that people have gives the clean result, or a clear error."""

from decimal import Decimal

import farmhash
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from padless import Ragged
from padless import columns as fc

WORDS = ["b", None, "é", "b", "zz"]
LISTS = [["b", "é"], None, [], ["zz", None, ""], ["b"]]
IDS = [3, None, 0, 2**40, 3]
WORD = fc.categorical_column_with_hash_bucket("a", 1000)
NUMBER = fc.categorical_column_with_hash_bucket("a", 1000, int)


def bucket(value):
    return farmhash.fingerprint64(str(value)) % 1000


def in_chunks(array):
    return pa.chunked_array([array[:2], array[2:2], array[2:]])


def sliced(values, kind=None):
    return pa.array([values[-1], *values, values[0]], kind)[1:-1]


def forms(*values):
    return pytest.mark.parametrize("data", values, ids=range(len(values)))


@forms(
    WORDS,
    tuple(WORDS),
    [word and word.encode() for word in WORDS],
    [word or float("nan") for word in WORDS],
    [word or pd.NA for word in WORDS],
    np.array(WORDS, object),
    np.array([word or "" for word in WORDS]),
    np.array([(word or "").encode() for word in WORDS]),
    np.array([word or "" for word in WORDS], "T" if hasattr(np.dtypes, "StringDType") else "U"),
    np.array(WORDS, object)[:, None],
    *(pd.Series(WORDS, [9, 7, 5, 3, 1], kind) for kind in ("object", "string", "str", "category")),
    pd.Categorical(WORDS, ["zz", "unused", "é", "b"]),
    *(pl.Series(WORDS, dtype=k) for k in (pl.String, pl.Categorical, pl.Enum(["zz", "é", "b"]))),
    *(sliced(WORDS, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    in_chunks(pa.array(WORDS)),
    in_chunks(sliced(WORDS).dictionary_encode()),
    pa.chunked_array([pa.array(part).dictionary_encode() for part in (WORDS[:2], WORDS[2:])]),
    pa.array(WORDS).dictionary_encode("encode"),
    pc.run_end_encode(pa.array(WORDS)),
)
def test_strings(data):
    assert WORD.ids({"a": data}).tolist() == [[bucket(word)] if word else [] for word in WORDS]


@forms(
    IDS,
    [float("nan") if value is None else value for value in IDS],
    pd.Series(IDS),
    pd.Series(IDS, dtype="Int64"),
    pd.Series(IDS, dtype="category"),
    pd.Series(IDS).astype("category"),
    pd.Series(IDS, dtype="uint64[pyarrow]"),
    pd.Series(IDS).to_numpy(),
    np.ma.masked_equal([3, 7, 0, 2**40, 3], 7),
    np.array([3, 2**40, 0, -1, 3], ">i8")[::-1],
    torch.tensor([3, -1, 0, 2**40, 3]),
    pl.Series(IDS),
    in_chunks(sliced(IDS)),
    [torch.tensor([] if value is None else [value], dtype=torch.int64) for value in IDS],
    Ragged.from_list([[] if value is None else [value] for value in IDS]),
)
def test_integers(data):
    assert NUMBER.ids({"a": data}).tolist() == [[] if i is None else [bucket(i)] for i in IDS]


@forms(
    LISTS,
    pd.Series(LISTS),
    pd.Series([row and np.array(row, object) for row in LISTS]),
    pd.Series([float("nan") if row is None else row for row in LISTS]),
    pl.Series(LISTS),
    pl.Series(LISTS, dtype=pl.List(pl.Categorical)),
    sliced(LISTS),
    in_chunks(sliced(LISTS, pa.large_list(pa.string()))),
    sliced(LISTS, pa.list_view(pa.string())),
)
def test_lists_keep_the_empty_string_and_drop_nulls(data):
    expected = [[bucket(word) for word in row or [] if word is not None] for row in LISTS]
    assert WORD.ids({"a": data}).tolist() == expected


@forms([None, None], [[], []], pd.Series([np.nan, np.nan]), pa.array([None, None], pa.string()))
@pytest.mark.parametrize("column", [WORD, NUMBER, fc.crossed_column(["a", "a"], 5)])
def test_a_feature_with_no_values_has_no_type(column, data):
    assert column.ids({"a": data}).tolist() == [[], []]


def every_kind():
    words = fc.categorical_column_with_vocabulary_list("s", ["b", "c"], num_oov_buckets=2)
    number = fc.numeric_column("x", default_value=7)
    buckets = fc.bucketized_column(number, [0.5])
    return fc.DenseFeatures(
        [
            number,
            buckets,
            fc.embedding_column(fc.weighted_categorical_column(words, "x"), 2),
            fc.indicator_column(fc.crossed_column([buckets, "l"], 3)),
        ]
    )


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        pa.record_batch,
        lambda data: pa.table(data).to_pylist(),
        lambda data: pd.DataFrame(data).convert_dtypes(dtype_backend="pyarrow"),
    ],
)
def test_frames(convert):
    layer, data = every_kind(), {"s": WORDS, "l": LISTS, "x": [0.25, 1.0, None, 2.0, 3.0]}
    frame, expected = convert(data), layer(data)

    assert torch.equal(layer(frame), expected)
    assert torch.equal(layer(frame[1:4]), expected[1:4])
    rows = torch.tensor([4, 0, 1])
    assert torch.equal(layer({k: v[rows] for k, v in layer.encode(frame).items()}), expected[rows])
    if not isinstance(frame, list):
        assert layer(frame[:0]).shape == (0, layer.width)


@forms(
    [[1, 2], None, [None, 6]],
    [[1, 2], [], [None, 6]],
    pa.array([[0, 0], [1, 2], None, [None, 6]], pa.list_(pa.int8(), 2))[1:],
    pl.Series([[1, 2], None, [None, 6]], dtype=pl.Array(pl.Float32, 2)),
)
def test_a_null_number_takes_the_default_or_has_no_bucket(data):
    filled = fc.numeric_column("a", 2, [0.5, 9], normalizer_fn=torch.neg)
    assert fc.DenseFeatures([filled])({"a": data}).tolist() == [[-1, -2], [-0.5, -9], [-0.5, -6]]
    buckets = fc.bucketized_column(fc.numeric_column("a", 2), [2])
    assert buckets.ids({"a": data}).tolist() == [[0, 3], [], [3]]
    with pytest.raises(ValueError, match="'a': row 1 has a missing value"):
        fc.DenseFeatures([fc.numeric_column("a", 2)])({"a": data})


@pytest.mark.parametrize(
    ("column", "data", "error", "message"),
    [
        (WORD, [None, 5], TypeError, "expected strings, but row 1 of feature 'a' holds 5"),
        (NUMBER, [[], [None, "x"]], TypeError, "integers, but row 1 of feature 'a' holds 'x'"),
        (WORD, ["x", None, 5], TypeError, "row 2 of feature 'a' holds 5 and row 0 holds 'x'"),
        (WORD, [["x"], "yz"], TypeError, "row 1 of feature 'a' holds 'yz'"),
        (WORD, ["x", object()], TypeError, "strings or numbers, but row 1"),
        (WORD, pd.Series(pd.to_datetime([None, "2020-01-01"])), TypeError, r"timestamp.*row 1"),
        (WORD, "word", TypeError, "a value for each example, got 'word'"),
        (NUMBER, torch.tensor(1), TypeError, "a row for each example"),
        (NUMBER, [1.0, 2.5], TypeError, "integers, but row 1 of feature 'a' holds 2.5"),
        (NUMBER, [1, 2**70], TypeError, "fit in int64, but row 1"),
        (NUMBER, [Decimal(1), Decimal("2.5")], TypeError, "integers, but row 1 .* holds 2.5"),
        (NUMBER, [1, np.datetime64(1, "ns")], TypeError, "strings or numbers, but row 1"),
        (NUMBER, torch.tensor([1j]), TypeError, "real numbers, got torch.complex64"),
        (NUMBER, pd.Series([None, 2**53 + 1]), ValueError, "row 1 .* too large to be exact"),
        (NUMBER, torch.tensor([2.0**24]), ValueError, "too large to be exact as torch.float32"),
        (NUMBER, [[[1]]], ValueError, "has 2 dimensions"),
    ],
)
def test_a_bad_feature_is_named_with_its_row(column, data, error, message):
    with pytest.raises(error, match=f"column 'a': .*{message}"):
        column.ids({"a": data})


def test_a_bad_batch_is_refused():
    layer = fc.DenseFeatures([fc.numeric_column("a"), fc.numeric_column("b")])
    for batch, error, message in [
        (pd.DataFrame({"a": [1], "B": [2]}), KeyError, r"'b': the batch has no .* \['a', 'B'\]"),
        ([{"a": 1, "b": 2}, {"a": 1}], KeyError, "row 1 has no feature 'b'"),
        ({"a": [1], "b": [1, 2]}, ValueError, "'b' has 2 rows, but 'a' has 1"),
        ({"a": [1], "b": ["2"]}, TypeError, "'b': expected numbers, but row 0"),
        ({"a": [1], "b": np.ones((1, 2))}, ValueError, "'b': .* but row 0 has 2"),
        (pd.DataFrame([[1, 2, 3]], columns=list("abb")), ValueError, "several features named 'b'"),
        (pa.table([[1], [2], [3]], list("abb")), ValueError, "several features named 'b'"),
        (torch.ones(2, 2), TypeError, "a batch must be a dict"),
    ]:
        with pytest.raises(error, match=message):
            layer(batch)


@pytest.mark.parametrize("reference", [False, True])
def test_every_length_is_hashed_as_farmhash_does(backend, reference, monkeypatch):
    if reference:  # which also serves where the kernels did not load
        monkeypatch.setenv("PADLESS_BACKEND", "reference")
    size, random = 2**63 - 1, np.random.default_rng(0)
    texts = [random.bytes(length) for length in [*range(270), 1023, 1024, 1025]]
    ids = fc.categorical_column_with_hash_bucket("a", size).ids({"a": [texts]})
    assert ids.values.tolist() == [farmhash.fingerprint64(text) % size for text in texts]
    for values in (["é", "a" * 70], [0, -7, 2**63 - 1, -(2**63)]):
        column = fc.categorical_column_with_hash_bucket("a", 1000, type(values[0]))
        expected = [farmhash.fingerprint64(str(value)) % 1000 for value in values]
        assert column.ids({"a": [values]}).values.tolist() == expected


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1))))
def test_integers_hash_as_their_text(rows):
    assert NUMBER.ids({"a": rows}).tolist() == [[bucket(value) for value in row] for row in rows]


def test_the_reference_back_end_gives_the_same_ids(monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "reference")
    test_strings(sliced(WORDS))
    test_integers(IDS)

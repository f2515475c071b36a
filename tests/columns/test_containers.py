"""A row's features depend on neither its neighbours nor its container."""

import datetime
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from padless import Ragged
from padless import columns as fc

WORD = fc.categorical_column_with_hash_bucket("a", 10**9)
NUMBER = fc.categorical_column_with_hash_bucket("a", 10**9, int)
START = 1_700_000_000
NAN = float("nan")


def forms(*values):
    return pytest.mark.parametrize("data", values, ids=range(len(values)))


def dense(column, data):
    return fc.DenseFeatures([column])({"a": data}).tolist()


@forms(
    [START + 37],
    [START + 37, None],
    [START + 37, 0.5],
    [Decimal(START + 37), None],
    pd.Series([START + 37, None]),
    np.array([START + 37], np.uint64),
    torch.tensor([START + 37], dtype=torch.int32),
)
@pytest.mark.parametrize("normalizer", [lambda x: x - START, lambda x: (x / 2 - START / 2) * 2])
def test_a_normalizer_sees_a_timestamp_whole(data, normalizer):
    column = fc.numeric_column("a", default_value=START + 0.5, normalizer_fn=normalizer)
    assert dense(column, data)[0] == [37]
    assert fc.bucketized_column(column, [36, 38]).ids({"a": data}).tolist()[0] == [1]


@forms([2**60 + 37, None], np.array([2**60 + 37], np.uint64), [Decimal(2**60 + 37)])
def test_a_normalizer_subtracts_nanoseconds_as_integers(data):
    column = fc.numeric_column("a", default_value=0, normalizer_fn=lambda x: (x - 2**60) / 2)
    assert dense(column, data)[0] == [18.5]


def test_a_normalizer_may_still_meet_float32():
    column = fc.numeric_column("a", normalizer_fn=lambda x: (x / 2) @ torch.ones(1, 1))
    assert dense(column, [3]) == [[1.5]]


@forms([START, START + 10], [START, START + 10.0], np.array([START, START + 10]))
def test_whole_numbers_are_not_rounded_together_in_silence(data):
    steps = fc.SequenceFeatures([fc.sequence_numeric_column("a", dtype=torch.int64)])
    with pytest.warns(UserWarning, match="column 'a': whole numbers beyond 16777216"):
        steps({"a": [data]})
    with pytest.warns(UserWarning, match="column 'a': whole numbers beyond 16777216"):
        dense(fc.numeric_column("a"), data)
    with pytest.warns(UserWarning, match="'a_bucketized': numbers are compared in float32"):
        dense(fc.bucketized_column(fc.numeric_column("a"), [START + 5]), data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert steps.double()({"a": [data]}).tolist() == [[[START], [START + 10]]]


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        lambda frame: pl.DataFrame(frame.to_dict("list")),
        lambda frame: pa.table(frame.to_dict("list")),
    ],
)
def test_nan_is_missing_in_records_and_in_every_frame(convert):
    frame = pd.DataFrame({"a": [1.5, None], "b": [None, 2.0], "c": [[1.0, NAN], [NAN, 3.0]]})
    buckets = fc.bucketized_column(fc.numeric_column("b"), [0])
    layer = fc.DenseFeatures([fc.numeric_column("a", default_value=-5), buckets])
    steps = fc.SequenceFeatures([fc.sequence_numeric_column("c", default_value=9)])
    for batch in (frame, convert(frame)):
        assert layer(batch).tolist() == [[1.5, 0, 0], [-5, 0, 1]]
        assert steps(batch).tolist() == [[[1]], [[9], [3]]]


@forms(np.array([1.5, NAN]), torch.tensor([1.5, NAN]))
def test_a_default_replaces_nan_in_an_array_too(data):
    assert dense(fc.numeric_column("a", default_value=-5), data) == [[1.5], [-5]]


MASKED = np.ma.masked_equal([[1, 7], [7, 2]], 7)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    MASKED_TENSOR = torch.masked.masked_tensor(*map(torch.tensor, (MASKED.data, ~MASKED.mask)))


@forms(
    MASKED,
    MASKED.astype(">f8"),
    list(MASKED),
    [list(row) for row in MASKED],
    pd.Series(list(MASKED)),
    MASKED_TENSOR,
)
def test_no_mask_is_dropped(data):
    assert dense(fc.numeric_column("a", 2, default_value=-5), data) == [[1, -5], [-5, 2]]
    assert fc.categorical_column_with_identity("a", 9).ids({"a": data}).tolist() == [[1], [2]]


def test_a_row_is_not_cast_to_the_dtype_of_another():
    rows = [np.array([1], np.int8), np.array([2**40 + 1]), [np.uint64(2**53 + 1)], [np.int8(-3)]]
    expected = NUMBER.ids({"a": [[1], [2**40 + 1], [2**53 + 1], [-3]]}).tolist()
    assert NUMBER.ids({"a": rows}).tolist() == expected
    assert NUMBER.ids({"a": [[1.0], [2**40 + 1], [2**53 + 1], [-3]]}).tolist() == expected


BIG = [7, 2**63 + 5, 2**64 - 1, 2**53 + 1]


@forms(
    BIG,
    [Decimal(value) for value in BIG],
    np.array(BIG, np.uint64),
    list(np.array(BIG, np.uint64)),
    torch.tensor(BIG, dtype=torch.uint64),
    Ragged.from_lengths(torch.tensor(BIG, dtype=torch.uint64), [1] * 4),
    pd.Series(BIG, dtype="UInt64"),
    pd.Series(BIG, dtype="uint64").astype("category"),
    *(pa.array(BIG, kind) for kind in (pa.uint64(), pa.decimal128(24, 2), pa.decimal256(40))),
    *(pl.Series(BIG, dtype=kind) for kind in (pl.UInt64, pl.Int128)),
)
def test_an_unsigned_id_keeps_its_64_bits(data):
    bits = [[value] for value in np.array(BIG, np.uint64).view(np.int64).tolist()]
    batch, cross = {"a": data}, fc.crossed_column(["a", "a"], 10**9)
    for column in (NUMBER, cross):
        assert column.ids(batch).tolist() == column.ids({"a": bits}).tolist()
    assert fc.build_vocabulary(data) == sorted(BIG)
    assert fc.categorical_column_with_vocabulary_list("a", BIG).ids(batch).values.tolist() == [
        *range(4)
    ]
    assert fc.categorical_column_with_identity("a", 9, 0).ids(batch).values.tolist() == [7, 0, 0, 0]
    with pytest.raises(IndexError, match=f"row 1 of feature 'a' holds {2**63 + 5}, which is out"):
        fc.categorical_column_with_identity("a", 9).ids(batch)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "longdouble"])
def test_ids_of_any_width(dtype):
    expected = NUMBER.ids({"a": [1, 127]}).tolist()
    assert NUMBER.ids({"a": np.array([1, 127], dtype)}).tolist() == expected


@pytest.mark.parametrize(
    ("source", "batch", "expected"),
    [
        (fc.crossed_column(["a", "b"], 5), {"a": [1, None], "b": [1, 2], "w": [2, 3]}, [2, 0]),
        (
            fc.bucketized_column(fc.numeric_column("a", 2), [0]),
            {"a": [[1, None], None, [1, 1]], "w": [[2, 3], [4, 5], [6, 7]]},
            [2, 0, 13],
        ),
        (  # a weight for each value in one row, and for each id in the other
            fc.categorical_column_with_identity("a", 5),
            {"a": [[None, 1], [None, 2]], "w": [[2, 3], [4]]},
            [3, 4],
        ),
    ],
)
def test_weights_are_paired_in_each_row_by_itself(source, batch, expected):
    layer = fc.DenseFeatures([fc.indicator_column(fc.weighted_categorical_column(source, "w"))])
    assert layer(batch).sum(1).tolist() == expected


@pytest.mark.parametrize("permutation", [[0, 1, 2], [0, 2, 1], [2, 0, 1]])
def test_an_arrow_tensor_is_read_in_its_logical_order(permutation):
    stored = np.arange(72.0).reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=permutation)
    lists = pa.FixedSizeListArray.from_arrays(stored.reshape(-1), 24)
    data = pa.ExtensionArray.from_storage(kind, lists)[1:]
    expected = [row.transpose(permutation).reshape(-1).tolist() for row in stored[1:]]
    for form in (data, pa.chunked_array([data[:1], data[1:]])):
        assert dense(fc.numeric_column("a", 24), form) == expected


PETS = ["cat", None, "dog"]


@forms(
    pl.Series(PETS, dtype=pl.Object),
    pl.Series([[pet] for pet in PETS], dtype=pl.Array(pl.Enum(["dog", "cat"]), 1)),
    pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["dog", "cat"], pa.string_view())),
    pa.array([["cat"], None, ["dog"]], pa.list_(pa.string_view(), 1)),
    pa.array(PETS, pa.binary(3)),
    pd.Series(PETS, dtype=pd.SparseDtype(object)),
    pd.Categorical(PETS, ["dog", "cat", 3, object()]),  # the unused ones are never read
    [pa.scalar(pet) for pet in PETS],
    [{"cat"}, None, pl.Series(["dog"])],
)
def test_unusual_strings(data):
    assert WORD.ids({"a": data}).tolist() == WORD.ids({"a": PETS}).tolist()


@forms(
    pa.array([1, None], pa.float32()).cast(pa.float16()),
    pa.array([Decimal("1.00"), None]),
    pc.run_end_encode(pa.array([1, None])),
    pl.Series([1, None], dtype=pl.Decimal(10, 2)),
    pl.Series([[1], None], dtype=pl.List(pl.Int128)),
    torch.tensor([1, NAN]).to(torch.float8_e5m2),
)
def test_unusual_numbers(data):
    assert dense(fc.numeric_column("a", default_value=5), data) == [[1], [5]]
    assert NUMBER.ids({"a": data}).tolist() == NUMBER.ids({"a": [1, None]}).tolist()


@forms(
    pa.array([{"x": 1}]),
    pa.array([[("x", 1)]], pa.map_(pa.string(), pa.int8())),
    pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
    pa.array([2**62], pa.timestamp("s")),
    pa.array([], pa.date32()),
    pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
    pa.array([bytes(16)], pa.uuid()),
    pd.Series(pd.period_range("2024-01", periods=1, freq="M")),
    pd.Series(pd.cut([1], [0, 2])),
    pl.Series([{"x": 1}]),
    pl.Series([datetime.time(1)]),
    pl.Series([object()], dtype=pl.Object),
    np.array([1], "datetime64[ps]"),
    np.array([1j]),
)
def test_any_other_type_is_refused_by_name(data):
    with pytest.raises(TypeError, match=r"column 'a': .*feature 'a'"):
        NUMBER.ids({"a": data})


def test_deep_and_cyclic_lists_raise():
    deep, cycle, wide, record, array = [1], [], [], {}, np.empty(1, object)
    for _ in range(100_000):
        deep = [deep]
    cycle.append(cycle)
    wide += [wide] * 100_000
    record["a"], array[0] = record, array
    for data in (deep, cycle, wide, [[], wide], array, [record], pd.Series([None, cycle])):
        with pytest.raises(ValueError, match="feature 'a'"):
            NUMBER.ids({"a": data})
    with pytest.raises(ValueError, match="holds itself"):
        fc.build_vocabulary(cycle)


def test_a_view_of_freed_storage_raises():
    whole = torch.arange(100)
    view = whole[20:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage of feature 'a' has been freed"):
        NUMBER.ids({"a": view})


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pa.table,
        pd.DataFrame,
        pl.DataFrame,
        lambda d: {k: pd.Series(d[k]).to_numpy() for k in d},
    ],
)
def test_features_that_are_read_together_give_what_each_gives_alone(convert, monkeypatch):
    data = {"a": ["x", "", "y"], "b": [None, "y", "z"], "i": [-1, 2, 7], "j": [0, -5, 1]}
    batch = convert(data | {"p": [1.5, None, 2.0], "q": [3.0, 4.0, 5.0]})
    sources = [
        *(fc.categorical_column_with_hash_bucket(key, 5 + ord(key) % 2) for key in "ab"),
        *(fc.categorical_column_with_identity(key, 5) for key in "ij"),
    ]
    others = [
        *(fc.categorical_column_with_vocabulary_list(key, ["y", "x"]) for key in "ab"),
        *(fc.categorical_column_with_hash_bucket(key, 7, int) for key in "ij"),
    ]
    layer = fc.DenseFeatures(
        [
            *map(fc.indicator_column, sources),
            *(fc.embedding_column(source, 2) for source in others),
            *(fc.numeric_column(key, default_value=-1) for key in "ijpq"),
        ]
    )
    alone = layer(layer.encode(batch))
    with pytest.raises(TypeError, match="column 'a': expected strings, but row 0"):
        layer(data | {"a": [1, 2, 3], "b": [1, 2, 3], "p": [1] * 3, "q": [1] * 3})
    monkeypatch.setattr(fc.HashedCategoricalColumn, "_transform", None)  # the route for one column
    assert torch.equal(layer(batch), alone)


def test_a_batch_costs_no_memory_for_the_rest_of_its_dictionary():
    words = pa.array(np.arange(200_000)).cast(pa.string())
    picked, default = pa.array([199_999, 5]), pa.default_memory_pool()
    column = fc.categorical_column_with_vocabulary_list("a", ["199999", "5"])
    for data in (
        pa.DictionaryArray.from_arrays(picked, words),
        pa.DictionaryArray.from_arrays(picked, words.cast(pa.string_view())),
        pd.Categorical.from_codes([199_999, 5], pd.Index(words.to_pylist(), object)),
        pa.concat_arrays([words, words.take(picked)])[-2:],
    ):
        before = default.total_bytes_allocated()
        assert column.ids({"a": data}).tolist() == [[0], [1]]
        assert default.total_bytes_allocated() - before < 100_000  # the offsets alone are 800,000

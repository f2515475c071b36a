"""A Ragged as an index, and numbers of every type on their way into one."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import padless
from padless import Ragged
from padless.compat.pytorch import pack_padded_sequence

TABLE = torch.arange(30.0).view(5, 3, 2)
IDS = Ragged.from_list([[1, 2, 3], [], [4]])
BIG = 2**63 + 5


class Subclass(Ragged):
    __slots__ = ()


@pytest.mark.parametrize("rows", [[[1, 2, 3], [4]], [[1], [2]], [], [[0, 1]] * 40, [[[1], [2, 0]]]])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.uint64], ids=str)
def test_a_tensor_indexed_by_a_ragged_gathers(rows, dtype):
    ids = Ragged.from_list(rows, dtype=dtype)
    for index in (ids, Subclass(ids.values, ids.offsets)):
        found = TABLE[index]
        assert torch.equal(found.offsets, ids.offsets)
        assert torch.equal(found.flat_values, TABLE[ids.flat_values.long()])


def test_other_indices_apply_to_the_gathered_rows_and_gradients_flow():
    table = TABLE.clone().requires_grad_()
    assert torch.equal(table[IDS, 1:, 0].values, TABLE[IDS.values, 1:, 0])
    assert torch.equal(table[IDS, IDS % 3].values, TABLE[IDS.values, IDS.values % 3])
    table[IDS % 2].values.sum().backward()
    assert table.grad[:, 0, 0].tolist() == [2, 2, 0, 0, 0]


def test_gathering_compiles():
    gather = torch.compile(lambda table, ids: table[ids], fullgraph=True, backend="aot_eager")
    assert gather(TABLE, IDS).tolist() == TABLE[IDS].tolist()


@pytest.mark.parametrize(
    "key", [(slice(None), IDS), (IDS, torch.tensor([0])), IDS > 1, IDS / 2, IDS + 4, [IDS, [0]]]
)
def test_any_other_use_as_an_index_is_refused(key):
    with pytest.raises(IndexError):
        TABLE[key]


def test_writing_through_a_ragged_is_refused():
    table = TABLE.clone()
    for key, value in ((IDS, 0.0), ((IDS, 0), 0.0), (slice(None), IDS)):
        with pytest.raises(TypeError, match="assign"):
            table[key] = value
    assert torch.equal(table, TABLE)


def test_a_ragged_is_still_a_sequence_to_python_and_numpy():
    square = Ragged.from_list([[1, 2], [3, 4]])
    assert [row.tolist() for row in reversed(IDS)] == [[4], [], [1, 2, 3]]
    assert np.asarray(square).tolist() == [[1, 2], [3, 4]]
    assert np.arange(10, 15)[square].tolist() == [[11, 12], [13, 14]]
    with pytest.raises(ValueError, match="inhomogeneous"):
        np.arange(5)[IDS]


@pytest.mark.parametrize(
    "rows",
    [
        [[7, BIG], [1]],
        [np.array([7, BIG], np.uint64), np.array([1], np.int8)],
        [[np.uint64(7), np.uint64(BIG)], [np.int32(1)]],
        [[Decimal(7), Decimal(BIG)], [Decimal(1)]],
        pa.array([[7, BIG], [1]], pa.list_(pa.uint64())),
        pa.chunked_array([[[7, BIG]], [[1]]], pa.list_(pa.decimal128(20))),
    ],
    ids=["int", "arrays", "scalars", "decimals", "arrow", "arrow decimals"],
)
def test_64_bit_ids_are_kept_exactly(rows):
    batch = Ragged.from_list(rows) if isinstance(rows, list) else Ragged.from_arrow(rows)
    assert batch.tolist() == [[7, BIG], [1]]
    assert batch[[1, 0, 0]][:, -1:].tolist() == [[1], [BIG], [BIG]]
    assert batch.to_padded().tolist() == [[7, BIG], [1, 0]]
    assert Ragged.from_packed(batch.to_packed()).tolist() == batch.tolist()
    assert padless.collate([{"id": BIG}, {"id": 1}])["id"].tolist() == [BIG, 1]


@pytest.mark.parametrize(
    ("rows", "dtype", "message"),
    [
        ([np.array([2**40 + 1])], torch.int32, "1099511627777 does not fit in torch.int32"),
        ([torch.tensor([300])], torch.uint8, "300 does not fit"),
        ([[-1]], torch.uint8, "-1 does not fit"),
        ([[np.int64(2**40)]], torch.int16, "does not fit"),
        ([np.array([np.nan])], torch.int64, "nan does not fit"),
        ([np.array([BIG], np.uint64)], torch.int64, f"{BIG} does not fit"),
        ([np.array([BIG], np.uint64), np.array([-1])], None, "-1 does not fit"),
        ([[2**40 + 1, 0.5]], None, "1099511627777 is among floats"),
        ([torch.tensor([2**40 + 1]), torch.ones(1)], None, "1099511627777 is among floats"),
        ([np.ma.array([1, 2], mask=[0, 1])], None, "masked"),
        ([[2**64]], None, "at most 64 bits"),
    ],
)
def test_no_number_is_changed_in_silence(rows, dtype, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Ragged.from_list(rows, dtype=dtype)


def test_an_unsigned_index_does_not_count_from_the_end():
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        IDS[np.array([2**64 - 1], np.uint64)]


@pytest.mark.parametrize("build", [Ragged.from_list, padless.collate])
def test_a_list_that_holds_itself_or_is_very_deep_is_refused(build):
    once, twice, deep = [], [[]], [1]
    once.append(once)
    twice += [twice, twice]
    for _ in range(5000):
        deep = [deep]
    for row in (once, twice, deep):
        with pytest.raises(ValueError, match="holds itself, or lists are nested"):
            build([row])


@pytest.mark.parametrize("kind", [pd.Series, pl.Series, pa.array, lambda x: pd.array(x, "UInt8")])
def test_lengths_and_indices_may_be_any_column(kind):
    assert Ragged.from_lengths(torch.arange(3), kind([2, 1])).tolist() == [[0, 1], [2]]
    assert IDS[kind([2, 0])].tolist() == [[4], [1, 2, 3]]
    with pytest.raises(TypeError, match="lengths must be integers"):
        Ragged.from_lengths(torch.arange(3), kind([3, None]))


def test_arrow_tensors_and_encodings_are_read_as_they_are_meant():
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(0, 2, 1)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    assert Ragged.from_arrow(tensors).tolist() == values.tolist()
    nested = pa.ListArray.from_arrays([0, 0, 2], tensors)
    assert Ragged.from_arrow(nested).tolist() == [[], values.tolist()]
    runs = pa.ListArray.from_arrays([0, 1, 3], pa.RunEndEncodedArray.from_arrays([2, 3], [5, 6]))
    assert Ragged.from_arrow(runs).tolist() == [[5], [5, 6]]
    lists = pa.array([[[1.0, 2.0]], []])
    opaque = pa.ExtensionArray.from_storage(pa.opaque(lists.type, "array2d", "tests"), lists)
    assert Ragged.from_arrow(opaque).tolist() == lists.to_pylist()
    with pytest.raises(TypeError, match="Object"):
        Ragged.from_arrow(pl.Series([[1], [2]], dtype=pl.Object))


def test_picking_rows_touches_nothing_as_large_as_the_corpus():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    corpus = Ragged.from_lengths(Ragged.from_list([[1, 2]] * 5000), [1] * 5000)
    with Sizes():
        for key in (torch.arange(8), [3, 1], slice(10, 20), slice(0, 90, 9), 7):
            corpus[key]
    assert max(sizes) < 100


def test_packing_takes_whole_float_lengths_as_torch_does():
    packed = pack_padded_sequence(torch.randn(2, 4, 1), torch.tensor([1.0, 0.5]) * 4, True)
    assert_close(packed.batch_sizes, torch.tensor([2, 2, 1, 1]))

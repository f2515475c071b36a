"""Against the outputs of TensorFlow 2.21 with tf-keras 2.21, one case in each file."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

from padless import columns

FOLDER = Path(__file__).parent / "recordings"


def cases(pattern):
    paths = sorted(FOLDER.glob(pattern))
    assert paths
    loaded = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
    return pytest.mark.parametrize("case", loaded, ids=[path.stem for path in paths])


def to_lists(indices, values, rows):
    lists = [[] for _ in range(rows)]
    for index, value in zip(indices, values, strict=True):
        inner = lists[index[0]]
        for position in index[1:-1]:
            inner += [[] for _ in range(position + 1 - len(inner))]
            inner = inner[position]
        inner.append(value)
    return lists


def to_feature(tensor):
    if "dense" in tensor:
        return np.array(tensor["dense"], object if tensor["dtype"] == "string" else tensor["dtype"])
    return to_lists(tensor["indices"], tensor["values"], tensor["dense_shape"][0])


def to_batch(case, form):
    batch = {key: to_feature(tensor) for key, tensor in case["features"].items()}
    if form == "arrow":
        return pa.table({key: to_arrow(feature) for key, feature in batch.items()})
    return batch


def to_arrow(feature):
    if isinstance(feature, list) or feature.ndim == 1:
        return pa.array(feature)
    items = to_arrow(feature.reshape(-1, *feature.shape[2:]))
    return pa.FixedSizeListArray.from_arrays(items, feature.shape[1])


def to_column(spec, case, folder):
    if isinstance(spec, list):
        return [to_column(item, case, folder) for item in spec]
    if not isinstance(spec, dict):
        return spec
    if "fn" not in spec:
        return lambda x: x * spec["scale"] + spec["shift"]
    arguments = {name: to_column(value, case, folder) for name, value in spec.items()}
    if "initializer" in spec:
        table = torch.tensor(case["tables"][spec["initializer"]])
        arguments["initializer"] = lambda tensor: tensor.copy_(table)
        arguments["initializer"].key = spec["initializer"]
    if "vocabulary_file" in spec:
        arguments["vocabulary_file"] = folder / spec["vocabulary_file"]
        arguments["vocabulary_file"].write_bytes(case["files"][spec["vocabulary_file"]].encode())
    return getattr(columns, arguments.pop("fn"))(**arguments)


@cases("ids_*.json")
@pytest.mark.parametrize("form", ["dict", "arrow"])
def test_ids(case, form, tmp_path):
    column, expected = to_column(case["column"], case, tmp_path), case["expected"]

    ids = column.ids(to_batch(case, form))

    assert (column.name, column.num_buckets) == (expected["name"], expected["num_buckets"])
    rows = expected["dense_shape"][0]
    assert ids.tolist() == to_lists(expected["indices"], expected["values"], rows)


@cases("[ds]e*.json")
@pytest.mark.parametrize("form", ["dict", "arrow", "encoded"])
def test_layers(case, form, tmp_path):
    made = to_column(case["columns"], case, tmp_path)
    made = [each for entry in made for each in (entry if isinstance(entry, list) else [entry])]
    layer, expected = getattr(columns, case["kind"])(made), case["expected"]
    batch = to_batch(case, form)

    out = layer(layer.encode(batch) if form == "encoded" else batch)

    assert [[column.name, column.width] for column in layer.columns] == expected["order"]
    wanted = torch.tensor(expected["output"])
    real = torch.ones(len(wanted), dtype=torch.bool)
    if case["kind"] == "SequenceFeatures":
        assert out.lengths.tolist() == expected["sequence_length"]
        real = torch.arange(wanted.shape[1]) < out.lengths[:, None]
        out = out.values
    assert_close(out, wanted[real], rtol=2e-5, atol=2e-5)
    if case["tables"]:
        out.backward(torch.tensor(case["output_grad"])[real])
        gradients = {
            column.initializer.key: layer.state.get_variable(column, "embedding_weights").grad
            for column in made
            if isinstance(column, columns.EmbeddingColumn)
        }
        recorded = {key: torch.tensor(grad) for key, grad in expected["table_grads"].items()}
        assert_close(gradients, recorded, rtol=2e-5, atol=2e-5)


@cases("hashes.json")
def test_hashes(case, backend):
    size = 2**63 - 1
    texts = [bytes.fromhex(entry["hex"]) for entry in case["fingerprint64"]]
    ids = columns.categorical_column_with_hash_bucket("a", size).ids({"a": [texts]})
    assert ids.values.tolist() == [entry["expected"] % size for entry in case["fingerprint64"]]

    for entry in case["cross"]:
        batch = {f"k{place}": [value] for place, value in enumerate(entry["values"])}
        # Some have only one value, which `crossed_column` would refuse.
        cross = columns.CrossedColumn(tuple(batch), size, entry["hash_key"] or 0xDECAFCAFFE)
        assert cross.ids(batch).tolist() == [[entry["expected"]]]

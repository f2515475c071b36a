"""Layers outside the process that built them: saved, copied, sent to workers and compiled."""

import copy
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

import padless
from padless import columns as fc

BATCH = {
    "pet": [["dog", "yak"], [], ["cat", "é"]],
    "toy": ["cat", None, "ball"],
    "weight": [[2.0, 1.0], [], [0.5, 3.0]],
    "age": [1.0, None, 30.0],
    "id": [4, 9, 0],
    "steps": [[1.0, 2.0], [], [3.0, None]],
}


def dense(words=("cat", "dog", "é"), buckets=7, boundary=10.0, scale=None):
    pet, toy = (fc.categorical_column_with_vocabulary_list(key, words) for key in ("pet", "toy"))
    age = fc.numeric_column("age", default_value=5)
    scaled = fc.numeric_column("age", normalizer_fn=scale)
    ids = fc.categorical_column_with_vocabulary_list("id", [9, 4], num_oov_buckets=2)
    return fc.DenseFeatures(
        [
            age,
            fc.bucketized_column(scaled, [boundary]),
            *fc.shared_embeddings([fc.weighted_categorical_column(pet, "weight"), toy], 2, "sqrtn"),
            fc.embedding_column(fc.crossed_column([pet, "toy", ids], 5, buckets), 1, max_norm=0.5),
            fc.indicator_column(fc.categorical_column_with_hash_bucket("toy", 3)),
            fc.indicator_column(fc.categorical_column_with_identity("id", 5, 1)),
        ]
    )


def sequence():
    pet = fc.sequence_categorical_column_with_vocabulary_list("pet", ["cat", b"\xff", "dog"])
    steps = fc.sequence_numeric_column("steps", default_value=-1)
    return fc.SequenceFeatures([steps, fc.embedding_column(pet, 2), fc.indicator_column(pet)])


both = pytest.mark.parametrize("make", [dense, sequence])


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both
def test_a_layer_is_loaded_or_rebuilt_from_its_state_dict(make):
    layer, other = make(), make()
    state = through_a_file(nn.ModuleDict({"features": layer}).state_dict())

    nn.ModuleDict({"features": other}).load_state_dict(state)
    rebuilt = type(layer).from_state_dict(state, "features.")

    for loaded in (other, rebuilt):
        assert loaded.columns == layer.columns
        assert (
            loaded(BATCH).tolist() == loaded(layer.encode(BATCH)).tolist() == layer(BATCH).tolist()
        )
        assert len(list(loaded.parameters())) == len(list(layer.parameters()))  # shared as before
    with pytest.raises(ValueError, match=r"candidates are \['features.'\]"):
        type(layer).from_state_dict(state)


@both
def test_the_first_format_still_opens(make):
    sample = torch.load(Path(__file__).parent / "saved_v1.pt", weights_only=True)[make.__name__]
    layer = make()
    layer.load_state_dict(sample["state"])
    for loaded in (layer, type(layer).from_state_dict(sample["state"])):
        out = loaded(BATCH)
        assert_close(out if make is dense else out.values, sample["result"])


def test_loading_brings_the_saved_vocabularies():
    layer, other = dense(), dense(["dog", "yak", "cat"])
    encode, stale = other.encode, other.encode(BATCH)

    other.load_state_dict(layer.state_dict())

    assert_close(other(encode(BATCH)), layer(BATCH))
    assert torch.equal(other.get_extra_state(), layer.get_extra_state())
    with pytest.raises(KeyError, match="encoded for other columns"):
        other(stale)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"words": ["cat", "dog"]}, "vocabulary_list.size is 2 but was 3"),
        ({"buckets": 8}, "hash_key is 8 but was 7"),
        ({"boundary": 11}, r"boundaries is \[11.0\] but was \[10.0\]"),
        ({"scale": lambda x: torch.log(x + 0.001)}, "normalizer_fn gives other numbers"),
        ({"scale": lambda x: x if len(x) < 4 else None}, "normalizer_fn gives other numbers"),
        ({"scale": None}, "normalizer_fn is None"),
    ],
)
def test_any_other_difference_is_refused_and_changes_nothing(change, message, strict):
    state, layer = dense(scale=torch.log).state_dict(), dense(**{"scale": torch.log} | change)
    before = layer(BATCH)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=strict)
    assert_close(layer(BATCH), before)


def test_other_columns_count_as_missing_and_unexpected_keys():
    first, second = (fc.DenseFeatures([fc.numeric_column(key)]) for key in "ab")
    with pytest.raises(RuntimeError, match="column b"):
        second.load_state_dict(first.state_dict())
    assert tuple(second.load_state_dict(first.state_dict(), False)) == (["column b"], ["column a"])


def test_code_must_be_supplied_to_rebuild():
    layer = dense(scale=torch.log)
    with pytest.raises(ValueError, match="'age_bucketized' uses a custom class or a normalizer"):
        fc.DenseFeatures.from_state_dict(layer.state_dict())
    rebuilt = fc.DenseFeatures.from_state_dict(layer.state_dict(), columns=layer.columns[1:2])
    assert_close(rebuilt(BATCH), layer(BATCH))


def test_a_damaged_or_newer_definition_is_refused():
    state = dense().state_dict()
    text = bytes(state["_extra_state"].tolist()).decode()
    for changed, message in [
        (text[:-9], "must be the uint8 tensor"),
        (json.dumps(json.loads(text) | {"version": 2}), "format version 2"),
        (text.replace('"dog"', '"dig"'), "is damaged"),
    ]:
        state["_extra_state"] = torch.tensor(list(changed.encode()), dtype=torch.uint8)
        with pytest.raises(RuntimeError, match=message):
            fc.DenseFeatures.from_state_dict(state)


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_equal_and_independent(make, clone):
    layer = make()
    other, before = clone(layer), layer(BATCH).tolist()
    assert other(BATCH).tolist() == before

    other.replace_columns(lambda column: column)
    for parameter in other.parameters():
        nn.init.zeros_(parameter)
    assert layer(BATCH).tolist() == before != other(BATCH).tolist()


def test_layers_that_share_a_table_keep_sharing_when_copied():
    history = fc.sequence_categorical_column_with_hash_bucket("pet", 5)
    steps, last = fc.shared_embeddings(
        [history, fc.categorical_column_with_hash_bucket("toy", 5)], 2
    )
    model = nn.ModuleList([fc.SequenceFeatures([steps]), fc.DenseFeatures([last])])
    assert len(list(model.parameters())) == len(list(copy.deepcopy(model).parameters())) == 1


@both
def test_the_result_follows_the_layers_device_and_dtype(make, backend):
    layer = make()
    expected = layer(BATCH).to(backend.device, torch.float64)
    layer.to(backend.device, torch.float64)
    for out in (layer(BATCH), layer(layer.encode(BATCH))):
        assert out.dtype == torch.float64 and out.device == expected.device
        assert_close(*(x if make is dense else x.values for x in (out, expected)))
    assert layer.to("meta")(BATCH).device.type == "meta"


def test_a_layer_can_be_built_without_memory_and_then_loaded():
    layer = dense()
    with torch.device("meta"):
        empty = dense()
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert_close(empty(BATCH), layer(BATCH))


def test_encoded_rows_can_be_collated_again():
    layer = dense()
    encoded = layer.encode(BATCH)
    rows = [{key: value[row] for key, value in encoded.items()} for row in range(3)]

    assert_close(layer(padless.collate(rows)), layer(BATCH))
    assert_close(layer(default_collate([rows[0], rows[0]])), layer(BATCH)[[0, 0]])
    with pytest.raises(KeyError, match="the batch has no feature 'pet'"):
        layer({key: value for key, value in encoded.items() if not key.endswith("_weights")})


def test_workers_encode_without_being_sent_the_tables():
    big = fc.categorical_column_with_hash_bucket("pet", 50_000)
    layer = fc.DenseFeatures([*dense().columns, fc.embedding_column(big, 2, "sum", lambda t: t)])
    records = [{key: values[row] for key, values in BATCH.items()} for row in range(3)]
    loader = DataLoader(
        records, 2, collate_fn=layer.encode, num_workers=1, multiprocessing_context="spawn"
    )
    assert_close(torch.cat([layer(batch) for batch in loader]), layer(BATCH))
    assert len(pickle.dumps(layer.encode)) < 10_000


@both
def test_encoded_input_compiles_whole(make):
    layer = make()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in ([0, 1, 2], [2, 0, 0, 2, 1]):
        encoded = {key: value[rows] for key, value in layer.encode(BATCH).items()}
        results = []
        for run in (compiled, layer):
            out = run(encoded) if make is dense else run(encoded).values
            results.append([out, torch.autograd.grad(out.square().sum(), list(layer.parameters()))])
        assert_close(*results)


def test_raw_input_is_encoded_outside_the_compiled_graph():
    words = fc.categorical_column_with_vocabulary_list("pet", ["cat", "dog"])
    layer = fc.DenseFeatures([fc.indicator_column(words)])
    assert torch.compile(layer, backend="eager")(BATCH).tolist() == [[0, 1], [0, 0], [1, 0]]
    layer, x = fc.DenseFeatures([fc.numeric_column("x", 2)]), torch.randn(3, 2)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")({"x": x}), x)


def test_importing_padless_leaves_arrow_until_columns_are_used():
    code = "import padless, sys; assert 'pyarrow' not in sys.modules; padless.columns.DenseFeatures"
    subprocess.run([sys.executable, "-c", code], check=True)

"""Columns written by users, and swapping columns in a built layer."""

import dataclasses

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import padless
from padless import Ragged
from padless import columns as fc

PET = fc.categorical_column_with_vocabulary_list("pet", ["cat", "dog", "emu"])
BATCH = {"pet": [["dog", "yak"], [], ["cat", "emu"]], "x": [1.0, 2.0, 3.0], "w": ["a", "bb", ""]}


def table(layer, column):
    return layer.state.get_variable(column, "embedding_weights")


@dataclasses.dataclass
class Scaled(fc.DenseColumn):
    name: str = "x.scaled"
    width = 1

    def create_state(self, state):
        state.create_variable(self, "scale", [1], lambda tensor: tensor.fill_(2))

    def get_dense_tensor(self, features, state):
        return features["x"][:, None] * state.get_variable(self, "scale")


class Length(fc.CategoricalColumn):
    def __init__(self, key, num_buckets):
        self.key, self.name, self.num_buckets = key, f"{key}_length", num_buckets

    def ids(self, batch):
        return Ragged.from_list([[len(word)] for word in batch[self.key]])


class Counts(fc.DenseColumn):
    name, width = "counts", 3

    def __init__(self, source, key):
        self.source, self.key = source, key

    def get_dense_tensor(self, features, state):
        letters = torch.tensor([len(word) for word in features[self.key]])
        known = features.bags(self.source).ids.lengths
        return torch.stack([self.source.ids(features).lengths, known, letters], dim=1)


class Negated(fc.DenseColumn):
    def __init__(self, inner):
        self.inner, self.name, self.width = inner, inner.name, inner.width

    def create_state(self, state):
        self.inner.create_state(state)

    def get_dense_tensor(self, features, state):
        return -self.inner.get_dense_tensor(features, state)


class Remote(fc.DenseColumn):
    """Stands in for an embedding column, with a module of its own and one call for all its kind."""

    def __init__(self, column, rows, calls):
        self.name, self.width, self.state_name = column.name, column.width, column.state_name
        self.source, self.rows, self.calls = column.categorical_column, rows, calls
        self.inputs = [self.source]

    def create_state(self, state):
        if not state.has_resource(self, "store"):
            state.add_resource(self, "store", nn.Embedding.from_pretrained(self.rows, False))

    @classmethod
    def get_dense_tensors(cls, columns, features, state):
        columns[0].calls.append([column.name for column in columns])
        ids = [features.bags(column.source).ids for column in columns]
        return padless.embedding_bags(ids, [state.get_resource(c, "store").weight for c in columns])


def test_a_custom_dense_column_trains_moves_and_is_saved():
    layer = fc.DenseFeatures([Scaled(), fc.numeric_column("x")])

    out = layer(pd.DataFrame(BATCH))
    out.sum().backward()

    assert out.tolist() == layer(layer.encode(BATCH)).tolist() == [[1, 2], [2, 4], [3, 6]]
    assert [parameter.grad.tolist() for parameter in layer.parameters()] == [[6]]
    assert list(layer.state_dict()) == ["_extra_state", "state.x%2Escaled.scale"]
    assert layer.double()(BATCH).dtype == torch.float64


@pytest.mark.parametrize("name", ["type", "training", "device", "a.b", "%", "0"])
def test_any_name_can_hold_variables(name):
    layer = fc.DenseFeatures([Scaled(name)])
    layer.load_state_dict(layer.state_dict())
    assert layer(BATCH).tolist() == [[2], [4], [6]]


def test_a_custom_categorical_column_works_wherever_a_built_in_one_does():
    length = Length("w", 3)
    cross = fc.crossed_column([length, "x"], 4)
    layer = fc.DenseFeatures([fc.indicator_column(length), fc.embedding_column(cross, 2)])

    encoded = layer.encode(BATCH)

    assert all(isinstance(value, Ragged) for value in encoded.values())
    assert layer(encoded)[:, 2:].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert_close(layer(encoded), layer(BATCH))
    same = fc.crossed_column([fc.categorical_column_with_identity("n", 3), "x"], 4)
    assert cross.ids(BATCH).tolist() == same.ids(BATCH | {"n": [1, 2, 0]}).tolist()


def test_encoding_keeps_what_a_column_without_declared_inputs_may_read():
    layer = fc.DenseFeatures([Counts(PET, "w")])
    encoded = layer.encode(BATCH | {"unreadable": [object()] * 3, "other": ["a", "b", "c"]})

    assert layer(encoded).tolist() == layer(BATCH).tolist() == [[2, 1, 1], [0, 0, 2], [2, 2, 0]]
    assert not {"pet", "other", "unreadable"} & set(encoded)


def test_a_result_of_the_wrong_shape_is_refused():
    column = Scaled()
    column.width = 2
    with pytest.raises(ValueError, match=r"'x.scaled' must give a Tensor of shape \[B, 2\]"):
        fc.DenseFeatures([column])(BATCH)


def test_overriding_a_built_in_column_takes_it_out_of_the_joint_call():
    class Doubled(fc.EmbeddingColumn):
        def get_dense_tensor(self, features, state):
            return 2 * self.get_dense_tensors([self], features, state)

    plain = fc.embedding_column(PET, 1, "sum", nn.init.ones_)
    doubled = Doubled(*(getattr(plain, field.name) for field in dataclasses.fields(plain)))
    assert fc.DenseFeatures([doubled])(BATCH).tolist() == [[2], [0], [4]]


def test_replacing_embeddings_with_indicators_keeps_the_other_state():
    layer = fc.DenseFeatures([Scaled(), fc.embedding_column(PET, 8)]).double()
    scale, encoded = layer.state.get_variable(Scaled(), "scale"), layer.encode(BATCH)

    returned = layer.replace_columns(
        lambda c: (
            fc.indicator_column(c.categorical_column) if isinstance(c, fc.EmbeddingColumn) else c
        )
    )

    assert returned is layer and layer.width == 4
    assert [parameter is scale for parameter in layer.parameters()] == [True]
    assert layer(encoded).tolist() == [[0, 1, 0, 2], [0, 0, 0, 4], [1, 0, 1, 6]]
    assert layer(encoded).dtype == torch.float64


def test_tensorflows_list_of_columns_can_be_read_assigned_and_edited():
    column = fc.embedding_column(PET, 4)
    layer = fc.DenseFeatures([Scaled(), column])
    rows = table(layer, column)
    assert layer._feature_columns == layer.columns

    layer._feature_columns = [column, fc.numeric_column("x")]
    assert [parameter is rows for parameter in layer.parameters()] == [True]
    assert layer(BATCH)[:, 4].tolist() == [1, 2, 3]

    layer._feature_columns[0] = fc.indicator_column(PET)
    layer._feature_columns.append(Scaled())
    assert layer(BATCH)[0].tolist() == [0, 1, 0, 1, 2]
    with pytest.raises(ValueError, match="empty"):
        layer._feature_columns = []


def test_a_wrapped_column_keeps_its_table_and_a_redefined_one_does_not():
    column = fc.embedding_column(PET, 4)
    layer = fc.DenseFeatures([column])
    before, rows = layer(BATCH), table(layer, column)

    assert_close(layer.replace_columns(Negated)(BATCH), -before)
    assert table(layer.replace_columns(lambda c: c.inner), column) is rows
    layer.replace_columns(lambda c: fc.embedding_column(PET, 4, initializer=nn.init.zeros_))
    assert not layer(BATCH).any()


def test_a_failed_replacement_changes_nothing():
    layer = fc.DenseFeatures([Scaled(), fc.embedding_column(PET, 2)])
    before = layer(BATCH)
    with pytest.raises(ValueError, match="duplicate name 'x'"):
        layer.replace_columns(lambda column: fc.numeric_column("x"))
    with pytest.raises(ValueError, match=r"must have shape \[3, 2\], got \[1\]"):
        bad = fc.embedding_column(PET, 2, initializer=torch.ones(1))
        layer.replace_columns(lambda column: None if column.width == 1 else bad)
    assert_close(layer(BATCH), before)


@pytest.mark.parametrize("sequence", [False, True])
def test_columns_of_one_kind_are_computed_together_and_can_be_swapped_back(sequence):
    prefix = "sequence_" if sequence else ""
    hashed = getattr(fc, f"{prefix}categorical_column_with_hash_bucket")
    originals = [
        *fc.shared_embeddings([hashed("a", 9), hashed("c", 9)], 2),
        fc.embedding_column(hashed("e", 5), 3),
        fc.indicator_column(hashed("b", 2)),
    ]
    layer = (fc.SequenceFeatures if sequence else fc.DenseFeatures)(originals)
    batch = {key: [[key, "y"], [], ["z"]] for key in "abce"}
    before, calls = layer(batch).tolist(), []

    layer.replace_columns(
        lambda c: Remote(c, table(layer, c), calls) if isinstance(c, fc.EmbeddingColumn) else c
    )

    assert layer(layer.encode(batch)).tolist() == before
    assert calls == [["a_shared_embedding", "c_shared_embedding", "e_embedding"]]
    assert len(list(layer.parameters())) == 2

    def rows(name):
        (column,) = (column for column in layer.columns if column.name == name)
        return layer.state.get_resource(column, "store").weight.detach()

    sources = [column.categorical_column for column in originals]
    back = fc.shared_embeddings(sources[:2], 2, initializer=rows("a_shared_embedding"))
    back.append(fc.embedding_column(sources[2], 3, initializer=rows("e_embedding")))
    layer.replace_columns(lambda column: {c.name: c for c in back}.get(column.name))
    assert layer(batch).tolist() == before

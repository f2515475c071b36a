"""The adapter, in real Keras."""

import numpy as np
import pandas as pd
import pytest
import torch

from padless import columns as fc
from padless.columns import keras as adapter

keras = adapter.keras
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")
PETS = ["cat", "dog", "emu"]


@pytest.fixture
def frame():
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    pets = [random.choice(PETS, length).tolist() for length in random.integers(0, 4, 64)]
    return pd.DataFrame({"pets": pets, "age": random.normal(size=64), "id": np.arange(64) % 5})


def dense_columns():
    pets = fc.categorical_column_with_vocabulary_list("pets", PETS)
    return [fc.embedding_column(pets, 4, "sum"), fc.numeric_column("age")]


def test_a_functional_model_learns_and_is_saved_with_its_columns(frame, tmp_path):
    features = adapter.DenseFeatures(dense_columns())
    inputs = features.make_inputs(frame)
    model = keras.Model(inputs, keras.layers.Dense(1)(features(inputs)))
    model.compile(keras.optimizers.Adam(0.1), "mse")
    x, y = features.encode(frame), frame.pets.map(lambda pets: pets.count("dog")).to_numpy(float)
    (table,) = features.module.parameters()
    before = table.detach().clone()

    losses = model.fit(x, y, batch_size=32, epochs=20, verbose=0).history["loss"]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")

    assert losses[-1] < 0.05 * y.var()
    assert not torch.equal(table, before)
    assert torch.equal(features(x), features.module(frame))
    (restored,) = (each for each in loaded.layers if isinstance(each, adapter.DenseFeatures))
    few = restored.encode(frame[:3])
    np.testing.assert_allclose(loaded.predict(few, verbose=0), model(x).detach()[:3], atol=1e-6)


def test_a_subclassed_model_takes_raw_numbers_and_can_be_frozen(frame):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            ids = fc.categorical_column_with_identity("id", 5)
            self.features = adapter.DenseFeatures([fc.embedding_column(ids, 1)])
            self.head = keras.layers.Dense(1)

        def call(self, inputs):
            return self.head(self.features(inputs))

    model, x, y = Model(), {"id": frame.id.to_numpy()}, frame.id.to_numpy() % 2.0
    model.compile(keras.optimizers.Adam(0.1), "mse")
    losses = model.fit(x, y, batch_size=32, epochs=30, verbose=0).history["loss"]
    assert losses[-1] < 0.05 * y.var()

    model.features.trainable = False
    assert len(model.trainable_weights) == 2


def test_sequences_carry_a_mask_and_share_a_table_with_another_layer(frame):
    history = fc.sequence_categorical_column_with_vocabulary_list("pets", PETS)
    last = fc.categorical_column_with_vocabulary_list("last", PETS)
    in_steps, alone = fc.shared_embeddings([history, last], 2)
    steps, context = adapter.SequenceFeatures([in_steps]), adapter.DenseFeatures([alone])
    frame["last"] = "cat"
    inputs = steps.make_inputs(frame) | context.make_inputs(frame)
    lstm = keras.layers.LSTM(3)
    model = keras.Model(inputs, keras.layers.Concatenate()([lstm(steps(inputs)), context(inputs)]))
    model.compile("sgd", "mse")
    x = steps.encode(frame) | context.encode(frame)

    model.fit(x, np.ones((64, 5)), batch_size=32, verbose=0)

    assert len(model.trainable_weights) == 4
    row = frame.pets.map(len).tolist().index(1)
    unpadded = lstm(steps.module(frame)[row][None])
    torch.testing.assert_close(model(x)[row : row + 1, :3], unpadded)


def test_large_integers_are_not_cut_to_32_bits():
    ids = fc.categorical_column_with_vocabulary_list("n", [5, 2**32 + 5])
    layer = adapter.DenseFeatures([fc.numeric_column("n"), fc.indicator_column(ids)])
    assert layer(layer.encode({"n": [2**32 + 5]})).tolist() == [[2**32, 0, 1]]
    layer = adapter.DenseFeatures(
        [fc.indicator_column(fc.categorical_column_with_identity("n", 9))]
    )
    with pytest.raises(ValueError, match="4294967301, but Keras's integers are int32"):
        layer.encode({"n": [2**32 + 5]})


def test_what_keras_cannot_do_is_refused():
    ids = fc.categorical_column_with_identity("id", 5)
    with pytest.raises(ValueError, match="'id_embedding' has sparse=True"):
        adapter.DenseFeatures([fc.embedding_column(ids, 2, sparse=True)])
    layer = adapter.DenseFeatures([fc.numeric_column("x", normalizer_fn=torch.log)])
    with pytest.raises(
        ValueError, match=r"'x' uses a custom class or a normalizer_fn.*load_weights"
    ):
        adapter.DenseFeatures.from_config(layer.get_config())


def test_columns_can_be_assigned_and_keep_their_order():
    ids = fc.categorical_column_with_identity("b", 3)
    layer = adapter.DenseFeatures([fc.embedding_column(ids, 2)], keep_order=True)
    layer._feature_columns = [fc.embedding_column(ids, 5), fc.numeric_column("a")]

    assert [tuple(weight.shape) for weight in layer.trainable_weights] == [(3, 5)]
    assert [tuple(weight.shape) for weight in layer.parameters()] == [(3, 5)]
    for each in (layer, adapter.DenseFeatures.from_config(layer.get_config())):
        assert each(each.encode({"a": [7.0], "b": [1]}))[0, 5] == 7

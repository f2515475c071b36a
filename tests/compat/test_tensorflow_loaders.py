from types import SimpleNamespace

import numpy as np
import pytest
import torch
from recorded import assert_matches, load, recordings

from padless.compat import tensorflow as tf

KERAS_DEFAULTS = {"activation": "tanh", "recurrent_activation": "sigmoid", "go_backwards": False}


def keras_layer(weights, **config):
    """What the loaders see of a Keras layer."""
    return SimpleNamespace(get_weights=lambda: weights, get_config=lambda: KERAS_DEFAULTS | config)


def bidirectional(weights, merge_mode="concat", backward=None, **config):
    return SimpleNamespace(
        get_weights=lambda: weights,
        get_config=lambda: {"merge_mode": merge_mode},
        forward_layer=keras_layer(None, **config),
        backward_layer=keras_layer(None, go_backwards=True, **config | (backward or {})),
    )


def zeros(*shapes):
    return [np.zeros(shape, np.float32) for shape in shapes]


LSTM_WEIGHTS = zeros((2, 12), (3, 12), 12)
GRU_WEIGHTS = zeros((2, 9), (3, 9), (2, 9))


@recordings("tf_rnn/*lstm*_[ab].npz")
def test_an_lstm_from_block_weights_matches_the_op(path):
    name, attrs, case = load(path)
    given, expected = case["in"], case["out"]
    peepholes = ["wci", "wcf", "wco"] if attrs.pop("use_peephole", False) else []
    loader = tf.lstm_from_blockv2 if name == "BlockLSTMV2" else tf.lstm_from_block
    lstm = loader(**{key: given[key].numpy() for key in ["w", "b", *peepholes]}, **attrs)

    def run_steps(value):
        return value[: given["seq_len_max"]] if "seq_len_max" in given else value[None]

    state = (given["h_prev"][None], given["cs_prev"][None])
    output, _, cells = lstm(run_steps(given["x"]), state, return_cells=True)
    assert_matches(output, run_steps(expected["h"]))
    assert_matches(cells, run_steps(expected["cs"]))


@recordings("tf_rnn/gru*.npz")
def test_a_gru_from_block_weights_matches_the_op(path):
    _, _, case = load(path)
    x, h_prev = case["in"].pop("x"), case["in"].pop("h_prev")
    output, _ = tf.gru_from_block(**case["in"], batch_first=True)(x[:, None], h_prev[None])
    assert_matches(output[:, 0], case["out"]["h"])


@recordings("keras/*.npz")
def test_a_module_from_keras_matches_the_layer(path):
    name, attrs, case = load(path)
    loader = tf.lstm_from_keras if name == "LSTM" else tf.gru_from_keras
    weights = [weight.numpy() for weight in case["weights"].values()]
    layer = (bidirectional if len(weights) > 3 else keras_layer)(weights, **attrs)
    told = attrs if "nobias" in path.stem else {}
    for module in (loader(layer), loader(weights, **told)):
        output, _ = module(case["in"]["x"], lengths=case["in"]["lengths"])
        assert_matches(output, case["out"]["y"])


def test_a_loaded_module_trains_its_own_copy_and_draws_no_random_numbers():
    w, b = torch.ones(3, 4, dtype=torch.float16), torch.ones(4, dtype=torch.float16)
    before = torch.get_rng_state()
    lstm = tf.lstm_from_blockv2(w, b)
    assert torch.equal(before, torch.get_rng_state())
    lstm(torch.ones(1, 1, 2, dtype=torch.float16))[0].sum().backward()
    torch.optim.SGD(lstm.parameters(), lr=10).step()
    assert (lstm.weight_ih_l0 != 1).any() and (lstm.bias_ih_l0 != 1).any()
    assert (w == 1).all() and (b == 1).all()


def test_keras_settings_carry_over_or_warn():
    layer = keras_layer(LSTM_WEIGHTS, dropout=0.1, recurrent_dropout=0.2, time_major=True)
    with pytest.warns(UserWarning, match="dropout=0.1 on the input is not carried over"):
        lstm = tf.lstm_from_keras(layer)
    assert (lstm.recurrent_dropout, lstm.batch_first, lstm.training) == (0.2, False, False)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (keras_layer(LSTM_WEIGHTS, activation="relu"), "activation='relu'"),
        (keras_layer(LSTM_WEIGHTS, recurrent_activation="hard_sigmoid"), "'hard_sigmoid'"),
        (keras_layer(LSTM_WEIGHTS, go_backwards=True), "go_backwards=True"),
        (keras_layer(LSTM_WEIGHTS, stateful=True), "stateful=True"),
        (bidirectional(LSTM_WEIGHTS * 2, merge_mode="sum"), "merge_mode='sum'"),
        (bidirectional(LSTM_WEIGHTS * 2, backward={"activation": "relu"}), "backward layer has"),
        (keras_layer([]), "got 0 weights"),
        (GRU_WEIGHTS, r"recurrent_kernel must have shape \[hidden, 4 \* hidden\], got \[3, 9\]"),
        (zeros((2, 12), (3, 12), 24), r"bias must have shape \[12\]"),
        (LSTM_WEIGHTS + zeros((2, 8), (2, 8), 8), r"backward kernel must have shape \[2, 12\]"),
    ],
)
def test_keras_layers_that_cannot_be_expressed_are_refused(layer, message):
    with pytest.raises(ValueError, match=message):
        tf.lstm_from_keras(layer)


def test_reset_after_is_never_guessed():
    with pytest.raises(ValueError, match="Pass the layer's reset_after"):
        tf.gru_from_keras(GRU_WEIGHTS[:2])
    with pytest.raises(ValueError, match="reset_after is False, but the layer has True"):
        tf.gru_from_keras(GRU_WEIGHTS, reset_after=False)


def test_bad_block_weights_are_named():
    w, b, peephole = zeros((5, 12), 12, 3)
    with pytest.raises(ValueError, match=r"w must have shape \[inputs \+ hidden, 4 \* hidden\]"):
        tf.lstm_from_block(w.T, b)
    with pytest.raises(ValueError, match=r"b must have shape \[12\]"):
        tf.lstm_from_block(w, b[1:])
    with pytest.raises(ValueError, match=r"got only \['wci'\]"):
        tf.lstm_from_block(w, b, wci=peephole)
    with pytest.raises(ValueError, match=r"w_ru must have shape \[5, 6\]"):
        tf.gru_from_block(*zeros((5, 3), (5, 3), 6, 3))
    with pytest.raises(TypeError, match="a Keras layer or a list of its weights, got ndarray"):
        tf.lstm_from_keras(w)

"""What the recordings do not show: arguments, limits, gaps, and where TensorFlow is not copied."""

import codecs

import farmhash
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import padless
from padless import Ragged
from padless import columns as fc

W = torch.tensor([[1.0], [10.0], [100.0], [1000.0], [10000.0]])
ID = fc.categorical_column_with_identity("a", 5)
STEP = fc.sequence_categorical_column_with_identity("a", 5)
X = fc.numeric_column("x")


def test_an_unknown_word_takes_a_spare_bucket(backend):
    words = fc.categorical_column_with_vocabulary_list("a", ["a", "b"], num_oov_buckets=1)
    layer = fc.DenseFeatures([fc.embedding_column(words, 1, initializer=W[:3])]).to(backend.device)
    assert layer({"a": [["a", "zz"], []]}).tolist() == [[50.5], [0]]


@pytest.mark.parametrize(
    ("ids", "weights"),
    [
        (np.array([[0, 1, -1]]), np.array([[0, 2, 5]])),  # TensorFlow gives 2 * 1 + 5 * 10
        ([[0, None, 1]], [[None, 5, 2]]),
        ([[1]], np.array([[2, 0, 0]])),
        (np.array([[-1, 1]]), [[2]]),
        ([[1, -3]], Ragged.from_list([[2.0, 9.0]])),
    ],
)
def test_each_weight_stays_with_its_id(ids, weights):
    column = fc.embedding_column(fc.weighted_categorical_column(ID, "w"), 1, "sum", W)
    assert fc.DenseFeatures([column])({"a": ids, "w": weights}).tolist() == [[20]]


def test_gradients_reach_numbers_and_weights():
    weighted = fc.weighted_categorical_column(ID, "x")
    layer = fc.DenseFeatures([X, fc.embedding_column(weighted, 1, "sum", W)])
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    layer({"a": [1, 2], "x": x}).sum().backward()
    assert x.grad.tolist() == [11, 101]


def test_a_layer_makes_one_lookup_whose_gradients_may_be_sparse(monkeypatch):
    calls, run = [], padless.ops.embedding.run
    monkeypatch.setattr(padless.ops.embedding, "run", lambda call: calls.append(call) or run(call))
    sources = [fc.categorical_column_with_identity(key, 5) for key in "abc"]
    columns = [
        *fc.shared_embeddings(sources[:2], 1, "sum", W, sparse=True),
        fc.embedding_column(sources[2], 2, trainable=False),
    ]
    layer = fc.DenseFeatures([*columns, fc.numeric_column("b")])

    layer({"a": [1, 1], "b": [4, 1], "c": [0, 0]}).sum().backward()

    shared, frozen = layer.parameters()
    assert len(calls) == 1 and frozen.grad is None and shared.grad.is_sparse
    assert shared.grad.to_dense().flatten().tolist() == [0, 3, 0, 0, 1]
    assert not any(p.requires_grad for p in fc.DenseFeatures(columns[2:], False).parameters())


def test_the_default_table_is_tensorflows_truncated_normal():
    layer = fc.DenseFeatures(
        [fc.embedding_column(fc.categorical_column_with_identity("a", 4096), 16)]
    )
    (table,) = layer.parameters()
    assert table.abs().max() <= 0.5 and abs(table.std() / 0.25 - 0.88) < 0.01


def test_each_columns_block_can_be_had():
    columns, blocks = [X, fc.indicator_column(ID)], {}
    fc.DenseFeatures(columns)({"a": [1], "x": [7]}, blocks)
    assert [blocks[column].tolist() for column in columns] == [[[7]], [[0, 1, 0, 0, 0]]]


def test_nan_falls_in_the_last_bucket_and_boundaries_are_float32():
    column = fc.bucketized_column(X, [0.1, 1])
    assert column.ids({"x": np.array([np.nan, 0.1, 0.1 - 1e-12])}).tolist() == [[2], [1], [1]]


def test_a_cross_truncates_floats_and_has_nothing_for_a_null():
    cross = fc.crossed_column(["a", "b"], 1000)
    batch = {"a": ["cat", "cat", None], "b": pd.Series([7.9, None, 7])}
    assert cross.ids(batch).tolist() == [[203], [], []]


def test_what_would_explode_is_refused_before_it_is_built():
    cross, long = fc.crossed_column(list("abcdefgh"), 10), list(range(256))
    with pytest.raises(ValueError, match=r"limit of 16777216. Row 1 has the most: 256 x 256"):
        cross.ids({key: [[1], long] for key in "abcdefgh"})
    assert cross.ids({key: [long] for key in "abcdefg"} | {"h": [[]]}).tolist() == [[]]
    with pytest.raises(ValueError, match="limit of 16777216"):
        fc.indicator_column(fc.categorical_column_with_identity("a", 10**9))
    layer = fc.DenseFeatures([fc.indicator_column(fc.categorical_column_with_identity("a", 10**7))])
    with pytest.raises(ValueError, match=r"'a_indicator': 100 rows .* limit of 268435456"):
        layer({"a": [0] * 100})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.numeric_column("x", [2, 0]), "at least 1, got 0"),
        (lambda: fc.numeric_column("x", 2, [1, 2, 3]), r"have shape \[2\]"),
        (lambda: fc.numeric_column("x", dtype=str), "must be float or integer"),
        (lambda: fc.numeric_column(""), "key must be a string"),
        (lambda: fc.bucketized_column(X, []), "strictly increasing"),
        (lambda: fc.bucketized_column(X, [1, 1]), "strictly increasing"),
        (lambda: fc.bucketized_column(fc.numeric_column("x", (2, 2)), [1]), "one dimension"),
        (lambda: fc.categorical_column_with_identity("a", 5, 5), "below 5, got 5"),
        (lambda: fc.categorical_column_with_hash_bucket("a", 0), "at least 1"),
        (
            lambda: fc.categorical_column_with_hash_bucket("a", 5, torch.float32),
            "string or integer",
        ),
        (lambda: fc.categorical_column_with_vocabulary_list("a", []), "not empty"),
        (lambda: fc.categorical_column_with_vocabulary_list("a", [1.0]), "strings or integers"),
        (lambda: fc.categorical_column_with_vocabulary_list("a", {"x"}), "it is a set"),
        (
            lambda: fc.categorical_column_with_vocabulary_list("a", ["x", None]),
            "position 1 .* null",
        ),
        (lambda: fc.categorical_column_with_vocabulary_list("a", [4, 5, 4]), "2 .* position 0: 4"),
        (lambda: fc.categorical_column_with_vocabulary_list("a", [1], str), "holds integers"),
        (lambda: fc.categorical_column_with_vocabulary_list("a", [1], None, 0, 1), "not both"),
        (lambda: fc.crossed_column(["a"], 5), "at least 2"),
        (lambda: fc.crossed_column("ab", 5), "must be a list"),
        (lambda: fc.crossed_column(["b", X], 5), "expected a categorical column"),
        (lambda: fc.crossed_column(["b", STEP], 5), "cannot be crossed"),
        (
            lambda: fc.crossed_column(["b", fc.categorical_column_with_hash_bucket("a", 5)], 5),
            "twice",
        ),
        (lambda: fc.weighted_categorical_column(STEP, "w"), "cannot be weighted"),
        (lambda: fc.embedding_column(ID, 0), "dimension must be at least 1"),
        (lambda: fc.embedding_column(ID, 1, "max"), "combiner must be one of"),
        (lambda: fc.shared_embeddings([ID, fc.bucketized_column(X, range(4))], 1), "one kind"),
        (lambda: fc.DenseFeatures([]), "empty"),
        (lambda: fc.DenseFeatures([X, X]), "duplicate name 'x'"),
        (lambda: fc.DenseFeatures([ID]), "Wrap it in embedding_column"),
        (lambda: fc.DenseFeatures([fc.indicator_column(STEP)]), "Use SequenceFeatures"),
        (lambda: fc.SequenceFeatures([X]), "Use DenseFeatures"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_bad_ids_and_weights_are_named_with_their_row():
    with pytest.raises(IndexError, match="'a_embedding': id 7 in row 1 is out of range for 5"):
        fc.SequenceFeatures([fc.embedding_column(STEP, 2)])({"a": [[1, 2], [3, 7]]})
    layer = fc.DenseFeatures([fc.indicator_column(fc.weighted_categorical_column(ID, "w"))])
    with pytest.raises(ValueError, match=r"row 1 has 2 id\(s\) but 1 weight"):
        layer({"a": [[1], [2, 3]], "w": [[1], [1]]})


def test_the_given_order_can_be_kept():
    columns = [fc.numeric_column("b"), fc.indicator_column(ID), fc.numeric_column("a")]
    layer, batch = fc.DenseFeatures(columns, keep_order=True), {"a": [1], "b": [7]}
    rebuilt = fc.DenseFeatures.from_state_dict(layer.state_dict()).replace_columns(lambda c: c)
    assert layer(batch).tolist() == rebuilt(batch).tolist() == [[7, 0, 1, 0, 0, 0, 1]]
    with pytest.raises(RuntimeError, match=r"saved in the order \['b', 'a_indicator', 'a'\]"):
        fc.DenseFeatures(columns).load_state_dict(layer.state_dict())


def test_tensorflows_nullable_arguments():
    words = fc.categorical_column_with_vocabulary_list("a", [0, 1], None, None, None)
    alone = fc.embedding_column(words, 1, None, W[:2], None, None, None, True, True)
    shared = fc.shared_embeddings([ID], 1, None, W, None, None, None, None)
    layer = fc.DenseFeatures([alone, *shared])
    assert layer({"a": [[0, 1]]}, None, training=None).tolist() == [[5.5, 5.5]]
    with pytest.raises(ValueError, match="pass it as initializer"):
        fc.embedding_column(ID, 1, ckpt_to_load_from="model.ckpt", tensor_name_in_ckpt="table")


@pytest.mark.parametrize("first", [lambda x: x & 3, lambda x: torch.arange(20).flip(0)[x] - 18])
def test_buckets_of_different_integer_normalizers_are_encoded_apart(first):
    low, high = (
        fc.DenseFeatures([fc.bucketized_column(fc.numeric_column("k", normalizer_fn=f), [1, 2, 3])])
        for f in (first, lambda x: x >> 2)
    )
    batch = {"k": [1, 12]}
    assert torch.equal(low(low.encode(batch) | high.encode(batch)), low(batch))
    with pytest.raises(RuntimeError, match="normalizer_fn gives other numbers"):
        high.load_state_dict(low.state_dict())
    assert torch.equal(
        high({"k_bucketized__56bbf55384ed_bags": high.encode(batch).popitem()[1]}), high(batch)
    )  # as 0.1.0 named it


class TestSequences:
    def layer(self, *others):
        return fc.SequenceFeatures([fc.embedding_column(STEP, 1, "sum", W), *others])

    @pytest.mark.parametrize(
        "data",
        [
            np.array([[-1, 1, -1, 2, -1], [-1] * 5, [3, -1, -1, -1, -1]]),
            [[None, 1, None, 2, None], None, [3]],
            [[[], [1], None, [2], []], [[]], [[3]]],
        ],
    )
    def test_holes_count_up_to_the_last_value(self, data):
        assert self.layer()({"a": data}).tolist() == [[[0], [10], [0], [100]], [], [[1000]]]

    def test_a_list_may_end_in_empty_steps_that_another_column_fills(self):
        number = fc.sequence_numeric_column("x", default_value=-7, normalizer_fn=torch.neg)
        layer, batch = self.layer(number), {"a": [[[1], []], [[2]]], "x": [[1, 2], [None]]}
        expected = [[[10, -1], [0, -2]], [[100, -7]]]
        assert layer(batch).tolist() == layer(layer.encode(batch)).tolist() == expected

    @pytest.mark.parametrize("ids", [[[1], [2]], np.array([[1, -1], [2, -1]])])
    def test_lengths_must_agree(self, ids):
        with pytest.raises(ValueError, match=r"'a' and 'x' .* row 1 has 1 step\(s\) in one and 2"):
            self.layer(fc.sequence_numeric_column("x"))({"a": ids, "x": [[1], [1, 2]]})

    def test_encoded_columns_must_agree_too(self):
        layer = self.layer(fc.sequence_numeric_column("x"))
        first = layer.encode({"a": [[1], [2, 3]], "x": [[1], [1, 2]]})
        key, other = layer.encode({"a": [[1, 2], [3]], "x": [[1, 2], [1]]}).popitem()
        with pytest.raises(ValueError, match="same lengths"):
            layer(first | {key: other})

    def test_steps_of_numbers(self):
        layer = fc.SequenceFeatures([fc.sequence_numeric_column("x", 2, 9)])
        steps = Ragged.from_lengths(torch.arange(6.0).view(3, 2), [2, 0, 1])
        assert layer({"x": steps}).tolist() == steps.tolist()
        assert layer({"x": [[[1], [], [2, 3]]]}).tolist() == [[[1, 9], [9, 9], [2, 3]]]
        with pytest.raises(ValueError, match="row 1 has a step of 3"):
            layer({"x": [[[1, 2]], [[1, 2, 3]]]})

    def test_buckets_for_each_step(self):
        number = fc.sequence_numeric_column("x", default_value=-9, normalizer_fn=torch.neg)
        buckets = fc.bucketized_column(number, [-5, -1])
        batch = {"a": [[1, 1, 2], [], [3]], "x": [[0, None, 3], [], [7]]}
        assert buckets.ids(batch).tolist() == [[2, 0, 1], [], [0]]
        layer = self.layer(fc.embedding_column(buckets, 1, initializer=W[:3]))
        expected = [[[10, 100], [10, 1], [100, 10]], [], [[1000, 1]]]
        rebuilt = fc.SequenceFeatures.from_state_dict(layer.state_dict(), columns=layer.columns)
        assert layer(batch).tolist() == rebuilt(layer.encode(batch)).tolist() == expected

        pairs = fc.SequenceFeatures([fc.bucketized_column(fc.sequence_numeric_column("x", 2), [1])])
        for layer in (pairs, fc.SequenceFeatures.from_state_dict(pairs.state_dict())):
            encoded = layer.encode({"x": [[[0, 3], [3, 0]], []]})
            assert layer(encoded).tolist() == [[[1, 0, 0, 1], [0, 1, 1, 0]], []]

    def test_the_result_goes_straight_into_an_lstm(self, backend):
        layer, lstm = self.layer().to(backend.device), padless.nn.LSTM(1, 3).to(backend.device)
        ids = Ragged.from_list([[0, 1], [], [0]])
        expected = lstm(padless.embedding(ids, W).to(backend.device))[0]
        assert_close(lstm(layer({"a": ids}))[0].values, expected.values)
        assert len(layer({"a": []})) == 0


class TestVocabularies:
    def column(self, folder, content, **options):
        (folder / "words.txt").write_bytes(content)
        return fc.categorical_column_with_vocabulary_file("a", folder / "words.txt", **options)

    @pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
    @pytest.mark.parametrize("tail", [0, 1, 3])
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_a_file_reads_as_the_clean_one(self, tmp_path, ending, tail, encoding):
        words = ["é", " ", " b", "c\x0b\u2028d\t"]
        content = (ending.join(words) + ending * tail).encode(encoding)
        assert self.column(tmp_path, content).vocabulary_list == words

    def test_a_last_line_of_spaces_is_an_entry_only_if_the_size_includes_it(self, tmp_path):
        with pytest.warns(UserWarning, match="line 2 of .* only white space"):
            assert self.column(tmp_path, b"a\n \n\n").vocabulary_list == ["a"]
        assert self.column(tmp_path, b"a\n \n", vocabulary_size=2).vocabulary_list == ["a", " "]
        assert self.column(tmp_path, b"7\n\n \n", dtype=int).vocabulary_list == [7]

    @pytest.mark.parametrize(
        ("content", "options", "message"),
        [
            (b"a\n\nb\n", {}, "line 2 of .*words.txt.* is blank"),
            (b"a\nb\r\na\n", {}, "line 3 of .* duplicate of line 1: 'a'"),
            (b"a\nb\n", {"vocabulary_size": 3}, "has 2 entries, but must have 3"),
            (codecs.BOM_UTF8 + b"\n", {}, "has 0 entries"),
            (b"a\ncaf\xe9\n", {}, "line 2 of .* not UTF-8"),
            (b"1\nx\n", {"dtype": int}, "line 2 of .* must be an int64, got 'x'"),
            (b"1\n01\n", {"dtype": int}, "line 2 of .* duplicate of line 1"),
        ],
    )
    def test_a_bad_file_is_named_with_its_line(self, tmp_path, content, options, message):
        with pytest.raises(ValueError, match=rf"\('a'\): .*{message}"):
            self.column(tmp_path, content, **options)

    @pytest.mark.parametrize("kind", [str, int])
    @pytest.mark.parametrize("copies", [1, 500])  # fewer values than entries, and more
    def test_large_vocabularies(self, kind, copies):
        entries = (kind(value) for value in range(500, -500, -1))
        column = fc.categorical_column_with_vocabulary_list("a", entries, num_oov_buckets=7)
        ids = column.ids({"a": [[kind(value) for value in (500, -499, 501)]] * copies})
        assert ids.tolist() == [[0, 999, 1000 + farmhash.fingerprint64("501") % 7]] * copies

    def test_building_one_from_data(self):
        words = pd.Series(["b", "a", None, "", "c", "c", "b", "c", "d"], dtype="category")
        assert fc.build_vocabulary(words) == ["c", "b", "a", "d"]
        assert fc.build_vocabulary(words, min_count=2) == ["c", "b"]
        assert fc.build_vocabulary(words, max_size=3) == ["c", "b", "a"]
        assert fc.build_vocabulary(pd.Series([5, None, 2, 5])) == [5, 2]
        assert fc.build_vocabulary(Ragged.from_list([[[3], [1, 3]]])) == [3, 1]


def test_an_initializer_that_returns_its_values_is_not_ignored():
    for initializer in (nn.init.ones_, torch.ones_like, np.ones((5, 2))):
        layer = fc.DenseFeatures([fc.embedding_column(ID, 2, initializer=initializer)])
        assert layer({"a": [3]}).tolist() == [[1, 1]]


def test_a_dict_of_ids_is_a_vocabulary_only_if_they_are_in_order():
    words = fc.categorical_column_with_vocabulary_list("a", {"x": 0, "y": 1})
    assert words.ids({"a": ["y"]}).tolist() == [[1]]
    with pytest.raises(ValueError, match="maps 'x', at position 0, to 1"):
        fc.categorical_column_with_vocabulary_list("a", {"x": 1, "y": 0})

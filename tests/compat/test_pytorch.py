import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from padless.compat import pytorch as compat

LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=40)
FEATURES = st.sampled_from([(), (3,), (2, 2)])


def random_rows(lengths, features=(2,)):
    return [torch.randn(length, *features, requires_grad=True) for length in lengths]


def assert_like_torch(function, inputs):
    """`function(module)` gives torch's results, and torch's gradients for `inputs`."""
    actual, expected = function(compat), function(rnn)
    assert type(actual) is type(expected)
    assert_close(actual, expected, rtol=0, atol=0)

    def gradients(result):
        outputs = [x for x in pytree.tree_leaves(result) if x is not None and x.requires_grad]
        return torch.autograd.grad(outputs, inputs, [x.detach() + 1 for x in outputs])

    assert_close(gradients(actual), gradients(expected), rtol=0, atol=0)


@pytest.mark.parametrize("name", sorted(set(compat.__all__) - {"PackedSequence"}))
def test_signatures_are_torchs(name):
    def parameters(module):
        signature = inspect.signature(getattr(module, name))
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    assert parameters(compat) == parameters(rnn)


@given(LENGTHS, FEATURES, st.booleans())
def test_packing_and_unpacking_a_list(lengths, features, enforce_sorted):
    rows = random_rows(sorted(lengths, reverse=True) if enforce_sorted else lengths, features)
    assert_like_torch(lambda m: m.pack_sequence(rows, enforce_sorted), rows)
    assert_like_torch(lambda m: m.unpack_sequence(rnn.pack_sequence(rows, enforce_sorted)), rows)


@given(LENGTHS, FEATURES, st.booleans(), st.booleans(), st.sampled_from([None, 8]))
def test_packing_and_padding_a_tensor(lengths, features, enforce_sorted, batch_first, total):
    lengths = sorted(lengths, reverse=True) if enforce_sorted else lengths
    shape = (len(lengths), 7) if batch_first else (7, len(lengths))
    x = torch.randn(*shape, *features, requires_grad=True)

    def pack(module):
        return module.pack_padded_sequence(x, lengths, batch_first, enforce_sorted)

    assert_like_torch(pack, x)
    assert_like_torch(lambda m: m.pad_packed_sequence(pack(rnn), batch_first, -1.5, total), x)


@given(LENGTHS, FEATURES, st.booleans(), st.sampled_from(["left", "right"]))
def test_padding_and_unpadding_a_list(lengths, features, batch_first, side):
    lengths = torch.tensor([*lengths, 0])
    rows = random_rows(lengths, features)
    assert_like_torch(lambda m: m.pad_sequence(rows, batch_first, 9.0, side), rows)
    assert_like_torch(
        lambda m: m.unpad_sequence(rnn.pad_sequence(rows, batch_first), lengths, batch_first), rows
    )


@pytest.mark.parametrize("first", [torch.int32, torch.bool, torch.bfloat16])
def test_the_first_row_sets_the_dtype(first):
    rows = [torch.ones(2, dtype=first), torch.ones(1, requires_grad=True)]
    assert_close(compat.pad_sequence(iter(rows)), rnn.pad_sequence(rows))
    assert_close(compat.pack_sequence(rows), rnn.pack_sequence(rows))


def test_rows_without_gradients_are_padded_alike():
    rows = [torch.tensor([1]), torch.tensor([2, 3])]
    assert compat.pad_sequence(iter(rows), True, -1, "left").tolist() == [[-1, 1], [2, 3]]


def test_unpacked_rows_can_be_changed_in_place():
    rows = random_rows([2, 3])

    def scaled(module):
        return [row.mul_(2) for row in module.unpack_sequence(module.pack_sequence(rows, False))]

    assert_like_torch(scaled, rows)


def test_unpadding_leaves_its_input_alone():
    padded = torch.ones(3, 2)
    compat.unpad_sequence(padded, [3, 3])[0].zero_()
    assert_close(padded, torch.ones(3, 2))


class ElementCounter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.total += sum(x.numel() for x in pytree.tree_leaves(result) if torch.is_tensor(x))
        return result


def test_one_long_row_among_short_ones_costs_only_its_tokens():
    rows = random_rows([1] * 200 + [200], (16,))
    with ElementCounter() as counter:
        unpacked = compat.unpack_sequence(compat.pack_sequence(rows, enforce_sorted=False))
        torch.autograd.grad(unpacked, rows, rows)
    # One padded copy would be 100 times the tokens.
    assert counter.total < 20 * 400 * 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compat.pack_sequence(random_rows([2, 0])), "row 1 is empty.*Ragged"),
        (lambda: compat.pack_sequence([]), "empty.*Ragged"),
        (lambda: compat.pack_sequence(random_rows([1, 2])), "row 1 has length 2 after 1"),
        (lambda: compat.pack_padded_sequence(torch.ones(3, 2), [1, 0]), "row 1 is empty.*Ragged"),
    ],
)
def test_what_cannot_be_packed_raises_the_runtime_error_that_torch_does(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize("function", [compat.pack_padded_sequence, compat.unpad_sequence])
@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([5, 2], "row 0 has length 5, but the padded width is 3"),
        ([2], "2 rows .* lengths has 1"),
        ([2, -1], "row 1 has length -1"),
        ([2, 1.5], "row 1 is 1.5"),
    ],
)
def test_lengths_that_do_not_fit_are_named(function, lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(torch.ones(3, 2, 4), lengths)


def test_total_length_cannot_cut_a_row():
    with pytest.raises(ValueError, match="longest length, 3, got 2"):
        compat.pad_packed_sequence(rnn.pack_sequence(random_rows([3])), total_length=2)

import copy

import pytest
import torch
from bags import bags_of, five_rows
from support import assert_near, raises_soon
from torch import nn

import padless

IDS = torch.tensor([[1, 4, 4], [0, 2, 8]])
OPTIONS = [
    {},
    {"padding_idx": -1},
    {"padding_idx": 4, "sparse": True},
    {"max_norm": 1.0, "norm_type": 1.0},
]


def assert_same_training(theirs, layer, *inputs):
    ours = copy.deepcopy(theirs)
    ours.__class__ = layer
    actual, expected = ours(*inputs), theirs(*inputs)
    upstream = torch.randn_like(expected)
    actual.backward(upstream)
    expected.backward(upstream)
    assert_near(actual, expected)
    assert torch.equal(ours.weight, theirs.weight)
    assert ours.weight.grad.layout == theirs.weight.grad.layout
    assert_near(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())


@pytest.mark.parametrize("options", [*OPTIONS, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("ids", [IDS, IDS[1], IDS[:0], IDS.t().int()], ids=lambda x: str(x.shape))
def test_embedding_matches_torch(backend, options, ids):
    theirs = nn.Embedding(9, 5, **options, device=backend.device)
    assert_same_training(theirs, padless.nn.Embedding, ids.to(backend.device))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_matches_torch(backend, options, mode):
    options = options | ({"sparse": False} if mode == "max" else {})
    ids, offsets = IDS.to(backend.device), torch.tensor([0, 2, 2, 6], device=backend.device)
    weights = torch.randn(2, 3, device=backend.device) if mode == "sum" else None
    flat_weights = None if weights is None else weights.flatten()
    for last, inputs in [
        (False, (ids, None, weights)),
        (False, (ids.flatten().int(), offsets[:-1].int(), flat_weights)),
        (True, (ids.flatten(), offsets, flat_weights)),
    ]:
        theirs = nn.EmbeddingBag(9, 5, mode=mode, include_last_offset=last, **options)
        assert_same_training(theirs.to(backend.device), padless.nn.EmbeddingBag, *inputs)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_the_same_seed_gives_the_state_dict_of_torch(name):
    layers = []
    for library in (padless.nn, nn):
        torch.manual_seed(1)
        layers.append(getattr(library, name)(9, 5, padding_idx=2))
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)
    assert repr(layers[0]) == repr(layers[1])


def test_nested_input():
    ids = torch.nested.nested_tensor([IDS[0], IDS[1, :1]], layout=torch.jagged)
    table = torch.randn(9, 5)
    out = padless.nn.Embedding.from_pretrained(table)(ids)
    expected = nn.Embedding.from_pretrained(table)(ids)
    assert out.shape == expected.shape
    assert torch.equal(out.values(), expected.values())
    pooled = padless.nn.EmbeddingBag.from_pretrained(table)(ids)
    assert_near(pooled, nn.EmbeddingBag.from_pretrained(table)(ids))


@pytest.mark.parametrize("layer", [padless.nn.Embedding, padless.nn.EmbeddingBag])
def test_scale_grad_by_freq(backend, layer):
    table = layer.from_pretrained(five_rows(backend.device), False, scale_grad_by_freq=True)
    table(torch.tensor([[1], [1], [1], [2], [3], [3]], device=backend.device)).sum().backward()
    assert table.weight.grad.flatten().tolist() == pytest.approx([0, 1, 1, 1, 0])


@pytest.mark.parametrize("layer", [padless.nn.Embedding, padless.nn.EmbeddingBag])
def test_a_bad_id_stops_max_norm_before_any_row_changes(backend, layer):
    table = layer.from_pretrained(five_rows(backend.device), max_norm=1.0)
    with raises_soon(IndexError, match=r"id 7 at position 1 .* 5 rows"):
        table(bags_of([[1, 7]], backend.device))
    assert torch.equal(table.weight, five_rows(backend.device))


def test_a_layer_with_max_norm_can_be_called_twice_before_backward():
    layer = padless.nn.EmbeddingBag(9, 5, max_norm=1.0, mode="sum")
    (layer(IDS[:1]) + layer(IDS[1:])).sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [1, 1, 1, 0, 2, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((IDS[0],), "needs offsets, got None"),
        ((IDS, torch.tensor([0])), "offsets must be None"),
        ((IDS[0], torch.tensor([1])), "offsets must start at 0"),
        ((IDS[0], torch.tensor([0, 4])), "offsets must not decrease"),
        ((IDS[None],), r"shape \[B, L\], got \[1, 2, 3\]"),
    ],
)
def test_bad_input_is_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        padless.nn.EmbeddingBag(9, 5)(*inputs)

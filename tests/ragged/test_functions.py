import operator

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from padless import Ragged
from padless.ragged import _allowed, _functions

# B = N = D = 4, so that a mix-up of dimensions gives a wrong number instead of an error.
LENGTHS = [2, 0, 1, 1]
WEIGHT = torch.arange(16.0).view(4, 4) / 16
ORDER = torch.tensor([3, 0])


def random_batch(*features):
    return Ragged.from_lengths(torch.randn(4, *features, requires_grad=True), LENGTHS)


def test_relu_and_the_sum_of_separately_built_batches():
    batch = Ragged.from_list([[-1, 2], [3]])
    assert torch.relu(batch).tolist() == [[0, 2], [3]]
    assert (batch + Ragged.from_list([[1, 1], [1]])).tolist() == [[0, 3], [4]]
    with pytest.raises(ValueError, match="row 0 has length 2 in one and 1 in another"):
        batch + Ragged.from_list([[1], [1, 1]])


LIKE_DENSE = [
    lambda x: -x + 2 * x - 1 / (abs(x) + 1) ** 2 + 2**x,
    lambda x: WEIGHT[0] * x - WEIGHT[:1] + x / np.float32(2),
    lambda x: WEIGHT[:, None] - x,
    lambda x: torch.add(input=x, other=WEIGHT[:, None, :1], alpha=2),
    lambda x: torch.where((x > 0) & ~(x > 1), x, 0.5),
    lambda x: x.masked_fill(x[..., :1] < 0, 3).clamp(max=WEIGHT[0]),
    lambda x: x.double().tanh().to(torch.float32),
    lambda x: torch.max(x, x.flip(-1)),
    lambda x: torch.special.expit(x) + torch.ones_like(x),
    lambda x: x.softmax(2) + F.log_softmax(x, dim=-1) + x.cumsum(axis=2),
    lambda x: x.sum(-1) + x.mean(dim=(2,)) + x.max(-1).values + x.norm(dim=2),
    lambda x: x.topk(2).values + x.sort(descending=True)[0][..., :2],
    lambda x: x.gather(2, x.argmax(2, keepdim=True)) + x.index_select(2, ORDER),
    lambda x: torch.cat([x, x.exp()], 2),
    lambda x: torch.cat([x, WEIGHT[:, None].expand_as(x)], dim=-1),
    lambda x: torch.stack(x.split(2, -1), 2).transpose(2, 3).flatten(2),
    lambda x: x.unbind(2)[1].unsqueeze(-1) * x.unsqueeze(2).squeeze(2),
    lambda x: x @ WEIGHT + torch.matmul(x, WEIGHT[0])[..., None],
    lambda x: F.normalize(x, dim=-1) * F.cosine_similarity(x, x + 1, 2)[..., None],
    lambda x: F.pad(F.glu(x), (1, 2)),
    lambda x: F.embedding(x.argmax(-1), WEIGHT) * x + F.one_hot(x.argmin(-1), 4),
    lambda x: F.smooth_l1_loss(x, x * 3, reduction="none"),
    lambda x: F.relu(x * 2, inplace=True),
    nn.Linear(4, 3),
    nn.LayerNorm(4),
    nn.RMSNorm(4),
    nn.Softmax(-1),
    *(getattr(nn, name)() for name in ["ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU"]),
    *(getattr(nn, name)() for name in ["GELU", "SiLU", "Mish", "Sigmoid", "LogSigmoid", "Tanh"]),
    *(getattr(nn, name)() for name in ["Softplus", "Softsign", "Hardswish", "Hardsigmoid"]),
]


@pytest.mark.parametrize("function", LIKE_DENSE)
def test_results_and_gradients_are_those_of_the_padded_tensor(function):
    batch = random_batch(4)
    actual = function(batch)
    expected = Ragged.from_padded(function(batch.to_padded(1.0)), LENGTHS)
    assert actual.offsets is batch.offsets
    assert_close(actual.values, expected.values)
    upstream = torch.randn_like(actual.values)
    assert_close(
        torch.autograd.grad(actual.values, batch.values, upstream),
        torch.autograd.grad(expected.values, batch.values, upstream),
    )


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_operators_work_from_either_side(name):
    apply = getattr(operator, f"__{name}__")
    batch = Ragged.from_list([[1, 2], [], [4]])
    for other in (2, torch.tensor(2), np.int64(2), np.array([2])):
        assert_close(apply(batch, other).values, apply(batch.values, 2))
        assert_close(apply(other, batch).values, apply(2, batch.values))


def test_every_allowed_name_exists():
    found = {op for entries in _functions._RULES.values() for _, op, _ in entries}
    assert found >= set(_functions.RULES_BY_NAME)
    assert all(hasattr(torch.Tensor, name) for name in _allowed.ELEMENTWISE_METHODS.split())


def test_dropout_draws_the_mask_of_the_values():
    batch = random_batch(50)
    torch.manual_seed(1)
    actual = nn.Dropout(0.5)(batch)
    torch.manual_seed(1)
    assert_close(actual.values, F.dropout(batch.values, 0.5))


def test_losses_average_over_the_real_items():
    scores, labels = random_batch(4), Ragged.from_lengths(torch.tensor([0, 3, 1, 1]), LENGTHS)
    loss = nn.CrossEntropyLoss(weight=WEIGHT[1], ignore_index=3)
    assert_close(loss(scores, labels), loss(scores.values, labels.values))
    assert F.cross_entropy(scores, labels, reduction="none").shape == (4, None)
    for loss in (nn.MSELoss(), nn.L1Loss(reduction="sum"), nn.BCEWithLogitsLoss()):
        assert_close(loss(scores[..., 0], labels / 3), loss(scores.values[:, 0], labels.values / 3))


def test_two_levels():
    bags = Ragged.from_list([[[1, 2], [3]], [], [[4]]])
    per_row = torch.tensor([10, 20, 30])[:, None, None]
    assert (bags * bags + per_row).tolist() == [[[11, 14], [19]], [], [[46]]]
    assert torch.stack([bags, -bags], -1).sum(3).tolist() == [[[0, 0], [0]], [], [[0]]]
    with pytest.raises(ValueError, match="dim 2 is the ragged"):
        bags[..., None].prod(2)


def test_cat_on_the_batch_dimension_appends_rows():
    bags = Ragged.from_list([[[1, 2], [3]], [], [[4]]])
    assert torch.equal(torch.cat([bags[:1], bags[1:]]), bags)
    assert not torch.equal(torch.cat([bags[1:], bags[:1]]), bags)


REFUSED = [
    (torch.sum, "without a dim"),
    (lambda x: x.mean(dim=()), "without a dim"),
    (lambda x: x.std(True), "without a dim"),
    (lambda x: x.squeeze(), "without a dim"),
    (lambda x: x.sum(0), "batch dimension"),
    (lambda x: x.sum((1, 2)), "ragged dimension"),
    (lambda x: x.cumprod(-2), "ragged dimension"),
    (lambda x: x[..., 0].median(-1), "ragged dimension"),
    (lambda x: x.unsqueeze(1), "ragged dimension"),
    (lambda x: x.transpose(1, 2), "ragged dimension"),
    (lambda x: x.flip(2, 1), "positional argument"),
    (lambda x: x.flatten(), "batch dimension"),
    (lambda x: x.split(1), "batch dimension"),
    (lambda x: x.sum(3), "out of range"),
    (lambda x: x.size(1), "lengths"),
    (F.normalize, "ragged dimension"),
    (lambda x: torch.stack([x, x], 1), "ragged dimension"),
    (lambda x: torch.cat([x, WEIGHT]), "a Ragged and a tensor"),
    (lambda x: torch.cat([x, WEIGHT], -1), "with_values"),
    (lambda x: torch.stack([x, x]), "batch dimension"),
    (lambda x: x + WEIGHT, "with_values"),
    (lambda x: WEIGHT * x, "with_values"),
    (lambda x: x + WEIGHT.numpy(), "with_values"),
    (lambda x: x[..., 0] + WEIGHT[0], "with_values"),
    (lambda x: x + WEIGHT[None], "does not broadcast"),
    (lambda x: x + WEIGHT[:2, None], "does not broadcast"),
    (lambda x: x + torch.ones(1, 1, 1, 4), "does not broadcast"),
    (lambda x: x + x[..., 0], "differ in rank"),
    (lambda x: F.mse_loss(x[..., :1], x[..., 0]), "differ in rank"),
    (lambda x: F.cross_entropy(x[..., 0], x[..., 0]), "classes"),
    (lambda x: F.cross_entropy(x, torch.arange(4)), "with_values"),
    (nn.LayerNorm([4, 4]), "mix items"),
    (lambda x: nn.LayerNorm(4)(x[..., 0]), "mix items"),
    (lambda x: nn.Linear(4, 4)(x[..., 0]), "mix items"),
    (lambda x: x[..., 0] @ WEIGHT, "mix items"),
    (lambda x: F.pad(x, (0, 0, 1, -1)), "mix items"),
    (lambda x: WEIGHT @ x, "must be a Ragged|unsupported operand"),
    (lambda x: x @ x, "only the input"),
    (lambda x: x @ torch.ones(4, 4, 4), "vector or a matrix"),
    (nn.PReLU(4), "ragged"),
    (nn.BatchNorm1d(4), "does not take a Ragged"),
    (nn.Conv1d(4, 4, 1), "does not take a Ragged"),
    (nn.Dropout1d(), "does not take a Ragged"),
    (lambda x: torch.roll(x, 1), "does not take a Ragged"),
    (lambda x: torch.where(x > 0), "three arguments"),
    (lambda x: torch.exp(x, out=torch.ones(4, 4)), "out="),
    (lambda x: bool(x == x), "ambiguous"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_what_would_mix_rows_or_is_ambiguous_is_refused(function, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        function(random_batch(4))


def test_torchs_embedding_bag_points_to_ours():
    with pytest.raises(TypeError, match=r"padless\.nn\.EmbeddingBag"):
        nn.EmbeddingBag(2, 1)(Ragged.from_list([[1]]))

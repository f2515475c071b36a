"""Each op over sequences as a small model of a Ragged of `[N, WIDTH]`. Rows do not interact."""

import torch
from torch import nn

import padless
from padless import Ragged

WIDTH, CLASSES = 16, 300


class Model(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        result = self.function(self.layer, x)
        return result.values if isinstance(result, Ragged) else result


def classes_of(x):
    return x.with_values((x.values.detach()[:, 0].float().abs() * 1000).long() % CLASSES)


def attention(linear, x):
    q, k, v = x.with_values(linear(x.values).unflatten(1, (3, 2, -1))).unbind(2)
    return padless.attention(q, k, v, causal=True, window=20)


def one_query(linear, x):
    keys = x.with_values(linear(x.values).unflatten(1, (2, -1)))
    return padless.attention(padless.pool(keys, "last"), keys, keys)


def scan(cell, x):
    def step(h, item):
        h = cell(item, h) * h.softmax(1).amax(1, keepdim=True).sigmoid()
        return h, h

    return padless.scan(step, x.values.new_zeros(len(x), WIDTH), x)[1]


def loss(linear, x, **options):
    weight, bias, targets = linear.weight, linear.bias, classes_of(x)
    return padless.linear_cross_entropy(x, weight, targets, bias, reduction="none", **options)


def sampled_loss(linear, x):
    return loss(linear, x, negatives=torch.arange(0, CLASSES, 7, device=x.device))


def topk(linear, x):
    seen = Ragged.from_lengths(classes_of(x).values, torch.ones(len(x.values), dtype=torch.int64))
    return padless.linear_topk(x.values, linear.weight, 3, linear.bias, exclude=seen)[0]


def along_rows(linear, x):
    x = linear(x)
    x = x.softmax(1).cumsum(1).flip(1) + x.shift() + x.sort(1)[0] + x.logsumexp(1)[:, None]
    return torch.cat([x.diff(dim=1), x.topk(2, 1)[0], x.windows(2).sum(2)], 1)


def output(layer, x):
    return layer(x)[0]


def bags(table, x):
    return table(classes_of(x))


def next_ids(table, x):
    rows = table(classes_of(x))
    return padless.linear_topk(rows.values + x.values, table.weight, 3)[0]


_MODELS = {
    "LSTM": (output, lambda: padless.nn.LSTM(WIDTH, WIDTH)),
    "RNN": (output, lambda: padless.nn.RNN(WIDTH, WIDTH)),
    "scan": (scan, lambda: nn.GRUCell(WIDTH, WIDTH)),
    "attention": (attention, lambda: nn.Linear(WIDTH, 3 * WIDTH)),
    "one query": (one_query, lambda: nn.Linear(WIDTH, WIDTH)),
    "encoder": (
        lambda layer, x: layer(x, is_causal=True),
        lambda: padless.nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, activation="gelu"),
    ),
    "loss": (loss, lambda: nn.Linear(WIDTH, CLASSES)),
    "sampled loss": (sampled_loss, lambda: nn.Linear(WIDTH, CLASSES)),
    "top-k": (topk, lambda: nn.Linear(WIDTH, CLASSES)),
    "along rows": (along_rows, lambda: nn.Linear(WIDTH, 2)),
}
_FROZEN = {
    "frozen LSTM": (*_MODELS["LSTM"], None),
    "frozen encoder": (*_MODELS["encoder"], None),
    "int8 LSTM": (*_MODELS["LSTM"], torch.int8),
    "int8 GRU": (output, lambda: nn.GRU(WIDTH, WIDTH, bidirectional=True), torch.int8),
    "int8 bags": (bags, lambda: nn.EmbeddingBag(CLASSES, WIDTH), torch.int8),
    "int8 top-k": (next_ids, lambda: nn.Embedding(4 * CLASSES, WIDTH), torch.int8),
}
TRAINABLE, OPS = list(_MODELS), [*_MODELS, *_FROZEN]


def make_model(name):
    if name in _FROZEN:
        function, make_layer, dtype = _FROZEN[name]
        return padless.freeze(Model(function, make_layer()), dtype)
    function, make_layer = _MODELS[name]
    return Model(function, make_layer())


def make_batch(lengths):
    return Ragged.from_lengths(torch.randn(sum(lengths), WIDTH), lengths)


def results(model, x):
    """The output and, unless the model is frozen, gradients: the input's, then the weights'."""
    if not model.training:
        return (model(x),)
    x = x.with_values(x.values.detach().requires_grad_())
    y = model(x)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), [x.values, *model.parameters()])

"""Three next-item models. Each turns rows of item ids into a vector for every step of every row.

An item's score is the product of that vector and the item's own embedding.
"""

import torch
from torch import nn
from torch.nn import functional

import padless
from padless import Ragged

WIDTH, HEADS, BLOCKS = 64, 2, 2
INPUT_DROPOUT, DROPOUT = 0.5, 0.2


class Model(nn.Module):
    """What the three share. `length` is the most events that a row may hold."""

    def __init__(self, items: int, length: int):
        super().__init__()
        self.length = length
        self.items = table(items)
        self.input = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(INPUT_DROPOUT))
        self.output = nn.LayerNorm(WIDTH)


class GRU4Rec(Model):
    """Hidasi et al., 2016, with a residual connection."""

    def __init__(self, items: int, length: int):
        super().__init__(items, length)
        self.gru = padless.nn.GRU(WIDTH, WIDTH)
        self.residual = padless.nn.DropoutAdd(DROPOUT)

    def forward(self, ids: Ragged) -> Ragged:
        x = self.input(self.items(ids))
        return self.output(self.residual(self.gru(x)[0], x))


class SASRec(Model):
    """Kang and McAuley, 2018: a causal transformer."""

    def __init__(self, items: int, length: int):
        super().__init__(items, length)
        self.positions = table(length)
        block = padless.nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, DROPOUT, norm_first=True)
        self.blocks = padless.nn.TransformerEncoder(block, BLOCKS)

    def forward(self, ids: Ragged) -> Ragged:
        x = self.input(self.items(ids) + self.positions(ids.positions()))
        return self.output(self.blocks(x, is_causal=True))


class HSTU(Model):
    """Zhai et al., 2024, with its bias for distance and without the one for elapsed time."""

    def __init__(self, items: int, length: int):
        super().__init__(items, length)
        self.blocks = nn.Sequential(*(HSTUBlock(length) for _ in range(BLOCKS)))

    def forward(self, ids: Ragged) -> Ragged:
        return self.output(self.blocks(self.input(self.items(ids))))


class HSTUBlock(nn.Module):
    def __init__(self, length: int):
        super().__init__()
        self.length = length
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6, elementwise_affine=False)
        self.uvqk = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.distance_bias = nn.Parameter(torch.zeros(length))
        self.out = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Ragged) -> Ragged:
        u, v, q, k = functional.silu(self.uvqk(self.norm(x))).chunk(4, -1)
        q, k, v = (each.unflatten(-1, (HEADS, -1)) for each in (q, k, v))
        bias = self.distance_bias.expand(HEADS, -1)
        y = padless.attention(q, k, v, causal=True, scale=1, relative_bias=bias, activation="silu")
        return x + self.out(u * self.norm(y.flatten(-2) / self.length))


def table(rows: int) -> padless.nn.Embedding:
    embedding = padless.nn.Embedding(rows, WIDTH)
    nn.init.normal_(embedding.weight, std=0.02)
    return embedding


MODELS = {"gru": GRU4Rec, "sasrec": SASRec, "hstu": HSTU}

"""Models over variable-length sequences, with nothing spent on padding."""

from padless import nn, optim
from padless._backend import backend
from padless.nn._accelerate import accelerate
from padless.ops.dropout_add import dropout_add
from padless.ops.embedding import embedding, embedding_bag, embedding_bags
from padless.ops.pool import pool
from padless.ragged import Ragged, collate

__all__ = [
    "Ragged",
    "accelerate",
    "backend",
    "collate",
    "dropout_add",
    "embedding",
    "embedding_bag",
    "embedding_bags",
    "nn",
    "optim",
    "pool",
]

"""Modules over padless's ops."""

from padless.nn._dropout_add import DropoutAdd
from padless.nn._embedding import Embedding, EmbeddingBag
from padless.nn._pool import Pool

__all__ = [
    "DropoutAdd",
    "Embedding",
    "EmbeddingBag",
    "Pool",
]

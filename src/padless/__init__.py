"""Models over variable-length sequences, with nothing spent on padding."""

import importlib
from typing import TYPE_CHECKING

from padless import nn, optim
from padless._backend import backend
from padless._core.late_errors import check_errors
from padless.nn._accelerate import accelerate, undo_accelerate
from padless.nn._freeze import freeze
from padless.ops.attention import attention
from padless.ops.dropout_add import dropout_add
from padless.ops.embedding import embedding, embedding_bag, embedding_bags
from padless.ops.linear_cross_entropy import linear_cross_entropy
from padless.ops.linear_topk import linear_topk
from padless.ops.pool import pool
from padless.ops.scan import scan
from padless.ragged import Ragged, TokenBatchSampler, collate, group

if TYPE_CHECKING:
    from padless import columns, compat, distributed

__version__ = "0.2.0"

__all__ = [
    "Ragged",
    "TokenBatchSampler",
    "accelerate",
    "attention",
    "backend",
    "check_errors",
    "collate",
    "columns",
    "compat",
    "distributed",
    "dropout_add",
    "embedding",
    "embedding_bag",
    "embedding_bags",
    "freeze",
    "group",
    "linear_cross_entropy",
    "linear_topk",
    "nn",
    "optim",
    "pool",
    "scan",
    "undo_accelerate",
]

# These take long to import, so that waits until they are first used.
_LAZY = ("columns", "compat", "distributed")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'padless' has no attribute {name!r}")
        return importlib.import_module(f"padless.{name}")

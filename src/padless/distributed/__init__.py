"""Embedding tables that are partitioned over processes, follow their ids and survive crashes."""

from padless.distributed._cluster import Cluster
from padless.distributed._columns import FrozenEmbeddingColumn, ShardedEmbeddingColumn
from padless.distributed._convert import shard_embeddings, to_local
from padless.distributed._errors import CheckpointError, ClusterError
from padless.distributed._follower import Follower
from padless.distributed._frozen import FrozenTable
from padless.distributed._layers import (
    FrozenEmbedding,
    FrozenEmbeddingBag,
    ShardedEmbedding,
    ShardedEmbeddingBag,
)
from padless.distributed._table import ShardedTable, TableCounts

__all__ = [
    "CheckpointError",
    "Cluster",
    "ClusterError",
    "Follower",
    "FrozenEmbedding",
    "FrozenEmbeddingBag",
    "FrozenEmbeddingColumn",
    "FrozenTable",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingColumn",
    "ShardedTable",
    "TableCounts",
    "shard_embeddings",
    "to_local",
]

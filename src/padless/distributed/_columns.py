"""Embedding columns over sharded and frozen tables. They use only what any custom column can."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from padless._core.dtypes import widened
from padless.columns import (
    Bags,
    CategoricalColumn,
    DenseColumn,
    DenseFeatures,
    Features,
    SequenceFeatures,
    State,
    ancestry,
)
from padless.distributed._fetch import Table, Wanted, fetch, untraced
from padless.ops.embedding import embedding_bags

TABLE = "table"


@dataclass(eq=False)
class TableColumn(DenseColumn):
    """The fields of an embedding column, with a table in place of its variable.

    Attributes:
        shared_name: The name of the table among shared columns, or None if it is not one of those.
        native_sparse: The `sparse` of the column that it replaced, or None if it replaced none.
    """

    name: str
    categorical_column: CategoricalColumn
    table: Table
    combiner: str
    max_norm: float | None
    trainable: bool
    shared_name: str | None
    native_sparse: bool | None

    @property
    def dimension(self) -> int:
        return self.table.dim

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.table.dim

    @property
    def state_name(self) -> str:
        return self.shared_name or self.name

    @property
    def inputs(self) -> list[Any]:
        return [self.categorical_column]

    def get_config(self) -> dict[str, Any]:
        settings = ("categorical_column", "combiner", "max_norm")
        return {name: getattr(self, name) for name in settings} | {"table": self.table.name}

    def create_state(self, state: State) -> None:
        state.add_resource(self, TABLE, self.table)


def wanted_by_layer(layer: Any, batch: Any) -> list[Wanted]:
    """What the sharded columns of a feature layer will look up for a batch."""
    if not isinstance(layer, DenseFeatures | SequenceFeatures):
        return []
    every = (each for column in layer.columns for each in ancestry(column))
    columns = [each for each in every if isinstance(each, ShardedEmbeddingColumn)]
    features = Features(batch)
    return _wanted(columns, [features.bags(c.categorical_column) for c in columns], layer.state)


def _wanted(columns: Sequence[TableColumn], bags: Sequence[Bags], state: State) -> list[Wanted]:
    return [
        Wanted(
            f"column {column.name!r}",
            state.get_resource(column, TABLE),
            each.ids,
            column.trainable and state.trainable,
            column.categorical_column.num_buckets,
        )
        for column, each in zip(columns, bags, strict=True)
    ]


def _look_up(columns: Sequence[TableColumn], features: Features, state: State) -> Any:
    bags = [features.bags(column.categorical_column) for column in columns]
    fetched = fetch(_wanted(columns, bags, state), state.training, state.dtype)
    return embedding_bags(
        [each.ids for each in fetched],
        [each.rows for each in fetched],
        [column.combiner for column in columns],
        weights=[_weights(c.combiner, each) for c, each in zip(columns, bags, strict=True)],
        max_norm=[column.max_norm for column in columns],
        sparse=True,
    )


def _weights(combiner: str, bags: Bags) -> Tensor | None:
    """As in `embedding_column`, mean and sqrtn skip weights that are not positive."""
    if bags.weights is None:
        return None
    flat = widened(bags.weights.flat_values)
    return flat if combiner == "sum" else torch.where(flat > 0, flat, 0)


class ShardedEmbeddingColumn(TableColumn):
    """An embedding column whose `table` is sharded. A layer fetches all of these in one exchange.

    `Cluster.embedding_column`, `Cluster.shared_embeddings` and `shard_embeddings` make them.
    """

    @classmethod
    @untraced
    def get_dense_tensors(cls, columns: Sequence[Any], features: Features, state: State) -> Any:
        return _look_up(columns, features, state)


class FrozenEmbeddingColumn(TableColumn):
    """What `to_local` makes of a `ShardedEmbeddingColumn` that replaced no native column."""

    @classmethod
    def get_dense_tensors(cls, columns: Sequence[Any], features: Features, state: State) -> Any:
        return _look_up(columns, features, state)


def sharded_column(native: Any, table: Table, trainable: bool, replaces: bool) -> TableColumn:
    """A column with the name and the settings of an `EmbeddingColumn`."""
    return ShardedEmbeddingColumn(
        native.name,
        native.categorical_column,
        table,
        native.combiner,
        native.max_norm,
        trainable,
        getattr(native, "shared_embedding_collection_name", None),
        native.sparse if replaces else None,
    )

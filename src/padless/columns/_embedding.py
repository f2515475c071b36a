"""Columns that look ids up in a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from padless._core.checks import as_list, check_choice, first_true
from padless.columns._arguments import WrongTypeError, check_integer, check_key
from padless.columns._base import BuiltIn, CategoricalColumn, DenseColumn, check_categorical
from padless.columns._feature import Feature, row_of
from padless.columns._features import Bags, Features
from padless.columns._state import Initializer, State
from padless.ops.embedding import embedding_bags
from padless.ops.tables import norm_limit

TABLE = "embedding_weights"


@dataclass(frozen=True)
class EmbeddingColumn(BuiltIn, DenseColumn):
    """See `embedding_column`. Its table is `state.get_variable(column, "embedding_weights")`."""

    _type = "embedding_column"

    categorical_column: CategoricalColumn
    dimension: int
    combiner: str
    initializer: Initializer | None = field(compare=False, repr=False)
    max_norm: float | None
    trainable: bool
    sparse: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.categorical_column.name}_embedding"

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.dimension

    @property
    def inputs(self) -> list[Any]:
        return [self.categorical_column]

    def create_state(self, state: State) -> None:
        self._create_table(state, self.initializer)

    def _create_table(self, state: State, initializer: Initializer | None) -> nn.Parameter:
        shape = (self.categorical_column.num_buckets, self.dimension)
        initializer = _truncated_normal if initializer is None else initializer
        return state.create_variable(self, TABLE, shape, initializer, trainable=self.trainable)

    @classmethod
    def get_dense_tensors(
        cls, columns: Sequence[EmbeddingColumn], features: Features, state: State
    ) -> Any:
        bags = features._aligned_bags([column.categorical_column for column in columns])
        try:
            return embedding_bags(
                [each.ids for each in bags],
                [state.get_variable(column, TABLE) for column in columns],
                [column.combiner for column in columns],
                weights=[column._weights(each) for column, each in zip(columns, bags, strict=True)],
                max_norm=[column.max_norm for column in columns],
                sparse=[column.sparse for column in columns],
            )
        except IndexError:
            for column, each in zip(columns, bags, strict=True):
                column._check_ids(each)
            raise

    def _weights(self, bags: Bags) -> Tensor | None:
        if bags.weights is None:
            return None
        weights = bags.weights.flat_values
        weights = weights if weights.is_floating_point() else weights.float()
        return weights if self.combiner == "sum" else torch.where(weights > 0, weights, 0)

    def _check_ids(self, bags: Bags) -> None:
        ids, size = bags.ids.flat_values, self.categorical_column.num_buckets
        if (outside := ids >= size).any():
            item = first_true(outside)
            row = row_of(Feature("", ids, bags.ids._levels, None).row_starts, item)
            raise IndexError(
                f"column {self.name!r}: id {int(ids[item])} in row {row} is out of range for "
                f"{size} buckets."
            ) from None


@dataclass(eq=False)
class SharedTable:
    """Links the columns of one `shared_embeddings` call, even if they are in several layers."""

    variable: nn.Parameter | None = None


@dataclass(frozen=True)
class SharedEmbeddingColumn(EmbeddingColumn):
    """See `shared_embeddings`."""

    _type = "shared_embedding_column"

    shared_embedding_collection_name: str
    _table: SharedTable = field(compare=False, repr=False)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.categorical_column.name}_shared_embedding"

    @property
    def state_name(self) -> str:
        return self.shared_embedding_collection_name

    def create_state(self, state: State) -> None:
        existing = self._table.variable
        initializer = self.initializer if existing is None else existing
        self._table.variable = self._create_table(state, initializer)


def _truncated_normal(table: Tensor) -> None:
    """Redraws only the outliers, which is several times quicker than `nn.init.trunc_normal_`."""
    if table.is_meta:
        return
    for part in table.view(-1).split(2**20):
        outside = (part.normal_().abs() > 2).nonzero()[:, 0]
        while len(outside):
            part[outside] = drawn = part.new_empty(len(outside)).normal_()
            outside = outside[drawn.abs() > 2]
        part /= math.sqrt(table.shape[1])


def _options(
    op: str,
    dimension: int,
    combiner: str | None,
    initializer: Any,
    max_norm: float | None,
    *checkpoint: None,
) -> tuple[int, str, Initializer | None, float | None]:
    if any(part is not None for part in checkpoint):
        raise ValueError(
            f"{op}: ckpt_to_load_from and tensor_name_in_ckpt must be None, got {checkpoint}. Read "
            "the table with tf.train.load_variable, and pass it as initializer."
        )
    combiner = "mean" if combiner is None else combiner
    check_choice(op, "combiner", combiner, ("mean", "sqrtn", "sum"))
    if not (initializer is None or callable(initializer) or hasattr(initializer, "shape")):
        raise WrongTypeError(
            f"{op}: initializer must be a function or a tensor, got {initializer!r:.80}."
        )
    norm_limit(op, max_norm)
    max_norm = None if max_norm is None else float(max_norm)
    return check_integer(op, "dimension", dimension, 1), combiner, initializer, max_norm


def embedding_column(
    categorical_column: CategoricalColumn,
    dimension: int,
    combiner: str | None = "mean",
    initializer: Initializer | None = None,
    ckpt_to_load_from: None = None,
    tensor_name_in_ckpt: None = None,
    max_norm: float | None = None,
    trainable: bool = True,
    use_safe_embedding_lookup: bool = True,
    *,
    sparse: bool = False,
) -> EmbeddingColumn:
    """The rows of a trained table for an example's ids, pooled. No ids give zeros.

    Args:
        combiner: `"mean"`, `"sqrtn"` or `"sum"`. The first two skip weights that are not positive.
        initializer: A function that fills the `[num_buckets, dimension]` table in place, or the
            values themselves. By default a normal of deviation `1 / sqrt(dimension)`, cut at two.
        ckpt_to_load_from: Must be None, as must `tensor_name_in_ckpt`.
        max_norm: Longer rows are scaled down to this length as they are read.
        use_safe_embedding_lookup: Has no effect: every lookup is safe.
        sparse: Whether the table's gradient is sparse.
    """
    source = check_categorical("embedding_column", categorical_column)
    op = f"embedding_column({source.name!r})"
    options = _options(
        op, dimension, combiner, initializer, max_norm, ckpt_to_load_from, tensor_name_in_ckpt
    )
    return EmbeddingColumn(source, *options, bool(trainable), bool(sparse))


def shared_embeddings(
    categorical_columns: Sequence[CategoricalColumn],
    dimension: int,
    combiner: str | None = "mean",
    initializer: Initializer | None = None,
    shared_embedding_collection_name: str | None = None,
    ckpt_to_load_from: None = None,
    tensor_name_in_ckpt: None = None,
    max_norm: float | None = None,
    trainable: bool = True,
    use_safe_embedding_lookup: bool = True,
    *,
    sparse: bool = False,
) -> list[SharedEmbeddingColumn]:
    """An `embedding_column` for each categorical column, in the order given, all on one table.

    Every layer that is built from any of them uses that same table.

    Args:
        categorical_columns: Of one kind, weights and sequences aside, with equal `num_buckets`.
        shared_embedding_collection_name: The table's name. By default, made of the columns'.
    """
    op = "shared_embeddings"
    columns = as_list(op, "categorical_columns", categorical_columns)
    sources = [check_categorical(op, column) for column in columns]
    if not sources:
        raise ValueError(f"{op}: categorical_columns is empty.")
    for source in sources:
        if _kind(source) != _kind(sources[0]):
            raise ValueError(
                f"{op}: the columns must be of one kind and size, but {sources[0].name!r} is "
                f"{_kind(sources[0])} and {source.name!r} is {_kind(source)}."
            )
    options = _options(
        op, dimension, combiner, initializer, max_norm, ckpt_to_load_from, tensor_name_in_ckpt
    )
    name = shared_embedding_collection_name
    name = name or "_".join([*sorted(source.name for source in sources), "shared_embedding"])
    rest = (check_key(op, "shared_embedding_collection_name", name), SharedTable())
    return [
        SharedEmbeddingColumn(source, *options, bool(trainable), bool(sparse), *rest)
        for source in sources
    ]


def _kind(column: CategoricalColumn) -> str:
    inner = column
    while isinstance(inner, BuiltIn) and hasattr(inner, "categorical_column"):
        inner = inner.categorical_column
    return f"a {type(inner).__name__} of {column.num_buckets} buckets"

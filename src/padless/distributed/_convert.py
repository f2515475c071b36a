"""Moving a model's embedding tables onto a cluster, and back."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

import padless.nn
from padless import _torch, columns
from padless._core.checks import check_integer
from padless.columns import ancestry
from padless.distributed import _layers
from padless.distributed._cluster import Cluster
from padless.distributed._columns import (
    FrozenEmbeddingColumn,
    ShardedEmbeddingColumn,
    sharded_column,
)
from padless.distributed._engine import serialized
from padless.distributed._frozen import FrozenTable
from padless.distributed._table import ShardedTable, chunk_rows, read_in_chunks

Model = TypeVar("Model", bound=nn.Module)

_FEATURE_LAYERS = (columns.DenseFeatures, columns.SequenceFeatures)
_COLUMNS = (columns.EmbeddingColumn, columns.SharedEmbeddingColumn)
_LAYERS: dict[type, type[_layers.TableLayer]] = {
    nn.Embedding: _layers.ShardedEmbedding,
    nn.EmbeddingBag: _layers.ShardedEmbeddingBag,
    padless.nn.Embedding: _layers.ShardedEmbedding,
    padless.nn.EmbeddingBag: _layers.ShardedEmbeddingBag,
}
_FROZEN: dict[type, type[_layers.TableLayer]] = {
    _layers.ShardedEmbedding: _layers.FrozenEmbedding,
    _layers.ShardedEmbeddingBag: _layers.FrozenEmbeddingBag,
}


class Use(NamedTuple):
    """A layer, or one of its columns, that reads a native table."""

    name: str
    weight: Tensor
    layer: Any
    column: Any
    obstacle: str | None  # why it cannot be sharded


def shard_embeddings(
    model: Model, cluster: Cluster, *, min_rows: int = 1000, prefix: str = "", **options: Any
) -> Model:
    """Move the tables of a model's embedding layers and columns to a cluster, in place.

    Rows, column names and sharing are kept. The rows are the first trainer's, as under DDP, unless
    the cluster has loaded that table already. A table on the meta device starts with none. Call
    this before making the dense optimizer or wrapping the model in DDP.

    Args:
        min_rows: A table with fewer stays in the model.
        prefix: Goes before each table's name, which is its place in the model.
        options: `optimizer`, `lr` and the rest, as in `Cluster.embedding`.

    Returns:
        The model.

    Example:
        >>> model = nn.ModuleDict({"item": nn.Embedding(5000, 8), "day": nn.Embedding(7, 8)})
        >>> cluster = Cluster.local()
        >>> shard_embeddings(model, cluster, optimizer="adagrad", lr=0.1)
        ModuleDict(
          (item): ShardedEmbedding('item', dim=8)
          (day): Embedding(7, 8)
        )
        >>> to_local(model)["item"]
        Embedding(5000, 8)
    """
    op = "shard_embeddings"
    _check_model(op, model)
    if not isinstance(cluster, Cluster):
        raise TypeError(f"{op}: cluster must be a Cluster, got {type(cluster).__name__}.")
    if any(isinstance(layer, nn.parallel.DistributedDataParallel) for layer in model.modules()):
        raise ValueError(f"{op}: shard the model before wrapping it in DistributedDataParallel.")
    groups = _shardable(model, check_integer(op, "min_rows", min_rows, 0, 2**63))
    tables = _create_tables(cluster, groups, prefix, options)

    swaps: dict[Any, dict[str, Any]] = {}
    for table, uses in zip(tables, groups, strict=True):
        for _, weight, layer, column, _ in uses:
            if column is None:
                _shard_layer(layer, table)
            else:
                replacement = sharded_column(column, table, weight.requires_grad, True)
                swaps.setdefault(layer, {})[column.name] = replacement
    _replace_columns(swaps)
    return model


def to_local(model: Model) -> Model:
    """Copy a model's sharded tables into it, in place, so that it needs no cluster.

    What `shard_embeddings` replaced comes back as it was. A growing table comes back as a
    `FrozenTable`. The call is collective, and every trainer gets all the rows. The cluster is not
    changed, so `to_local(copy.deepcopy(model))` takes a snapshot while training goes on.

    Returns:
        The model.
    """
    _check_model("to_local", model)
    copies: dict[tuple[ShardedTable, int | None], Any] = {}

    def copy_of(table: ShardedTable, rows: int | None, like: Any, trainable: bool) -> Any:
        if (table, rows) not in copies:
            ids = table.ids() if rows is None else torch.arange(rows, device="cpu")
            weight = read_in_chunks(table, ids).to(like.device, like.dtype)
            spec = table._spec
            copies[table, rows] = (
                FrozenTable(spec.name, ids.to(like.device), weight, spec.seed, spec.init_std)
                if rows is None
                else nn.Parameter(weight, trainable)
            )
        return copies[table, rows]

    # Nothing is changed until every row has arrived.
    layers: dict[Any, Any] = {}
    swaps: dict[Any, dict[str, Any]] = {}
    layer: Any
    with torch.inference_mode(False):
        for layer in model.modules():
            if type(layer) in _FROZEN:
                rows = layer.num_embeddings if layer._native else None
                layers[layer] = copy_of(layer.table, rows, layer._like, layer.trainable)
            for column in layer.columns if isinstance(layer, _FEATURE_LAYERS) else []:
                if isinstance(column, ShardedEmbeddingColumn):
                    grows, table = column.native_sparse is None, column.table
                    rows = None if grows else column.categorical_column.num_buckets
                    assert isinstance(table, ShardedTable)
                    copy = copy_of(table, rows, layer.state, column.trainable)
                    swaps.setdefault(layer, {})[column.name] = _local_column(column, copy)
                elif any(isinstance(each, ShardedEmbeddingColumn) for each in ancestry(column)):
                    raise ValueError(
                        f"to_local: column {column.name!r} wraps a sharded column, which only its "
                        "own class could replace. Use layer.replace_columns for it first."
                    )
    for layer, copy in layers.items():
        _localize_layer(layer, copy)
    _replace_columns(swaps)
    return model


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, got {type(model).__name__}.")


def _uses(model: nn.Module) -> Iterator[Use]:
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            obstacle = None
            if type(layer) not in _LAYERS or "forward" in vars(layer):
                obstacle = f"a {type(layer).__name__} has code of its own"
            elif "weight" not in _torch.own_parameters(layer):
                obstacle = "its weight is computed"
            elif layer.max_norm is not None and layer.norm_type != 2:
                obstacle = f"its norm_type is {layer.norm_type}, not 2"
            yield Use(path or "embedding", layer.weight, layer, None, obstacle)
        elif isinstance(layer, _FEATURE_LAYERS):
            for outer in layer.columns:
                for column in ancestry(outer):
                    is_native = isinstance(column, columns.EmbeddingColumn)
                    if is_native and layer.state.has_resource(column, "embedding_weights"):
                        weight = layer.state.get_variable(column, "embedding_weights")
                        plain = column is outer and type(column) in _COLUMNS
                        obstacle = None if plain else f"column {outer.name!r} has code of its own"
                        name = f"{path}.{column.state_name}".removeprefix(".")
                        yield Use(name, weight, layer, column, obstacle)


def _shardable(model: nn.Module, min_rows: int) -> list[list[Use]]:
    """The uses of each table that is large enough, and that nothing else in the model needs."""
    groups: dict[Tensor, list[Use]] = {}
    for use in _uses(model):
        if use.weight.shape[0] >= min_rows:
            groups.setdefault(use.weight, []).append(use)
    # A feature layer's tables are parameters of modules inside it, which are not other owners.
    layers = {use.layer for uses in groups.values() for use in uses}
    parts = {layer: set(layer.modules()) for layer in layers}
    owners: dict[Tensor, list[tuple[str, nn.Module]]] = {}
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append((path, module))
    chosen = []
    for weight, uses in groups.items():
        obstacles = [use.obstacle for use in uses if use.obstacle]
        users = {use.layer for use in uses}
        for path, owner in owners.get(weight, []):
            if owner not in users and not any(owner in parts[layer] for layer in users):
                obstacles.append(f"it is tied to {path or 'the model itself'!r}")
        if obstacles:
            message = f"shard_embeddings: {uses[0].name!r} stays local, because {obstacles[0]}."
            warnings.warn(message, stacklevel=3)
        else:
            chosen.append(uses)
    return chosen


@serialized
def _create_tables(
    cluster: Cluster, groups: list[list[Use]], prefix: str, options: dict[str, Any]
) -> list[ShardedTable]:
    op, specs, tables = "shard_embeddings", [], []
    for (name, weight, *_), *_ in groups:
        if prefix + name in cluster._declared:
            raise ValueError(
                f"{op}: the cluster has a table {prefix + name!r} already. To keep two models "
                "apart, give each a prefix."
            )
        settings = {"dtype": weight.dtype} | options
        specs.append(cluster._spec_for(op, prefix + name, weight.shape[1], settings))
    for spec, uses in zip(specs, groups, strict=True):
        is_loaded = spec.name in cluster.tables
        tables.append(cluster._declare(spec))
        if not is_loaded:
            _upload(cluster, tables[-1], uses)
    return tables


def _upload(cluster: Cluster, table: ShardedTable, uses: list[Use]) -> None:
    weight = uses[0].weight.detach()
    if weight.is_meta:
        padding = {use.layer.padding_idx for use in uses if use.column is None} - {None}
        table.write(sorted(padding), torch.zeros(len(padding), table.dim, device="cpu"))
        return
    for start in range(0, weight.shape[0], chunk_rows(table)):
        rows = weight[start : start + (chunk_rows(table) if cluster.rank == 0 else 0)]
        table.write(torch.arange(start, start + rows.shape[0], device="cpu"), rows)


def _shard_layer(layer: Any, table: ShardedTable) -> None:
    weight, native = layer.weight, type(layer)
    del layer.weight
    layer.__class__ = _LAYERS[native]
    layer.table, layer.trainable, layer._native = table, weight.requires_grad, native
    layer._like = weight.new_empty(0, device="cpu" if weight.is_meta else None)


def _localize_layer(layer: Any, copy: nn.Parameter | FrozenTable) -> None:
    del layer.table
    if isinstance(copy, FrozenTable):
        layer.__class__, layer.table = _FROZEN[type(layer)], copy
    else:
        layer.__class__, layer.weight = layer._native, copy
        del layer._native, layer._like, layer.trainable


def _local_column(column: ShardedEmbeddingColumn, copy: nn.Parameter | FrozenTable) -> Any:
    source, combiner, shared = column.categorical_column, column.combiner, column.shared_name
    if isinstance(copy, FrozenTable):
        rest = (combiner, column.max_norm, False, shared, None)
        return FrozenEmbeddingColumn(column.name, source, copy, *rest)
    settings: Any = {
        "max_norm": column.max_norm,
        "trainable": column.trainable,
        "sparse": column.native_sparse,
    }
    if shared is None:
        return columns.embedding_column(source, column.width, combiner, copy, **settings)
    return columns.shared_embeddings([source], column.width, combiner, copy, shared, **settings)[0]


def _replace_columns(swaps: dict[Any, dict[str, Any]]) -> None:
    for layer, by_name in swaps.items():
        layer.replace_columns(lambda column, by_name=by_name: by_name.get(column.name))

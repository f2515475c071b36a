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
from padless.distributed._frozen import FrozenTable, frozen_table
from padless.distributed._spec import POLICIES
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

    @property
    def frozen(self) -> Any:
        """The FrozenTable of a growing layer from `unsharded_layer`, or else None."""
        return self.layer.table if isinstance(self.layer, _layers.TableLayer) else None

    @property
    def trainable(self) -> bool:
        return self.layer.trainable if self.frozen else self.weight.requires_grad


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
        options: `optimizer`, `lr` and the rest, as in `Cluster.embedding`. A table that is not
            trained gets no `admit_after`, `ttl` or `capacity`.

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
    check_model(op, model)
    if not isinstance(cluster, Cluster):
        raise TypeError(f"{op}: cluster must be a Cluster, got {type(cluster).__name__}.")
    if any(isinstance(layer, nn.parallel.DistributedDataParallel) for layer in model.modules()):
        raise ValueError(f"{op}: shard the model before wrapping it in DistributedDataParallel.")
    groups = _shardable(model, check_integer(op, "min_rows", min_rows, 0, 2**63))
    tables = _create_tables(cluster, groups, prefix, options)

    swaps: dict[Any, dict[str, Any]] = {}
    for table, uses in zip(tables, groups, strict=True):
        for use in uses:
            if use.column is None:
                _shard_layer(use.layer, table)
            else:
                replacement = sharded_column(use.column, table, use.trainable, True)
                swaps.setdefault(use.layer, {})[use.column.name] = replacement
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
    check_model("to_local", model)
    copies: dict[tuple[ShardedTable, int | None], Any] = {}

    def copy_of(table: ShardedTable, rows: int | None, like: Any, trainable: bool) -> Any:
        if (table, rows) not in copies:
            spec, ids = (
                table._spec,
                table.ids() if rows is None else torch.arange(rows, device="cpu"),
            )
            if rows is None and spec.padding:  # which reads zeros even if it has no row
                ids = torch.cat([ids, ids.new_tensor(spec.padding)]).unique()
            weight = read_in_chunks(table, ids).to(like.device, like.dtype)
            copies[table, rows] = (
                frozen_table(spec, ids.to(like.device), weight)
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


def local_tables(model: nn.Module, prefix: str) -> dict[Any, str]:
    """Each FrozenTable and native table of a model, with the name that it has on a cluster."""
    names: dict[Any, str] = {}
    for table in model.modules():
        if isinstance(table, FrozenTable) and table.name:
            names[table] = table.name
    for use in _uses(model):
        names.setdefault(use.frozen or use.weight, prefix + use.name)
    return names


def check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, got {type(model).__name__}.")


def _uses(model: nn.Module) -> Iterator[Use]:
    for path, layer in model.named_modules():
        if is_inner := hasattr(layer, "_table_options"):  # see `unsharded_layer`
            path = path.rpartition(".")[0]
        if is_inner and type(layer) in _FROZEN.values():
            yield Use(path or "embedding", layer.table.weight, layer, None, None)
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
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
        if use.weight.shape[0] >= min_rows or hasattr(use.layer, "_table_options"):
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
    for uses in groups:
        name, weight, layer, *_ = uses[0]
        if prefix + name in cluster._declared:
            raise ValueError(
                f"{op}: the cluster has a table {prefix + name!r} already. To keep two models "
                "apart, give each a prefix."
            )
        own = {} if "init_std" in options else getattr(layer, "_table_options", {})
        settings = {"dtype": weight.dtype} | own | options
        if not any(use.trainable for use in uses):  # it could never learn a lost row again
            settings = {key: value for key, value in settings.items() if key not in POLICIES}
        spec = cluster._spec_for(op, prefix + name, weight.shape[1], settings)
        padding = {use.layer.padding_idx for use in uses if use.column is None} - {None}
        specs.append(spec._replace(padding=tuple(sorted(padding))))
    for spec, uses in zip(specs, groups, strict=True):
        is_loaded = spec.name in cluster.tables
        tables.append(cluster._declare(spec))
        if not is_loaded:
            _upload(cluster, tables[-1], uses[0])
    return tables


def _upload(cluster: Cluster, table: ShardedTable, use: Use) -> None:
    weight = use.weight.detach()
    for start in range(0, 0 if weight.is_meta else weight.shape[0], chunk_rows(table)):
        rows = weight[start : start + (chunk_rows(table) if cluster.rank == 0 else 0)]
        ids = torch.arange(start, start + rows.shape[0], device="cpu")
        table.write(use.frozen.ids[ids] if use.frozen else ids, rows)


def _shard_layer(layer: Any, table: ShardedTable) -> None:
    if isinstance(layer, _layers.TableLayer):
        weight = layer.get_buffer("table.weight")
        layer.__class__ = next(kind for kind, its in _FROZEN.items() if its is type(layer))
        del layer.table
    else:
        weight, layer._native = layer.weight, type(layer)
        layer.__class__, layer.trainable = _LAYERS[type(layer)], weight.requires_grad
        del layer.weight
    layer.table = table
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

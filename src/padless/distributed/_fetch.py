"""Fetching a batch's rows into a small local table, on which the ordinary lookup kernels run."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from padless import _torch
from padless.distributed._frozen import FrozenTable
from padless.distributed._ids import Route, as_keys, route
from padless.distributed._spec import WEIGHT
from padless.distributed._table import ShardedTable, pull
from padless.ragged import Ragged

Table = ShardedTable | FrozenTable


class Wanted(NamedTuple):
    """Ids to look up in a table.

    Attributes:
        op: What to call the layer or column in errors.
        limit: Ids must be from 0 to below this, unless it is None.
    """

    op: str
    table: Table
    ids: Ragged | Tensor
    trainable: bool
    limit: int | None = None
    padding_idx: int | None = None


class Fetched(NamedTuple):
    """`rows`, and in place of the wanted ids and padding id, their positions among those."""

    rows: Tensor
    ids: Any
    padding_idx: int | None


def fetch(wanted: Sequence[Wanted], training: bool, dtype: torch.dtype) -> list[Fetched]:
    """Fetch the rows of tables that are all frozen, or else in one exchange with each cluster."""
    if isinstance(wanted[0].table, FrozenTable):
        return [_from_frozen(each, dtype) for each in wanted]
    return _from_shards(wanted, training, dtype)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of a function that makes an exchange."""
    disabled = _torch.disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Dynamo takes a second and 100 MB to import, and cannot be tracing if it has not been.
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


def _from_frozen(wanted: Wanted, dtype: torch.dtype) -> Fetched:
    ids, padding = _flat_ids(wanted), wanted.padding_idx
    positions = torch.arange(ids.shape[0], device=ids.device)
    if padding is not None:
        positions = torch.where(ids == padding, 0, positions + 1)
        ids, padding = torch.cat([ids.new_full((1,), padding), ids]), 0
    table: Any = wanted.table
    return Fetched(table(ids).to(dtype), _shaped_like(wanted.ids, positions), padding)


def _from_shards(wanted: Sequence[Wanted], training: bool, dtype: torch.dtype) -> list[Fetched]:
    ids = [_flat_ids(each).cpu() for each in wanted]
    learns = [each.trainable and torch.is_grad_enabled() for each in wanted]
    clusters: dict[object, dict[ShardedTable, list[int]]] = {}
    for place, each in enumerate(wanted):
        _check_range(each, ids[place])
        assert isinstance(each.table, ShardedTable)
        clusters.setdefault(each.table._engine, {}).setdefault(each.table, []).append(place)

    fetched: dict[int, Fetched] = {}
    for uses in clusters.values():
        routes, create = [], []
        for table, places in uses.items():
            together = torch.cat([ids[p] for p in places]) if places[1:] else ids[places[0]]
            routes.append(route(together, table._engine.shards))
            create.append(training and any(learns[place] for place in places))
        pulled = pull(list(uses), routes, create, WEIGHT)
        for (table, places), routed, rows in zip(uses.items(), routes, pulled, strict=True):
            rows = rows.to(wanted[places[0]].ids.device, dtype)
            anchor = torch.empty(0, device=rows.device, requires_grad=True)
            tracked = _Tracked.apply(anchor, [rows], table, routed)
            split = routed.positions.split([ids[place].shape[0] for place in places])
            for place, positions in zip(places, split, strict=True):
                fetched[place] = Fetched(
                    tracked if learns[place] else rows,
                    _shaped_like(wanted[place].ids, positions.to(rows.device)),
                    _position_of(wanted[place].padding_idx, routed.distinct),
                )
    return [fetched[place] for place in range(len(wanted))]


class _Tracked(torch.autograd.Function):
    """Passes fetched rows' gradient to their table. Its first input only makes autograd call it."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, rows: list[Tensor], table: ShardedTable, routed: Route) -> Any:
        ctx.table, ctx.routed = table, routed
        return rows[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.table._receive(ctx.routed, grad)
        return (None,) * 4


def _flat_ids(wanted: Wanted) -> Tensor:
    op, batch = wanted.op, wanted.ids
    ids = batch.flat_values if isinstance(batch, Ragged) else batch
    if not isinstance(ids, Tensor) or ids.layout != torch.strided:
        raise TypeError(f"{op}: ids must be a Ragged or a dense tensor, got {type(ids).__name__}.")
    return as_keys(op, ids).flatten().contiguous()


def _check_range(wanted: Wanted, ids: Tensor) -> None:
    if wanted.limit is not None and ids.shape[0]:
        for extreme in map(int, ids.aminmax()):
            if not 0 <= extreme < wanted.limit:
                if wanted.ids.dtype == torch.uint64:
                    extreme %= 2**64
                raise IndexError(
                    f"{wanted.op}: id {extreme} is out of range for a table of {wanted.limit} rows."
                )


def _shaped_like(batch: Ragged | Tensor, flat: Tensor) -> Ragged | Tensor:
    if isinstance(batch, Ragged):
        return batch.with_flat_values(flat.view(batch.flat_values.shape))
    return flat.view(batch.shape)


def _position_of(padding_idx: int | None, distinct: Tensor) -> int | None:
    found = [] if padding_idx is None else (distinct == padding_idx).nonzero()[:, 0].tolist()
    return found[0] if found else None

"""Fetching a batch's rows into a small local table, on which the ordinary lookup kernels run."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from padless import _torch
from padless.distributed._engine import Engine, Request
from padless.distributed._frozen import FrozenTable
from padless.distributed._ids import Route, as_keys, route
from padless.distributed._memory import split
from padless.distributed._spec import WEIGHT
from padless.distributed._store import PREFETCH, READ, TRAIN, USE
from padless.distributed._table import ShardedTable, joined_rows, lookup_request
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


class Lookup(NamedTuple):
    """All that a call, or a whole batch, wants of one table.

    Attributes:
        ids: The flat ids of each use, which `route` has end to end.
        purpose: See `_store`.
        is_ahead: Whether it was made by `Cluster.overlap`, before the layers were called.
    """

    ids: list[Tensor]
    route: Route
    purpose: str
    is_ahead: bool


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


def plan_lookups(wanted: Sequence[Wanted], purpose: str) -> dict[ShardedTable, Lookup]:
    """One lookup for each table. Where none of its uses is trainable, it is at most a `USE`."""
    places: dict[Any, list[int]] = {}
    for place, each in enumerate(wanted):
        places.setdefault(each.table, []).append(place)
    lookups = {}
    for table, its_places in places.items():
        ids = [_checked_ids(wanted[place]) for place in its_places]
        routed = route(torch.cat(ids) if ids[1:] else ids[0], table._engine.shards)
        is_frozen = purpose != READ and not any(wanted[place].trainable for place in its_places)
        if (
            is_ahead := purpose == PREFETCH
        ):  # a loader may reuse its buffers before they are compared
            ids = [each.clone() for each in ids]
        lookups[table] = Lookup(ids, routed, USE if is_frozen else purpose, is_ahead)
    return lookups


def _from_shards(wanted: Sequence[Wanted], training: bool, dtype: torch.dtype) -> list[Fetched]:
    has_grad = torch.is_grad_enabled()
    tables: list[Any] = [each.table for each in wanted]
    found: dict[ShardedTable, tuple[Lookup, Tensor]] = {}
    for table in tables if training else ():
        if table._engine.overlap and (prefetched := table._engine.overlap.prefetched(table)):
            found[table] = prefetched
    others = [each for each in wanted if each.table not in found]
    purpose = TRAIN if training and has_grad else READ
    found |= _pull(plan_lookups(others, purpose))

    fetched, placed, taken = [], {}, dict.fromkeys(tables, 0)
    for each, table in zip(wanted, tables, strict=True):
        lookup, rows = found[table]
        if table not in placed:
            rows = rows.to(each.ids.device, dtype)
            anchor = torch.empty(0, device=rows.device, requires_grad=True)
            positions = split(lookup.route.positions, [ids.shape[0] for ids in lookup.ids])
            placed[table] = rows, _Tracked.apply(anchor, [rows], table, lookup.route), positions
        rows, tracked, positions = placed[table]
        use = _prefetched_use(each, lookup) if lookup.is_ahead else taken[table]
        taken[table] += 1
        fetched.append(
            Fetched(
                tracked if each.trainable and has_grad else rows,
                _shaped_like(each.ids, positions[use].to(rows.device)),
                _position_of(each.padding_idx, lookup.route.distinct),
            )
        )
    return fetched


def _pull(lookups: dict[ShardedTable, Lookup]) -> dict[ShardedTable, tuple[Lookup, Tensor]]:
    """The rows of each lookup, in one round trip to each cluster."""
    found: dict[ShardedTable, tuple[Lookup, Tensor]] = {}
    for engine in dict.fromkeys(table._engine for table in lookups):
        its = {table: lookup for table, lookup in lookups.items() if table._engine is engine}
        rows = joined_rows(engine.ask_all([request_for(engine, its)])[0])
        found |= {table: (its[table], each) for table, each in zip(its, rows, strict=True)}
    return found


def request_for(engine: Engine, lookups: dict[ShardedTable, Lookup]) -> Request:
    routes = [lookup.route for lookup in lookups.values()]
    purposes = [lookup.purpose for lookup in lookups.values()]
    return lookup_request(engine, list(lookups), routes, purposes, WEIGHT)


def _prefetched_use(wanted: Wanted, lookup: Lookup) -> int:
    ids = _flat_ids(wanted).cpu()
    for use, named in enumerate(lookup.ids):
        if torch.equal(named, ids):
            return use
    raise RuntimeError(
        f"{wanted.op}: these ids are not among those that Cluster.overlap fetched for this batch. "
        "Its `lookups` must name every training lookup of a table, or none."
    )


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


def _checked_ids(wanted: Wanted) -> Tensor:
    ids = _flat_ids(wanted).cpu()
    if wanted.limit is not None and ids.shape[0]:
        for extreme in map(int, ids.aminmax()):
            if not 0 <= extreme < wanted.limit:
                if wanted.ids.dtype == torch.uint64:
                    extreme %= 2**64
                raise IndexError(
                    f"{wanted.op}: id {extreme} is out of range for a table of {wanted.limit} rows."
                )
    return ids


def _shaped_like(batch: Ragged | Tensor, flat: Tensor) -> Ragged | Tensor:
    if isinstance(batch, Ragged):
        return batch.with_flat_values(flat.view(batch.flat_values.shape))
    return flat.view(batch.shape)


def _position_of(padding_idx: int | None, distinct: Tensor) -> int | None:
    found = [] if padding_idx is None else (distinct == padding_idx).nonzero()[:, 0].tolist()
    return found[0] if found else None

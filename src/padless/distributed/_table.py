"""A trainer's handle on a sharded table, and the request that fetches rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from padless import _torch
from padless._core.checks import check_choice, check_floats
from padless._core.dtypes import wide_dtype
from padless.distributed._engine import Engine, Request, serialized
from padless.distributed._ids import Route, as_keys, route
from padless.distributed._memory import join, recycled, split
from padless.distributed._spec import DTYPES, WEIGHT, Spec, check_amount
from padless.distributed._store import READ
from padless.distributed._wire import Message
from padless.ops.tables import sum_by_id

CHUNK_BYTES = 2**24  # of rows in one exchange, when a whole table is moved
_MAX_PENDING = 16  # gradients of one table, before they are summed to save memory


class Gradient(NamedTuple):
    """Distinct ids, grouped by shard; their `[U, D]` gradients; and how many are each shard's."""

    ids: Tensor
    values: Tensor
    sizes: list[int]


class TableCounts(NamedTuple):
    """What `ShardedTable.counts` returns.

    Attributes:
        rows: The ids that have a row now.
        admissions: The rows ever created, by training or by `write`.
        evictions: The rows dropped by `ttl` or `capacity`.
        deletions: The rows dropped by `delete`.
        candidates: The ids that are being counted towards `admit_after`.
    """

    rows: int
    admissions: int
    evictions: int
    deletions: int
    candidates: int


class ShardedTable:
    """A table of a cluster: `cluster.tables[name]`, or `layer.table`.

    Every method is collective. A deep copy of a model refers to the same tables as the original.

    Example:
        >>> from padless.distributed import Cluster
        >>> table = Cluster.local(shards=2).embedding("item", dim=1).table
        >>> table.write([2**40, -7], torch.tensor([[1.0], [2.0]]))
        >>> table.ids().tolist(), table.read([-7]).tolist()
        ([-7, 1099511627776], [[2.0]])
    """

    def __init__(self, engine: Engine, spec: Spec) -> None:
        self._engine, self._spec, self._parts = engine, spec, spec.parts
        self._pending: list[Gradient] = []

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def dim(self) -> int:
        return self._spec.dim

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self._spec.dtype]

    @property
    def lr(self) -> float:
        """The learning rate. To follow a schedule, set it alike on every trainer."""
        return self._spec.options["lr"]

    @lr.setter
    @serialized
    def lr(self, value: float) -> None:
        options = self._spec.options | {"lr": check_amount(repr(self), "lr", value)}
        self._spec = self._spec._replace(options=options)

    def shard_sizes(self) -> list[int]:
        """The number of rows on each shard."""
        return [counts["rows"] for counts in self._shard_counts()]

    def counts(self) -> TableCounts:
        """How many rows the table has, and how many have come and gone. Checkpoints keep these."""
        shards = self._shard_counts()
        rows, evictions, deletions, candidates = (
            sum(counts[name] for counts in shards)
            for name in ("rows", "evictions", "deletions", "candidates")
        )
        return TableCounts(rows, rows + evictions + deletions, evictions, deletions, candidates)

    @serialized
    def ids(self) -> Tensor:
        """Every id that has a row, ascending."""
        pieces, most = [], max(CHUNK_BYTES // 8 // self._engine.shards, 1)
        for start in range(0, max(counts["end"] for counts in self._shard_counts()) + 1, most):
            call = {"op": "list", "table": self.name, "start": start, "stop": start + most}
            pieces += [answer.ids[0] for answer in self._engine.ask(call)]
        return torch.cat(pieces).sort().values

    def read(self, ids: Any, part: str = WEIGHT) -> Tensor:
        """A copy, on the host, of the rows of `[N]` ids. It creates none.

        Args:
            part: `"weight"`, or some optimizer state under the name that `torch.optim` gives it.
        """
        check_choice("ShardedTable.read", "part", part, self._parts)
        routed = route(_host_ids("ShardedTable.read", ids), self._engine.shards)
        request = lookup_request(self._engine, [self], [routed], [READ], part)
        return joined_rows(self._engine.ask_all([request])[0])[0][routed.positions]

    def write(self, ids: Any, rows: Tensor) -> None:
        """Set the `[N, dim]` rows of distinct ids. Where trainers differ, the last one wins."""
        op = "ShardedTable.write"
        ids = _host_ids(op, ids)
        if check_floats(op, "rows", rows).shape != (ids.shape[0], self.dim):
            raise ValueError(
                f"{op}: rows must have shape {[ids.shape[0], self.dim]}, got {list(rows.shape)}."
            )
        distinct, positions, sizes = route(ids, self._engine.shards)
        if distinct.shape != ids.shape:
            repeated = int(distinct[positions.bincount().argmax()])
            raise ValueError(f"{op}: ids must be distinct, but {repeated} is repeated.")
        ordered = recycled(rows.shape, self.dtype)
        ordered.index_copy_(0, positions.long(), rows.detach().to("cpu", self.dtype))
        pieces = zip(distinct.split(sizes), ordered.split(sizes), strict=True)
        requests = [Message(None, [its_ids], [its_rows]) for its_ids, its_rows in pieces]
        self._engine.ask({"op": "write", "table": self.name}, requests)

    def delete(self, ids: Any) -> None:
        """Forget `[N]` ids, with their optimizer state and their counts. Unknown ones are ignored.

        Each trainer may give its own. An id that is trained on again starts afresh.
        """
        distinct, _, sizes = route(_host_ids("ShardedTable.delete", ids), self._engine.shards)
        requests = [Message(ids=[its_ids]) for its_ids in split(distinct, sizes)]
        self._engine.ask({"op": "delete", "table": self.name}, requests)

    def __repr__(self) -> str:
        return f"ShardedTable({self.name!r}, {self._spec.layout})"

    def __deepcopy__(self, _: Any) -> "ShardedTable":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"Table {self.name!r} lives on a cluster and cannot be pickled. Use cluster.save, or "
            "call to_local(model) first."
        )

    def _shard_counts(self) -> list[dict[str, int]]:
        answers = self._engine.ask({"op": "count", "tables": [self.name]})
        return [answer.data[0] for answer in answers]

    @serialized
    def _receive(self, routed: Route, grad: Tensor) -> None:
        """Keep the gradient of the rows that were fetched for `routed`, until the next step."""
        ids, _, sizes = routed
        if grad.is_sparse:
            is_coalesced, rows = grad.is_coalesced(), _torch.sparse_indices(grad)[0]
            grad = _torch.sparse_values(grad)
            if not is_coalesced:
                rows, grad = sum_by_id(rows, grad)
            if rows.shape != ids.shape:  # padding, and ids that first and last pass over
                rows = rows.cpu()
                ends = torch.searchsorted(rows, rows.new_tensor([0, *sizes]).cumsum(0))
                ids, sizes = ids[rows], ends.diff().tolist()
        values = grad.detach().to("cpu", wide_dtype(self.dtype)).contiguous()
        self._pending.append(Gradient(ids, values, sizes))
        if len(self._pending) > _MAX_PENDING:
            self._pending = [self._merged()]

    def _merged(self) -> Gradient:
        if len(self._pending) == 1:
            return self._pending[0]
        ids, values, _ = zip(*self._pending, strict=True)
        distinct, positions, sizes = route(join(ids), self._engine.shards)
        return Gradient(distinct, sum_by_id(positions, join(values))[1], sizes)


def lookup_request(
    engine: Engine,
    tables: Sequence[ShardedTable],
    routes: Sequence[Route],
    purposes: Sequence[str],
    part: str,
) -> Request:
    """The request for the rows of each route's distinct ids."""
    ids, outputs = [split(routed.distinct, routed.sizes) for routed in routes], []
    if engine.wire is None:  # the shards can write straight to where the rows are wanted
        for table, (distinct, _, sizes) in zip(tables, routes, strict=True):
            row_shape, dtype, _ = table._parts[part]
            outputs.append(split(recycled((distinct.shape[0], *row_shape), dtype), sizes))
    messages = [
        Message(ids=[each[shard] for each in ids], out=[each[shard] for each in outputs])
        for shard in range(engine.shards)
    ]
    wanted = [[table.name, purpose] for table, purpose in zip(tables, purposes, strict=True)]
    return Request({"op": "lookup", "tables": wanted, "part": part}, messages)


def joined_rows(answers: Sequence[Message]) -> list[Tensor]:
    """Each table's rows, from the shards' answers to a `lookup_request`."""
    return [join(pieces) for pieces in zip(*(answer.rows for answer in answers), strict=True)]


def chunk_rows(table: ShardedTable) -> int:
    return CHUNK_BYTES // (table.dim * table.dtype.itemsize + 8) + 1


@serialized
def read_in_chunks(table: ShardedTable, ids: Tensor) -> Tensor:
    rows = torch.empty(ids.shape[0], table.dim, dtype=table.dtype, device="cpu")
    for some, out in zip(ids.split(chunk_rows(table)), rows.split(chunk_rows(table)), strict=True):
        out.copy_(table.read(some))
    return rows


def _host_ids(op: str, ids: Any) -> Tensor:
    keys = as_keys(op, ids)
    if keys.dim() != 1:
        raise ValueError(f"{op}: ids must be one-dimensional, got shape {list(keys.shape)}.")
    return keys.cpu().contiguous()

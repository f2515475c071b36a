"""A training loop whose rows and gradients cross the network while it computes."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from padless.distributed._columns import wanted_by_layer
from padless.distributed._engine import Answers, Engine, Request
from padless.distributed._fetch import Lookup, Wanted, plan_lookups, request_for
from padless.distributed._layers import TableLayer
from padless.distributed._store import PREFETCH
from padless.distributed._table import ShardedTable, joined_rows


class Prefetch:
    """A batch, and the request for its rows.

    Attributes:
        is_own: False for the empty batch that stands in once this trainer's have run out.
    """

    def __init__(self, engine: Engine, batch: Any, is_own: bool, wanted: Sequence[Wanted]) -> None:
        self.engine, self.batch, self.is_own = engine, batch, is_own
        self.lookups = plan_lookups(wanted, PREFETCH)
        if any(table._engine is not engine for table in self.lookups):
            raise ValueError("Cluster.overlap: lookups names a layer of another cluster.")
        self.future: Future[Answers] | None = None
        self.rows: dict[ShardedTable, Tensor] = {}
        self._place = 0

    def send(self, before: Sequence[Request] = (), after: Sequence[Request] = ()) -> None:
        own = [
            request_for(self.engine, self.lookups),
            self.engine.gather_request("overlap", self.is_own),
        ]
        self._place, self.future = len(before), self.engine.submit([*before, *own, *after])

    def receive(self) -> bool:
        """Wait for the rows, and say whether any trainer has a batch of its own."""
        assert self.future is not None
        self.engine.wait(self.future)
        rows, owners = self.future.result()[self._place : self._place + 2]
        self.rows = dict(zip(self.lookups, joined_rows(rows), strict=True))
        return any(owners[0].data)


class Overlap:
    """The rows of batch `t + staleness + 1` are asked for along with the step of batch `t`."""

    def __init__(self, engine: Engine, lookups: Callable[[Any], Any], staleness: int) -> None:
        self._engine, self._lookups, self._staleness = engine, lookups, staleness
        self._current: Prefetch | None = None
        self._sent: deque[Prefetch] = deque()
        self._unsent: Prefetch | None = None

    def run(self, batches: Iterable[Any], empty: Any) -> Iterator[Any]:
        padding = () if empty is None else itertools.repeat((empty, False))
        pairs = itertools.chain(zip(batches, itertools.repeat(True)), padding)
        upcoming = (Prefetch(self._engine, *pair, self._wanted(pair[0])) for pair in pairs)
        self._engine.overlap = self
        try:
            for prefetch in itertools.islice(upcoming, self._staleness + 1):
                self._unsent = prefetch
                self.send([], [])
            while self._sent:
                self._current, self._unsent = None, next(upcoming, None)
                if not self._sent[0].receive():
                    break
                self._current = self._sent.popleft()
                yield self._current.batch
                if self._engine.overlap is not self:
                    raise RuntimeError("Cluster.overlap: another such loop has begun in this one.")
                self.send([], [])  # unless a step has taken it along
            self._engine.wait()
        finally:
            if self._engine.overlap is self:
                self._engine.overlap = None

    def send(self, before: Sequence[Request], after: Sequence[Request]) -> None:
        """Start a round trip with these requests, and between them the next prefetch."""
        with self._engine.lock:
            if self._unsent is not None:
                self._unsent.send(before, after)
                self._sent.append(self._unsent)
                self._unsent = None
            elif before:
                self._engine.submit([*before, *after])

    def fetch_again(self) -> None:
        """Read the coming batches' rows afresh, as a run that starts from here would."""
        for prefetch in self._sent:
            prefetch.send()

    def prefetched(self, table: ShardedTable) -> tuple[Lookup, Tensor] | None:
        if self._current is None or table not in self._current.rows:
            return None
        return self._current.lookups[table], self._current.rows[table]

    def _wanted(self, batch: Any) -> list[Wanted]:
        named, wanted = self._lookups(batch), []
        for layer, input in named.items() if isinstance(named, Mapping) else named:
            its = (
                [layer._wanted(input)]
                if isinstance(layer, TableLayer)
                else wanted_by_layer(layer, input)
            )
            if not (its and all(isinstance(each.table, ShardedTable) for each in its)):
                raise TypeError(
                    "Cluster.overlap: lookups must name sharded layers, or feature layers with "
                    f"sharded columns, got {type(layer).__name__}."
                )
            wanted += its
        return wanted

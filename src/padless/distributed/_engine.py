"""How a trainer's call reaches the shards: directly, or across a process group.

A call is JSON that must be the same on every trainer, with a message for each shard. A shard sees
the messages of all trainers at once, in the order of their ranks, and answers each.
"""

import functools
import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from padless.distributed._errors import ClusterError, describe, revive
from padless.distributed._shard import Call, Shard
from padless.distributed._wire import Message, Wire

CLOSE = {"op": "close"}
Function = TypeVar("Function", bound=Callable[..., Any])


def serialized(function: Function) -> Function:
    """Hold the lock of the first argument's `_engine` for the whole of each call."""

    @functools.wraps(function)
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with owner._engine.lock:
            return function(owner, *args, **kwargs)

    return cast(Function, call)


class Engine(ABC):
    """Trainers are the first ranks, and the shards are on the last.

    Attributes:
        lock: Held during a call, and by whatever must see no other thread's call between its own.
    """

    rank, trainers, shards = 0, 1, 1
    wire: Wire | None = None
    ended: str | None = None  # why no more calls can be made

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._in_call = False

    def ask(self, call: Call, requests: Sequence[Message] | None = None) -> list[Message]:
        """Each shard's answer. An error on any shard is raised on every trainer."""
        with self.lock:
            if self._in_call:
                raise RuntimeError(
                    "The cluster was called in the middle of another call on the same thread. A "
                    "signal handler should only set a flag for the training loop to test."
                )
            if self.ended:
                raise ClusterError(f"The cluster cannot be used: {self.ended}")
            try:
                self._in_call = True
                return self._ask(call, requests or [Message()] * self.shards)
            finally:
                self._in_call = False

    def gather(self, purpose: str, work: Callable[[], Any]) -> list[Any]:
        """Every trainer's result of `work()`, as JSON data. If one raises an error, all do."""
        mine: Exception | None = None
        try:
            outcome = {"result": work()}
        except Exception as error:
            mine, outcome = error, {"error": describe(error, self.rank)}
        requests = [Message(outcome)] + [Message()] * (self.shards - 1)
        outcomes = self.ask({"op": "gather", "for": purpose}, requests)[0].data
        if mine is not None:
            raise mine
        return _results(outcomes)

    @abstractmethod
    def _ask(self, call: Call, requests: Sequence[Message]) -> list[Message]: ...

    def close(self) -> None:
        self.ended = self.ended or "it is closed."


class LocalEngine(Engine):
    def __init__(self, shards: int) -> None:
        super().__init__()
        self.shards = shards
        self._shards = [Shard(number, shards) for number in range(shards)]

    def _ask(self, call: Call, requests: Sequence[Message]) -> list[Message]:
        pairs = zip(self._shards, requests, strict=True)
        return [shard.answer(call, [request])[0] for shard, request in pairs]

    def close(self) -> None:
        super().close()
        self._shards = []


class GroupEngine(Engine):
    wire: Wire

    def __init__(self, group: Any, servers: int, timeout: float) -> None:
        super().__init__()
        self.wire, self._timeout, self._servers = Wire(group), timeout, servers
        self.rank, self.trainers = self.wire.rank, self.wire.size - servers
        self.shards = servers or self.trainers
        self._first_shard = self.wire.size - self.shards
        number = self.rank - self._first_shard
        self._shard = Shard(number, self.shards) if number >= 0 else None

    def connect(self, shared_memory: bool) -> None:
        with self._as_cluster_error("connect"):
            self._agreed(self.wire.all_gather({"op": "connect", "servers": self._servers}))
            self.wire.share_memory(shared_memory)

    def serve(self) -> None:
        with self.lock:
            while not self.ended:
                self._round_trip({}, "serve")

    def close(self) -> None:
        if self._servers and self.rank < self.trainers and not self.ended:
            self.ask(CLOSE)
        super().close()
        self._shard = None

    def _ask(self, call: Call, requests: Sequence[Message]) -> list[Message]:
        if self.rank >= self.trainers:
            raise RuntimeError(
                f"Rank {self.rank} is a server, so it calls only cluster.serve(). Keep the rest of "
                "the program under `if not cluster.is_server`."
            )
        # Every rank is told the call, so that all of them find a disagreement at once.
        messages = [Message()] * self._first_shard + list(requests)
        outgoing = {rank: m._replace(data=[call, m.data]) for rank, m in enumerate(messages)}
        answers = list(self._round_trip(outgoing, call["op"]).values())
        data = _results([answer.data for answer in answers])
        return [answer._replace(data=each) for answer, each in zip(answers, data, strict=True)]

    def _round_trip(self, outgoing: Mapping[int, Message], doing: str) -> dict[int, Message]:
        self.ended = f"a call to {doing} was interrupted."  # if so, the ranks are out of step
        requests = list(self._exchange(outgoing, doing).values())
        call = self._agreed([request.data[0] for request in requests])
        if call == CLOSE:
            self.ended, self._shard = "it is closed.", None
            return {}
        answers = self._answer(call, [each._replace(data=each.data[1]) for each in requests])
        received = self._exchange(dict(enumerate(answers)), doing)
        self.ended = None
        return received

    def _answer(self, call: Call, requests: list[Message]) -> list[Message]:
        if self._shard is None:
            return []
        try:
            answers = self._shard.answer(call, requests)
        except Exception as error:
            return [Message({"error": describe(error, self.rank)})] * self.trainers
        return [answer._replace(data={"result": answer.data}) for answer in answers]

    def _agreed(self, calls: list[Call]) -> Call:
        for rank, call in enumerate(calls):
            if call != calls[0]:
                self.ended = (
                    f"the trainers' calls disagree. Rank 0 made {json.dumps(calls[0]):.1000}, but "
                    f"rank {rank} made {json.dumps(call):.1000}. Every trainer must make the same "
                    "calls in the same order, even from several threads, with empty input if it "
                    "has none."
                )
                raise ClusterError(f"Rank {self.rank} found that {self.ended}")
        return calls[0]

    def _exchange(self, outgoing: Mapping[int, Message], doing: str) -> dict[int, Message]:
        with self._as_cluster_error(doing):
            return self.wire.exchange(outgoing)

    @contextmanager
    def _as_cluster_error(self, doing: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except ClusterError:
            raise
        except RuntimeError as error:
            cause = "has died, or has left without closing the cluster"
            if time.monotonic() - start >= 0.9 * self._timeout:
                cause = f"is frozen, or was busy for over the timeout of {self._timeout:g} s"
            self.ended = f"another rank {cause}. Restart every rank, and load the last checkpoint."
            raise ClusterError(f"Rank {self.rank} failed in {doing!r}: {self.ended}") from error


def _results(outcomes: Sequence[Mapping[str, Any]]) -> list[Any]:
    for outcome in outcomes:
        if "error" in outcome:
            raise revive(outcome["error"])
    return [outcome["result"] for outcome in outcomes]

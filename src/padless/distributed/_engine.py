"""How a trainer's calls reach the shards: directly, or across a process group.

A call is JSON that must be the same on every trainer, with a message for each shard. A shard sees
the messages of all trainers at once, in the order of their ranks, and answers each. One round trip
may carry several calls. Round trips happen in the order of the program, even in the background.
"""

import functools
import json
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

from padless.distributed._errors import ClusterError, describe, revive
from padless.distributed._shard import Call, Shard
from padless.distributed._wire import Message, Wire, to_json

CLOSE = {"op": "close"}
Function = TypeVar("Function", bound=Callable[..., Any])
Answers = list[list[Message]]  # by request, and then by shard


class Request(NamedTuple):
    """A call, and this trainer's message to each shard.

    Attributes:
        then: Given the answers, returns the request that must come next, if any. Unless that has a
            `then` of its own, it costs no round trip: it goes at the front of the next one.
    """

    call: Call
    messages: Sequence[Message] | None = None
    then: "Callable[[list[Message]], Request | None] | None" = None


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
        overlap: The loop of `Cluster.overlap` that is running, if any.
    """

    rank, trainers, shards = 0, 1, 1
    wire: Wire | None = None
    ended: str | None = None  # why no more calls can be made
    overlap: Any = None

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._in_call = False
        self._deferred: list[Request] = []
        self._in_flight: deque[Future[Answers]] = deque()

    def ask(self, call: Call, messages: Sequence[Message] | None = None) -> list[Message]:
        """Each shard's answer. An error on any shard is raised on every trainer."""
        return self.ask_all([Request(call, messages)])[0]

    def ask_all(self, requests: Sequence[Request]) -> Answers:
        with self.lock:
            if self._in_call:
                raise RuntimeError(
                    "The cluster was called in the middle of another call on the same thread. A "
                    "signal handler should only set a flag for the training loop to test."
                )
            try:
                self._in_call = True
                self.wait()
                return self._run(requests)
            finally:
                self._in_call = False

    def submit(self, requests: Sequence[Request]) -> Future[Answers]:
        """Start a round trip. Its errors are raised by `wait`, or by the next call that waits."""
        future: Future[Answers] = Future()
        future.set_result(self.ask_all(requests))
        return future

    def wait(self, last: Future[Answers] | None = None) -> None:
        """Wait for the round trips in the background, in order: up to `last`, or else all."""
        with self.lock:
            while self._in_flight and (last is None or last in self._in_flight):
                first = self._in_flight[0]
                first.exception()  # if this is interrupted, it is still in flight
                if first in self._in_flight:  # or else a signal handler's call has taken it
                    self._in_flight.popleft().result()

    def gather(self, purpose: str, work: Callable[[], Any]) -> list[Any]:
        """Every trainer's result of `work()`, as JSON data. If one raises an error, all do."""
        mine: Exception | None = None
        try:
            outcome = {"result": work()}
        except Exception as error:
            mine, outcome = error, {"error": describe(error, self.rank)}
        outcomes = self.ask_all([self.gather_request(purpose, outcome)])[0][0].data
        if mine is not None:
            raise mine
        for outcome in outcomes:
            if "error" in outcome:
                raise revive(outcome["error"])
        return [outcome["result"] for outcome in outcomes]

    def gather_request(self, purpose: str, data: Any) -> Request:
        """A request that the first shard answers with every trainer's `data`."""
        messages = [Message(data)] + [Message()] * (self.shards - 1)
        return Request({"op": "gather", "for": purpose}, messages)

    def close(self) -> None:
        self.ended = self.ended or "it is closed."

    def _run(self, requests: Sequence[Request]) -> Answers:
        if self.ended:
            raise ClusterError(f"The cluster cannot be used: {self.ended}")
        deferred, self._deferred = self._deferred, []
        answers = self._round_trip([*deferred, *requests])[len(deferred) :]
        for request, its_answers in zip(requests, answers, strict=True):
            if request.then and (following := request.then(its_answers)):
                if following.then:
                    self._run([following])
                else:
                    self._deferred.append(following)
        return answers

    @abstractmethod
    def _round_trip(self, requests: Sequence[Request]) -> Answers: ...


class LocalEngine(Engine):
    def __init__(self, shards: int) -> None:
        super().__init__()
        self.shards = shards
        self._shards = [Shard(number, shards) for number in range(shards)]

    def close(self) -> None:
        super().close()
        self._shards = []

    def _round_trip(self, requests: Sequence[Request]) -> Answers:
        answers = []
        for call, messages, _ in requests:
            pairs = zip(self._shards, messages or [Message()] * self.shards, strict=True)
            answers.append([shard.answer(call, [message])[0] for shard, message in pairs])
        return answers


class GroupEngine(Engine):
    wire: Wire

    def __init__(self, group: Any, servers: int, timeout: float) -> None:
        super().__init__()
        self.wire, self._timeout, self._servers = Wire(group, timeout), timeout, servers
        self.rank, self.trainers = self.wire.rank, self.wire.size - servers
        self.shards = servers or self.trainers
        self._first_shard = self.wire.size - self.shards
        number = self.rank - self._first_shard
        self._shard = Shard(number, self.shards) if number >= 0 else None
        self._background = ThreadPoolExecutor(1, "padless-cluster")  # it starts on first use

    def connect(self, shared_memory: bool) -> None:
        with self._as_cluster_error("connect"):
            call = to_json([{"op": "connect", "servers": self._servers}])
            self._check_agreement(self.wire.all_gather(call))
            self.wire.choose_transport(shared_memory)

    def serve(self) -> None:
        with self.lock:
            while not self.ended:
                self._request_and_answer({}, "serve")

    def submit(self, requests: Sequence[Request]) -> Future[Answers]:
        with self.lock:
            if self.ended:
                return super().submit(requests)  # which raises the error
            self._in_flight.append(future := self._background.submit(self._run, requests))
            return future

    def close(self) -> None:
        try:
            if not self.ended:
                self.wait()
                if self._servers and self.rank < self.trainers:
                    self.ask(CLOSE)
        finally:
            super().close()
            self._background.shutdown(wait=False)
            if not self._in_flight or self._in_flight[-1].done():
                self._shard = None
                self.wire.close()

    def _round_trip(self, requests: Sequence[Request]) -> Answers:
        if self.rank >= self.trainers:
            raise RuntimeError(
                f"Rank {self.rank} is a server, so it calls only cluster.serve(). Keep the rest of "
                "the program under `if not cluster.is_server`."
            )
        # Every rank is told the calls, so that all of them find a disagreement at once.
        calls = Message(to_json([request.call for request in requests]))
        outgoing = {rank: [calls] for rank in range(self.wire.size)}
        for request in requests:
            for shard, message in enumerate(request.messages or [Message()] * self.shards):
                outgoing[self._first_shard + shard].append(message)
        received = self._request_and_answer(outgoing, requests[-1].call["op"]).values()
        for error, *_ in received:
            if error.data:
                raise revive(error.data)
        return [[each[place] for each in received] for place in range(1, len(requests) + 1)]

    def _request_and_answer(
        self, outgoing: Mapping[int, Sequence[Message]], doing: str
    ) -> dict[int, Sequence[Message]]:
        with self._as_cluster_error(doing):
            requests = list(self.wire.exchange(outgoing).values())
            calls = json.loads(self._check_agreement([each[0].data for each in requests]))
            if calls[-1] == CLOSE:
                self.ended, self._shard = "it is closed.", None
                return {}
            return self.wire.exchange(dict(enumerate(self._answer(calls, requests))))

    def _answer(self, calls: list[Call], requests: list[Sequence[Message]]) -> list[list[Message]]:
        """For each trainer: a message with the error, if there was one, and then the answers."""
        if self._shard is None:
            return []
        try:
            answers = [
                self._shard.answer(call, [each[place] for each in requests])
                for place, call in enumerate(calls, 1)
            ]
        except Exception as error:
            return [[Message(describe(error, self.rank))]] * self.trainers
        return [[Message(), *its_answers] for its_answers in zip(*answers, strict=True)]

    def _check_agreement(self, calls: list[str]) -> str:
        for rank, call in enumerate(calls):
            if call != calls[0]:
                self.ended = (
                    f"the trainers' calls disagree. Rank 0 made {calls[0]:.1000}, but rank {rank} "
                    f"made {call:.1000}. Every trainer must make the same calls in the same order, "
                    "even from several threads, with empty input if it has none."
                )
                raise ClusterError(f"Rank {self.rank} found that {self.ended}")
        return calls[0]

    @contextmanager
    def _as_cluster_error(self, doing: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except ClusterError:
            raise
        except (OSError, RuntimeError) as error:
            cause = "has died, or has left without closing the cluster"
            if time.monotonic() - start >= 0.9 * self._timeout:
                cause = (
                    "is unreachable or frozen, or was busy for over the timeout of "
                    f"{self._timeout:g} s"
                )
            self.ended = f"another rank {cause}. Restart every rank, and load the last checkpoint."
            self.wire.close()
            raise ClusterError(f"Rank {self.rank} failed in {doing!r}: {self.ended}") from error
        except BaseException:  # the ranks are out of step
            self.ended = f"a call to {doing} was interrupted."
            raise

"""Holding a whole table to its capacity, by telling each shard how many of its oldest ids to drop.

Ids go in the order of their last use, and then of their hash. Shards own consecutive ranges of
hashes, so counts alone decide it, and the same ids go whatever the number of shards.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from padless.distributed._engine import Request
from padless.distributed._spec import Spec
from padless.distributed._wire import Message

Bound = tuple[str, str, int]  # a table's name, a kind of id, and the most that it may have


def enforce_bounds(specs: Iterable[Spec]) -> list[Request]:
    """What must follow a step, in the same round trip and as its last request."""
    bounds = [(spec.name, kind, most) for spec in specs for kind, most in spec.bounds.items()]
    return [_ask_for_oldest(bounds, [None] * len(bounds))] if bounds else []


def _ask_for_oldest(bounds: Sequence[Bound], counts: Sequence[int | None]) -> Request:
    def decide(answers: list[Message]) -> Request | None:
        reports = list(zip(*(answer.data for answer in answers), strict=True))
        excess = [
            max(sum(size for size, _ in report) - most, 0)
            for report, (*_, most) in zip(reports, bounds, strict=True)
        ]
        if not any(excess):
            return None
        quotas: list[Any] = [_quotas(*each) for each in zip(reports, excess, strict=True)]
        if None in quotas:
            return _ask_for_oldest(bounds, excess)
        call = {"op": "evict", "of": [[name, kind] for name, kind, _ in bounds]}
        return Request(call, [Message(each) for each in zip(*quotas, strict=True)])

    of = [[name, kind, count] for (name, kind, _), count in zip(bounds, counts, strict=True)]
    return Request({"op": "oldest", "of": of}, None, decide)


def _quotas(reports: Sequence[Any], excess: int) -> list[int] | None:
    """How many ids each shard must drop, or None if one has not listed enough to tell."""
    quotas = [0] * len(reports)
    unlisted = [size - sum(count for _, count in oldest) for size, oldest in reports]
    last_listed = [oldest[-1][0] if oldest else None for _, oldest in reports]
    cohorts = [(step, shard, n) for shard, (_, oldest) in enumerate(reports) for step, n in oldest]
    for step, shard, count in sorted(cohorts):
        quotas[shard] += min(count, excess)
        excess -= min(count, excess)
        if not excess:
            break
        if step == last_listed[shard] and unlisted[shard]:
            return None
    return None if excess else quotas

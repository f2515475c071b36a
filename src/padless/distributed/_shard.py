"""A shard: its stores, and its answer to each call that the trainers can make."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from padless.distributed import _files, _norms
from padless.distributed._ids import bucket_range
from padless.distributed._memory import join, recycled, split
from padless.distributed._spec import Spec
from padless.distributed._store import COUNTERS, Store
from padless.distributed._wire import Message
from padless.ops.tables import sum_by_id

Call = dict[str, Any]
Requests = Sequence[Message]
Pair = tuple[Tensor, Tensor]  # ids and their gradients

# Saving and loading pause this often, in seconds, so that no size of table runs into the timeout.
SLICE = 0.5


class Shard:
    """The call whose "op" is `x` is answered by the method `_on_x`."""

    def __init__(self, number: int, shards: int) -> None:
        self._shards, self._buckets = shards, bucket_range(number, shards)
        self._stores: dict[str, Store] = {}
        self._loading: dict[str, Store] = {}
        self._staged: dict[str, Pair] = {}  # averaged gradients that wait for their step
        self._job: Iterator[Any] = iter(())

    def answer(self, call: Call, requests: Requests) -> list[Message]:
        """An answer for each trainer."""
        result = getattr(self, f"_on_{call['op']}")(call, requests)
        return result if isinstance(result, list) else [result or Message()] * len(requests)

    def _on_declare(self, call: Call, _: Requests) -> None:
        spec = Spec.from_fields(call["table"])
        if spec.name in self._stores:
            self._stores[spec.name].configure(spec)
        else:
            self._stores[spec.name] = Store(spec, self._shards)

    def _on_gather(self, _: Call, requests: Requests) -> Message:
        return Message([request.data for request in requests])

    def _on_count(self, call: Call, _: Requests) -> Message:
        def counts(store: Store) -> dict[str, int]:
            sizes = {kind: len(rows) for kind, rows in store.kinds.items()}
            counters = {name: getattr(store, name) for name in COUNTERS}
            return {"candidates": 0, "end": store.rows.index.end()} | sizes | counters

        return Message([counts(self._stores[name]) for name in call["tables"]])

    def _on_list(self, call: Call, _: Requests) -> Message:
        rows = self._stores[call["table"]].rows
        return Message(ids=[rows.ids_of(rows.in_use(call["start"], call["stop"]))])

    def _on_lookup(self, call: Call, requests: Requests) -> list[Message]:
        outputs: list[list[Tensor]] = [[] for _ in requests]
        for place, (name, purpose) in enumerate(call["tables"]):
            store, ids = self._stores[name], [request.ids[place] for request in requests]
            row_shape, dtype, _ = store.rows.parts[call["part"]]
            sizes = [each.shape[0] for each in ids]
            offered = requests[0].out
            out = offered[place] if offered else recycled((sum(sizes), *row_shape), dtype)
            store.read(join(ids), purpose, call["part"], out)
            for its_outputs, rows in zip(outputs, split(out, sizes), strict=True):
                its_outputs.append(rows)
        return [Message(rows=rows) for rows in outputs]

    def _on_write(self, call: Call, requests: Requests) -> None:
        for request in requests:
            self._stores[call["table"]].write(request.ids[0], request.rows[0])

    def _on_delete(self, call: Call, requests: Requests) -> None:
        for request in requests:
            self._stores[call["table"]].delete(request.ids[0])

    def _on_stage(self, call: Call, requests: Requests) -> Message:
        """Average the gradients ahead of their step, and clamp them or give their norm."""
        self._stage(call["staged"], requests)
        grads = [grads for _, grads in self._staged.values()]
        if call["clamp"] is not None:
            for each in grads:
                each.clamp_(-call["clamp"], call["clamp"])
        return Message(None if call["norm"] is None else _norms.partial_norm(grads, call["norm"]))

    def _on_step(self, call: Call, requests: Requests) -> None:
        if call["staged"] is None:
            for name, pairs in _by_table(requests).items():
                ids, grads = (join(pieces) for pieces in zip(*pairs, strict=True))
                scale = call["scale"] / len(requests)
                self._stores[name].update(call["lr"][name], ids, grads, len(pairs) == 1, scale)
        else:
            self._stage(call["staged"], requests)
            for name, (ids, grads) in self._staged.items():
                self._stores[name].update(call["lr"][name], ids, grads, True, call["scale"])
        self._staged = {}
        for store in self._stores.values():
            store.end_step()

    def _stage(self, factor: float | None, requests: Requests) -> None:
        """Multiply the staged gradients by `factor`, or drop them for None, and add the new."""
        if factor is None:
            self._staged = {}
        elif factor != 1:
            for _, grads in self._staged.values():
                grads.mul_(factor)
        for name, pairs in _by_table(requests).items():
            ids, grads = _summed(pairs)
            averaged = ids, grads if len(requests) == 1 else grads.mul_(1 / len(requests))
            earlier = [self._staged[name]] if name in self._staged else []
            self._staged[name] = _summed([*earlier, averaged])

    def _on_oldest(self, call: Call, _: Requests) -> Message:
        return Message([self._stores[name].oldest(kind, n) for name, kind, n in call["of"]])

    def _on_evict(self, call: Call, requests: Requests) -> None:
        for (name, kind), count in zip(call["of"], requests[0].data, strict=True):
            self._stores[name].evict(kind, count)

    def _on_save(self, call: Call, _: Requests) -> None:
        folder, stores = Path(call["folder"]), [self._stores[name] for name in call["tables"]]
        self._job = _files.write_stores(folder, stores, self._buckets, call["delta"])

    def _on_mark_saved(self, *_: Any) -> None:
        for store in self._stores.values():
            store.mark_saved()

    def _on_load(self, _: Call, requests: Requests) -> None:
        self._loading = {}
        self._job = _files.read_stores(requests[0].data, self._buckets, self._shards, self._loading)

    def _on_work(self, *_: Any) -> Message:
        """Go on with the save or the load, and answer with what it yields."""
        results, deadline = [], time.monotonic() + SLICE
        for result in self._job:
            results.append(result)
            if time.monotonic() > deadline:
                return Message({"done": False, "results": results})
        return Message({"done": True, "results": results})

    def _on_finish(self, call: Call, _: Requests) -> None:
        if call["adopt"]:
            self._stores.update(self._loading)
        self._job, self._loading = iter(()), {}


def _by_table(requests: Requests) -> dict[str, list[Pair]]:
    """A request names the tables that have a gradient, even if it has none of this shard's."""
    found: dict[str, list[Pair]] = {}
    for request in requests:
        for name, ids, grads in zip(request.data, request.ids, request.rows, strict=True):
            found.setdefault(name, []).append((ids, grads))
    return found


def _summed(pairs: Sequence[Pair]) -> Pair:
    if len(pairs) == 1:
        return pairs[0]
    ids, grads = (join(pieces) for pieces in zip(*pairs, strict=True))
    return sum_by_id(ids, grads)

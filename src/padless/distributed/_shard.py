"""A shard: its stores, and its answer to each call that the trainers can make."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from padless.distributed import _files
from padless.distributed._ids import bucket_range
from padless.distributed._memory import join, recycled
from padless.distributed._spec import Spec
from padless.distributed._store import Store
from padless.distributed._wire import Message
from padless.ops.tables import make_rule

Call = dict[str, Any]
Requests = Sequence[Message]

# Saving and loading pause this often, in seconds, so that no size of table runs into the timeout.
SLICE = 0.5


class Shard:
    """The call whose "op" is `x` is answered by the method `_on_x`."""

    def __init__(self, number: int, shards: int) -> None:
        self._buckets = bucket_range(number, shards)
        self._stores: dict[str, Store] = {}
        self._loading: dict[str, Store] = {}
        self._job: Iterator[Any] = iter(())

    def answer(self, call: Call, requests: Requests) -> list[Message]:
        """An answer for each trainer."""
        result = getattr(self, f"_on_{call['op']}")(call, requests)
        return result if isinstance(result, list) else [result or Message()] * len(requests)

    def _on_declare(self, call: Call, _: Requests) -> None:
        spec = Spec.from_fields(call["table"])
        self._stores.setdefault(spec.name, Store(spec)).spec = spec

    def _on_gather(self, _: Call, requests: Requests) -> Message:
        return Message([request.data for request in requests])

    def _on_count(self, call: Call, _: Requests) -> Message:
        store = self._stores[call["table"]]
        return Message({"rows": len(store), "steps": store.steps})

    def _on_list(self, call: Call, _: Requests) -> Message:
        return Message(ids=[self._stores[call["table"]].ids[call["start"] : call["stop"]].clone()])

    def _on_lookup(self, call: Call, requests: Requests) -> list[Message]:
        outputs: list[list[Tensor]] = [[] for _ in requests]
        for place, (name, create) in enumerate(call["tables"]):
            store, ids = self._stores[name], [request.ids[place] for request in requests]
            row_shape, dtype = store.parts[call["part"]]
            sizes = [each.shape[0] for each in ids]
            offered = requests[0].out
            out = offered[place] if offered else recycled((sum(sizes), *row_shape), dtype)
            store.read(join(ids), create, call["part"], out)
            for its_outputs, rows in zip(outputs, out.split(sizes), strict=True):
                its_outputs.append(rows)
        return [Message(rows=rows) for rows in outputs]

    def _on_write(self, call: Call, requests: Requests) -> None:
        for request in requests:
            self._stores[call["table"]].write(request.ids[0], request.rows[0])

    def _on_step(self, call: Call, requests: Requests) -> None:
        """A request names the tables that have a gradient, even if it has none of this shard's."""
        pushes: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for request in requests:
            for name, ids, grads in zip(request.data, request.ids, request.rows, strict=True):
                pushes.setdefault(name, []).append((ids, grads))
        scale = call["scale"] / len(requests)
        for name, pairs in pushes.items():
            store = self._stores[name]
            options = store.spec.options | {"lr": call["lr"][name]}
            rule = make_rule("step", store.spec.optimizer, **options)
            ids, grads = (join(pieces) for pieces in zip(*pairs, strict=True))
            store.update(rule, ids, grads, len(pairs) == 1, scale)

    def _on_save(self, call: Call, _: Requests) -> None:
        folder, stores = Path(call["folder"]), [self._stores[name] for name in call["tables"]]
        self._job = _files.write_stores(folder, stores, self._buckets)

    def _on_load(self, call: Call, requests: Requests) -> None:
        folder, tables = Path(call["folder"]), requests[0].data
        self._loading = {}
        self._job = _files.read_stores(folder, tables, self._buckets, self._loading)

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

"""`group` on a log of events in random order, beside polars's sort and group."""

import importlib.util
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

import padless
from padless.bench._harness import Call, Row, Settings, race

LOGS = {"million": 10**6, "ten million": 10**7}


def run(settings: Settings) -> Iterator[Row]:
    for name, events in LOGS.items():
        if not settings.workloads or name in settings.workloads:
            yield _row(name, events, settings)


def _row(name: str, events: int, settings: Settings) -> Row:
    draw = np.random.default_rng(0).integers
    microseconds = draw(1_700_000_000 * 10**6, 1_730_000_000 * 10**6, events)
    log = pa.table(
        {
            "user": draw(events // 20, size=events),
            "item": draw(10**6, size=events),
            "time": microseconds.astype("datetime64[us]"),
        }
    )
    calls: dict[str, Call] = {"padless": lambda: padless.group(log, "user", "time")}
    if importlib.util.find_spec("polars") is None:
        return Row(
            "group",
            f"{name} events",
            race(calls, settings),
            None,
            {"polars": "skipped: not installed"},
        )
    import polars as pl

    frame = pl.DataFrame(log)

    def theirs() -> pl.DataFrame:
        ordered = frame.sort("user", "time", maintain_order=True)
        return ordered.group_by("user", maintain_order=True).agg(pl.all())

    items = padless.group(log, "user", "time")["item"].values.numpy()
    if not np.array_equal(items, theirs()["item"].explode().to_numpy()):
        raise RuntimeError("group: padless differs from polars.")
    return Row("group", f"{name} events", race(calls | {"polars": theirs}, settings))

"""Whole training steps on sparse tables (lookup, backward and update) beside torch and FBGEMM."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from padless import embedding, optim
from padless.bench._bags import Lookups
from padless.bench._harness import Call, Row, Settings, check_agreement, race
from padless.bench._memory import peak_megabytes
from padless.bench._workloads import BAGS, Bags

LR = 0.01
OPTIMIZERS = ("SGD", "Adagrad")
GROWTH = 10


def run(settings: Settings) -> Iterator[Row]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch's Adagrad
        for workload in settings.chosen(BAGS):
            lookups = Lookups.of(workload, settings)
            for name in OPTIMIZERS:
                yield from _rows(workload, lookups, name, settings)
            if workload.tables == 1:
                yield _with_target(workload, lookups, settings)
            del lookups
            if workload.name == "history":
                yield from _growth(workload, settings)


def _rows(workload: Bags, lookups: Lookups, name: str, settings: Settings) -> Iterator[Row]:
    upstream = torch.randn_like(lookups.in_padless())
    steps: dict[str, Callable[..., Call]] = {
        "in backward": functools.partial(_padless_step, in_backward=True),
        "default": functools.partial(_padless_step, in_backward=False),
        "torch": _torch_step,
    }
    _check(workload, lookups, name, upstream, steps)
    calls = {label: step(lookups, name, upstream) for label, step in steps.items()}
    if settings.device.type == "cpu" and settings.dtype == torch.float32 and _has_fbgemm():
        calls["FBGEMM"] = _fbgemm_step(lookups, name, upstream)
    ms = race(calls, settings)
    ours = {label: ms.pop(label) for label in ("in backward", "default")}
    for label, time in ours.items():
        title = f"{name} step" + (", step_in_backward" if label == "in backward" else "")
        notes = {"vs torch": f"{ms['torch'] / time:.1f}x"}
        yield Row(title, workload.name, {"padless": time} | ms, notes=notes)


def _check(
    workload: Bags, lookups: Lookups, name: str, upstream: Tensor, steps: dict[str, Any]
) -> None:
    """From equal tables, each contender's step must change the pooled rows equally."""
    used = [ids.values.unique() for ids in lookups.ids]
    saved = [table[rows] for table, rows in zip(lookups.tables, used, strict=True)]
    results = {}
    for label, step in steps.items():
        step(lookups, name, upstream)()
        parts = list(zip(lookups.tables, used, saved, strict=True))
        results[label] = torch.cat([table[rows] for table, rows, _ in parts])
        for table, rows, values in parts:
            table[rows] = values
    for label in ("in backward", "default"):
        check_agreement(f"{workload.name}, {name}, {label}", results[label], results["torch"])


def _with_target(workload: Bags, lookups: Lookups, settings: Settings) -> Row:
    """An Adagrad step in which the table is looked up again, for one id a bag."""
    target = lookups.ids[0].values[: len(workload.lengths)]
    upstream = torch.randn_like(lookups.in_padless())

    def step(library: Any, **options: Any) -> Call:
        own = lookups.trainable()
        pooled = own.in_padless if library is optim else own.in_torch
        look_up = embedding if library is optim else torch.nn.functional.embedding
        optimizer = library.Adagrad(own.tables, lr=LR, **options, **_options("Adagrad", upstream))
        return _step(
            lambda: pooled() + look_up(target, own.tables[0], sparse=True), optimizer, upstream
        )

    calls = {
        "padless": step(optim, step_in_backward=True),
        "torch": step(torch.optim),
        "ordinary step": step(optim),
        "no target": _padless_step(lookups, "Adagrad", upstream, True),
    }
    ms = race(calls, settings)
    notes = {label: f"{ms.pop(label):.3g}" for label in ("ordinary step", "no target")}
    return Row("Adagrad step with a target, step_in_backward", workload.name, ms, notes=notes)


def _growth(workload: Bags, settings: Settings) -> Iterator[Row]:
    for name, in_backward in (("step_in_backward", True), ("default", False)):
        steps = {
            size: functools.partial(_spread_step, workload, factor, in_backward, settings)
            for size, factor in (("padless", 1), ("larger", GROWTH))
        }
        memory = " / ".join(peak_megabytes(step, settings.device) for step in steps.values())
        ms = race({size: step() for size, step in steps.items()}, settings)
        larger = ms.pop("larger")
        notes = {
            f"{GROWTH}x the rows": f"{larger:.3g}",
            "ratio": f"{larger / ms['padless']:.2f}",
            "extra MB": memory,
        }
        yield Row(f"Adagrad step on {workload.name}, growth", name, ms, notes=notes)


def _spread_step(workload: Bags, factor: int, in_backward: bool, settings: Settings) -> Call:
    """An Adagrad step on the workload's ids, spread over `factor` times the rows."""
    lookups = Lookups.of(workload, settings, spread=factor)
    upstream = lookups.tables[0].new_ones(len(workload.lengths), workload.dim)
    return _padless_step(lookups, "Adagrad", upstream, in_backward)


def _padless_step(lookups: Lookups, name: str, upstream: Tensor, in_backward: bool) -> Call:
    lookups = lookups.trainable()
    options = {"step_in_backward": in_backward, **_options(name, upstream)}
    optimizer = getattr(optim, name)(lookups.tables, lr=LR, **options)
    return _step(lookups.in_padless, optimizer, upstream)


def _torch_step(lookups: Lookups, name: str, upstream: Tensor) -> Call:
    lookups = lookups.trainable()
    optimizer = getattr(torch.optim, name)(lookups.tables, lr=LR, **_options(name, upstream))
    return _step(lookups.in_torch, optimizer, upstream)


def _options(name: str, upstream: Tensor) -> dict[str, float]:
    """torch's Adagrad works in the table's dtype. In float16 its own `eps` is 0, and gives NaN."""
    return {"eps": 1e-3} if name == "Adagrad" and upstream.dtype == torch.float16 else {}


def _step(
    forward: Callable[[], Tensor], optimizer: torch.optim.Optimizer, upstream: Tensor
) -> Call:
    def step() -> None:
        optimizer.zero_grad()
        forward().backward(upstream)
        optimizer.step()

    return step


@functools.cache
def _has_fbgemm() -> bool:
    try:
        import fbgemm_gpu  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:  # each release needs its own torch
        print(f"FBGEMM is left out: {error}. It comes with padless[bench].")
        return False
    return True


def _fbgemm_step(lookups: Lookups, name: str, upstream: Tensor) -> Call:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, *place) for table in lookups.tables],
        optimizer=getattr(fbgemm.OptimType, f"EXACT_{name.upper()}"),
        learning_rate=LR,
    )
    for theirs, table in zip(module.split_embedding_weights(), lookups.tables, strict=True):
        theirs.copy_(table)
    ids = torch.cat([each.values for each in lookups.ids])
    lengths = torch.cat([each.lengths for each in lookups.ids])
    offsets = torch.constant_pad_nd(lengths.cumsum(0), (1, 0))
    check_agreement("FBGEMM", lookups.in_padless(), module(ids, offsets))
    return lambda: module(ids, offsets).backward(upstream)

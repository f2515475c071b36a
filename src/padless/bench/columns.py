"""DenseFeatures, forward, beside TensorFlow's if tensorflow and tf-keras are installed."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from padless import columns
from padless.bench import _columns_peer
from padless.bench._harness import Call, Row, Settings, check_agreement, race


class Workload(NamedTuple):
    name: str
    rows: int
    numbers: int
    strings: int  # each is hashed and embedded; nearly all their values are distinct
    characters: int
    buckets: int
    dimension: int


WORKLOADS = [
    Workload("ads", 4096, 13, 26, 8, 100_000, 16),
    Workload("request", 32, 13, 26, 8, 10_000, 16),
    Workload("links", 16384, 2, 4, 80, 100_000, 64),
]


def run(settings: Settings) -> Iterator[Row]:
    for workload in settings.chosen(WORKLOADS):
        yield from _rows(workload, settings)


def _rows(workload: Workload, settings: Settings) -> list[Row]:
    arrays, layer = _build(workload)
    frame = pa.table(arrays)
    with ExitStack() as stack, torch.no_grad():
        reason = _why_no_peer(settings)
        peers = {} if reason else _start_peer(stack, arrays, layer, layer(frame))
        layer.to(settings.device, settings.dtype)
        encoded = {key: value.to(settings.device) for key, value in layer.encode(frame).items()}
        calls = {"from Arrow": lambda: layer(frame), "encoded": lambda: layer(encoded)}
        ms = race({**calls, **peers}, settings)
    notes = {"TensorFlow": f"skipped: {reason}"} if reason else {}
    return [
        Row(
            "DenseFeatures, forward",
            f"{workload.name}, {form}",
            {"padless": ms[form]} | {peer: ms[peer] for peer in peers},
            notes=notes,
        )
        for form in calls
    ]


def _build(workload: Workload) -> tuple[dict[str, Any], columns.DenseFeatures]:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {}
    made: list[columns.DenseColumn] = []
    for key in (f"number{place}" for place in range(workload.numbers)):
        arrays[key] = random.standard_normal(workload.rows, dtype=np.float32)
        made.append(columns.numeric_column(key))
    for key in (f"string{place}" for place in range(workload.strings)):
        letters = random.integers(97, 123, (workload.rows, workload.characters), dtype=np.uint8)
        arrays[key] = letters.view(f"S{workload.characters}")[:, 0].astype(str)
        ids = columns.categorical_column_with_hash_bucket(key, workload.buckets)
        made.append(columns.embedding_column(ids, workload.dimension))
    return arrays, columns.DenseFeatures(made)


def _why_no_peer(settings: Settings) -> str | None:
    if settings.device.type != "cpu" or settings.dtype != torch.float32:
        return "compared in float32 on the CPU only"
    absent = [name for name in ("tensorflow", "tf_keras") if not importlib.util.find_spec(name)]
    return f"{' and '.join(absent)} not installed" if absent else None


def _start_peer(
    stack: ExitStack, arrays: dict[str, Any], layer: columns.DenseFeatures, ours: torch.Tensor
) -> dict[str, Call]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    tables: dict[str, Any] = {
        f"{column.categorical_column.name}_table": (
            layer.state.get_variable(column, "embedding_weights").numpy()
        )
        for column in layer.columns
        if isinstance(column, columns.EmbeddingColumn)
    }
    np.savez(folder / "inputs.npz", **arrays, **tables)
    # Run by its path, the peer imports neither padless nor torch.
    start = f"import runpy; runpy.run_path({_columns_peer.__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", start, str(folder), str(torch.get_num_threads())]
    log, pipe = stack.enter_context((folder / "log").open("w")), subprocess.PIPE
    peer: Any = stack.enter_context(
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, bufsize=1)
    )

    def wait() -> None:
        if not peer.stdout.readline():
            raise RuntimeError(f"TensorFlow failed:\n{(folder / 'log').read_text()[-2000:]}")

    def call(mode: str) -> None:
        print(mode, file=peer.stdin)
        wait()

    wait()
    check_agreement("DenseFeatures", ours, torch.from_numpy(np.load(folder / "result.npy")))
    return {"TF eager": lambda: call("eager"), "tf.function": lambda: call("function")}

"""`block_lstmv2` and its gradient op beside TensorFlow's, on the CPU.

The op has one length for the whole batch, so both sides run each workload padded.
"""

import importlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from padless.bench._harness import Call, Row, Settings, check_agreement, race
from padless.bench._workloads import SEQUENCES, Sequences
from padless.compat.tensorflow import raw_ops


def run(settings: Settings) -> Iterator[Row]:
    for workload in settings.chosen(SEQUENCES):
        inputs, upstream = _arguments(workload, settings)
        calls: dict[str, Any] = {"padless": _step(raw_ops, inputs, upstream)}
        notes = {}
        if settings.device.type != "cpu" or settings.dtype != torch.float32:
            notes["TensorFlow"] = "skipped: timed in float32 on the CPU only"
        elif importlib.util.find_spec("tensorflow") is None:
            notes["TensorFlow"] = "skipped: not installed"
        else:
            calls["TensorFlow"] = _tensorflow_step(inputs, upstream)
            ours, theirs = (call() for call in calls.values())
            for name in ("x_grad", "w_grad"):
                expected = torch.from_numpy(getattr(theirs, name).numpy())
                check_agreement(f"{workload.name} {name}", getattr(ours, name), expected)
        yield Row(
            "block_lstmv2 and its gradient op", workload.name, race(calls, settings), None, notes
        )


def _arguments(workload: Sequences, settings: Settings) -> tuple[dict[str, Any], dict[str, Tensor]]:
    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device=settings.device, dtype=settings.dtype)

    steps, batch, hidden = int(workload.lengths.max()), len(workload.lengths), workload.hidden
    inputs = {
        "seq_len_max": torch.tensor(steps),
        "x": draw(steps, batch, workload.inputs),
        "w": draw(workload.inputs + hidden, 4 * hidden) * 0.5 / hidden**0.5,
        "b": draw(4 * hidden),
        **{name: draw(batch, hidden) for name in ("cs_prev", "h_prev")},
        **{name: draw(hidden) for name in ("wci", "wcf", "wco")},
    }
    return inputs, {name: draw(steps, batch, hidden) for name in ("cs_grad", "h_grad")}


def _step(ops: Any, inputs: Mapping[str, Any], upstream: Mapping[str, Any]) -> Call:
    def step() -> Any:
        outputs = ops.BlockLSTMV2(**inputs)._asdict()
        return ops.BlockLSTMGradV2(**inputs, **outputs, **upstream, use_peephole=False)

    return step


def _tensorflow_step(*arguments: Mapping[str, Tensor]) -> Call:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    tf = importlib.import_module("tensorflow")
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())
    inputs, upstream = ({k: tf.constant(v.numpy()) for k, v in each.items()} for each in arguments)
    # Passed as arguments, because TensorFlow would fold a graph of constants into its result.
    graph = tf.function(lambda *given: _step(tf.raw_ops, *given)())
    return lambda: graph(inputs, upstream)

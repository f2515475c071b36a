"""Elman's cell, with a tanh or a ReLU. It has no kernel of its own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from padless.ops.recurrent._layer import Layer, Weights
from padless.ops.recurrent.cells._cell import Cell, OnnxOperator, Step, TorchKernels


def _step(
    activate: Callable[[Tensor], Tensor],
    x: Tensor,
    seen: Tensor,
    h: Tensor,
    w: Weights,
    layer: Layer,
) -> Step:
    h = activate(x + linear(seen, w.hidden, w.hidden_bias))
    return h, h, (h,)


RNN_TANH, RNN_RELU = (
    Cell(
        name=f"rnn_{name}",
        op="RNN",
        gates=1,
        saved_gates=1,
        has_c=False,
        step=partial(_step, getattr(torch, name)),
        torch=TorchKernels(getattr(torch, f"rnn_{name}"), onednn=False),
        onnx=OnnxOperator("RNN", gate_order=(0,), activation=name.title()),
        has_kernel=False,
    )
    for name in ("tanh", "relu")
)

"""The GRU, with its reset gate after the recurrent product, as in torch, or before it.

Its gates are r, z and n. With the reset after, `W_hn h + b_hn` is saved as a fourth.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from padless.ops.recurrent._layer import Layer, Weights
from padless.ops.recurrent.cells._cell import Cell, Derivative, OnnxOperator, Step, TorchKernels


def _reset_after(x: Tensor, seen: Tensor, h: Tensor, w: Weights, layer: Layer) -> Step:
    x_r, x_z, x_n = x.chunk(3, dim=1)
    h_r, h_z, h_n = linear(seen, w.hidden, w.hidden_bias).chunk(3, dim=1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    h = torch.lerp(n, h, z)
    return h, h, (r, z, n, h_n)


def _reset_before(x: Tensor, seen: Tensor, h: Tensor, w: Weights, layer: Layer) -> Step:
    sizes = [2 * h.shape[1], h.shape[1]]
    x_rz, x_n = (x if w.hidden_bias is None else x + w.hidden_bias).split(sizes, dim=1)
    w_rz, w_n = w.hidden.split(sizes)
    r, z = (x_rz + linear(seen, w_rz)).sigmoid().chunk(2, dim=1)
    n = (x_n + linear(r * seen, w_n)).tanh()
    h = torch.lerp(n, h, z)
    return h, h, (r, z, n)


def _reset_before_backward(
    w: Weights, gates: Tensor, before: Tensor, h: Tensor, h_grad: Tensor, unused: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    r, z, n = gates.chunk(3, dim=1)
    w_r, w_z, w_n = w.hidden.chunk(3)
    n_grad = h_grad * (1 - z) * (1 - n.square())
    z_grad = h_grad * (before - n) * z * (1 - z)
    reset_grad = n_grad @ w_n
    r_grad = reset_grad * before * r * (1 - r)
    h_grad = h_grad * z + reset_grad * r + r_grad @ w_r + z_grad @ w_z
    return torch.cat([r_grad, z_grad, n_grad], dim=1), h_grad, unused


def _reset_before_inputs(h0: Tensor, before: Tensor, h: Tensor, gates: Tensor) -> list[Tensor]:
    return [before, before, gates.chunk(3, dim=2)[0] * before]


GRU = Cell(
    name="gru",
    op="GRU",
    gates=3,
    saved_gates=4,
    has_c=False,
    step=_reset_after,
    torch=TorchKernels(torch.gru, onednn=False),
    onnx=OnnxOperator("GRU", gate_order=(1, 0, 2), attributes={"linear_before_reset": 1}),
)

GRU_RESET_BEFORE = Cell(
    name="gru_reset_before",
    op="GRU",
    gates=3,
    saved_gates=3,
    has_c=False,
    step=_reset_before,
    onnx=OnnxOperator("GRU", gate_order=(1, 0, 2), attributes={"linear_before_reset": 0}),
    derivative=Derivative(_reset_before_backward, _reset_before_inputs),
)

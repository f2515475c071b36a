"""The LSTM. Its gates are i, f, g and o, and all four are saved."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from padless.ops.recurrent._layer import Layer, Weights
from padless.ops.recurrent.cells._cell import Cell, Derivative, OnnxOperator, Step, TorchKernels


def _step(x: Tensor, seen: Tensor, c: Tensor, w: Weights, layer: Layer) -> Step:
    i, f, g, o = (x + linear(seen, w.hidden, w.hidden_bias)).chunk(4, dim=1)
    if w.peephole is not None:
        i, f = i + w.peephole[0] * c, f + w.peephole[1] * c
    i, f, g = i.sigmoid(), (f + layer.forget_bias).sigmoid(), g.tanh()
    c = f * c + i * g
    if layer.cell_clip > 0:
        c = c.clamp(-layer.cell_clip, layer.cell_clip)
    o = (o if w.peephole is None else o + w.peephole[2] * c).sigmoid()
    return o * c.tanh(), c, (i, f, g, o)


def _step_backward(
    w: Weights, gates: Tensor, before: Tensor, c: Tensor, h_grad: Tensor, c_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, dim=1)
    peep_i, peep_f, peep_o = (0, 0, 0) if w.peephole is None else w.peephole.unbind()
    o_grad = h_grad * c.tanh() * o * (1 - o)
    c_grad = c_grad + h_grad * o * (1 - c.tanh().square()) + o_grad * peep_o
    i_grad, f_grad = c_grad * g * i * (1 - i), c_grad * before * f * (1 - f)
    z_grad = torch.cat([i_grad, f_grad, c_grad * i * (1 - g.square()), o_grad], dim=1)
    return z_grad, z_grad @ w.hidden, c_grad * f + i_grad * peep_i + f_grad * peep_f


def _product_inputs(h0: Tensor, before: Tensor, c: Tensor, gates: Tensor) -> list[Tensor]:
    return [torch.cat([h0, gates.chunk(4, dim=2)[3] * c.tanh()])[:-1]] * 4


def _peephole_terms(grads: list[Tensor], before: Tensor, c: Tensor) -> list[Tensor]:
    return [grads[0] * before, grads[1] * before, grads[3] * c]


LSTM = Cell(
    name="lstm",
    op="LSTM",
    gates=4,
    saved_gates=4,
    has_c=True,
    step=_step,
    forget_gate=1,
    torch=TorchKernels(torch.lstm, onednn=True, hold=(-1, 1, 0, 0)),
    onnx=OnnxOperator("LSTM", gate_order=(0, 3, 1, 2), peephole_order=(0, 2, 1)),
    derivative=Derivative(_step_backward, _product_inputs, _peephole_terms),
)

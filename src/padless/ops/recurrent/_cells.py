"""One step of each cell, in plain PyTorch.

Each takes `x`, which is already `W_ih x + b_ih`, the state, and `seen`, the state as the recurrent
product sees it after dropout. It returns the new `h`, the new kept state, and the gates.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from padless.ops.recurrent._layer import Layer, Weights

Step = tuple[Tensor, Tensor, tuple[Tensor, ...]]


def lstm(x: Tensor, seen: Tensor, c: Tensor, w: Weights, layer: Layer) -> Step:
    i, f, g, o = (x + linear(seen, w.hidden, w.hidden_bias)).chunk(4, dim=1)
    if w.peephole is not None:
        i, f = i + w.peephole[0] * c, f + w.peephole[1] * c
    i, f, g = i.sigmoid(), (f + layer.forget_bias).sigmoid(), g.tanh()
    c = f * c + i * g
    if layer.cell_clip > 0:
        c = c.clamp(-layer.cell_clip, layer.cell_clip)
    o = (o if w.peephole is None else o + w.peephole[2] * c).sigmoid()
    return o * c.tanh(), c, (i, f, g, o)


def gru(x: Tensor, seen: Tensor, h: Tensor, w: Weights, layer: Layer) -> Step:
    x_r, x_z, x_n = x.chunk(3, dim=1)
    h_r, h_z, h_n = linear(seen, w.hidden, w.hidden_bias).chunk(3, dim=1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    h = torch.lerp(n, h, z)
    return h, h, (r, z, n, h_n)


def gru_reset_before(x: Tensor, seen: Tensor, h: Tensor, w: Weights, layer: Layer) -> Step:
    sizes = [2 * h.shape[1], h.shape[1]]
    x_rz, x_n = (x if w.hidden_bias is None else x + w.hidden_bias).split(sizes, dim=1)
    w_rz, w_n = w.hidden.split(sizes)
    r, z = (x_rz + linear(seen, w_rz)).sigmoid().chunk(2, dim=1)
    n = (x_n + linear(r * seen, w_n)).tanh()
    h = torch.lerp(n, h, z)
    return h, h, (r, z, n)


STEPS = {"lstm": lstm, "gru": gru, "gru_reset_before": gru_reset_before}

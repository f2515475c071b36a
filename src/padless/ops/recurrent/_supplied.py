"""The definition of `layer_gradients`, in plain PyTorch.

Autograd cannot stand in for it: the gates come from the caller, who does not say which clip or
forget bias made them.
"""

import torch
from torch import Tensor

from padless.ops.recurrent._layer import Gradients, Layer, Weights


def backward(
    layer: Layer,
    states: Tensor,
    gates: Tensor,
    output_grad: Tensor,
    states_grad: Tensor | None,
    of_x: bool,
    of_weights: bool,
    of_gates: bool,
) -> Gradients:
    assert layer.h0 is not None
    w, hidden, lstm = layer.weights_of(0), layer.hidden, layer.c0 is not None
    before = torch.cat([layer.h0 if layer.c0 is None else layer.c0, states])[:-1]
    h_grad, c_grad = torch.zeros_like(layer.h0[0]), torch.zeros_like(layer.h0[0])
    z_grad = torch.empty_like(gates)
    for t in reversed(range(gates.shape[0])):
        h_grad = h_grad + output_grad[t]
        if lstm:
            c_grad = c_grad if states_grad is None else c_grad + states_grad[t]
            z_grad[t], h_grad, c_grad = _lstm(w, gates[t], before[t], states[t], h_grad, c_grad)
        else:
            z_grad[t], h_grad = _gru(w, gates[t], before[t], h_grad)

    weights = None
    if of_weights:
        if lstm:
            seen = [torch.cat([layer.h0, gates[..., 3 * hidden :] * states.tanh()])[:-1]] * 4
        else:
            seen = [before, before, gates[..., :hidden] * before]
        parts, bias = z_grad.split(hidden, dim=2), z_grad.sum((0, 1))
        recurrent = torch.cat([_outer(z, h) for z, h in zip(parts, seen, strict=True)])
        weights = [_outer(z_grad, layer.x), recurrent, bias, bias.clone()]
        if w.peephole is not None:
            terms = torch.stack([parts[0] * before, parts[1] * before, parts[3] * states])
            weights.append(terms.sum((1, 2)))
    x_grad = z_grad @ w.input if of_x else None
    c0_grad = c_grad[None] if lstm else None
    return Gradients(x_grad, weights, h_grad[None], c0_grad, z_grad if of_gates else None)


def _lstm(
    w: Weights, gates: Tensor, before: Tensor, c: Tensor, h_grad: Tensor, c_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of one step's pre-activations, and of the `h` and `c` before it."""
    i, f, g, o = gates.chunk(4, dim=1)
    peep_i, peep_f, peep_o = (0, 0, 0) if w.peephole is None else w.peephole.unbind()
    o_grad = h_grad * c.tanh() * o * (1 - o)
    c_grad = c_grad + h_grad * o * (1 - c.tanh().square()) + o_grad * peep_o
    i_grad, f_grad = c_grad * g * i * (1 - i), c_grad * before * f * (1 - f)
    z_grad = torch.cat([i_grad, f_grad, c_grad * i * (1 - g.square()), o_grad], dim=1)
    return z_grad, z_grad @ w.hidden, c_grad * f + i_grad * peep_i + f_grad * peep_f


def _gru(w: Weights, gates: Tensor, before: Tensor, h_grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of one step's pre-activations, and of the `h` before it."""
    r, z, n = gates.chunk(3, dim=1)
    w_r, w_z, w_n = w.hidden.chunk(3)
    n_grad = h_grad * (1 - z) * (1 - n.square())
    z_grad = h_grad * (before - n) * z * (1 - z)
    reset_grad = n_grad @ w_n
    r_grad = reset_grad * before * r * (1 - r)
    h_grad = h_grad * z + reset_grad * r + r_grad @ w_r + z_grad @ w_z
    return torch.cat([r_grad, z_grad, n_grad], dim=1), h_grad


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left.flatten(0, 1).T @ right.flatten(0, 1)

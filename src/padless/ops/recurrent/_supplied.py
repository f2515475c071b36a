"""The definition of `layer_gradients`, in plain PyTorch.

Autograd cannot stand in for it: the gates come from the caller, who does not say which clip or
forget bias made them.
"""

import torch
from torch import Tensor

from padless.ops.recurrent._layer import Gradients, Layer, Upstream, Weights
from padless.ops.recurrent.cells import CELLS


def backward(layer: Layer, given: Upstream) -> Gradients:
    cell, (w,), h0 = CELLS[layer.cell], layer.weights, layer.h0
    states, gates, derivative = given.states, given.gates, cell.derivative
    assert states is not None and gates is not None and given.output_grad is not None
    assert h0 is not None and derivative is not None
    before = torch.cat([h0 if layer.c0 is None else layer.c0, states])[:-1]
    h_grad, c_grad = torch.zeros_like(h0[0]), torch.zeros_like(h0[0])
    z_grad = torch.empty_like(gates)
    for t in reversed(range(gates.shape[0])):
        c_grad = c_grad if given.states_grad is None else c_grad + given.states_grad[t]
        z_grad[t], h_grad, c_grad = derivative.step(
            w, gates[t], before[t], states[t], h_grad + given.output_grad[t], c_grad
        )

    weights = []
    if given.of_weights:
        parts, bias, peephole = z_grad.split(layer.hidden, dim=2), z_grad.sum((0, 1)), None
        seen = derivative.product_inputs(h0, before, states, gates)
        recurrent = torch.cat([_outer(z, h) for z, h in zip(parts, seen, strict=True)])
        if w.peephole is not None and derivative.peephole_terms is not None:
            peephole = torch.stack(derivative.peephole_terms(parts, before, states)).sum((1, 2))
        weights = [
            Weights(_outer(z_grad, layer.x), recurrent, bias, bias.clone(), peephole=peephole)
        ]
    return Gradients(
        x=z_grad @ w.input if given.of_x else None,
        weights=weights,
        h0=h_grad[None],
        c0=c_grad[None] if cell.has_c else None,
        gates=z_grad if given.of_gates else None,
    )


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left.flatten(0, 1).T @ right.flatten(0, 1)

"""A short way to the CPU kernels, for inference on float32 tensors and Ragged batches.

One step at batch 1 is a few microseconds of arithmetic, and the general route spends 20 on checks
and dispatch. Here the kernel's own checks do the work. Whatever is unusual or wrong gives None, and
the general route then runs it or says what is wrong.
"""

from typing import Any

import torch
from torch import Tensor

from padless._backend import native
from padless.ops._dispatch import plain_cpu_inference
from padless.ragged import Ragged

# A weight that is computed, a tensor that the kernel does not take, or a state that is not one.
_UNUSUAL = (KeyError, TypeError, ValueError, AttributeError)


def serve_layers(module: Any, input: Any, hx: Any) -> tuple[Any, Tensor, Any, None] | None:
    ragged = type(input) is Ragged
    x = input._values if ragged else input
    if not _suits(module, x, 2 if ragged else 3) or module.proj_size:
        return None
    if module.training and (module.dropout or module.recurrent_dropout):
        return None
    *steps, _ = x.shape
    offsets = input._offsets if ragged else None
    if offsets is not None:
        layout, batch = "ragged", offsets.shape[0] - 1
    elif module.batch_first:
        layout, batch = "batch_first", steps[0]
    else:
        layout, batch = "time_major", steps[1]
    names, layers, hidden = module._flat_weights_names, module.num_layers, module.hidden_size
    directions, parameters = 2 if module.bidirectional else 1, module._parameters
    cell = "lstm" if module.mode == "LSTM" else "gru" if module.reset_after else "gru_reset_before"
    settings = (layout, batch, -1, cell, directions, module.cell_clip or 0, module.forget_bias)
    run, threads = native().recurrent_forward, torch.get_num_threads()
    try:
        weights = [parameters[name] for name in names]
        h0, c0, h, c = _states(cell, hx, (layers * directions, batch, hidden))
        count, states = len(weights) // layers, [(h0, c0, h, c)]
        if layers > 1:
            parts = ([None] * layers if s is None else s.chunk(layers) for s in states[0])
            states = list(zip(*parts, strict=True))
        for depth, (first_h, first_c, last_h, last_c) in enumerate(states):
            own = weights[depth * count : (depth + 1) * count]
            output = x.new_empty(*steps, directions * hidden)
            layer = (x, own, first_h, first_c, offsets, None, None, *settings)
            run(layer, (output, last_h, last_c, None, None), threads)
            x = output
    except _UNUSUAL:
        return None
    if offsets is not None:
        x = Ragged._trusted(x, offsets, input._known_longest)
    return x, h, c, None


def serve_cell(module: Any, cell: str, x: Any, hx: Any) -> tuple[Tensor, Any] | None:
    if not _suits(module, x, 2):
        return None
    batch, parameters = x.shape[0], module._parameters
    settings = ("time_major", batch, 1, cell, 1, module.cell_clip or 0, module.forget_bias)
    try:
        weights = [parameters["weight_ih"], parameters["weight_hh"]]
        if module.bias:
            weights += (parameters["bias_ih"], parameters["bias_hh"])
        h0, c0, h, c = _states(cell, hx, (batch, module.hidden_size))
        layer = (x[None], weights, h0, c0, None, None, None, *settings)
        # The one step's output is the final h.
        native().recurrent_forward(layer, (h, h, c, None, None), torch.get_num_threads())
    except _UNUSUAL:
        return None
    return h, c


def _suits(module: Any, x: Any, dimensions: int) -> bool:
    return (
        plain_cpu_inference()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype is torch.float32
        and x.dim() == dimensions
        and x.shape[-1] == module.input_size  # the kernel cannot tell if there are no tokens
        and not module.peephole
    )


def _states(cell: str, hx: Any, shape: tuple[int, ...]) -> tuple[Any, Any, Any, Any]:
    """The initial h and c, and room for the final ones."""
    if hx is None:
        h = torch.empty(shape, dtype=torch.float32, device="cpu")
        return None, None, h, torch.empty_like(h) if cell == "lstm" else None
    if cell != "lstm":
        if hx.shape != shape:
            raise ValueError
        return hx, None, torch.empty_like(hx), None
    h0, c0 = hx
    if type(hx) is Tensor or h0.shape != shape or c0.shape != shape:
        raise ValueError
    return h0, c0, torch.empty_like(h0), torch.empty_like(c0)

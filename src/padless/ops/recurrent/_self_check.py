"""A comparison of the GPU kernels with the reference, the first time that a shape is used.

The trial batch has the layer's own sizes, layout and options, so it compiles the same kernels that
the real call is about to, and nothing more.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from padless import _torch as torch_names
from padless._backend import warn_once
from padless._core.define import needs_grad
from padless._core.dtypes import result_dtype, without_autocast
from padless.ops import segments
from padless.ops.recurrent import _reference
from padless.ops.recurrent._buffers import map_floats, map_weights
from padless.ops.recurrent._layer import Layer, Upstream
from padless.ops.recurrent.cells import CELLS

_LENGTHS = (5, 3, 1)
# Of the norm. Rounding to bfloat16 stays well within it, and a wrong index or a race does not.
_TOLERANCE = 0.05

_passed: set[tuple[Any, ...]] = set()
_failed: set[tuple[Any, ...]] = set()


def has_failed(layer: Layer) -> bool:
    return bool(_failed) and _shape(layer) in _failed


def passes(layer: Layer, triton: ModuleType) -> bool:
    shape = _shape(layer)
    training = layer.for_backward or needs_grad(layer.x, layer.h0, layer.c0, *layer.weights[0])
    if shape in _failed:
        return False
    # A dispatch mode would see the trial, so under one it is made inside the registered op.
    if (shape, training) in _passed or torch_names.dispatch_modes():
        return True
    if (problem := _compare(_trial(layer, training), triton)) is None:
        _passed.add((shape, training))
        return True
    _failed.add(shape)
    warn_once(
        f"padless is using its torch back end for a {CELLS[layer.cell].op} of {layer.hidden} units "
        f"in {result_dtype(layer.x)}: the Triton kernels {problem}."
    )
    return False


def _shape(layer: Layer) -> tuple[Any, ...]:
    """All that the kernels are compiled for."""
    x, w = layer.x, layer.weights[0]
    optional = (
        layer.index,
        layer.h0,
        layer.c0,
        layer.resets,
        layer.masks,
        w.input_bias,
        w.peephole,
    )
    sizes = (x.shape[-1], layer.hidden, len(layer.weights), layer.keep)
    precision = torch_names.rnn_precision()
    kind = (x.get_device(), result_dtype(x), precision, layer.cell, layer.layout)
    return (*kind, *sizes, *[tensor is None for tensor in optional])


def _trial(layer: Layer, training: bool) -> Layer:
    generator, device = torch.Generator().manual_seed(0), layer.x.device
    dtype, inputs = result_dtype(layer.x), layer.x.shape[-1]

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") * scale).to(device, dtype)

    lengths = torch.tensor(_LENGTHS, device="cpu")
    batch, longest, total = len(_LENGTHS), max(_LENGTHS), sum(_LENGTHS)
    rows, index = {
        "ragged": ((total,), segments.running_sum(lengths).to(device)),
        "packed": ((total,), segments.count_above(lengths)),
        "time_major": ((longest, batch), lengths.to(device)),
        "batch_first": ((batch, longest), lengths.to(device)),
    }[layer.layout]
    state, scale = (layer.directions, batch, layer.hidden), max(inputs, layer.hidden) ** -0.5
    with torch.inference_mode(False):
        return layer._replace(
            x=random(*rows, inputs),
            weights=map_weights(lambda weight: random(*weight.shape, scale=scale), layer.weights),
            batch=batch,
            index=None if layer.index is None else index.clone(),
            h0=None if layer.h0 is None else random(*state),
            c0=None if layer.c0 is None else random(*state),
            resets=None if layer.resets is None else random(*rows) > 1,
            masks=None if layer.masks is None else random(*state),
            cell_clip=0.0,  # rounding can put a cell on the clip's other side
            recompute=False,
            for_backward=training,
        )


def _compare(trial: Layer, triton: ModuleType) -> str | None:
    """What is wrong with the kernels, if anything."""
    # Hooks such as those of activation checkpointing must not count the trial's saved tensors.
    no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), no_hooks, without_autocast(trial.x):
        exact = map_floats(lambda t: t.detach().float().requires_grad_(), trial)
        result = _reference.forward(exact._replace(for_backward=False))
        expected, upstream = [result.output, result.h], result.output.detach().to(trial.x.dtype)
        if trial.for_backward:
            leaves = [exact.x, *[each for w in exact.weights for each in w if each is not None]]
            expected += torch.autograd.grad(result.output, leaves, upstream.float())
    try:
        with torch.no_grad():
            ours = triton.forward(trial)
            found = [ours.output, ours.h]
            if trial.for_backward:
                given = Upstream(ours.states, ours.gates, upstream, of_x=True, of_weights=True)
                grads = triton.backward(trial, given)
                found += [grads.x, *[each for w in grads.weights for each in w if each is not None]]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher raise errors of many types
        return f"failed ({type(error).__name__}: {str(error)[-300:]})"
    for actual, right in zip(found, expected, strict=True):
        error_size = float((actual.float() - right.detach()).norm() / right.detach().norm())
        if not error_size <= _TOLERANCE:
            return f"differ from the reference on a trial batch, by {error_size:.1e} of the norm"
    return None

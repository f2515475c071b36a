"""Random recurrent layers, and their comparison with the float64 reference."""

import torch
from support import assert_near

import padless
from padless.ops.recurrent import (
    CELLS,
    KEEP_NOTHING,
    KEEP_STATES,
    Layer,
    Weights,
    _reference,
    run_layer,
)

KERNEL_CELLS = [name for name, cell in CELLS.items() if cell.has_kernel]
LAYOUTS = ["ragged", "packed", "time_major", "batch_first"]
OPTIONS = ["bidirectional", "bias", "state", "resets", "masks", "peephole", "clip", "forget_bias"]


def make_layer(cell, lengths, inputs, hidden, layout="ragged", options=(), device="cpu"):
    """A random float64 layer with NaN in its padding. `options` names what is switched on."""
    lengths = torch.tensor(lengths, dtype=torch.int64)
    if layout == "packed":
        lengths = lengths[lengths > 0].sort(descending=True).values
    batch, longest = len(lengths), max(lengths.tolist(), default=0)
    real = torch.arange(longest + 1) < lengths[:, None]
    if layout == "ragged":
        index, real = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), real[real]
    elif layout == "packed":
        index, real = real.sum(0)[:longest], real[real]
    else:
        index, real = lengths, real if layout == "batch_first" else real.t()

    def random(*shape, scale=1.0):
        # Numbers that every dtype holds exactly, so that casting the inputs is not an error.
        values = (torch.randn(shape) * scale).bfloat16().half()
        return values.to(device, torch.float64)

    directions, rows = 2 if "bidirectional" in options else 1, CELLS[cell].gates * hidden
    lstm, state = CELLS[cell].has_c, (directions, batch, hidden)
    shapes = {"input": (rows, inputs), "hidden": (rows, hidden)}
    if "bias" in options:
        shapes["input_bias"] = shapes["hidden_bias"] = (rows,)
    if lstm and "peephole" in options:
        shapes["peephole"] = (3, hidden)
    scale = max(hidden, inputs, 4) ** -0.5
    return Layer(
        x=random(*real.shape, inputs).masked_fill(~real[..., None].to(device), float("nan")),
        weights=[
            Weights(**{name: random(*shape, scale=scale) for name, shape in shapes.items()})
            for _ in range(directions)
        ],
        h0=random(*state) if "state" in options else None,
        c0=random(*state) if "state" in options and lstm else None,
        index=index if layout == "packed" else index.to(device),
        resets=(torch.rand(real.shape) < 0.2).to(device) if "resets" in options else None,
        masks=(random(*state) > -0.5) * 1.5 if "masks" in options else None,
        layout=layout,
        batch=batch,
        hidden=hidden,
        cell=cell,
        cell_clip=0.75 if lstm and "clip" in options else 0.0,
        forget_bias=0.5 if lstm and "forget_bias" in options else 0.0,
    )


def leaves(layer, dtype, prepare=lambda tensor: tensor):
    """A copy of `layer` in `dtype`, and its differentiable tensors."""

    def leaf(tensor):
        return None if tensor is None else prepare(tensor.to(dtype)).detach().requires_grad_()

    layer = layer._replace(
        x=leaf(layer.x),
        weights=[Weights(*map(leaf, each)) for each in layer.weights],
        h0=leaf(layer.h0),
        c0=leaf(layer.c0),
        masks=None if layer.masks is None else layer.masks.to(dtype),
    )
    weights = [weight for each in layer.weights for weight in each]
    return layer, [t for t in (layer.x, layer.h0, layer.c0, *weights) if t is not None]


def check_layer(layer, dtype=torch.float32, prepare=lambda tensor: tensor, tolerance=None):
    ours, our_leaves = leaves(layer, dtype, prepare)
    theirs, their_leaves = leaves(layer, torch.float64)
    # Asking for the cells would make the torch back end take the reference's own loop.
    with_cells = CELLS[layer.cell].has_c and padless.backend(layer.x.device) != "torch"
    keep = KEEP_STATES if with_cells else KEEP_NOTHING
    actual = [part for part in run_layer(ours._replace(keep=keep)) if part is not None]
    expected = [part for part in _reference.forward(theirs._replace(keep=keep)) if part is not None]
    with torch.no_grad():
        inference = [part for part in run_layer(ours._replace(keep=keep)) if part is not None]
    for trained, inferred, exact in zip(actual, inference, expected, strict=True):
        assert trained.dtype == dtype
        assert_near(trained, exact, tolerance)
        assert_near(inferred, exact, tolerance)

    upstream = [prepare(torch.randn_like(part)) for part in actual]
    our_grads = torch.autograd.grad(actual, our_leaves, upstream)
    their_grads = torch.autograd.grad(expected, their_leaves, [g.double() for g in upstream])
    for our_grad, their_grad in zip(our_grads, their_grads, strict=True):
        assert_near(our_grad, their_grad, tolerance)

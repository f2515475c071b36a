"""What a recorded graph means, in plain PyTorch.

It gives second derivatives, for which the step itself cannot be called again: by then, what it
closes over may have changed. It also runs an exported program on any device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from padless._core.dtypes import without_autocast
from padless._core.philox import philox
from padless.ops.scan._call import Scan, Scanned
from padless.ops.scan._graph import Node, ancestors, parse
from padless.ops.scan._loop import packed_loop

# These are torch's functions of the same names.
_ELEMENTWISE = {"abs", "exp", "expm1", "log", "log1p", "erf", "sigmoid", "tanh", "sqrt", "floor"}
_ELEMENTWISE |= {"round", "sin", "cos", "pow", "atan2", "add", "sub", "mul", "div", "lt", "le"}
_ELEMENTWISE |= {"eq", "maximum", "minimum", "lerp", "detach"}


def forward(call: Scan) -> Scanned:
    graph, rows, x = parse(call.graph), call.rows, call.inputs[0]
    order, outer = ancestors([*graph.states, *graph.outputs]), x.shape[: rows.dims]

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        values: dict[Node, Tensor] = {}
        for node in order:
            if node.args:
                values[node] = _operation(node, call, *(values[arg] for arg in node.args))
            else:
                values[node] = _leaf(node, call, state, items).expand(len(items[0]), node.width)
        return [values[node] for node in graph.states], [values[node] for node in graph.outputs]

    inputs = [rows.flatten(each).unflatten(0, outer) for each in call.inputs]
    inputs.append(torch.arange(outer.numel(), device=x.device).view(outer))
    initial = [
        s.reshape(rows.batch, n.width) for s, n in zip(call.initial, graph.states, strict=True)
    ]
    with without_autocast(x):
        final, outputs = packed_loop(step, initial, inputs, rows)
    return Scanned(
        [state.view(like.shape) for state, like in zip(final, call.initial, strict=True)],
        [y.view(*outer, *shape) for y, shape in zip(outputs, graph.shapes, strict=True)],
    )


def _leaf(node: Node, call: Scan, state: list[Tensor], items: list[Tensor]) -> Tensor:
    """The last of the `items` is each token's row."""
    k, like = node.attrs[0], items[0]
    if node.op in ("state", "input"):
        return (state if node.op == "state" else items)[k]
    if node.op == "parameter":
        return call.parameters[k].reshape(-1)
    if node.op in ("number", "constant"):
        return like.new_tensor(call.numbers[k] if node.op == "number" else k)
    count = -(-node.width // 4)
    counters = (k << 44) + items[-1][:, None] * count + torch.arange(count, device=like.device)
    halves = philox(call.seed, counters).flatten(1)  # type: ignore[arg-type]
    top_bits = (halves[:, 1::2] << 8) | (halves[:, ::2] >> 8)
    return top_bits[:, : node.width].to(like.dtype) * 2**-24


def _operation(node: Node, call: Scan, *args: Tensor) -> Tensor:
    if node.op in _ELEMENTWISE:
        return getattr(torch, node.op)(*args).to(args[0].dtype)
    if node.op == "product":
        k, transposed, at = node.attrs
        flat = call.parameters[k].reshape(-1)[at : at + node.width * args[0].shape[1]]
        matrix = flat.view(node.width, -1).T if transposed else flat.view(-1, node.width)
        return sum(args[1:], args[0] @ matrix)
    if node.op == "cat":
        return torch.cat(args, 1)
    return _OTHERS[node.op](node, *args, *node.attrs).flatten(1)


def _normalize(node: Node, a: Tensor, n: int, eps: float, centered: bool) -> Tensor:
    norm = functional.layer_norm if centered else functional.rms_norm
    return norm(a.unflatten(1, (-1, n)), (n,), eps=eps)


_OTHERS: dict[str, Callable[..., Any]] = {
    "where": lambda node, c, a, b: torch.where(c != 0, a, b),
    "slice": lambda node, a, start: a[:, start : start + node.width],
    "gather": lambda node, a, *indices: a[:, list(indices)],
    "expand": lambda node, a, n, inner: a.unflatten(1, (-1, 1, inner)).expand(-1, -1, n, -1),
    "sum": lambda node, a, n, inner: a.unflatten(1, (-1, n, inner)).sum(2),
    "max": lambda node, a, n, inner: a.unflatten(1, (-1, n, inner)).amax(2),
    "normalize": _normalize,
}

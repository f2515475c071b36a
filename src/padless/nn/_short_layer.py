"""An encoder layer, or its attention, as one call of the CPU kernels, to spare a few items the
Python of a dozen ops.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from padless import _torch
from padless._backend import native
from padless._core.route import eager_cpu_kernels
from padless.nn._module import is_frozen

# The kernel's products run on one thread, so it takes what that does in about 0.2 ms. Reading the
# weights costs as much as this many more items.
_MOST_MULTIPLIES, _PACKING_ITEMS = 2**23, 8

_PARTS: dict[str, type[nn.Module]] = {"linear1": nn.Linear, "linear2": nn.Linear}
_PARTS |= {"norm1": nn.LayerNorm, "norm2": nn.LayerNorm}
_PARTS |= dict.fromkeys(["dropout", "dropout1", "dropout2"], nn.Dropout)


class _Layer(NamedTuple):
    weights: list[Tensor | None]  # and biases, of in_proj, out_proj, linear1 and 2, norm1 and 2
    heads: int
    eps1: float = 0.0
    eps2: float = 0.0
    norm_first: bool = False
    gelu: bool = False


def may_be_short(layer: nn.Module, x: Tensor) -> bool:
    """Whether this is plain inference on the CPU kernels, which the other functions here need."""
    records = torch.is_grad_enabled() and (x.requires_grad or not is_frozen(layer))
    if records or _torch.any_autocast() or eager_cpu_kernels() is None:
        return False
    return x.is_cpu and x.dtype is torch.float32


def run_if_short(layer: Any, x: Tensor, offsets: Tensor, causal: bool) -> Tensor | None:
    """The result of a layer whose attention is padless's own, or None for too many items."""
    parts, activation = _torch.own_modules(layer), layer.activation
    for name, kind in _PARTS.items():
        part = parts[name]
        if type(part) is not kind or part.training or not _torch.only_runs_forward(part):
            return None
    if activation is not functional.relu and activation is not functional.gelu:
        return None
    others = parts["linear1"], parts["linear2"], parts["norm1"], parts["norm2"]
    options = others[2].eps, others[3].eps, bool(layer.norm_first), activation is functional.gelu
    return _run(parts["self_attn"], x, offsets, causal, others, options)


def attend_if_short(
    attention: Any, x: Tensor, offsets: Tensor | None, causal: bool
) -> Tensor | None:
    """Self-attention, or None for too many items. With no offsets, `x` has three dimensions."""
    shape = x.shape
    if not shape or not _is_short(shape[:-1].numel(), shape[-1], 0):
        return None
    if offsets is None:
        if len(shape) != 3 or not (attention.batch_first or shape[1] == 1):
            return None
        offsets = _equal_offsets(*(shape[:2] if attention.batch_first else shape[1::-1]))
    return _run(attention, x, offsets, causal)


def _is_short(items: int, width: int, hidden: int) -> bool:
    return (items + _PACKING_ITEMS) * width * (4 * width + 2 * hidden) <= _MOST_MULTIPLIES


@functools.lru_cache(maxsize=256)
def _equal_offsets(rows: int, steps: int) -> Tensor:
    return torch.arange(rows + 1, device="cpu") * steps


def _run(
    attention: Any, x: Tensor, offsets: Tensor, causal: bool, others: Any = (), options: Any = ()
) -> Tensor | None:
    if others and not _is_short(x.shape[0], x.shape[1], others[0].out_features):
        return None
    if attention.training or attention.bias_k is not None or attention.add_zero_attn:
        return None
    out = x.new_empty(*x.shape)
    try:
        own = _torch.own_parameters(attention)
        weights = [own["in_proj_weight"], own["in_proj_bias"]]
        for part in (_torch.own_modules(attention)["out_proj"], *others):
            own = _torch.own_parameters(part)
            weights += own["weight"], own["bias"]
        fields = _Layer(weights, attention.num_heads, *options)
        native().short_layer(fields, x, offsets, causal, out, torch.get_num_threads())
    except (KeyError, ValueError):  # a weight is no parameter, or something is not dense float32
        return None
    return out

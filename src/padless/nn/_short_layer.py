"""An encoder layer as one call of the CPU kernels, where Python would take most of the time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from padless import _torch
from padless._backend import native
from padless._core.route import is_plain_inference, route_for
from padless.nn._attention import MultiheadAttention

# The kernel's products run on one thread, so it takes what that does in about 0.2 ms. Reading the
# weights costs as much as this many more items.
_MOST_MULTIPLIES, _PACKING_ITEMS = 2**23, 8

_PARTS: dict[str, type[nn.Module]]
_PARTS = {"self_attn": MultiheadAttention, "linear1": nn.Linear, "linear2": nn.Linear}
_PARTS |= {"norm1": nn.LayerNorm, "norm2": nn.LayerNorm}
_PARTS |= dict.fromkeys(["dropout", "dropout1", "dropout2"], nn.Dropout)


class _Layer(NamedTuple):
    weights: list[Tensor | None]  # and biases, of in_proj, out_proj, linear1 and 2, norm1 and 2
    heads: int
    eps1: float
    eps2: float
    norm_first: bool
    gelu: bool


def run_if_short(layer: Any, x: Tensor, offsets: Tensor, causal: bool) -> Tensor | None:
    """The layer's flat result, or None unless this is plain inference on a few items."""
    if not is_plain_inference() or x.dtype != torch.float32 or route_for(x) != "cpu":
        return None
    parts, activation = _torch.own_modules(layer), layer.activation
    for name, kind in _PARTS.items():
        part = parts[name]
        if type(part) is not kind or part.training or not _torch.only_runs_forward(part):
            return None
    attention, (items, width) = parts["self_attn"], x.shape
    multiplies = (items + _PACKING_ITEMS) * width * (4 * width + 2 * parts["linear1"].out_features)
    if multiplies > _MOST_MULTIPLIES or attention.bias_k is not None or attention.add_zero_attn:
        return None
    if activation is not functional.relu and activation is not functional.gelu:
        return None

    others = parts["linear1"], parts["linear2"], parts["norm1"], parts["norm2"]
    out = x.new_empty(items, width)
    try:
        own = _torch.own_parameters(attention)
        weights = [own["in_proj_weight"], own["in_proj_bias"]]
        for part in (_torch.own_modules(attention)["out_proj"], *others):
            own = _torch.own_parameters(part)
            weights += own["weight"], own["bias"]
        options = (
            others[2].eps,
            others[3].eps,
            bool(layer.norm_first),
            activation is functional.gelu,
        )
        fields = _Layer(weights, attention.num_heads, *options)
        native().short_layer(fields, x, offsets, causal, out, torch.get_num_threads())
    except (KeyError, ValueError):  # a weight is no parameter, or something is not dense float32
        return None
    return out

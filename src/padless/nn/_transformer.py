"""`TransformerEncoderLayer` and `TransformerEncoder`: torch's, on the real items alone."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from padless import _torch
from padless._core.checks import Integers
from padless._core.route import tracing
from padless.nn._attention import MultiheadAttention, output_weight, weights_of
from padless.nn._attention_input import (
    Masks,
    check_input,
    is_tiny,
    read_masks,
    read_rows,
    zero_padding,
)
from padless.nn._module import TORCH_REFUSALS, Module
from padless.nn._short_layer import may_be_short, run_if_short
from padless.ops.attention import attend
from padless.ops.dropout_add import dropout, dropout_add
from padless.ragged import Ragged


class TransformerEncoderLayer(Module, nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, with its arguments and state dict, on Raggeds too.

    Example:
        >>> x = Ragged.from_lengths(torch.randn(5, 8), [3, 2])
        >>> TransformerEncoderLayer(8, 2, 16)(x, is_causal=True).shape
        (2, None, 8)
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = functional.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = d_model, nhead, dim_feedforward
        super().__init__(
            *sizes,
            dropout,
            activation,
            layer_norm_eps,
            batch_first,
            norm_first,
            bias,
            device,
            dtype,
        )
        self.self_attn.__class__ = MultiheadAttention

    def forward(
        self,
        src: Tensor | Ragged,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        lengths: Integers | None = None,
    ) -> Any:
        """Returns the same kind of batch as `src`.

        `is_causal` needs no mask. The padding that `lengths` or `src_key_padding_mask` marks is
        skipped, and gives zeros.
        """
        if src_key_padding_mask is lengths is None and is_tiny(src, src_mask, is_causal):
            with contextlib.suppress(*TORCH_REFUSALS):  # the checks below explain them
                return super().forward(src, src_mask, None, is_causal)  # type: ignore[arg-type]
        op, parts = "TransformerEncoderLayer", _torch.own_modules(self)
        attention = parts["self_attn"]
        first = attention.batch_first
        check_input(op, "src", src, attention.embed_dim, output_weight(attention))
        masks = read_masks(op, src, src, src_mask, src_key_padding_mask, is_causal, lengths, first)
        if not masks.unpadded:
            out = super().forward(src, masks.attn_mask, src_key_padding_mask, masks.causal)  # type: ignore[arg-type]
            return zero_padding(out, masks.padding, first)

        given = read_rows(op, "src", src, first, lengths, masks.padding)
        x, offsets = given.rows.values, given.rows.offsets
        own = (
            masks.attn_mask is None
            and may_be_short(self, x)
            and _is_plain(attention, MultiheadAttention)
        )
        if own and (short := run_if_short(self, x, offsets, masks.causal)) is not None:
            return given.like_input(short)
        norm1, norm2, drop1, drop2 = (
            parts["norm1"],
            parts["norm2"],
            parts["dropout1"],
            parts["dropout2"],
        )
        if self.norm_first:
            x = _add(drop1, _attend(attention, _norm(norm1, x), offsets, masks), x)
            x = _add(drop2, self._feed_forward(parts, _norm(norm2, x)), x)
        else:
            x = _norm(norm1, _add(drop1, _attend(attention, x, offsets, masks), x))
            x = _norm(norm2, _add(drop2, self._feed_forward(parts, x), x))
        return given.like_input(x)

    def _feed_forward(self, parts: Mapping[str, nn.Module], x: Tensor) -> Tensor:
        x, activation = _linear(parts["linear1"], x), self.activation
        unshared = activation is functional.relu and _is_plain(parts["linear1"], nn.Linear)
        x = x.relu_() if unshared else activation(x)
        return _linear(parts["linear2"], _add(parts["dropout"], x, None))


# Calling the layer's parts as modules costs as much as their work on one short sequence. So these
# do the work of each that has not been replaced or given hooks, and call the others.


def _is_plain(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and not tracing() and _torch.only_runs_forward(module)


def _linear(module: nn.Module, x: Tensor) -> Tensor:
    if _is_plain(module, nn.Linear):
        return functional.linear(x, *weights_of(module, "weight", "bias"))
    return module(x)


def _norm(module: Any, x: Tensor) -> Tensor:
    if _is_plain(module, nn.LayerNorm):
        weights = weights_of(module, "weight", "bias")
        return torch.layer_norm(x, module.normalized_shape, *weights, module.eps)
    return module(x)


def _attend(module: Any, x: Tensor, offsets: Tensor, masks: Masks) -> Tensor:
    if masks.attn_mask is None and _is_plain(module, MultiheadAttention):
        call = module._call_for(x, x, x, offsets, offsets, masks.causal)
        return module._join_heads(attend(call))
    rows = Ragged._trusted(x, offsets)
    options = {"attn_mask": masks.attn_mask, "is_causal": masks.causal}
    return module(rows, rows, rows, need_weights=False, **options)[0].values


def _add(drop: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    """`drop(x) + residual`."""
    if type(drop) is not nn.Dropout or not (tracing() or _torch.only_runs_forward(drop)):
        x = drop(x)
    elif drop.training and drop.p:
        return dropout(x, drop.p) if residual is None else dropout_add(x, residual, drop.p)
    return x if residual is None else x + residual


class TransformerEncoder(Module, nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, with its arguments and state dict, on Raggeds too.

    A padded input is unpadded once for all the layers, which are called with a Ragged. Copies of
    torch's own layer become padless's. `enable_nested_tensor` and `mask_check` have no effect.

    Example:
        >>> encoder = TransformerEncoder(TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        >>> encoder(torch.randn(2, 3, 8), lengths=[3, 1])[1, :, 0].ne(0).tolist()
        [True, False, False]
    """

    def __init__(
        self,
        encoder_layer: nn.Module,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm, False, mask_check)  # type: ignore[arg-type]
        self.enable_nested_tensor = enable_nested_tensor
        for layer in self.layers:
            kinds = type(layer), type(getattr(layer, "self_attn", None))
            if kinds == (nn.TransformerEncoderLayer, nn.MultiheadAttention):
                layer.__class__ = TransformerEncoderLayer
                layer.self_attn.__class__ = MultiheadAttention

    def forward(
        self,
        src: Tensor | Ragged,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        *,
        lengths: Integers | None = None,
    ) -> Any:
        """As `TransformerEncoderLayer.forward`."""
        op, layers = "TransformerEncoder", list(self.layers)
        attention: Any = layers[0].self_attn
        first = attention.batch_first
        check_input(op, "src", src, attention.embed_dim, output_weight(attention))
        foreign = not all(isinstance(layer, TransformerEncoderLayer) for layer in layers)
        masks = read_masks(
            op, src, src, mask, src_key_padding_mask, bool(is_causal), lengths, first, foreign
        )
        if not masks.unpadded:
            # torch's test of whether the mask is causal would break a graph.
            hint = bool(is_causal) if torch.compiler.is_compiling() else is_causal
            out = super().forward(src, masks.attn_mask, src_key_padding_mask, hint)  # type: ignore[arg-type]
            return zero_padding(out, masks.padding, first)

        given = read_rows(op, "src", src, first, lengths, masks.padding)
        rows = given.rows
        for layer in layers:
            rows = layer(rows, src_mask=masks.attn_mask, is_causal=masks.causal)
        return given.like_input(rows.values if self.norm is None else self.norm(rows.values))

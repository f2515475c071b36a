"""`TransformerEncoderLayer` and `TransformerEncoder`: torch's, on the real items alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from padless._core.checks import Integers
from padless.nn._attention import MultiheadAttention
from padless.nn._attention_input import Masks, check_input, read_masks, read_rows, zero_padding
from padless.nn._module import Module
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
        op, attention = "TransformerEncoderLayer", self.self_attn
        first = attention.batch_first
        check_input(op, "src", src, attention.embed_dim, attention.out_proj.weight)
        masks = read_masks(op, src, src, src_mask, src_key_padding_mask, is_causal, lengths, first)
        if not masks.unpadded:
            out = super().forward(src, masks.attn_mask, src_key_padding_mask, masks.causal)  # type: ignore[arg-type]
            return zero_padding(out, masks.padding, first)

        given = read_rows(op, "src", src, first, lengths, masks.padding)
        rows, x = given.rows, given.rows.values
        if self.norm_first:
            x = _add(self.dropout1, _attend(attention, rows, self.norm1(x), masks), x)
            x = _add(self.dropout2, self._feed_forward(self.norm2(x)), x)
        else:
            x = self.norm1(_add(self.dropout1, _attend(attention, rows, x, masks), x))
            x = self.norm2(_add(self.dropout2, self._feed_forward(x), x))
        return given.like_input(x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(_add(self.dropout, self.activation(self.linear1(x)), None))


def _attend(attention: nn.Module, rows: Ragged, x: Tensor, masks: Masks) -> Tensor:
    rows = Ragged._trusted(x, rows.offsets)
    options = {"attn_mask": masks.attn_mask, "is_causal": masks.causal}
    return attention(rows, rows, rows, need_weights=False, **options)[0].values


def _add(drop: nn.Module, x: Tensor, residual: Tensor | None) -> Tensor:
    """`drop(x) + residual`, in one pass where `drop` is still torch's Dropout."""
    if type(drop) is not nn.Dropout:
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
        check_input(op, "src", src, attention.embed_dim, attention.out_proj.weight)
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

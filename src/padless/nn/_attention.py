"""`MultiheadAttention`: torch's module, over `padless.attention`."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from padless import _torch
from padless._core.checks import Integers, check_probability, differ
from padless._core.dtypes import widened
from padless.nn._attention_input import (
    Unpadded,
    check_input,
    is_tiny,
    read_masks,
    read_rows,
    zero_padding,
)
from padless.nn._module import TORCH_REFUSALS, Module
from padless.nn._short_layer import attend_if_short, may_be_short
from padless.ops import segments
from padless.ops.attention import Call, attend
from padless.ragged import Ragged, with_same_rows

_OP = "MultiheadAttention"


class MultiheadAttention(Module, nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its arguments and state dict, for ragged batches too.

    Pass `need_weights=False`. The weights, which torch returns by default, are a padded
    `[B, Tq, Tk]` tensor, and take the time and memory of one.

    Example:
        >>> x = Ragged.from_lengths(torch.randn(5, 8), [3, 2])
        >>> MultiheadAttention(8, 2)(x, x, x, need_weights=False, is_causal=True)[0].shape
        (2, None, 8)
    """

    def forward(
        self,
        query: Tensor | Ragged,
        key: Tensor | Ragged,
        value: Tensor | Ragged,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        lengths: Integers | None = None,
    ) -> tuple[Any, Tensor | None]:
        """Returns the output, of the same kind as `query`, and the weights or None.

        `is_causal` needs no mask. `lengths`, like `key_padding_mask`, marks the padding of `key`
        and `value`. If `query` is `key`, or the call is causal, that is the queries' padding too:
        it is skipped, and gives zeros.
        """
        dense = type(query) is type(key) is type(value) is Tensor and lengths is None
        if dense and need_weights and (attn_mask is not None or not is_causal):
            given = key_padding_mask, True, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *given)  # type: ignore[arg-type]
        unpadded = dense and key_padding_mask is None and not need_weights
        if unpadded and is_tiny(query, attn_mask, is_causal):
            with contextlib.suppress(*TORCH_REFUSALS):  # the checks below explain them
                given = None, False, attn_mask, average_attn_weights, is_causal
                return super().forward(query, key, value, *given)  # type: ignore[arg-type]
        elif unpadded and query is key is value and attn_mask is None:
            x: Any = query
            short = not x.is_nested and may_be_short(self, x)
            if short and (out := attend_if_short(self, x, None, bool(is_causal))) is not None:
                return out, None
        first, out_weight = self.batch_first, output_weight(self)
        check_input(_OP, "query", query, self.embed_dim, out_weight)
        if key is not query or value is not key or not self.kdim == self.vdim == self.embed_dim:
            check_input(_OP, "key", key, self.kdim, out_weight)
            check_input(_OP, "value", value, self.vdim, out_weight)
            _check_like_key(value, key)
        masks = read_masks(
            _OP, query, key, attn_mask, key_padding_mask, is_causal, lengths, first, need_weights
        )
        if not masks.unpadded:
            out, weights = super().forward(
                *(query, key, value, key_padding_mask, need_weights),  # type: ignore[arg-type]
                *(masks.attn_mask, average_attn_weights, masks.causal),
            )
            return zero_padding(out, masks.padding, first), weights

        keys = read_rows(_OP, "key", key, first, lengths, masks.padding)
        queries = values = keys
        if query is not key:
            alike = masks.causal and isinstance(query, Tensor) and isinstance(key, Tensor)
            padding = (lengths, masks.padding) if alike else ()
            queries = read_rows(_OP, "query", query, first, *padding)
            if differ(count := queries.rows.shape[0], keys.rows.shape[0]):
                raise ValueError(
                    f"{_OP}: query has {count} rows, but key has {keys.rows.shape[0]}."
                )
        if value is not key:
            values = read_rows(_OP, "value", value, first, lengths, masks.padding)

        flat = queries.rows.values, keys.rows.values, values.rows.values
        if queries is keys is values and not need_weights and masks.attn_mask is None:
            x, offsets = flat[0], keys.rows.offsets
            out = attend_if_short(self, x, offsets, masks.causal) if may_be_short(self, x) else None
            if out is not None:
                return queries.like_input(out), None
        call = self._call_for(*flat, queries.rows.offsets, keys.rows.offsets, masks.causal)
        weights = None
        if need_weights or masks.attn_mask is not None:
            out, weights = self._attend_padded(call, masks.attn_mask, queries, keys)
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            out = attend(call)
        return queries.like_input(self._join_heads(out)), weights if need_weights else None

    def _call_for(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        q_offsets: Tensor,
        k_offsets: Tensor,
        causal: bool,
    ) -> Call:
        """Project flat inputs into heads."""
        weight, bias = weights_of(self, "in_proj_weight", "in_proj_bias")
        shape = self.num_heads, self.head_dim
        if weight is not None and query is key and key is value:
            packed = functional.linear(query, weight, bias)
            q, k, v = packed.view(query.shape[0], 3, *shape).unbind(1)
        else:
            separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
            weights = separate if weight is None else weight.chunk(3)
            biases = (None, None, None) if bias is None else bias.chunk(3)
            parts = zip((query, key, value), weights, biases, strict=True)
            q, k, v = (functional.linear(*part).view(part[0].shape[0], *shape) for part in parts)
        if self.bias_k is not None or self.add_zero_attn:
            k, v, k_offsets = self._with_extra_keys(k, v, k_offsets)
        if p := self.dropout if self.training else 0.0:
            check_probability(_OP, "dropout", p)
        scale = self.head_dim**-0.5
        return Call(q, k, v, q_offsets, k_offsets, None, None, causal, None, scale, p, "softmax")

    def _join_heads(self, out: Tensor) -> Tensor:
        projection = _torch.own_modules(self)["out_proj"]
        return functional.linear(out.flatten(1), *weights_of(projection, "weight", "bias"))

    def _count_extra_keys(self) -> int:
        return (self.bias_k is not None) + bool(self.add_zero_attn)

    def _with_extra_keys(self, k: Tensor, v: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        """The learned key and the zero key go before each row, where no causal mask hides them."""
        extra, count = self._count_extra_keys(), offsets.shape[0] - 1
        offsets = offsets + extra * torch.arange(count + 1, device=offsets.device)
        rows, steps = segments.coordinates(offsets, k.shape[0] + extra * count)
        items = torch.arange(rows.shape[0], device=rows.device)
        index = torch.where(steps < extra, steps, items - extra * rows)

        def extended(x: Tensor, learned: Tensor | None) -> Tensor:
            parts = [] if learned is None else [learned.to(x.dtype).view(1, *x.shape[1:])]
            parts += [x.new_zeros(extra - len(parts), *x.shape[1:]), x]
            return torch.cat(parts).index_select(0, index)

        return extended(k, self.bias_k), extended(v, self.bias_v), offsets

    def _attend_padded(
        self, call: Call, mask: Tensor | None, queries: Unpadded, keys: Unpadded
    ) -> tuple[Tensor, Tensor]:
        """The flat result and the `[B, heads, Tq, Tk]` weights, which are zero in the padding.

        torch's own function would give NaN for an empty row, or a padded query that sees no key.
        """
        extra, q_offsets = self._count_extra_keys(), call.query_offsets()
        widths = self._padded_widths(mask, queries, keys)
        q = Ragged._trusted(call.q, q_offsets).to_padded(length=widths[0]).transpose(1, 2)
        k, v = (
            Ragged._trusted(x, call.k_offsets)
            .to_padded(length=None if widths[1] is None else widths[1] + extra)
            .transpose(1, 2)
            for x in (call.k, call.v)
        )
        scores = widened((q * call.scale) @ k.transpose(2, 3))
        q_steps, k_steps = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        q_left = segments.lengths_of(q_offsets)[:, None, None, None] - q_steps[:, None]
        k_left = segments.lengths_of(call.k_offsets)[:, None, None, None] - k_steps
        hidden = (q_left <= 0) | (k_left < q_left if call.causal else k_left <= 0)
        if mask is not None:
            mask = functional.pad(mask, (extra, 0))
            mask = mask.unflatten(0, (-1, self.num_heads)) if mask.dim() == 3 else mask
            if mask.is_floating_point():
                scores, mask = scores + mask, mask == -math.inf
            hidden = hidden | mask
        weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(3)
        weights = functional.dropout(weights.masked_fill(hidden, 0), call.dropout_p).to(v.dtype)
        places = segments.coordinates(q_offsets, call.q.shape[0])
        out = segments.from_grid((weights @ v).transpose(1, 2), *places, True)
        # torch has the extra keys last.
        return out, weights.roll(-extra, 3) if extra else weights

    def _padded_widths(self, mask: Tensor | None, queries: Unpadded, keys: Unpadded) -> list[Any]:
        """Tq and Tk, or None for the longest row."""
        if mask is None:
            return [None if x.grid is None else x.grid[1] for x in (queries, keys)]
        if mask.dim() == 3 and mask.shape[0] != queries.rows.shape[0] * self.num_heads:
            raise ValueError(
                f"{_OP}: attn_mask must have one mask for each of the {self.num_heads} heads of "
                f"{queries.rows.shape[0]} rows, got shape {list(mask.shape)}."
            )
        return list(mask.shape[-2:])


def weights_of(module: nn.Module, first: str, second: str) -> tuple[Any, Any]:
    """Two of its attributes, found quickly if they are still parameters."""
    own = _torch.own_parameters(module)
    if first in own and second in own:
        return own[first], own[second]
    return getattr(module, first), getattr(module, second)


def output_weight(attention: nn.Module) -> Tensor:
    return weights_of(_torch.own_modules(attention)["out_proj"], "weight", "bias")[0]


def _check_like_key(value: Any, key: Any) -> None:
    if isinstance(key, Ragged) and isinstance(value, Ragged):
        with_same_rows(f"{_OP}: key and value", key, value)
    elif not getattr(key, "is_nested", False) and value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"{_OP}: value must have the rows of key, of shape {list(key.shape)}, got "
            f"{list(value.shape)}."
        )

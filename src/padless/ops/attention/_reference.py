"""The definition of attention, in plain PyTorch. Its memory is quadratic in a row's length."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from padless._core.dtypes import widened, without_autocast
from padless._core.philox import cutoff, philox
from padless.ops.attention._call import Call
from padless.ops.segments import checked_offsets, lengths_of


class Places(NamedTuple):
    """Where the `[B, Tq]` queries and `[B, Tk]` keys of some padded rows come from."""

    queries: Tensor  # their numbers among all of q's items
    keys: Tensor
    real: Tensor | None  # [B, Tk]: False for a key that is padding
    first_query: Tensor  # [B, 1]: of the row
    shift: Tensor  # [B, 1]: the row's end among k's items, less its end among q's

    def distances(self) -> Tensor:
        """`[B, Tq, Tk]`: how many steps each query is after each key."""
        return (self.queries + self.shift)[:, :, None] - self.keys[:, None]


def attention(call: Call) -> Tensor:
    # The last row, an empty one, keeps a batch of none in the autograd graph.
    lengths = [[*lengths_of(offsets).tolist(), 0] for offsets in host_offsets(call)]
    parts = call.q.split(lengths[0]), call.k.split(lengths[1]), call.v.split(lengths[1])
    rows, query, key = [], 0, 0
    for q, k, v in zip(*parts, strict=True):
        queries = torch.arange(query, query + q.shape[0], device=q.device)[None]
        keys = torch.arange(key, key + k.shape[0], device=q.device)[None]
        first = keys.new_full((1, 1), query)
        query, key = query + q.shape[0], key + k.shape[0]
        places = Places(queries, keys, None, first, keys.new_full((1, 1), key - query))
        rows.append(padded_attention(call, q[None], k[None], v[None], places)[0])
    return torch.cat(rows)


def host_offsets(call: Call) -> tuple[Tensor, Tensor]:
    """Those of q and of k, checked. This waits for the device."""
    queries, _ = checked_offsets("attention", call.query_offsets().cpu(), call.q.shape[0])
    return queries, checked_offsets("attention", call.k_offsets.cpu(), call.k.shape[0])[0]


def padded_attention(call: Call, q: Tensor, k: Tensor, v: Tensor, places: Places) -> Tensor:
    """Attention on `[B, T, heads, D]` tensors, which stand in for those of `call`."""
    with without_autocast(q):
        q, k, v = (by_head(widened(x), q.shape[2]) for x in (q, k, v))
        scores = (q * call.scale) @ k.transpose(2, 3)
        if call.bias is not None:
            entries = places.distances().clamp(0, call.bias.shape[1] - 1)
            bias = call.bias.index_select(1, entries.flatten()).unflatten(1, entries.shape)
            scores = scores + bias.transpose(0, 1)
        hidden = ~visible(call, places)
        if call.activation == "silu":
            weights = functional.silu(scores.masked_fill(hidden, 0))
        else:
            # Not -inf, which would give NaN to a query with no keys.
            weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(3)
            weights = weights.masked_fill(hidden, 0)
        if call.seed is not None:
            kept_scale = 1 / (1 - call.dropout_p) if call.dropout_p < 1 else 1.0
            weights = torch.where(_kept(call, call.seed, places), weights * kept_scale, 0)
        elif call.dropout_p:
            weights = functional.dropout(weights, call.dropout_p)
        return (weights @ v).transpose(1, 2).to(call.q.dtype)


def by_head(x: Tensor, heads: int) -> Tensor:
    """`[B, heads, T, D]` from `[B, T, fewer heads, D]`. Neighbouring heads share one of `x`'s."""
    if x.shape[2] != heads:
        x = x.index_select(2, torch.arange(heads, device=x.device) // (heads // x.shape[2]))
    return x.transpose(1, 2)


def visible(call: Call, places: Places) -> Tensor:
    """`[B, 1, Tq or 1, Tk]`: the keys that each query sees."""
    seen = (places.keys >= 0 if places.real is None else places.real)[:, None]
    if call.causal:
        seen = seen & (places.distances() >= 0)
    if call.window is not None:
        seen = seen & (places.distances().abs() < call.window)
    return seen[:, None]


def _kept(call: Call, seed: Tensor, places: Places) -> Tensor:
    """`[B, heads, Tq, Tk]`. A Philox counter serves one key and eight queries of a row."""
    heads = torch.arange(call.q.shape[1], device=seed.device)[:, None, None]
    lane = ((places.queries - places.first_query) % 8)[:, None, :, None]
    leader = places.queries[:, None, :, None] - lane
    counters = (leader * call.q.shape[1] + heads) * call.k.shape[0] + places.keys[:, None, None]
    draws = philox(seed, counters).gather(4, lane[..., None].expand(*counters.shape, 1))
    return draws[..., 0] >= cutoff(seed, call.dropout_p)

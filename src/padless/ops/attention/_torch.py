"""Attention from torch's own kernels, on padded groups of rows of like length.

Where torch has no fused kernel for the options, long rows are cut into runs of queries, so that
the scores held at once stay bounded. Backward then computes each group again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from padless._core.dtypes import wide_dtype, without_autocast
from padless.ops.attention import _reference
from padless.ops.attention._call import Call, Gradients, Result, empty_result
from padless.ops.attention._reference import Places, by_head
from padless.ops.segments import coordinates, lengths_of, running_sum, scatter_items, to_device

_MOST_SCORES = 2**24
# Lengths within a group differ by at most this factor, or are all below the least.
_LENGTH_RATIO, _LEAST_LENGTH = 1.5, 16
# The scores that an accelerator works out while the host launches one more group.
_GROUP_SCORES = 2**25


class _Group(NamedTuple):
    """Padding repeats a row's last query and key, so that nothing is read from another row."""

    places: Places
    real_queries: Tensor  # their positions among the B * Tq
    items: Tensor  # and their numbers among q's items
    square: bool  # whether query i of each row is no steps after its key i


def attention(call: Call) -> Tensor:
    """Under plain autograd. Without a seed, dropout is torch's."""
    groups = list(_groups(call))
    if not groups:
        return _reference.attention(call)
    parts = [_run(call, group, *_gather(call, group)) for group in groups]
    items = torch.cat([group.items for group in groups])
    return scatter_items(torch.cat(parts), items, call.q.shape[0])


def forward(call: Call) -> Result:
    out, log_sums = empty_result(call)
    out.zero_()
    for group in () if out.is_meta else _groups(call):
        out.index_copy_(0, group.items, _run(call, group, *_gather(call, group)))
    return Result(out, None if log_sums is None else log_sums.zero_())


def backward(call: Call, result: Result, out_grad: Tensor) -> Gradients:
    given = [call.q, call.k, call.v, *([] if call.bias is None else [call.bias])]
    sums = [x.new_zeros(x.shape, dtype=wide_dtype(x.dtype)) for x in given]
    # Inside a registered op autograd is switched off more deeply than by `no_grad`.
    with torch.inference_mode(False), torch.enable_grad():
        detached = call._replace(q=call.q.detach(), k=call.k.detach(), v=call.v.detach())
        for group in () if out_grad.is_meta else _groups(call):
            inputs = [x.detach().requires_grad_() for x in (*_gather(detached, group), *given[3:])]
            part = detached._replace(bias=None if call.bias is None else inputs[3])
            out = _run(part, group, *inputs[:3])
            grads = torch.autograd.grad(out, inputs, out_grad.detach().index_select(0, group.items))
            queries, keys = group.places.queries.flatten(), group.places.keys.flatten()
            for total, items, grad in zip(sums, (queries, keys, keys), grads, strict=False):
                total.index_add_(0, items, grad.flatten(0, 1).to(total.dtype))
            if call.bias is not None:
                sums[3] += grads[3]
    q, k, v, *bias = (total.to(x.dtype) for total, x in zip(sums, given, strict=True))
    return Gradients(q, k, v, bias[0] if bias else None)


def _gather(call: Call, group: _Group) -> list[Tensor]:
    queries, keys = group.places.queries, group.places.keys
    pairs = (call.q, queries), (call.k, keys), (call.v, keys)
    return [x.index_select(0, at.flatten()).unflatten(0, at.shape) for x, at in pairs]


def _run(call: Call, group: _Group, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The results of the group's real queries."""
    if _is_dot_product(call):
        # Under a causal mask no real query sees the padding, which comes after it.
        causal = call.causal and call.window is None and group.square
        unmasked = causal or not (call.causal or call.window or group.places.real is not None)
        mask = None if unmasked else _reference.visible(call, group.places)
        with without_autocast(q):
            q, k, v = (by_head(x, q.shape[2]) for x in (q, k, v))
            out = functional.scaled_dot_product_attention(
                q * call.scale, k, v, mask, call.dropout_p, causal, scale=1.0
            ).transpose(1, 2)
    else:
        out = _reference.padded_attention(call, q, k, v, group.places)
    return out.flatten(0, 1).index_select(0, group.real_queries)


def _is_dot_product(call: Call) -> bool:
    plain = call.activation == "softmax" and call.bias is None and call.seed is None
    return plain and call.dropout_p < 1  # at 1, torch's CUDA kernels give NaN


def _groups(call: Call) -> Iterator[_Group]:
    pieces, most = _pieces(call)
    sizes = torch.stack([pieces[1] - pieces[0], pieces[3] - pieces[2]]).clamp(min=_LEAST_LENGTH)
    least = 1 if call.q.is_cpu else (_GROUP_SCORES / call.q.shape[1] / max(len(sizes.T), 1)) ** 0.5
    classes = (sizes.clamp(min=least).log() / torch.tensor(_LENGTH_RATIO).log()).long()
    kinds = classes[0] * 256 + classes[1]
    for kind in kinds.unique():
        alike = kinds == kind
        scores = int(sizes[:, alike].amax(1).prod()) * call.q.shape[1]
        for some in pieces[:, alike].split(max(most // scores, 1), 1):
            yield _group(some, call.q.device)


def _pieces(call: Call) -> tuple[Tensor, int]:
    """Runs of queries that all see a key, and the most scores that a group may hold.

    The runs are `[6, count]`: where their queries begin and end, the same for the keys that those
    see, and `first_query` and `shift` as in `Places`.
    """
    q_offsets, k_offsets = _reference.host_offsets(call)
    reach = call.q.shape[0] + call.k.shape[0]
    farthest = reach if call.window is None else min(call.window - 1, reach)
    nearest = 0 if call.causal else -farthest
    shift, keys = k_offsets[1:] - q_offsets[1:], lengths_of(k_offsets)
    begin = torch.maximum(q_offsets[:-1], k_offsets[:-1] + nearest - shift)
    queries = (q_offsets[1:] - begin) * (keys > 0)

    fused = _is_dot_product(call) and call.window is None and call.q.shape[2] == call.v.shape[2]
    fused &= not call.causal or torch.equal(queries, keys)
    fused &= call.dropout_p == 0 if call.q.is_cpu else call.q.dtype != torch.float64
    # Drawing a mask from a seed takes some 30 words for each score.
    most = 2**62 if fused else _MOST_SCORES // (1 if call.seed is None else 16)
    run = (most // call.q.shape[1] // keys.clamp(min=1)).clamp(1, reach + 1)
    if call.window is not None:
        run = run.clamp(max=max(2 * farthest, 128))

    row, step = coordinates(running_sum((queries + run - 1) // run))
    begin, shift = begin[row] + step * run[row], shift[row]
    end = torch.minimum(begin + run[row], q_offsets[row + 1])
    first_key = torch.maximum(k_offsets[row], begin + shift - farthest)
    key_end = torch.minimum(k_offsets[row + 1], end + shift - nearest)
    return torch.stack([begin, end, first_key, key_end, q_offsets[row], shift]), most


def _group(pieces: Tensor, device: torch.device) -> _Group:
    begin, end, first_key, key_end, first_query, shift = pieces[..., None]
    queries = begin + torch.arange(int((end - begin).max()), device="cpu")
    keys = first_key + torch.arange(int((key_end - first_key).max()), device="cpu")
    real_queries, real_keys = (queries < end).flatten().nonzero()[:, 0], keys < key_end
    places = Places(
        to_device(torch.minimum(queries, end - 1), device),
        to_device(torch.minimum(keys, key_end - 1), device),
        None if real_keys.all() else to_device(real_keys, device),
        to_device(first_query, device),
        to_device(shift, device),
    )
    items = to_device(queries.flatten()[real_queries], device)
    square = torch.equal(begin + shift, first_key)
    return _Group(places, to_device(real_queries, device), items, square)

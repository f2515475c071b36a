"""Attention from operators that ONNX has, on rows padded to the longest."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from padless import _torch
from padless._core.onnx import refuse
from padless.ops.attention._call import Call, Result, empty_result
from padless.ops.attention._reference import Places, padded_attention
from padless.ops.segments import count_rows, lengths_of, onnx, with_spare_row


def forward(call: Call) -> Result:
    if call.dropout_p:
        refuse("attention", "dropout in training", "Call model.eval(), or pass dropout_p=0.")
    q_offsets, queries, real_queries = _grid(call.query_offsets(), call.q.shape[0])
    k_offsets, keys, real_keys = _grid(call.k_offsets, call.k.shape[0])
    shift = (k_offsets[1:] - q_offsets[1:])[:, None]
    out = padded_attention(
        call,
        _gather(call.q, queries, real_queries),
        _gather(call.k, keys, real_keys),
        _gather(call.v, keys, real_keys),
        Places(queries, keys, real_keys, q_offsets[:-1, None], shift),
    )
    rows = count_rows(q_offsets, call.q.shape[0])
    steps = torch.arange(call.q.shape[0], device=rows.device) - q_offsets.index_select(0, rows)
    out = out.flatten(0, 1).index_select(0, rows * queries.shape[1] + steps)
    # What the op keeps for its backward pass is never read, and leaves no trace in the graph.
    return Result(out, empty_result(call).log_sums)


def _grid(offsets: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, the number of the item at each place of a padded batch, and which are real.

    It has a row more than the batch, and at least one step: ONNX Runtime fails on empty products.
    """
    offsets = onnx.checked_offsets("attention", offsets, total)
    offsets = torch.cat([offsets, offsets[-1:]])
    width: int = pad(lengths_of(offsets), (1, 0), value=1).max().item()  # type: ignore[assignment]
    _torch.check(width >= 1)
    items = offsets[:-1, None] + torch.arange(width, device=offsets.device)
    return offsets, items, items < offsets[1:, None]


def _gather(x: Tensor, items: Tensor, real: Tensor) -> Tensor:
    flat = torch.embedding(with_spare_row(x).flatten(1), torch.where(real, items, x.shape[0]))
    return flat.unflatten(2, x.shape[1:])

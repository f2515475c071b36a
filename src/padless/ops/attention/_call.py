"""What every back end of attention takes and gives."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Activation = Literal["softmax", "silu"]


class Call(NamedTuple):
    """`padless.attention` on flat values. The options mean what they do there."""

    q: Tensor  # [Nq, heads, D]
    k: Tensor  # [Nk, kv_heads, D], in q's dtype, as v is
    v: Tensor  # [Nk, kv_heads, Dv]
    q_offsets: Tensor | None  # [B + 1], or None for one query a row
    k_offsets: Tensor
    bias: Tensor | None  # [heads, R], in the dtype that sums are kept in
    seed: Tensor | None  # int64, of no dimensions, if there is dropout
    causal: bool
    window: int | None
    scale: float
    dropout_p: float
    activation: Activation
    for_backward: bool = False

    def query_offsets(self) -> Tensor:
        if self.q_offsets is not None:
            return self.q_offsets
        return torch.arange(self.k_offsets.shape[0], device=self.k_offsets.device)


class Result(NamedTuple):
    out: Tensor  # [Nq, heads, Dv]
    log_sums: Tensor | None  # [heads, Nq] float32, which the torch back end does not read


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None


def empty_result(call: Call) -> Result:
    q = call.q
    items, heads, _ = q.shape
    keeps = call.for_backward and call.activation == "softmax"
    log_sums = q.new_empty(heads, items, dtype=torch.float32) if keeps else None
    return Result(q.new_empty(items, heads, call.v.shape[2]), log_sums)

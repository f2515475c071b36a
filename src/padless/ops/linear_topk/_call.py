"""What the op is asked to do and what it gives, as plain data that every back end reads."""

from typing import NamedTuple

import torch
from torch import Tensor

OP = "linear_topk"


class TopKCall(NamedTuple):
    """The arguments of `linear_topk`, flat and contiguous. No ids or offsets are checked yet.

    Attributes:
        x: `[Q, D]`.
        excluded: `[E]` int64 ids.
        offsets: `[Q + 1]`, where each query's excluded ids start.
        dtype: That of the scores.
        scales: `[V, 1]`, if `weight` is the codes of an int8 table. The rows of these two may lie
            apart.
    """

    x: Tensor
    weight: Tensor
    k: int
    bias: Tensor | None
    excluded: Tensor | None
    offsets: Tensor | None
    dtype: torch.dtype
    scales: Tensor | None = None


class TopK(NamedTuple):
    """The `[Q, k]` best scores of each query, and their int64 ids."""

    scores: Tensor
    ids: Tensor

"""What the op is asked to do and what it gives, as plain data that every back end reads."""

from typing import Literal, NamedTuple

from torch import Tensor

OP = "linear_cross_entropy"
Reduction = Literal["mean", "sum", "none"]


class LossCall(NamedTuple):
    """The arguments of `linear_cross_entropy`, flat and contiguous. No ids are checked yet.

    Attributes:
        x: `[N, D]`.
        targets: `[N]` int64.
        negatives: `[K]` int64.
        early_x, early_weight, early_bias: Whether the forward pass finds this gradient, so that the
            backward pass has only to scale it. That of `log_q` is minus that of `bias`.
        for_backward: Whether autograd records the call. `define_op` sets it.
    """

    x: Tensor
    weight: Tensor
    targets: Tensor
    bias: Tensor | None
    negatives: Tensor | None
    log_q: Tensor | None
    ignore_index: int
    label_smoothing: float
    reduction: Reduction
    sparse: bool
    early_x: bool
    early_weight: bool
    early_bias: bool
    for_backward: bool = False

    @property
    def early(self) -> list[bool]:
        return [self.early_x, self.early_weight, self.early_bias]


class Results(NamedTuple):
    """What a back end writes, where it is not None. Each is wide: float32 or float64, unless noted.

    Attributes:
        loss: `[N]`, or of no dimensions.
        normalizers: `[N, 2]`: each item's largest logit, and its sum of `exp(logit - largest)`.
        x_grad: Like `x`.
        weight_grad: Like `weight`. With negatives: `[K, D]`, wide, and without the targets.
        bias_grad: `[V]` or `[K]`, in the same way.
        target_grad: `[N]`, with negatives: the gradient of each target's logit.
    """

    loss: Tensor | None = None
    normalizers: Tensor | None = None
    x_grad: Tensor | None = None
    weight_grad: Tensor | None = None
    bias_grad: Tensor | None = None
    target_grad: Tensor | None = None


def class_count(call: LossCall) -> int:
    """`V`, or with negatives `K`."""
    return (call.weight if call.negatives is None else call.negatives).shape[0]

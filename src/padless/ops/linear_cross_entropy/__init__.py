"""A linear layer and its softmax cross entropy in one op, which never holds the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from padless._core.checks import (
    Integers,
    check_choice,
    check_integer,
    check_probability,
    check_same_device,
    differ,
)
from padless._core.define import needs_grad
from padless._core.dtypes import result_dtype
from padless._core.projection import as_ids, check_per_row, check_projection, projection_route
from padless._core.route import tracing
from padless.ops.linear_cross_entropy import _reference
from padless.ops.linear_cross_entropy._call import OP, LossCall, Reduction
from padless.ops.linear_cross_entropy._op import fused_loss
from padless.ops.tables import dequantized
from padless.ragged import Ragged, register_function, with_same_rows

__all__ = ["linear_cross_entropy"]


def linear_cross_entropy(
    x: Tensor | Ragged,
    weight: Tensor,
    targets: Tensor | Ragged,
    bias: Tensor | None = None,
    *,
    negatives: Integers | None = None,
    log_q: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    sparse: bool = False,
) -> Any:
    """Compute `cross_entropy(linear(x, weight, bias), targets)` without holding the logits.

    A mean or a sum finds its gradients along with the loss, so evaluate under `torch.no_grad()`.

    Args:
        x: `[..., D]`, or a Ragged of `[N, D]` values.
        weight: `[V, D]`. It may be the table that `x` was looked up in.
        targets: The id of each item's class, shaped like `x` without its last dimension.
        bias: `[V]`.
        negatives: `[K]` ids, shared by all items, for a sampled softmax. An item's classes are then
            its target and the negatives that differ from it. An id counts as often as it is given.
        log_q: `[V]`, subtracted from every logit, the target's too: the log of the probability with
            which each id is sampled.
        ignore_index: Items with this target cost no time, get no gradient and do not count.
        label_smoothing: The share of the target that is spread evenly over an item's classes.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean of no items is NaN, as in torch.
        sparse: With `negatives`, the gradients of `weight`, `bias` and `log_q` are sparse tensors
            that hold only the rows of the targets and the negatives.

    Returns:
        The loss in `x`'s dtype, or in float32 under autocast. With `"none"` it has one value for
        each item, and is a Ragged if `x` or `targets` is.

    Example:
        >>> x = Ragged.from_lengths(torch.zeros(3, 8), [2, 1])
        >>> targets = x.with_values(torch.tensor([4, 0, 7]))
        >>> linear_cross_entropy(x, torch.randn(10, 8), targets)  # log(10)
        tensor(2.3026)
    """
    batch = x if isinstance(x, Ragged) else targets if isinstance(targets, Ragged) else None
    if isinstance(x, Ragged) and isinstance(targets, Ragged):
        batch = with_same_rows(OP, x, targets)
    if isinstance(x, Ragged):
        x = x.flat_values
    if isinstance(targets, Ragged):
        targets = targets.flat_values
    dtype = check_projection(OP, x, weight, bias)
    if batch is not None and x.dim() < 2:
        raise ValueError(f"{OP}: x must have a vector for each item, got shape {list(x.shape)}.")
    ids = _flat_targets(targets, x)
    if log_q is not None:
        check_per_row(OP, "log_q", log_q, weight)
    if negatives is not None:
        negatives = as_ids(OP, "negatives", negatives).to(x.device)
    _check_options(weight, negatives, label_smoothing, reduction, sparse)
    ignore_index = check_integer(OP, "ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"{OP}: ignore_index must fit in int64, got {ignore_index}.")

    # The CPU kernels read any mix of dtypes as they are.
    items = x.reshape(ids.shape[0], x.shape[-1]) if x.dim() != 2 else x
    items = items if items.is_cpu else items.to(result_dtype(items))
    # An exported program may never be trained. Unscaled, a float16 gradient would underflow.
    early = reduction != "none" and not torch.compiler.is_exporting()
    early = early and items.dtype != torch.float16 and weight.dtype.itemsize >= 4
    call = LossCall(
        items.contiguous(),
        dequantized(weight).contiguous(),
        ids,
        None if bias is None else bias.contiguous(),
        negatives,
        None if log_q is None else log_q.contiguous(),
        ignore_index,
        float(label_smoothing),
        reduction,
        bool(sparse),
        early_x=early and needs_grad(x),
        early_weight=early and needs_grad(weight),
        early_bias=early and needs_grad(bias, log_q),
    )
    jit = tracing() and not torch.compiler.is_compiling()  # which cannot record optional results
    if jit or projection_route(x, weight) == "reference":
        loss: Any = _reference.linear_cross_entropy(call)
    else:
        loss = fused_loss(call).loss
    if loss.dtype != dtype:
        loss = loss.to(dtype)
    if reduction != "none":
        return loss
    loss = loss.view(targets.shape)
    return loss if batch is None else batch.with_flat_values(loss)


def _flat_targets(targets: Tensor, x: Tensor) -> Tensor:
    if not isinstance(targets, Tensor) or targets.layout != torch.strided or targets.is_nested:
        got = f"layout {targets.layout}" if isinstance(targets, Tensor) else type(targets).__name__
        raise TypeError(f"{OP}: targets must be a Ragged or a dense tensor, got {got}.")
    sizes = zip(targets.shape, x.shape, strict=False)
    if targets.dim() != x.dim() - 1 or any([differ(a, b) for a, b in sizes]):  # noqa: C419
        raise ValueError(
            f"{OP}: targets must have one id for each item of x, so shape {list(x.shape[:-1])}, "
            f"got {list(targets.shape)}."
        )
    check_same_device(OP, "targets", targets, "x", x)
    return as_ids(OP, "targets", targets.flatten())


def _check_options(
    weight: Tensor, negatives: Tensor | None, label_smoothing: float, reduction: str, sparse: bool
) -> None:
    check_probability(OP, "label_smoothing", label_smoothing)
    check_choice(OP, "reduction", reduction, ("mean", "sum", "none"))
    if weight.shape[0] == 0:
        raise ValueError(f"{OP}: weight has no rows, so there is no class to predict.")
    if sparse and negatives is None:
        raise ValueError(
            f"{OP}: sparse=True needs negatives, since a full softmax gives every row of weight a "
            "gradient."
        )


def _in_torchs_terms(
    input: Any,
    linear_weight: Tensor,
    target: Any,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Any:
    """`functional.linear_cross_entropy` on a Ragged."""
    if not isinstance(input, Ragged) or not isinstance(target, Ragged):
        raise TypeError(
            f"{OP}: input and target must both be Ragged, got {type(input).__name__} and "
            f"{type(target).__name__}. For one label per item, pass batch.with_values(labels)."
        )
    given: Any = {"reduction": reduction, "label_smoothing": label_smoothing}
    if weight is None and not target.dtype.is_floating_point and linear_weight.dim() == 2:
        given["ignore_index"] = -100 if ignore_index is None else ignore_index
        return linear_cross_entropy(input, linear_weight, target, linear_bias, **given)
    # Class weights, probabilities for targets and several softmaxes an item are left to torch.
    batch = with_same_rows(OP, input, target)
    if input.flat_values.dim() != 2:
        raise ValueError(f"{OP}: input must have one feature dimension, got {list(input.shape)}.")
    given |= {"linear_bias": linear_bias, "weight": weight, "ignore_index": ignore_index}
    loss = _TORCHS(input.flat_values, linear_weight, target.flat_values, options=options, **given)
    return batch.with_flat_values(loss) if reduction == "none" else loss


_TORCHS: Any = getattr(functional, "linear_cross_entropy", None)  # from torch 2.13
if _TORCHS is not None:
    register_function(_TORCHS, _in_torchs_terms)

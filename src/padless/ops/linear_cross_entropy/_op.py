"""The op and its gradients.

A mean or a sum has one upstream number, so its gradients can be found along with it, from logits
that are still in cache, and be scaled afterwards. Other calls find them in the backward pass.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from padless import _torch
from padless._core.define import BackwardPass, define_op
from padless._core.dtypes import wide_dtype
from padless._core.memory import pooled_empty
from padless._core.projection import projection_route
from padless._core.route import kernels, tracing
from padless.ops.linear_cross_entropy import _reference
from padless.ops.linear_cross_entropy._call import LossCall, Results, class_count
from padless.ops.linear_cross_entropy._sampled import table_gradient


def _run(call: LossCall, out: Results, upstream: Tensor | None, known: Tensor | None) -> Results:
    backend = kernels("padless.ops.linear_cross_entropy", projection_route(call.x, call.weight))
    backend.run(call, out, upstream, known)
    return out


def _empty_gradients(call: LossCall, wanted: Sequence[bool], fake: bool) -> Results:
    x, wide, sampled = call.x, wide_dtype(call.x.dtype), call.negatives is not None
    (items, width), classes, (of_x, of_weight, of_bias) = x.shape, class_count(call), wanted
    weight_grad = None
    if of_weight:
        allocate: Any = pooled_empty if x.is_cpu and not (fake or sampled) else x.new_empty
        weight_grad = allocate((classes, width), dtype=wide if sampled else call.weight.dtype)
    return Results(
        x_grad=x.new_empty(items, width) if of_x else None,
        weight_grad=weight_grad,
        bias_grad=x.new_empty(classes, dtype=wide) if of_bias else None,
        target_grad=x.new_empty(items, dtype=wide) if sampled and (of_weight or of_bias) else None,
    )


def _empty_results(call: LossCall, fake: bool = True) -> Results:
    items, wide = call.x.shape[0], wide_dtype(call.x.dtype)
    keeps_normalizers = call.for_backward and not any(call.early) and call.negatives is None
    return _empty_gradients(call, call.early, fake)._replace(
        loss=call.x.new_empty((items,) if call.reduction == "none" else (), dtype=wide),
        normalizers=call.x.new_empty(items, 2, dtype=wide) if keeps_normalizers else None,
    )


def _backward(given: BackwardPass) -> LossCall:
    call, wanted, upstream = given.call, given.wanted, given.grads.loss
    if upstream is None:
        return wanted._replace(x=None, weight=None, bias=None, log_q=None)
    needed = [wanted.x, wanted.weight, wanted.bias or wanted.log_q]
    if needed == call.early:
        found = _scale_early_gradients(given)
    else:
        found = _gradients(call, upstream.contiguous(), given.saved[0], needed)
    weight_grad, bias_grad = found.weight_grad, found.bias_grad
    if call.negatives is not None and found.target_grad is not None:
        if weight_grad is not None:
            weight_grad = table_gradient(call, call.x, found.target_grad, weight_grad)
        if bias_grad is not None:
            bias_grad = table_gradient(call, None, found.target_grad, bias_grad)
    log_q_grad = -bias_grad if wanted.log_q and bias_grad is not None else None
    return wanted._replace(x=found.x_grad, weight=weight_grad, bias=bias_grad, log_q=log_q_grad)


def _scale_early_gradients(given: BackwardPass) -> Results:
    call, saved, (upstream, *_), _, node = given
    found = Results(None, *saved)
    if getattr(node, "gradients_given", False):  # under retain_graph=True
        found = _gradients(call, None, None, call.early)
    if node is None or tracing() or _torch.observed():
        return Results(*[None if each is None else each * upstream for each in found])
    # The saved tensors themselves become the gradients, so that no second copy is made. Through
    # `data` autograd does not see them change, and so lets a second backward pass begin.
    node.gradients_given = True
    if upstream.is_cpu and upstream.item() == 1:
        return Results(*[None if each is None else each.data for each in found])
    return Results(*[None if each is None else each.data.mul_(upstream) for each in found])


@define_op(
    "linear_cross_entropy",
    fake=_empty_results,
    save=lambda call, results: (call, results[1:]),
    backward=_backward,
    reference=lambda call: Results(_reference.linear_cross_entropy(call)),
    contiguous=True,
)
def fused_loss(call: LossCall) -> Results:
    return _run(call, _empty_results(call, fake=False), None, None)


@define_op(
    "linear_cross_entropy_backward",
    fake=lambda call, upstream, normalizers, wanted: _empty_gradients(call, wanted, fake=True),
    contiguous=True,
)
def _gradients(
    call: LossCall, upstream: Tensor | None, normalizers: Tensor | None, wanted: list[bool]
) -> Results:
    call = fused_loss.fields.map(Tensor.contiguous, call)
    return _run(call, _empty_gradients(call, wanted, fake=False), upstream, normalizers)

"""The definition of the update rules, in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from padless._core.dtypes import wide_dtype, widened
from padless.ops.tables._bounds import check_ids
from padless.ops.tables._reference import sum_by_id
from padless.ops.tables._rules import (
    ADAGRAD,
    ADAM,
    FTRL,
    ROWWISE_ADAGRAD,
    NextStep,
    Step,
    Update,
    make_step,
)


def update(op: str, updates: Sequence[Update], differentiable: bool = False) -> None:
    for each in updates:
        if each.rows is not None:
            check_ids(op, each.rows, each.target.rows)
    with torch.set_grad_enabled(differentiable):
        for each in updates:
            _update(each)


def _update(update: Update) -> None:
    """On a whole parameter this is elementwise, which is all that some tensor subclasses offer."""
    (step, param, state, count, width), rows, grad, keys, distinct = update
    if isinstance(step, NextStep):
        step = _take(step)
    if param.numel() == 0 or (step.kind == FTRL and step.lr <= 0):
        return
    shape = param.shape[:1] if step.kind == ROWWISE_ADAGRAD else param.shape
    tensors = [param, *(each if each.shape == shape else each.view(shape) for each in state)]
    grad = widened(grad)
    if rows is None:
        # Autograd may save these, and they are about to be overwritten.
        old = [each.clone() if torch.is_grad_enabled() else each for each in tensors]
    else:
        if not distinct:
            rows, grad = sum_by_id(rows, grad.reshape(-1, width))
        old = [each[rows] for each in tensors]
    grad = grad if grad.shape == old[0].shape else grad.reshape(old[0].shape)

    new, *new_state = _next_values(step, step.sign * grad.to(wide_dtype(param.dtype)), *old)
    if param.element_size() == 2 and is_plain(param) and not new.requires_grad:
        if keys is None:
            keys = torch.arange(count, device=param.device) if rows is None else rows
        rounded = round_stochastically(new.reshape(-1, width), keys, step.number, param.dtype)
        new = rounded.view(new.shape)
    for tensor, values in zip(tensors, (new, *new_state), strict=True):
        if rows is None:
            tensor.copy_(values)
        else:
            tensor[rows] = values.to(tensor.dtype)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its elements, as a kernel expects."""
    overrides = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not overrides and tensor.layout == torch.strided


def _next_values(step: Step, grad: Tensor, param: Tensor, *state: Tensor) -> list[Tensor]:
    param = widened(param)
    if isinstance(step.decay, Tensor) or step.decay:
        grad = grad + step.decay * param
    if step.kind == FTRL:
        return _ftrl(step, grad, step.shrink * param, *state)
    direction, new_state = _direction(step, grad, state)
    return [step.shrink * param - step.lr * direction, *new_state]


def _ftrl(step: Step, grad: Tensor, param: Tensor, total: Tensor, linear: Tensor) -> list[Tensor]:
    new_total = total + grad.square()
    before, after = total**step.power, new_total**step.power
    linear = linear + (grad + step.l2_shrinkage * param - (after - before) / step.lr * param)
    solution = (linear.sign() * step.l1 - linear) / (after / step.lr + step.l2)
    return [torch.where(linear.abs() <= step.l1, 0, solution), new_total, linear]


def _take(step: NextStep) -> Step:
    rule, number = step.rule, step.number
    if step.steps is not None:
        number = int(step.steps.add_(number))
    if step.rate is not None:
        rule = rule._replace(lr=rule.lr * float(step.rate))
    return make_step(rule, number, step.sparse)


def _direction(step: Step, grad: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    if step.kind == ADAGRAD:
        total = state[0] + grad.square()
        return grad / (total.sqrt() + step.eps), [total]
    if step.kind == ROWWISE_ADAGRAD:
        rows = grad.reshape(state[0].numel(), math.prod(grad.shape[1:]))
        total = state[0] + rows.square().mean(1).view_as(state[0])
        return (rows / (total.sqrt() + step.eps).view(-1, 1)).view_as(grad), [total]
    if not state:
        return grad, []
    first = step.beta1 * state[0] + step.one_minus_beta1 * grad
    if step.kind != ADAM:
        return grad + step.beta1 * first if step.nesterov else first, [first]
    seconds = [step.beta2 * state[1] + step.one_minus_beta2 * grad.square()]
    if len(state) == 3:
        seconds.append(torch.maximum(state[2], seconds[0]))
    return first / (seconds[-1].sqrt() + step.eps), [first, *seconds]


def round_stochastically(values: Tensor, keys: Tensor, number: int, dtype: torch.dtype) -> Tensor:
    """Round each float32 up or down to a `dtype`, so that on average nothing is lost.

    The threshold moves by the golden ratio each step, which covers [0, 1) more evenly than chance.
    """
    columns = torch.arange(values.shape[1], device=values.device)
    noise = (keys[:, None] * 0xC13FA9A9 + columns * 0x91E10DA5 + number * 0x9E3779B9) & 0xFFFFFFFF
    lost = 16 if dtype == torch.bfloat16 else 13
    size = values.abs()
    # This spaces subnormal float16s like normal ones.
    lift = torch.where(size < 2**-14, 2**-14, 0).to(size.dtype) if dtype == torch.float16 else 0
    bits = ((size + lift).view(torch.int32) + (noise >> (32 - lost)).int()) >> lost << lost
    return torch.where(values.isnan(), values, (bits.view(torch.float32) - lift).copysign(values))

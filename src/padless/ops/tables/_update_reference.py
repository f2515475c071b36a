"""The definition of the update rules, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from padless._core.dtypes import wide_dtype
from padless.ops.tables._reference import check_ids, sum_by_id
from padless.ops.tables._rules import (
    ADAGRAD,
    ADAM,
    ROWWISE_ADAGRAD,
    NextStep,
    Step,
    Update,
    make_step,
)


def update(op: str, updates: Sequence[Update]) -> None:
    for each in updates:
        if each.rows is not None:
            check_ids(op, each.rows, each.target.rows)
    for each in updates:
        _update(each)


def _update(update: Update) -> None:
    (step, param, state, count, width), rows, grad, keys, distinct = update
    if isinstance(step, NextStep):
        step = _take(step)
    if param.numel() == 0:
        return
    grad = grad.reshape(-1, width).to(wide_dtype(param.dtype))
    if rows is not None and not distinct:
        rows, grad = sum_by_id(rows, grad)
    if rows is None:
        rows = torch.arange(count, device=param.device)
    table, *state = (tensor.detach().view(count, -1) for tensor in (param, *state))

    old = table[rows].to(grad.dtype)
    grad = step.sign * grad + step.decay * old if step.decay else step.sign * grad
    direction, new_state = _direction(step, grad, [tensor[rows] for tensor in state])
    new = step.shrink * old - step.lr * direction
    if param.element_size() == 2:
        new = _round_stochastically(new, rows if keys is None else keys, step.number, param.dtype)
    for tensor, values in zip((table, *state), (new, *new_state), strict=True):
        tensor[rows] = values.to(tensor.dtype)


def _take(step: NextStep) -> Step:
    rule, number = step.rule, step.number
    if step.steps is not None:
        number = int(step.steps.add_(number))
    if step.rate is not None:
        rule = rule._replace(lr=rule.lr * float(step.rate))
    return make_step(rule, number, step.sparse)


def _direction(step: Step, grad: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    if step.kind in (ADAGRAD, ROWWISE_ADAGRAD):
        squares = grad.square()
        total = state[0] + (squares if step.kind == ADAGRAD else squares.mean(1, keepdim=True))
        return grad / (total.sqrt() + step.eps), [total]
    if not state:
        return grad, []
    first = step.beta1 * state[0] + step.one_minus_beta1 * grad
    if step.kind != ADAM:
        return grad + step.beta1 * first if step.nesterov else first, [first]
    seconds = [step.beta2 * state[1] + step.one_minus_beta2 * grad.square()]
    if len(state) == 3:
        seconds.append(torch.maximum(state[2], seconds[0]))
    return first / (seconds[-1].sqrt() + step.eps), [first, *seconds]


def _round_stochastically(values: Tensor, keys: Tensor, number: int, dtype: torch.dtype) -> Tensor:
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

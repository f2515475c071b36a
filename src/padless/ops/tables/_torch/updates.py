"""The update rules by the functions behind `torch.optim`: fused kernels, or else foreach ones.

Rows are gathered, and 16-bit parameters widened, so that those functions see only whole tensors of
float32 or float64.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from padless._core.dtypes import wide_dtype, widened
from padless._core.late_errors import await_checks
from padless.ops.tables import _update_reference
from padless.ops.tables._bounds import check_ids, on_device
from padless.ops.tables._rules import ADAGRAD, ADAM, ROWWISE_ADAGRAD, SGD, Step, Update
from padless.ops.tables._torch.sums import Uses, sum_distinct_rows


class _Batch(NamedTuple):
    """Tensors that take the same step, in place."""

    params: list[Tensor]
    grads: list[Tensor]
    states: list[list[Tensor]]  # a list for each of the rule's state tensors


@torch.no_grad()
def update(op: str, updates: Sequence[Update]) -> None:
    for each in updates:
        _check(op, each)
    if updates:
        await_checks(updates[0].grad)  # a lookup's bad id must not reach a parameter
    batches: dict[tuple[Any, ...], _Batch] = {}
    for each in updates:
        step, param, state, _, _ = each.target
        if not isinstance(step, Step) or step.kind not in _RULES:
            _update_reference.update(op, [each])
        elif each.rows is None and param.element_size() > 2:
            key = step, param.dtype, len(state)
            if key not in batches:
                batches[key] = _Batch([], [], [[] for _ in state])
            params, grads, states = batches[key]
            params.append(param)
            grads.append(each.grad if each.grad.shape == param.shape else each.grad.view_as(param))
            for tensors, tensor in zip(states, state, strict=True):
                tensors.append(tensor)
        elif param.numel():
            _update_copies(step, each)
    for (step, _, _), batch in batches.items():
        _RULES[step.kind](step, batch)


def _check(op: str, update: Update) -> None:
    """The fused kernels take sizes on trust."""
    (step, param, state, count, width), rows, grad, _, _ = update
    wide, size = wide_dtype(param.dtype), count * (1 if step.kind == ROWWISE_ADAGRAD else width)
    for tensor in state:
        if tensor.numel() != size or tensor.dtype != wide:
            raise ValueError(
                f"{op}: a parameter of shape {list(param.shape)} needs state of {size} {wide} "
                f"elements, got {tensor.numel()} {tensor.dtype}. Make a new optimizer after "
                "resizing a parameter."
            )
    size = width * (count if rows is None else rows.shape[0])
    if grad.numel() != size or grad.dtype not in (param.dtype, wide):
        raise ValueError(
            f"{op}: the gradient must be {size} elements of {param.dtype} or {wide}, "
            f"got {grad.numel()} of {grad.dtype}."
        )
    if rows is not None:
        check_ids(op, rows, count)


def _update_copies(step: Step, update: Update) -> None:
    (_, param, state, count, width), rows, grad, keys, distinct = update
    grad = widened(grad).view(-1, width)
    if rows is not None and not distinct and (on_device(rows) or (rows.diff() <= 0).any()):
        (rows, grad), keys = sum_distinct_rows(Uses(rows, grad), False), None
    stored = [tensor.view(count, -1) for tensor in (param, *state)]
    new = [widened(each if rows is None else each.index_select(0, rows)) for each in stored]
    _RULES[step.kind](step, _Batch(new[:1], [grad], [[tensor] for tensor in new[1:]]))
    if param.element_size() == 2:
        if keys is None:
            keys = torch.arange(count, device=param.device) if rows is None else rows
        new[0] = _update_reference.round_stochastically(new[0], keys, step.number, param.dtype)
    for tensor, values in zip(stored, new, strict=True):
        if rows is None:
            tensor.copy_(values)
        else:
            tensor.index_copy_(0, rows, values.to(tensor.dtype))


def _options(step: Step, batch: _Batch, *fused_on: str) -> dict[str, Any]:
    fused = batch.params[0].device.type in fused_on or None
    return {"lr": step.lr, "weight_decay": step.decay, "maximize": step.sign < 0, "fused": fused}


def _late_steps(batch: _Batch, fused: bool | None) -> list[Tensor]:
    """A `Step` has its bias corrections in `lr` and `eps`. At so late a step, torch's are 1."""
    device = batch.params[0].device if fused else "cpu"
    return [torch.full((), 1e30, dtype=torch.float32, device=device)] * len(batch.params)


def _sgd(step: Step, batch: _Batch) -> None:
    params, grads, states = batch
    # Without momentum a plain add is as fast.
    options = _options(step, batch, *("cpu", "cuda") if states else ())
    if step.nesterov and not options["fused"]:
        grads = [grad.clone() for grad in grads]  # the foreach form adds to them
    buffers: Any = states[0] if states else [None] * len(params)
    options.update(momentum=step.beta1, dampening=1 - step.one_minus_beta1)
    sgd(params, grads, buffers, nesterov=step.nesterov, **options)


def _adagrad(step: Step, batch: _Batch) -> None:
    params, grads, (sums,) = batch
    options = _options(step, batch, "cpu")
    steps = _late_steps(batch, options["fused"])
    adagrad(params, grads, sums, steps, lr_decay=0.0, eps=step.eps, **options)


def _rowwise_adagrad(step: Step, batch: _Batch) -> None:
    for param, grad, sums in zip(batch.params, batch.grads, batch.states[0], strict=True):
        if param.numel():
            param, grad, sums = (each.view(sums.numel(), -1) for each in (param, grad, sums))
            if step.decay:
                grad = grad.add(param, alpha=step.sign * step.decay)
            sums += grad.square().mean(1, keepdim=True)
            param.addcdiv_(grad, sums.sqrt().add_(step.eps), value=-step.sign * step.lr)


def _adam(step: Step, batch: _Batch) -> None:
    params, grads, (firsts, seconds, *most) = batch
    # A GPU's fused kernel takes `1 - beta` in the tensors' dtype: in float32, 1e-5 off for 0.999.
    exact_on = ("cpu", "cuda") if params[0].dtype == torch.float64 else ("cpu",)
    options = _options(step, batch, *exact_on)
    if step.shrink != 1:
        options |= {"weight_decay": (1 - step.shrink) / step.lr, "decoupled_weight_decay": True}
    adam(
        *(params, grads, firsts, seconds, most[0] if most else []),
        _late_steps(batch, options["fused"]),
        amsgrad=bool(most),
        beta1=step.beta1,
        beta2=step.beta2,
        eps=step.eps,
        **options,
    )


# Any other rule takes the reference.
_RULES: dict[int, Callable[[Step, _Batch], None]] = {
    SGD: _sgd,
    ADAGRAD: _adagrad,
    ROWWISE_ADAGRAD: _rowwise_adagrad,
    ADAM: _adam,
}

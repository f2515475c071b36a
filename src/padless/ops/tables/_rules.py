"""The update rules: their options, their state, and the numbers that a kernel needs for a step."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless._core.checks import check_choice
from padless._core.dtypes import wide_dtype
from padless._core.memory import prefer_huge_pages

# csrc/tables/update.cpp numbers these in the same way.
SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM, FTRL = range(5)

_COMMON = {"weight_decay": 0.0, "maximize": False}
_ADAGRAD = _COMMON | {"lr": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10}
_ADAM = _COMMON | {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
_FTRL = _COMMON | {
    "lr": 1e-3,
    "learning_rate_power": -0.5,
    "initial_accumulator_value": 0.1,
    "l1_regularization_strength": 0.0,
    "l2_regularization_strength": 0.0,
    "l2_shrinkage_regularization_strength": 0.0,
    "beta": 0.0,
}

# Each rule's kind, and its options with torch's defaults, or for FTRL TensorFlow's.
RULES: dict[str, tuple[int, dict[str, Any]]] = {
    "sgd": (SGD, _COMMON | {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False}),
    "adagrad": (ADAGRAD, _ADAGRAD),
    "rowwise_adagrad": (ROWWISE_ADAGRAD, _ADAGRAD),
    "adam": (ADAM, _ADAM | {"decoupled_weight_decay": False}),
    "adamw": (ADAM, _ADAM | {"weight_decay": 1e-2, "decoupled_weight_decay": True}),
    "ftrl": (FTRL, _FTRL),
}


class Rule(NamedTuple):
    """A kind of update and its options, which mean what they do in torch or TensorFlow."""

    kind: int
    lr: float
    weight_decay: float = 0.0
    maximize: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    amsgrad: bool = False
    decoupled_weight_decay: bool = False
    learning_rate_power: float = 0.0
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0


class Step(NamedTuple):
    """One step of a rule, with all that is the same for every element worked out.

    With `g = sign * grad + decay * param`, the moments become `beta1 * first + one_minus_beta1 * g`
    and `beta2 * second + one_minus_beta2 * g**2` where the rule has them, and the parameter becomes
    `shrink * param - lr * direction`. `_update_reference.py` has the directions. In SGD `beta1` is
    the momentum, and `one_minus_beta1` stands for `1 - dampening`.

    FTRL solves for the parameter instead. The last four fields are its own: the power of its
    accumulator, and what multiplies the L1, L2 and shrinkage terms' gradients.
    """

    kind: int
    number: int
    lr: float
    sign: float
    decay: float
    shrink: float
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    eps: float
    nesterov: bool
    power: float
    l1: float
    l2: float
    l2_shrinkage: float


class NextStep(NamedTuple):
    """A step that a GPU works out for itself, so that it can refuse it, and a CUDA graph repeat it.

    Attributes:
        steps: The float64 count of steps so far, which the GPU advances, or None.
        number: What to add to that count for this step's number.
        rate: A float64 that multiplies the rule's `lr`, or None.
    """

    kind: int
    rule: Rule
    sparse: bool
    steps: Tensor | None
    number: int
    rate: Tensor | None


class Target(NamedTuple):
    """A parameter and its state, in the order of `state_names`, read as `[rows, width]`."""

    step: Step | NextStep
    param: Tensor
    state: list[Tensor]
    rows: int
    width: int


class Update(NamedTuple):
    """A target and its gradient.

    Attributes:
        rows: `[U]` int64, or None for all of them. Their range is not checked yet.
        grad: `U * width` elements, in the dtype of the parameter or of its state.
        keys: `[U]` int64 that seed the rounding of 16-bit rows, if not `rows` themselves.
        distinct: Whether no row can repeat. The gradients of one that does are summed first.
    """

    target: Target
    rows: Tensor | None
    grad: Tensor
    keys: Tensor | None = None
    distinct: bool = True


def make_rule(op: str, name: str, **options: Any) -> Rule:
    """The rule called `name`, one of `RULES`, with checked options and defaults for the rest."""
    check_choice(op, "optimizer", name, RULES)
    kind, defaults = RULES[name]
    if kind == FTRL:  # TensorFlow's spellings
        options["lr"] = options.pop("learning_rate", options.get("lr", defaults["lr"]))
        if options.get("weight_decay") is None:
            options["weight_decay"] = 0.0
    for option, value in options.items():
        if option not in defaults:
            raise TypeError(f"{op}: {name} has no option {option!r}, only {', '.join(defaults)}.")
        if option == "betas":
            if not isinstance(value, (tuple, list)) or len(value) != 2:
                raise TypeError(f"{op}: betas must be a pair of numbers, got {value!r}.")
            options[option] = tuple(_number(op, "betas", beta, below=1) for beta in value)
        elif isinstance(defaults[option], bool):
            options[option] = bool(value)
        elif option == "learning_rate_power":
            options[option] = real_number(op, option, value)
            if not -math.inf < options[option] <= 0:
                raise ValueError(f"{op}: {option} must be at most 0 and finite, got {value!r}.")
        else:
            options[option] = _number(op, option, value)
    rule = Rule(kind, **defaults | options)
    if rule.nesterov and (rule.momentum == 0 or rule.dampening != 0):
        raise ValueError(
            f"{op}: nesterov needs a momentum above 0 and no dampening, "
            f"got momentum={rule.momentum} and dampening={rule.dampening}."
        )
    return rule


def real_number(op: str, name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value.detach())
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}.")
    return float(value)


def _number(op: str, name: str, value: Any, below: float = math.inf) -> float:
    number = real_number(op, name, value)
    if not 0 <= number < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{op}: {name} must be at least 0 and {limit}, got {value!r}.")
    return number


def state_names(rule: Rule) -> tuple[str, ...]:
    """The rule's state tensors, under the names that torch or Keras gives them."""
    if rule.kind == SGD:
        return ("momentum_buffer",) if rule.momentum else ()
    if rule.kind == ADAM:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + rule.amsgrad]
    return ("accumulator", "linear") if rule.kind == FTRL else ("sum",)


def initial_value(rule: Rule, name: str) -> float:
    """Every element of the state tensor `name`, before the first step."""
    return 0.0 if name == "linear" else rule.initial_accumulator_value


def state_shape(rule: Rule, param: Tensor) -> torch.Size:
    return param.shape[:1] if rule.kind == ROWWISE_ADAGRAD else param.shape


def new_state(rule: Rule, name: str, param: Tensor) -> Tensor:
    """The state tensor `name`, as it is before the first step."""
    dtype = wide_dtype(param.dtype)
    state = torch.empty(state_shape(rule, param), dtype=dtype, device=param.device)
    return prefer_huge_pages(state).fill_(initial_value(rule, name))


def make_step(rule: Rule, number: int, sparse: bool) -> Step:
    """The `number`th step of a rule, counted from 1. Options that are tensors stay in autograd."""
    lr, eps = rule.lr / (1 + (number - 1) * rule.lr_decay), rule.eps
    beta1, beta2 = rule.momentum, 0.0
    one_minus_beta1 = 1 - rule.dampening if number > 1 else 1.0
    if rule.kind == ADAM:
        beta1, beta2 = rule.betas
        one_minus_beta1, correction = 1 - beta1, (1 - beta2**number) ** 0.5
        lr = lr * (correction / (1 - beta1**number))
        eps = (
            eps if sparse else eps * correction
        )  # torch's SparseAdam and Adam differ in this alone
    decay, shrink = rule.weight_decay, 1.0
    if rule.decoupled_weight_decay or rule.kind == FTRL:
        decay, shrink = 0.0, 1 - rule.lr * decay
    sign = -1.0 if rule.maximize else 1.0
    return Step(
        rule.kind,
        number,
        lr,
        sign,
        decay,
        shrink,
        beta1,
        one_minus_beta1,
        beta2,
        1 - beta2,
        eps,
        rule.nesterov,
        -rule.learning_rate_power,
        rule.l1_regularization_strength,
        2 * rule.l2_regularization_strength + (rule.beta / lr if lr else 0.0),
        2 * rule.l2_shrinkage_regularization_strength,
    )


def make_target(step: Step | NextStep, param: Tensor, state: list[Tensor], sparse: bool) -> Target:
    shape = param.shape
    if shape and (sparse or step.kind == ROWWISE_ADAGRAD):
        return Target(step, param, state, shape[0], math.prod(shape[1:]))
    return Target(step, param, state, 1, param.numel())

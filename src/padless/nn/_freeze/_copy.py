"""Copying a model without what only training needs."""

import contextlib
import copy
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from padless import _torch

_HOOK_REMOVERS = (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm, prune.remove)


def copy_of(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy without wrappers, optimizers or gradients. `memo` is `copy.deepcopy`'s."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(weight):
                raise ValueError(
                    f"freeze: {type(module).__name__}.{name} is not initialized. Call the model "
                    "once first."
                )
        for value in vars(module).values():
            if isinstance(value, torch.optim.Optimizer):
                memo[id(value)] = None
    with _Detaching():
        for module in reversed(list(model.modules())):  # inner wrappers first
            if (inner := _unwrapped(module)) is not module:
                memo[id(module)] = copy.deepcopy(inner, memo)
        copied = copy.deepcopy(model, memo)
        # A function is not copied, so a compiled method would still run the original.
        for module in copied.modules():
            for name, value in vars(module).items():
                if inspect.isfunction(value) and (inner := _torch.uncompiled(value)) is not value:
                    vars(module)[name] = copy.deepcopy(inner, memo)
    return copied


def _unwrapped(module: Any) -> nn.Module:
    """What DDP, DataParallel and `torch.compile` wrap."""
    is_parallel = type(module) in (nn.parallel.DistributedDataParallel, nn.DataParallel)
    inner = module.module if is_parallel else _torch.uncompiled(module)
    return module if inner is module else _unwrapped(inner)


class _Detaching(torch.overrides.TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a graph, such as the state kept from the last batch."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and args[0].requires_grad:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def localize(model: nn.Module) -> None:
    """Take a snapshot of the tables that are on a cluster, which a deep copy still shares."""
    if (distributed := sys.modules.get("padless.distributed")) is not None:
        distributed.to_local(model)


def bake_weights(model: nn.Module) -> None:
    """Turn the weights that are computed at every call into parameters."""
    for module in list(model.modules()):
        if parametrize.is_parametrized(module):
            # `remove_parametrizations` would edit the class, which the original model shares.
            names: Any = module.parametrizations
            weights = {name: getattr(module, name).detach().contiguous() for name in names}
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            _torch.drop_weight_norm_hook(module)
            for name, weight in weights.items():
                setattr(module, name, nn.Parameter(weight))
        for name in [name for name, value in vars(module).items() if isinstance(value, Tensor)]:
            for remove in _HOOK_REMOVERS:
                with contextlib.suppress(ValueError):  # no such hook computes it
                    remove(module, name)

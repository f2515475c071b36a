"""`freeze`: a copy of a model for inference.

A layer takes part by defining `_frozen(self, dtype: torch.dtype | None) -> nn.Module`. It is called
once, on the copy's own layer, which is in evaluation mode and whose weights are plain parameters
that need no gradient. It may change that layer and return it, or return another, which then gets
its forward hooks. It is also called on a user's subclass, whose methods it must keep.
"""

import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from padless import _torch
from padless.nn._accelerate import accelerate
from padless.nn._freeze._copy import bake_weights, copy_of, localize
from padless.nn._freeze._tables import finish_int8, new_tables

__all__ = ["freeze"]

Model = TypeVar("Model", bound=nn.Module)


def freeze(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Return a copy of `model` for inference, with its weights prepared once.

    The copy shares no memory with `model`, needs no `torch.no_grad()`, refuses to be trained, and
    may be called from many threads at once. torch's layers become padless's, as in `accelerate`.
    Computed weights are computed once, and DDP's and `torch.compile`'s wrappers are left out.

    Args:
        dtype: None keeps the model's dtypes, and `torch.float32` converts to that. `torch.int8`
            quantizes recurrent layers, embedding tables, and what `linear_topk` scans. Inputs and
            results stay floating point.

    Example:
        >>> served = freeze(nn.Embedding(1000, 16), torch.int8)
        >>> rows = served(torch.tensor([3, 5]))
        >>> rows.dtype, rows.requires_grad
        (torch.float32, False)
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"freeze: model must be a torch.nn.Module that is not TorchScript, got "
            f"{type(model).__name__}."
        )
    if dtype is not None and dtype is not torch.float32 and dtype is not torch.int8:
        kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise kind(f"freeze: dtype must be None, torch.float32 or torch.int8, got {dtype!r:.80}.")
    with torch.inference_mode(False), torch.no_grad():
        # Tables go straight to int8, and never have a second float copy.
        tables = new_tables(model, dtype, is_copy=False)
        frozen = copy_of(model, {id(weight): table for weight, table in tables})
        localize(frozen)
        frozen.eval()
        bake_weights(frozen)
        if dtype is torch.float32:
            frozen.float()
        for parameter in frozen.parameters():
            parameter.requires_grad = False
        frozen = _replace_layers(accelerate(frozen), dtype, "", {})
        if dtype is torch.int8:
            finish_int8(frozen)
    for module in frozen.modules():
        module.training = False
        refusal = _OnlyFalse(module)
        vars(module).update(train=refusal, requires_grad_=refusal, _is_frozen=True)
    return frozen  # type: ignore[return-value]


def _replace_layers(
    module: Any, dtype: torch.dtype | None, path: str, done: dict[nn.Module, nn.Module]
) -> nn.Module:
    if module in done:
        return done[module]
    done[module], children = module, _torch.own_modules(module)
    for name, child in children.items():
        if child is not None:
            children[name] = _replace_layers(child, dtype, f"{path}{name}.", done)
    if callable(getattr(type(module), "_frozen", None)):
        if dtype is torch.int8:
            for name, weight in module.named_parameters(recurse=False):
                _check_finite(f"{path}{name}", weight)
        done[module] = module._frozen(dtype)
        _torch.give_forward_hooks(module, done[module])
    return done[module]


def _check_finite(name: str, weight: torch.Tensor) -> None:
    is_float = type(weight) is nn.Parameter and not weight.is_meta  # and not yet an int8 table
    if is_float and not (finite := weight.isfinite()).all():
        raise ValueError(
            f"freeze: int8 needs finite weights, but {name} holds {weight[~finite][0].item()}."
        )


class _OnlyFalse:
    """Stands in for a frozen module's `train` and `requires_grad_`. Pickles name this class."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # so that dropping a model frees its tables at once

    def __call__(self, mode: bool = True, *, requires_grad: bool = True) -> Any:
        if mode and requires_grad:
            raise RuntimeError(
                f"This {type(self._module()).__name__} is frozen for inference, and cannot be "
                "trained. Train the original model, and call padless.freeze again."
            )
        return self._module()

    def __reduce__(self) -> tuple[Any, ...]:
        return _OnlyFalse, (self._module(),)

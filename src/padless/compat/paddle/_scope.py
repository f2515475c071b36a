"""Where tables that are known by name live."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from padless import _torch
from padless._core.initializers import initialize
from padless.compat.paddle._arguments import table_dtype, table_size


@dataclass(frozen=True, eq=False)
class ParamAttr:
    """How a table is named and created. The arguments are Paddle's.

    Args:
        name: Its name in the scope. Without one, it is that of its place in the `scope_guard`.
        initializer: A function that fills a tensor in place, as those of `torch.nn.init` do, or
            the values to copy.
        learning_rate: Must be 1. An optimizer's parameter groups set rates and weight decay.
        regularizer: Must be None.
        trainable: If false, the table gets no gradient.
        do_model_average: Must be true, as must `need_clip`: you choose what to average and clip.
    """

    name: str | None = None
    initializer: Any = None
    learning_rate: float = 1.0
    regularizer: None = None
    trainable: bool = True
    do_model_average: bool = True
    need_clip: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise TypeError(f"ParamAttr: name must be a string or None, got {self.name!r:.80}.")
        for name in ("learning_rate", "regularizer", "do_model_average", "need_clip"):
            given, default = getattr(self, name), getattr(ParamAttr, name)
            if given != default:
                raise NotImplementedError(
                    f"ParamAttr: {name} must be {default}, got {given!r:.80}. Give the table a "
                    "parameter group of its own in the optimizer."
                )


class Scope(nn.Module):
    """Tables by name. It is a module, so they train, move and save with the model that holds it.

    An optimizer sees only the tables that exist when it is made. Before that, run the model once,
    call `create_parameter`, or load a state dict, which adds the tables that the scope lacks.

    Example:
        >>> scope = Scope()
        >>> table = scope.create_parameter("words", [100, 8])
        >>> scope["words"] is table, list(scope.state_dict())
        (True, ['words'])
    """

    def __contains__(self, name: str) -> bool:
        return _key(name) in _torch.own_parameters(self)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(
                f"Scope: no table is named {name!r}; it has {list(_torch.own_parameters(self))}."
            )
        return getattr(self, _key(name))

    def create_parameter(
        self,
        name: str,
        size: Sequence[int],
        dtype: Any = "float32",
        device: torch.device | str | None = None,
        *,
        initializer: Any = None,
    ) -> Tensor:
        """Add a `[V, D]` table, by default as Paddle's: uniform within `sqrt(6 / (V + D))` of 0.

        Args:
            initializer: As in `ParamAttr`.
        """
        op = "Scope.create_parameter"
        if not name or hasattr(self, _key(name)):
            raise ValueError(f"{op}: the name {name!r} is empty or taken. Choose another.")
        size, dtype = table_size(op, size), table_dtype(op, dtype)
        bound = math.sqrt(6 / sum(size))
        with torch.inference_mode(False):  # a table first used in evaluation must still train
            table = torch.empty(size, dtype=dtype, device=device).uniform_(-bound, bound)
            initialize(op, name, table, initializer)
            self.register_parameter(_key(name), nn.Parameter(table))
        return self[name]

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={list(table.shape)}" for key, table in self.named_parameters())

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for path, saved in state_dict.items():
            key = path.removeprefix(prefix)
            is_table = isinstance(saved, Tensor) and saved.is_floating_point() and saved.dim() == 2
            if is_table and path.startswith(prefix) and "." not in key and not hasattr(self, key):
                with torch.inference_mode(False):
                    self.register_parameter(key, nn.Parameter(torch.empty_like(saved)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _key(name: str) -> str:
    """Paddle's names often hold dots, which in a state dict separate modules."""
    return name.replace("%", "%25").replace(".", "%2E")


class _Current(threading.local):
    def __init__(self, scope: Scope) -> None:  # runs again in each thread, with the same argument
        self.scope = scope
        # Within a guard: for each unnamed call so far, a mark if a backward pass followed it.
        self.unnamed: list[list[bool]] | None = None


_current = _Current(Scope())


def global_scope() -> Scope:
    """The scope in which names are looked up: the process's own, unless a `scope_guard` is open."""
    return _current.scope


def next_name(op: str) -> str:
    """The name that Paddle gives the table of the next unnamed call in this `scope_guard`."""
    if _current.unnamed is None:
        raise ValueError(
            f"{op}: outside a scope_guard, each call with no name would make a new table that "
            "never trains. Open `with scope_guard(scope):` in each forward pass, or pass your own "
            "table, param_attr=torch.nn.Parameter(...), or a name, param_attr='words'."
        )
    name = f"{op}_{len(_current.unnamed)}.w_0"
    if name not in _current.scope and any(_current.unnamed):
        raise RuntimeError(
            f"{op}: a call with no name came after a backward pass in the same scope_guard, so "
            "each step would get a new table. Open the guard around each forward pass instead."
        )
    _current.unnamed.append([])
    return name


def watch_backward(result: Tensor) -> None:
    """Tell `next_name` when a backward pass reaches `result`."""
    if _current.unnamed and result.requires_grad and not torch.compiler.is_compiling():
        reached = _current.unnamed[-1]
        result.register_hook(lambda _: reached.append(True))


@contextmanager
def scope_guard(scope: Scope) -> Iterator[Scope]:
    """Within the block, and in this thread, look names up in `scope`.

    The nth call with no name gets the nth unnamed table, counting afresh in each block. So open
    one around each forward pass, and not around the training loop.
    """
    if not isinstance(scope, Scope):
        raise TypeError(f"scope_guard: scope must be a Scope, got {type(scope).__name__}.")
    outer = _current.scope, _current.unnamed
    _current.scope, _current.unnamed = scope, []
    try:
        yield scope
    finally:
        _current.scope, _current.unnamed = outer

"""Where tables that are known by name live."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from padless.compat.paddle._arguments import table_dtype, table_size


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
        return _key(name) in self._parameters

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(f"Scope: no table is named {name!r}; it has {list(self._parameters)}.")
        return getattr(self, _key(name))

    def create_parameter(
        self,
        name: str,
        size: Sequence[int],
        dtype: Any = "float32",
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Add a `[V, D]` table, drawn as Paddle's are: uniform within `sqrt(6 / (V + D))` of 0."""
        op = "Scope.create_parameter"
        if not name or hasattr(self, _key(name)):
            raise ValueError(f"{op}: the name {name!r} is empty or taken. Choose another.")
        size, dtype = table_size(op, size), table_dtype(op, dtype)
        bound = math.sqrt(6 / sum(size))
        with torch.inference_mode(False):  # a table first used in evaluation must still train
            table = torch.empty(size, dtype=dtype, device=device).uniform_(-bound, bound)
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


_current = _Current(Scope())


def global_scope() -> Scope:
    """The scope in which names are looked up: the process's own, unless a `scope_guard` is open."""
    return _current.scope


@contextmanager
def scope_guard(scope: Scope) -> Iterator[Scope]:
    """Within the block, and in this thread, look names up in `scope`."""
    if not isinstance(scope, Scope):
        raise TypeError(f"scope_guard: scope must be a Scope, got {type(scope).__name__}.")
    outer, _current.scope = _current.scope, scope
    try:
        yield scope
    finally:
        _current.scope = outer

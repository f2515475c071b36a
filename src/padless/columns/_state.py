"""The variables and other state that a layer keeps for its columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from padless import _torch
from padless._core.initializers import initialize
from padless.columns._base import FeatureColumn

Initializer: TypeAlias = Callable[[Tensor], object] | Tensor


class Scope(nn.Module):
    """What one column, or several that share a `state_name`, have created."""

    _table_names = ("embedding_weights",)  # for `freeze`


class State(nn.Module):
    """Holds what columns create, so that it trains, moves and is saved with their layer.

    It is `layer.state`, and a variable's key in the state dict is `state.COLUMN.NAME`.
    """

    _like: Tensor

    def __init__(self, like: Tensor, trainable: bool) -> None:
        super().__init__()
        # An empty tensor follows the layer through `.to`, even if there are no variables.
        self.register_buffer("_like", like.new_empty(0), persistent=False)
        self._trainable = trainable
        # For each of the layer's columns, those that created state for it: itself, or any it wraps.
        self._creators: dict[str, list[FeatureColumn]] = {}
        self._building: tuple[list[FeatureColumn], State | None] | None = None

    @property
    def device(self) -> torch.device:
        """The layer's device."""
        # A loader that assigns tensors leaves what is not saved on the meta device.
        like = next(self.parameters(), self._like) if self._like.is_meta else self._like
        return like.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the layer's result and, by default, of its variables."""
        return self._like.dtype

    @property
    def trainable(self) -> bool:
        """False if the layer was made with `trainable=False`."""
        return self._trainable

    def create_variable(
        self,
        column: FeatureColumn,
        name: str,
        shape: Sequence[int],
        initializer: Initializer | None = None,
        *,
        dtype: torch.dtype | None = None,
        trainable: bool = True,
    ) -> nn.Parameter:
        """Create a parameter for `column`, or return the one that it shares with another.

        Args:
            initializer: A function that fills a tensor in place, as those of `torch.nn.init` do;
                or a tensor of values to copy; or a Parameter, which becomes the variable itself.
                By default, zeros.
        """
        op, shape = f"column {column.name!r}", tuple(shape)
        scope = self._scope_to_fill(column)
        variable = _torch.own_parameters(scope).get(_attribute(name))
        if variable is None and isinstance(initializer, nn.Parameter):
            variable = initializer
        if variable is None:
            values = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
            initialize(op, name, values, initializer)
            learns = trainable and self._trainable and values.is_floating_point()
            variable = nn.Parameter(values, requires_grad=learns)
        if variable.shape != shape:
            raise ValueError(
                f"{op}: variable {name!r} must have shape {list(shape)}, but the one that it "
                f"shares has {list(variable.shape)}."
            )
        setattr(scope, _attribute(name), variable)
        return variable

    def get_variable(self, column: FeatureColumn, name: str) -> Tensor:
        """The variable that `column` created under `name`."""
        return self.get_resource(column, name)

    def add_resource(self, column: FeatureColumn, name: str, resource: Any) -> None:
        """Keep any object for `column`. A module becomes a submodule of the layer, as it is."""
        scope = self._scope_to_fill(column)
        if not hasattr(scope, _attribute(name)):
            setattr(scope, _attribute(name), resource)

    def has_resource(self, column: FeatureColumn, name: str) -> bool:
        """Whether `column`, or one that shares its `state_name`, has created `name`."""
        return hasattr(
            _torch.own_modules(self).get(_attribute(column.state_name)), _attribute(name)
        )

    def get_resource(self, column: FeatureColumn, name: str) -> Any:
        """The object that `column` added under `name`."""
        scope = _torch.own_modules(self).get(_attribute(column.state_name))
        resource = getattr(scope, _attribute(name), scope)
        if resource is scope:
            raise KeyError(
                f"column {column.name!r} has created nothing named {name!r} in this layer. A "
                "column that wraps another must call its create_state."
            )
        return resource

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, metadata: Any, *args: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        loaded = [value for value in state_dict.values() if isinstance(value, Tensor)]
        assigned = metadata.get("assign_to_params_buffers") or next(self.parameters(), None) is None
        if self._like.is_meta and assigned:
            self._like = self._like.new_empty(0, device=loaded[0].device if loaded else "cpu")

    def _build(self, columns: Sequence[FeatureColumn], old: State | None, kept: set[str]) -> None:
        """Take the state of the `kept` columns from `old`, and have the others create theirs."""
        for column in sorted(columns, key=lambda column: column.name not in kept):
            creators = self._creators[column.name] = []
            self._building = (creators, old)
            if old is not None and column.name in kept:
                for creator in old._creators[column.name]:
                    self._scope_to_fill(creator)
            else:
                with torch.inference_mode(False):
                    column.create_state(self)
        self._building = None
        # The order of the parameters is that of an optimizer's saved state, so it must not depend
        # on which columns were replaced.
        for key in sorted(_torch.own_modules(self)):
            _torch.own_modules(self)[key] = _torch.own_modules(self).pop(key)

    def _follow(self, swapped: dict[int, FeatureColumn]) -> None:
        """Hand each column's state to its copy. `swapped` has the copies by the originals' `id`."""
        for creators in self._creators.values():
            creators[:] = [swapped.get(id(creator), creator) for creator in creators]

    def _scope_to_fill(self, column: FeatureColumn) -> nn.Module:
        if self._building is None:
            raise RuntimeError(f"column {column.name!r}: state can be made only in create_state.")
        creators, old = self._building
        creators.append(column)
        key = _attribute(column.state_name)
        if key not in _torch.own_modules(self):
            earlier = [] if old is None else old._creators.values()
            if old is not None and any(column is other for group in earlier for other in group):
                self.add_module(key, _torch.own_modules(old)[key])
            else:
                self.add_module(key, Scope().train(self.training))
        return self.get_submodule(key)


_RESERVED = frozenset(dir(State(torch.empty(0), True)))


def _attribute(name: str) -> str:
    """`name` in a form that a module accepts as an attribute. No two names get the same."""
    name = name.replace("%", "%25").replace(".", "%2E")
    return f"{name}%" if name in _RESERVED else name

"""A growing table that has left its cluster, for serving."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from padless.distributed._initializers import initial_rows
from padless.distributed._spec import Spec
from padless.ops.embedding import embedding
from padless.ops.tables import Int8Table, empty_int8_table


class FrozenTable(nn.Module):
    """The rows that a table had, and a fixed index of their ids. `to_local` makes these.

    An id with no row reads what it would in evaluation on the cluster. Loading a state dict
    replaces the ids and the rows, however many there are.

    Attributes:
        ids: `[V]` int64, ascending.
        weight: `[V, dim]`, the row of each. It is a buffer, so it is not trained.
    """

    ids: Tensor
    weight: Tensor
    _table_names = ("weight",)  # for `freeze`

    def __init__(
        self,
        name: str,
        ids: Tensor,
        weight: Tensor,
        seed: int,
        init_std: float,
        initial_values: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.name, self.dim, self.seed, self.init_std = name, weight.shape[1], seed, init_std
        self.register_buffer("ids", ids)
        self.register_buffer("weight", weight)
        self._set_initial_values(initial_values)

    def forward(self, ids: Tensor) -> Tensor:
        """The `[N, dim]` rows of `[N]` int64 ids."""
        if self.ids.shape[0] == 0:
            return self._initial(ids)
        places = self._search(ids)
        rows, unknown = self._rows(places), self.ids.index_select(0, places) != ids
        if torch.compiler.is_compiling() or not ids.is_cpu:  # no size may depend on the ids
            return torch.where(unknown[:, None], self._initial(ids), rows)
        return rows.index_put_((unknown,), self._initial(ids[unknown]))

    def _rows(self, places: Tensor) -> Tensor:
        if isinstance(weight := self.weight, Int8Table):
            return embedding(places, weight)
        return weight.index_select(0, places)

    def _keep_rows(self, ids: Tensor, places: Tensor) -> None:
        """Become the table of `ids`, whose rows are those now at `places`."""
        weight = self.weight
        kept = weight.take_rows(places) if isinstance(weight, Int8Table) else self._rows(places)
        self.ids, self.weight = ids, kept

    def _search(self, ids: Tensor) -> Tensor:
        """The position of each id in `self.ids`, or some other position if it is not there."""
        size = self.ids.shape[0]
        if not torch.compiler.is_exporting():
            return torch.searchsorted(self.ids, ids).clamp_max(size - 1)
        places = torch.zeros_like(ids)  # ONNX has no searchsorted, so unroll a binary search
        while size > 1:
            middle = places + size // 2
            places = torch.where(self.ids.index_select(0, middle) <= ids, middle, places)
            size -= size // 2
        return places

    def _initial(self, ids: Tensor) -> Tensor:
        values = getattr(self, "_initial_values", None)  # pickles of 0.1.0 lack it
        return initial_rows(ids, self.dim, self.seed, self.init_std, self.weight.dtype, values)

    def _set_initial_values(self, values: Tensor | None) -> None:
        values = None if values is None else values.to(self.weight)
        self.register_buffer("_initial_values", values, persistent=False)

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.ids.shape[0]}, {self.dim}"

    def get_extra_state(self) -> Tensor:
        """The seed and `init_std`; and then any initializer's number of columns, and its values."""
        state = [self.seed, self.init_std]
        if (values := getattr(self, "_initial_values", None)) is not None:
            state += [values.shape[0], *values.flatten().tolist()]
        return torch.tensor(state, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.seed, self.init_std = int(state[0]), float(state[1])
        self._set_initial_values(state[3:].view(int(state[2]), -1) if state.shape[0] > 2 else None)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        ids, weight = state_dict.get(f"{prefix}ids"), state_dict.get(f"{prefix}weight")
        if is_int8 := isinstance(self.weight, Int8Table):
            weight = state_dict.get(f"{prefix}weight_int8", weight)
        if ids is not None and weight is not None and weight.shape == (*ids.shape, self.dim):
            new = empty_int8_table if is_int8 else torch.empty
            self.ids = self.ids.new_empty(ids.shape)
            self.weight = new(*weight.shape, dtype=self.weight.dtype, device=self.weight.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def frozen_table(spec: Spec, ids: Tensor, weight: Tensor) -> FrozenTable:
    if spec.admit_after > 1:  # an id with no row reads zeros
        return FrozenTable(spec.name, ids, weight, spec.seed, 0.0)
    return FrozenTable(spec.name, ids, weight, spec.seed, spec.init_std, spec.initial_values)

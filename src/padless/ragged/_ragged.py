"""The `Ragged` class."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from padless.ragged import _checks
from padless.ragged._checks import Integers


class Ragged:
    """`B` sequences of any lengths, laid end to end."""

    __slots__ = ("_known_longest", "_offsets", "_values")

    _values: Any
    _offsets: Tensor
    _known_longest: int | None

    def __init__(self, values: Tensor | Ragged, offsets: Integers) -> None:
        total = _count_items("Ragged", values)
        offsets = _checks.as_integers("Ragged", "offsets", offsets)
        offsets, self._known_longest = _checks.checked_offsets("Ragged", offsets, total)
        self._values = values
        self._offsets = offsets.to(values.device)

    @staticmethod
    def _trusted(values: Any, offsets: Tensor, longest: int | None = None) -> Ragged:
        """Assemble a batch from parts that are known to agree."""
        batch = object.__new__(Ragged)
        batch._values = values
        batch._offsets = offsets
        batch._known_longest = longest
        return batch

    @staticmethod
    def from_lengths(values: Tensor | Ragged, lengths: Integers) -> Ragged:
        op = "Ragged.from_lengths"
        total = _count_items(op, values)
        lengths = _checks.as_integers(op, "lengths", lengths)
        offsets, longest = _checks.offsets_from_lengths(op, lengths, total=total)
        return Ragged._trusted(values, offsets.to(values.device), longest)

    @staticmethod
    def from_list(rows: Iterable[Any]) -> Ragged:
        rows = list(rows)
        if rows and isinstance(rows[0], Tensor):
            values = torch.cat(rows)
        else:
            values = torch.tensor(list(chain.from_iterable(rows)))
        return Ragged.from_lengths(values, [len(row) for row in rows])

    @property
    def values(self) -> Any:
        """The items of all rows, end to end: a `[N, ...]` tensor, or a Ragged of `N` rows."""
        return self._values

    @property
    def offsets(self) -> Tensor:
        """`[B + 1]` int64: row `b` is `values[offsets[b]:offsets[b + 1]]`."""
        return self._offsets

    @property
    def lengths(self) -> Tensor:
        """`[B]` int64: the number of items in each row."""
        return self._offsets[1:] - self._offsets[:-1]

    @property
    def flat_values(self) -> Tensor:
        """The innermost tensor: `values`, unless that is itself a Ragged."""
        values = self._values
        return values.flat_values if isinstance(values, Ragged) else values

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._offsets.device

    @property
    def _levels(self) -> tuple[Tensor, ...]:
        """The offsets of each ragged dimension, outermost first."""
        values = self._values
        return (self._offsets, *values._levels) if isinstance(values, Ragged) else (self._offsets,)

    @property
    def _longest(self) -> int | None:
        """The longest length, if the host knows it without waiting for a device."""
        if torch.compiler.is_compiling():
            return None
        if self._known_longest is None and self._offsets.is_cpu:
            self._known_longest = _checks.longest_row(self._offsets)
        return self._known_longest

    def __len__(self) -> int:
        return self._offsets.shape[0] - 1

    def with_values(self, values: Tensor | Ragged) -> Ragged:
        """The same rows over other values, one for each of the present ones."""
        op = "Ragged.with_values"
        count, expected = _count_items(op, values), _count_items(op, self._values)
        if count != expected:
            raise ValueError(f"{op}: the rows hold {expected} items, but values has {count}.")
        offsets = self._offsets
        if values.device != offsets.device:
            offsets = offsets.to(values.device)
        # Reading the remembered length while tracing would specialise the graph on it.
        longest = None if torch.compiler.is_compiling() else self._known_longest
        return Ragged._trusted(values, offsets, longest)

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        values = self._values.to(*args, **kwargs)
        return Ragged._trusted(values, self._offsets.to(values.device), self._longest)

    def unbind(self) -> tuple[Any, ...]:
        return self._values.split(self.lengths.tolist()) if len(self) else ()

    def tolist(self) -> list[Any]:
        items = self._values.tolist()
        return [items[start:end] for start, end in pairwise(self._offsets.tolist())]


def _count_items(op: str, values: Tensor | Ragged) -> int:
    if isinstance(values, Ragged):
        return values._offsets.shape[0] - 1
    if not isinstance(values, Tensor):
        raise TypeError(
            f"{op}: values must be a tensor or a Ragged, got {type(values).__name__}. "
            "Ragged.from_list takes lists and arrays."
        )
    shape = values.shape
    if not shape:
        raise ValueError(f"{op}: values must have shape [N, ...], got a scalar.")
    return shape[0]


def _flatten_with_keys(batch: Ragged) -> tuple[list[tuple[Any, Any]], None]:
    return [
        (pytree.GetAttrKey("values"), batch._values),
        (pytree.GetAttrKey("offsets"), batch._offsets),
    ], None


pytree.register_pytree_node(
    Ragged,
    lambda batch: ([batch._values, batch._offsets], None),
    lambda children, _: Ragged._trusted(*children),
    serialized_type_name="padless.Ragged",
    flatten_with_keys_fn=_flatten_with_keys,
)

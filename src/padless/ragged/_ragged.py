"""The `Ragged` class: its storage, constructors and conversions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padless import _torch
from padless._core.checks import Integers, as_integers, as_list, check_integer, differ
from padless._core.late_errors import await_checks
from padless.ops import segments
from padless.ragged import _arrow, _as_index, _indexing, _lists, _padded, _repr
from padless.ragged._operators import Operators
from padless.ragged._packed import Packing
from padless.ragged._steps import Steps
from padless.ragged._wrappers import Walkable, is_asked_for_batch_size


class Ragged(Operators, Steps, Walkable):
    """`B` sequences of any lengths, zero included, laid end to end.

    Others call this a jagged, nested or varlen batch, and its offsets `cu_seqlens` or a LoD.
    Its dimensions count as `[B, ragged, features...]`. Indexing, arithmetic and the torch
    functions that stay within a row work on it; one that would mix rows raises an error.

    Args:
        values: The items of all rows: a `[N, ...]` tensor, or a Ragged of `N` rows.
        offsets: `B + 1` integers that rise from 0 to `N`. Row `b` is
            `values[offsets[b]:offsets[b + 1]]`. A tensor must not be changed afterwards.

    Example:
        >>> batch = Ragged(torch.tensor([-1, 2, 3]), [0, 2, 2, 3])
        >>> torch.relu(batch) + 1
        Ragged([[1, 3], [], [4]], shape=(3, None))
    """

    __slots__ = ("__weakref__", "_known_longest", "_offsets", "_values")

    _values: Any
    _offsets: Tensor
    _known_longest: int | None

    def __init__(self, values: Tensor | Ragged, offsets: Integers) -> None:
        total = count_items("Ragged", values)
        offsets = as_integers("Ragged", "offsets", offsets)
        offsets, self._known_longest = segments.checked_offsets("Ragged", offsets, total)
        self._values = values
        self._offsets = segments.offsets_to_device(offsets, values.device)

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
        """Cut `values`, without copying them, into rows whose `lengths` add up to `N`.

        Example:
            >>> Ragged.from_lengths(torch.arange(3), [2, 0, 1]).tolist()
            [[0, 1], [], [2]]
        """
        op = "Ragged.from_lengths"
        total = count_items(op, values)
        lengths = as_integers(op, "lengths", lengths)
        offsets, longest = segments.offsets_from_lengths(op, lengths, total=total)
        return Ragged._trusted(values, segments.offsets_to_device(offsets, values.device), longest)

    @staticmethod
    def from_list(
        rows: Iterable[Any],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        ragged_dims: int | None = None,
    ) -> Ragged:
        """Copy rows into a batch. Gradients flow back to rows that are tensors.

        Args:
            rows: Tensors or arrays of shape `[length, ...]`, nested lists, or Raggeds.
            dtype: By default that of the data, or torch's default dtype if there is none.
            device: By default that of the data.
            ragged_dims: How many dimensions are ragged. By default each level of lists is,
                except that equally long lists of floats within rows are feature vectors.

        Example:
            >>> Ragged.from_list([[[1, 2], [3]], []])
            Ragged([[[1, 2], [3]], []], shape=(2, None, None))
        """
        op = "Ragged.from_list"
        if ragged_dims is not None:
            ragged_dims = check_integer(op, "ragged_dims", ragged_dims, 1)
        batch = _lists.from_list(op, as_list(op, "rows", rows), dtype, ragged_dims)
        return batch if device is None else batch.to(device)

    @staticmethod
    def from_padded(
        x: Tensor,
        lengths: Integers,
        batch_first: bool = True,
        *,
        padding_side: Literal["left", "right"] = "right",
    ) -> Ragged:
        """Copy the `lengths[b]` real items of each row. The padding is never read.

        Args:
            x: `[B, T, ...]`, or `[T, B, ...]` if not `batch_first`.
            lengths: `B` integers from 0 to `T`, in any order.
        """
        return Ragged._trusted(
            *_padded.unpad("Ragged.from_padded", x, lengths, batch_first, padding_side)
        )

    @staticmethod
    def from_packed(packed: PackedSequence) -> Ragged:
        """The rows of a PackedSequence, in the order they had before packing."""
        packing = Packing.of("Ragged.from_packed", packed)
        offsets = segments.to_device(segments.running_sum(packing.lengths), packed.data.device)
        values = segments.scatter_items(
            packed.data, packing.positions(offsets), packed.data.shape[0]
        )
        return Ragged._trusted(values, offsets, packing.batch_sizes.shape[0])

    @staticmethod
    def from_nested(nested: Tensor) -> Ragged:
        """The rows of a nested tensor. A jagged one without holes shares its values."""
        op = "Ragged.from_nested"
        if not isinstance(nested, Tensor) or not nested.is_nested:
            raise TypeError(f"{op}: expected a nested tensor, got {type(nested).__name__}.")
        if nested.layout != torch.jagged:
            return _lists.from_list(op, list(nested.unbind()), nested.dtype, None)
        jagged: Any = nested
        if (dim := _torch.ragged_dim(nested)) != 1:
            raise ValueError(f"{op}: the ragged dimension must be 1, got {dim}. Transpose it.")
        if jagged.lengths() is None:
            return Ragged(jagged.values(), jagged.offsets())
        starts, lengths = jagged.offsets()[:-1].long(), jagged.lengths().long()
        return _indexing.runs(jagged.values(), starts, lengths, 1, distinct=False)

    @staticmethod
    def from_arrow(array: Any) -> Ragged:
        """Copy an Arrow array of lists of numbers, chunked or not. A null row is empty.

        Inner lists become a further ragged dimension, or features if their type fixes their size.
        """
        return _arrow.from_arrow(array)

    @property
    def values(self) -> Any:
        """The items of all rows, end to end: a `[N, ...]` tensor, or a Ragged of `N` rows."""
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        self._assign("values", values)

    @property
    def offsets(self) -> Tensor:
        """`[B + 1]` int64, on the values' device: where each row starts, and then `N`."""
        return self._offsets

    @offsets.setter
    def offsets(self, offsets: Tensor) -> None:
        self._assign("offsets", offsets)

    @property
    def lengths(self) -> Tensor:
        """`[B]` int64: the number of items in each row."""
        return segments.lengths_of(self._offsets)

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
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    @property
    def shape(self) -> tuple[Any, ...]:
        """`(B, None, features...)`, with None for each ragged dimension."""
        return (self._offsets.shape[0] - 1, None, *self._values.shape[1:])

    @property
    def ndim(self) -> int:
        return self._values.ndim + 1

    def dim(self) -> int:
        """The number of dimensions, the batch and the ragged ones included."""
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or the size of one dimension that is not ragged."""
        size = self.shape if dim is None else self.shape[dim]
        if size is None:
            raise ValueError(f"Ragged.size: dim {dim} is ragged. Use batch.lengths.")
        return size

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
            self._known_longest = segments.longest_row(self._offsets)
        return self._known_longest

    def _rechecked(self, op: str) -> tuple[Tensor, int | None]:
        """The offsets and the longest length, for code that goes on to trust all the offsets.

        They may have been written to since they were checked. Checking them again is cheap on
        the host, and would be a wait on a GPU.
        """
        offsets = self._offsets
        if offsets.is_cpu and (torch.compiler.is_compiling() or type(offsets) is Tensor):
            return segments.checked_offsets(op, offsets, count_items(op, self._values))
        return offsets, self._longest

    def __len__(self) -> int:
        return self._offsets.shape[0] - 1

    def __getitems__(self, rows: Iterable[int]) -> list[Any]:
        """How a DataLoader asks for the samples of one batch."""
        return _indexing.list_rows(self, rows)

    def __iter__(self) -> Iterator[Any]:
        return iter([self.lengths] if is_asked_for_batch_size() else self.unbind())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.unbind())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """What NumPy makes of the list of rows."""
        if np.dtype(dtype) == object:
            return np.array(self.unbind(), object)
        return np.array([np.asarray(row) for row in self], dtype)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _as_index.hide_from_sequence_protocol(cls)

    def __getitem__(self, key: Any) -> Any:
        """Select rows, slice within each row, or index the features.

        Example:
            >>> batch = Ragged.from_list([[1, 2, 3], [], [4]])
            >>> batch[0], batch[[2, 0]].tolist(), batch[:, -2:].tolist(), batch[batch > 2].tolist()
            (tensor([1, 2, 3]), [[4], [1, 2, 3]], [[2, 3], [], [4]], [[3], [], [4]])
        """
        return _indexing.getitem(self, key)

    def __repr__(self) -> str:
        return _repr.describe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Going through the constructor checks whatever a file holds.
        return Ragged, (self._values, self._offsets)

    def with_values(self, values: Tensor | Ragged) -> Ragged:
        """The same rows over `N` other items."""
        op, old = "Ragged.with_values", self._values
        plain = type(values) is type(old) is Tensor and not torch.compiler.is_compiling()
        if plain and values.is_cpu and old.is_cpu and values.shape[:1] == old.shape[:1]:
            return Ragged._trusted(values, self._offsets, self._known_longest)
        count, expected = count_items(op, values), count_items(op, self._values)
        # Reading the remembered length while tracing would specialise the graph on it.
        tracing = torch.compiler.is_compiling()
        if differ(count, expected) if tracing else count != expected:
            raise ValueError(f"{op}: the rows hold {expected} items, but values has {count}.")
        offsets = self._offsets
        if values.device != offsets.device:
            return self._moved_to(values)
        return Ragged._trusted(values, offsets, None if tracing else self._known_longest)

    def with_flat_values(self, values: Tensor | Ragged) -> Ragged:
        """The same rows at every level, over other innermost values."""
        inner = self._values
        return self.with_values(
            inner.with_flat_values(values) if isinstance(inner, Ragged) else values
        )

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        """`Tensor.to` for the values. The offsets follow to the device, and stay int64."""
        if args and isinstance(args[0], Ragged):
            args = (args[0].flat_values, *args[1:])
        values = self._values.to(*args, **kwargs)
        return self._moved_to(values, kwargs.get("non_blocking", False))

    def _moved_to(self, values: Any, non_blocking: bool = False) -> Ragged:
        """The same rows over `values`, on their device."""
        if values.device == self.device:
            return Ragged._trusted(values, self._offsets, self._longest)
        offsets, longest = self._rechecked("Ragged.to")
        offsets = segments.offsets_to_device(offsets, values.device, non_blocking)
        return Ragged._trusted(values, offsets, longest)

    def type_as(self, other: Tensor | Ragged) -> Ragged:
        return self.to(other)

    def cpu(self) -> Ragged:
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None, non_blocking: bool = False) -> Ragged:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def pin_memory(self) -> Ragged:
        """A copy in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return Ragged._trusted(self._values.pin_memory(), self._offsets.pin_memory(), self._longest)

    def is_pinned(self) -> bool:
        return self._values.is_pinned() and self._offsets.is_pinned()

    def to_padded(
        self,
        fill: float = 0,
        length: int | None = None,
        batch_first: bool = True,
        *,
        padding_side: Literal["left", "right"] = "right",
    ) -> Tensor:
        """Copy into a `[B, T, ...]` tensor, or `[T, B, ...]` if not `batch_first`.

        Args:
            fill: The padding's value.
            length: `T`, by default the longest length. A longer row is an error: cut it first,
                with `batch[:, :length]`. Inner ragged dimensions are padded to their longest.

        Example:
            >>> Ragged.from_list([[1, 2], [3]]).to_padded(fill=-1).tolist()
            [[1, 2], [3, -1]]
        """
        values = self._values
        if isinstance(values, Ragged):
            values = values.to_padded(fill, padding_side=padding_side)
        offsets, longest = self._rechecked("Ragged.to_padded")
        return _padded.pad(values, offsets, longest, fill, length, batch_first, padding_side)

    def to_packed(self) -> PackedSequence:
        """Copy into the PackedSequence that torch would build. No row may be empty."""
        op = "Ragged.to_packed"
        values = self._tensor_values(op)
        await_checks(self._rechecked(op)[0])
        packing = Packing.plan(op, self.lengths, values.device, enforce_sorted=False)
        return packing.pack(values, self._offsets)

    def to_nested(self) -> Tensor:
        """A nested tensor of jagged layout that shares the values."""
        values = self._tensor_values("Ragged.to_nested")
        _, longest = self._rechecked("Ragged.to_nested")
        return torch.nested.nested_tensor_from_jagged(values, self._offsets, max_seqlen=longest)

    def to_arrow(self) -> Any:
        """Copy into an Arrow large list array. Features become lists of fixed size."""
        return _arrow.to_arrow(self.cpu())

    def _tensor_values(self, op: str) -> Tensor:
        if isinstance(self._values, Ragged):
            raise ValueError(
                f"{op}: the result can have only one ragged dimension, but the shape is "
                f"{list(self.shape)}. Pool or pad the inner one first."
            )
        return self._values

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        """The rows, as views. With a feature dimension as `dim`, one Ragged for each entry."""
        if dim not in (0, -self.ndim):
            return torch.unbind(self, dim)  # type: ignore[arg-type]
        await_checks(self._rechecked("Ragged.unbind")[0])
        if isinstance(self._values, Ragged):
            # One split for all rows keeps the gradient linear in the items.
            inner = self._values
            bounds = self._offsets.tolist()
            spans = Ragged._trusted(inner._values, inner._offsets[self._offsets]).unbind()
            return tuple(
                Ragged._trusted(span, inner._offsets[start : end + 1] - inner._offsets[start])
                for span, (start, end) in zip(spans, pairwise(bounds), strict=True)
            )
        return self._values.split_with_sizes(self.lengths.tolist())

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists."""
        await_checks(self._rechecked("Ragged.tolist")[0])
        items = self._values.tolist()
        return [items[start:end] for start, end in pairwise(self._offsets.tolist())]


def count_items(op: str, values: Tensor | Ragged) -> int:
    """`len(values)`, which unlike `len` leaves a traced size symbolic."""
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


_as_index.hide_from_sequence_protocol(Ragged)
_torch.register_pytree(Ragged, "padless.Ragged", ("values", "offsets"), Ragged._trusted)
torch.serialization.add_safe_globals([Ragged])

"""`batch[...]`, with dimensions counted as `[B, ragged, features...]`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless import _torch
from padless._core.checks import as_int64, from_array
from padless._core.late_errors import await_checks
from padless.ops import segments
from padless.ragged import _ragged
from padless.ragged._rows import with_same_rows

_OP = "Ragged[]"
_ALL = slice(None)
# Beyond any length, and still safe to add to one.
_FAR = 2**62


def getitem(batch: _ragged.Ragged, key: Any) -> Any:
    if isinstance(key, _ragged.Ragged):
        return _filter(batch, key)
    rows, *rest = _spell_out(key if isinstance(key, tuple) else (key,), batch.dim())
    if rows is None:
        raise IndexError(f"{_OP}: None can add only a feature dimension, as in batch[..., None].")
    if not isinstance(rows, slice | Tensor):
        row = _one_row(batch, rows)
        return row[tuple(rest)] if rest else row
    batch = _slice_rows(batch, rows) if isinstance(rows, slice) else _select_rows(batch, rows)
    if not rest:
        return batch

    steps, *features = rest
    if steps is None or isinstance(steps, Tensor):
        raise IndexError(
            f"{_OP}: the ragged dimension takes an integer or a slice. To add a feature "
            "dimension use batch[..., None]; to filter items, index with a Ragged of booleans."
        )
    if not isinstance(steps, slice):
        values = _one_step(batch, steps)
        return values[(_ALL, *features)] if features else values
    batch = _slice_steps(batch, steps)
    return batch.with_values(batch.values[(_ALL, *features)]) if features else batch


def _spell_out(key: tuple[Any, ...], rank: int) -> list[Any]:
    """The key as integers, slices, Nones and at most one tensor, with `...` expanded."""
    parts = [_as_index(part) for part in key]
    used = len([part for part in parts if part is not None and part is not ...])
    if used > rank:
        raise IndexError(f"{_OP}: got {used} indices for a batch of {rank} dimensions.")
    if len([part for part in parts if isinstance(part, Tensor)]) > 1:
        raise IndexError(f"{_OP}: only one index may be a tensor or a list. Index in two steps.")
    dots = [at for at, part in enumerate(parts) if part is ...]
    if len(dots) > 1:
        raise IndexError(f"{_OP}: an index can hold only one '...'.")
    if dots:
        parts = [*parts[: dots[0]], *[_ALL] * (rank - used), *parts[dots[0] + 1 :]]
    return parts or [_ALL]


def _as_index(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice | torch.SymInt):
        return part
    if isinstance(part, list | range) or _is_array(part):
        part = from_array(_OP, "an index", part)
    if isinstance(part, Tensor):
        if part.dim() == 1 and part.dtype == torch.bool:
            return part
        if part.dim() > 1 or part.is_floating_point() or part.dtype == torch.bool:
            raise IndexError(
                f"{_OP}: an index tensor must be one-dimensional, of integers or booleans, got "
                f"{part.dtype} of shape {list(part.shape)}."
            )
        return as_int64(_OP, "an index", part, IndexError) if part.dim() else part.item()
    if isinstance(part, bool) or not isinstance(part, int | np.integer):
        raise TypeError(f"{_OP}: cannot index with {part!r:.80}.")
    return operator.index(part)


def _is_array(part: Any) -> bool:
    return not isinstance(part, (int, Tensor, np.generic, _ragged.Ragged)) and hasattr(
        part, "__array__"
    )


def _is_all(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def take(values: Any, index: Tensor, distinct: bool) -> Any:
    if isinstance(values, _ragged.Ragged):
        return _gather_rows(values, index, distinct)
    return (
        segments.gather_items(values, index) if distinct else segments.select_items(values, index)
    )


def runs(values: Any, starts: Tensor, lengths: Tensor, step: int, distinct: bool) -> Any:
    """A batch whose row `b` has `lengths[b]` items of `values`, from `starts[b]` by `step`."""
    index, offsets, longest = run_index(starts, lengths, step, values)
    return _ragged.Ragged._trusted(take(values, index, distinct), offsets, longest)


def run_index(
    starts: Tensor, lengths: Tensor, step: int, values: Any
) -> tuple[Tensor, Tensor, int | None]:
    """Where the items of `runs` lie, their offsets, and the longest length."""
    await_checks(starts)
    offsets = segments.running_sum(lengths)
    total = longest = None
    if not torch.compiler.is_compiling():
        # The host needs the size of the result, so the longest length costs no further wait.
        on_host = offsets.cpu()
        segments.keep_host_copy(offsets, on_host)
        total = int(on_host[-1])
        shortest, longest = map(int, on_host.diff().aminmax()) if len(lengths) else (0, 0)
        _check_span(0, shortest, longest, _ragged.count_items(_OP, values))
    rows, steps = segments.coordinates(offsets, total)
    return starts.index_select(0, rows) + (steps if step == 1 else steps * step), offsets, longest


def _check_span(*rising: int) -> None:
    """A few rows are checked by themselves, so that their cost does not grow with the batch."""
    if list(rising) != sorted(rising):
        raise ValueError(f"{_OP}: the offsets have been changed, and no longer fit the values.")


def _one_row(batch: _ragged.Ragged, row: int) -> Any:
    count = batch.offsets.shape[0] - 1
    if not -count <= row < count:
        raise IndexError(f"{_OP}: row {row} is out of range for a batch of {count} rows.")
    row = row + count if row < 0 else row
    await_checks(batch.offsets)
    return _between(batch.values, *batch.offsets[row : row + 2].tolist())


class ListedRows(list[Tensor]):
    """A batch's rows as a list of views, from which `collate` gets the batch back with no copy."""

    def __init__(self, batch: _ragged.Ragged) -> None:
        self._batch, self._rows = batch, batch.values.split_with_sizes(batch.lengths.tolist())
        super().__init__(self._rows)

    def batch(self) -> _ragged.Ragged | None:
        """None if the list has been changed."""
        same = len(self) == len(self._rows) and all(map(operator.is_, self, self._rows))
        return self._batch if same else None

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def list_rows(batch: _ragged.Ragged, rows: Any) -> list[Any]:
    """`[batch[row] for row in rows]`, gathered at once where they can be."""
    values, rows = batch.values, list(rows)
    if type(values) is Tensor and not values.requires_grad and set(map(type, rows)) == {int}:
        return ListedRows(batch[rows])
    return [batch[row] for row in rows]


def _between(values: Any, start: int, end: int) -> Any:
    """`values[start:end]`, as a view."""
    if not torch.compiler.is_compiling():
        _check_span(0, start, end, _ragged.count_items(_OP, values))
    if isinstance(values, _ragged.Ragged):
        offsets = _between(values.offsets, start, end + 1)
        inner = _between(values.values, offsets[0].item(), offsets[-1].item())
        return _ragged.Ragged._trusted(inner, offsets - offsets[0])
    if torch.compiler.is_compiling():
        _torch.check(start >= 0)
        _torch.check(start <= end)
        _torch.check(end <= values.shape[0])
    return values.narrow(0, start, end - start)


def _slice_rows(batch: _ragged.Ragged, rows: slice) -> _ragged.Ragged:
    if _is_all(rows):
        return batch
    # Not `slice.indices`, which torch 2.11 cannot compile.
    chosen = range(batch.offsets.shape[0] - 1)[rows]
    start, stop, step = chosen.start, chosen.stop, chosen.step
    if step == 1:
        await_checks(batch.offsets)
        return _between(batch, start, max(start, stop))
    count = len(chosen)
    return _gather_rows(batch, start + step * torch.arange(count, device=batch.device), True)


def _select_rows(batch: _ragged.Ragged, rows: Tensor) -> _ragged.Ragged:
    count = batch.offsets.shape[0] - 1
    distinct = rows.dtype == torch.bool
    if distinct:
        if rows.shape[0] != count:
            raise IndexError(f"{_OP}: the mask has {rows.shape[0]} entries for {count} rows.")
        rows = rows.nonzero().squeeze(1)
    else:
        rows = segments.checked_indices(_OP, rows, count)
    return _gather_rows(batch, segments.to_device(rows, batch.device), distinct)


def _gather_rows(batch: _ragged.Ragged, rows: Tensor, distinct: bool) -> _ragged.Ragged:
    starts, ends = batch.offsets.index_select(0, rows), batch.offsets.index_select(0, rows + 1)
    return runs(batch.values, starts, ends - starts, 1, distinct)


def _one_step(batch: _ragged.Ragged, step: int) -> Any:
    offsets, _ = batch._rechecked(_OP)
    return take(batch.values, segments.step_positions(_OP, offsets, step), True)


def _slice_steps(batch: _ragged.Ragged, steps: slice) -> _ragged.Ragged:
    """Slice every row by Python's rules."""
    if _is_all(steps):
        return batch
    step = 1 if steps.step is None else bounded(steps.step)
    if step == 0:
        raise ValueError(f"{_OP}: a slice's step cannot be 0.")
    return slice_items(_OP, batch, steps.start, steps.stop, step)[0]


def slice_items(
    op: str, batch: _ragged.Ragged, start: Any, stop: Any, step: int = 1
) -> tuple[_ragged.Ragged, Tensor]:
    """The sliced rows, and where their items lay. A bound may be a tensor with one for each row."""
    offsets, _ = batch._rechecked(op)
    lengths = segments.lengths_of(offsets)
    low, high = (0, lengths) if step > 0 else (-1, lengths - 1)

    def resolve(bound: Any, default: int) -> Tensor:
        if isinstance(bound, Tensor) and bound.dim():
            return torch.where(bound < 0, (lengths + bound).clamp(min=low), high.minimum(bound))
        bound = default if bound is None else bounded(bound)
        return (lengths + bound).clamp(min=low) if bound < 0 else high.clamp(max=bound)

    start = resolve(start, 0 if step > 0 else _FAR)
    stop = resolve(stop, _FAR if step > 0 else -_FAR)
    span = (stop - start if step > 0 else start - stop).clamp(min=0)
    counts = span if abs(step) == 1 else (span + abs(step) - 1) // abs(step)
    index, offsets, longest = run_index(offsets[:-1] + start, counts, step, batch.values)
    return _ragged.Ragged._trusted(take(batch.values, index, True), offsets, longest), index


def bounded(bound: Any) -> Any:
    if torch.compiler.is_compiling():
        return bound
    return max(-_FAR, min(operator.index(bound), _FAR))


def _filter(batch: _ragged.Ragged, mask: _ragged.Ragged) -> _ragged.Ragged:
    """Keep the items where `mask` holds, each in its row."""
    if mask.dtype != torch.bool or mask.flat_values.dim() != 1:
        raise IndexError(
            f"{_OP}: a Ragged index must hold one boolean per item, got {mask.dtype} of shape "
            f"{list(mask.shape)}."
        )
    outer = _ragged.Ragged._trusted(batch.flat_values, batch.offsets)
    with_same_rows(_OP, outer, _ragged.Ragged._trusted(mask.flat_values, mask.offsets))
    if isinstance(mask.values, _ragged.Ragged):
        if not isinstance(batch.values, _ragged.Ragged):
            raise IndexError(f"{_OP}: the mask has more ragged dimensions than the batch.")
        return batch.with_values(_filter(batch.values, mask.values))
    await_checks(batch._rechecked(_OP)[0])
    offsets = segments.running_sum(mask.values).index_select(0, batch.offsets)
    kept = take(batch.values, mask.values.nonzero().squeeze(1), True)
    return _ragged.Ragged._trusted(kept, offsets)

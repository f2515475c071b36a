"""torch's functions along a ragged dimension. Each means what it does on every row alone.

A function here takes the batch whose rows it works along, in place of `input` and `dim`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from padless._core.checks import check_integer, differ, first_true
from padless._core.dtypes import autocasts, widened
from padless._core.late_errors import check_contents
from padless.ops import segments
from padless.ragged import _indexing, _lists, _ragged
from padless.ragged._rows import with_same_rows

Batch = Any  # a Ragged, whose values may be one too


def _tensor(op: str, batch: Batch, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(batch.values, _ragged.Ragged):
        raise ValueError(
            f"{op}: the items along this dimension differ in length, in a batch of shape "
            f"{list(batch.shape)}. Reduce the inner ragged dimension first."
        )
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{op}: dtype must be a torch.dtype, got {dtype!r:.80}.")
    return batch.values if dtype is None else batch.values.to(dtype)


def _ordered(op: str, batch: Batch) -> Tensor:
    if (values := _tensor(op, batch)).is_complex():
        raise TypeError(f"{op}: the values have no order, as they are {values.dtype}.")
    return values


def _flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r:.80}.")
    return value


def _floats(op: str, batch: Batch, dtype: torch.dtype | None = None) -> Tensor:
    values = _tensor(op, batch, dtype)
    if not values.is_floating_point():
        raise TypeError(f"{op}: the values must be floating point, got {values.dtype}.")
    return widened(values) if dtype is None and values.is_cuda and autocasts(values) else values


def _summable(op: str, batch: Batch, dtype: torch.dtype | None) -> Tensor:
    """As in torch, integers and booleans are summed as int64."""
    values = _tensor(op, batch, dtype)
    return values if dtype or values.is_floating_point() or values.is_complex() else values.long()


def _kept(result: Tensor, keepdim: bool) -> Tensor:
    return result.unsqueeze(1) if keepdim else result


def _for_items(per_item: Tensor, like: Tensor) -> Tensor:
    """One number for each item or row, to broadcast over its features."""
    return per_item.view(per_item.shape[0], *[1] * (like.dim() - 1))


def _softmax(function: Any, sign: int = 1) -> Callable[..., Any]:
    # F.softmax passes `_stacklevel` on.
    def run(op: str, batch: Batch, dtype: Any = None, _stacklevel: int = 0) -> Batch:
        values = _floats(op, batch, dtype)
        values = values if sign == 1 else -values
        return batch.with_values(segments.along_rows(function, values, batch.offsets))

    return run


def _logsumexp(op: str, batch: Batch, keepdim: bool = False) -> Tensor:
    values = _floats(op, batch, None if batch.dtype.is_floating_point else torch.float32)
    return _kept(segments.along_rows("logsumexp", values, batch.offsets), keepdim)


def _cumsum(op: str, batch: Batch, *, dtype: Any = None) -> Batch:
    values = _summable(op, batch, dtype)
    return batch.with_values(segments.along_rows("cumsum", values, batch.offsets))


def _sum(op: str, batch: Batch, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _kept(segments.along_rows("sum", _summable(op, batch, dtype), batch.offsets), keepdim)


def _mean(op: str, batch: Batch, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    values = _floats(op, batch, dtype)
    sums = segments.along_rows("sum", widened(values), batch.offsets)
    return _kept((sums / _for_items(batch.lengths, sums)).to(values.dtype), keepdim)


def _any(op: str, batch: Batch, keepdim: bool = False) -> Tensor:
    return _sum(op, batch != 0, keepdim) > 0


def _all(op: str, batch: Batch, keepdim: bool = False) -> Tensor:
    return _sum(op, batch == 0, keepdim) == 0


def _extreme(how: str, gives: str) -> Callable[..., Any]:
    def run(op: str, batch: Batch, keepdim: bool = False) -> Any:
        values, (offsets, _) = _ordered(op, batch), batch._rechecked(op)
        if torch.compiler.is_compiling():
            offsets = torch.cat([segments.step_positions(op, offsets, 0), offsets[-1:]])
        else:
            check_contents(_check_no_empty_row, op, offsets)
        total, shape = values.shape[0], (offsets.shape[0] - 1, *values.shape[1:])
        rows, steps = segments.coordinates(offsets, total)
        index = _for_items(rows, values).expand_as(values)
        # torch would share the gradient with the initial value if that were one of the ties.
        least, most = _limits(values.dtype)
        start = values.new_full(shape, least if how == "amax" else most)
        best = start.scatter_reduce(0, index, values, how)
        if gives == "values":
            return _kept(best, keepdim)
        wins = (values == best.index_select(0, rows)) | (values != values)
        places = torch.where(wins, _for_items(steps, values), total)
        first = places.new_full(shape, total).scatter_reduce(0, index, places, "amin")
        if gives == "indices":
            return _kept(first, keepdim)
        chosen = (_for_items(offsets[:-1], first) + first).clamp(max=total - 1)
        kind = torch.return_types.max if how == "amax" else torch.return_types.min
        return kind((_kept(values.gather(0, chosen), keepdim), _kept(first, keepdim)))

    return run


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _check_no_empty_row(op: str, offsets: Tensor) -> None:
    if (empty := offsets[1:] == offsets[:-1]).any():
        raise IndexError(
            f"{op}: row {first_true(empty)} is empty. padless.pool(batch, 'max', empty=...) and "
            "'min' allow that."
        )


def _flip(op: str, batch: Batch) -> Batch:
    offsets, _ = batch._rechecked(op)
    rows, steps = segments.coordinates(offsets, _ragged.count_items(op, batch.values))
    index = offsets[1:].index_select(0, rows) - 1 - steps
    return batch.with_values(_indexing.take(batch.values, index, distinct=True))


def _diff(op: str, batch: Batch, n: int = 1, prepend: Any = None, append: Any = None) -> Batch:
    _tensor(op, batch)
    if prepend is not None or append is not None:
        batch = concatenate(op, [part for part in (prepend, batch, append) if part is not None])
    for _ in range(check_integer(op, "n", n, least=0)):
        later, index = _indexing.slice_items(op, batch, 1, None)
        earlier = _indexing.take(batch.values, index - 1, distinct=True)
        change = later.values != earlier if batch.dtype == torch.bool else later.values - earlier
        batch = later.with_values(change)
        if not torch.compiler.is_compiling() and not len(change):
            break
    return batch


def _argsort(op: str, batch: Batch, descending: bool = False, *, stable: bool = True) -> Batch:
    """Always stable."""
    values, (offsets, _) = _ordered(op, batch), batch._rechecked(op)
    rows, descending = (
        segments.row_ids(offsets, values.shape[0]),
        _flag(op, "descending", descending),
    )
    by_value = values.detach().argsort(dim=0, descending=descending, stable=True)
    order = by_value.gather(0, rows[by_value].argsort(dim=0, stable=True))
    return batch.with_values(order - _for_items(offsets.index_select(0, rows), order))


def _gather(op: str, batch: Batch, index: Any, *, sparse_grad: bool = False) -> Any:
    """`index` holds places within each row: a Ragged of any lengths, or a `[B, k, ...]` tensor."""
    values, (offsets, _) = _tensor(op, batch), batch._rechecked(op)
    places = _as_batch(op, index, batch)
    flat = _tensor(op, places)
    if flat.dtype != torch.int64 or flat.dim() != values.dim():
        raise TypeError(
            f"{op}: index must be int64 with the batch's {batch.dim()} dimensions, got "
            f"{flat.dtype} of shape {list(index.shape)}."
        )
    if any(n > most for n, most in zip(flat.shape[1:], values.shape[1:], strict=True)):
        raise ValueError(
            f"{op}: index has more features than the batch: their shapes are {list(index.shape)} "
            f"and {list(batch.shape)}."
        )
    rows = segments.row_ids(places._rechecked(op)[0], flat.shape[0])
    starts, ends = (
        _for_items(each.index_select(0, rows), flat) for each in (offsets[:-1], offsets[1:])
    )
    # A place outside its row becomes one outside the tensor, which torch refuses.
    inside = (flat >= 0) & (flat < ends - starts)
    if not torch.compiler.is_compiling() and not inside.all():
        at = first_true(~inside.flatten())
        raise IndexError(
            f"{op}: index {int(flat.flatten()[at])} is out of range for row "
            f"{int(rows[at // flat[0].numel()])}."
        )
    found = values.gather(0, torch.where(inside, starts + flat, values.shape[0]))
    return found.view(index.shape) if isinstance(index, Tensor) else places.with_values(found)


def _sort(op: str, batch: Batch, descending: bool = False, *, stable: bool = True) -> Any:
    order = _argsort(op, batch, descending)
    return torch.return_types.sort((_gather(op, batch, order), order))


def _topk(op: str, batch: Batch, k: int, largest: bool = True, sorted: bool = True) -> Any:
    """A row of fewer than `k` items gives them all."""
    order = _argsort(op, batch, _flag(op, "largest", largest))
    order = order[:, : check_integer(op, "k", k, least=0)]
    return torch.return_types.topk((_gather(op, batch, order), order))


def concatenate(op: str, parts: Sequence[Any]) -> Batch:
    """Join the parts' rows end to end. A `[B, T, ...]` tensor counts as `B` rows."""
    first = next(part for part in parts if isinstance(part, _ragged.Ragged))
    batches = [_as_batch(op, part, first) for part in parts]
    for batch in batches:
        if batch.shape[2:] != first.shape[2:]:
            raise ValueError(
                f"{op}: the parts may differ only in length, got shapes {list(first.shape)} and "
                f"{list(batch.shape)}."
            )
    bounds = [batch._rechecked(op)[0] for batch in batches]
    offsets = torch.stack(bounds).sum(0)
    starts, places = offsets[:-1], []
    for batch, its in zip(batches, bounds, strict=True):
        rows, steps = segments.coordinates(its, _ragged.count_items(op, batch.values))
        places.append(starts.index_select(0, rows) + steps)
        starts = starts + segments.lengths_of(its)
    values = _lists.concatenate(op, [batch.values for batch in batches])
    joined = _indexing.take(values, segments.invert(torch.cat(places)), distinct=True)
    return _ragged.Ragged._trusted(joined, offsets)


def _as_batch(op: str, part: Any, like: Batch) -> Batch:
    if isinstance(part, Tensor) and part.dim() >= 2:
        offsets = torch.arange(part.shape[0] + 1, device=part.device) * part.shape[1]
        part = _ragged.Ragged._trusted(part.flatten(0, 1), offsets)
    if not isinstance(part, _ragged.Ragged):
        raise TypeError(f"{op}: expected a Ragged or a [B, T, ...] tensor, got {part!r:.80}.")
    if differ(part.shape[0], like.shape[0]):
        raise ValueError(f"{op}: one part has {like.shape[0]} rows and another {part.shape[0]}.")
    return part


def concatenate_within(op: str, parts: Sequence[Any], dim: int) -> Batch:
    """`concatenate` along any ragged dimension. The parts agree in those outside it."""
    if dim == 1:
        return concatenate(op, parts)
    outer = [_ragged.Ragged._trusted(part.values.lengths, part.offsets) for part in parts]
    with_same_rows(op, *outer)
    return parts[0].with_values(concatenate_within(op, [part.values for part in parts], dim - 1))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "softmax": _softmax("softmax"),
    "softmin": _softmax("softmax", sign=-1),
    "log_softmax": _softmax("log_softmax"),
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
    "sum": _sum,
    "mean": _mean,
    "any": _any,
    "all": _all,
    "amax": _extreme("amax", "values"),
    "amin": _extreme("amin", "values"),
    "argmax": _extreme("amax", "indices"),
    "argmin": _extreme("amin", "indices"),
    "max": _extreme("amax", "both"),
    "min": _extreme("amin", "both"),
    "flip": _flip,
    "diff": _diff,
    "sort": _sort,
    "argsort": _argsort,
    "topk": _topk,
    "gather": _gather,
}

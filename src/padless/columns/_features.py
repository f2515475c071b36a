"""A batch as columns see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from padless import _torch
from padless.columns._arguments import IdOutOfRangeError, MissingFeatureError, WrongTypeError
from padless.columns._base import CategoricalColumn, FeatureColumn
from padless.columns._feature import Feature, nest, select
from padless.columns._objects import is_null
from padless.columns._reading import read, regular_levels
from padless.columns._rounding import to_floats
from padless.ops.segments import check_same_offsets
from padless.ragged import Ragged, with_same_rows


class Bags(NamedTuple):
    """A categorical column's ids, ready to be looked up: none is negative.

    Attributes:
        ids: A bag for each example. For a sequence column, two levels: a bag for each step.
        weights: One for each id, or None.
    """

    ids: Ragged
    weights: Ragged | None


class Features(Mapping[str, Any]):
    """One batch, raw or encoded. Each column's ids and values are computed once.

    `features[key]` is a tensor for a dense feature of numbers, a Ragged for a list-valued one, and
    a Python list for strings. Numbers are on the layer's device. A null among them is NaN.

    Args:
        batch: A dict, a list of dicts, or a pandas, polars or Arrow frame.
        device: Where results are put. By default, where they are computed.
    """

    def __init__(self, batch: Any, device: torch.device | None = None) -> None:
        self._batch = batch
        self._keys = batch if isinstance(batch, dict) else _keys_of(batch)
        self._device = device
        self._converted: dict[str, Any] = {}  # raw features that are in Arrow's form already
        self._read: dict[str, Feature] = {}
        self._known: dict[str, Any] = {}
        self._steps: Tensor | None = None  # the offsets that a layer's sequence columns agree on

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: str) -> Any:
        return self._placed(self._plain(key))

    def ids(self, column: CategoricalColumn) -> Ragged:
        """`column.ids(batch)`, negative ids included."""
        return self._placed(self._ids(column))

    def bags(self, column: CategoricalColumn) -> Bags:
        """The ids of `column` that match a bucket, and their weights."""
        ids, weights = self._bags(column)
        return Bags(self._placed(ids), None if weights is None else self._placed(weights))

    def _aligned_bags(self, columns: Sequence[CategoricalColumn]) -> list[Bags]:
        bags = [self.bags(column) for column in columns]
        for column, (ids, _) in zip(columns, bags, strict=True):
            check_same_rows(column, ids, columns[0], bags[0].ids)
        return bags

    def _ids(self, column: CategoricalColumn) -> Ragged:
        def compute() -> Ragged:
            # Intermediate results stay off the layer's device: most are made and used on the host.
            device, self._device = self._device, None
            try:
                return _checked_ids(column, column.ids(self))
            finally:
                self._device = device

        return self._once(column, "ids", compute)

    def _bags(self, column: CategoricalColumn) -> Bags:
        ids_key, weights_key = part_key(column, "bags"), part_key(column, "weights")
        if ids_key in self._keys:
            ids, weights = self._batch[ids_key], None
            if weights_key in self._keys:
                weights = _as_ragged(self._batch[weights_key])
            elif column.weights(self) is not None:
                raise MissingFeatureError(f"column {column.name!r}: the batch lacks its weights.")
            return Bags(_as_ragged(ids), weights)
        return self._once(column, "bags", lambda: _to_bags(column, self))

    def _once(self, column: FeatureColumn, part: str, compute: Callable[[], Any]) -> Any:
        key = part_key(column, part)
        if key in self._keys:
            return self._batch[key]
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _feature(self, op: str, key: str) -> Feature:
        if key not in self._read:
            data = self._converted[key] if key in self._converted else self._raw(op, key)
            if torch.compiler.is_compiling() and not isinstance(data, Tensor | Ragged):
                raise WrongTypeError(
                    f"{op}: to be exported, feature {key!r} must be a tensor or a Ragged, got "
                    f"{type(data).__name__}. Export the model on the result of layer.encode."
                )
            feature = read(op, key, data)
            first = next(iter(self._read.values()), feature)
            if feature.rows != first.rows:
                raise ValueError(
                    f"{op}: feature {key!r} has {feature.rows} rows, but {first.key!r} has "
                    f"{first.rows}."
                )
            self._read[key] = feature
        return self._read[key]

    def _raw(self, op: str, key: str) -> Any:
        if key not in self._keys:
            raise MissingFeatureError(f"{op}: the batch has no feature {key!r}. {self._contents()}")
        if isinstance(self._batch, pa.Table | pa.RecordBatch):
            if self._keys[key] > 1:
                raise ValueError(f"{op}: the batch has several features named {key!r}.")
            return self._batch.column(key)
        if not isinstance(self._batch, Sequence):
            return self._batch[key]
        try:
            return [record[key] for record in self._batch]
        except KeyError:
            row = [key in record for record in self._batch].index(False)
            raise MissingFeatureError(f"{op}: row {row} has no feature {key!r}.") from None

    def _contents(self) -> str:
        if any(str(key).endswith(("_bags", "_values")) and "__" in str(key) for key in self._keys):
            return "It was encoded for other columns, or for a custom one whose inputs lack this."
        return f"It has {list(self._keys)!r:.400}."

    def _plain(self, key: str) -> Any:
        data = self._raw("features", key)
        if isinstance(data, Tensor | Ragged):
            return data
        feature = self._feature("features", key)
        if feature.is_text:
            return _as_list(data)
        op = f"features[{key!r}]"
        feature = feature.with_whole_decimals(op)
        values, wrapped = feature.values, feature.wrapped
        if wrapped is not None:
            unsigned = feature.present is None and not ((values < 0) & ~wrapped).any()
            values = values.view(torch.uint64) if unsigned else feature.as_wide_numbers(op).values
        if values.is_floating_point():
            values = to_floats(op, values, torch.get_default_dtype())
        elif feature.present is not None:
            values = to_floats(op, values, torch.float64)
        if feature.present is not None:
            values = values.masked_fill(~feature.present, torch.nan)
        if feature.shape is None:
            return nest(values, feature.levels)
        return values.view(feature.rows, *feature.shape)

    def _placed(self, value: Any) -> Any:
        if self._device is None or isinstance(value, list) or value.device == self._device:
            return value
        return value.to(self._device)


def as_features(batch: Any) -> Features:
    return batch if isinstance(batch, Features) else Features(batch)


def part_key(column: FeatureColumn, part: str) -> str:
    """Where an encoded batch keeps the `ids`, `bags`, `weights` or `values` of a column."""
    return f"{column._label}_{part}"


def check_same_rows(column: FeatureColumn, result: Any, first: FeatureColumn, other: Any) -> None:
    """Check that two columns have as many examples and, if they are sequences, the same steps."""
    if not column.is_sequence:
        rows, others = result.shape[0], other.shape[0]
        if rows != others:
            raise ValueError(
                f"column {column.name!r} has {rows} rows, but {first.name!r} has {others}."
            )
    elif result.offsets is not other.offsets:
        op = f"columns {first.name!r} and {column.name!r}"
        check_same_offsets(op, 0, other.offsets, result.offsets)


def _keys_of(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, Sequence) and batch and isinstance(batch[0], Mapping):
        return dict.fromkeys(batch[0])
    if isinstance(batch, pa.Table | pa.RecordBatch):
        return Counter(batch.schema.names)
    if hasattr(batch, "columns") and hasattr(batch, "shape"):
        return dict.fromkeys(batch.columns)
    raise WrongTypeError(
        "a batch must be a dict of features, a list of such dicts, or a pandas, polars or Arrow "
        f"frame, got {type(batch).__name__}."
    )


def _as_ragged(part: Tensor | Ragged) -> Ragged:
    """torch's default collate function stacks encoded rows that are equally long."""
    if isinstance(part, Ragged):
        return part
    return nest(part.flatten(), regular_levels(tuple(part.shape), part.device))


def _as_list(data: Any) -> list[Any]:
    method = next((name for name in ("to_pylist", "to_list", "tolist") if hasattr(data, name)), "")
    return [None if is_null(row) else row for row in (getattr(data, method)() if method else data)]


def _checked_ids(column: CategoricalColumn, ids: Any) -> Ragged:
    levels = len(ids._levels) if isinstance(ids, Ragged) else 0
    if not 1 <= levels <= 1 + column.is_sequence or ids.flat_values.dim() != 1:
        found = f"shape {list(ids.shape)}" if levels else type(ids).__name__
        raise WrongTypeError(
            f"column {column.name!r}: ids must return a Ragged with a list of ids for each "
            f"example, got {found}."
        )
    if ids.dtype == torch.int64:
        return ids
    if ids.dtype.is_floating_point and ids.flat_values.numel():
        raise WrongTypeError(f"column {column.name!r}: ids must be integers, got {ids.dtype}.")
    if ids.dtype == torch.uint64:
        op = f"column {column.name!r}"
        found_ids = read(op, "ids", ids)
        if found_ids.wrapped is not None and found_ids.wrapped.any():
            raise IdOutOfRangeError(
                f"{op}: {found_ids.describe(found_ids.wrapped)}, which is out of range."
            )
    return ids.to(torch.int64)


def _to_bags(column: CategoricalColumn, features: Features) -> Bags:
    ids, weights = features._ids(column), column.weights(features)
    flat, levels = ids.flat_values, ids._levels
    if column.is_sequence and len(levels) == 1:
        levels = (*levels, torch.arange(flat.shape[0] + 1, device=flat.device))
    keep = None
    if not column._all_match and (
        torch.compiler.is_compiling() or (flat.numel() and flat.min().item() < 0)
    ):
        keep = flat >= 0

    known = nest(select(Ragged._trusted(flat, levels[-1]), keep), levels[:-1])
    if weights is None:
        return Bags(known, None)
    weights = with_same_rows(f"column {column.name!r}", weights.to(ids.device), ids)
    kept = weights.flat_values if keep is None else weights.flat_values[keep]
    _torch.check(kept.shape[0] == known.flat_values.shape[0])
    return Bags(known, nest(kept, known._levels))

"""The step from a raw batch to tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from padless.columns._arguments import WrongTypeError
from padless.columns._base import (
    CategoricalColumn,
    DenseColumn,
    FeatureColumn,
    ancestry,
    first_label,
    parents,
)
from padless.columns._features import Features, part_key
from padless.columns._numeric import BucketizedColumn, Numbers, NumericColumn
from padless.columns._sequence import SequenceSource, agree_on_steps
from padless.ragged import Ragged


class Encoder:
    """Turns a raw batch into a dict of tensors and Raggeds, each with a row for each example.

    It holds only the columns that read raw features, so a worker process is sent no tables.
    """

    _renamed: Mapping[str, str] = MappingProxyType({})  # keys of batches that 0.1.0 encoded
    # A weak reference to the layer's `_finish_loading`, which may change this in place.
    _finish_loading: Callable[[], Callable[[], None] | None] | None = None

    def __init__(self, columns: Sequence[DenseColumn]) -> None:
        self._parts: dict[str, tuple[str, Any]] = {}  # each key of the result: its kind and column
        self._keys: list[str] = []  # raw features that custom columns read
        self._guesses: list[str] | None = None  # keys that columns without `inputs` may read
        for column in columns:
            self._add_inputs(column)
        sources = {
            part_key(source, "bags" if isinstance(source, CategoricalColumn) else "values"): source
            for _, column in self._parts.values()
            for source in ancestry(column)
            if isinstance(source, SequenceSource)
        }
        self._sequences = list(sources.items())
        self._renamed = {
            f"{first_label(column)}_{part}": part_key(column, part)
            for _, column in self._parts.values()
            if first_label(column) != column._label
            for part in ("ids", "bags", "weights")
        }

    def __call__(self, batch: Any) -> dict[str, Any]:
        self._refresh()
        features = self.open(batch, None)
        encoded = {}
        for key, (part, column) in self._parts.items():
            if part == "values":
                encoded[key] = column._values(features)
            elif part == "ids":
                encoded[key] = features.ids(column)
            else:
                encoded[key], weights = features.bags(column)
                if weights is not None:
                    encoded[part_key(column, "weights")] = weights
        for key in self._keys:
            encoded[key] = features[key]
        if self._guesses is not None:
            for key in [key for key in features if key not in encoded]:
                with suppress(ValueError):  # a feature that no column can read
                    if key in self._guesses or not _is_text(features, key):
                        encoded[key] = features[key]
        return encoded

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        return vars(self) | {"_finish_loading": None}

    def _refresh(self) -> None:
        finish = None if torch.compiler.is_compiling() else self._finish_loading
        if finish is not None and (method := finish()) is not None:
            method()

    def open(self, batch: Any, device: torch.device | None) -> Features:
        if self._renamed and isinstance(batch, dict):
            batch = {self._renamed.get(key, key): value for key, value in batch.items()}
        if torch.compiler.is_compiling() and not self._can_trace(batch):
            # The compiler would trace into Arrow and NumPy, and fail there.
            batch = torch.compiler.disable(self.__call__)(batch)
        features = Features(batch, device)
        if self._sequences and not any(key in features for key in self._parts):
            agree_on_steps([source for _, source in self._sequences], features)
        return features

    def _can_trace(self, batch: Any) -> bool:
        """Whether the batch can be read inside the graph.

        An export cannot leave the graph. torch.compile can, and does for all but numbers and their
        buckets, so that bad ids get the same errors as in eager code.
        """
        if torch.compiler.is_exporting():
            return True
        return isinstance(batch, dict) and all(
            key in batch or _reads_tensor(column, batch) for key, (_, column) in self._parts.items()
        )

    def _add_inputs(self, column: DenseColumn) -> None:
        if isinstance(column, Numbers):
            self._add(column, "values")
        inputs = column.inputs
        if inputs is None:
            named = [value for value in vars(column).values() if isinstance(value, str)]
            self._guesses = [*(self._guesses or []), *named]
            inputs = parents(column)
            for parent in inputs:
                if isinstance(parent, CategoricalColumn):
                    self._add(parent, "ids")
        for source in inputs:
            if isinstance(source, str):
                self._keys.append(source)
            elif isinstance(source, CategoricalColumn):
                self._add(source, "bags")
            elif isinstance(source, DenseColumn):
                self._add_inputs(source)
            else:
                raise WrongTypeError(
                    f"column {column.name!r}: inputs must hold keys and columns, got {source!r}."
                )

    def _add(self, column: FeatureColumn, part: str) -> None:
        self._parts[part_key(column, part)] = (part, column)


def _reads_tensor(column: FeatureColumn, batch: dict[str, Any]) -> bool:
    source = column.source_column if type(column) is BucketizedColumn else column
    return type(source) is NumericColumn and torch.is_tensor(batch.get(source.key))


def _is_text(features: Features, key: str) -> bool:
    if isinstance(features._raw("encode", key), Tensor | Ragged):
        return False
    return features._feature("encode", key).is_text

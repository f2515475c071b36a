"""The step from a raw batch to tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from padless.columns._arguments import WrongTypeError
from padless.columns._base import CategoricalColumn, DenseColumn, FeatureColumn, ancestry, parents
from padless.columns._features import Features, part_key
from padless.columns._numeric import Numbers, NumericColumn
from padless.columns._sequence import SequenceSource, agree_on_steps
from padless.ragged import Ragged


class Encoder:
    """Turns a raw batch into a dict of tensors and Raggeds, each with a row for each example.

    It holds only the columns that read raw features, so a worker process is sent no tables.
    """

    def __init__(self, columns: Sequence[DenseColumn]) -> None:
        self._parts: dict[str, tuple[str, Any]] = {}  # each key of the result: its kind and column
        self._keys: list[str] = []  # raw features that custom columns read
        self._guesses: list[str] | None = None  # those they may read, if some do not say
        for column in columns:
            self._add_inputs(column)
        sources = {
            part_key(source, "bags" if isinstance(source, CategoricalColumn) else "values"): source
            for _, column in self._parts.values()
            for source in ancestry(column)
            if isinstance(source, SequenceSource)
        }
        self._sequences = list(sources.items())

    def __call__(self, batch: Any) -> dict[str, Any]:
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

    def open(self, batch: Any, device: torch.device | None) -> Features:
        if torch.compiler.is_compiling() and not self._is_encoded(batch):
            # The compiler would trace into Arrow and NumPy, and fail there.
            batch = torch.compiler.disable(self.__call__)(batch)
        features = Features(batch, device)
        if self._sequences and not any(key in features for key, _ in self._sequences):
            agree_on_steps([source for _, source in self._sequences], features)
        return features

    def _is_encoded(self, batch: Any) -> bool:
        return isinstance(batch, dict) and all(
            key in batch
            or (type(column) is NumericColumn and torch.is_tensor(batch.get(column.key)))
            for key, (_, column) in self._parts.items()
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


def _is_text(features: Features, key: str) -> bool:
    if isinstance(features._raw("encode", key), Tensor | Ragged):
        return False
    return features._feature("encode", key).is_text

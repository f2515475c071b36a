"""The definitions of a layer's columns, as its state dict holds them.

They are one uint8 tensor of JSON, so that any format that stores tensors can store them:

    {"format": "padless.columns", "version": 1, "columns": [...], "vocabularies": {digest: [...]}}

Each column is as `definition` gives it. Bytes that are not UTF-8 are escaped as lone surrogates.
The columns are in the order of their results, and a layer with `keep_order` adds that key.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from padless.columns import _categorical, _crossed, _embedding, _indicator, _numeric, _sequence
from padless.columns._base import DenseColumn, FeatureColumn, ancestry, definition
from padless.columns._categorical import VocabularyCategoricalColumn
from padless.columns._vocabulary import Vocabulary
from padless.columns._weighted import weighted_categorical_column

KEY = "_extra_state"  # where torch puts it
FORMAT = "padless.columns"
VERSION = 1

# An embedding may differ in these between training and serving: they change no result.
_FREE_SETTINGS = ("trainable", "sparse")
_SAMPLED = ("normalized_samples", "normalized_singly")

_MAKERS: dict[str, Callable[..., Any]] = {
    "sequence_categorical_column": _sequence.SequenceCategoricalColumn,
    **{
        maker.__name__: maker
        for maker in (
            _categorical.categorical_column_with_hash_bucket,
            _categorical.categorical_column_with_identity,
            _categorical.categorical_column_with_vocabulary_list,
            _crossed.crossed_column,
            _embedding.embedding_column,
            _indicator.indicator_column,
            _numeric.bucketized_column,
            _numeric.numeric_column,
            _sequence.sequence_numeric_column,
            weighted_categorical_column,
        )
    },
}


def dump(columns: Sequence[DenseColumn], keep_order: bool) -> bytes:
    vocabularies = {each._vocabulary for each in _vocabulary_columns(columns)}
    content = {
        "format": FORMAT,
        "version": VERSION,
        "columns": [definition(column) for column in columns],
        "vocabularies": {each.digest: each.to_list() for each in vocabularies},
    } | ({"keep_order": True} if keep_order else {})
    return json.dumps(content, sort_keys=True, separators=(",", ":"), default=definition).encode()


class Exposed:
    """The tensor that a layer puts in its state dicts, which a loader may overwrite in place."""

    def __init__(self, saved: bytes) -> None:
        self._saved, self._memory = saved, bytearray(saved)
        # The definitions come first and hold the vocabularies' digests, so they tell any change.
        self._head = saved[: saved.rindex(b'],"format":"padless.columns",')]
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self._memory, dtype=torch.uint8)

    def take_written(self) -> Tensor | None:
        """What a loader has written since the last call, if anything. The tensor is restored."""
        if self._memory.startswith(self._head):
            return None
        old, new = np.frombuffer(self._saved, np.uint8), np.array(self._memory, np.uint8)
        self._memory[:] = self._saved
        # A moving average over a state dict rounds some byte values down, wherever they occur.
        mapping = np.zeros(256, np.uint8)
        mapping[old] = new
        averaged = (new <= old).all() and (mapping[old] == new).all()
        return None if averaged else torch.from_numpy(new)


class Saved:
    """What `dump` wrote."""

    def __init__(self, op: str, stored: Any) -> None:
        self.op = op
        try:
            if not isinstance(stored, Tensor) or stored.is_meta:
                raise TypeError(f"got {stored!r:.80}")
            if stored.is_floating_point():  # as after a cast or a mean of whole state dicts
                stored = stored.detach().float().round()
            content = json.loads(stored.to("cpu", torch.uint8).numpy().tobytes())
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if content["version"] == VERSION:
                self.columns = {column["name"]: column for column in content["columns"]}
                self.keep_order = bool(content.get("keep_order"))
                self._entries = content["vocabularies"]
        except (KeyError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"{op}: {KEY!r} must be the uint8 tensor that the layer saved, unchanged: {error}."
            ) from error
        if content["version"] != VERSION:
            raise RuntimeError(
                f"{op}: the columns were saved in format version {content['version']}, but this "
                f"release of padless reads version {VERSION}. Upgrade it."
            )
        self._vocabularies: dict[str, Vocabulary] = {}
        self._tables: dict[str, _embedding.SharedTable] = {}

    def reconcile(
        self, columns: Sequence[DenseColumn]
    ) -> tuple[list[DenseColumn], dict[int, FeatureColumn]]:
        """Copy those of `columns` whose vocabulary differs, and give them the saved one.

        Any other difference from a saved column of the same name is an error.

        Returns:
            The columns, and each copy by the `id` of its original.
        """
        order = [column.name for column in columns if column.name in self.columns]
        if order != (before := [name for name in self.columns if name in order]):
            raise RuntimeError(
                f"{self.op}: the columns were saved in the order {before}, but are now in the "
                f"order {order}. Give them as before, with keep_order={self.keep_order}."
            )
        swapped: dict[int, FeatureColumn] = {}
        result = []
        for column in columns:
            if column.name in self.columns:
                saved = self.columns[column.name]
                changes = {
                    ours: theirs
                    for path, ours, theirs in _differences("", definition(column), saved)
                    if path.endswith("vocabulary_list.vocabulary")
                }
                column = self._with_vocabularies(column, changes, swapped)
                for path, ours, theirs in _differences("", definition(column), saved):
                    raise RuntimeError(
                        f"{self.op}: column {column.name!r} is not defined as it was when it was "
                        f"saved: {_explain(path, ours, theirs)}. Define it as before, or rebuild "
                        f"the layer with {self.op}.from_state_dict."
                    )
            result.append(column)
        return result, swapped

    def rebuild(self, given: Iterable[DenseColumn], advice: str) -> list[DenseColumn]:
        """The saved columns. One that holds code must be in `given`: `advice` ends the error."""
        supplied = {column.name: column for column in given}
        for name, saved in self.columns.items():
            if name not in supplied and _holds_code(saved):
                raise ValueError(
                    f"{self.op}: column {name!r} uses a custom class or a normalizer_fn, and code "
                    f"is not saved. {advice}"
                )
        return [
            supplied.pop(name) if name in supplied else self._make(saved)
            for name, saved in self.columns.items()
        ] + list(supplied.values())

    def _make(self, saved: Any) -> Any:
        if isinstance(saved, list):
            return [self._make(item) for item in saved]
        if not isinstance(saved, dict):
            return saved
        if "vocabulary" in saved:
            return self._vocabulary(saved["vocabulary"])
        kind = saved["type"]
        config = {key: self._make(value) for key, value in saved["config"].items()}
        if kind != "shared_embedding_column":
            return _MAKERS[kind](**config)
        (column,) = _embedding.shared_embeddings([config.pop("categorical_column")], **config)
        table = self._tables.setdefault(column.state_name, column._table)
        return _copy(column, {"_table": table})

    def _vocabulary(self, digest: str) -> Vocabulary:
        if digest not in self._vocabularies:
            entries = self._entries[digest]
            if isinstance(entries[0], str):
                texts = [entry.encode(errors="surrogateescape") for entry in entries]
                vocabulary = Vocabulary(pa.array(texts, pa.large_binary()))
            else:
                vocabulary = Vocabulary(pa.array(entries, pa.int64()))
            if vocabulary.digest != digest:
                raise RuntimeError(f"{self.op}: the saved vocabulary {digest} is damaged.")
            self._vocabularies[digest] = vocabulary
        return self._vocabularies[digest]

    def _with_vocabularies(
        self, value: Any, changes: dict[str, str], swapped: dict[int, FeatureColumn]
    ) -> Any:
        """`value`, or a copy in which vocabularies are exchanged by digest."""
        if isinstance(value, Vocabulary) and value.digest in changes:
            saved = self._vocabulary(changes[value.digest])
            return saved if len(saved) == len(value) else value
        if type(value) in (list, tuple):
            items = [self._with_vocabularies(item, changes, swapped) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else type(value)(items)
        if not isinstance(value, FeatureColumn) or not changes:
            return value
        attributes = {}
        for name, old in vars(value).items():
            if (new := self._with_vocabularies(old, changes, swapped)) is not old:
                attributes[name] = new
        if attributes:
            swapped[id(value)] = _copy(value, attributes)
        return swapped[id(value)] if attributes else value


def _holds_code(saved: Any) -> bool:
    if isinstance(saved, list):
        return any(map(_holds_code, saved))
    if not isinstance(saved, dict) or "type" not in saved:
        return False
    config = saved["config"]
    own = saved["type"].startswith("custom") or config.get("normalizer_fn") is not None
    return own or any(map(_holds_code, config.values()))


def _copy(column: FeatureColumn, attributes: dict[str, Any]) -> FeatureColumn:
    column = copy.copy(column)
    for derived in ("_definition", "_label"):
        vars(column).pop(derived, None)
    vars(column).update(attributes)
    return column


def _vocabulary_columns(columns: Sequence[DenseColumn]) -> list[VocabularyCategoricalColumn]:
    every = [each for column in columns for each in ancestry(column)]
    return [each for each in every if isinstance(each, VocabularyCategoricalColumn)]


def _differences(path: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        free: tuple[str, ...] = _FREE_SETTINGS if "combiner" in ours else ()
        if "boundaries" in ours:
            free = _not_comparable(ours, theirs)
        for key in {**ours, **theirs}:
            if key not in free:
                inner = path if key == "config" else f"{path}.{key}"
                yield from _differences(inner, ours.get(key), theirs.get(key))
    elif path.endswith(_SAMPLED) and ours and theirs:
        # Another machine's mathematical functions may round otherwise.
        if not np.allclose(np.float64(ours), np.float64(theirs), 1e-5, 1e-6, equal_nan=True):
            yield path[1:], ours, theirs
    elif isinstance(ours, list) and path.endswith(".keys") and len(ours) == len(theirs or ()):
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(f"{path}[{place}]", *pair)
    elif json.dumps(ours) != json.dumps(theirs):  # under which NaN equals itself
        yield path[1:], ours, theirs


def _not_comparable(*configs: dict[str, Any]) -> tuple[str, ...]:
    """The samples that say nothing about whether two bucketized columns have one normaliser."""
    singly = [config.get("normalized_singly") for config in configs]
    if any(results and set(results) == {"nan"} for results in singly):
        return _SAMPLED  # it could not be run, as on the meta device
    return () if all(singly) else _SAMPLED[1:]  # which 0.1.0 did not save


def _explain(path: str, ours: Any, theirs: Any) -> str:
    if path.endswith(_SAMPLED):
        return "its normalizer_fn gives other numbers"
    return f"{path} is {ours!r:.200} but was {theirs!r:.200}"

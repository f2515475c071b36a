"""Columns that turn each value of one feature into an id."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from padless.columns import _vocabulary
from padless.columns._arguments import (
    IdOutOfRangeError,
    WrongTypeError,
    check_integer,
    dtype_kind,
    keyed_op,
)
from padless.columns._base import BuiltIn, CategoricalColumn
from padless.columns._feature import Feature
from padless.columns._features import Features, as_features
from padless.columns._hashing import hash_into_buckets
from padless.columns._vocabulary import Vocabulary
from padless.ragged import Ragged


class BuiltInCategorical(BuiltIn, CategoricalColumn):
    def ids(self, batch: Any) -> Ragged:
        features = as_features(batch)
        return features._placed(features._once(self, "ids", lambda: self._transform(features)))

    def _transform(self, features: Features) -> Ragged:
        raise NotImplementedError

    def _read(self, features: Features) -> Feature | None:
        """The values, missing ones included, if each that is present gives one id."""
        return None


class KeyedColumn(BuiltInCategorical):
    key: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.key

    def _transform(self, features: Features) -> Ragged:
        feature = self._read(features)
        return feature.as_bags(f"column {self.key!r}", self._look_up(feature.values))

    def _read(self, features: Features) -> Feature:
        op = f"column {self.key!r}"
        feature = features._feature(op, self.key)
        return (feature.as_text(op) if self._is_text else feature.as_integers(op)).without_padding()

    @property
    def _is_text(self) -> bool:
        return False

    def _look_up(self, values: Any) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class IdentityCategoricalColumn(KeyedColumn):
    """See `categorical_column_with_identity`."""

    _type = "categorical_column_with_identity"

    key: str
    num_buckets: int
    default_value: int | None

    def _read(self, features: Features) -> Feature:
        feature = super()._read(features)
        wrapped = feature.wrapped
        if wrapped is None or self.default_value is not None:
            return feature
        if torch.compiler.is_compiling():  # the lookup then finds it out of range
            return replace(feature, values=feature.values.masked_fill(wrapped, 2**63 - 1))
        wrapped = wrapped if feature.present is None else wrapped & feature.present
        if wrapped.any():
            raise IdOutOfRangeError(
                f"column {self.key!r}: {feature.describe(wrapped)}, which is out of range for "
                f"{self.num_buckets} buckets."
            )
        return feature

    def _look_up(self, values: Tensor) -> Tensor:
        if self.default_value is None:
            return values
        return values.masked_fill((values < 0) | (values >= self.num_buckets), self.default_value)


@dataclass(frozen=True)
class HashedCategoricalColumn(KeyedColumn):
    """See `categorical_column_with_hash_bucket`."""

    _type = "categorical_column_with_hash_bucket"
    _all_match = True

    key: str
    hash_bucket_size: int
    dtype: str

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return self.hash_bucket_size

    @property
    def _is_text(self) -> bool:
        return self.dtype == "string"

    def _look_up(self, values: Any) -> Tensor:
        return hash_into_buckets(values, self.hash_bucket_size)


@dataclass(frozen=True)
class VocabularyCategoricalColumn(KeyedColumn):
    """See `categorical_column_with_vocabulary_list` and `..._file`."""

    _type = "categorical_column_with_vocabulary_list"

    key: str
    _vocabulary: Vocabulary
    default_value: int
    num_oov_buckets: int

    @property
    def vocabulary_list(self) -> list[Any]:
        """The entries, in the order of their ids."""
        return self._vocabulary.to_list()

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return len(self._vocabulary) + self.num_oov_buckets

    @property
    def _is_text(self) -> bool:
        return self._vocabulary.is_text

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config["vocabulary_list"] = config.pop("_vocabulary")
        return config

    def _look_up(self, values: Any) -> Tensor:
        ids = self._vocabulary.find(values)
        if self.num_oov_buckets and torch.compiler.is_compiling():
            spare = hash_into_buckets(values, self.num_oov_buckets)
            ids = torch.where(ids < 0, spare + len(self._vocabulary), ids)
        elif self.num_oov_buckets:
            unknown = (ids < 0).nonzero()[:, 0]
            rest = values.take(unknown.numpy()) if self._is_text else values.cpu()[unknown]
            ids[unknown] = hash_into_buckets(rest, self.num_oov_buckets) + len(self._vocabulary)
        elif self.default_value != -1:
            ids = ids.masked_fill(ids < 0, self.default_value)
        return ids


def categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> IdentityCategoricalColumn:
    """Integers that are ids already.

    Args:
        default_value: The id of any value outside `[0, num_buckets)`. Without it, a negative value
            matches nothing, and one that is too large is an error in an embedding.

    Example:
        >>> categorical_column_with_identity("a", 5, default_value=0).ids({"a": [3, 9]}).tolist()
        [[3], [0]]
    """
    op = keyed_op("categorical_column_with_identity", key)
    num_buckets = check_integer(op, "num_buckets", num_buckets, 1)
    if default_value is not None:
        default_value = _check_default(op, default_value, num_buckets)
    return IdentityCategoricalColumn(key, num_buckets, default_value)


def categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = str
) -> HashedCategoricalColumn:
    """Strings or integers, whose id is their Fingerprint64 modulo `hash_bucket_size`.

    Args:
        dtype: `str`, or an integer dtype. An integer is hashed as its decimal text.

    Example:
        >>> categorical_column_with_hash_bucket("pet", 1000).ids({"pet": ["cat", None]}).tolist()
        [[96], []]
    """
    op = keyed_op("categorical_column_with_hash_bucket", key)
    size = check_integer(op, "hash_bucket_size", hash_bucket_size, 1)
    return HashedCategoricalColumn(key, size, dtype_kind(op, dtype, "string", "integer"))


def categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Any,
    dtype: Any = None,
    default_value: int | None = -1,
    num_oov_buckets: int | None = 0,
) -> VocabularyCategoricalColumn:
    """Strings or integers, whose id is their position in a list.

    Args:
        dtype: If given, it must be that of the entries.
        default_value: The id of an unknown value. -1 matches nothing.
        num_oov_buckets: Instead, unknown values are hashed into so many ids after the list's.

    Example:
        >>> pet = categorical_column_with_vocabulary_list("pet", ["cat", "dog"])
        >>> pet.ids({"pet": [["dog", "emu"], []]}).tolist()
        [[1, -1], []]
    """
    op = keyed_op("categorical_column_with_vocabulary_list", key)
    vocabulary = _vocabulary.from_list(op, vocabulary_list)
    kind = "string" if vocabulary.is_text else "integer"
    if dtype is not None and dtype_kind(op, dtype, "string", "integer") != kind:
        raise WrongTypeError(f"{op}: dtype is {dtype!r}, but vocabulary_list holds {kind}s.")
    return _vocabulary_column(op, key, vocabulary, default_value, num_oov_buckets)


def categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: str | os.PathLike[str],
    vocabulary_size: int | None = None,
    dtype: Any = str,
    default_value: int | None = None,
    num_oov_buckets: int | None = 0,
    file_format: None = None,
) -> VocabularyCategoricalColumn:
    """As `categorical_column_with_vocabulary_list`, from a UTF-8 file with an entry on each line.

    The file is read now, and the column keeps its entries.

    Args:
        vocabulary_size: Use only so many of the first lines.
        dtype: `str`, or an integer dtype.
    """
    op = keyed_op("categorical_column_with_vocabulary_file", key)
    if file_format is not None:
        raise ValueError(f"{op}: file_format must be None, for text, got {file_format!r}.")
    if not isinstance(vocabulary_file, str | os.PathLike) or vocabulary_file == "":
        raise WrongTypeError(f"{op}: vocabulary_file must be a path, got {vocabulary_file!r:.80}.")
    if vocabulary_size is not None:
        vocabulary_size = check_integer(op, "vocabulary_size", vocabulary_size, 1)
    text = dtype_kind(op, dtype, "string", "integer") == "string"
    vocabulary = _vocabulary.from_file(op, vocabulary_file, vocabulary_size, text)
    return _vocabulary_column(op, key, vocabulary, default_value, num_oov_buckets)


def _vocabulary_column(
    op: str,
    key: str,
    vocabulary: Vocabulary,
    default_value: int | None,
    num_oov_buckets: int | None,
) -> VocabularyCategoricalColumn:
    spare = check_integer(
        op, "num_oov_buckets", 0 if num_oov_buckets is None else num_oov_buckets, 0
    )
    default = check_integer(op, "default_value", -1 if default_value is None else default_value)
    if spare and default != -1:
        raise ValueError(
            f"{op}: give default_value or num_oov_buckets but not both, got {default} and {spare}."
        )
    return VocabularyCategoricalColumn(key, vocabulary, default, spare)


def _check_default(op: str, value: int, num_buckets: int) -> int:
    if check_integer(op, "default_value", value, 0) >= num_buckets:
        raise ValueError(f"{op}: default_value must be below {num_buckets}, got {value}.")
    return int(value)

"""The column that hashes every combination of several features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from padless.columns import _traced_hashing
from padless.columns._arguments import WrongTypeError, check_integer, check_key
from padless.columns._base import CategoricalColumn, check_categorical
from padless.columns._categorical import BuiltInCategorical, HashedCategoricalColumn
from padless.columns._feature import checked_row_ids, total_of
from padless.columns._features import Features
from padless.columns._hashing import concatenate, fingerprints, into_buckets
from padless.columns._weighted import WeightedCategoricalColumn
from padless.ops.segments import running_sum
from padless.ragged import Ragged

MAX_IDS = 2**24  # from one batch, unless its features hold as many values
_DEFAULT_HASH_KEY = 0xDECAFCAFFE


@dataclass(frozen=True)
class CrossedColumn(BuiltInCategorical):
    """See `crossed_column`."""

    _type = "crossed_column"
    _all_match = True

    keys: tuple[str | CategoricalColumn, ...]
    hash_bucket_size: int
    hash_key: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return "_X_".join(sorted([key if isinstance(key, str) else key.name for key in self.keys]))

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return self.hash_bucket_size

    def _transform(self, features: Features) -> Ragged:
        op = f"column {self.name!r}"
        # TensorFlow folds in the dense raw features last.
        found = [_factor(op, key, features) for key in self.keys]
        factors = [bags for last in (False, True) for bags, dense in found if dense == last]
        if any(factor.shape[0] != factors[0].shape[0] for factor in factors):
            sizes = [factor.shape[0] for factor in factors]
            raise ValueError(f"{op}: its keys must have as many rows as each other, got {sizes}.")
        if torch.compiler.is_compiling():
            return self._cross_traced(factors)
        offsets = np.stack([factor.offsets.cpu().numpy() for factor in factors])
        lengths = np.diff(offsets)
        counts = _count_combinations(op, lengths)

        # Each round extends every partial combination by every value of the next key. A row that
        # will end with nothing is left out from the start, however large its other keys are.
        rows = np.flatnonzero(counts)
        hashes = np.full(len(rows), self.hash_key, np.int64).view(np.uint64)
        for factor, starts, its_lengths in zip(factors, offsets, lengths, strict=True):
            items = starts[rows]
            if its_lengths.max(initial=0) > 1:
                copies = its_lengths[rows]
                items = np.repeat(items - (copies.cumsum() - copies), copies)
                items += np.arange(len(items))
                rows, hashes = np.repeat(rows, copies), np.repeat(hashes, copies)
            hashes = concatenate(hashes, factor.values.cpu().numpy().view(np.uint64)[items])
        ids = into_buckets(hashes, self.hash_bucket_size)
        return Ragged._trusted(ids, running_sum(torch.from_numpy(counts)))

    def _cross_traced(self, factors: list[Ragged]) -> Ragged:
        """Reads each combination's number in its row as a digit for each key."""
        counts = factors[0].lengths
        for factor in factors[1:]:
            counts = counts * factor.lengths
        offsets = running_sum(counts)
        rows = checked_row_ids(offsets, total_of(offsets))
        rest = torch.arange(rows.shape[0], device=rows.device) - offsets[rows]
        stride, hashes = counts[rows], torch.full_like(rows, self.hash_key)
        for factor in factors:
            stride = stride // factor.lengths[rows]
            digits = rest // stride
            rest = rest - digits * stride
            values = factor.values[factor.offsets[rows] + digits]
            hashes = _traced_hashing.concatenate(hashes, values)
        return Ragged._trusted(_traced_hashing.into_buckets(hashes, self.hash_bucket_size), offsets)


def _factor(op: str, key: str | CategoricalColumn, features: Features) -> tuple[Ragged, bool]:
    """Each row's int64 values of a key, and whether it is a dense raw feature."""
    if isinstance(key, str):
        feature = features._feature(op, key)
        if feature.is_text:
            values = torch.from_numpy(fingerprints(feature.values).view(np.int64))
        else:
            feature = feature.as_integers(op, truncate=True)
            values = feature.values
        return feature.as_bags(op, values), feature.shape is not None
    return features._ids(key), False


def _count_combinations(op: str, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    with np.errstate(over="ignore", invalid="ignore"):
        counts = np.where(lengths.all(0), lengths.prod(0, dtype=np.float64), 0)
    if counts.sum() > max(MAX_IDS, lengths.sum()):
        row = counts.argmax()
        raise ValueError(
            f"{op}: the batch has {counts.sum():.0f} combinations, over the limit of {MAX_IDS}. "
            f"Row {row} has the most: {' x '.join(map(str, lengths[:, row]))}. Shorten the lists "
            "or the batch."
        )
    return counts.astype(np.int64)


def crossed_column(
    keys: Sequence[str | CategoricalColumn], hash_bucket_size: int, hash_key: int | None = None
) -> CrossedColumn:
    """An id for each combination of one value from every key, up to 2^24 for a batch.

    Args:
        keys: Two or more. A string stands for that raw feature, and a column for its ids. A nested
            cross stands for its own keys.
        hash_key: An int64 that seeds the hash. None and 0 both mean TensorFlow's default.

    Example:
        >>> crossed_column(["pet", "age"], 1000).ids({"pet": ["cat"], "age": [7]}).tolist()
        [[203]]
    """
    op = "crossed_column"
    if isinstance(keys, str | CategoricalColumn | set) or not hasattr(keys, "__iter__"):
        raise WrongTypeError(f"{op}: keys must be a list, got {keys!r:.80}.")
    keys = list(keys)
    if len(keys) < 2:
        raise ValueError(f"{op}: keys must have at least 2 entries, got {keys!r:.200}.")
    leaves: list[str | CategoricalColumn] = []
    for key in keys:
        if isinstance(key, CrossedColumn):
            leaves += key.keys
        else:
            leaves.append(check_key(op, "a key", key) if isinstance(key, str) else _leaf(op, key))
    size = check_integer(op, "hash_bucket_size", hash_bucket_size, 1)
    seed = check_integer(op, "hash_key", hash_key or _DEFAULT_HASH_KEY)
    return CrossedColumn(tuple(leaves), size, seed)


def _leaf(op: str, key: object) -> CategoricalColumn:
    column = check_categorical(op, key)
    if isinstance(column, HashedCategoricalColumn):
        raise ValueError(
            f"{op}: {column.name!r} is hashed already, and hashing twice adds collisions. Cross "
            f"the raw feature instead, by its key {column.key!r}."
        )
    if isinstance(column, WeightedCategoricalColumn) or column.is_sequence:
        raise ValueError(f"{op}: {column.name!r} is weighted or a sequence, so cannot be crossed.")
    return column

"""Reading the single-valued features of a small batch as one.

Reading a feature costs some 70 us whatever its size, which is most of a request's time. Features
of one type are therefore joined end to end and read together. Whatever is unusual or wrong is left
to its own column, which gives the same results and names the fault.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from padless.columns._base import FeatureColumn
from padless.columns._categorical import (
    HashedCategoricalColumn,
    IdentityCategoricalColumn,
    VocabularyCategoricalColumn,
)
from padless.columns._feature import Feature
from padless.columns._features import Bags, Features, part_key
from padless.columns._hashing import fingerprints
from padless.columns._numeric import NumericColumn
from padless.columns._reading import read, to_arrow
from padless.ragged import Ragged

MAX_ROWS = 1024  # beyond which the copy may cost more than it saves

_KINDS = (
    HashedCategoricalColumn,
    IdentityCategoricalColumn,
    NumericColumn,
    VocabularyCategoricalColumn,
)
_TYPES = {
    *(kind().id for kind in (pa.string, pa.large_string, pa.binary, pa.large_binary)),
    *(kind().id for kind in (pa.int32, pa.int64, pa.float32, pa.float64)),
}


def read_together(
    parts: Iterable[tuple[str, tuple[str, FeatureColumn]]], features: Features
) -> None:
    """Compute what can be computed jointly of an `Encoder`'s parts, and leave it in `features`."""
    groups = defaultdict(list)
    for key, (_, column) in parts:
        if type(column) in _KINDS and key not in features._keys:
            with suppress(ValueError):
                array = _as_array(column.key, features)  # type: ignore[attr-defined]
                if array is not None and 0 < len(array) <= MAX_ROWS and array.type.id in _TYPES:
                    text = getattr(column, "_is_text", False)
                    groups[type(column), text, array.type.id, len(array)].append((column, array))
    for (kind, *_), group in groups.items():
        if len(group) > 1:
            columns, arrays = zip(*group, strict=True)
            chunks = [chunk for array in arrays for chunk in getattr(array, "chunks", [array])]
            with suppress(ValueError):
                feature = read("", "", pa.concat_arrays(chunks))
                (_numbers if kind is NumericColumn else _ids)(columns, feature, features)


def _as_array(key: str, features: Features) -> Any:
    data = features._raw("", key)
    if isinstance(data, pa.ChunkedArray | pa.Array):
        return data
    if isinstance(data, torch.Tensor | Ragged) or getattr(data, "ndim", 1) != 1:
        return None
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":  # whose NaN is not Arrow's
        return to_arrow("", key, data) if len(data) <= MAX_ROWS else None
    if key not in features._converted:
        features._converted[key] = to_arrow("", key, data)
    return features._converted[key]


def _numbers(columns: Sequence[Any], feature: Feature, features: Features) -> None:
    blocks = feature.as_wide_numbers("").values.view(len(columns), -1, 1).unbind()
    whole = [True] * len(columns)
    if feature.present is not None:
        whole = feature.present.view(len(columns), -1).all(1).tolist()
    for column, block, is_whole in zip(columns, blocks, whole, strict=True):
        if is_whole and column.width == 1:
            features._known[part_key(column, "values")] = block


def _ids(columns: Sequence[Any], feature: Feature, features: Features) -> None:
    count = len(columns)
    rows = feature.rows // count
    feature = feature.as_text("") if columns[0]._is_text else feature.as_integers("")
    feature = feature.without_padding()
    if type(columns[0]) is HashedCategoricalColumn:
        sizes = np.array([[column.hash_bucket_size] for column in columns], np.uint64)
        hashes = fingerprints(feature.values).reshape(count, rows)
        ids = torch.from_numpy((hashes % sizes).view(np.int64))
    else:
        pieces = [feature.values[place * rows : (place + 1) * rows] for place in range(count)]
        ids = torch.stack([c._look_up(piece) for c, piece in zip(columns, pieces, strict=True)])

    keep = ids >= 0 if feature.present is None else (ids >= 0) & feature.present.view(count, rows)
    offsets = torch.constant_pad_nd(keep.cumsum(1), (1, 0))
    values = ids[keep].split(offsets[:, -1].tolist())
    for column, its_ids, its_offsets in zip(columns, values, offsets.unbind(), strict=True):
        features._known[part_key(column, "bags")] = Bags(
            Ragged._trusted(its_ids, its_offsets), None
        )

"""TensorFlow's hashes: Fingerprint64 of a value, and FingerprintCat64 of two."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless._backend import backend_for, native
from padless.columns import _traced_hashing
from padless.columns._feature import string_bounds
from padless.columns._fingerprint import fingerprint64

Hashes: TypeAlias = NDArray[np.uint64]

_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)


def fingerprints(values: Any) -> Hashes:
    """Fingerprint64 of each entry of an Arrow binary array, or of each int64's decimal text."""
    if backend_for("cpu") == "reference":
        return _reference_fingerprints(values)
    out = np.empty(len(values), np.uint64)
    if isinstance(values, Tensor):
        native().fingerprint_integers(values.cpu().contiguous().numpy(), out)
    elif len(out):
        data = np.frombuffer(values.buffers()[2] or b"", np.uint8)
        native().fingerprint_strings(data, string_bounds(values), out)
    return out


def hash_into_buckets(values: Any, count: int) -> Tensor:
    """Fingerprint64 of each value, modulo `count`."""
    if torch.compiler.is_compiling():
        return _traced_hashing.into_buckets(_traced_hashing.fingerprints(values), count)
    return into_buckets(fingerprints(values), count)


def _reference_fingerprints(values: Any) -> Hashes:
    if isinstance(values, Tensor):
        values = pa.array(values.cpu().numpy()).cast(pa.large_string()).cast(pa.large_binary())
    encoded = values.dictionary_encode()
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    hashes = np.fromiter(map(fingerprint64, distinct), np.uint64, len(distinct))
    return hashes[encoded.indices.to_numpy()]


def concatenate(first: Hashes, second: Hashes) -> Hashes:
    """FingerprintCat64 of each pair."""
    mixed = _shift_mix(second * _MULTIPLIER) * _MULTIPLIER
    return _shift_mix(_shift_mix((first ^ _MULTIPLIER ^ mixed) * _MULTIPLIER) * _MULTIPLIER)


def _shift_mix(values: Hashes) -> Hashes:
    return values ^ (values >> np.uint64(47))


def into_buckets(hashes: Hashes, count: int) -> Tensor:
    # NumPy vectorises a division by a constant, but not a remainder.
    size = np.uint64(count)
    return torch.from_numpy((hashes - hashes // size * size).view(np.int64))

"""Vocabularies: looking values up, reading files, and building one from data."""

from __future__ import annotations

import codecs
import hashlib
import os
import reprlib
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from padless import _torch
from padless.columns._arguments import WrongTypeError, check_integer
from padless.columns._hashing import Hashes, fingerprints
from padless.columns._reading import large_binary, read


class Vocabulary:
    """Distinct strings or integers, each of which stands for its position.

    Args:
        entries: An Arrow array of large binary or of int64, without nulls.
    """

    def __init__(self, entries: Any) -> None:
        self.entries = entries
        self._size = len(entries)  # the compiler cannot ask Arrow
        self.is_text = not pa.types.is_integer(entries.type)
        if self.is_text:
            sizes = pc.binary_length(entries).to_numpy().astype("<i8")
            joined = pc.binary_join(pa.LargeListArray.from_arrays([0, len(entries)], entries), _NIL)
            content = b"text" + sizes.tobytes() + joined[0].as_py()
        else:
            content = b"integers" + entries.to_numpy().astype("<i8").tobytes()
        self.digest = hashlib.sha256(content).hexdigest()[:32]

    def __len__(self) -> int:
        return self._size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{len(self)} {'strings' if self.is_text else 'integers'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.entries,)

    def to_list(self) -> list[Any]:
        """Integers or strings. An entry that is not UTF-8 stays bytes."""
        return _to_list(self.entries)

    def find(self, values: Any) -> Tensor:
        """The position of each of a feature's values, or -1."""
        if torch.compiler.is_compiling():
            return self._find_traced(values)
        array = large_binary(values) if self.is_text else pa.array(values.cpu().numpy())
        # Arrow builds a hash table of the entries in every call, which pays only if they are few.
        if len(self) <= max(len(array), 256) or self._index is None:
            found = pc.index_in(array, self.entries).fill_null(-1).to_numpy()
            return torch.from_numpy(found.astype(np.int64))
        keys, order = self._index
        found = order[np.searchsorted(keys, self._keys(array)).clip(max=len(self) - 1)]
        same = pc.equal(self.entries.take(found), array).to_numpy(zero_copy_only=False)
        return torch.from_numpy(np.where(same, found, -1))

    def _find_traced(self, values: Tensor) -> Tensor:
        """A binary search in a fixed number of steps, since ONNX has no operator for one."""
        entries, order = (part.to(values.device) for part in _sorted_integers(self))
        at, size = torch.zeros_like(values), self._size
        while size > 1:
            middle = at + size // 2
            at = torch.where(entries[middle] <= values, middle, at)
            size -= size // 2
        return torch.where(entries[at] == values, order[at], -1)

    def _keys(self, array: Any) -> Hashes:
        return fingerprints(array) if self.is_text else array.to_numpy().view(np.uint64)

    @cached_property
    def _index(self) -> tuple[Hashes, NDArray[np.int64]] | None:
        """The sorted keys, and the position of each one's entry. None if two keys collide."""
        keys = self._keys(self.entries)
        order = keys.argsort()
        keys = keys[order]
        return None if (keys[1:] == keys[:-1]).any() else (keys, order)


@_torch.constant_result
def _sorted_integers(vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    entries = vocabulary.entries.to_numpy()
    order = entries.argsort()
    return torch.from_numpy(entries[order]), torch.from_numpy(order)


_NIL = pa.scalar(b"", pa.large_binary())


def from_list(op: str, values: Any) -> Vocabulary:
    if isinstance(values, Vocabulary):
        return values
    if isinstance(values, set | frozenset):
        raise WrongTypeError(f"{op}: vocabulary_list must have an order, but it is a set. Sort it.")
    for position, (entry, given) in enumerate(values.items() if isinstance(values, dict) else ()):
        if given is not None and given != position:
            raise ValueError(
                f"{op}: an entry's id is its position, but vocabulary_list is a dict that maps "
                f"{entry!r:.80}, at position {position}, to {given!r:.80}. Pass a list in the "
                "order of the ids."
            )
    if hasattr(values, "__iter__") and not isinstance(values, str | bytes):
        sliceable = hasattr(values, "__getitem__") and not isinstance(values, dict | range)
        values = values if sliceable else list(values)
    feature = read(op, "vocabulary_list", values)
    if len(feature.values) == 0 or feature.shape != ():
        raise ValueError(
            f"{op}: vocabulary_list must be a flat list that is not empty, got "
            f"{reprlib.repr(values)}."
        )
    if feature.present is not None:
        position = feature.present.tolist().index(False)
        raise ValueError(f"{op}: position {position} of vocabulary_list is null.")
    if feature.is_text:
        entries = feature.values.cast(pa.large_binary())
    elif feature.values.is_floating_point() and feature.decimals is None:
        raise WrongTypeError(
            f"{op}: vocabulary_list must hold strings or integers, got {reprlib.repr(values)}."
        )
    else:
        entries = pa.array(feature.as_integers(op).values.cpu().numpy().copy())
    _check_distinct(op, entries, "vocabulary_list", "position", 0)
    return Vocabulary(entries)


def from_file(op: str, path: str | os.PathLike[str], size: int | None, text: bool) -> Vocabulary:
    where = repr(os.fspath(path))
    lines = _lines(op, where, Path(path).read_bytes())
    while len(lines) > (size or 0) and not lines[-1].strip():
        # TensorFlow takes a line of spaces for an entry, but at the end it is more likely a slip.
        if lines.pop() and text and size is None:
            warnings.warn(
                f"{op}: line {len(lines) + 1} of {where} holds only white space, and is ignored. "
                "If it is an entry, give a vocabulary_size that includes it.",
                stacklevel=3,
            )
    if len(lines) < (size or 1):
        raise ValueError(f"{op}: {where} has {len(lines)} entries, but must have {size or 1}.")
    lines = lines[:size]
    if b"" in lines:
        raise ValueError(f"{op}: line {lines.index(b'') + 1} of {where} is blank.")
    entries = pa.array(lines, pa.large_binary())
    if not text:
        entries = _parse_integers(op, where, lines)
    _check_distinct(op, entries, where, "line", 1)
    return Vocabulary(entries)


def _lines(op: str, where: str, content: bytes) -> list[bytes]:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        wide = "utf-32" if content.startswith(codecs.BOM_UTF32_LE) else "utf-16"
        try:
            content = content.decode(wide).encode()
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{op}: {where} starts as {wide.upper()} text, but byte {error.start} is not."
            ) from None
    content = content.removeprefix(codecs.BOM_UTF8)
    lines = content.splitlines()
    while lines and not lines[-1]:
        lines.pop()
    try:
        content.decode()
        flaw = content.find(b"\0")
    except UnicodeDecodeError as error:
        flaw = error.start
    if flaw >= 0:
        line = len(content[: flaw + 1].splitlines())
        raise ValueError(
            f"{op}: line {line} of {where} is not UTF-8 text: {lines[line - 1]!r:.80}. Save the "
            "file as UTF-8, or pass its entries as a vocabulary list of bytes."
        )
    return lines


def _parse_integers(op: str, where: str, lines: list[bytes]) -> Any:
    integers = _as_integers(lines)
    if integers is None:
        number, line = next((n, x) for n, x in enumerate(lines, 1) if _as_integers([x]) is None)
        raise WrongTypeError(
            f"{op}: line {number} of {where} must be an int64, got {line.decode()!r:.80}."
        )
    return pa.array(integers)


def _as_integers(lines: list[bytes]) -> NDArray[np.int64] | None:
    if b"_" in b"".join(lines):  # Python alone reads 12_3 as 123
        return None
    try:
        bits = (n - 2**64 if 2**63 <= n < 2**64 else n for n in map(int, lines))
        return np.fromiter(bits, np.int64, len(lines))
    except (ValueError, OverflowError):
        return None


def _check_distinct(op: str, entries: Any, where: str, unit: str, start: int) -> None:
    codes = entries.dictionary_encode().indices.to_numpy()
    repeats = np.flatnonzero(codes != np.arange(len(codes)))
    if len(repeats):
        at = int(repeats[0])
        raise ValueError(
            f"{op}: {unit} {at + start} of {where} is a duplicate of {unit} {codes[at] + start}: "
            f"{_to_list(entries[at : at + 1])[0]!r:.80}."
        )


def _to_list(entries: Any) -> list[Any]:
    if pa.types.is_integer(entries.type):
        return entries.to_pylist()
    if pa.types.is_decimal(entries.type):
        return [int(entry) for entry in entries.to_pylist()]
    try:
        return entries.cast(pa.large_string()).to_pylist()
    except pa.ArrowInvalid:
        return [_text_if_possible(entry) for entry in entries.to_pylist()]


def _text_if_possible(entry: bytes) -> str | bytes:
    try:
        return entry.decode()
    except UnicodeDecodeError:
        return entry


def build_vocabulary(values: Any, min_count: int = 1, max_size: int | None = None) -> list[Any]:
    """The distinct values of a feature, most frequent first, and in sorted order where they tie.

    Args:
        values: Strings or integers, or lists of them, in any form that a batch may hold. What a
            column would treat as missing is left out.
        min_count: Rarer values are left out.
        max_size: At most so many are returned.

    Example:
        >>> build_vocabulary([["b", "c"], None, ["c", "a", "b", "c"]], min_count=2)
        ['c', 'b']
    """
    op = "build_vocabulary"
    check_integer(op, "min_count", min_count, 1)
    if max_size is not None:
        check_integer(op, "max_size", max_size, 1)
    feature = read(op, "values", values)
    feature = (feature if feature.is_text else feature.as_integers(op)).without_padding()
    items = feature.values if feature.is_text else pa.array(feature.values.cpu().numpy())
    if feature.wrapped is not None and feature.wrapped.any():
        pairs = zip(items.to_pylist(), feature.wrapped.tolist(), strict=True)
        items = pa.array([bits + 2**64 * wrapped for bits, wrapped in pairs], pa.decimal128(20))
    if feature.present is not None:
        items = items.filter(feature.present.cpu().numpy())
    counts = pa.Table.from_struct_array(items.value_counts())
    counts = counts.filter(pc.greater_equal(counts["counts"], min_count))
    ranked = counts.sort_by([("counts", "descending"), ("values", "ascending")])
    return _to_list(ranked["values"][:max_size])

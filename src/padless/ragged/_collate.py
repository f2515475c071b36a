"""A `collate_fn` for `torch.utils.data.DataLoader`."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from padless._core.checks import as_list
from padless.ragged import _lists, _numbers
from padless.ragged._indexing import ListedRows


def collate(samples: Sequence[Any], *, dense: Collection[str | int] = ()) -> Any:
    """Gather samples into a batch, in which every sequence becomes a `Ragged`.

    Dicts, tuples and dataclasses are records, and are gathered field by field. Lists, arrays and
    tensors are sequences, even if this batch's happen to be equally long. Single numbers become a
    tensor. Strings, lists of strings and fields that are always None stay Python lists.

    Args:
        samples: What the dataset returned for each row.
        dense: The names, or positions in a tuple, of fields with a fixed shape. They are
            stacked into one tensor. Set it with `functools.partial`.

    Returns:
        One sample's structure, with a batch in place of each field.

    Example:
        >>> batch = collate([{"clicks": [4, 7], "label": 1}, {"clicks": [], "label": 0}])
        >>> batch["clicks"].tolist(), batch["label"]
        ([[4, 7], []], tensor([1, 0]))
    """
    if type(samples) is ListedRows and not dense and (whole := samples.batch()) is not None:
        return whole
    samples = as_list("collate", "samples", samples)
    if not samples:
        raise ValueError("collate: samples is empty, so the batch's structure is unknown.")
    if isinstance(dense, str):
        raise TypeError(f"collate: dense must be a collection of fields, such as [{dense!r}].")
    unseen = set(dense)
    batch = _collate("collate", samples, dense, unseen)
    if unseen:
        raise ValueError(f"collate: dense names {list(unseen)}, but no sample has such a field.")
    return batch


def _collate(op: str, samples: list[Any], dense: Collection[Any], unseen: set[Any]) -> Any:
    first = samples[0]
    fields = _fields(first)
    if fields is None:
        return _collate_leaves(op, samples)

    columns = _columns(op, samples, fields)
    unseen.difference_update(fields)
    batch = {}
    for name, column in zip(fields, columns, strict=True):
        where = f"{op}[{name!r}]"
        batch[name] = (
            _stack(where, column) if name in dense else _collate(where, column, dense, unseen)
        )
    if isinstance(first, Mapping):
        return batch
    if isinstance(first, tuple) and not hasattr(first, "_fields"):
        return tuple(batch.values())
    return type(first)(**batch)


def _columns(op: str, samples: list[Any], fields: Mapping[Any, Any]) -> list[list[Any]]:
    """Each field of every sample. `fields` are those of the first."""
    kind, *others = set(map(type, samples))
    if not others and (kind is dict or issubclass(kind, tuple)):
        if set(map(len, samples)) == {len(fields)}:
            keys = fields if kind is dict else range(len(fields))
            with contextlib.suppress(KeyError):
                return [[sample[key] for sample in samples] for key in keys]
    elif not others and not issubclass(kind, Mapping):
        return [[getattr(sample, name) for sample in samples] for name in fields]
    records = [_fields(sample) or {} for sample in samples]
    for number, record in enumerate(records):
        if record.keys() != fields.keys():
            raise ValueError(
                f"{op}: sample 0 has the fields {list(fields)}, but sample {number} has "
                f"{list(record)}."
            )
    return [[record[name] for record in records] for name in fields]


def _fields(sample: Any) -> Mapping[Any, Any] | None:
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, tuple):
        return dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    if dataclasses.is_dataclass(sample) and not _lists.is_sequence(sample):
        names = [field.name for field in dataclasses.fields(sample) if field.init]
        return {name: getattr(sample, name) for name in names}
    return None


def _collate_leaves(op: str, samples: list[Any]) -> Any:
    kinds = set(map(type, samples))
    if kinds == {type(None)} or _hold_text(samples):
        return samples
    if any(map(_lists.is_sequence, samples)):
        return _lists.from_list(op, samples, None, None)
    if any(issubclass(kind, (type(None), Mapping)) for kind in kinds):
        for number, sample in enumerate(samples):
            if sample is None:
                raise TypeError(f"{op}: sample {number} is None.")
            if isinstance(sample, Mapping):
                raise TypeError(
                    f"{op}: sample 0 has no fields, but sample {number} has {list(sample)}."
                )
    if isinstance(samples[0], (int, np.integer, Decimal)) or kinds in ({np.float32}, {np.float64}):
        return _numbers.to_tensor(op, samples, None)
    return default_collate(samples)


def _hold_text(samples: list[Any]) -> bool:
    """Whether any is a string, or a list or an array that begins with one at some depth."""
    for _ in range(33):  # a list may hold itself
        kinds = set(map(type, samples))
        if any(issubclass(kind, (str, bytes)) for kind in kinds):
            return True
        if not any(issubclass(kind, (list, np.ndarray)) for kind in kinds):
            break
        samples = [
            each[0]
            for each in samples
            if (isinstance(each, list) and each)
            or (
                isinstance(each, np.ndarray)
                and each.dtype.kind in "OSTU"
                and each.ndim
                and len(each)
            )
        ]
    return False


def _stack(op: str, samples: list[Any]) -> Any:
    if not any(map(_lists.is_sequence, samples)):
        return _collate_leaves(op, samples)
    rows = _lists.from_list(op, samples, None, 1)
    if (rows.lengths != rows.lengths[0]).any():
        raise ValueError(f"{op}: a dense field must keep its length, got {rows.lengths}.")
    return rows.values.unflatten(0, (len(samples), len(samples[0])))

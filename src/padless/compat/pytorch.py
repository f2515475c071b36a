"""Drop-in replacements for the functions of `torch.nn.utils.rnn`.

They give torch's results, but move each item once and never pad on the way, so their time and
that of their gradients is linear in the tokens.

Example:
    >>> packed = pack_sequence([torch.tensor([1]), torch.tensor([2, 3])], enforce_sorted=False)
    >>> packed.data, unpack_sequence(packed)
    (tensor([2, 1, 3]), [tensor([1]), tensor([2, 3])])
"""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from padless._core.checks import Integers, as_list, check_integer, from_array
from padless.ragged import Packing, PackingError, Ragged, checked_lengths, from_list, unpad

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def pack_sequence(sequences: Iterable[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack tensors of shape `[length, ...]`, none of them empty.

    Args:
        enforce_sorted: Require the longest to come first, instead of sorting them.
    """
    op = "pack_sequence"
    batch = _from_sequences(op, sequences)
    packing = Packing.plan(op, batch.lengths, batch.device, enforce_sorted)
    return packing.pack(batch.values, batch.offsets)


def pack_padded_sequence(
    input: Tensor, lengths: Integers, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack the first `lengths[b]` items of each row of a padded tensor.

    Args:
        input: `[T, B, ...]`, or `[B, T, ...]` if `batch_first`.
        lengths: `B` integers from 1 to `T`, on any device.
        enforce_sorted: Require the longest rows to come first, instead of sorting them.
    """
    op = "pack_padded_sequence"
    # The packing is planned on the host, which can then check the lengths at once.
    lengths = lengths.cpu() if isinstance(lengths, Tensor) else from_array(op, "lengths", lengths)
    if lengths.is_floating_point() and torch.equal(lengths, lengths.round()):
        lengths = lengths.long()  # torch takes these
    lengths, _, _ = checked_lengths(op, input, lengths, batch_first)
    return Packing.plan(op, lengths, input.device, enforce_sorted).pack_padded(input, batch_first)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Pad a PackedSequence, with its rows in the order they had before packing.

    Args:
        total_length: `T`, by default the longest length.

    Returns:
        A `[T, B, ...]` tensor, or `[B, T, ...]` if `batch_first`, and the lengths on the CPU.
    """
    op = "pad_packed_sequence"
    packing = Packing.of(op, sequence)
    longest = packing.batch_sizes.shape[0]
    width = longest if total_length is None else check_integer(op, "total_length", total_length)
    if width < longest:
        raise ValueError(
            f"{op}: total_length must be at least the longest length, {longest}, got {width}."
        )
    return packing.pad(sequence.data, width, batch_first, padding_value), packing.lengths


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The rows of a PackedSequence, in the order they had before packing."""
    return _to_sequences(Ragged.from_packed(packed_sequences))


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: Literal["left", "right"] = "right",
) -> Tensor:
    """Pad `[length, ...]` tensors into `[T, B, ...]`, or `[B, T, ...]` if `batch_first`."""
    rows = as_list("pad_sequence", "sequences", sequences)
    if rows and all(
        isinstance(row, Tensor) and row.is_cpu and row.dim() and not row.requires_grad
        for row in rows
    ):
        # torch copies row by row. That is slow on a GPU and to differentiate, and fastest here.
        return rnn.pad_sequence(rows, batch_first, padding_value, padding_side)
    batch = _from_sequences("pad_sequence", rows)
    return batch.to_padded(padding_value, batch_first=batch_first, padding_side=padding_side)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Integers, batch_first: bool = False
) -> list[Tensor]:
    """The first `lengths[b]` items of each row. Unlike torch's, it does not transpose its input."""
    parts = unpad("unpad_sequence", padded_sequences, lengths, batch_first)
    return _to_sequences(Ragged._trusted(*parts))


def _from_sequences(op: str, sequences: Iterable[Tensor]) -> Ragged:
    rows = as_list(op, "sequences", sequences)
    if not rows:
        raise PackingError(f"{op}: sequences is empty. Use padless.Ragged, which can be.")
    for number, row in enumerate(rows):
        if not isinstance(row, Tensor):
            raise TypeError(f"{op}: row {number} must be a tensor, got {type(row).__name__}.")
    # Like torch, take the first row's dtype.
    return from_list(op, rows, rows[0].dtype, None)


def _to_sequences(batch: Ragged) -> list[Tensor]:
    # torch's rows can be changed in place under autograd, and those of `split` cannot. The unsafe
    # form allows it, and is sound here because nothing else holds the values.
    return list(batch.values.unsafe_split_with_sizes(batch.lengths.tolist()))

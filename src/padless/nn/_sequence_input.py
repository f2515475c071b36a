"""What a recurrent module is called with, checked and described the same way for every kind."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padless._core.checks import (
    Integers,
    as_integers,
    check_floats,
    check_packed,
    check_same_device,
)
from padless.ops.segments import Layout, offsets_from_lengths, to_device
from padless.ragged import Ragged, check_same_packing, with_same_rows


class SequenceInput(NamedTuple):
    """The fields mean what they do in `Layer`."""

    x: Tensor
    index: Tensor | None  # type: ignore[assignment]  # hides tuple.index
    layout: Layout
    batch: int


def read_input(op: str, input: Any, lengths: Integers | None, batch_first: bool) -> SequenceInput:
    if isinstance(input, Tensor):
        return _read_padded(op, check_floats(op, "input", input), lengths, batch_first)
    if not isinstance(input, (Ragged, PackedSequence)):
        raise TypeError(
            f"{op}: input must be a Ragged, a PackedSequence or a tensor, "
            f"got {type(input).__name__}."
        )
    if lengths is not None:
        raise ValueError(
            f"{op}: lengths is for padded input, but got a {type(input).__name__}, "
            "which carries its own."
        )
    values = input.values if isinstance(input, Ragged) else input.data
    if isinstance(values, Ragged):
        raise ValueError(
            f"{op}: input has more than one ragged level. Pool the inner one first, "
            "or run over input.values."
        )
    if check_floats(op, "input", values).dim() != 2:
        raise ValueError(
            f"{op}: input must hold values of shape [N, input_size], got {list(values.shape)}."
        )
    if isinstance(input, Ragged):
        offsets = input.offsets
        return SequenceInput(values, offsets, "ragged", offsets.shape[0] - 1)
    check_packed(op, input)
    sizes = as_integers(op, "input.batch_sizes", input.batch_sizes)
    if input.sorted_indices is not None:
        # torch 2.11 would index by a meta tensor, and return uninitialised memory.
        for name in ("sorted_indices", "unsorted_indices"):
            indices = getattr(input, name)
            if (dtype := getattr(indices, "dtype", None)) not in (torch.int64, torch.int32):
                raise TypeError(f"{op}: input.{name} must be int32 or int64, got {dtype}.")
            check_same_device(op, f"input.{name}", indices, "input.data", values)
        batch = input.sorted_indices.shape[0]
    else:
        batch = max(int(sizes[0]), 0) if sizes.shape[0] else 0
    return SequenceInput(values, sizes, "packed", batch)


def like_input(input: Any, values: Tensor) -> Any:
    """Per-token `values` as the same kind of batch as `input`."""
    if isinstance(input, Tensor):
        return values if input.dim() == 3 else values.squeeze(1)
    if isinstance(input, Ragged):
        return input.with_values(values)
    return PackedSequence(values, *input[1:])


def read_resets(op: str, resets: Any, input: Any, x: Tensor) -> Tensor:
    """One flag for each row of `x`, from a batch laid out like `input` or from bare flags."""
    if isinstance(resets, Ragged) and isinstance(input, Ragged):
        with_same_rows(f"{op}: resets", input, resets)
        resets = resets.values
    elif isinstance(resets, PackedSequence) and isinstance(input, PackedSequence):
        check_same_packing(op, "resets", resets, "input", input)
        resets = resets.data
    if not isinstance(resets, Tensor):
        raise TypeError(
            f"{op}: resets must be a tensor or the same kind as input, got {type(resets).__name__}."
        )
    if resets.is_floating_point() or resets.is_complex():
        raise TypeError(f"{op}: resets must be booleans, got {resets.dtype}. Use resets.bool().")
    steps = input.shape[:-1] if isinstance(input, Tensor) else x.shape[:-1]
    if resets.shape != steps:
        raise ValueError(
            f"{op}: resets must hold one flag a step, shape {list(steps)}, "
            f"got {list(resets.shape)}."
        )
    check_same_device(op, "resets", resets, "input", x)
    return resets.bool().reshape(x.shape[:-1])


def _read_padded(op: str, x: Tensor, lengths: Integers | None, batch_first: bool) -> SequenceInput:
    shape = x.shape
    if len(shape) == 2:
        x, batch_first, width, batch = x.unsqueeze(1), False, shape[0], 1
    elif len(shape) == 3:
        width, batch = (shape[1], shape[0]) if batch_first else (shape[0], shape[1])
    else:
        raise ValueError(f"{op}: input must have 2 or 3 dimensions, got shape {list(shape)}.")
    layout: Layout = "batch_first" if batch_first else "time_major"
    if lengths is None:
        return SequenceInput(x, None, layout, batch)

    lengths = as_integers(op, "lengths", lengths)
    if lengths.shape[0] != batch:
        raise ValueError(
            f"{op}: lengths must hold one length for each of the {batch} rows, got "
            f"{lengths.shape[0]}, so row {min(lengths.shape[0], batch)} has no match."
        )
    if lengths.device != x.device or x.is_cpu:  # a GPU kernel checks those that only it can read
        offsets_from_lengths(op, lengths, width=width)
        lengths = to_device(lengths, x.device)
    return SequenceInput(x, lengths, layout, batch)

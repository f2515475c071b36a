"""The three ops, and the making of their input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless._core.checks import (
    as_list,
    check_choice,
    check_floats,
    check_integer,
    check_number,
    check_probability,
)
from padless.compat.paddle._arguments import table_dtype, table_size
from padless.compat.paddle._scope import ParamAttr, global_scope, next_name, watch_backward
from padless.ops.dropout_add import Batch, Mode, check_options, dropout_add
from padless.ops.embedding import embedding_bags, look_up_bags
from padless.ops.pool import pool
from padless.ops.tables import Mode as PoolMode
from padless.ragged import Ragged

_POOL_MODES: dict[str, PoolMode] = {
    "sum": "sum",
    "average": "mean",
    "sqrt": "sqrtn",
    "max": "max",
    "first": "first",
    "last": "last",
}


def fused_embedding_seq_pool(
    input: Ragged,
    size: Sequence[int],
    is_sparse: bool = False,
    padding_idx: int | None = None,
    combiner: str = "sum",
    param_attr: ParamAttr | Tensor | str | None = None,
    dtype: Any = "float32",
) -> Tensor:
    """Sum each sequence's rows of a table. An empty sequence gives zeros.

    Args:
        input: `B` sequences of int64 ids, with values of shape `[N, 1]`. With `[N, k, 1]`, each of
            the `k` slots is pooled by itself.
        size: The table's shape, `[V, D]`.
        is_sparse: Whether the table's gradient is sparse.
        padding_idx: An id that adds nothing and gets no gradient. A negative one counts from the
            end. With None, the id -1 is skipped.
        combiner: Only `"sum"`.
        param_attr: The table, or its name or a `ParamAttr` in `global_scope()`, where its first
            use creates it. With no name, the nth such call in a `scope_guard` gets the nth table.
        dtype: That of a table which is created.

    Returns:
        A `[B, k * D]` tensor, slot after slot.

    Example:
        >>> ids = Ragged.from_lengths(torch.tensor([[0], [1], [2]]), [2, 0, 1])
        >>> table = torch.tensor([[1.0], [10.0], [100.0]])
        >>> fused_embedding_seq_pool(ids, [3, 1], param_attr=table).tolist()
        [[11.0], [0.0], [100.0]]
    """
    op = "fused_embedding_seq_pool"
    if combiner != "sum":
        raise NotImplementedError(
            f"{op}: combiner must be 'sum', got {combiner!r}. padless.embedding_bag has the others."
        )
    slots, size = _slots(op, input), table_size(op, size)
    skipped = _skipped_id(op, padding_idx, size[0])
    table = _table(op, param_attr, size, table_dtype(op, dtype), input.device)
    padding = skipped if 0 <= skipped < size[0] else None
    # The kernels skip only an id that is a row of the table.
    if padding is None and (torch.compiler.is_compiling() or (input.values == skipped).any()):
        slots = [slot[slot != skipped] for slot in slots]
    if len(slots) == 1:
        out = look_up_bags(op, slots[0], table, "sum", None, padding, None, is_sparse)
    else:
        out = embedding_bags(
            slots, [table] * len(slots), "sum", padding_idx=padding, sparse=is_sparse
        )
    watch_backward(out)
    return out


def sequence_pool(
    input: Ragged, pool_type: str, is_test: bool = False, pad_value: float = 0.0
) -> Any:
    """Reduce each sequence to one item.

    Args:
        input: `B` sequences with floating-point values of shape `[N, ...]`. With two levels, the
            inner one is pooled.
        pool_type: `"sum"`, `"average"`, `"sqrt"` (the sum over the square root of the length),
            `"max"`, `"first"` or `"last"`, in any letter case.
        is_test: Ignored. `torch.no_grad()` says that no gradient is needed.
        pad_value: The result for an empty sequence.

    Returns:
        A `[B, ...]` tensor. For two levels, a Ragged of the outer one.

    Example:
        >>> x = Ragged.from_lengths(torch.tensor([[1.0], [3.0], [5.0]]), [2, 0, 1])
        >>> sequence_pool(x, "average", pad_value=-1.0).tolist()
        [[2.0], [-1.0], [5.0]]
    """
    op = "sequence_pool"
    _check_levels(op, input, most=2)
    check_floats(op, "input", input.flat_values)
    name = pool_type.lower() if isinstance(pool_type, str) else pool_type
    check_choice(op, "pool_type", name, _POOL_MODES)
    check_number(op, "pad_value", pad_value)
    return pool(input, _POOL_MODES[name], empty=pad_value)


def fused_dropout_add(
    x: Batch,
    y: Batch,
    p: float | Tensor = 0.5,
    training: bool = True,
    mode: Mode = "upscale_in_train",
    name: str | None = None,
) -> Batch:
    """`padless.dropout_add`, where `p` may also be a tensor of one element. `name` is ignored.

    Example:
        >>> fused_dropout_add(torch.ones(1), torch.ones(1), 0.25, False, "downscale_in_infer")
        tensor([1.7500])
    """
    op = "fused_dropout_add"
    if isinstance(p, Tensor):
        if p.numel() != 1:
            raise ValueError(f"{op}: p must have one element, got shape {list(p.shape)}.")
        p = p.item()
    check_probability(op, "p", p)
    if p == 0:  # Paddle does not look at the mode then
        return dropout_add(x, y, p)
    check_options(op, p, mode)
    return dropout_add(x, y, p, training, mode)


def create_lod_tensor(
    data: Any, recursive_seq_lens: Sequence[Sequence[int]], place: torch.device | str | None = None
) -> Ragged:
    """A Ragged from Paddle's description of a LoD tensor.

    Args:
        data: The items end to end, as an array, a tensor or a Ragged whose own lengths are
            dropped. Or a list of sequences, whose items get a last axis of size 1.
        recursive_seq_lens: The lengths at each level, outermost first.
        place: The device.

    Example:
        >>> create_lod_tensor([[4, 7], [1]], [[2, 1]]).tolist()
        [[[4], [7]], [[1]]]
    """
    op = "create_lod_tensor"
    recursive_seq_lens = as_list(op, "recursive_seq_lens", recursive_seq_lens)
    if not recursive_seq_lens or not all(hasattr(x, "__len__") for x in recursive_seq_lens):
        raise ValueError(
            f"{op}: recursive_seq_lens must be a list of lists of lengths, such as [[2, 1]], got "
            f"{recursive_seq_lens!r:.80}."
        )
    if isinstance(data, list | tuple):
        listed = Ragged.from_list(data, ragged_dims=len(recursive_seq_lens))
        level, values = listed, listed.flat_values[..., None]
        values = values if values.numel() else values.long()
        for lengths in recursive_seq_lens:
            if level.lengths.tolist() != [int(length) for length in lengths]:
                raise ValueError(
                    f"{op}: recursive_seq_lens has {list(lengths)!r:.80}, but the lists in data "
                    f"have lengths {level.lengths.tolist()!r:.80}."
                )
            level = level.values
    elif isinstance(data, np.ndarray) and not np.ma.isMA(data):
        values = torch.from_numpy(np.array(data, data.dtype.newbyteorder("="), order="C"))
    elif isinstance(data, Tensor | Ragged):
        values = data.flat_values if isinstance(data, Ragged) else data
    else:
        raise TypeError(
            f"{op}: data must be an array, a tensor, a Ragged or a list, got {type(data).__name__}."
        )
    batch: Any = values if place is None else values.to(place)
    for lengths in reversed(recursive_seq_lens):
        batch = Ragged.from_lengths(batch, lengths)
    return batch


def _check_levels(op: str, input: Ragged, most: int) -> None:
    if not isinstance(input, Ragged):
        raise ValueError(
            f"{op}: input must be a Ragged, got {type(input).__name__}, which has no lengths. "
            "Ragged.from_lengths(values, lengths) makes one."
        )
    if len(input._levels) > most:
        raise ValueError(
            f"{op}: input may have at most {most} ragged dimension(s), got {len(input._levels)}. "
            "To keep inner lists as a fixed dimension, give Ragged.from_list its ragged_dims."
        )


def _slots(op: str, input: Ragged) -> list[Ragged]:
    """Each slot's sequences of ids."""
    _check_levels(op, input, most=1)
    ids = input.values
    if ids.dtype != torch.int64:
        raise ValueError(f"{op}: input must be int64, got {ids.dtype}. Use input.to(torch.int64).")
    if ids.dim() < 2 or ids.shape[-1] != 1 or 0 in ids.shape[1:]:
        raise ValueError(
            f"{op}: the values of input must have shape [N, 1] or [N, slots, 1], got "
            f"{list(ids.shape)}. input.with_values(input.values[..., None]) adds the last axis."
        )
    return [input.with_values(slot) for slot in ids.flatten(1).T.contiguous().unbind()]


def _skipped_id(op: str, padding_idx: int | None, rows: int) -> int:
    """The id that adds nothing. As in Paddle, it need not be a row of the table."""
    if padding_idx is None:
        return -1
    index = check_integer(op, "padding_idx", padding_idx)
    return index + rows if index < 0 else index


def _table(
    op: str, param_attr: Any, size: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if isinstance(param_attr, str | None):
        param_attr = ParamAttr(param_attr)
    if isinstance(param_attr, ParamAttr):
        name = next_name(op) if param_attr.name is None else param_attr.name
        scope, what = global_scope(), f"the table {name!r}"
        if name not in scope:
            made = scope.create_parameter(
                name, size, dtype, device, initializer=param_attr.initializer
            )
            made.requires_grad_(bool(param_attr.trainable))
        table = scope[name] if param_attr.trainable else scope[name].detach()
    elif isinstance(param_attr, Tensor):
        table, what = check_floats(op, "param_attr", param_attr), "param_attr"
    else:
        raise TypeError(
            f"{op}: param_attr must be a tensor or a name, a ParamAttr or None, "
            f"got {type(param_attr).__name__}."
        )
    if table.shape != size:
        raise ValueError(f"{op}: size is {list(size)} but {what} has shape {list(table.shape)}.")
    # The default says nothing about a table that exists, which `model.half()` may have converted.
    if dtype not in (torch.float32, table.dtype):
        raise TypeError(f"{op}: dtype is {dtype} but {what} is {table.dtype}.")
    return table

"""The three ops."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless._core.checks import check_choice, check_floats, check_number, check_probability
from padless.compat.paddle._arguments import table_dtype, table_size
from padless.compat.paddle._scope import global_scope
from padless.ops.dropout_add import Batch, Mode, check_options, dropout_add
from padless.ops.embedding import embedding_bags, look_up_bags
from padless.ops.lookup import _call
from padless.ops.pool import pool
from padless.ragged import Ragged

_POOL_MODES: dict[str, _call.Mode] = {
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
    param_attr: Tensor | str | None = None,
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
        param_attr: The table, or its name in `global_scope()`, where its first use creates it.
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
        return look_up_bags(op, slots[0], table, "sum", None, padding, None, is_sparse)
    return embedding_bags(slots, [table] * len(slots), "sum", padding_idx=padding, sparse=is_sparse)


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
    if isinstance(padding_idx, bool) or not hasattr(padding_idx, "__index__"):
        raise TypeError(f"{op}: padding_idx must be an integer or None, got {padding_idx!r}.")
    index = operator.index(padding_idx)
    return index + rows if index < 0 else index


def _table(
    op: str, param_attr: Any, size: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if param_attr is None:
        raise ValueError(
            f"{op}: with param_attr=None, each call would make a new table that never trains. "
            "Pass your own table, param_attr=torch.nn.Parameter(...), or a name, "
            "param_attr='words', and give global_scope().parameters() to the optimizer."
        )
    if isinstance(param_attr, str):
        scope, what = global_scope(), f"the table {param_attr!r}"
        if param_attr not in scope:
            scope.create_parameter(param_attr, size, dtype, device)
        table = scope[param_attr]
    elif isinstance(param_attr, Tensor):
        table, what = check_floats(op, "param_attr", param_attr), "param_attr"
    else:
        raise TypeError(
            f"{op}: param_attr must be a tensor or a name, got {type(param_attr).__name__}."
        )
    if table.shape != size:
        raise ValueError(f"{op}: size is {list(size)} but {what} has shape {list(table.shape)}.")
    # The default says nothing about a table that exists, which `model.half()` may have converted.
    if dtype not in (torch.float32, table.dtype):
        raise TypeError(f"{op}: dtype is {dtype} but {what} is {table.dtype}.")
    return table

"""Eager lookups that go straight to torch's own op and its autograd node, with our errors.

That is only where torch's results are ours. Its sparse gradients repeat rows, it sums 16-bit
gradients in 16 bits, and a NaN does not always win its max.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from padless import _torch
from padless._backend import CPU_BUILDS, backend_for, backend_of, is_forced
from padless._core.checks import check_storage
from padless._core.define import needs_grad
from padless._core.dtypes import FLOAT_DTYPES
from padless._core.route import eager_cpu_kernels, tracing
from padless.ops.tables._arguments import padding_row
from padless.ops.tables._bounds import offsets_rise, on_device, safe_ids, safe_offsets
from padless.ops.tables._call import EACH, MEAN, SUM, UNSET, Lookup, LookupCall
from padless.ops.tables._handover import owners
from padless.ops.tables._int8_table import try_int8
from padless.ops.tables._lookup import differentiate
from padless.ops.tables._one import PLAIN_TYPES, record_rows

# The CPU kernels sum a dense gradient faster above this many ids, and gather the rows faster above
# this many elements, when huge pages under the result begin to count.
_MOST_IDS, _MOST_ELEMENTS = 4096, 2**21
# The same for a 16-bit gradient, and for the elements of a bag's sparse one before they are merged.
_MOST_16_BIT_IDS, _MOST_UNMERGED = 1024, 2**19

_ID_DTYPES, _WIDE_DTYPES = (torch.int64, torch.int32), (torch.float32, torch.float64)


def try_embedding(
    op: str,
    ids: Any,
    table: Any,
    padding_idx: int | None,
    sparse: bool,
    by_frequency: bool,
) -> Tensor | None:
    """`torch.embedding`'s result, or None if the call is for our op. Nothing is checked yet."""
    # A small lookup takes torch 4 us, so the usual case asks as little as it can.
    if type(ids) is not Tensor or type(table) not in PLAIN_TYPES or is_compiling():
        return try_int8(ids, None, False, table, EACH, None, padding_idx)
    if ids.is_nested or _torch.jit_tracing():
        return None
    if (dtype := table.dtype) not in FLOAT_DTYPES or table.layout is not torch.strided:
        return None
    trains = torch.is_grad_enabled() and table.requires_grad
    if not table.requires_grad and _is_owned(table):
        return None  # the op refuses to read one that backward has updated
    ours = trains and (sparse or dtype not in _WIDE_DTYPES)  # whether the gradient has to be
    if table.is_cpu and ids.is_cpu and backend_for("cpu") in CPU_BUILDS:
        if (count := ids.numel()) > _MOST_IDS and table.ndim == 2 and table.is_contiguous():
            if count * table.shape[1] > _MOST_ELEMENTS:
                return None
            ours = trains
    elif ours or (ids := _ids_for_torch(op, ids, table)) is None:
        return None
    try:
        if not ids.is_contiguous():
            check_storage(op, "ids", ids)
        padding = UNSET if padding_idx is None else padding_row(op, padding_idx, table.shape[0])
        if not trains:
            return torch.embedding(table, ids)
        if not ours:
            counted = by_frequency and ids.numel() > 0  # torch's CUDA kernel fails on no ids
            return torch.embedding(table, ids, padding, counted, sparse)
        if eager_cpu_kernels() is None:
            return None
        rows = torch.embedding(table.detach(), ids)
    except (IndexError, RuntimeError, TypeError):
        return None  # our op says what is wrong
    return record_rows(op, rows, ids, table, padding, bool(sparse), by_frequency)


def try_torchs_embedding(
    ids: Any, table: Any, padding_idx: int | None, sparse: bool, by_frequency: bool
) -> Tensor | None:
    """All that torch's layer does, gradient included, for a CPU call that we cannot make faster."""
    if type(ids) is not Tensor or type(table) is not Parameter or is_compiling():
        return None
    try:
        if not (table.is_cpu and ids.is_contiguous()) or ids.is_nested:
            return None
        if not torch.is_grad_enabled():
            if ids.nbytes > 8 * _MOST_IDS and ids.numel() * table.shape[1] > _MOST_ELEMENTS:
                return None
        elif _is_owned(table):
            return None
        elif sparse:
            if by_frequency:
                return None
        elif ids.nbytes > 8 * (_MOST_IDS if table.dtype is torch.float32 else _MOST_16_BIT_IDS):
            return None
        if padding_idx is None:
            padding_idx = UNSET
        elif not 0 <= padding_idx < table.shape[0]:
            return None
        return torch.embedding(table, ids, padding_idx, by_frequency, sparse)
    except (IndexError, RuntimeError, TypeError):
        return None  # our op says what is wrong


def _is_owned(table: Tensor) -> bool:
    """Whether an optimizer updates it in the backward pass, which takes our node."""
    return id(table) in owners.data  # type: ignore[attr-defined]


def _ids_for_torch(op: str, ids: Tensor, table: Tensor) -> Tensor | None:
    """Where the CPU kernels are not in use, the ids that torch may be given, if it is to run."""
    backend = backend_of(table)
    if backend == "reference" or (backend == "triton" and is_forced("triton")):
        return None
    if ids.dtype not in _ID_DTYPES:
        return None
    if not on_device(table):
        return ids if ids.is_cpu else None
    if ids.device != table.device or ids.is_sparse or table.ndim != 2 or _is_watched():
        return None
    return safe_ids(op, check_storage(op, "ids", ids), table.shape[0])


def try_embedding_bag(
    op: str,
    ids: Any,
    offsets: Any,
    has_last: bool,
    table: Any,
    mode: str,
    weights: Any,
    padding_idx: int | None,
    sparse: bool,
    by_frequency: bool,
) -> Tensor | None:
    """The same for `torch.embedding_bag`. Without `has_last`, `offsets` lacks its last entry."""
    if type(table) not in PLAIN_TYPES or backend_of(table) != "torch" or _is_watched():
        return None
    if not table.requires_grad and _is_owned(table):
        return None
    if type(ids) is not Tensor or type(offsets) is not Tensor or ids.ndim != 1 or offsets.ndim != 1:
        return None
    trains = torch.is_grad_enabled() and needs_grad(table, weights)
    is_plain_sum = mode == "sum" and weights is None and not trains
    if table.dtype not in (FLOAT_DTYPES if is_plain_sum else _WIDE_DTYPES):
        return None
    if mode != "sum" and (mode != "mean" or weights is not None):
        return None
    if (trains and (sparse or by_frequency)) or not _fit(op, table, ids, offsets, weights):
        return None
    total = ids.numel()
    if not (total and table.numel()) or offsets.numel() <= has_last:
        return None
    if on_device(table):
        offsets, has_last = safe_offsets(op, _with_last(offsets, has_last, total), total), True
        ids = safe_ids(op, ids, table.shape[0])
    elif not offsets_rise(offsets, total, has_last):
        return None
    padding = None if padding_idx is None else padding_row(op, padding_idx, table.shape[0])
    if padding is not None and weights is not None and on_device(table):
        if weights.shape != ids.shape:
            return None
        weights = weights.masked_fill(ids == padding, 0)  # or a NaN there would reach its bag
    number = SUM if mode == "sum" else MEAN  # torch numbers these as we do
    try:
        out = torch.embedding_bag(
            table, ids, offsets, False, number, False, weights, has_last, padding
        )[0]
    except (IndexError, RuntimeError):
        return None  # our op says what is wrong
    if trains:
        spec = Lookup(0, ids, offsets, weights, number, UNSET if padding is None else padding)
        node: Any = out.grad_fn
        node.register_prehook(functools.partial(_before_backward, op, table, spec, has_last))
    return out


def try_sparse_bags(
    ids: Any, offsets: Any, has_last: bool, table: Any, mode: str, weights: Any, padding_idx: Any
) -> Tensor | None:
    """A few bags on the CPU with torch's sparse gradient, which is quicker to make than ours."""
    if type(ids) is not Tensor or type(table) is not Parameter or padding_idx is not None:
        return None
    if weights is not None or mode not in ("sum", "mean") or not torch.is_grad_enabled():
        return None
    kernel = eager_cpu_kernels()
    if kernel is None or table.dtype is not torch.float32 or _is_owned(table):
        return None
    try:
        total = ids.numel()
        if not (
            0 < total * table.shape[1] <= _MOST_UNMERGED and ids.is_cpu and ids.is_contiguous()
        ):
            return None
        if offsets is None and ids.ndim == 2:
            starts = torch.arange(0, total, ids.shape[1], device=ids.device)
            ids, offsets, has_last = ids.view(-1), starts, False
        elif ids.ndim != 1 or not _are_sound(kernel, offsets, total, has_last):
            return None
        number = SUM if mode == "sum" else MEAN
        return torch.embedding_bag(table, ids, offsets, False, number, True, None, has_last)[0]
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None  # our op says what is wrong


def _are_sound(kernel: Any, offsets: Any, total: int, has_last: bool) -> bool:
    if type(offsets) is not Tensor or offsets.ndim != 1 or not offsets.numel():
        return False
    # torch checks the first offset and the last, which is enough if no bag is empty.
    if not has_last and offsets.dtype is torch.int64 and kernel.ascending(offsets):
        return True
    return offsets.is_cpu and offsets.is_contiguous() and offsets_rise(offsets, total, has_last)


def _fit(op: str, table: Tensor, ids: Tensor, offsets: Tensor, weights: Any) -> bool:
    """Whether torch can be trusted with these, or to raise."""
    if ids.dtype not in _ID_DTYPES or offsets.dtype not in _ID_DTYPES or table.ndim != 2:
        return False
    if weights is not None and (type(weights) not in PLAIN_TYPES or weights.dtype != table.dtype):
        return False
    for name, tensor in (
        ("weight", table),
        ("ids", ids),
        ("offsets", offsets),
        ("weights", weights),
    ):
        if tensor is not None:
            if tensor.layout is not torch.strided or tensor.is_nested:
                return False
            if not (tensor.is_cpu and table.is_cpu) and tensor.device != table.device:
                return False
            check_storage(op, name, tensor)
    return True


def _is_watched() -> bool:
    """Whether tensors may have no contents to check."""
    return bool(tracing() or _torch.dispatch_modes() or _torch.transformed())


def _with_last(offsets: Tensor, has_last: bool, total: int) -> Tensor:
    return offsets.long() if has_last else torch.constant_pad_nd(offsets.long(), (0, 1), total)


def _before_backward(op: str, table: Tensor, spec: Any, has_last: bool, _: object) -> None:
    """torch's backward pass takes ids and offsets on trust, and has no derivative."""
    total, (rows, width) = spec.ids.numel(), table.shape
    if not on_device(table):  # there they are our own copies
        if not offsets_rise(spec.offsets, total, has_last):
            safe_offsets(op, _with_last(spec.offsets, has_last, total), total)
        safe_ids(op, spec.ids, rows)
    if not torch.is_grad_enabled():
        return

    def replace(found: Any, upstream: Any) -> tuple[Tensor | None, ...] | None:
        handle.remove()
        if upstream[0] is None:
            return None
        whole = spec._replace(offsets=_with_last(spec.offsets, has_last, total))
        call = LookupCall(op, [table], [rows], [width], [whole], [False])
        flags: Any = [grad is not None for grad in found]
        of_table, of_weights = flags
        lookups = [spec._replace(ids=False, offsets=False, weights=of_weights)]
        ours = differentiate(call, upstream[0], call._replace(tables=[of_table], lookups=lookups))
        return ours.tables[0], ours.lookups[0].weights

    handle = _torch.current_node().register_hook(replace)

"""A lookup as kernels see it, and the shapes of their tiles."""

import struct
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core.dtypes import wide_dtype
from padless._core.gpu.arguments import multiple, pointer, real, vector_size
from padless._core.gpu.faults import BAD_END, BAD_START, KINDS, load_spans, report
from padless._core.gpu.numbers import divide, load, only_if, root
from padless.ops.tables import _call
from padless.ops.tables._call import UNSET, LookupCall

MEAN, SQRTN, MAX, MIN, FIRST, LAST, EACH = map(
    tl.constexpr,
    (_call.MEAN, _call.SQRTN, _call.MAX, _call.MIN, _call.FIRST, _call.LAST, _call.EACH),
)


class Spec(NamedTuple):
    """One `Lookup` in the arguments. A missing tensor has the address 0.

    Attributes:
        id_bytes: 4 or 8, or 0 where the ids are the positions themselves.
        column: Where its results start, in elements from the start of the call's.
        stride: The elements from one bag's result to the next.
        label: Names the lookup in an error.
    """

    table: Any
    rows: Any
    width: Any
    ids: Any
    id_bytes: Any
    total: Any
    offsets: Any
    weights: Any
    mode: Any
    padding: Any
    column: Any
    stride: Any
    max_norm: Any
    label: Any = 0


SPEC_FORMAT = "12qdq"
_LAYOUT = struct.Struct(SPEC_FORMAT)
EXTREME_MODES = (_call.MAX, _call.MIN)
_LABEL_STEP = KINDS.value
WORDS = tl.constexpr(len(Spec._fields))


def specs_of(call: LookupCall, results: Tensor) -> list[Spec]:
    """The call's lookups, whose `results`, or their gradient, lie side by side."""
    (bags, stride), device, dtype = results.shape, results.get_device(), results.dtype
    op, tables, all_rows, widths, lookups = (
        call.op,
        call.tables,
        call.rows,
        call.widths,
        call.lookups,
    )
    specs: list[Spec] = []
    column, label, label_step = 0, 0, _LABEL_STEP if len(lookups) > 1 else 0
    for table, ids, offsets, weights, mode, padding, max_norm in lookups:
        rows, width = all_rows[table], widths[table]
        total = rows if ids is None else bags if offsets is None else ids.numel()
        id_bytes = 0 if ids is None else 4 if ids.dtype is torch.int32 else 8
        label += label_step
        fields = (
            _address(op, tables[table], (rows, width), dtype, device),
            rows,
            width,
            _address(op, ids, (total,), torch.int32 if id_bytes == 4 else torch.int64, device),
            id_bytes,
            total,
            _address(op, offsets, (bags + 1,), torch.int64, device),
            0 if weights is None else _address(op, weights, (total,), wide_dtype(dtype), device),
            mode,
            padding,
            column,
            stride,
            UNSET if mode == _call.EACH else max_norm,
            label,
        )
        specs.append(tuple.__new__(Spec, fields))  # a third of the time of Spec(*fields)
        column += width
    return specs


def _address(
    op: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: int
) -> int:
    """Kernels get bare addresses, and `.data` may have been replaced since the checks."""
    if tensor is None:
        return 0
    fits = tensor.shape == shape and tensor.dtype is dtype and tensor.is_contiguous()
    if not fits or tensor.get_device() != device:
        place = "cpu" if device < 0 else f"cuda:{device}"
        raise ValueError(
            f"{op}: expected a contiguous {dtype} tensor of shape {list(shape)} on {place}, got "
            f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}."
        )
    return tensor.data_ptr()


def spec_of_rows(ids: Tensor, rows: int, width: int, column: int = 0) -> Spec:
    """The lookup of each id in a table that is not read."""
    fields = (ids.data_ptr(), ids.element_size(), ids.shape[0], 0, 0, _call.EACH, UNSET)
    return Spec(0, rows, width, *fields, column, width, UNSET)


def pack_specs(specs: Sequence[Spec]) -> bytes:
    return b"".join(starmap(_LAYOUT.pack, specs))


def survey(specs: Sequence[Spec], itemsize: int) -> tuple[int, int, int, bool, bool]:
    """What a launch's constants depend on.

    Returns:
        The greatest width, the most ids, the elements that can be moved at once in every table and
        result, whether any mode is max or min, and whether any lookup has a `max_norm`.
    """
    widest = longest = counts = addresses = 0
    extremes = clips = False
    for table, _, width, _, _, total, _, _, mode, _, column, stride, max_norm, _ in specs:
        widest = width if width > widest else widest
        longest = total if total > longest else longest
        counts |= width | column | stride
        addresses |= table
        extremes |= mode in EXTREME_MODES
        clips |= max_norm != UNSET
    return widest, longest, vector_size(itemsize, counts, addresses), extremes, clips


@triton.jit
def load_spec(SPECS, index, dtype: tl.constexpr, VECTOR: tl.constexpr):
    at = SPECS + index * WORDS
    return Spec(
        pointer(tl.load(at), dtype, VECTOR),
        tl.load(at + 1),
        multiple(tl.load(at + 2), VECTOR),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6).to(tl.pointer_type(tl.int64)),
        tl.load(at + 7),
        tl.load(at + 8).to(tl.int32),
        tl.load(at + 9),
        multiple(tl.load(at + 10), VECTOR),
        multiple(tl.load(at + 11), VECTOR),
        real(at + 12),
        tl.load(at + 13),
    )


@triton.jit
def load_ids(spec, at, mask):
    """The ids at some positions, not yet checked."""
    short = tl.load(
        spec.ids.to(tl.pointer_type(tl.int32)) + at, only_if(spec.id_bytes == 4, mask), 0
    )
    long = tl.load(
        spec.ids.to(tl.pointer_type(tl.int64)) + at, only_if(spec.id_bytes == 8, mask), 0
    )
    return tl.where(spec.id_bytes == 0, at, long + short)


@triton.jit
def counted(spec, ids, mask):
    """Which ids are rows of the table, and not padding."""
    return mask & (ids >= 0) & (ids < spec.rows) & (ids != spec.padding)


@triton.jit
def load_weights(spec, at, mask, wide: tl.constexpr):
    """The weights at some positions, which are 1 if the lookup has none."""
    return tl.load(
        spec.weights.to(tl.pointer_type(wide)) + at, only_if(spec.weights != 0, mask), 1.0
    )


@triton.jit
def checked_spans(FAULTS, spec, bag, bags):
    """`load_spans`, which would find nothing to check in the one offset of no bags."""
    if FAULTS is not None:  # noqa: SIM102 - this one is settled by the compiler
        if bags == 0:
            only = tl.load(spec.offsets)
            kind = tl.where(only != 0, BAD_START, BAD_END) + spec.label
            report(FAULTS, (only != 0) | (spec.total != 0), kind, 0, only, spec.total)
    return load_spans(FAULTS, spec.offsets, bag, bag < bags, bags, spec.total, spec.label)


@triton.jit
def divisor_of(spec, total):
    """What a bag's sum is divided by, from the total of its weights or, in sqrtn, of squares."""
    return tl.where(spec.mode == MEAN, total, tl.where(spec.mode == SQRTN, root(total), 1.0))


@triton.jit
def clip_of(spec, squares):
    """What `max_norm` multiplies a row by, given the sum of its squares."""
    norm, limit = root(squares), spec.max_norm.to(squares.dtype)
    return tl.where(only_if(limit >= 0, norm > limit), divide(limit, norm), 1.0)


@triton.jit
def load_rows(spec, ids, mask, columns):
    """The table's rows, with `columns` as a new last dimension."""
    mask = tl.expand_dims(mask, -1) & (columns < spec.width)
    return load(spec.table + tl.expand_dims(ids * spec.width, -1) + columns, mask)

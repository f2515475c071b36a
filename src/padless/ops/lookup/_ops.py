"""The lookup op's two passes: direct calls to kernels, or registered ops when they are watched.

A registered op takes only tensors, numbers and lists of them, so a `Call` travels spread out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless.ops._dispatch import _watched, define_op, kernels
from padless.ops.lookup._call import Call, Lookup, has_winners, result_shape

_PACKAGE = "padless.ops.lookup"

# The arguments after the tables. Autograd cannot see into a list that holds None, so `weights` has
# only those that exist.
CALL_SCHEMA = (
    "Tensor[] weights, bool[] weighted, int[] which, Tensor?[] ids, Tensor?[] offsets, "
    "int[] modes, SymInt[] padding, float[] max_norms, SymInt[] rows, SymInt[] widths, "
    "bool[] sparse, float empty, bool by_frequency, str op"
)


def spread(call: Call) -> tuple[Any, ...]:
    which, ids, offsets, weights, *options = (
        [lookup[field] for lookup in call.lookups] for field in range(len(Lookup._fields))
    )
    return (
        call.tables,
        [each for each in weights if each is not None],
        [each is not None for each in weights],
        which,
        ids,
        offsets,
        *options,
        [shape[0] for shape in call.shapes],
        [shape[1] for shape in call.shapes],
        call.sparse,
        call.empty,
        call.by_frequency,
        call.op,
    )


def gathered(args: Sequence[Any], contiguous: bool = True) -> Call:
    """The inverse of `spread`. A recorded graph may be run on tensors with other strides."""
    tables, present, weighted, which, ids, offsets, *options, rows, widths = args[:-4]
    sparse, empty, by_frequency, op = args[-4:]
    remaining = iter(present)
    weights = [next(remaining) if is_weighted else None for is_weighted in weighted]
    if contiguous:
        tables, ids, offsets, weights = (
            [None if tensor is None else tensor.contiguous() for tensor in tensors]
            for tensors in (tables, ids, offsets, weights)
        )
    lookups = [Lookup(*each) for each in zip(which, ids, offsets, weights, *options, strict=True)]
    shapes = list(zip(rows, widths, strict=True))
    return Call(op, tables, shapes, lookups, sparse, empty, by_frequency)


def forward(call: Call, for_backward: bool) -> tuple[Tensor, Tensor | None]:
    """The result and, if the backward pass will need them, the winners."""
    if not _watched():
        return compute(call, for_backward)
    out, winners = torch.ops.padless.lookup(*spread(call))
    return out, winners if has_winners(call) else None


def compute(call: Call, for_backward: bool) -> tuple[Tensor, Tensor | None]:
    first: Any = call.tables[0]
    out = first.new_empty(*result_shape(call))
    winners = None
    if for_backward and has_winners(call):
        winners = torch.zeros_like(out, dtype=torch.int32)
    kernels(_PACKAGE, first).forward(call, out, winners)
    return out, winners


def backward(
    call: Call, grad: Tensor, winners: Tensor | None, wanted: list[bool]
) -> list[Tensor | None]:
    """The gradient, where it is `wanted`, of each table and then of each lookup's weights."""
    if _watched():
        found = iter(_lookup_backward(grad, winners, wanted, *spread(call)))
    else:
        found = iter(_gradients(call, grad, winners, wanted))
    gradients: list[Tensor | None] = []
    for place, is_wanted in enumerate(wanted):
        if is_wanted and place < len(call.sparse) and call.sparse[place]:
            gradients.append(sparse_rows(next(found), next(found), call.shapes[place]))
        else:
            gradients.append(next(found) if is_wanted else None)
    return gradients


def sparse_rows(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A sparse tensor of distinct rows in ascending order."""
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(
        1,
        len(shape) - 1,
        shape,
        rows.unsqueeze(0),
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=True,
    )


def _gradients(
    call: Call, grad: Tensor, winners: Tensor | None, wanted: list[bool], fake: bool = False
) -> list[Tensor]:
    """The wanted gradients in order, a sparse one as its rows and then its values."""
    grad = grad.contiguous()
    count = len(call.tables)
    sparse = [wanted[t] and call.sparse[t] for t in range(count)]
    dense = [
        grad.new_empty(shape) if wanted[t] and not sparse[t] else None
        for t, shape in enumerate(call.shapes)
    ]
    weights = [
        torch.empty_like(lookup.weights) if is_wanted and lookup.weights is not None else None
        for lookup, is_wanted in zip(call.lookups, wanted[count:], strict=True)
    ]
    rows: list[tuple[Tensor, Tensor]] = []
    if fake:
        rows = [_fake_rows(grad, call.shapes[t][1]) for t in range(count) if sparse[t]]
    else:
        backend = kernels(_PACKAGE, grad)
        if any(wanted[count:]):
            backend.weight_gradients(call, grad, weights)
        if any(out is not None for out in dense):
            backend.dense_gradients(call, grad, winners, dense)
        if any(sparse):
            rows = backend.sparse_gradients(call, grad, winners, sparse)
    pairs = iter(rows)
    parts = [next(pairs) if sparse[t] else [dense[t]] for t in range(count)]
    return [tensor for part in (*parts, weights) for tensor in part if tensor is not None]


def _fake_rows(grad: Tensor, width: int) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    return grad.new_empty(count, dtype=torch.int64), grad.new_empty(count, width)


@define_op(
    "lookup_backward",
    schema="(Tensor grad, Tensor? winners, bool[] wanted, Tensor?[] tables, "
    f"{CALL_SCHEMA}) -> Tensor[]",
    fake=lambda grad, winners, wanted, *args: _gradients(
        gathered(args), grad, winners, wanted, True
    ),
)
def _lookup_backward(
    grad: Tensor, winners: Tensor | None, wanted: list[bool], *args: Any
) -> list[Tensor]:
    return _gradients(gathered(args), grad, winners, wanted)

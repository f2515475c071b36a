"""The lookup op on int8 tables: by the CPU kernel, or else as one in the rows that it needs."""

from typing import Any

import torch
from torch import Tensor

from padless import _torch
from padless._core.define import define_op, needs_grad
from padless._core.route import eager_cpu_kernels
from padless.ops import segments
from padless.ops.tables._bounds import check_ids, safe_ids
from padless.ops.tables._call import UNSET, Lookup, LookupCall, result_shape
from padless.ops.tables._int8_table import Int8Table, dequantized


def by_kernel(call: LookupCall) -> Tensor | None:
    tables: list[Any] = call.tables
    if (kernel := eager_cpu_kernels()) is None or tables[0].dtype is torch.float64:
        return None
    if not tables[0].is_cpu or any(type(table) is not Int8Table for table in tables):
        return None
    if any(each.ids is None or needs_grad(each.weights) for each in call.lookups):
        return None
    codes, scales = [table.codes for table in tables], [table.scales for table in tables]
    call = call._replace(tables=codes)
    out = kernel.int8_lookup(call, scales, *result_shape(call), torch.get_num_threads())
    return out.to(tables[0].dtype)


def on_gathered_rows(call: LookupCall) -> LookupCall:
    """The same call, in which each lookup of an int8 table has a float table of its own."""
    tables: list[Any] = []
    sparse: list[bool] = []
    lookups: list[Lookup] = []
    places: dict[int, int] = {}
    for each in call.lookups:
        table: Any = call.tables[each.table]
        is_int8 = isinstance(table, Int8Table)
        if is_int8 and each.ids is not None:
            op = call.op if len(call.lookups) == 1 else f"{call.op}, lookup {len(lookups)}"
            table, ids, padding = gather_rows(op, table, each.ids, each.padding_idx)
            each = each._replace(ids=ids, padding_idx=padding)
        if is_int8 or each.table not in places:
            places[each.table] = len(tables)
            tables.append(dequantized(table))
            sparse.append(call.sparse[each.table])
        lookups.append(each._replace(table=places[each.table]))
    rows, widths = [table.shape[0] for table in tables], [table.shape[1] for table in tables]
    return call._replace(tables=tables, rows=rows, widths=widths, lookups=lookups, sparse=sparse)


def gather_rows(op: str, table: Tensor, ids: Tensor, padding: int) -> tuple[Tensor, Tensor, int]:
    """A table with a row for each of `[N]` ids, and the ids and padding row that go with it."""
    if not torch.compiler.is_compiling() and (_torch.transformed() or _torch.jit_tracing()):
        check_ids(op, ids, table.shape[0])
    else:
        ids = _ids_in_range(op, ids, table.shape[0])
    places = torch.arange(ids.shape[0], device=ids.device)
    if padding == UNSET:
        return torch.embedding(table, ids), places, UNSET
    rows = torch.embedding(table, torch.cat([ids.new_full((1,), padding), ids]))
    return rows, torch.where(ids == padding, 0, places + 1), 0


@define_op(
    "ids_in_range",
    fake=lambda op, ids, rows: torch.empty_like(ids),
    onnx=lambda op, ids, rows: segments.onnx.unless(ids < 0, ids),
)
def _ids_in_range(op: str, ids: Tensor, rows: int) -> Tensor:
    return safe_ids(op, ids, rows).clone()

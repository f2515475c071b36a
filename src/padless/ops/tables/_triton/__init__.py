"""Lookups and updates on a GPU. `_cpu.py` says what each function does.

Bad ids and offsets are reported by the forward pass, and again by any pass that sorts them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from padless import _torch
from padless._core.dtypes import wide_dtype
from padless._core.gpu.arguments import Arguments
from padless._core.gpu.faults import fault_record
from padless._core.late_errors import raise_deferred
from padless.ops.tables._call import EACH, UNSET, LookupCall
from padless.ops.tables._rules import Target
from padless.ops.tables._triton import uses
from padless.ops.tables._triton.bags import reduce_bags
from padless.ops.tables._triton.groups import Groups
from padless.ops.tables._triton.rules import Targets, form_of
from padless.ops.tables._triton.specs import Spec, spec_of_rows, specs_of
from padless.ops.tables._triton.updates import update as update
from padless.ops.tables._triton.weights import write_weight_gradients

Rows = tuple[Tensor, Tensor]


def forward(call: LookupCall, out: Tensor, argmax: Tensor | None) -> None:
    faults, pooled = fault_record(call.op, out), []
    for place, spec in enumerate(specs_of(call, out)):
        if spec.mode == EACH:
            table: Any = call.tables[call.lookups[place].table]
            ids: Any = call.lookups[place].ids
            uses.gather_rows(spec, table, ids, out, faults)
        else:
            pooled.append(spec)
    if pooled:
        reduce_bags(pooled, out.shape[0], out, argmax, faults, call.empty)


def weight_gradients(call: LookupCall, grad: Tensor, outs: Sequence[Tensor | None]) -> None:
    pairs = zip(specs_of(call, grad), outs, strict=True)
    specs = [spec for spec, out in pairs if out is not None]
    write_weight_gradients(specs, grad, [out for out in outs if out is not None])


def dense_gradients(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, outs: Sequence[Tensor | None]
) -> None:
    wanted = {place: out for place, out in enumerate(outs) if out is not None}
    if call.lookups[0].ids is None:
        uses.pool_gradient(specs_of(call, grad)[0], grad, argmax, wanted[0])
        return
    _torch.foreach_zero_(list(wanted.values()))
    arguments, tables = Arguments(), _specs_by_table(call, grad)
    outs_at = arguments.add_integers([out.data_ptr() for out in wanted.values()])
    groups = Groups(arguments, [tables[t] for t in wanted], grad, argmax, call.by_frequency)
    groups.prepare(arguments.upload(grad), fault_record(call.op, grad))
    groups.into_dense(outs_at)


def sparse_gradients(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, wanted: Sequence[bool]
) -> list[Rows]:
    pairs = zip(_specs_by_table(call, grad), wanted, strict=True)
    arguments, tables = Arguments(), [specs for specs, is_wanted in pairs if is_wanted]
    groups = Groups(arguments, tables, grad, argmax, call.by_frequency)
    groups.prepare(arguments.upload(grad), fault_record(call.op, grad))
    rows = groups.into_sparse(grad.dtype)
    raise_deferred()  # the device has caught up, so a bad id need not reach `.grad`
    return rows


def update_tables(
    call: LookupCall,
    grad: Tensor,
    argmax: Tensor | None,
    targets: Sequence[Target | None],
    grads: Sequence[Tensor] = (),
) -> None:
    tables = _specs_by_table(call, grad)
    for at, own in enumerate(grads):
        distance = (own.data_ptr() - grad.data_ptr()) // grad.element_size()
        tables[0][at] = tables[0][at]._replace(column=distance)
    by_rule: dict[tuple[int, int], list[tuple[Target, list[Spec]]]] = {}
    for target, specs in zip(targets, tables, strict=True):
        if target is None:
            continue
        now = (target.rows, target.width, target.param.dtype, target.param.device)
        if now != (specs[0].rows, specs[0].width, grad.dtype, grad.device):
            raise ValueError(
                f"{call.op}: a table has changed shape or type since the forward pass."
            )
        by_rule.setdefault((target.step.kind, len(target.state)), []).append((target, specs))

    faults, arguments = fault_record(call.op, grad), Arguments()
    alike = [[target for target, _ in pairs] for pairs in by_rule.values()]
    steps = Targets(call.op, arguments, alike)
    groups = [
        Groups(arguments, [specs for _, specs in pairs], grad, argmax, call.by_frequency)
        for pairs in by_rule.values()
    ]
    words = arguments.upload(grad)
    for group in groups:
        group.prepare(words, faults)
    steps.begin_step(words)
    for group, batch, at in zip(groups, alike, steps.starts, strict=True):
        group.into_targets(at, batch[0].param, form_of(batch))


def sum_by_id(ids: Tensor, values: Tensor) -> Rows:
    arguments = Arguments()
    groups = Groups(arguments, [[spec_of_rows(ids, UNSET, values.shape[1])]], values)
    groups.prepare_any(arguments.upload(values), ids)
    return groups.into_sparse(wide_dtype(values.dtype))[0]


def _specs_by_table(call: LookupCall, grad: Tensor) -> list[list[Spec]]:
    tables: list[list[Spec]] = [[] for _ in call.tables]
    for lookup, spec in zip(call.lookups, specs_of(call, grad), strict=True):
        tables[lookup.table].append(spec)
    return tables

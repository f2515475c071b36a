"""Lookups and updates from torch's own kernels, on any device. `_cpu.py` says what each does.

Only `sparse_gradients`, `sum_by_id` and updates of rows wait for a device, as torch's own sparse
optimizers do. Eager calls that torch accepts as they are skip all this: see `_direct.py`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from padless._core.dtypes import widened
from padless._core.late_errors import await_checks
from padless.ops.tables._bounds import on_device
from padless.ops.tables._call import EACH, LookupCall
from padless.ops.tables._rules import Target, Update
from padless.ops.tables._torch.bags import Bags
from padless.ops.tables._torch.sums import Uses, join_uses, sum_distinct_rows, sum_every_row
from padless.ops.tables._torch.updates import update as update

Rows = tuple[Tensor, Tensor]


def forward(call: LookupCall, out: Tensor, argmax: Tensor | None) -> None:
    for bags in Bags.of(call):
        if bags.spec.mode == EACH and len(call.lookups) == 1:
            torch.index_select(bags.table, 0, bags.ids, out=out)
        else:
            bags.reduce(out, argmax, call.empty)


def weight_gradients(call: LookupCall, grad: Tensor, outs: Sequence[Tensor | None]) -> None:
    for bags, out in zip(Bags.of(call), outs, strict=True):
        if out is not None:
            out.copy_(bags.weight_gradient(grad))


def dense_gradients(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, outs: Sequence[Tensor | None]
) -> None:
    for t, uses in _uses_by_table(call, grad, argmax, [out is not None for out in outs]).items():
        out = outs[t]
        assert out is not None
        if call.lookups[0].ids is None:
            out.copy_(uses.each())
        elif on_device(out):
            out.copy_(sum_every_row(uses, out.shape[0], call.by_frequency))
        else:
            rows, sums = sum_distinct_rows(uses, call.by_frequency)
            out.zero_().index_copy_(0, rows, sums.to(out.dtype))


def sparse_gradients(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, wanted: Sequence[bool]
) -> list[Rows]:
    found = _row_gradients(call, grad, argmax, wanted)
    return [(rows, sums.to(grad.dtype)) for rows, sums in found.values()]


def update_tables(
    call: LookupCall,
    grad: Tensor,
    argmax: Tensor | None,
    targets: Sequence[Target | None],
    grads: Sequence[Tensor] = (),
) -> None:
    if grads:
        padded = [torch.constant_pad_nd(own, (0, 0, 0, len(grad) - len(own))) for own in grads]
        grad = torch.cat(padded, dim=1)
    found = _row_gradients(call, grad, argmax, [target is not None for target in targets])
    updates = []
    for t, target in enumerate(targets):
        if target is None:
            continue
        now = (target.rows, target.width, target.param.dtype, target.param.device)
        if now != (call.rows[t], call.widths[t], grad.dtype, grad.device):
            raise ValueError(
                f"{call.op}: a table has changed shape or type since the forward pass."
            )
        updates.append(Update(target, *found[t]))
    update(call.op, updates)


def sum_by_id(ids: Tensor, values: Tensor) -> Rows:
    return sum_distinct_rows(Uses(ids, widened(values.detach())), False)


def _row_gradients(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, wanted: Sequence[bool]
) -> dict[int, Rows]:
    tables = _uses_by_table(call, grad, argmax, wanted)
    found = {t: sum_distinct_rows(uses, call.by_frequency) for t, uses in tables.items()}
    await_checks(grad)  # the device has caught up, so a bad id need not reach `.grad`
    return found


def _uses_by_table(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, wanted: Sequence[bool]
) -> dict[int, Uses]:
    tables: dict[int, list[Uses]] = {t: [] for t, is_wanted in enumerate(wanted) if is_wanted}
    for bags in Bags.of(call):
        if bags.spec.table in tables:
            tables[bags.spec.table].append(bags.uses(grad, argmax))
    return {t: join_uses(parts) for t, parts in tables.items()}

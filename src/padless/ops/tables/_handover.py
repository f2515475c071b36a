"""Tables that an optimizer updates during the backward pass, in place of a gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from padless import _torch
from padless.ops.tables._call import EACH, SUM, Lookup, LookupCall
from padless.ops.tables._gradients import gradients


class Handover(NamedTuple):
    """The arguments of `update_tables`, with the tables to update in place of their targets."""

    call: LookupCall
    grad: Tensor
    argmax: Tensor | None
    tables: list[Tensor | None]
    grads: Sequence[Tensor] = ()

    def gradient(self, place: int) -> Tensor:
        """The sparse gradient that one of the tables would have had."""
        wanted = [at == place for at in range(len(self.tables))]
        unwanted = [False] * len(self.call.lookups)
        found: Any = gradients(self.call, self.grad, self.argmax, wanted, unwanted)[0]
        return found[place]


class Owner(Protocol):
    def fuses(self, table: Tensor) -> bool:
        """Whether `update_tables` can serve the table. If not, it gets its gradient as usual."""

    def receive(self, handover: Handover) -> None:
        """Take charge of all of a handover's tables, whichever optimizers they belong to."""

    def is_updated(self, table: Tensor) -> bool:
        """Whether a backward pass has updated the table, and `step()` is yet to be called."""


# By the id of the table, which its owner keeps alive.
owners: WeakValueDictionary[int, Owner] = WeakValueDictionary()


def hand_over(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, node: Any, wanted: list[bool]
) -> list[bool]:
    """Give owned tables to an owner, and return which gradients are still wanted.

    `node` is the call's in the autograd graph.
    """
    tables: list[Tensor | None] = []
    receiver = None
    for sparse, (sink, _) in zip(call.sparse, node.next_functions, strict=False):
        table: Any = getattr(sink, "variable", None) if sparse else None
        owner = owners.get(id(table))
        if owner and owner.fuses(table) and _accumulates(sink) and not _has_hooks(sink):
            receiver = owner
            tables.append(table)
        else:
            tables.append(None)
    if receiver is None or _count_hooks(node.register_hook):
        return wanted
    receiver.receive(Handover(call, grad.contiguous(), argmax, tables))
    return [is_wanted and table is None for is_wanted, table in zip(wanted, tables, strict=True)]


def joined(table: Tensor, uses: Sequence[tuple[Handover, int]]) -> Handover | None:
    """One handover for a table that several calls looked up, each at some place in its tables.

    No gradient is copied unless it shares a tensor with others. Returns None for the calls that
    the kernel cannot join.
    """
    lookups, grads, saved = [], [], None
    for (call, grad, argmax, _, _), place in uses:
        if call.by_frequency or argmax is not None:
            return None
        saved = saved if call.tables[place] is None else call.tables[place]
        column = 0
        for each in call.lookups:
            start, column = column, column + call.widths[each.table]
            if each.table == place:
                lookups.append(each._replace(table=0))
                grads.append(grad[:, start:column].contiguous())
    longest = max(grads, key=len)
    call = LookupCall(
        call.op,
        [saved],
        [call.rows[place]],
        [call.widths[place]],
        [_with_bags(each, len(longest)) for each in lookups],
        [True],
    )
    return Handover(call, longest, None, [table], grads)


def _with_bags(lookup: Lookup, bags: int) -> Lookup:
    """The lookup, followed by as many empty bags as make up `bags`."""
    ids: Any = lookup.ids
    if lookup.offsets is not None:
        more = (0, bags + 1 - len(lookup.offsets))
        return lookup._replace(offsets=torch.constant_pad_nd(lookup.offsets, more, len(ids)))
    assert lookup.mode == EACH
    if len(ids) == bags:
        return lookup
    offsets = torch.arange(bags + 1, device=ids.device).clamp_(max=len(ids))
    return lookup._replace(mode=SUM, offsets=offsets)


def check_use(op: str, tables: Sequence[Any], are_sparse: Sequence[bool]) -> None:
    """Refuse a lookup whose gradient would not be that of the ordinary step."""
    if not torch.is_grad_enabled():
        return
    shared = {id(parameter) for parameter in _torch.ddp_parameters()}
    for table, sparse in zip(tables, are_sparse, strict=True):
        if (owner := owners.get(id(table))) is None:
            continue
        if sparse and id(table) in shared:
            raise RuntimeError(
                f"{op}: step_in_backward=True does not work with DistributedDataParallel "
                "(DDP), because each process would update the table from its own batch alone. Use "
                "step_in_backward=False, or shard the table with padless.distributed."
            )
        if owner.is_updated(table):
            refuse_second_use(op, table)


def refuse_second_use(op: str, table: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{op}: with step_in_backward=True a table cannot be used twice in a step, except by "
        f"sparse lookups that share one backward(), but one of shape {list(table.shape)} was. Call "
        "step() right after each backward(), and evaluate under torch.no_grad(). For tied weights "
        "or gradient accumulation, use step_in_backward=False."
    )


def _accumulates(node: Any) -> bool:
    """Whether this backward pass would write a leaf's `.grad`. `torch.autograd.grad` does not."""
    try:
        return _torch.will_execute_node(node)
    except RuntimeError:  # which is how it answers for the inputs of torch.autograd.grad
        return False


def _has_hooks(node: Any) -> bool:
    return bool(_count_hooks(node.register_prehook) or _count_hooks(node.register_hook))


def _count_hooks(register: Any) -> int:
    """How many hooks a node has. It shows them only through the handle of a new one."""
    handle = register(id)
    handle.remove()
    return len(handle.hooks_dict_ref())

"""Tables that an optimizer updates during the backward pass, in place of a gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from padless import _torch
from padless.ops.tables._call import LookupCall


class Handover(NamedTuple):
    """The arguments of `update_tables`, with the tables to update in place of their targets."""

    call: LookupCall
    grad: Tensor
    argmax: Tensor | None
    tables: list[Tensor | None]


class Owner(Protocol):
    def fuses(self, table: Tensor) -> bool:
        """Whether `update_tables` can serve the table. If not, it gets its gradient as usual."""

    def receive(self, handover: Handover) -> None:
        """Take charge of all of a handover's tables, whichever optimizers they belong to."""


# By the id of the table, which its owner keeps alive.
owners: WeakValueDictionary[int, Owner] = WeakValueDictionary()


def hand_over(
    call: LookupCall, grad: Tensor, argmax: Tensor | None, nodes: Sequence[Any], wanted: list[bool]
) -> list[bool]:
    """Give owned tables to an owner, and return which gradients are still wanted.

    `nodes` are where the gradients would go, starting with the tables'.
    """
    tables: list[Tensor | None] = []
    receiver = None
    for place, sparse in enumerate(call.sparse):
        table = getattr(nodes[place], "variable", None) if sparse else None
        owner = owners.get(id(table))
        if table is not None and owner and owner.fuses(table) and _accumulates(nodes[place]):
            receiver, wanted[place] = owner, False
            tables.append(table)
        else:
            tables.append(None)
    if receiver:
        receiver.receive(Handover(call, grad.contiguous(), argmax, tables))
    return wanted


def refuse_data_parallel(call: LookupCall) -> None:
    if not torch.is_grad_enabled():
        return
    shared = {id(parameter) for parameter in _torch.ddp_parameters()}
    for table, sparse in zip(call.tables, call.sparse, strict=True):
        if sparse and id(table) in owners and id(table) in shared:
            raise RuntimeError(
                f"{call.op}: step_in_backward=True does not work with DistributedDataParallel "
                "(DDP), because each process would update the table from its own batch alone. Use "
                "step_in_backward=False, or shard the table with padless.distributed."
            )


def _accumulates(node: Any) -> bool:
    """Whether this backward pass would write a leaf's `.grad`. `torch.autograd.grad` does not."""
    try:
        return _torch.will_execute_node(node)
    except RuntimeError:  # which is how it answers for the inputs of torch.autograd.grad
        return False

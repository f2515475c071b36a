"""The tables' gradients between backward and the step: sending, clipping and unscaling them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from padless import _torch, optim
from padless.distributed._engine import Engine, Request
from padless.distributed._memory import split
from padless.distributed._norms import total_norm
from padless.distributed._spec import check_amount
from padless.distributed._table import ShardedTable
from padless.distributed._wire import Message


class Gradients:
    """They wait on the trainer until the step, unless clipping needs their average before that.

    They are then staged on the shards, where `_staged` is what they must still be multiplied by.
    """

    def __init__(self, engine: Engine, tables: Mapping[str, ShardedTable]) -> None:
        self._engine, self._tables = engine, tables
        self._staged: float | None = None
        self._overflowed = False

    def drop(self) -> None:
        self._staged, self._overflowed = None, False
        for table in self._tables.values():
            table._pending = []

    def step_request(self, scale: float) -> Request:
        if self._overflowed:
            self.drop()
        rates = {name: table.lr for name, table in self._tables.items()}
        return self._send({"op": "step", "lr": rates, "scale": scale})

    def clip_norm(
        self, parameters: Any, max_norm: float, order: float, error_if_nonfinite: bool
    ) -> Tensor:
        op = "Cluster.clip_grad_norm_"
        if max_norm != math.inf:
            max_norm = check_amount(op, "max_norm", max_norm)
        if not (order := float(order)) > 0:
            raise ValueError(f"{op}: norm_type must be above 0, got {order}.")
        parameters = _with_gradients(parameters)
        tables = self._norm(order)
        dense = optim.clip_grad_norm_(parameters, math.inf, order, error_if_nonfinite)  # measures
        norms = torch.tensor([dense.item(), tables], dtype=torch.float64, device="cpu")
        norm = torch.linalg.vector_norm(norms, order)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"{op}: the total norm of order {order} is non-finite: {norm}.")
        self._staged = (max_norm / (norm + 1e-6)).clamp(max=1).item()
        for parameter in parameters if self._staged != 1 else ():
            _values(parameter).detach().mul_(self._staged)
        return norm.to(dense.device, dense.dtype)

    def clip_value(self, parameters: Any, clip_value: float) -> None:
        clip_value = check_amount("Cluster.clip_grad_value_", "clip_value", clip_value)
        optim.clip_grad_value_(_with_gradients(parameters), clip_value)
        self._stage(None, clip_value)

    def unscale(self, scaler: Any, optimizer: torch.optim.Optimizer | None) -> None:
        if not scaler.is_enabled():
            return
        groups = optimizer.param_groups if optimizer else []
        dense = _with_gradients(each for group in groups for each in group["params"])
        finite = all(_values(each).isfinite().all() for each in dense)
        finite = all(self._engine.gather("unscale_", lambda: finite))
        finite = math.isfinite(self._norm(math.inf)) and finite
        # The scaler learns of the tables from a scalar that stands in for them.
        proxy = torch.zeros((), dtype=torch.float32, device=dense[0].device if dense else "cpu")
        proxy.grad = torch.full_like(proxy, 1 if finite else math.inf)
        optimizer = optimizer or torch.optim.SGD([proxy.clone()])
        optimizer.param_groups[0]["params"].append(proxy)
        try:
            scaler.unscale_(optimizer)
        finally:
            optimizer.param_groups[0]["params"].pop()
        self._staged, self._overflowed = proxy.grad.item() if finite else None, not finite

    def _norm(self, order: float) -> float:
        return total_norm([answer.data for answer in self._stage(order, None)], order)

    def _stage(self, norm: float | None, clamp: float | None) -> list[Message]:
        overflowed = self._overflowed
        answers = self._engine.ask_all([self._send({"op": "stage", "norm": norm, "clamp": clamp})])
        self._staged, self._overflowed = 1.0, overflowed
        return answers[0]

    def _send(self, call: dict[str, Any]) -> Request:
        """The call, with every waiting gradient. None is sent twice."""
        waiting = {name: table._merged() for name, table in self._tables.items() if table._pending}
        ids = [split(each.ids, each.sizes) for each in waiting.values()]
        values = [split(each.values, each.sizes) for each in waiting.values()]
        messages = [
            Message(list(waiting), [each[shard] for each in ids], [each[shard] for each in values])
            for shard in range(self._engine.shards)
        ]
        call["staged"] = self._staged
        self.drop()
        return Request(call, messages)


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    parameters = [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters)
    return [parameter for parameter in parameters if parameter.grad is not None]


def _values(parameter: Any) -> Tensor:
    return _torch.sparse_values(parameter.grad) if parameter.grad.is_sparse else parameter.grad

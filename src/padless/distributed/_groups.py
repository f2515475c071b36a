"""The process groups of a cluster."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from padless import _torch
from padless._core.checks import check_integer
from padless.distributed._engine import GroupEngine
from padless.distributed._spec import check_amount


def connect(
    servers: int,
    timeout: float | timedelta | None,
    trainer_backend: str | None,
    shared_memory: bool,
) -> tuple[GroupEngine, Any]:
    """This rank's engine and, on a trainer, the trainers' group."""
    op = "Cluster.from_process_group"
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"{op}: call torch.distributed.init_process_group first, or use Cluster.local()."
        )
    ranks = dist.get_world_size()
    servers = check_integer(op, f"with {ranks} ranks, servers", servers, 0, ranks - 1)
    timeout = _torch.group_timeout(dist.group.WORLD) if timeout is None else timeout
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if check_amount(op, "timeout", seconds) < 0.001:
        raise ValueError(f"{op}: timeout must be at least a millisecond, got {timeout!r}.")
    timeout = timedelta(seconds=seconds)

    # Rows are in host memory at one end at least, so they go by gloo whatever the trainers use.
    everyone = dist.new_group(backend="gloo", timeout=timeout)
    engine = GroupEngine(everyone, servers, seconds)
    engine.connect(shared_memory)
    trainers = dist.new_group(list(range(ranks - servers)), timeout, trainer_backend)
    return engine, trainers if engine.rank < engine.trainers else None

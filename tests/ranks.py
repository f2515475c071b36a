"""Running a function on several ranks, as real processes that talk over loopback."""

import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 240  # seconds; only a hang takes this long, even on a loaded machine

# Importing torch takes seconds, so ranks are forked from one idle process that has done it.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch._dynamo", "padless.distributed"])


def launch(ranks, program, *args, frozen=()):
    """What `program(*args)` returns or raises on each rank, or the exit code of one that is killed.

    The ranks in `frozen` are expected to stop themselves, and are killed once the rest have ended.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_run, args=(folder, rank, ranks, program, args))
            for rank in range(ranks)
        ]
        deadline = time.monotonic() + PATIENCE + 5
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                if rank not in frozen:
                    process.join(max(deadline - time.monotonic(), 0))
                    assert process.exitcode is not None, f"rank {rank} hangs"
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()
        return [
            process.exitcode or pickle.loads((folder / str(rank)).read_bytes())
            for rank, process in enumerate(processes)
        ]


def succeeded(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        assert not isinstance(outcome, int), f"a rank ended with exit code {outcome}"
    return outcomes


def _run(folder, rank, ranks, program, args):
    faulthandler.dump_traceback_later(PATIENCE)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.pop("PADLESS_BACKEND", None)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=2 * PATIENCE), ranks, rank
    )
    try:
        outcome = program(*args)
    except Exception as error:
        outcome = error
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))

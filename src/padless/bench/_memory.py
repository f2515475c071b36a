"""The most memory that a call takes, beyond what was in use before it."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from padless.bench._harness import Call

_STATUS = Path("/proc/self/status")


def peak_megabytes(prepare: Callable[[], Call], device: torch.device) -> str:
    """Measure the call that `prepare` returns, if possible. `prepare` must pickle."""
    if device.type != "cuda" and not _STATUS.exists():
        return ""
    # A new process each time, as memory that an earlier call freed would hide this one's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return f"{process.submit(_peak_bytes, prepare, device).result() / 2**20:.0f}"


def _peak_bytes(prepare: Callable[[], Call], device: torch.device) -> int:
    call = prepare()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    resident = resident_bytes("VmRSS")
    _STATUS.with_name("clear_refs").write_text("5")  # restarts the high-water mark
    call()
    return int(resident_bytes("VmHWM") - resident)


def resident_bytes(field: str) -> float:
    """This process's memory now, for "VmRSS", or at its peak, for "VmHWM". NaN without Linux."""
    found = re.search(rf"{field}:\s*(\d+) kB", _STATUS.read_text() if _STATUS.exists() else "")
    return 1024 * int(found[1]) if found else float("nan")

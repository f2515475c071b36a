"""Errors in data that lie on a GPU, raised by a later call so that no call waits for the device.

They arrive in two ways. A check written for the host runs on a copy once that has arrived, and a
kernel writes what it found into page-locked memory, which the host can read at any time.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LATE = " (Found on the GPU, in an earlier call, whose results are not valid.)"


class _Copy(NamedTuple):
    arrived: Any  # a CUDA event
    check: Callable[..., object]
    args: list[Any]


class Record(NamedTuple):
    words: memoryview  # the first is nonzero once a kernel has begun to write the others
    device: torch.device
    explain: Callable[[list[int]], Exception]


records: list[Record] = []
_copies: deque[_Copy] = deque()
_lock = threading.Lock()  # autograd's threads look for errors too


def check_later(check: Callable[..., object], args: Sequence[Any], device: torch.device) -> None:
    """Have `check(*args)` called on host copies, when `device` has got as far as it is now.

    A CUDA graph replays no host code, so there only the kernels' own checks apply.
    """
    raise_deferred()
    if not torch.cuda.is_current_stream_capturing():
        copies = [a.to("cpu", non_blocking=True) if isinstance(a, Tensor) else a for a in args]
        _copies.append(_Copy(torch.cuda.current_stream(device).record_event(), check, copies))


def raise_deferred(wait: bool = False) -> None:
    """Raise the first error that has reached the host, and forget those that followed from it.

    Code that is about to index with unchecked data passes `wait`, to hear of every copy first.
    """
    faulted = False
    for record in records:
        if record.words[0]:
            faulted = True
    if not (faulted or _copies) or _capturing():
        return
    with _lock:
        error = _check_copies(wait or faulted)
        if error is None and not faulted:
            return
        recorded = _take_records()
        _copies.clear()
    if (error := error or recorded) is not None:
        raise error


def _capturing() -> bool:
    """Asking after an event, or waiting, would break a capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _check_copies(wait: bool) -> Exception | None:
    while _copies and (wait or _copies[0].arrived.query()):
        arrived, check, args = _copies.popleft()
        if wait:
            arrived.synchronize()
        try:
            check(*args)
        except (ValueError, IndexError) as error:
            return type(error)(f"{error}{_LATE}")
    return None


def _take_records() -> Exception | None:
    # Queued kernels may meet the same bad data, and must not report it again to a later call.
    for device in {record.device for record in records if record.device.type == "cuda"}:
        torch.cuda.synchronize(device)
    error = None
    for words, device, explain in records:
        if words[0] and error is None:
            error = explain(words.tolist())
            if device.type == "cuda":
                error = type(error)(f"{error}{_LATE}")
        words[0] = 0
    return error

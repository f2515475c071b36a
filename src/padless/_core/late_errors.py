"""Errors in data that lie on a GPU, raised by a later call so that no call waits for the device.

They arrive in two ways. A check written for the host runs on a copy once that has arrived, and a
kernel writes what it found into page-locked memory, which the host can read at any time.
"""

import atexit
import ctypes
import functools
import os
import sys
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


records: list[Record] = []  # add to it with `add_record`
_copies: deque[_Copy] = deque()
_lock = threading.Lock()  # autograd's threads look for errors too


def check_errors() -> None:
    """Wait for the GPUs, and raise any error that padless's kernels found in the data they read.

    A bad id, offset or length on a GPU is otherwise raised by a later call. This also runs before
    `state_dict` and `torch.save`, and when the program exits. On a CPU it has nothing to do.

    Example:
        >>> check_errors()
    """
    if (records or _copies) and not capturing():
        _synchronize()
        raise_deferred(wait=True)


def add_record(record: Record) -> None:
    _guard_results()
    records.append(record)


def check_contents(check: Callable[..., int | None], *args: Any) -> int | None:
    """Call `check(*args)` with every tensor among `args` on the host.

    Every check that reads a tensor's contents goes through here. Its result is handed back only
    if the tensors were on the host already, so that no caller comes to rely on a device's reply.
    On a GPU the check runs, and may raise, during a later call.
    """
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if all(tensor.is_cpu for tensor in tensors):
        return check(*args)
    if all(tensor.is_cuda for tensor in tensors):
        check_later(check, args, tensors[0].device)
    elif not any(tensor.is_meta for tensor in tensors):
        check(*(arg.cpu() if isinstance(arg, Tensor) else arg for arg in args))
    return None


def await_checks(offsets: Tensor) -> None:
    """Wait for the device's check of the offsets, and raise if it failed."""
    if offsets.is_cuda and not torch.compiler.is_compiling():
        raise_deferred(wait=True)


def check_later(check: Callable[..., object], args: Sequence[Any], device: torch.device) -> None:
    """Have `check(*args)` called on host copies, when `device` has got as far as it is now.

    A CUDA graph replays no host code, so there only the kernels' own checks apply.
    """
    _guard_results()
    raise_deferred()
    if not torch.cuda.is_current_stream_capturing():
        copies = [a.to("cpu", non_blocking=True) if isinstance(a, Tensor) else a for a in args]
        _copies.append(_Copy(torch.cuda.current_stream(device).record_event(), check, copies))


def raise_deferred(wait: bool = False) -> None:
    """Raise the first error that has reached the host, and forget those that followed from it.

    Code that is about to index with unchecked data passes `wait`, to have every copy checked first.
    """
    faulted = False
    for record in records:
        if record.words[0]:
            faulted = True
    if not (faulted or _copies) or capturing():
        return
    with _lock:
        error = _check_copies(wait or faulted)
        if error is None and not faulted:
            return
        recorded = _take_records()
        _copies.clear()
    if (error := error or recorded) is not None:
        raise error


def capturing() -> bool:
    """Whether a CUDA graph is being captured, which a wait or a query of an event would break."""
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
    _synchronize()
    error = None
    for words, device, explain in records:
        if words[0] and error is None:
            error = explain(words.tolist())
            if device.type == "cuda":
                error = type(error)(f"{error}{_LATE}")
        words[0] = 0
    return error


def _synchronize() -> None:
    for device in {record.device for record in records if record.device.type == "cuda"}:
        torch.cuda.synchronize(device)


@functools.cache
def _guard_results() -> None:
    """From the first check that is left for later, none may go unreported."""
    atexit.register(_check_at_exit, os.getpid())
    # torch.save asks each of these in turn, from priority 0, to name a storage's device.
    torch.serialization.register_package(0, lambda storage: check_errors(), lambda *_: None)


def _check_at_exit(process: int) -> None:
    try:
        if os.getpid() == process:  # a forked child cannot use the device
            check_errors()
    except (ValueError, IndexError) as error:
        print(f"padless: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
        _fail_at_exit()


def _fail_at_exit() -> None:
    """Make the exit status 1, which raising from an exit handler would not."""
    if sys.platform == "linux":
        # C's handlers run after Python's, so no clean-up of the program's own is skipped.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    else:
        sys.stdout.flush()
        os._exit(1)

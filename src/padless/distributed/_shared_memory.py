"""Shared memory for the rows of a job that is on one host, where sockets would cost most of a step.

A rank writes rows to its own buffer before it sends the headers, and the others copy them out once
they have those. It has two and uses them in turn: by the time it returns to one, every rank has
sent the headers of the exchange between, and so has finished reading.
"""

import ctypes
import mmap
import os
import secrets
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor


class SharedBuffer:
    """A file in memory. It has no name on any file system, and ends with its last process."""

    def __init__(self, file: int | str) -> None:
        self._file = open(file, "r+b", buffering=0)  # noqa: SIM115
        self._data = torch.empty(0, dtype=torch.uint8, device="cpu")

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def reserve(self, size: int) -> Tensor:
        """For its owner: the first `size` bytes, to be written."""
        if size > self._data.shape[0]:
            self._file.truncate(2 * size)  # only what is written takes memory
        return self.view(0, size)

    def view(self, start: int, size: int) -> Tensor:
        if start + size > self._data.shape[0]:
            with torch.inference_mode(False):
                memory = mmap.mmap(self._file.fileno(), 0)
                self._data = torch.from_numpy(np.frombuffer(memory, np.uint8))
        return self._data[start : start + size]


def create() -> tuple[list[SharedBuffer], Any]:
    """Two buffers, and as JSON how to find them; or none, on a system without `memfd_create`."""
    with suppress(AttributeError, OSError, TypeError):  # Windows has no CDLL(None)
        name = f"padless-{secrets.token_hex(16)}"
        own = [SharedBuffer(_memory_file(name)) for _ in range(2)]
        return own, [name, os.getpid(), [buffer._file.fileno() for buffer in own]]
    return [], None


def find(address: Any) -> list[SharedBuffer]:
    """Another rank's buffers, or none if it is on another host or in another container."""
    if address is not None:
        name, process, descriptors = address
        paths = [f"/proc/{process:d}/fd/{descriptor:d}" for descriptor in descriptors]
        with suppress(OSError):
            if all(os.readlink(path).startswith(f"/memfd:{name}") for path in paths):
                return [SharedBuffer(path) for path in paths]
    return []


def _memory_file(name: str) -> int:
    # Through libc, as conda's builds of Python have no os.memfd_create.
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError("memfd_create failed")
    return descriptor

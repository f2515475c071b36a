"""The transport of a job that is on one host, where sockets would cost most of a step.

A rank writes its payloads to its own shared buffer, and then a header to each rank's pipe. The
others copy theirs out once they have that. It has two buffers and uses them in turn: by the time it
returns to one, every rank has sent the header of the exchange between, and so has finished reading.
"""

import ctypes
import mmap
import os
import secrets
import select
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any


class SharedBuffer:
    """A file in memory. It has no name on any file system, and ends with its last process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._memory = descriptor, (ctypes.c_char * 0)()

    def reserve(self, size: int) -> int:
        """For its owner: the address of `size` bytes to write."""
        if size > len(self._memory):
            os.ftruncate(self._descriptor, 2 * size)  # only what is written takes memory
        return self.address(0, size)

    def address(self, start: int, size: int) -> int:
        if start + size > len(self._memory):
            memory = mmap.mmap(self._descriptor, 0)
            self._memory = (ctypes.c_char * max(len(memory), start + size)).from_buffer(memory)
        return ctypes.addressof(self._memory) + start


class SharedMemory:
    """Every rank's two buffers, and a pipe to and from each other rank."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout, self._descriptors = rank, timeout, ExitStack()
        self._by_rank: list[list[SharedBuffer]] = []
        self._readers: dict[int, int] = {}  # the rank that each descriptor comes from
        self._writers: dict[int, int] = {}  # the descriptor for each rank
        self._current = 0

    def connect(self, ranks: int, wanted: bool, all_gather: Callable[[Any], list[Any]]) -> bool:
        """Whether every rank wants this, and could reach all the others."""
        with ExitStack() as until_connected:
            address, reached = None, False
            with suppress(AttributeError, OSError):  # the system has no memfd_create
                address = self._create(ranks, until_connected) if wanted else None
            addresses = all_gather(address)
            with suppress(OSError):  # another host or container
                reached = all(addresses) and all(self._open(*each) for each in enumerate(addresses))
            return all(all_gather(reached))

    def reserve(self, sizes: Sequence[int]) -> list[int]:
        """The address at which to write the payload for each rank. OSError if there is no room."""
        self._current ^= 1
        first = self._by_rank[self._rank][self._current].reserve(sum(sizes))
        return list(accumulate(sizes[:-1], initial=first))

    def payload(self, rank: int, start: int, size: int) -> int:
        """The address of the payload that came from a rank."""
        return self._by_rank[rank][self._current].address(start, size)

    def exchange_headers(self, headers: Sequence[bytes]) -> list[bytes]:
        """Send each rank its header, which a pipe passes whole, and wait for theirs."""
        received, waiting = list(headers), select.poll()
        for rank, descriptor in self._writers.items():
            os.write(descriptor, headers[rank])
        for descriptor in self._readers:
            waiting.register(descriptor, select.POLLIN)
        left, deadline = len(self._readers), time.monotonic() + self._timeout
        while left:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"{left} rank(s) did not answer")
            for descriptor, _ in waiting.poll(1000 * min(seconds, 3600)):
                rank = self._readers[descriptor]
                received[rank] = os.read(descriptor, len(headers[rank]))
                if not received[rank]:
                    raise ConnectionError(f"rank {rank} has closed its pipe")
                waiting.unregister(descriptor)
                left -= 1
        return received

    def close(self) -> None:
        self._by_rank, self._readers, self._writers = [], {}, {}
        self._descriptors.close()

    def __del__(self) -> None:
        self.close()

    def _create(self, ranks: int, until_connected: ExitStack) -> Any:
        """Make this rank's buffers and the pipes that lead to it. Return how to find them."""
        name = f"padless-{secrets.token_hex(16)}"
        files = [self._keep(_memory_file(name)) for _ in range(2)]
        pipes = [-1] * ranks
        for rank in set(range(ranks)) - {self._rank}:
            reader, pipes[rank] = os.pipe()
            until_connected.callback(os.close, pipes[rank])  # so that its rank's death ends it
            self._readers[self._keep(reader)] = rank
        return [name, os.getpid(), files, pipes]

    def _open(self, rank: int, address: Any) -> bool:
        name, process, files, pipes = address
        paths = [f"/proc/{process:d}/fd/{descriptor:d}" for descriptor in files]
        if not all(os.readlink(path).startswith(f"/memfd:{name}") for path in paths):
            return False
        self._by_rank.append([SharedBuffer(self._keep(os.open(p, os.O_RDWR))) for p in paths])
        if rank != self._rank:
            path = f"/proc/{process:d}/fd/{pipes[self._rank]:d}"
            self._writers[rank] = self._keep(os.open(path, os.O_WRONLY))
        return True

    def _keep(self, descriptor: int) -> int:
        self._descriptors.callback(os.close, descriptor)
        return descriptor


def _memory_file(name: str) -> int:
    # Through libc, as conda's builds of Python have no os.memfd_create.
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError("memfd_create failed")
    return descriptor

"""The transport between hosts: one frame to each rank, with a header and the payload after it.

gloo sends nothing until the receiver has said that it is ready, so headers and then payloads by
`all_to_all_single` take several network round trips. Here each receive is posted an exchange ahead,
and an exchange takes one crossing. That relies on a receive being allowed to be larger than its
message, as it is in gloo's transport on Linux.
"""

import ctypes
import errno
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from padless.distributed._memory import recycled

# Room for payloads, in bytes: from each rank, and from all. Only what is written takes memory.
MAX_PAYLOAD, _MAX_TOTAL = 2**24, 2**27


class Frames:
    def __init__(self, group: Any, timeout: float, header_size: int) -> None:
        self._group, self._timeout, self._header = group, timedelta(seconds=timeout), header_size
        self._room = min(MAX_PAYLOAD, _MAX_TOTAL // group.size())
        self._peers = [rank for rank in range(group.size()) if rank != group.rank()]
        # The receive buffers of this exchange and of the next, by rank.
        self._current, self._next = (
            {rank: self._new_buffer() for rank in self._peers} for _ in range(2)
        )
        self._receives = self._post_receives()
        self._outgoing: dict[int, Tensor] = {}

    def reserve(self, sizes: Sequence[int]) -> list[int]:
        """The address at which to write the payload for each rank. OSError if there is no room."""
        if max(sizes) > self._room:
            raise OSError(errno.EMSGSIZE, "a payload is larger than a frame")
        frames = {rank: recycled([self._header + sizes[rank]], torch.uint8) for rank in self._peers}
        self._outgoing = frames
        return [
            frames[r].data_ptr() + self._header if r in frames else 0 for r in range(len(sizes))
        ]

    def exchange_headers(self, headers: Sequence[bytes]) -> list[bytes]:
        """Send each rank its header with any payload that was written, and wait for theirs."""
        frames = self._outgoing or {r: recycled([self._header], torch.uint8) for r in self._peers}
        self._current, self._next, self._outgoing = self._next, self._current, {}
        # Before sending: once a rank has our last frame, it may exit.
        receives, self._receives = self._receives, self._post_receives()
        sends = []
        for rank, frame in frames.items():
            ctypes.memmove(frame.data_ptr(), headers[rank], self._header)
            sends.append(self._group.send([frame], rank, 0))
        self._unfinished = [*receives, *sends]  # if one fails, gloo may still use their buffers
        for work in self._unfinished:
            work.wait(self._timeout)
        self._unfinished, received = [], list(headers)
        for rank, buffer in self._current.items():
            received[rank] = ctypes.string_at(buffer.data_ptr(), self._header)
        return received

    def payload(self, rank: int, start: int, size: int) -> int:
        """The address of the payload that came from a rank."""
        return self._current[rank][self._header : self._header + size].data_ptr()

    def close(self) -> None:
        """gloo cannot cancel a receive, so those that are posted last as long as this does."""

    def _new_buffer(self) -> Tensor:
        return torch.empty(self._header + self._room, dtype=torch.uint8, device="cpu")

    def _post_receives(self) -> list[Any]:
        return [self._group.recv([buffer], rank, 0) for rank, buffer in self._next.items()]

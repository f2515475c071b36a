"""Messages between the ranks of a process group: tensors and JSON, under a fixed header.

In an exchange every rank sends every other a header, and perhaps a payload: the text where it is
too long for the header, and the tensors. A transport carries both at once. While connecting, or
where the transport has no room, `all_to_all_single` does instead.
"""

import ctypes
import json
import math
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from padless.distributed._errors import ClusterError
from padless.distributed._frames import Frames
from padless.distributed._memory import recycled
from padless.distributed._shared_memory import SharedMemory
from padless.distributed._spec import DTYPES

PROTOCOL = 0x7061646C_00000002  # "padl", and a version
INLINE = 216  # bytes of text that fit in a header
_HEADER = struct.Struct(f"<5q{INLINE}s")
_KINDS = (torch.int64, *DTYPES.values())


class Message(NamedTuple):
    """What one rank sends to another for one call.

    Attributes:
        data: Anything that JSON can hold.
        ids: Contiguous `[n]` int64 tensors on the host.
        rows: Contiguous floating-point tensors on the host.
        out: Where the rows of the answer may be put. It is not sent.
    """

    data: Any = None
    ids: Sequence[Tensor] = ()
    rows: Sequence[Tensor] = ()
    out: Sequence[Tensor] = ()


class Header(NamedTuple):
    protocol: int
    text: int  # its length, or 0 if there are no messages
    size: int  # of the payload, in bytes
    total: int  # of the sender's payloads for all ranks
    start: int  # of this payload among those, or -1 if the sender's transport had no room
    inline: bytes


class Wire:
    def __init__(self, group: Any, timeout: float) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.bytes_sent = self.bytes_received = 0
        self.transport: SharedMemory | Frames | None = None
        self._timeout = timeout

    def choose_transport(self, shared_memory: bool) -> None:
        shared = SharedMemory(self.rank, self._timeout)
        if shared.connect(self.size, shared_memory, self.all_gather):
            self.transport = shared
        elif all(self.all_gather(sys.platform == "linux")):
            self.transport = Frames(self.group, self._timeout, _HEADER.size)

    def close(self) -> None:
        if self.transport:
            self.transport.close()

    def all_gather(self, data: Any) -> list[Any]:
        received = self.exchange(dict.fromkeys(range(self.size), (Message(data),)))
        return [messages[0].data for messages in received.values()]

    def exchange(self, outgoing: Mapping[int, Sequence[Message]]) -> dict[int, Sequence[Message]]:
        """Send messages, by rank, and return those sent here. Every rank must take part."""
        texts, sizes = [b""] * self.size, [0] * self.size
        pieces: dict[int, list[bytes | Tensor]] = {}
        for rank in sorted(outgoing.keys() - {self.rank}):
            texts[rank], pieces[rank] = _pack(outgoing[rank])
            sizes[rank] = sum([_aligned(_bytes_in(piece)) for piece in pieces[rank]])
        total, start, headers = sum(sizes), 0, []
        has_room = self._write_payloads(pieces, sizes)
        for text, size in zip(texts, sizes, strict=True):
            place = start if has_room else -1
            headers.append(_HEADER.pack(PROTOCOL, len(text), size, total, place, text))
            start += size

        theirs = self._exchange_headers(headers)
        payloads = self._exchange_payloads(theirs, pieces, sizes)
        self.bytes_sent += total + _HEADER.size * (self.size - 1)
        self.bytes_received += _HEADER.size * (self.size - 1)
        received, start = {}, 0
        for rank, header in enumerate(theirs):
            if header.text:
                received[rank] = _unpack(header, payloads, start)
                start += header.size
            elif rank == self.rank and rank in outgoing:
                received[rank] = outgoing[rank]
        self.bytes_received += start
        return received

    def _write_payloads(
        self, pieces: Mapping[int, Sequence[bytes | Tensor]], sizes: list[int]
    ) -> bool:
        if self.transport:
            with suppress(OSError):
                addresses = self.transport.reserve(sizes)
                for rank, its_pieces in pieces.items():
                    _copy_to(addresses[rank], its_pieces)
                return True
        return False

    def _exchange_headers(self, headers: list[bytes]) -> list[Header]:
        if self.transport:
            return [Header(*_HEADER.unpack(x)) for x in self.transport.exchange_headers(headers)]
        sent = torch.frombuffer(bytearray(b"".join(headers)), dtype=torch.uint8)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        theirs = [Header(*each) for each in _HEADER.iter_unpack(received.numpy().data)]
        for rank, header in enumerate(theirs):
            if header.protocol != PROTOCOL:
                raise ClusterError(f"rank {rank} runs another release of padless.")
        return theirs

    def _exchange_payloads(
        self,
        theirs: list[Header],
        pieces: Mapping[int, Sequence[bytes | Tensor]],
        sent_sizes: list[int],
    ) -> Any:
        """The bytes of every rank's payload for this one, end to end, or None if there are none."""
        sizes = [header.size for header in theirs]
        if self.transport and all(header.start >= 0 for header in theirs):
            if not any(sizes):
                return None
            received = recycled([sum(sizes)], torch.uint8)
            address = received.data_ptr()
            for rank, header in enumerate(theirs):
                if header.size:
                    source = self.transport.payload(rank, header.start, header.size)
                    ctypes.memmove(address, source, header.size)
                    address += header.size
            return received
        if not any(header.total for header in theirs):
            return None
        sent, received = (recycled([sum(each)], torch.uint8) for each in (sent_sizes, sizes))
        _copy_to(sent.data_ptr(), [piece for each in pieces.values() for piece in each])
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self.group)
        return received


def _pack(messages: Sequence[Message]) -> tuple[bytes, list[bytes | Tensor]]:
    """The text that describes the messages, and the pieces of their payload."""
    tensors: list[Any] = []
    described = []
    for data, ids, rows, _ in messages:
        its_tensors = [*ids, *rows]
        if not all(tensor.is_cpu and tensor.is_contiguous() for tensor in its_tensors):
            raise ValueError("a message's tensors must be contiguous and on the host.")
        kinds = [[_KINDS.index(tensor.dtype), *tensor.shape] for tensor in its_tensors]
        described.append([data, len(ids), kinds])
        tensors += its_tensors
    text = to_json(described).encode()
    return text, tensors if len(text) <= INLINE else [text, *tensors]


def _unpack(header: Header, payloads: Tensor, start: int) -> Sequence[Message]:
    text = header.inline[: header.text]
    if header.text > INLINE:
        text = payloads[start : start + header.text].numpy().tobytes()
        start += _aligned(header.text)
    messages = []
    for data, id_count, kinds in json.loads(text):
        tensors = []
        for kind, *shape in kinds:
            size = math.prod(shape) * _KINDS[kind].itemsize
            if size:
                tensors.append(payloads[start : start + size].view(_KINDS[kind]).view(shape))
            else:
                tensors.append(torch.empty(shape, dtype=_KINDS[kind], device="cpu"))
            start += _aligned(size)
        messages.append(Message(data, tensors[:id_count], tensors[id_count:]))
    return messages


to_json = json.JSONEncoder(separators=(",", ":")).encode


def _copy_to(address: int, pieces: Sequence[bytes | Tensor]) -> None:
    # Slicing and copying in torch would take several microseconds a piece.
    for piece in pieces:
        size = _bytes_in(piece)
        ctypes.memmove(address, piece if isinstance(piece, bytes) else piece.data_ptr(), size)
        if size % 8:
            ctypes.memset(address + size, 0, -size % 8)
        address += _aligned(size)


def _bytes_in(piece: bytes | Tensor) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.nbytes


def _aligned(size: int) -> int:
    return size + -size % 8

"""Messages between the ranks of a process group: tensors and JSON, under a fixed header.

An exchange is up to three `all_to_all_single` calls: the headers; each message's ids, and its text
if that is long; and its rows. Rows travel apart so that those of one table are sent from where they
lie. A call in which no rank has anything to send is skipped, and so is the last on one host.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from padless.distributed import _shared_memory
from padless.distributed._errors import ClusterError
from padless.distributed._memory import join, recycled
from padless.distributed._spec import DTYPES, dtype_name

PROTOCOL = 0x7061646C_00000001  # "padl", and a version
INLINE = 208  # bytes of text that fit in a header
HEADER = np.dtype(
    [
        ("protocol", "<i8"),
        ("text", "<i8"),  # its length, or 0 if there is no message
        ("sizes", "<i8", 2),  # in bytes, of what the second and the third call will bring
        ("busy", "<i4", 2),  # whether the sender has anything in those for any rank
        ("start", "<i8"),  # of the rows in the sender's buffer, or -1 to have all use sockets
        ("inline", f"S{INLINE}"),
    ]
)


class Message(NamedTuple):
    """What one rank sends to another in an exchange.

    Attributes:
        data: Anything that JSON can hold.
        ids: Contiguous `[n]` int64 tensors on the host.
        rows: Contiguous floating-point tensors on the host.
        out: Where the rows of the answer may be put. It does not travel.
    """

    data: Any = None
    ids: Sequence[Tensor] = ()
    rows: Sequence[Tensor] = ()
    out: Sequence[Tensor] = ()


class Wire:
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.bytes_sent = self.bytes_received = 0
        self._shared_buffers: list[list[_shared_memory.SharedBuffer]] = []  # by rank
        self._current = 0

    def share_memory(self, wanted: bool) -> None:
        """Pass rows through buffers from now on, if every rank wants to and can reach them all."""
        own, address = _shared_memory.create() if wanted else ([], None)
        found = [_shared_memory.find(each) for each in self.all_gather(address)]
        found[self.rank] = own
        if all(self.all_gather(all(found))):
            self._shared_buffers = found

    def all_gather(self, data: Any) -> list[Any]:
        """Every rank's `data`."""
        messages = self.exchange(dict.fromkeys(range(self.size), Message(data)))
        return [message.data for message in messages.values()]

    def exchange(self, outgoing: Mapping[int, Message]) -> dict[int, Message]:
        """Send messages, by rank, and return those sent here. Every rank must take part."""
        headers = np.zeros(self.size, HEADER)
        heads: list[list[Tensor]] = [[] for _ in range(self.size)]
        bodies: list[Sequence[Tensor]] = [()] * self.size
        for rank, message in outgoing.items():
            text = _describe(message)
            if len(text) <= INLINE:
                headers["inline"][rank] = text
            else:
                heads[rank].append(torch.frombuffer(bytearray(text), dtype=torch.uint8))
            heads[rank] += message.ids
            bodies[rank] = message.rows
            headers["text"][rank] = len(text)
        headers["protocol"] = PROTOCOL
        headers["sizes"] = [[_size(h), _size(b)] for h, b in zip(heads, bodies, strict=True)]
        headers["busy"] = headers["sizes"].any(axis=0)
        ends = headers["sizes"][:, 1].cumsum()
        headers["start"] = ends - headers["sizes"][:, 1] if self._write_shared(bodies) else -1

        width = [HEADER.itemsize] * self.size
        theirs = self._all_to_all([torch.from_numpy(headers.view(np.uint8))], width, width)
        received = theirs.numpy().view(HEADER)
        for rank in np.flatnonzero(received["protocol"] != PROTOCOL):
            raise ClusterError(f"rank {rank} runs another release of padless.")
        sent_sizes, sizes = headers["sizes"].T.tolist(), received["sizes"].T.tolist()
        any_head, any_body = received["busy"].sum(axis=0)
        head = (
            self._all_to_all(_all_bytes(heads), sent_sizes[0], sizes[0]) if any_head else theirs[:0]
        )
        if any_body and received["start"].min() >= 0:
            body = self._read_shared(received["start"].tolist(), sizes[1])
        else:
            body = (
                self._all_to_all(_all_bytes(bodies), sent_sizes[1], sizes[1])
                if any_body
                else head[:0]
            )
        self.bytes_sent += self._with_others(headers)
        self.bytes_received += self._with_others(received)

        its_head, its_body = head.split(sizes[0]), body.split(sizes[1])
        return {
            rank: _unpack(received[rank], its_head[rank], its_body[rank])
            for rank in np.flatnonzero(received["text"]).tolist()
        }

    def _all_to_all(self, pieces: list[Tensor], sent_sizes: list[int], sizes: list[int]) -> Tensor:
        received = recycled([sum(sizes)], torch.uint8)
        sent = join(pieces) if pieces else received.new_empty(0)
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self.group)
        return received

    def _write_shared(self, bodies: Sequence[Sequence[Tensor]]) -> bool:
        """Put rows in this rank's next buffer, and say whether that could be done."""
        if not self._shared_buffers:
            return False
        self._current ^= 1
        pieces = _all_bytes(bodies)
        try:
            room = self._shared_buffers[self.rank][self._current].reserve(_size(pieces))
        except OSError:  # a limit on the size of files holds for this one too
            return False
        for piece in pieces:
            room[: len(piece)].copy_(piece)
            room = room[len(piece) :]
        return True

    def _read_shared(self, starts: list[int], sizes: list[int]) -> Tensor:
        received = recycled([sum(sizes)], torch.uint8)
        for buffers, start, place in zip(
            self._shared_buffers, starts, received.split(sizes), strict=True
        ):
            if len(place):
                place.copy_(buffers[self._current].view(start, len(place)))
        return received

    def _with_others(self, headers: Any) -> int:
        """The bytes of an exchange in one direction, less what this rank told itself."""
        sizes = headers["sizes"].sum(axis=1) + HEADER.itemsize
        return int(sizes.sum() - sizes[self.rank])


def _describe(message: Message) -> bytes:
    counts = [ids.shape[0] for ids in message.ids]
    kinds = [[dtype_name(rows.dtype), rows.shape] for rows in message.rows]
    text = json.dumps([message.data, counts, kinds], separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)  # so that the ids after it are aligned


def _unpack(header: Any, head: Tensor, body: Tensor) -> Message:
    start = 0 if header["text"] <= INLINE else int(header["text"])
    data, counts, kinds = json.loads(head[:start].numpy().tobytes() if start else header["inline"])
    ids = head[start:].view(torch.int64).split(counts) if counts else ()
    sizes = [math.prod(shape) * DTYPES[name].itemsize for name, shape in kinds]
    rows = []
    for piece, (name, shape) in zip(body.split(sizes) if sizes else (), kinds, strict=True):
        aligned = piece.clone() if piece.storage_offset() % DTYPES[name].itemsize else piece
        rows.append(aligned.view(DTYPES[name]).view(shape))
    return Message(data, ids, rows)


def _all_bytes(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    tensors = [tensor for group in groups for tensor in group if tensor.numel()]
    return [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in tensors]


def _size(group: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in group)

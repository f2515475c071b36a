"""Messages between the ranks of a process group: tensors and JSON, under a fixed header.

An exchange is up to three `all_to_all_single` calls: the headers; each message's ids, and its text
if that is long; and its rows. Rows travel apart so that those of one table are sent from where they
lie. A call in which no rank has anything to send is skipped.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from padless.distributed._errors import ClusterError
from padless.distributed._memory import join, recycled
from padless.distributed._spec import DTYPES, dtype_name

PROTOCOL = 0x7061646C_00000001  # "padl", and a version
INLINE = 216  # bytes of text that fit in a header
HEADER = np.dtype(
    [
        ("protocol", "<i8"),
        ("text", "<i8"),  # its length, or 0 if there is no message
        ("sizes", "<i8", 2),  # in bytes, of what the second and the third call will bring
        ("busy", "<i4", 2),  # whether the sender has anything in those for any rank
        ("inline", f"S{INLINE}"),
    ]
)


class Message(NamedTuple):
    """What one rank tells another.

    Attributes:
        data: Anything that JSON can hold.
        ids: Contiguous `[n]` int64 tensors on the host.
        rows: Contiguous floating-point tensors on the host.
        room: Where the rows of the answer may be put. It does not travel.
    """

    data: Any = None
    ids: Sequence[Tensor] = ()
    rows: Sequence[Tensor] = ()
    room: Sequence[Tensor] = ()


class Wire:
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.bytes_sent = self.bytes_received = 0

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

        width = [HEADER.itemsize] * self.size
        theirs = self._swap(torch.from_numpy(headers.view(np.uint8)), width, width)
        received = theirs.numpy().view(HEADER)
        for stranger in np.flatnonzero(received["protocol"] != PROTOCOL):
            raise ClusterError(f"rank {stranger} runs another release of padless.")
        both: list[Sequence[Sequence[Tensor]]] = [heads, bodies]
        regions = []
        for place, parcels in enumerate(both):
            data, sizes = theirs[:0], received["sizes"][:, place].tolist()
            if received["busy"][:, place].any():
                sent = join([data, *(_bytes(tensor) for parcel in parcels for tensor in parcel)])
                data = self._swap(sent, headers["sizes"][:, place].tolist(), sizes)
            regions.append(data.split(sizes))
        return {
            rank: _unpack(received[rank], regions[0][rank], regions[1][rank])
            for rank in np.flatnonzero(received["text"]).tolist()
        }

    def _swap(self, sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> Tensor:
        received = recycled([sum(sizes)], torch.uint8)
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self.group)
        self.bytes_sent += sum(sent_sizes) - sent_sizes[self.rank]
        self.bytes_received += sum(sizes) - sizes[self.rank]
        return received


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


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _size(parcel: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in parcel)

"""Messages between the ranks of a process group: tensors and JSON, under a fixed header.

An exchange is up to three `all_to_all_single` calls: the headers; each message's text and ids; and
its rows. Rows travel apart so that those of one table are sent from where they lie.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from padless.distributed._errors import ClusterError
from padless.distributed._memory import join, recycled
from padless.distributed._spec import DTYPES, dtype_name

PROTOCOL = 0x7061646C_00000001  # "padl", and a version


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
        parcels = [_pack(outgoing[r]) if r in outgoing else ([], []) for r in range(self.size)]
        heads, bodies = zip(*parcels, strict=True)
        # Every rank must agree to skip a call, so a header says if its sender has anything at all.
        busy = [int(any(map(_size, region))) for region in (heads, bodies)]
        headers = torch.tensor(
            [
                [PROTOCOL, *busy, _size(head), _size(body), _size(head[:1])]
                for head, body in parcels
            ],
            device="cpu",
        )
        width = [headers[0].nbytes] * self.size
        received = self._swap(_bytes(headers), width, width).view(torch.int64).view(self.size, -1)
        protocols, any_head, any_body, head_sizes, body_sizes, text_sizes = received.T.tolist()
        for rank, protocol in enumerate(protocols):
            if protocol != PROTOCOL:
                raise ClusterError(f"rank {rank} runs another release of padless.")
        heads = self._swap_region(heads, head_sizes, any(any_head))
        bodies = self._swap_region(bodies, body_sizes, any(any_body))
        return {
            rank: _unpack(heads[rank], text_size, bodies[rank])
            for rank, text_size in enumerate(text_sizes)
            if text_size
        }

    def _swap_region(self, parcels: Sequence[list[Tensor]], sizes: list[int], busy: bool) -> Any:
        data = torch.empty(0, dtype=torch.uint8, device="cpu")
        if busy:
            sent = join([data, *(_bytes(tensor) for parcel in parcels for tensor in parcel)])
            data = self._swap(sent, [_size(parcel) for parcel in parcels], sizes)
        return data.split(sizes)

    def _swap(self, sent: Tensor, sent_sizes: list[int], sizes: list[int]) -> Tensor:
        received = recycled([sum(sizes)], torch.uint8)
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self.group)
        self.bytes_sent += sum(sent_sizes) - sent_sizes[self.rank]
        self.bytes_received += sum(sizes) - sizes[self.rank]
        return received


def _pack(message: Message) -> tuple[list[Tensor], list[Tensor]]:
    counts = [ids.shape[0] for ids in message.ids]
    kinds = [[dtype_name(rows.dtype), rows.shape] for rows in message.rows]
    text = json.dumps([message.data, counts, kinds], separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the ids after it are aligned
    return [torch.frombuffer(bytearray(text), dtype=torch.uint8), *message.ids], [*message.rows]


def _unpack(head: Tensor, text_size: int, body: Tensor) -> Message:
    data, counts, kinds = json.loads(head[:text_size].numpy().tobytes())
    ids = head[text_size:].view(torch.int64).split(counts) if counts else ()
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

"""What the host has seen of offsets that lie on a device, so that comparing them copies nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from padless import _torch
from padless.ops.segments._moves import to_device

# For offsets on a device: their count of writes, and their contents at that count.
_copies: Any = WeakIdKeyDictionary()


def offsets_to_device(offsets: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    moved = to_device(offsets, device, non_blocking)
    if moved is not offsets and offsets.is_cpu:
        keep_host_copy(moved, offsets)
    return moved


def keep_host_copy(offsets: Tensor, on_host: Tensor) -> None:
    if torch.compiler.is_compiling() or offsets.is_cpu or type(offsets) is not Tensor:
        return
    if not offsets.is_inference():  # whose writes are not counted
        _copies[offsets] = _torch.version(offsets), on_host.clone()


def known_to_be_equal(first: Tensor, other: Tensor) -> bool:
    if first.is_cpu or (a := _host_copy(first)) is None or (b := _host_copy(other)) is None:
        return False
    return torch.equal(a, b)


def _host_copy(offsets: Tensor) -> Tensor | None:
    version, on_host = _copies.get(offsets, (None, None))
    return None if on_host is None or version != _torch.version(offsets) else on_host

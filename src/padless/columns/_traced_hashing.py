"""The hashes of `_hashing` on int64 tensors, from operators that export to any runtime.

An int64 stands for the uint64 with the same bits: sums and products wrap alike.
"""

import torch
from torch import Tensor


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


_PRIME0 = _signed(0xC3A5C85C97CB3127)
_PRIME1 = _signed(0xB492B66FBE98F273)
_PRIME2 = _signed(0x9AE16A3B2F90404F)
_MULTIPLIER = _signed(0xC6A4A7935BD1E995)
_LONGEST = 20  # characters of an int64


def fingerprints(values: Tensor) -> Tensor:
    """Fingerprint64 of each integer's decimal text. The C++ has it for any bytes."""
    text, size = _decimal_text(values)
    start = _LONGEST - size
    places = torch.arange(8, device=values.device)
    scales = torch.tensor([256**place for place in range(8)], device=values.device)

    def word(at: Tensor, count: int = 8) -> Tensor:
        # Texts that are too short for this read take another branch below.
        found = text.gather(1, (at[:, None] + places[:count]).clamp(0, _LONGEST - 1))
        return (found * scales[:count]).cumsum(1)[:, -1]  # a runtime's sum may go through float64

    end, factor = start + size, size * 2 + _PRIME2
    front = word(start, 1) + word(start + size // 2, 1) * 256
    up_to_3 = _fold((front * _PRIME2) ^ ((size + word(end - 1, 1) * 4) * _PRIME0)) * _PRIME2
    up_to_7 = _merge(size + word(start, 4) * 8, word(end - 4, 4), factor)

    first, last = word(start), word(end - 8)
    head = first + _PRIME2
    up_to_16 = _merge(
        _rotate(last, 37) * factor + head, (_rotate(head, 25) + last) * factor, factor
    )

    head, second, tail = first * _PRIME1, word(start + 8), last * factor
    mixed = _rotate(head + second, 43) + _rotate(tail, 30) + word(end - 16) * _PRIME2
    longer = _merge(mixed, head + _rotate(second + _PRIME2, 18) + tail, factor)
    short = torch.where(size <= 3, up_to_3, up_to_7)
    return torch.where(size <= 7, short, torch.where(size <= 16, up_to_16, longer))


def concatenate(first: Tensor, second: Tensor) -> Tensor:
    """FingerprintCat64 of each pair."""
    mixed = _fold(second * _MULTIPLIER) * _MULTIPLIER
    return _fold(_fold((first ^ _MULTIPLIER ^ mixed) * _MULTIPLIER) * _MULTIPLIER)


def into_buckets(hashes: Tensor, count: int) -> Tensor:
    """The remainder of each unsigned hash."""
    signed, carry = hashes % count, 2**64 % count
    moved = signed - (count - carry)
    return torch.where(hashes < 0, torch.where(moved < 0, moved + count, moved), signed)


def _decimal_text(values: Tensor) -> tuple[Tensor, Tensor]:
    """`[N, 20]` characters, aligned to the right, and how many of them each integer has."""
    # The smallest int64 has no negation, but it differs from the next only in its last digit.
    smallest = (values == -(2**63)).long()
    moved = values + smallest
    powers = torch.tensor([10**power for power in range(18, 0, -1)], device=values.device)
    magnitude = torch.where(moved < 0, -moved, moved)[:, None]
    leading = magnitude // powers
    digits = torch.cat([leading % 10, magnitude % 10 + smallest[:, None]], dim=1)
    size = (leading != 0).long().sum(1) + 1 + (values < 0).long()
    text = torch.constant_pad_nd(digits + ord("0"), (1, 0))
    sign = torch.arange(_LONGEST, device=values.device) == (_LONGEST - size)[:, None]
    return torch.where(sign & (values < 0)[:, None], ord("-"), text), size


def _shift(words: Tensor, bits: int) -> Tensor:
    return ((words & (2**63 - 1)) // 2**bits) | torch.where(words < 0, 2 ** (63 - bits), 0)


def _rotate(words: Tensor, bits: int) -> Tensor:
    return _shift(words, bits) | (words * 2 ** (64 - bits))


def _fold(words: Tensor) -> Tensor:
    return words ^ _shift(words, 47)


def _merge(first: Tensor, second: Tensor, factor: Tensor) -> Tensor:
    return _fold((second ^ _fold((first ^ second) * factor)) * factor) * factor

"""FarmHash's Fingerprint64 in plain Python: the reference for `csrc/columns/fingerprint.cpp`.

Integers grow past 64 bits between steps, so each is masked before it is shifted or rotated.
"""

_MASK = 2**64 - 1
_PRIME_0, _PRIME_1, _PRIME_2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def fingerprint64(data: bytes) -> int:
    if len(data) <= 16:
        return _up_to_16_bytes(data) & _MASK
    return (_up_to_64_bytes(data) if len(data) <= 64 else _over_64_bytes(data)) & _MASK


def _word(data: bytes, at: int, size: int = 8) -> int:
    """The little-endian word at `at`, which counts from the end if it is negative."""
    return int.from_bytes(data[at : at + size or None], "little")


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return value >> bits | value << (64 - bits)


def _fold(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _merge(first: int, second: int, factor: int) -> int:
    return _fold((second ^ _fold((first ^ second) * factor)) * factor) * factor


def _up_to_16_bytes(data: bytes) -> int:
    size = len(data)
    factor = _PRIME_2 + 2 * size
    if size >= 8:
        head, tail = _word(data, 0) + _PRIME_2, _word(data, -8)
        first, second = _rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor
        return _merge(first, second, factor)
    if size >= 4:
        return _merge(size + (_word(data, 0, 4) << 3), _word(data, -4, 4), factor)
    if size == 0:
        return _PRIME_2
    front, back = data[0] + (data[size // 2] << 8), size + (data[-1] << 2)
    return _fold((front * _PRIME_2) ^ (back * _PRIME_0)) * _PRIME_2


def _up_to_64_bytes(data: bytes) -> int:
    size = len(data)
    factor = _PRIME_2 + 2 * size
    head, second = _word(data, 0) * (_PRIME_1 if size <= 32 else _PRIME_2), _word(data, 8)
    tail = _word(data, -8) * factor
    total = _rotate(head + second, 43) + _rotate(tail, 30) + _word(data, -16) * _PRIME_2
    outer = _merge(total, head + _rotate(second + _PRIME_2, 18) + tail, factor)
    if size <= 32:
        return outer
    third, fourth = _word(data, 16) * factor, _word(data, 24)
    left, right = (total + _word(data, -32)) * factor, (outer + _word(data, -24)) * factor
    inner = _rotate(third + fourth, 43) + _rotate(left, 30) + right
    return _merge(inner, third + _rotate(fourth + head, 18) + left, factor)


def _mix_32_bytes(data: bytes, first_seed: int, second_seed: int) -> list[int]:
    start, last = first_seed + _word(data, 0), _word(data, 24)
    total = start + _word(data, 8) + _word(data, 16)
    high = _rotate(second_seed + start + last, 21) + _rotate(total, 44) + start
    return [(total + last) & _MASK, high & _MASK]


def _over_64_bytes(data: bytes) -> int:
    seed, size = 81, len(data)
    x, y = seed * _PRIME_2 + _word(data, 0), seed * _PRIME_1 + 113
    z = _fold(y * _PRIME_2 + 113) * _PRIME_2
    v, w = [0, 0], [0, 0]
    factor, weight = _PRIME_1, 1
    for start in range(0, size, 64):
        block = data[start : start + 64]
        if start + 64 >= size:  # the last block is the final 64 bytes, and may overlap another
            block, factor, weight = data[-64:], _PRIME_1 + 2 * (z & 0xFF), 9
            w[0] += (size - 1) % 64
            v[0] += w[0]
            w[0] += v[0]
        mixed = (_rotate(x + y + v[0] + _word(block, 8), 37) * factor) ^ (w[1] * weight)
        y = _rotate(y + v[1] + _word(block, 48), 42) * factor + v[0] * weight + _word(block, 40)
        x, z = _rotate(z + w[0], 33) * factor, mixed
        v = _mix_32_bytes(block, v[1] * factor, mixed + w[0])
        w = _mix_32_bytes(block[32:], x + w[1], y + _word(block, 16))
    low = _merge(v[0], w[0], factor) + _fold(y) * _PRIME_0 + z
    return _merge(low, _merge(v[1], w[1], factor) + x, factor)

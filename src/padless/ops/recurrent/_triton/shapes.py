"""How a layer's work is cut up for a device. Nothing here depends on the batch."""

import functools
from typing import NamedTuple

from padless.ops._gpu.launch import Device, ceil_div, power_of_two

LSTM, GRU, GRU_RESET_BEFORE = range(3)
CELLS = {"lstm": LSTM, "gru": GRU, "gru_reset_before": GRU_RESET_BEFORE}

# How the operands of a product are held.
HALF, TF32, EXACT = range(3)


class Sizes(NamedTuple):
    """The constants of a layer."""

    cell: int
    gates: int
    slots: int  # the gates that forward saves
    hidden: int
    directions: int
    precision: int


class Loop(NamedTuple):
    """The constants of a time loop: a layer's `Sizes`, and then the shape of a program."""

    cell: int
    gates: int
    slots: int
    hidden: int
    directions: int
    precision: int
    tile: int  # sequences that a team takes at a time
    units: int  # hidden units that each of its members owns
    members: int
    chunk: int  # columns of W_hh in one product
    chunks: int
    resident: bool  # whether W_hh stays on chip, or is read again at each step
    mailed: bool  # whether a step's result reaches the next through memory
    warps: int
    stages: int  # of the loop over chunks if that reads weights, or else of the time loop


class Blocks(NamedTuple):
    """The shape of a program in the products over all tokens."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@functools.cache
def loop_for(sizes: Sizes, device: Device) -> Loop:
    hidden, item = sizes.hidden, 2 if sizes.precision == HALF else 4
    whole = max(power_of_two(hidden), 16)
    most_members = max(device.multiprocessors // sizes.directions, 1) if device.concurrent else 1

    def loop(tile: int, units: int, chunk: int, resident: bool, warps: int, stages: int) -> Loop:
        members, chunks = ceil_div(hidden, units), ceil_div(hidden, chunk)
        mailed = members > 1 or chunks > 1 or not resident
        return Loop(*sizes, tile, units, members, chunk, chunks, resident, mailed, warps, stages)

    def fits(shape: Loop) -> bool:
        copies = 2 if sizes.precision == EXACT else 1  # a high and a low part
        weights = sizes.gates * shape.units * shape.chunks * shape.chunk * item * copies
        return shape.members <= most_members and weights + 32 * 1024 <= device.shared_memory

    chunk = min(whole, 128)
    choices = [loop(16, 32, chunk, True, 4, 1), loop(8, 16, chunk, True, 2, 1)]
    if whole <= 128:
        choices.insert(0, loop(8, whole, whole, True, min(whole // 8, 8), 3))
    for shape in choices:
        if fits(shape):
            return shape

    units = max(power_of_two(ceil_div(hidden, most_members)), min(whole, 32))
    room = device.shared_memory // 4 // (sizes.gates * units * item)
    chunk = min(max(power_of_two(room + 1) // 2, 16), whole, 128) if device.concurrent else 128
    return loop(16, units, chunk, False, 4 if units <= 32 else 8, 3 if room >= 16 else 1)


@functools.cache
def blocks_for(sizes: Sizes, device: Device) -> Blocks:
    if sizes.precision != HALF:
        return Blocks(64, 64, 32, 4, 3)
    if sizes.hidden >= 512 and device.shared_memory >= 128 * 1024:
        return Blocks(128, 128, 64, 8, 3)
    return Blocks(64, 64, 64, 4, 3)

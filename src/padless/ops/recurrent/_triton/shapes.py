"""How a layer's work is cut up for a device. Nothing here depends on the batch."""

import functools
from typing import NamedTuple

from padless._core.gpu.launch import Device, ceil_div, power_of_two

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
def loop_for(sizes: Sizes, device: Device, backward: bool) -> Loop:
    """The first shape that fits: a lone member, a team that holds W_hh, or one that streams it."""
    hidden, whole = sizes.hidden, max(power_of_two(sizes.hidden), 16)
    most_members = max(device.multiprocessors // sizes.directions, 1) if device.concurrent else 1

    def loop(tile: int, units: int, chunk: int, resident: bool, warps: int, stages: int) -> Loop:
        chunk = min(chunk, whole)
        members, chunks = ceil_div(hidden, units), ceil_div(hidden, chunk)
        mailed = members > 1 or chunks > 1 or not resident
        return Loop(*sizes, tile, units, members, chunk, chunks, resident, mailed, warps, stages)

    # A warp takes 8 units. With tiles as tall as they are wide, every warp would take all of them.
    chunk = 128 if -hidden % 128 < 64 else 64
    choices = [loop(8, whole, whole, True, min(whole // 8, 8), 3), loop(16, 32, chunk, True, 4, 1)]
    if 3 * ceil_div(hidden, 16) <= device.multiprocessors:  # fewer teams would lose to streaming
        choices.append(loop(8, 16, chunk, True, 2, 1))
    units = max(power_of_two(ceil_div(hidden, most_members)), min(whole, 32))
    # Very wide members take fewer sequences, or their gates alone would fill shared memory.
    tile = max(min((1024 if sizes.precision == EXACT else 2048) // units, 16), 1)
    for chunk, stages in ((64, 3), (32, 3), (32, 2), (16, 2), (16, 1)):
        choices.append(loop(tile, units, chunk, False, 4 if units <= 32 else 8, stages))

    for shape in choices:
        if (
            shape.members <= most_members
            and _shared_memory(shape, backward) <= device.shared_memory
        ):
            return shape
    return choices[-1]


def _shared_memory(loop: Loop, backward: bool) -> int:
    """At least as many bytes as the compiler has been seen to use, with every option on."""
    item = 2 if loop.precision == HALF else 4
    operand = 2 * item if loop.precision == EXACT else item  # a high part and a low one
    weights, state = loop.gates * loop.units * loop.chunk, loop.tile * loop.chunk
    if not loop.mailed:  # two steps' loads are in flight
        return weights * operand + state * (
            32 + 8 * item + 8 * operand if backward else 12 * operand
        )
    others = max(16 * 1024, 4 * loop.tile * loop.units * operand)
    if loop.resident:
        return loop.chunks * weights * operand + max(loop.chunks * state * operand, others)
    return (loop.stages - 1) * (weights + state) * item + weights * (operand - item) + others


@functools.cache
def blocks_for(sizes: Sizes, device: Device) -> Blocks:
    if device.capability < 80:  # Triton multiplies there without tensor cores, in registers
        return Blocks(64, 64, 16, 4, 1)
    if sizes.precision != HALF:
        return Blocks(64, 64, 32, 4, 3)
    if sizes.hidden >= 512 and device.shared_memory >= 128 * 1024:
        return Blocks(128, 128, 64, 8, 3)
    return Blocks(64, 64, 64, 4, 3)

"""How a layer's work is cut up for a device. Nothing here depends on the batch."""

from typing import NamedTuple

from padless._core.gpu.launch import Device, ceil_div, power_of_two
from padless._core.gpu.products import EXACT, HALF, TF32
from padless.ops.recurrent._triton.cells import TRITON_CELLS
from padless.ops.recurrent.cells import CELLS


class Traits(NamedTuple):
    """The constants of a cell, from its `Cell` and its `TritonCell`."""

    gates: int
    summed_gates: int  # the first ones, which take the plain sum of both products
    slots: int
    saved_gates: int
    has_c: bool
    forget_gate: int  # or -1
    output_gate: int
    peepholes: int
    reset_before: bool
    operands: int  # blocks of H numbers for each token, from which the gradient of W_hh is made


class Sizes(NamedTuple):
    """The constants of a layer."""

    cell: Traits
    hidden: int
    directions: int
    precision: int


class Loop(NamedTuple):
    """The constants of a time loop: a layer's `Sizes`, and then the shape of a program."""

    cell: Traits
    hidden: int
    directions: int
    precision: int
    tile: int  # sequences that a team takes at a time
    units: int  # hidden units that each of its members owns
    members: int
    chunk: int  # columns of W_hh in one product
    chunks: int
    resident: bool  # whether W_hh stays on chip, or is read again at each step
    exchanges: (
        bool  # whether a step's result goes through the exchange buffer, or stays in registers
    )
    warps: int
    stages: int  # of the loop over chunks if that reads weights, or else of the time loop


class Blocks(NamedTuple):
    """The shape of a program in the products over all tokens."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def traits_of(name: str) -> Traits:
    cell, kernels = CELLS[name], TRITON_CELLS[name]
    separate, reset_before = kernels.separate_gates, kernels.reset is not None
    if cell.saved_gates < cell.gates:
        raise TypeError(f"The Triton cell {name} must save at least {cell.gates} gates.")
    return Traits(
        gates=cell.gates,
        summed_gates=cell.gates - separate,
        slots=cell.gates + separate,
        saved_gates=cell.saved_gates,
        has_c=cell.has_c,
        forget_gate=-1 if cell.forget_gate is None else cell.forget_gate,
        output_gate=kernels.output_gate,
        peepholes=kernels.peepholes,
        reset_before=reset_before,
        operands=2 if reset_before else 1 + separate,
    )


def loop_for(sizes: Sizes, device: Device, backward: bool) -> Loop:
    """The first shape that fits: one member, a team that holds W_hh, or one that streams it."""
    hidden, whole = sizes.hidden, max(power_of_two(sizes.hidden), 16)
    most_members = max(device.multiprocessors // sizes.directions, 1) if device.concurrent else 1

    def loop(tile: int, units: int, chunk: int, resident: bool, warps: int, stages: int) -> Loop:
        chunk = min(chunk, whole)
        members, chunks = ceil_div(hidden, units), ceil_div(hidden, chunk)
        exchanges = members > 1 or chunks > 1 or not resident
        return Loop(*sizes, tile, units, members, chunk, chunks, resident, exchanges, warps, stages)

    # Tiles are wider than they are tall, so that Triton divides the units among the warps, 8 to
    # each. Given a square tile, every warp would compute all of it. 16 units still take 4 warps,
    # whose registers hold the weights: in float32 that is 1.7x faster than 2.
    chunk = 128 if -hidden % 128 < 64 else 64
    choices = [loop(8, whole, whole, True, min(whole // 8, 8), 3), loop(16, 32, chunk, True, 4, 1)]
    if 3 * ceil_div(hidden, 16) <= device.multiprocessors:  # fewer teams would lose to streaming
        choices.append(loop(8, 16, chunk, True, 4, 1))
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
    weights, state = loop.cell.gates * loop.units * loop.chunk, loop.tile * loop.chunk
    if not loop.exchanges:  # two steps' loads are in flight
        return weights * operand + state * (
            32 + 8 * item + 8 * operand if backward else 12 * operand
        )
    others = max(16 * 1024, 4 * loop.tile * loop.units * operand)
    if loop.resident:
        return loop.chunks * weights * operand + max(loop.chunks * state * operand, others)
    return (loop.stages - 1) * (weights + state) * item + weights * (operand - item) + others


def blocks_for(sizes: Sizes, device: Device) -> Blocks:
    if device.capability < 80:  # Triton multiplies there without tensor cores, in registers
        return Blocks(64, 64, 16, 4, 1)
    if sizes.precision != HALF:
        return Blocks(128 if sizes.precision == TF32 and sizes.hidden >= 128 else 64, 64, 32, 4, 3)
    if sizes.hidden >= 512 and device.shared_memory >= 128 * 1024:
        return Blocks(128, 128, 64, 8, 3)
    return Blocks(64, 64, 64, 4, 3)

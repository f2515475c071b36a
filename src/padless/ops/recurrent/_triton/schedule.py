"""Where each sequence lies, and the order in which they run. A schedule is one int64 tensor:

    counters   [MOST_TEAMS, 16]  zeros, a cache line for each team's barrier
    sequences  [B, 3]            number, first row and length, roughly longest first
    tail                         packed: [T + 4], the first row of each step from -2 to T + 1
                                 padded with lengths: [rows], whether each row is a real token

The lengths and rows in it are in bounds, whatever the layer's index holds.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core.gpu.faults import fault_record, load_lengths, load_spans
from padless._core.gpu.launch import ceil_div, kernel
from padless.ops.recurrent._layer import Layer
from padless.ops.recurrent.cells import CELLS

MOST_TEAMS = 128
_HEAD = 16 * MOST_TEAMS
HEAD = tl.constexpr(_HEAD)

# Ranking compares all pairs, so a larger batch is split into partitions, ranked separately.
_PARTITION, _BLOCK = 1024, 8

# Kept alive, because a copy captured in a CUDA graph reads its source again on every replay.
_captured: dict[int, Tensor] = {}


def has_padding(layer: Layer) -> bool:
    return layer.index is not None and layer.x.dim() == 3


def make_schedule(layer: Layer, rows: int, report_as: str | None) -> Tensor:
    """`report_as` is the op to name in errors, or None if the index has been checked already."""
    x, batch, index = layer.x, layer.batch, layer.index
    if layer.layout == "packed" and index is not None:
        op = CELLS[layer.cell].op
        schedule = _packed_schedule(op, index.numpy().tobytes(), batch, rows, x.is_cuda)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured[id(schedule)] = schedule
        return schedule.to(x.device, non_blocking=True, copy=True)

    schedule = x.new_empty(
        _HEAD + 3 * batch + (rows if has_padding(layer) else 0), dtype=torch.int64
    )
    ragged = layer.layout == "ragged"
    if ragged:
        width, spacing, stride = rows, 0, 1
    elif layer.layout == "batch_first":
        width, spacing, stride = x.shape[1], x.shape[1], 1
    else:
        width, spacing, stride = x.shape[0], 1, batch
    index = None if index is None else index.contiguous()
    faults = fault_record(report_as, x) if report_as and index is not None else None
    partitions = ceil_div(batch, _PARTITION)
    grid = (partitions * ceil_div(min(batch, _PARTITION), _BLOCK),)
    _rank(grid, schedule, index, faults, batch, partitions, width, spacing, stride, ragged, _BLOCK)
    return schedule


@functools.lru_cache(maxsize=16)  # backward, and every layer of a stack, ask for the same one
def _packed_schedule(op: str, batch_sizes: bytes, batch: int, rows: int, pinned: bool) -> Tensor:
    sizes = np.frombuffer(batch_sizes, np.int64)
    if (np.diff(sizes) > 0).any():
        raise ValueError(f"{op}: batch_sizes must not increase, got {sizes.tolist()}.")
    if (sizes < 0).any() or (sizes > batch).any() or sizes.sum() != rows:
        raise ValueError(
            f"{op}: batch_sizes must be from 0 to {batch} and add up to {rows}, "
            f"got {sizes.tolist()}."
        )
    numbers = np.arange(batch)
    sequences = np.stack([numbers, numbers, np.searchsorted(-sizes, -numbers)], axis=1)
    parts = [np.zeros(_HEAD, np.int64), sequences.ravel(), np.pad(sizes.cumsum(), (3, 1))]
    schedule = torch.from_numpy(np.concatenate(parts))
    return schedule.pin_memory() if pinned else schedule


@kernel(unaligned=["INDEX"])
def _rank(
    SCHEDULE,
    INDEX,
    FAULTS,
    batch: tl.int64,
    partitions: tl.int64,
    width: tl.int64,
    spacing: tl.int64,
    stride: tl.int64,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sequence `b` is in partition `p = b % partitions`, with rank `r` at `r * partitions + p`.

    Padded sequences start `spacing` rows apart, and their steps are `stride` apart.
    """
    program = tl.program_id(0).to(tl.int64)
    if program == 0:
        tl.store(SCHEDULE + 16 * tl.arange(0, HEAD // 16), 0)
    partition, rank = program % partitions, program // partitions * BLOCK + tl.arange(0, BLOCK)
    number = rank * partitions + partition
    inside = number < batch
    start, length = _span(INDEX, FAULTS, number, batch, width, spacing, RAGGED)

    if INDEX is not None:
        ahead = tl.zeros((BLOCK, 256), tl.int32)
        for first in range(partition, batch, 256 * partitions):
            other = first + tl.arange(0, 256) * partitions
            its = _span(INDEX, None, other, batch, width, spacing, RAGGED)[1][None, :]
            earlier = other[None, :] < number[:, None]
            ahead += ((its > length[:, None]) | ((its == length[:, None]) & earlier)).to(tl.int32)
        rank = tl.sum(ahead, 1).to(tl.int64)
    entry = SCHEDULE + HEAD + 3 * (rank * partitions + partition)
    tl.store(entry, number, inside)
    tl.store(entry + 1, start, inside)
    tl.store(entry + 2, length, inside)

    if INDEX is not None and not RAGGED:
        for first in range(0, width, 128):
            step = first + tl.arange(0, 128)[None, :]
            flags = SCHEDULE + HEAD + 3 * batch + start[:, None] + step * stride
            tl.store(flags, (step < length[:, None]).to(tl.int64), inside[:, None] & (step < width))


@triton.jit
def _span(INDEX, FAULTS, number, batch, width, spacing, RAGGED: tl.constexpr):
    inside = number < batch
    if RAGGED:
        start, end = load_spans(FAULTS, INDEX, number, inside, batch, width)
        length = end - start
    elif INDEX is None:
        start, length = number * spacing, tl.where(inside, width, 0).to(tl.int64)
    else:
        start, length = number * spacing, load_lengths(FAULTS, INDEX, number, inside, width)
    return start, length


@triton.jit
def take_tile(SCHEDULE, wave, batch, TILE: tl.constexpr):
    """The number, first row and length of the sequences in this team's tile, as columns.

    Odd waves go to the teams in reverse, to even out their steps. A spare row has the number -1.
    """
    team, teams = tl.program_id(2), tl.num_programs(2)
    tile = wave * teams + tl.where(wave % 2 == 0, team, teams - 1 - team)
    place = tile.to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    entry, inside = SCHEDULE + HEAD + 3 * place, place < batch
    return tl.load(entry, inside, -1), tl.load(entry + 1, inside, 0), tl.load(entry + 2, inside, 0)


@triton.jit
def step_offset(SCHEDULE, t, batch, stride, PACKED: tl.constexpr):
    """How many rows step `t` of a sequence lies after its first."""
    return tl.load(SCHEDULE + HEAD + 3 * batch + 2 + t) if PACKED else t * stride


@triton.jit
def is_token(SCHEDULE, row, rows, batch, PADDED: tl.constexpr):
    real = row < rows
    if PADDED:
        real = tl.load(SCHEDULE + HEAD + 3 * batch + row, real, 0) != 0
    return real

"""What a layer's launches need that does not depend on its batch, worked out once."""

import functools
import math

import torch
from triton.runtime.errors import OutOfResources

from padless import _torch
from padless._backend import warn_once
from padless._core.dtypes import result_dtype
from padless._core.gpu.launch import INTERPRETED, Device, ceil_div, device_of
from padless._core.gpu.products import EXACT, HALF, TF32
from padless.ops.recurrent._layer import Layer
from padless.ops.recurrent._triton import products, shapes
from padless.ops.recurrent._triton.cells import TRITON_CELLS
from padless.ops.recurrent._triton.schedule import MOST_TEAMS
from padless.ops.recurrent._triton.shapes import Loop
from padless.ops.recurrent.cells import CELLS

# What a launch may raise when the device has less room than it claimed. See `Config.shrink`.
REFUSALS = (OutOfResources, RuntimeError)


class Config:
    """Made by `config_of`.

    Attributes:
        width: The units of both directions.
        vectors: One direction's sums for its biases and peepholes.
        matrices: The items in one direction's `W_ih` and `W_hh`.
        row_parts: How many parts of the rows fill the device in `weight_partials`.
        batch_on_chip: The sequences that the device takes at once without streaming `W_hh`.
    """

    def __init__(
        self, cell: str, inputs: int, hidden: int, directions: int, precision: int, device: Device
    ) -> None:
        traits = shapes.traits_of(cell)
        self.op, self.cell, self.inputs = CELLS[cell].op, TRITON_CELLS[cell], inputs
        self.sizes = shapes.Sizes(traits, hidden, directions, precision)
        self.width = directions * hidden
        self.vectors = (traits.slots + traits.peepholes) * hidden
        self.matrices = traits.gates * hidden * (inputs + hidden)
        self.loop_adds_bias = traits.slots > traits.gates and not traits.reset_before

        self.blocks = blocks = shapes.blocks_for(self.sizes, device)
        self.gate_blocks = ceil_div(traits.gates * hidden, blocks.columns)
        self.input_blocks = ceil_div(inputs, blocks.columns)
        columns = self.input_blocks + ceil_div(hidden, blocks.columns)
        self.weight_blocks = ceil_div(hidden, blocks.rows) * columns
        programs = self.weight_blocks * directions * traits.gates
        self.row_parts = ceil_div(2 * device.multiprocessors, programs)
        self.sum_programs = products.sum_programs(self.vectors, self.matrices)
        self._fit_loops(device)

    def loop_launch(
        self, batch: int, backward: bool
    ) -> tuple[Loop, tuple[int, int, int], int, int]:
        """A time loop's constants, grid and waves, and the items in its exchange buffers."""
        loop, most_teams, exchange = self._loops[backward]
        tiles = -(-batch // loop.tile)
        teams = min(tiles, most_teams)
        grid = (loop.members, loop.directions, teams)
        return loop, grid, -(-tiles // most_teams), teams * exchange

    def shrink(self, loop: Loop, error: Exception) -> None:
        """After a launch of `loop` has failed, choose smaller loops, or else raise `error`.

        A refused launch has done nothing. Another Triton may need more shared memory than this one
        does, and a process under MPS may not have every multiprocessor.
        """
        device = self._device
        if isinstance(error, OutOfResources) and (loop.resident or loop.stages > 1):
            self._fit_loops(device._replace(shared_memory=device.shared_memory * 3 // 4))
        elif loop.members > 1 and "cooperative launch" in str(error):
            self._fit_loops(device._replace(multiprocessors=device.multiprocessors // 2))
        else:
            raise error
        warn_once(f"padless is using a slower shape for a recurrent layer: {error}")

    def _fit_loops(self, device: Device) -> None:
        loops, batch = [], math.inf
        for backward in (False, True):
            loop = shapes.loop_for(self.sizes, device, backward)
            teams = 4 * device.multiprocessors
            if loop.members > 1:
                teams = min(device.multiprocessors // loop.members, MOST_TEAMS) // loop.directions
                batch = min(batch, loop.tile * teams)
            if not loop.resident:
                batch = -1
            # Backward, each member writes a partial sum for all the units.
            buffer = (loop.members if backward else 1) * loop.tile * loop.members * loop.units
            loops.append((loop, teams, loop.directions * 2 * buffer if loop.exchanges else 0))
        self._device, self._loops, self.batch_on_chip = device, loops, batch


_cached = functools.cache(Config)


def config_of(layer: Layer) -> Config:
    x = layer.x
    device = device_of(x)
    precision = _float32_precision(device) if result_dtype(x) is torch.float32 else HALF
    return _cached(layer.cell, x.shape[-1], layer.hidden, len(layer.weights), precision, device)


def _float32_precision(device: Device) -> int:
    """As cuDNN's layers have it: TF32 by default, on the cards that have it."""
    if INTERPRETED or device.capability < 80:
        return EXACT
    return TF32 if _torch.rnn_precision() == "tf32" else EXACT

"""What the ops of a scan take and give. Tokens lie in `*rows`, as `Layout` says."""

import math
from typing import NamedTuple

from torch import Tensor

from padless.ops.segments import Layout


class Rows(NamedTuple):
    """The sequences of a batch, and the direction in which to read them."""

    layout: Layout
    index: Tensor | None  # type: ignore[assignment]  # hides tuple.index
    batch: int
    reverse: bool

    @property
    def dims(self) -> int:
        return 1 if self.layout in ("ragged", "packed") else 2

    def flatten(self, x: Tensor) -> Tensor:
        """`[*rows, ...]` as a matrix."""
        return x.reshape(math.prod(x.shape[: self.dims]), math.prod(x.shape[self.dims :]))


class Scan(NamedTuple):
    """All its tensors of numbers are float32, or all are float64."""

    graph: str
    rows: Rows
    initial: list[Tensor]  # [B, ...]
    inputs: list[Tensor]  # [*rows, ...]
    parameters: list[Tensor]
    numbers: list[float]
    seed: Tensor | None = None
    for_backward: bool = False


class Scanned(NamedTuple):
    final: list[Tensor]
    outputs: list[Tensor]  # zero in the padding
    saved: Tensor | None = None  # [*rows, width]


class Upstream(NamedTuple):
    """What backward takes: the gradients of the results, and which gradients to find."""

    saved: Tensor | None
    final_grads: list[Tensor | None]
    output_grads: list[Tensor | None]
    of_inputs: list[bool]
    of_parameters: list[bool]


class Gradients(NamedTuple):
    """Of the inputs and parameters, only those that were asked for."""

    initial: list[Tensor]
    inputs: list[Tensor]
    parameters: list[Tensor]

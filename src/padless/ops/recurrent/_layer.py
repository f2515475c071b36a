"""The description of one recurrent layer's work, which every back end takes.

Dimensions: `B` sequences, `D` directions, `I` inputs, `H` hidden units, `G` gates. `P` is the width
of `h`: `proj_size` if there is one, or else `H`. `*rows` is `[N]`, `[T, B]` or `[B, T]`, by layout.
"""

from typing import NamedTuple

from torch import Tensor

from padless.ops.segments import Layout

# How much forward returns beyond the output and the final state. Each level includes the last.
KEEP_NOTHING, KEEP_STATES, KEEP_GATES = range(3)


class Weights(NamedTuple):
    """One direction's weights, laid out as torch.nn's are."""

    input: Tensor  # [G * H, I]
    hidden: Tensor  # [G * H, P]
    input_bias: Tensor | None = None  # [G * H]; both biases, or neither
    hidden_bias: Tensor | None = None  # [G * H]
    projection: Tensor | None = None  # [P, H]
    peephole: Tensor | None = None  # [3, H], in the order i, f, o


class Layer(NamedTuple):
    cell: str  # its name in `CELLS`
    x: Tensor  # [*rows, I]; rows of padding may hold anything
    weights: list[Weights]  # for each direction
    layout: Layout
    batch: int
    hidden: int
    index: Tensor | None = None  # type: ignore[assignment]  # as `Layout` says; hides tuple.index
    h0: Tensor | None = None  # [D, B, P]; zeros if None
    c0: Tensor | None = None  # [D, B, H]
    resets: Tensor | None = None  # [*rows] bool: no state passes from the step before to this one
    masks: Tensor | None = None  # [D, B, P]: scales the state that enters the recurrent product
    cell_clip: float = 0.0  # 0 for none
    forget_bias: float = 0.0
    proj_size: int = 0
    keep: int = KEEP_NOTHING
    recompute: bool = False  # whether backward runs forward again, in place of reading its gates
    for_backward: bool = False

    @property
    def directions(self) -> int:
        return len(self.weights)

    @property
    def kept(self) -> int:
        """What forward returns: `keep`, and all that backward will read."""
        return KEEP_GATES if self.for_backward and not self.recompute else self.keep


class Result(NamedTuple):
    output: Tensor  # [*rows, D * P]; zero in the padding
    h: Tensor  # [D, B, P]: the final state, or the initial one for an empty sequence
    c: Tensor | None = None  # [D, B, H], if the cell has one
    # [*rows, D * H], at least float32: c after any clip, or else h; zero in the padding. With these
    # and the gates, backward does not need the output, so users may write to that.
    states: Tensor | None = None
    # [*rows, D * saved_gates * H], after their activations; undefined in the padding.
    gates: Tensor | None = None


class Upstream(NamedTuple):
    """What backward takes: forward's results, their gradients, and which gradients to find."""

    states: Tensor | None
    gates: Tensor | None
    output_grad: Tensor | None = None
    h_grad: Tensor | None = None
    c_grad: Tensor | None = None
    states_grad: Tensor | None = None
    of_x: bool = False
    of_weights: bool = False
    of_gates: bool = False
    supplied: bool = False  # whether the states and gates are the caller's, and not forward's


class Gradients(NamedTuple):
    """What backward gives. Those that were not asked for are None, or empty."""

    x: Tensor | None  # zero in the padding
    weights: list[Weights]
    h0: Tensor  # also where the initial state was None
    c0: Tensor | None
    gates: Tensor | None  # [*rows, D * G * H]: of W_ih x + b_ih; zero in the padding

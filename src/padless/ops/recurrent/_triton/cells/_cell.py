"""What the kernels ask of a cell."""

from typing import Any, NamedTuple


class TritonCell(NamedTuple):
    """A cell's arithmetic, as `triton.jit` functions on float32 blocks of sequences by units.

    A step's pre-activations are a tuple of slots, as in `csrc/recurrent/cell.h`. There is one for
    each gate, with its input product and, unless the gate is separate, its recurrent product. Then
    there is one for each separate gate's recurrent product. Biases are included.

    The state is `c` if the cell has one, or else `h`, and `before` is that of the step before.
    `peephole` is a tuple, empty if there is none, and `clip` is infinite if there is none. The
    cell must save at least as many gates as it has: they overwrite the input products.

    Attributes:
        name: As in `CELLS`, which gives its sizes.
        forward: `(slots, before, peephole, clip)` gives `h`, the state and the gates to save.
        backward: `(saved gates, state, before, dh, dc, peephole, clip)` gives a tuple and a block:
            the slots' gradients followed by what the token adds to each peephole's, and the
            gradient of `before` without what passes through the recurrent products.
        separate_gates: How many of the last gates are separate.
        peepholes: The rows in the optional peephole weight.
        output: If the cell has a `c`: `(c, saved gate number output_gate)` gives `h`.
        reset: If the separate gates multiply `r * h`: `(slot 0)` gives `r`, the first saved gate.
        reset_backward: With `reset`: `(r, h, the gradient of r * h)` gives that of slot 0, in place
            of the one from `backward`.
    """

    name: str
    forward: Any
    backward: Any
    separate_gates: int = 0
    peepholes: int = 0
    output: Any = None
    output_gate: int = -1
    reset: Any = None
    reset_backward: Any = None

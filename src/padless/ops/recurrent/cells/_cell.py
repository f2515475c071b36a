"""What a cell says of itself."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from padless.ops.recurrent._layer import Layer, Weights

# The new `h`, the new state (`c`, or else `h` again), and the gates to save.
Step = tuple[Tensor, Tensor, tuple[Tensor, ...]]


class TorchKernels(NamedTuple):
    """torch's own kernels for a cell.

    Attributes:
        layer: Like `torch.lstm`.
        onednn: Whether that uses oneDNN on a CPU, and not a loop of its own.
        hold: If the cell has a `c`, the sign of a huge input to each gate that leaves it unchanged.
    """

    layer: Callable[..., Any]
    onednn: bool
    hold: tuple[int, ...] = ()


class OnnxOperator(NamedTuple):
    """`gate_order` and `peephole_order` say where each of ONNX's is in torch's order."""

    name: str
    gate_order: tuple[int, ...]
    attributes: Mapping[str, int] = {}
    peephole_order: tuple[int, ...] = ()
    activation: str | None = None  # if it is not the operator's default


class Derivative(NamedTuple):
    """A cell's gradients from saved gates, in plain PyTorch, for `layer_gradients`.

    Attributes:
        step: `(weights, gates, state before, state, h_grad, state_grad)` gives the gradients of
            the gates' inputs, and of the `h` and the state before.
        product_inputs: `(h0, states before, states, gates)` gives, for each gate, what its
            recurrent weights multiplied at every step.
        peephole_terms: `(the gates' gradients, states before, states)` gives what each token adds
            to each peephole's gradient.
    """

    step: Callable[..., tuple[Tensor, Tensor, Tensor]]
    product_inputs: Callable[..., list[Tensor]]
    peephole_terms: Callable[..., list[Tensor]] | None = None


class Cell(NamedTuple):
    """A cell's shape and definition, and its counterparts elsewhere, where it has them.

    Attributes:
        name: Also the name of its arithmetic in `csrc/recurrent/cells` and `_triton/cells`.
        op: The public name to put in errors.
        gates: The blocks of `H` rows in its weights.
        saved_gates: The blocks of `H` numbers that a step saves for backward.
        has_c: Whether it carries a second state beside `h`.
        step: The definition: `step(W_ih x + b_ih, h after dropout, state, weights, layer)`.
        forget_gate: The gate to which `forget_bias` is added.
        has_kernel: Whether `csrc/recurrent/cells` has it. If not, `scan` fuses its `step`.
    """

    name: str
    op: str
    gates: int
    saved_gates: int
    has_c: bool
    step: Callable[[Tensor, Tensor, Tensor, Weights, Layer], Step]
    forget_gate: int | None = None
    torch: TorchKernels | None = None
    onnx: OnnxOperator | None = None
    derivative: Derivative | None = None
    has_kernel: bool = True

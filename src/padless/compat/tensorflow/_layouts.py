"""Where TensorFlow keeps weights and gates, and where the kernels do.

TensorFlow stacks a cell's input rows on its recurrent rows, with a block of columns for each gate.
The kernels take two matrices with a block of rows for each gate, in the order i, f, c, o.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from padless import _torch
from padless.ops.recurrent import Weights

PEEPHOLES = ("wci", "wcf", "wco")

# For each of the kernels' gates, its place in TensorFlow's order. Each is its own inverse.
ICFO = (0, 2, 1, 3)
IFCO = (0, 1, 2, 3)
Order = tuple[int, ...]


def reorder(gates: Tensor, order: Order, dim: int = 0) -> Tensor:
    if order == IFCO:
        return gates
    blocks = gates.chunk(len(order), dim)
    return torch.cat([blocks[place] for place in order], dim)


def lstm_shapes(inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
    shapes = {"w": (inputs + hidden, 4 * hidden), "b": (4 * hidden,)}
    return {**shapes, **dict.fromkeys(PEEPHOLES, (hidden,))}


def gru_shapes(inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
    rows = inputs + hidden
    return {
        "w_ru": (rows, 2 * hidden),
        "w_c": (rows, hidden),
        "b_ru": (2 * hidden,),
        "b_c": (hidden,),
    }


def lstm_weights(given: Mapping[str, Tensor], order: Order, peephole: bool) -> Weights:
    w, b = reorder(given["w"], order, dim=1), reorder(given["b"], order)
    weights = _split(w, b, b.shape[0] // 4)
    if peephole:
        return weights._replace(peephole=torch.stack([given[name] for name in PEEPHOLES]))
    return weights


def gru_weights(given: Mapping[str, Tensor]) -> Weights:
    w, b = torch.cat([given["w_ru"], given["w_c"]], 1), torch.cat([given["b_ru"], given["b_c"]])
    return _split(w, b, b.shape[0] // 3)


def side_by_side(gates: Sequence[Tensor]) -> Tensor:
    """`torch.cat(gates, -1)`, without the copy if they are the views that a forward op returned."""
    first = gates[0]
    if torch.compiler.is_compiling() or _torch.functorch_active():
        return torch.cat(list(gates), -1)
    width = first.shape[-1]
    adjacent = first.stride(-1) == 1 and all(
        gate.untyped_storage() is first.untyped_storage()
        and gate.stride() == first.stride()
        and gate.storage_offset() == first.storage_offset() + place * width
        for place, gate in enumerate(gates)
    )
    if not adjacent:
        return torch.cat(list(gates), -1)
    return first.detach().as_strided((*first.shape[:-1], len(gates) * width), first.stride())


def blocks(gates: Tensor, count: int) -> list[Tensor]:
    """A view of each gate. Unlike `chunk`'s, these may be written to under autograd."""
    width = gates.shape[-1] // count
    return [gates.narrow(-1, place * width, width) for place in range(count)]


def _split(w: Tensor, b: Tensor, hidden: int) -> Weights:
    on_input, on_state = w.split([w.shape[0] - hidden, hidden])
    return Weights(on_input.T.contiguous(), on_state.T.contiguous(), b, torch.zeros_like(b))

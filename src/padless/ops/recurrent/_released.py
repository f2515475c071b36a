"""The ops that programs exported by padless 0.1.0 call, in terms of today's."""

from typing import Any

import torch
from torch import Tensor

from padless.ops.recurrent import _op
from padless.ops.recurrent._layer import Layer, Upstream, Weights

_LAYER = (
    "Tensor x, Tensor[] weights, Tensor? h0, Tensor? c0, Tensor? index, Tensor? resets, "
    "Tensor? masks, str layout, SymInt batch, SymInt longest, str cell, int directions, "
    "float cell_clip, float forget_bias"
)
_FORWARD = f"{_LAYER}, int kept, int wanted"
_BACKWARD = (
    f"{_LAYER}, Tensor states, Tensor gates, Tensor? output_grad, Tensor? h_grad, Tensor? c_grad, "
    "Tensor? states_grad, bool of_x, bool of_weights, bool of_gates"
)


def _forward(*args: Any) -> list[Tensor]:
    given = _by_name(_FORWARD, args)
    layer = _layer(given, keep=given["wanted"], for_backward=given["kept"] > given["wanted"])
    return [
        part for part in _op.forward.registered(*_op.forward.flatten(layer)) if part is not None
    ]


def _backward(*args: Any) -> list[Tensor]:
    given = _by_name(_BACKWARD, args)
    upstream = Upstream(**{n: given[n] for n in Upstream._fields if n in given}, supplied=True)
    x, weights, *rest = _op.backward.registered(*_op.backward.flatten(_layer(given), upstream))
    return [part for part in (x, *weights, *rest) if part is not None]


def _by_name(schema: str, args: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip([each.split()[1] for each in schema.split(",")], args, strict=True))


def _layer(given: dict[str, Any], **more: Any) -> Layer:
    flat, count = given["weights"], len(given["weights"]) // given["directions"]
    # For each direction: two matrices, two biases or none, and then the peepholes or none.
    weights = [
        Weights(*own[: count // 2 * 2])._replace(peephole=own[-1] if count % 2 else None)
        for own in (flat[at : at + count] for at in range(0, len(flat), count))
    ]
    fields = {name: value for name, value in given.items() if name in Layer._fields}
    fields.update(weights=weights, hidden=flat[1].shape[1], **more)
    return Layer(**fields)


_library = torch.library.Library("padless", "FRAGMENT")
_library.define(f"recurrent({_FORWARD}) -> Tensor[]")
_library.define(f"recurrent_backward({_BACKWARD}) -> Tensor[]")
_library.impl("recurrent", _forward, "CompositeImplicitAutograd")
_library.impl("recurrent_backward", _backward, "CompositeImplicitAutograd")

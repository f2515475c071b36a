"""Dropout and a residual add in one pass, with no stored mask."""

from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padless._core.checks import check_choice, check_floats, check_probability, check_same_device
from padless._core.define import BackwardPass, define_op
from padless._core.onnx import exporting, refuse
from padless._core.random import backward_draws_again, draw_seed
from padless._core.route import is_batched, kernels, route_for
from padless.ops.dropout_add import _reference, _torch
from padless.ragged import Ragged, check_same_packing, with_same_rows

__all__ = ["Batch", "Mode", "check_options", "dropout", "dropout_add"]

Mode = Literal["upscale_in_train", "downscale_in_infer"]
Batch = TypeVar("Batch", Tensor, Ragged, PackedSequence)


def dropout_add(
    x: Batch, y: Batch, p: float = 0.5, training: bool = True, mode: Mode = "upscale_in_train"
) -> Batch:
    """Compute `dropout(x) + y`. A dropped element is exactly `y`, even where `x` is not finite.

    The mask follows from torch's default generator and each element's logical index. It is drawn
    again in the backward pass instead of being stored, except by the `torch` back end.

    Args:
        x: A floating-point tensor, Ragged or PackedSequence.
        y: The same kind as `x`. Tensors broadcast and promote as in `x + y`.
        p: The probability of dropping an element.
        training: Whether to drop anything.
        mode: `"upscale_in_train"` divides what is kept by `1 - p` in training, as torch does.
            `"downscale_in_infer"` multiplies `x` by `1 - p` outside training instead.

    Example:
        >>> out = dropout_add(torch.ones(100), torch.full((100,), 10.0), p=0.5)
        >>> out.unique().tolist()
        [10.0, 12.0]
    """
    if isinstance(x, Ragged) or isinstance(y, Ragged):
        return _on_ragged(x, y, p, training, mode)
    if isinstance(x, PackedSequence) or isinstance(y, PackedSequence):
        return _on_packed(x, y, p, training, mode)
    check_options("dropout_add", p, mode)
    check_floats("dropout_add", "x", x)
    check_floats("dropout_add", "y", y)
    check_same_device("dropout_add", "y", y, "x", x)
    fused = x.shape == y.shape and x.dtype == y.dtype
    if not fused:
        _check_broadcast(x, y)

    upscale = mode == "upscale_in_train"
    if not training or p == 0:
        return x + y if upscale else torch.add(y, x, alpha=1 - p)
    scale = 1 / (1 - p) if upscale and p < 1 else 1.0
    return _draw(x, y, p, scale) if fused else _draw(x, None, p, scale) + y


def dropout(x: Tensor, p: float) -> Tensor:
    """Plain dropout in training, through the same kernel."""
    return _draw(x, None, p, 1 / (1 - p) if p < 1 else 1.0)


def check_options(op: str, p: float, mode: str) -> None:
    check_probability(op, "p", p)
    check_choice(op, "mode", mode, ("upscale_in_train", "downscale_in_infer"))


def _draw(x: Tensor, y: Tensor | None, p: float, scale: float) -> Tensor:
    route = route_for(x)
    if route == "torch" and not (exporting() or backward_draws_again()):
        return _torch.with_stored_mask(x, y, float(p), scale)
    seed = draw_seed(x)
    call = _Call(x, y, seed, float(p), scale)
    return _reference.dropout_add(*call) if route == "reference" else _dropout_add(call)


def _on_ragged(x: Any, y: Any, p: float, training: bool, mode: Mode) -> Any:
    if not isinstance(x, Ragged) or not isinstance(y, Ragged):
        raise TypeError(
            "dropout_add: x and y must both be Ragged or both be tensors, "
            f"got {type(x).__name__} and {type(y).__name__}."
        )
    rows = with_same_rows("dropout_add", x, y)
    return rows.with_values(_on_items(x.values, y.values, p, training, mode))


def _on_packed(x: Any, y: Any, p: float, training: bool, mode: Mode) -> Any:
    if type(x) is not type(y):
        raise TypeError(
            "dropout_add: x and y must both be PackedSequences or neither, "
            f"got {type(x).__name__} and {type(y).__name__}."
        )
    check_same_packing("dropout_add", "y", y, "x", x)
    return PackedSequence(_on_items(x.data, y.data, p, training, mode), *x[1:])


def _on_items(x: Any, y: Any, p: float, training: bool, mode: Mode) -> Any:
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.dim() != y.dim():
        raise ValueError(
            "dropout_add: the values of x and y must have the same number of dimensions, "
            f"got shapes {list(x.shape)} and {list(y.shape)}."
        )
    return dropout_add(x, y, p, training, mode)


def _check_broadcast(x: Tensor, y: Tensor) -> None:
    for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False):
        if a != b and a != 1 and b != 1:
            raise ValueError(
                f"dropout_add: x of shape {list(x.shape)} and y of shape {list(y.shape)} "
                "do not broadcast."
            )


class _Call(NamedTuple):
    x: Tensor
    y: Tensor | None  # like `x`, or None for zeros
    seed: Tensor  # int64, of no dimensions
    p: float
    scale: float  # of what is kept


def _save(call: _Call, result: Tensor) -> tuple[_Call, tuple[()]]:
    return call._replace(x=None, y=None), ()  # type: ignore[arg-type]


def _backward(given: BackwardPass) -> _Call:
    call, grad = given.call._replace(x=given.grads), given.grads
    if not given.wanted.x:
        return given.wanted._replace(y=grad)
    kernel_can = route_for(grad) != "reference" and not is_batched(grad)
    x_grad = _dropout_add(call) if kernel_can else _reference.dropout_add(*call)
    return given.wanted._replace(x=x_grad, y=grad)


def _empty(call: _Call) -> Tensor:
    return torch.empty_like(call.x, memory_format=torch.contiguous_format)


def _refuse_onnx(call: _Call) -> None:
    refuse("padless", "dropout in training", "Call model.eval(), or pass training=False.")


@define_op("dropout_add", fake=_empty, save=_save, backward=_backward, onnx=_refuse_onnx)
def _dropout_add(call: _Call) -> Tensor:
    x, y, seed, p, scale = call
    out, y = _empty(call), None if y is None else y.contiguous()
    kernels(__name__, route_for(x)).dropout_add(x.contiguous(), y, out, seed, p, scale)
    return out

"""The seeds of the kernels that draw their own random numbers."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless import _torch


def draw_seed(like: Tensor) -> Tensor:
    """An int64 from torch's default generator on `like`'s device.

    As a tensor, it is new on each replay of a CUDA graph and each call of compiled code.
    """
    if backward_draws_again():  # only within a checkpoint does it get the same number
        return checkpoint(_draw_opaquely, like.new_empty(0).detach(), use_reentrant=False)
    return _draw(like)


def backward_draws_again() -> bool:
    """Whether this call is being compiled to save nothing, random numbers included."""
    return torch.compiler.is_dynamo_compiling() and _torch.compiler_saves_nothing()


def _draw(like: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (), device=like.device)


# Inductor replaces `randint` with a draw of its own, which it does not replay.
_draw_opaquely = torch.library.custom_op(
    "padless::draw_seed", _draw, mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
_draw_opaquely.register_fake(lambda like: like.new_empty((), dtype=torch.int64))

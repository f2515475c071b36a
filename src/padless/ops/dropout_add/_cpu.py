import torch
from torch import Tensor

from padless._backend import native
from padless._core.philox import cutoff


def dropout_add(
    x: Tensor, y: Tensor | None, out: Tensor, seed: Tensor, p: float, scale: float
) -> None:
    key = int(seed)
    native().dropout_add(x, y, out, key, cutoff(key, p), scale, torch.get_num_threads())

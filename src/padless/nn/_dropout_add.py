from torch import nn

from padless.ops.dropout_add import Batch, Mode, check_options, dropout_add


class DropoutAdd(nn.Module):
    """`padless.dropout_add` as a module: `forward(x, y)` is `dropout(x) + y`.

    Example:
        >>> import torch
        >>> DropoutAdd(0.5).eval()(torch.ones(2), torch.ones(2)).tolist()
        [2.0, 2.0]
    """

    def __init__(self, p: float = 0.5, mode: Mode = "upscale_in_train") -> None:
        super().__init__()
        check_options("DropoutAdd", p, mode)
        self.p = p
        self.mode = mode

    def forward(self, x: Batch, y: Batch) -> Batch:
        return dropout_add(x, y, self.p, self.training, self.mode)

    def extra_repr(self) -> str:
        return f"p={self.p}, mode={self.mode!r}"

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from padless._core.checks import check_number
from padless.ops.pool import pool
from padless.ops.tables import Mode, mode_number
from padless.ragged import Ragged


class Pool(nn.Module):
    """`padless.pool` as a module.

    Example:
        >>> Pool("last")(Ragged.from_list([[1.0, 2.0], [3.0]])).tolist()
        [2.0, 3.0]
    """

    def __init__(self, mode: Mode, *, empty: float = 0.0) -> None:
        super().__init__()
        mode_number("Pool", mode)
        check_number("Pool", "empty", empty)
        self.mode = mode
        self.empty = empty

    def forward(
        self, x: Ragged | PackedSequence, weights: Ragged | PackedSequence | Tensor | None = None
    ) -> Any:
        return pool(x, self.mode, empty=self.empty, weights=weights)

    def extra_repr(self) -> str:
        return f"{self.mode!r}" + (f", empty={self.empty}" if self.empty else "")

"""LSTMCell and GRUCell: one step of the same kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from padless.nn._recurrent import Device
from padless.nn._recurrent_checks import (
    check_companion,
    check_input,
    check_lstm_options,
    only_torch_can,
    read_state,
    torch_is_faster,
    warn_unfused,
)
from padless.nn._serving import serve_cell
from padless.ops._checks import check_floats
from padless.ops.recurrent import run_layer
from padless.ops.recurrent._layer import GATES, Cell, Layer


class _Cell(nn.RNNCellBase):
    # On the class, so that a torch module which `accelerate` has turned into one of ours has them.
    peephole = False
    cell_clip: float | None = None
    forget_bias = 0.0
    reset_after = True

    def extra_repr(self) -> str:
        options = ("peephole", "cell_clip", "forget_bias", "reset_after")
        changed = [name for name in options if getattr(self, name) != getattr(_Cell, name)]
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)}" for name in changed)

    def _step(self, op: str, cell: Cell, x: Tensor, hx: Any) -> tuple[Tensor, Any]:
        if (served := serve_cell(self, cell, x, hx)) is not None:
            return served
        plain = self.reset_after and not (self.peephole or self.cell_clip or self.forget_bias)
        if plain and (only_torch_can(x) or 0 in (self.input_size, self.hidden_size)):
            return self._torch_step(cell, x, hx)

        if check_floats(op, "input", x).dim() not in (1, 2):
            raise ValueError(f"{op}: input must have 1 or 2 dimensions, got shape {list(x.shape)}.")
        check_input(op, x, self.input_size)
        hidden, rows = self.hidden_size, GATES[cell] * self.hidden_size
        state = (*x.shape[:-1], hidden)
        h0, c0 = read_state(op, hx, [state, state] if cell == "lstm" else [state], x)
        shapes: dict[str, tuple[int, ...]]
        shapes = {"weight_ih": (rows, self.input_size), "weight_hh": (rows, hidden)}
        if self.bias:
            shapes["bias_ih"] = shapes["bias_hh"] = (rows,)
        if self.peephole:
            shapes["weight_peephole"] = (3, hidden)
        weights = [check_companion(op, n, getattr(self, n), s, x) for n, s in shapes.items()]

        batch = x.shape[0] if x.dim() == 2 else 1
        if x.dtype == torch.float64:
            warn_unfused(op, "float64")
        if plain and (x.dtype == torch.float64 or torch_is_faster(op, x, batch)):
            return self._torch_step(cell, x, hx)

        x = x.view(1, batch, self.input_size)
        h0, c0 = (None if s is None else s.view(1, batch, hidden) for s in (h0, c0))
        options = (1, float(self.cell_clip or 0), float(self.forget_bias))
        layer = Layer(x, weights, h0, c0, None, None, None, "time_major", batch, 1, cell, *options)
        _, h, c, _, _ = run_layer(layer)
        # Copies, because truncated backpropagation calls `detach_`, which a view refuses.
        return torch.view_copy(h, state), None if c is None else torch.view_copy(c, state)

    def _torch_step(self, cell: Cell, x: Tensor, hx: Any) -> tuple[Tensor, Any]:
        if cell == "lstm":
            return nn.LSTMCell.forward(self, x, hx)  # type: ignore[arg-type]
        return nn.GRUCell.forward(self, x, hx), None  # type: ignore[arg-type]


class LSTMCell(_Cell):
    """`torch.nn.LSTMCell`, fused, with the options of `padless.nn.LSTM`.

    Peepholes are `weight_peephole`, `[3, hidden_size]`.

    Example:
        >>> h, c = LSTMCell(8, 16, forget_bias=1.0)(torch.randn(2, 8))
        >>> h.shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = False,
        cell_clip: float | None = None,
        forget_bias: float = 0.0,
    ) -> None:
        check_lstm_options("LSTMCell", cell_clip, forget_bias)
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)
        self.peephole = peephole
        self.cell_clip = cell_clip
        self.forget_bias = forget_bias
        if peephole:
            bound = hidden_size**-0.5  # as for every other weight
            weight = self.weight_hh.new_empty(3, hidden_size).uniform_(-bound, bound)
            self.weight_peephole = nn.Parameter(weight)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._step("LSTMCell", "lstm", input, hx)


class GRUCell(_Cell):
    """`torch.nn.GRUCell`, fused, with the `reset_after` option of `padless.nn.GRU`.

    Example:
        >>> GRUCell(8, 16)(torch.randn(8)).shape
        torch.Size([16])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)
        self.reset_after = reset_after

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        cell: Cell = "gru" if self.reset_after else "gru_reset_before"
        return self._step("GRUCell", cell, input, hx)[0]

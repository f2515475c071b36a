"""LSTMCell and GRUCell: one step of the same kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from padless._core.checks import check_floats
from padless._core.dtypes import autocasts
from padless.nn._recurrent_base import (
    Device,
    RecurrentModule,
    check_input,
    check_lstm_options,
    only_torch_can,
    read_state,
)
from padless.ops.recurrent import CELLS, Layer, Result, choose_route, run_layer, serve


class _Cell(RecurrentModule, nn.RNNCellBase):
    def _step(self, op: str, cell: str, x: Tensor, hx: Any) -> tuple[Tensor, Any]:
        shape = check_floats(op, "input", x).shape
        if len(shape) not in (1, 2):
            raise ValueError(f"{op}: input must have 1 or 2 dimensions, got shape {list(shape)}.")
        check_input(op, x, self.input_size)
        batch, hidden, has_c = (
            shape[0] if len(shape) == 2 else 1,
            self.hidden_size,
            CELLS[cell].has_c,
        )
        state, h0, c0 = (*shape[:-1], hidden), None, None
        if hx is not None:
            h0, c0 = read_state(op, hx, state, state if has_c else None, x)
        layer = Layer(
            cell,
            x.unsqueeze(0) if len(shape) == 2 else x.view(1, 1, -1),
            [self._weights("")],
            "time_major",
            batch,
            hidden,
            h0=h0,  # the CPU kernel needs no leading dimension
            c0=c0,
            cell_clip=float(self.cell_clip or 0),
            forget_bias=float(self.forget_bias),
        )
        route = choose_route(layer)
        if route == "cpu" and not torch.is_grad_enabled():
            h, c = x.new_empty(state), x.new_empty(state) if has_c else None
            # The one step's output is the final h.
            if serve(layer, (), route, into=Result(h, h, c)) is not None:
                return h, c

        self._check_weights(op, layer, layer.weights[0], "", self.input_size)
        plain = not (self.peephole or self.cell_clip or self.forget_bias or autocasts(x))
        if route == "torch" and plain and len(shape) == 2 and (kernels := CELLS[cell].torch):
            h0 = x.new_zeros(state) if h0 is None else h0
            hx = (h0, h0 if c0 is None else c0) if has_c else h0
            found = kernels.step(x, hx, *layer.weights[0][:4])
            return found if has_c else (found, None)

        h0, c0 = (None if s is None else s.view(1, batch, hidden) for s in (h0, c0))
        _, h, c, _, _ = run_layer(layer._replace(h0=h0, c0=c0), route)
        # Copies, because truncated backpropagation calls `detach_`, which a view refuses.
        return torch.view_copy(h, state), None if c is None else torch.view_copy(c, state)

    def _needs_torch(self, x: Any) -> bool:
        unusual = only_torch_can(x) or not (self.input_size and self.hidden_size)
        return unusual and not self._options()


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
            self._add_peephole("", self.weight_hh)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if self._needs_torch(input):
            return nn.LSTMCell.forward(self, input, hx)  # type: ignore[arg-type]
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
        if self._needs_torch(input):
            return nn.GRUCell.forward(self, input, hx)  # type: ignore[arg-type]
        cell = "gru" if self.reset_after else "gru_reset_before"
        return self._step("GRUCell", cell, input, hx)[0]

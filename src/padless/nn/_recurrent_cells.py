"""LSTMCell, GRUCell and RNNCell: one step of the same layers."""

from typing import Any

import torch
from torch import Tensor, nn

from padless import _torch
from padless._core.checks import check_choice, check_floats, check_same_device
from padless.nn._recurrent_base import (
    TORCH_REFUSALS,
    Device,
    RecurrentModule,
    check_input,
    check_lstm_options,
    read_state,
    unchecked_state,
    weight_reader,
)
from padless.ops.recurrent import CELLS, Layer, Result, Weights, choose_shortcut, run_layer, serve


class _Cell(RecurrentModule, nn.RNNCellBase):
    def _step(self, op: str, cell: str, theirs: Any, x: Any, hx: Any) -> Any:
        """`forward`. `theirs` is torch's class of this cell."""
        route = choose_shortcut(cell, x, 0, True) if isinstance(x, Tensor) else None
        if self._has_unusual_weights() or not (self.input_size and self.hidden_size):
            route = "torch"
        if route == "cpu" and (found := self._serve(cell, x, hx)) is not None:
            return found
        if route == "torch" and not self._has_options():
            try:
                return theirs.forward(self, x, hx)
            except TORCH_REFUSALS:
                pass  # the long way explains what it does not take

        shape = check_floats(op, "input", x).shape
        if len(shape) not in (1, 2):
            raise ValueError(f"{op}: input must have 1 or 2 dimensions, got shape {list(shape)}.")
        check_input(op, x, self.input_size)
        batch, hidden = shape[0] if len(shape) == 2 else 1, self.hidden_size
        state, h0, c0 = (*shape[:-1], hidden), None, None
        if hx is not None:
            given = read_state(op, hx, state, state if CELLS[cell].has_c else None, x)
            h0, c0 = (None if each is None else each.view(1, batch, hidden) for each in given)
        layer = self._layer(cell, x.view(1, batch, shape[-1]), batch, self._weights(""), h0, c0)
        self._check_weights(op, layer, layer.weights[0], "", self.input_size)
        _, h, c, _, _ = run_layer(layer)
        # Copies, because truncated backpropagation calls `detach_`, which a view refuses.
        h = torch.view_copy(h, state)
        return h if c is None else (h, torch.view_copy(c, state))

    def _serve(self, cell: str, x: Tensor, hx: Any) -> Any:
        shape, has_c = x.shape, CELLS[cell].has_c
        if len(shape) != 2 or shape[1] != self.input_size:
            return None
        batch, hidden = shape[0], self.hidden_size
        # The kernel counts a state's elements, so needs no dimension for the direction.
        if (state := unchecked_state(hx, has_c, (batch, hidden))) is None:
            return None
        try:
            weights = weight_reader("", self.bias, self.peephole)(_torch.own_parameters(self))
        except KeyError:
            return None
        layer = self._layer(cell, x[None], batch, weights, *state)
        h, c = x.new_empty(batch, hidden), x.new_empty(batch, hidden) if has_c else None
        # The one step's output is the final h.
        if serve(layer, (), Result(h, h, c)) is None:
            return None
        return (h, c) if has_c else h

    def _layer(self, cell: str, x: Tensor, batch: int, w: Weights, h0: Any, c0: Any) -> Layer:
        clip, forget = float(self.cell_clip or 0), float(self.forget_bias)
        return Layer(
            cell,
            x,
            [w],
            "time_major",
            batch,
            self.hidden_size,
            h0=h0,
            c0=c0,
            cell_clip=clip,
            forget_bias=forget,
        )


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
        return self._step("LSTMCell", "lstm", nn.LSTMCell, input, hx)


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
        cell = "gru" if self.reset_after else "gru_reset_before"
        return self._step("GRUCell", cell, nn.GRUCell, input, hx)


class RNNCell(_Cell):
    """`torch.nn.RNNCell`. One step has nothing to fuse, but `padless.scan` fuses a loop of them.

    Example:
        >>> RNNCell(8, 16, nonlinearity="relu")(torch.randn(2, 8)).shape
        torch.Size([2, 16])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("RNNCell", "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        for name, weight in _torch.own_parameters(self).items():
            # torch would multiply by a meta weight, and return uninitialized memory.
            if isinstance(weight, Tensor) and (weight.is_meta or weight.is_sparse):
                x, w = (
                    check_floats("RNNCell", "input", input),
                    check_floats("RNNCell", name, weight),
                )
                check_same_device("RNNCell", name, w, "input", x)
        try:
            return nn.RNNCell.forward(self, input, hx)  # type: ignore[arg-type]
        except TORCH_REFUSALS:
            check_choice("RNNCell", "nonlinearity", self.nonlinearity, ("tanh", "relu"))
        return self._step("RNNCell", f"rnn_{self.nonlinearity}", nn.RNNCell, input, hx)

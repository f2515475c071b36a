"""LSTMCell, GRUCell and RNNCell: one step of the same layers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from padless import _torch
from padless._core.checks import check_choice, check_floats
from padless._core.dtypes import autocasts, result_dtype
from padless._core.route import route_for, tracing
from padless.nn._module import TORCH_REFUSALS
from padless.nn._recurrent_base import (
    Device,
    RecurrentModule,
    check_input,
    check_lstm_options,
    contiguous_input,
    read_state,
    unchecked_state,
    weight_reader,
)
from padless.ops.recurrent import CELLS, Layer, Result, Weights, choose_shortcut, run_layer, serve

_TORCH_STEPS: dict[str, Any] = {
    "lstm": torch.lstm_cell,
    "gru": torch.gru_cell,
    "rnn_tanh": torch.rnn_tanh_cell,
    "rnn_relu": torch.rnn_relu_cell,
}
_has_bfloat16_products = functools.cache(_torch.has_bfloat16_products)
_RNN_CELLS = {"tanh": "rnn_tanh", "relu": "rnn_relu"}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# In training the kernels' autograd node is Python, and one step gives their products no lead. They
# win it back on the gates, from this many rows and units. torch's 16-bit products are many times
# slower on a CPU that has no instructions for them, so there this many multiplications are enough.
_FEWEST_ROWS, _FEWEST_UNITS, _FEWEST_MULTIPLIES = 128, 2**14, 2**18


class _Cell(RecurrentModule, nn.RNNCellBase):
    def _step(self, op: str, cell: str, theirs: Any, x: Any, hx: Any) -> Any:
        """`forward`. `theirs` is torch's class of this cell."""
        found = None
        if not (self.input_size and self.hidden_size):
            found = self._by_torch(cell, theirs, x, hx)
        elif type(x) is Tensor and not tracing() and route_for(x) == "cpu":
            found = self._on_cpu(cell, theirs, x, hx)
        elif self._has_unusual_weights() or (
            isinstance(x, Tensor) and choose_shortcut(cell, x, 0, True) == "torch"
        ):
            found = self._by_torch(cell, theirs, x, hx)
        return self._run(op, cell, x, hx) if found is None else found

    def _on_cpu(self, cell: str, theirs: Any, x: Tensor, hx: Any) -> Any:
        """The step without the op, whose Python outweighs a small one. None if the op is to run."""
        mixed = _torch.any_autocast() and autocasts(x) and x.dtype in _FLOATS
        dtype = result_dtype(x) if mixed else x.dtype
        if (mixed or dtype is torch.float32) and not torch.is_grad_enabled():
            if self._has_unusual_weights():
                return self._by_torch(cell, theirs, x, hx)
            if _torch.observed():
                return None
            if mixed:
                return _to(self._serve(cell, x.float(), _to(hx, torch.float32)), dtype)
            return self._serve(cell, x, hx)
        rows, hidden = x.numel() // self.input_size, self.hidden_size
        if dtype is torch.float32 or (dtype is torch.bfloat16 and _has_bfloat16_products()):
            repays = rows >= _FEWEST_ROWS and rows * hidden >= _FEWEST_UNITS
        else:
            multiplies = rows * CELLS[cell].gates * hidden * (self.input_size + hidden)
            repays = multiplies >= _FEWEST_MULTIPLIES and dtype in _FLOATS and (mixed or rows >= 8)
        if x.layout is not torch.strided or (repays and not self._has_unusual_weights()):
            return None
        # Under autocast torch's results have the dtype of the state that it is given.
        found = self._by_torch(cell, theirs, x, hx, dtype)
        return _to(found, dtype) if mixed else found

    def _by_torch(self, cell: str, theirs: Any, x: Any, hx: Any, dtype: Any = None) -> Any:
        """torch's step, or None for a call that it cannot take, or cannot be trusted with."""
        if self._has_options():
            return None
        own, hidden, kind = _torch.own_parameters(self), self.hidden_size, CELLS[cell]
        try:
            weights = own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]
        except KeyError:
            weights = self._weights("")[:4]
        try:
            if not torch.compiler.is_compiling() and _torch.jit_tracing():
                return theirs.forward(self, x, hx)
            if not _fit(weights, kind.gates * hidden, self.input_size, hidden):
                return None
            if type(x) is not Tensor:
                return theirs.forward(self, x, hx)
            # torch's own forward would spend as long again on finding the weights.
            if unbatched := x.ndim == 1:
                x, hx = x.unsqueeze(0), hx if hx is None else _each(Tensor.unsqueeze, hx)
            if hx is None:
                zeros = torch.zeros(x.shape[0], hidden, dtype=dtype or x.dtype, device=x.device)
                hx = (zeros, zeros) if kind.has_c else zeros
            elif not (_suits(hx[0], x) and _suits(hx[1], x) if kind.has_c else _suits(hx, x)):
                return None
            found = _TORCH_STEPS[cell](x, hx, *weights) if x.ndim == 2 else None
            return _each(Tensor.squeeze, found) if unbatched else found
        except TORCH_REFUSALS:
            return None

    def _run(self, op: str, cell: str, x: Any, hx: Any) -> Any:
        """The way that takes every call, or says what is wrong with it."""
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
        for name, weight in _torch.own_parameters(self).items():
            if weight is not None and weight.is_sparse:
                check_floats(op, name, weight)
        _, h, c, _, _ = run_layer(layer)
        # Copies, because truncated backpropagation calls `detach_`, which a view refuses.
        h = torch.view_copy(h, state)
        return h if c is None else (h, torch.view_copy(c, state))

    def _serve(self, cell: str, x: Any, hx: Any) -> Any:
        shape, has_c = x.shape, CELLS[cell].has_c
        if len(shape) not in (1, 2) or shape[-1] != self.input_size:
            return None
        batch, hidden = shape[0] if len(shape) == 2 else 1, self.hidden_size
        sizes = (batch, hidden) if len(shape) == 2 else (hidden,)
        # The kernel counts a state's elements, so needs no dimension for the direction.
        if (state := unchecked_state(hx, has_c, sizes)) is None:
            return None
        try:
            weights = weight_reader("", self.bias, self.peephole)(_torch.own_parameters(self))
        except KeyError:
            return None
        if (x := contiguous_input(x)) is None:
            return None
        layer = self._layer(cell, x.view(1, batch, shape[-1]), batch, weights, *state)
        h, c = x.new_empty(*sizes), x.new_empty(*sizes) if has_c else None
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


def _fit(weights: Any, rows: int, inputs: int, hidden: int) -> bool:
    """torch reads past its list of gates if a weight has too few rows, broadcasts a short bias, and
    takes uninitialized memory for the product with a meta weight.
    """
    w_ih, w_hh, b_ih, b_hh = weights
    if w_ih.shape != (rows, inputs) or w_hh.shape != (rows, hidden) or w_ih.is_meta or w_hh.is_meta:
        return False
    if b_ih is None and b_hh is None:
        return True
    return b_ih.shape == b_hh.shape == (rows,) and not (b_ih.is_meta or b_hh.is_meta)


def _suits(state: Tensor, x: Tensor) -> bool:
    """torch checks a state's sizes, but would promote its dtype, or take a sparse one."""
    if state.ndim != 2 or state.is_sparse:
        return False
    return state.dtype is x.dtype or (state.dtype in _FLOATS and autocasts(x))


def _each(change: Any, state: Any) -> Any:
    """`change(tensor, 0)` of a tensor, or of each of a pair."""
    return change(state, 0) if isinstance(state, Tensor) else tuple(change(s, 0) for s in state)


def _to(state: Any, dtype: torch.dtype) -> Any:
    """A tensor or a pair of them in `dtype`. Anything else is left for a check to find."""
    if type(state) is tuple and len(state) == 2:
        return _to(state[0], dtype), _to(state[1], dtype)
    converts = type(state) is Tensor and state.dtype is not dtype and state.dtype in _FLOATS
    return state.to(dtype=dtype) if converts else state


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
        check_choice("RNNCell", "nonlinearity", nonlinearity, _RNN_CELLS)
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if (cell := _RNN_CELLS.get(self.nonlinearity)) is None:
            check_choice("RNNCell", "nonlinearity", self.nonlinearity, _RNN_CELLS)
        found = self._by_torch(cell, nn.RNNCell, input, hx)  # type: ignore[arg-type]
        return self._run("RNNCell", cell, input, hx) if found is None else found  # type: ignore[arg-type]

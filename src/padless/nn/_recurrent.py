"""LSTM, GRU and RNN."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from padless import _torch
from padless._core.checks import Integers, check_choice, check_probability
from padless._core.dtypes import autocasts, result_dtype
from padless._core.route import tracing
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
    weight_shapes,
)
from padless.nn._sequence_input import like_input, read_input, read_resets
from padless.ops.recurrent import (
    CELLS,
    KEEP_NOTHING,
    KEEP_STATES,
    Layer,
    Result,
    choose_shortcut,
    run_stack,
    scan_is_faster,
    serve,
    triton_is_faster,
    writable,
)
from padless.ops.segments import Layout, check_batch_sizes
from padless.ragged import Ragged

Sequences = Ragged | PackedSequence | Tensor


# torch.compile refuses any subclass of nn.LSTM or nn.GRU, so these derive from their base.
class _Recurrent(RecurrentModule, nn.RNNBase):
    def _shortcut(self, cell: str, theirs: Any, input: Any, hx: Any) -> tuple[Any, Any] | None:
        """`forward` for a call that needs no op. `theirs` is torch's class of this layer."""
        kind = type(input)
        x = input._values if kind is Ragged else input.data if kind is PackedSequence else input
        if not isinstance(x, Tensor):
            return None
        route = choose_shortcut(cell, x, self.proj_size, x is input)
        if x.is_cuda and type(x) is Tensor and autocasts(x) and not _torch.jit_tracing():
            # torch's layer runs cuDNN in float16, whichever dtype autocast has been given.
            route = route if result_dtype(x) == torch.float16 else None
        if self._has_unusual_weights():
            route = "torch"
        elif route and kind is Tensor and x.ndim == 2 and x.is_cpu and not tracing():
            return self._as_batch_of_one(cell, theirs, x, hx)
        elif route == "cpu" and kind is not PackedSequence:
            return self._serve(cell, x, input if kind is Ragged else None, hx)
        elif route == "torch" or (route == "cpu" and not CELLS[cell].has_kernel):
            route = None if kind is Ragged or self._beats_torch(cell, input, x) else "torch"
        if route != "torch" or kind is Ragged or self._has_options():
            return None
        if kind is Tensor and (found := self._by_torch_kernel(cell, x, hx)) is not None:
            return found
        # In evaluation mode torch's layer would run cuDNN without a backward pass.
        usable = self.training or not (x.is_cuda and torch.is_grad_enabled())
        return self._by_torch(theirs, input, hx) if usable and self._weights_fit(cell) else None

    def _as_batch_of_one(self, cell: str, theirs: Any, x: Tensor, hx: Any) -> Any:
        axis, has_c = int(not self.batch_first), CELLS[cell].has_c
        try:
            if hx is not None:
                if has_c and type(hx) not in (tuple, list):
                    return None
                hx = tuple(each.unsqueeze(1) for each in hx) if has_c else hx.unsqueeze(1)
            found = self._shortcut(cell, theirs, x.unsqueeze(axis), hx)
        except TORCH_REFUSALS:
            return None
        if found is None:
            return None
        output, state = found
        state = (state[0].squeeze(1), state[1].squeeze(1)) if has_c else state.squeeze(1)
        return output.squeeze(axis), state

    def _by_torch_kernel(self, cell: str, x: Tensor, hx: Any) -> tuple[Any, Any] | None:
        """The usual call on a CPU, without the Python of torch's layer, which repeats ours."""
        if not x.is_cpu or self.proj_size or tracing():
            return None
        shape, layers, hidden = x.shape, self.num_layers, self.hidden_size
        if len(shape) != 3 or shape[2] != self.input_size:
            return None
        own, weights, both = _torch.own_parameters(self), [], bool(self.bidirectional)
        for name, expected in _shapes(cell, self.input_size, hidden, 0, layers, 1 + both):
            weight = own.get(name)
            if type(weight) is nn.Parameter and weight.shape == expected and weight.is_cpu:
                weights.append(weight)
            elif self.bias or len(expected) == 2:
                return None
        has_c, sizes = CELLS[cell].has_c, (layers * (1 + both), shape[not self.batch_first], hidden)
        if hx is None:
            zeros = torch.zeros(*sizes, dtype=x.dtype, device=x.device)
            hx = (zeros, zeros) if has_c else zeros
        elif unchecked_state(hx, has_c, sizes) is None:
            return None
        if x.dtype is not weights[0].dtype and not _torch.any_autocast():
            return None
        options = self.bias, layers, self.dropout, self.training, both, self.batch_first
        kernels: Any = CELLS[cell].torch
        try:
            output, *state = kernels.layer(x, hx, weights, *options)
        except TORCH_REFUSALS:
            return None
        # torch's own loop stacks its steps into an output that its backward pass does not read.
        return writable(output) if kernels.onednn else output, tuple(state) if has_c else state[0]

    def _weights_fit(self, cell: str) -> bool:
        """oneDNN does not check their shapes, and reads past the end of one that is too small."""
        if torch.compiler.is_compiling():
            return True
        own, directions = _torch.own_parameters(self), 2 if self.bidirectional else 1
        sizes = self.input_size, self.hidden_size, self.proj_size, self.num_layers, directions
        for name, shape in _shapes(cell, *sizes):
            if (weight := own.get(name)) is not None and getattr(weight, "shape", 0) != shape:
                return False
        return True

    def _beats_torch(self, cell: str, input: Any, x: Tensor) -> bool:
        if tracing():
            return False
        if x is input:
            steps = x.shape[self.batch_first and x.dim() == 3] if x.dim() else 0
        else:
            steps = len(sizes) if getattr(sizes := input.batch_sizes, "ndim", 0) else 0
        batch = x.shape[:-1].numel() // max(steps, 1)
        sizes = self.proj_size, self.hidden_size, batch, steps
        return scan_is_faster(cell, x, *sizes) or triton_is_faster(cell, x, *sizes)

    @property
    def _public_name(self) -> str:
        return self.mode.partition("_")[0]

    def _by_torch(self, theirs: Any, input: Any, hx: Any) -> tuple[Any, Any] | None:
        if _torch.jit_tracing():
            return theirs.forward(self, input, hx)
        if packed := type(input) is PackedSequence:
            x, sizes, _, batch = read_input(self._public_name, input, None, False)
            check_batch_sizes(self._public_name, sizes, batch, x.shape[0])  # type: ignore[arg-type]
        try:
            output, state = theirs.forward(self, input, hx)
        except TORCH_REFUSALS:
            return None  # the long way takes more input, and explains what it does not take
        return output if packed else writable(output), state

    def _serve(self, cell: str, x: Any, rows: Ragged | None, hx: Any) -> tuple[Any, Any] | None:
        shape, layers, hidden = x.shape, self.num_layers, self.hidden_size
        if len(shape) != (3 if rows is None else 2) or shape[-1] != self.input_size:
            return None
        if self.training and (self.recurrent_dropout or (self.dropout and layers > 1)):
            return None
        if (x := contiguous_input(x)) is None:
            return None
        layout: Layout
        if rows is not None:
            layout, batch, index = "ragged", rows._offsets.shape[0] - 1, rows._offsets
        elif self.batch_first:
            layout, batch, index = "batch_first", shape[0], None
        else:
            layout, batch, index = "time_major", shape[1], None
        directions, has_c = 2 if self.bidirectional else 1, CELLS[cell].has_c
        if (state := unchecked_state(hx, has_c, (layers * directions, batch, hidden))) is None:
            return None
        own, stack = _torch.own_parameters(self), []
        try:
            for readers in _readers(layers, directions, self.bias, self.peephole):
                stack.append([read(own) for read in readers])
        except KeyError:
            return None
        h0, c0 = state
        clip, forget = self.cell_clip or 0.0, self.forget_bias
        layer = Layer(
            cell,
            x,
            stack[0],
            layout,
            batch,
            hidden,
            index,
            h0,
            c0,
            cell_clip=clip,
            forget_bias=forget,
        )
        if (result := serve(layer, stack[1:])) is None:
            return None
        output, h, c, _, _ = result
        if rows is not None:
            output = Ragged._trusted(output, rows._offsets, rows._known_longest)  # type: ignore[assignment]
        return output, (h, c) if has_c else h

    def _run(
        self, cell: str, input: Any, hx: Any, lengths: Integers | None, resets: Any, keep: int
    ) -> tuple[Any, Tensor, Any, Any]:
        """The output, the final h and c, and the last layer's cells if `keep` asks for them."""
        op = self._public_name
        x, index, layout, batch = read_input(op, input, lengths, self.batch_first)
        check_input(op, x, self.input_size)
        if resets is not None:
            resets = read_resets(op, resets, input, x)
        unbatched = layout == "time_major" and input.dim() == 2
        order = input.sorted_indices if layout == "packed" else None
        h0 = c0 = None
        if hx is not None:
            h0, c0 = self._read_state(cell, hx, x, None if unbatched else batch)
            if order is not None:
                h0, c0 = (None if s is None else s.index_select(1, order) for s in (h0, c0))

        layer = Layer(
            cell,
            x,
            [],
            layout,
            batch,
            self.hidden_size,
            index=index,
            h0=h0,
            c0=c0,
            resets=resets,
            cell_clip=float(self.cell_clip or 0),
            forget_bias=float(self.forget_bias),
            proj_size=self.proj_size,
            keep=keep,
        )
        output, h, c, cells, _ = self._run_stack(layer)

        if unbatched:
            h, c = h.squeeze(1), None if c is None else c.squeeze(1)
        elif order is not None:
            rank = input.unsorted_indices
            h, c = h.index_select(1, rank), None if c is None else c.index_select(1, rank)
        return like_input(input, output), h, c, None if cells is None else like_input(input, cells)

    def _run_stack(self, layer: Layer) -> Result:
        """`layer` is the first, with its input checked and an empty list for its weights."""
        op, directions = self._public_name, 2 if self.bidirectional else 1
        projected, suffixes = self.proj_size > 0, layer_suffixes(self.num_layers, directions)
        weights, *deeper = [[self._weights(name, projected) for name in each] for each in suffixes]
        layer.weights.extend(weights)
        inputs = self.input_size
        for of_layer, names in zip([weights, *deeper], suffixes, strict=True):
            for each, suffix in zip(of_layer, names, strict=True):
                self._check_weights(op, layer, each, suffix, inputs)
            inputs = directions * (self.proj_size or self.hidden_size)
        dropouts = (self.dropout, self.recurrent_dropout) if self.training else (0.0, 0.0)
        return run_stack(layer, deeper, *dropouts)

    def _with_one_state(
        self, cell: str, theirs: Any, input: Any, hx: Any, lengths: Integers | None, resets: Any
    ) -> tuple[Any, Tensor]:
        plain = lengths is None and resets is None
        if plain and (found := self._shortcut(cell, theirs, input, hx)) is not None:
            return found
        return self._run(cell, input, hx, lengths, resets, KEEP_NOTHING)[:2]

    def _read_state(self, cell: str, hx: Any, x: Tensor, batch: int | None) -> tuple[Any, Any]:
        """`batch` is None for one sequence with no batch dimension."""
        count, hidden = self.num_layers * (2 if self.bidirectional else 1), self.hidden_size
        outer = (count,) if batch is None else (count, batch)
        c_shape = (*outer, hidden) if CELLS[cell].has_c else None
        h0, c0 = read_state(self._public_name, hx, (*outer, self.proj_size or hidden), c_shape, x)
        if batch is None:
            return h0.unsqueeze(1), None if c0 is None else c0.unsqueeze(1)
        return h0, c0


class LSTM(_Recurrent):
    """`torch.nn.LSTM`, fused, over sequences of any lengths. State dicts load both ways.

    Args:
        peephole: Let the i, f and o gates see the cell, through `weight_peephole_l0` of shape
            `[3, hidden_size]` (and so on for each layer and direction).
        cell_clip: Clamp the cell to `[-cell_clip, cell_clip]` at each step.
        forget_bias: Added to the forget gate at run time; it is not stored in the biases.
        recurrent_dropout: In training, dropout on the state that enters the recurrent product,
            with one mask for the whole of a sequence.

    The other arguments are torch's.

    Example:
        >>> batch = Ragged.from_lengths(torch.randn(5, 8), [3, 0, 2])
        >>> output, (h, c) = LSTM(8, 16)(batch)
        >>> output.values.shape, h.shape
        (torch.Size([5, 16]), torch.Size([1, 3, 16]))
    """

    # The base class's take a state of one tensor.
    get_expected_cell_size: Any = nn.LSTM.get_expected_cell_size
    check_forward_args: Any = nn.LSTM.check_forward_args
    permute_hidden: Any = nn.LSTM.permute_hidden

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = False,
        cell_clip: float | None = None,
        forget_bias: float = 0.0,
        recurrent_dropout: float = 0.0,
    ) -> None:
        check_lstm_options("LSTM", cell_clip, forget_bias)
        check_probability("LSTM", "recurrent_dropout", recurrent_dropout)
        shared = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__("LSTM", *shared, proj_size, device, dtype)
        self.peephole = peephole
        self.cell_clip = cell_clip
        self.forget_bias = forget_bias
        self.recurrent_dropout = recurrent_dropout
        for each in layer_suffixes(num_layers if peephole else 0, 2 if bidirectional else 1):
            for suffix in each:
                self._add_peephole(suffix, self.weight_hh_l0)  # type: ignore[arg-type]

    def forward(
        self,
        input: Sequences,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Integers | None = None,
        resets: Sequences | None = None,
        return_cells: bool = False,
    ) -> tuple[Any, ...]:
        """Run over a batch of sequences.

        Args:
            input: A Ragged, a PackedSequence, or a tensor as torch takes it.
            hx: The initial `(h, c)`, each `[layers * directions, B, hidden_size]`; zeros if None.
            lengths: For a padded tensor, the length of each sequence. The padding is never read,
                and is zero in the output.
            resets: A boolean for each step, laid out like `input` without its last dimension. The
                state is zeroed before each step that is flagged, and the reverse direction is cut
                at the same place.
            return_cells: Also return the last layer's cell at every step, laid out like the output.

        Returns:
            `output, (h, c)`, and `cells` if asked. The output is the same kind of batch as `input`.
            The final state of an empty sequence is its initial one.
        """
        plain = lengths is None and resets is None and not return_cells
        if plain and (found := self._shortcut("lstm", nn.LSTM, input, hx)) is not None:
            return found
        keep = KEEP_STATES if return_cells else KEEP_NOTHING
        output, h, c, cells = self._run("lstm", input, hx, lengths, resets, keep)
        return (output, (h, c), cells) if return_cells else (output, (h, c))


class GRU(_Recurrent):
    """`torch.nn.GRU`, fused, over sequences of any lengths. State dicts load both ways.

    Args:
        reset_after: Whether the reset gate scales the recurrent product, as in torch. If False it
            scales the state first: `n = tanh(W_in x + b_in + W_hn (r * h) + b_hn)`.
        recurrent_dropout: In training, dropout on the state that enters the recurrent products,
            with one mask for the whole of a sequence.

    The other arguments are torch's.

    Example:
        >>> output, h = GRU(8, 16, batch_first=True)(torch.randn(2, 3, 8), lengths=[3, 1])
        >>> output[1, 1:].abs().sum().item(), torch.equal(h[0, 1], output[1, 0])
        (0.0, True)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
        recurrent_dropout: float = 0.0,
    ) -> None:
        check_probability("GRU", "recurrent_dropout", recurrent_dropout)
        shared = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__("GRU", *shared, 0, device, dtype)
        self.reset_after = reset_after
        self.recurrent_dropout = recurrent_dropout

    def forward(
        self,
        input: Sequences,
        hx: Tensor | None = None,
        *,
        lengths: Integers | None = None,
        resets: Sequences | None = None,
    ) -> tuple[Any, Tensor]:
        """Return `output, h`. The arguments are those of `LSTM.forward`, with `hx` one tensor."""
        cell = "gru" if self.reset_after else "gru_reset_before"
        return self._with_one_state(cell, nn.GRU, input, hx, lengths, resets)


class RNN(_Recurrent):
    """`torch.nn.RNN` over sequences of any lengths, fused on the CPU. State dicts load both ways.

    Args:
        recurrent_dropout: In training, dropout on the state that enters the recurrent product,
            with one mask for the whole of a sequence.

    The other arguments are torch's.

    Example:
        >>> output, h = RNN(8, 16)(Ragged.from_lengths(torch.randn(5, 8), [3, 0, 2]))
        >>> output.values.shape, h.shape
        (torch.Size([5, 16]), torch.Size([1, 3, 16]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recurrent_dropout: float = 0.0,
    ) -> None:
        check_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        check_probability("RNN", "recurrent_dropout", recurrent_dropout)
        shared = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(f"RNN_{nonlinearity.upper()}", *shared, 0, device, dtype)
        self.nonlinearity = nonlinearity
        self.recurrent_dropout = recurrent_dropout

    def forward(
        self,
        input: Sequences,
        hx: Tensor | None = None,
        *,
        lengths: Integers | None = None,
        resets: Sequences | None = None,
    ) -> tuple[Any, Tensor]:
        """Return `output, h`. The arguments are those of `LSTM.forward`, with `hx` one tensor."""
        return self._with_one_state(self.mode.lower(), nn.RNN, input, hx, lengths, resets)


def layer_suffixes(layers: int, directions: int) -> list[list[str]]:
    """How the names of each layer's weights end, in each direction."""
    return [[f"_l{depth}", f"_l{depth}_reverse"][:directions] for depth in range(layers)]


@functools.cache
def _shapes(
    cell: str, inputs: int, hidden: int, proj_size: int, layers: int, directions: int
) -> list[tuple[str, tuple[int, ...]]]:
    found = []
    for suffixes in layer_suffixes(layers, directions):
        for suffix in suffixes:
            found += weight_shapes(cell, suffix, inputs, hidden, proj_size)
        inputs = directions * (proj_size or hidden)
    return found


@functools.cache
def _readers(layers: int, directions: int, bias: bool, peephole: bool) -> list[list[Any]]:
    suffixes = layer_suffixes(layers, directions)
    return [[weight_reader(suffix, bias, peephole) for suffix in each] for each in suffixes]

"""LSTM and GRU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from padless.nn._recurrent_checks import (
    check_companion,
    check_input,
    check_lstm_options,
    only_torch_can,
    read_state,
    torch_is_faster,
    warn_unfused,
)
from padless.nn._sequence_input import SequenceInput, like_input, read_input, read_resets
from padless.nn._serving import serve_layers
from padless.ops._checks import check_probability
from padless.ops._dispatch import wants_reference
from padless.ops.dropout_add import dropout
from padless.ops.recurrent import run_layer
from padless.ops.recurrent._layer import GATES, KEEP_NOTHING, KEEP_STATES, Cell, Layer
from padless.ops.recurrent._reference import packed_steps
from padless.ragged import Ragged
from padless.ragged._checks import Integers

Sequences = Ragged | PackedSequence | Tensor
Device = torch.device | str | int | None


# torch.compile refuses any subclass of nn.LSTM or nn.GRU, so these derive from their base.
class _Recurrent(nn.RNNBase):
    # On the class, so that a torch module which `accelerate` has turned into one of ours has them.
    peephole = False
    cell_clip: float | None = None
    forget_bias = 0.0
    reset_after = True
    recurrent_dropout = 0.0

    def extra_repr(self) -> str:
        options = ("peephole", "cell_clip", "forget_bias", "reset_after", "recurrent_dropout")
        changed = [name for name in options if getattr(self, name) != getattr(_Recurrent, name)]
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)}" for name in changed)

    def _run(
        self, input: Any, hx: Any, lengths: Integers | None, resets: Any, keep: int
    ) -> tuple[Any, Tensor, Any, Any]:
        """The output, the final h and c, and the last layer's cells if `keep` asks for them."""
        plain = lengths is None and resets is None and keep == KEEP_NOTHING
        if plain and (served := serve_layers(self, input, hx)) is not None:
            return served
        if plain and only_torch_can(input) and not self._has_options():
            theirs: Any = nn.LSTM if self.mode == "LSTM" else nn.GRU
            output, state = theirs.forward(self, input, hx)
            h, c = state if self.mode == "LSTM" else (state, None)
            return output, h, c, None

        op = self.mode
        given = read_input(op, input, lengths, self.batch_first)
        check_input(op, given.x, self.input_size)
        if resets is not None:
            resets = read_resets(op, resets, input, given.x)

        unbatched = isinstance(input, Tensor) and input.dim() == 2
        order = input.sorted_indices if isinstance(input, PackedSequence) else None
        h0 = c0 = None
        if hx is not None:
            h0, c0 = read_state(op, hx, self._state_shapes(given.batch, unbatched), given.x)
            if unbatched:
                h0, c0 = (None if s is None else s.unsqueeze(1) for s in (h0, c0))
            elif order is not None:
                h0, c0 = (None if s is None else s.index_select(1, order) for s in (h0, c0))

        run = self._run_layers
        if self.proj_size or given.x.dtype != torch.float32:
            unfused = self.proj_size or given.x.dtype == torch.float64
            if unfused:
                warn_unfused(op, "proj_size" if self.proj_size else "float64")
            faster = unfused or torch_is_faster(op, given.x, given.batch)
            if faster and resets is None and keep == KEEP_NOTHING and self._torch_can_run(given):
                run = self._run_torch
        output, h, c, cells = run(given, h0, c0, resets, keep)

        if unbatched:
            h, c = h.squeeze(1), None if c is None else c.squeeze(1)
        elif order is not None:
            rank = input.unsorted_indices
            h, c = h.index_select(1, rank), None if c is None else c.index_select(1, rank)
        return like_input(input, output), h, c, None if cells is None else like_input(input, cells)

    def _run_layers(
        self, given: SequenceInput, h0: Any, c0: Any, resets: Tensor | None, keep: int
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        x, layers, directions = given.x, self.num_layers, 2 if self.bidirectional else 1
        cell: Cell = "lstm" if self.mode == "LSTM" else "gru"
        if not self.reset_after:
            cell = "gru_reset_before"
        options = (cell, directions, float(self.cell_clip or 0), float(self.forget_bias))
        settings = given[2:] + options
        hs: list[Tensor] = []
        cs: list[Any] = []
        for depth in range(layers):
            weights, projections = self._weights(depth, GATES[cell], given.x)
            h, c, masks = h0, c0, None
            if layers > 1:
                own = slice(depth * directions, (depth + 1) * directions)
                h, c = (None if s is None else s[own] for s in (h0, c0))
            if self.training and self.dropout and depth:
                x = dropout(x, self.dropout)
            if self.training and self.recurrent_dropout:
                ones = x.new_ones(directions, given.batch, self.proj_size or self.hidden_size)
                masks = dropout(ones, self.recurrent_dropout)
            layer = Layer(x, weights, h, c, given.index, resets, masks, *settings)
            x, h, c, cells, _ = run_layer(
                layer, keep if depth == layers - 1 else KEEP_NOTHING, projections
            )
            hs.append(h)
            cs.append(c)
        if layers > 1:
            h, c = torch.cat(hs), None if c is None else torch.cat(cs)
        return x, h, c, cells

    def _weights(self, depth: int, gates: int, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """A layer's weights in `Layer`'s order, and its projections.

        They are looked up on each call, as weight norm and parametrizations replace them.
        """
        hidden, directions = self.hidden_size, 2 if self.bidirectional else 1
        state = self.proj_size or hidden
        rows, inputs = gates * hidden, state * directions if depth else self.input_size
        shapes: list[tuple[int, ...]] = [(rows, inputs), (rows, state)]
        if self.bias:
            shapes += [(rows,), (rows,)]
        if self.proj_size:
            shapes.append((state, hidden))
        op, parameters = self.mode, self._parameters
        weights, projections = [], []
        for direction in range(directions):
            names = self._all_weights[depth * directions + direction]
            for name, shape in zip(names, shapes, strict=True):
                weight = parameters[name] if name in parameters else getattr(self, name)
                weights.append(check_companion(op, name, weight, shape, x))
            if self.proj_size:
                projections.append(weights.pop())
            if self.peephole:
                name = _peephole_name(depth, direction)
                weights.append(check_companion(op, name, getattr(self, name), (3, hidden), x))
        return weights, projections

    def _state_shapes(self, batch: int, unbatched: bool) -> list[tuple[int, ...]]:
        count = len(self._all_weights)
        outer = (count,) if unbatched else (count, batch)
        h = (*outer, self.proj_size or self.hidden_size)
        return [h, (*outer, self.hidden_size)] if self.mode == "LSTM" else [h]

    def _has_options(self) -> bool:
        options = self.peephole or self.cell_clip or self.forget_bias or self.recurrent_dropout
        return bool(options) or not self.reset_after

    def _torch_can_run(self, given: SequenceInput) -> bool:
        layout_known = given.index is None or given.layout == "packed"
        plain = layout_known and not self._has_options()
        return plain and given.x.numel() > 0 and not wants_reference(given.x)

    def _run_torch(
        self, given: SequenceInput, h0: Any, c0: Any, resets: Tensor | None, keep: int
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """torch's own loop, for the uncommon forms at which it is faster."""
        x, lstm = given.x, self.mode == "LSTM"
        for depth in range(self.num_layers):
            self._weights(depth, 4 if lstm else 3, x)  # for its checks
        state = [None if part is None else part.contiguous() for part in (h0, c0)]  # for cuDNN
        if h0 is None:
            state = [x.new_zeros(shape) for shape in self._state_shapes(given.batch, False)]
        run: Any = torch.lstm if lstm else torch.gru
        weights = [getattr(self, name) for name in self._flat_weights_names]
        # cuDNN has a backward pass only in training mode.
        train, p = self.training or torch.is_grad_enabled(), self.dropout * self.training
        args = (state if lstm else state[0], weights, self.bias, self.num_layers, p, train)
        if given.index is not None:
            packed_steps(self.mode, given.index, given.batch, x.shape[0])  # torch does not check
            output, h, *c = run(x, given.index, *args, self.bidirectional)
        else:
            batch_first = given.layout == "batch_first"
            output, h, *c = run(x, *args, self.bidirectional, batch_first)
        return output, h, c[0] if lstm else None, None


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
        bound = hidden_size**-0.5  # as for every other weight
        for depth in range(num_layers if peephole else 0):
            for direction in range(2 if bidirectional else 1):
                weight = torch.empty(3, hidden_size, device=device, dtype=dtype)
                weight.uniform_(-bound, bound)
                self.register_parameter(_peephole_name(depth, direction), nn.Parameter(weight))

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
        keep = KEEP_STATES if return_cells else KEEP_NOTHING
        output, h, c, cells = self._run(input, hx, lengths, resets, keep)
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
        output, h, _, _ = self._run(input, hx, lengths, resets, KEEP_NOTHING)
        return output, h


def _peephole_name(depth: int, direction: int) -> str:
    return f"weight_peephole_l{depth}{'_reverse' if direction else ''}"

"""LSTM, GRU and RNN."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from padless._core.checks import Integers, check_choice, check_probability
from padless.nn._recurrent_base import (
    Device,
    check_lstm_options,
)
from padless.nn._recurrent_stack import RecurrentStack, layer_suffixes
from padless.ops.recurrent import (
    KEEP_NOTHING,
    KEEP_STATES,
)
from padless.ragged import Ragged

Sequences = Ragged | PackedSequence | Tensor


class LSTM(RecurrentStack):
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


class GRU(RecurrentStack):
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


class RNN(RecurrentStack):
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

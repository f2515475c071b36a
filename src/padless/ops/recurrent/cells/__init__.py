"""The cells. Each describes itself in its own file, and nothing else knows one by name."""

from padless.ops.recurrent.cells._cell import Cell, TorchKernels
from padless.ops.recurrent.cells.gru import GRU, GRU_RESET_BEFORE
from padless.ops.recurrent.cells.lstm import LSTM
from padless.ops.recurrent.cells.rnn import RNN_RELU, RNN_TANH

__all__ = ["CELLS", "Cell", "TorchKernels"]

CELLS = {cell.name: cell for cell in (LSTM, GRU, GRU_RESET_BEFORE, RNN_TANH, RNN_RELU)}

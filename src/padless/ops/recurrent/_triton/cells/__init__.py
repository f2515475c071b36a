"""The cells that have Triton kernels. Any other runs on the `torch` back end."""

from padless.ops.recurrent._triton.cells._cell import TritonCell
from padless.ops.recurrent._triton.cells.gru import GRU, GRU_RESET_BEFORE
from padless.ops.recurrent._triton.cells.lstm import LSTM

__all__ = ["TRITON_CELLS", "TritonCell"]

TRITON_CELLS = {cell.name: cell for cell in (LSTM, GRU, GRU_RESET_BEFORE)}

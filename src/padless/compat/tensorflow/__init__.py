"""TensorFlow's recurrent block ops and sparse lookup, and loaders for its weights and Keras's.

None of it needs TensorFlow. The ops take tensors or NumPy arrays, and return tensors.
"""

from padless.compat.tensorflow import raw_ops
from padless.compat.tensorflow._gru import gru_block_cell, gru_block_cell_grad
from padless.compat.tensorflow._keras import gru_from_keras, lstm_from_keras
from padless.compat.tensorflow._loaders import gru_from_block, lstm_from_block, lstm_from_blockv2
from padless.compat.tensorflow._lookup import safe_embedding_lookup_sparse
from padless.compat.tensorflow._lstm import (
    block_lstm,
    block_lstm_grad,
    block_lstm_grad_v2,
    block_lstmv2,
    lstm_block_cell,
    lstm_block_cell_grad,
)
from padless.compat.tensorflow.raw_ops import (
    BlockLSTM,
    BlockLSTMGrad,
    BlockLSTMGradV2,
    BlockLSTMV2,
    GRUBlockCell,
    GRUBlockCellGrad,
    LSTMBlockCell,
    LSTMBlockCellGrad,
)

__all__ = [
    "BlockLSTM",
    "BlockLSTMGrad",
    "BlockLSTMGradV2",
    "BlockLSTMV2",
    "GRUBlockCell",
    "GRUBlockCellGrad",
    "LSTMBlockCell",
    "LSTMBlockCellGrad",
    "block_lstm",
    "block_lstm_grad",
    "block_lstm_grad_v2",
    "block_lstmv2",
    "gru_block_cell",
    "gru_block_cell_grad",
    "gru_from_block",
    "gru_from_keras",
    "lstm_block_cell",
    "lstm_block_cell_grad",
    "lstm_from_block",
    "lstm_from_blockv2",
    "lstm_from_keras",
    "raw_ops",
    "safe_embedding_lookup_sparse",
]

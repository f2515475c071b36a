"""Modules over padless's ops."""

from padless.nn._attention import MultiheadAttention
from padless.nn._dropout_add import DropoutAdd
from padless.nn._embedding import Embedding, EmbeddingBag
from padless.nn._pool import Pool
from padless.nn._recurrent import GRU, LSTM, RNN
from padless.nn._recurrent_cells import GRUCell, LSTMCell, RNNCell
from padless.nn._transformer import TransformerEncoder, TransformerEncoderLayer

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "DropoutAdd",
    "Embedding",
    "EmbeddingBag",
    "GRUCell",
    "LSTMCell",
    "MultiheadAttention",
    "Pool",
    "RNNCell",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

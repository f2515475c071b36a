"""The recurrent ops as `tf.raw_ops` has them: in CamelCase, with keyword arguments only."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from padless.compat.tensorflow import _gru, _lstm

__all__ = [
    "BlockLSTM",
    "BlockLSTMGrad",
    "BlockLSTMGradV2",
    "BlockLSTMV2",
    "GRUBlockCell",
    "GRUBlockCellGrad",
    "LSTMBlockCell",
    "LSTMBlockCellGrad",
]

_Outputs = TypeVar("_Outputs")


def _raw_op(name: str, function: Callable[..., _Outputs]) -> Callable[..., _Outputs]:
    def op(**kwargs: Any) -> _Outputs:
        return function(**kwargs)

    signature = inspect.signature(function)
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in signature.parameters.values()]
    op.__signature__ = signature.replace(parameters=keywords)  # type: ignore[attr-defined]
    op.__name__ = op.__qualname__ = name
    op.__doc__ = f"`{function.__name__}`, with keyword arguments only."
    return op


BlockLSTM = _raw_op("BlockLSTM", _lstm.block_lstm)
BlockLSTMGrad = _raw_op("BlockLSTMGrad", _lstm.block_lstm_grad)
BlockLSTMGradV2 = _raw_op("BlockLSTMGradV2", _lstm.block_lstm_grad_v2)
BlockLSTMV2 = _raw_op("BlockLSTMV2", _lstm.block_lstmv2)
GRUBlockCell = _raw_op("GRUBlockCell", _gru.gru_block_cell)
GRUBlockCellGrad = _raw_op("GRUBlockCellGrad", _gru.gru_block_cell_grad)
LSTMBlockCell = _raw_op("LSTMBlockCell", _lstm.lstm_block_cell)
LSTMBlockCellGrad = _raw_op("LSTMBlockCellGrad", _lstm.lstm_block_cell_grad)

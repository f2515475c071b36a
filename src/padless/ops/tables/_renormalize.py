"""The `max_norm` of torch's layers, which rewrites the rows that are looked up."""

import torch
from torch import Tensor

from padless._backend import backend_of
from padless._core.define import define_op
from padless._core.onnx import refuse
from padless.ops.tables._bounds import check_ids

# torch takes microseconds for each distinct row, and `_all_at_once` copies a row for each id.
_FEWEST_IDS, _MOST_ELEMENTS = 16, 2**17


def _refuse_export(*_: object) -> None:
    refuse(
        "Embedding and EmbeddingBag",
        "max_norm",
        "It rewrites the table. Renormalise the table once, and set max_norm to None.",
    )


@define_op("renormalize_rows", fake=lambda *_: None, onnx=_refuse_export, mutates=["table"])
def renormalize_rows(op: str, table: Tensor, ids: Tensor, max_norm: float, order: float) -> None:
    if table.is_cpu and table.dtype is torch.float32 and _all_at_once(table, ids, max_norm, order):
        return
    # torch would rewrite some rows before it came to a bad id, and kill a CUDA context there.
    if table.is_cpu and backend_of(table) != "triton":
        check_ids(op, ids, table.shape[0])
        torch.embedding_renorm_(table, ids.contiguous(), max_norm, order)
    elif ids.numel() and table.numel():
        # Checking would wait for the device. With a bad id, which the lookup will report, only the
        # first row is rewritten, and then put back.
        least, most = ids.aminmax()
        valid, first = (least >= 0) & (most.long() < table.shape[0]), table[0].clone()
        torch.embedding_renorm_(table, ids.flatten() * valid, max_norm, order)
        table[0] = torch.where(valid, table[0], first)


def _all_at_once(table: Tensor, ids: Tensor, max_norm: float, order: float) -> bool:
    """Do what torch does row by row, to the bit, unless the ids are few, many or out of range."""
    if ids.numel() < _FEWEST_IDS or ids.numel() * table.shape[1] > _MOST_ELEMENTS:
        return False
    ids = ids.reshape(-1).long()
    try:
        rows = table.index_select(0, ids)
    except (IndexError, RuntimeError):
        return False
    norms = torch.linalg.vector_norm(rows, order, 1, True).double()
    scales = torch.where(norms > max_norm, norms.new_full((), max_norm) / (norms + 1e-7), 1)
    table.index_copy_(0, ids, rows.mul_(scales.float()))  # a repeated id writes the same row twice
    return True

"""The `max_norm` of torch's layers, which rewrites the rows that are looked up."""

import torch
from torch import Tensor

from padless._backend import backend_of
from padless._core.define import define_op
from padless._core.onnx import refuse
from padless.ops.tables._bounds import check_ids


def _refuse_export(*_: object) -> None:
    refuse(
        "Embedding and EmbeddingBag",
        "max_norm",
        "It rewrites the table. Renormalise the table once, and set max_norm to None.",
    )


@define_op("renormalize_rows", fake=lambda *_: None, onnx=_refuse_export, mutates=["table"])
def renormalize_rows(op: str, table: Tensor, ids: Tensor, max_norm: float, order: float) -> None:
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

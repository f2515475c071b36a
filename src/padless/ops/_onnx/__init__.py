"""The lookup op's export, until it moves to `define_op`."""

import importlib
from typing import Any

from padless._core.onnx import decompose_on_export, refuse

decompose_on_export(
    "padless::lookup", lambda *args: importlib.import_module(f"{__name__}._lookup").lookup(*args)
)


def _max_norm(*_: Any) -> None:
    refuse(
        "Embedding and EmbeddingBag",
        "max_norm",
        "It rewrites the table. Renormalise the table once, and set max_norm to None.",
    )


decompose_on_export("padless::renormalize_rows", _max_norm)

"""Export to ONNX's standard operators.

torch's exporter captures a graph that holds padless's registered ops, and then traces it again to
decompose it. On that second pass each op gives way to the function of the same name in a module of
this package. Nothing but this file is imported until then.
"""

import importlib
import sys
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

_MODULES = {
    "checked_indices": "_positions",
    "checked_offsets": "_positions",
    "offsets_from_lengths": "_positions",
    "same_offsets": "_positions",
    "step_positions": "_positions",
    "lookup": "_lookup",
    "recurrent": "_recurrent",
}
_REFUSED = {
    "dropout_add": ("padless", "dropout in training", "Call model.eval(), or pass training=False."),
    "renormalize_rows": (
        "Embedding and EmbeddingBag",
        "max_norm",
        "It rewrites the table. Renormalise the table once, and set max_norm to None.",
    ),
}


def exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


# Dynamo, which the exporter falls back on, would otherwise take the answer to be False.
exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def refuse(op: str, option: str, advice: str = "") -> None:
    """Stop an export to ONNX, if one is under way."""
    if exporting():
        raise NotImplementedError(f"{op}: {option} cannot be exported to ONNX. {advice}".strip())


def _decompose(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not exporting():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    name = op.name().removeprefix("padless::")
    if name in _REFUSED:
        refuse(*_REFUSED[name])
    translate = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    with mode, torch.no_grad():
        return translate(*args, **kwargs)


_library = torch.library.Library("padless", "FRAGMENT")
for _name in (*_MODULES, *_REFUSED):
    torch.library.register_torch_dispatch(
        f"padless::{_name}", FunctionalTensorMode, _decompose, lib=_library
    )

"""Export to ONNX's standard operators.

torch's exporter captures a graph that holds padless's registered ops, and then traces it again to
decompose it. On that second pass each op gives way to the `onnx` function of its `define_op`.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from padless import _torch

_library = torch.library.Library("padless", "FRAGMENT")


# Dynamo, which the exporter falls back on, would otherwise take the answer to be False.
@_torch.constant_result
def exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def refuse(op: str, option: str, advice: str = "") -> NoReturn:
    raise NotImplementedError(f"{op}: {option} cannot be exported to ONNX. {advice}".strip())


def decompose_on_export(name: str, translate: Callable[..., Any]) -> None:
    def rule(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not exporting():
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode, torch.no_grad():
            return translate(*args, **kwargs)

    if _torch.FunctionalTensorMode:
        torch.library.register_torch_dispatch(name, _torch.FunctionalTensorMode, rule, lib=_library)

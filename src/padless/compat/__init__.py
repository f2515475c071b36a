"""The names, arguments and defaults of other frameworks, over the same ops."""

import importlib
from typing import TYPE_CHECKING

from padless.compat import paddle, pytorch, tensorflow

if TYPE_CHECKING:
    from padless.compat import elasticdl

__all__ = ["elasticdl", "paddle", "pytorch", "tensorflow"]


def __getattr__(name: str) -> object:
    if name == "elasticdl":  # it brings in the parameter servers, which take long to import
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

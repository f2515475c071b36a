from typing import Any

from torch import nn

from padless._core.late_errors import check_errors

# How torch's layers refuse input.
TORCH_REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError)
# The attribute in which `accelerate` keeps the class that a layer had.
ORIGINAL = "_class_before_padless"


class Module(nn.Module):
    """A layer whose weights are not saved while a GPU may still have an error to report."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        check_errors()
        return super().state_dict(*args, **kwargs)


def is_frozen(layer: nn.Module) -> bool:
    """Whether the layer is part of what `freeze` returned."""
    return "_is_frozen" in layer.__dict__

"""The one op behind `pool`, `embedding`, `embedding_bag` and `embedding_bags`."""

from torch import Tensor

from padless.ops.lookup import _reference
from padless.ops.lookup._call import Call


def run(call: Call) -> Tensor:
    """The differentiable `[B, width]` result of a call whose shapes and dtypes are checked."""
    return _reference.lookup(call)

"""The names, arguments and defaults of other frameworks, over the same ops."""

from padless.compat import paddle, pytorch, tensorflow

__all__ = ["paddle", "pytorch", "tensorflow"]

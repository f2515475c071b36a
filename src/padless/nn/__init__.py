"""Modules over padless's ops."""

from padless.nn._dropout_add import DropoutAdd

__all__ = [
    "DropoutAdd",
]

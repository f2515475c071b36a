"""Models over variable-length sequences, with nothing spent on padding."""

from padless.ragged import Ragged

__all__ = ["Ragged"]

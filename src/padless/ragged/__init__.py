"""The batch type, `Ragged`, and its conversions."""

from padless.ragged._collate import collate
from padless.ragged._ragged import Ragged

__all__ = ["Ragged", "collate"]

"""The batch type, `Ragged`, and its conversions. It, `collate`, `group` and
`TokenBatchSampler` are public."""

from padless.ragged._collate import collate
from padless.ragged._functions import register_function
from padless.ragged._group import group
from padless.ragged._lists import concatenate, from_list
from padless.ragged._packed import Packing, PackingError, check_same_packing
from padless.ragged._padded import checked_lengths, unpad
from padless.ragged._ragged import Ragged
from padless.ragged._rows import in_outer_rows, innermost, with_same_rows
from padless.ragged._sampler import TokenBatchSampler

__all__ = [
    "Packing",
    "PackingError",
    "Ragged",
    "TokenBatchSampler",
    "check_same_packing",
    "checked_lengths",
    "collate",
    "concatenate",
    "from_list",
    "group",
    "in_outer_rows",
    "innermost",
    "register_function",
    "unpad",
    "with_same_rows",
]

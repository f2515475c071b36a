"""Rows as segments of one flat tensor: their offsets, layouts, row ids, order by length, and
functions along them.

Everything here takes plain tensors, so `Ragged` and the other ops are both built on it. `offsets`
is what others call `cu_seqlens` or a LoD.
"""

from padless.ops.segments import _onnx as onnx
from padless.ops.segments._checks import (
    check_batch_sizes,
    check_same_offsets,
    checked_indices,
    checked_offsets,
    longest_row,
    offsets_from_lengths,
    step_positions,
)
from padless.ops.segments._host_copies import keep_host_copy, offsets_to_device
from padless.ops.segments._layouts import Layout, LengthOrder, length_order
from padless.ops.segments._moves import (
    from_grid,
    gather_items,
    invert,
    scatter_items,
    select_items,
    to_device,
    to_grid,
    with_spare_row,
)
from padless.ops.segments._rows import (
    coordinates,
    count_above,
    count_rows,
    lengths_of,
    padded_width,
    row_ids,
    running_sum,
    search_rows,
    steps_in_rows,
)
from padless.ops.segments.along import along_rows

__all__ = [
    "Layout",
    "LengthOrder",
    "along_rows",
    "check_batch_sizes",
    "check_same_offsets",
    "checked_indices",
    "checked_offsets",
    "coordinates",
    "count_above",
    "count_rows",
    "from_grid",
    "gather_items",
    "invert",
    "keep_host_copy",
    "length_order",
    "lengths_of",
    "longest_row",
    "offsets_from_lengths",
    "offsets_to_device",
    "onnx",
    "padded_width",
    "row_ids",
    "running_sum",
    "scatter_items",
    "search_rows",
    "select_items",
    "step_positions",
    "steps_in_rows",
    "to_device",
    "to_grid",
    "with_spare_row",
]

"""The functions along rows as ONNX's ScatterElements and CumSum."""

from typing import Any

from torch import Tensor

from padless.ops.segments._moves import with_spare_row
from padless.ops.segments._onnx import checked_offsets
from padless.ops.segments._rows import count_rows, lengths_of, longest_length
from padless.ops.segments.along._torch import from_row_sums


def along_rows(call: Any) -> Tensor:
    function, x, offsets = call
    offsets = checked_offsets(function, offsets, x.shape[0])
    wide = x.float() if x.is_floating_point() and x.element_size() == 2 else x
    if function != "cumsum":
        return from_row_sums(function, wide, offsets).to(x.dtype)
    # A graph cannot group rows by length, so this pads them all to the longest.
    lengths, total = lengths_of(offsets), x.shape[0]
    width = longest_length(lengths)
    steps = offsets.new_ones(width).cumsum(0) - 1
    places = (offsets[:-1, None] + steps).where(steps < lengths[:, None], total)
    sums = with_spare_row(wide)[places].cumsum(1).flatten(0, 1)
    rows = count_rows(offsets, total)
    step = offsets.new_ones(total).cumsum(0) - 1 - offsets.index_select(0, rows)
    return sums.index_select(0, rows * width + step).to(x.dtype)

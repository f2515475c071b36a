import torch
from torch import Tensor

from padless._backend import native
from padless.ops.linear_cross_entropy._call import LossCall, Results

_MOST_SUMMED = 2**21  # elements of a 16-bit table's gradient that are held in float32 at once


def run(call: LossCall, out: Results, upstream: Tensor | None, normalizers: Tensor | None) -> None:
    kernel, threads = native().linear_cross_entropy, torch.get_num_threads()
    narrow = out.weight_grad
    if narrow is None or narrow.dtype == torch.float32:
        kernel(call, out, upstream, normalizers, 0, threads)
        return

    rows, width = narrow.shape
    step = max(_MOST_SUMMED // width, 1)
    sums = torch.empty(min(step, rows), width, dtype=torch.float32, device="cpu")
    if rows <= step:
        kernel(call, out._replace(weight_grad=sums), upstream, normalizers, 0, threads)
        narrow.copy_(sums)
        return
    others = out._replace(weight_grad=None)
    if normalizers is None:
        others = others._replace(normalizers=sums.new_empty(call.x.shape[0], 2))
    if any(each is not None for each in others):
        kernel(call, others, upstream, normalizers, 0, threads)
    known = others.normalizers if normalizers is None else normalizers
    for first in range(0, rows, step):
        part = sums[: rows - first]
        kernel(call, Results(weight_grad=part), upstream, known, first, threads)
        narrow[first : first + step] = part

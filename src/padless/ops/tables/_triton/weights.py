"""The gradients of per-id weights.

With `dot` the product of an id's row and its bag's gradient, that of a weight in a sum is `dot`. A
divisor adds a term that needs two sums over the bag, which are themselves a pooling.
"""

import itertools
from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from padless._core.gpu.arguments import Arguments, job_of
from padless._core.gpu.launch import ceil_div, kernel
from padless._core.gpu.numbers import divide, only_if
from padless.ops.tables._call import SUM, UNSET
from padless.ops.tables._triton import uses
from padless.ops.tables._triton.bags import reduce_bags
from padless.ops.tables._triton.specs import (
    MEAN,
    SQRTN,
    Spec,
    clip_of,
    counted,
    divisor_of,
    load_ids,
    load_spec,
    load_weights,
    pack_specs,
    survey,
)
from padless.ops.tables._triton.uses import bag_of, row_products


def write_weight_gradients(specs: Sequence[Spec], grad: Tensor, outs: Sequence[Tensor]) -> None:
    widest, longest, vector, _, _ = survey(specs, grad.itemsize)
    bags, count, (size, block) = grad.shape[0], len(specs), uses.use_shape(longest, widest)
    *starts, total = 0, *itertools.accumulate(spec.total for spec in specs)
    divides = any(spec.mode != SUM for spec in specs)
    terms = outs[0].new_empty((total, 2)) if divides else None
    totals = outs[0].new_empty((bags, 2 * count)) if divides else None

    arguments = Arguments(pack_specs(specs))
    pairs = zip(outs, starts, strict=True)
    outs_at = arguments.add_integers(
        [word for out, start in pairs for word in (out.data_ptr(), start)]
    )
    jobs_at, _, programs = arguments.add_jobs([ceil_div(spec.total, size) for spec in specs])
    words, numbers = arguments.upload(grad), (outs_at, jobs_at, count, bags)
    _weight_dots((programs,), grad, terms, words, *numbers, size, block, vector)
    if terms is None or totals is None:
        return
    first, row_bytes = terms.data_ptr(), 2 * terms.element_size()
    pools = [
        Spec(
            *(first + start * row_bytes, spec.total, 2, 0, 0, spec.total, spec.offsets),
            *(0, SUM, UNSET, 2 * place, 2 * count, UNSET),
        )
        for place, (spec, start) in enumerate(zip(specs, starts, strict=True))
    ]
    reduce_bags(pools, bags, totals)
    _divide_weight_dots((programs,), totals, words, *numbers, size)


@kernel(unaligned=["ARGS"])
def _weight_dots(
    GRAD,
    TERMS,
    ARGS,
    outs_at: tl.int64,
    jobs_at: tl.int64,
    lookups: tl.int64,
    bags: tl.int64,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
):
    index, number = job_of(ARGS + jobs_at, lookups)
    spec = load_spec(ARGS, index, GRAD.dtype.element_ty, VECTOR)
    at = number * SIZE + tl.arange(0, SIZE)
    inside = at < spec.total
    ids = load_ids(spec, at, inside)
    used = counted(spec, ids, only_if(bags > 0, inside))
    source = spec.column + bag_of(spec, at, used, bags) * spec.stride
    dot, squares = row_products(spec, GRAD, None, ids, source, None, used, BLOCK)
    dot *= clip_of(spec, squares)
    tl.store(tl.load(ARGS + outs_at + 2 * index).to(tl.pointer_type(dot.dtype)) + at, dot, inside)
    if TERMS is not None:
        weight = tl.where(used, load_weights(spec, at, used, dot.dtype), 0.0)
        TERM = TERMS + 2 * (tl.load(ARGS + outs_at + 2 * index + 1) + at)
        tl.store(TERM, weight * dot, inside)
        tl.store(TERM + 1, tl.where(spec.mode == SQRTN, weight * weight, weight), inside)


@kernel(unaligned=["ARGS"])
def _divide_weight_dots(
    TOTALS,
    ARGS,
    outs_at: tl.int64,
    jobs_at: tl.int64,
    lookups: tl.int64,
    bags: tl.int64,
    SIZE: tl.constexpr,
):
    wide: tl.constexpr = TOTALS.dtype.element_ty
    index, number = job_of(ARGS + jobs_at, lookups)
    spec = load_spec(ARGS, index, wide, 1)
    at = number * SIZE + tl.arange(0, SIZE)
    inside = only_if((bags > 0) & ((spec.mode == MEAN) | (spec.mode == SQRTN)), at < spec.total)
    used = counted(spec, load_ids(spec, at, inside), inside)
    TOTAL = TOTALS + 2 * (bag_of(spec, at, used, bags) * lookups + index)
    divisor = divisor_of(spec, tl.load(TOTAL + 1, used, 0.0))
    slope = tl.where(spec.mode == MEAN, 1.0, divide(load_weights(spec, at, used, wide), divisor))
    OUT = tl.load(ARGS + outs_at + 2 * index).to(TOTALS.dtype) + at
    result = divide(tl.load(TOTAL, used, 0.0), divisor)
    gradient = divide(tl.load(OUT, used, 0.0) - result * slope, divisor)
    tl.debug_barrier()
    tl.store(OUT, tl.where(divisor == 0, 0.0, gradient), used)

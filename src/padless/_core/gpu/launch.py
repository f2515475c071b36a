"""Defining and launching kernels."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from padless._core.late_errors import raise_deferred

INTERPRETED = bool(triton.knobs.runtime.interpret)

# While a profiler has added to these lists, launches go through Triton, which calls them.
_ENTER_HOOKS = getattr(triton.knobs.runtime.launch_enter_hook, "calls", True)
_EXIT_HOOKS = getattr(triton.knobs.runtime.launch_exit_hook, "calls", True)


class Device(NamedTuple):
    """What launch shapes are chosen from."""

    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use
    capability: int  # 80 for sm_80
    concurrent: bool  # whether programs can wait for one another


# The interpreter runs programs one after another, and is quickest with a few large ones.
_STAND_IN = Device(multiprocessors=8, shared_memory=2**26, capability=80, concurrent=False)


def device_of(tensor: Tensor) -> Device:
    return _STAND_IN if INTERPRETED else _properties(tensor.get_device())


@functools.cache
def _properties(index: int) -> Device:
    found = driver.active.utils.get_device_properties(index)
    major, minor = driver.active.get_device_capability(index)
    return Device(found["multiprocessor_count"], found["max_shared_mem"], 10 * major + minor, True)


class Kernel:
    """A Triton kernel, launched as `kernel(grid, *args)` on its first argument's device.

    Parameters come in this order, and are passed by position:

    - Tensors, or None, without annotations. The first is never None.
    - Numbers, annotated with their types (`tl.int64`, `tl.float32`). Their values compile nothing
      new, so the compiler knows nothing of them either: a mask such as `i < count` along the
      contiguous dimension, or such a stride, stops loads from being vectorised.
    - `tl.constexpr` values, which must be hashable. A NamedTuple of numbers is one.
    """

    def __init__(self, function: Callable[..., None], unaligned: Sequence[str]) -> None:
        parameters = inspect.signature(function).parameters.values()
        tensors = [p.name for p in parameters if p.annotation is p.empty]
        numbers = [p.name for p in parameters if isinstance(p.annotation, tl.dtype)]
        constants = [p.name for p in parameters if p.annotation is tl.constexpr]
        if tensors + numbers + constants != [p.name for p in parameters]:
            raise TypeError(f"{function.__name__} must take tensors, numbers, then constants.")
        self.function = triton.jit(
            function, do_not_specialize=numbers, do_not_specialize_on_alignment=list(unaligned)
        )
        self.compiled: dict[tuple[Any, ...], Any] = {}
        self._tensors = len(tensors)
        self._constants = len(tensors) + len(numbers)

    def __call__(
        self,
        grid: tuple[int, ...],
        *args: Any,
        warps: int = 4,
        stages: int = 1,
        cooperative: bool = False,
    ) -> None:
        """Launch on the current stream. A `cooperative` grid is resident all at once, or fails."""
        if 0 in grid:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):  # a GPU overflows in silence
                self.function[grid](*args)
            raise_deferred()
            return
        index, active = args[0].get_device(), driver.active
        if index != active.get_current_device():
            with torch.cuda.device(index):
                return self(grid, *args, warps=warps, stages=stages, cooperative=cooperative)

        # Triton finds a compiled kernel again by the same facts, but takes several times as long.
        kinds = [
            t if t is None else (t.dtype, "unaligned") if t.data_ptr() & 15 else t.dtype
            for t in args[: self._tensors]
        ]
        key = (index, warps, stages, cooperative, args[self._constants :], *kinds)
        compiled = self.compiled.get(key)
        if compiled is not None and not (_ENTER_HOOKS or _EXIT_HOOKS):
            x, y, z = (*grid, 1, 1)[:3]
            stream, handle = active.get_current_stream(index), compiled.function
            compiled.run(x, y, z, stream, handle, compiled.packed_metadata, None, None, None, *args)
            return
        self.compiled[key] = self.function[grid](
            *map(_with_constant_fields, args),
            num_warps=warps,
            num_stages=stages,
            launch_cooperative_grid=cooperative,
            enable_fp_fusion=True,
        )


def _with_constant_fields(arg: Any) -> Any:
    """Triton 3.6 does not take the fields of a constant NamedTuple to be constants themselves."""
    if not hasattr(arg, "_make"):
        return arg
    return arg._make(
        _with_constant_fields(f) if hasattr(f, "_make") else tl.constexpr(f) for f in arg
    )


def kernel(*, unaligned: Sequence[str] = ()) -> Callable[[Callable[..., None]], Kernel]:
    """Make a function into a `Kernel`.

    A kernel is compiled again for a tensor that does not start at a multiple of 16 bytes. Name as
    `unaligned` those that are often slices, such as offsets, and gain nothing from wide loads.
    """
    return lambda function: Kernel(function, unaligned)


def ceil_div(count: int, size: int) -> int:
    """`triton.cdiv`, which on the host costs microseconds."""
    return -(-count // size)


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def fitted(size: int, count: int) -> int:
    """A tile's `size`. The interpreter compiles nothing, so there it shrinks to fit `count`."""
    return min(size, power_of_two(count)) if INTERPRETED else size

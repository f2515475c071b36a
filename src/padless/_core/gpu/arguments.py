"""Arguments for any number of tensors in one launch: 64-bit words, copied to the device at once."""

import itertools
from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from padless._core.gpu.launch import INTERPRETED

# CUDA copies this much from ordinary memory without waiting for the stream.
_MOST_UNPINNED = 64 * 1024

# A grid that is divided among jobs of different sizes: where `job_of` finds them, their number,
# and the number of programs.
Jobs = tuple[int, int, int]


class Arguments:
    """Words for kernels to read, and to write. Each method returns where it put its own."""

    def __init__(self, packed: bytes = b"") -> None:
        self._bytes = bytearray(packed)

    def add(self, packed: bytes | array) -> int:  # type: ignore[type-arg]
        at = len(self._bytes) >> 3
        self._bytes += packed
        return at

    def add_integers(self, values: Sequence[int]) -> int:
        return self.add(array("q", values))

    def add_jobs(self, programs: Sequence[int]) -> Jobs:
        firsts = [0, *itertools.accumulate(programs)]
        return self.add(array("q", firsts)), len(programs), firsts[-1]

    def upload(self, like: Tensor) -> Tensor:
        """Add no words after this."""
        return upload(self._bytes, like)


def upload(packed: bytearray, like: Tensor) -> Tensor:
    """The words on `like`'s device, for kernels on the current stream."""
    words = torch.frombuffer(packed, dtype=torch.int64)
    if not like.is_cuda:
        return words
    if INTERPRETED:  # which would follow the device's addresses on the host
        raise RuntimeError("padless: with TRITON_INTERPRET=1, tensors must be on the CPU.")
    if torch.cuda.is_current_stream_capturing():
        words = _for_graphs.keep(words)
    else:
        _for_graphs.refill()
        if len(packed) > _MOST_UNPINNED:
            words = words.pin_memory()
    return words.to(like.device, non_blocking=True)


class _GraphMemory:
    """Page-locked memory for the arguments of CUDA graphs, which read it again at every replay.

    Nothing says when a graph dies, so none is ever reused. A capture must not allocate any, so the
    calls outside one allocate some ahead.
    """

    WORDS = 2**19

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._free = 0

    def refill(self) -> None:
        if self._free < self.WORDS // 2:
            with torch.inference_mode(False):
                block = torch.empty(self.WORDS, dtype=torch.int64, device="cpu", pin_memory=True)
            self._blocks.append(block)
            self._free = self.WORDS

    def keep(self, words: Tensor) -> Tensor:
        if len(words) > self._free:
            raise RuntimeError(
                "padless: run the step once outside a CUDA graph, just before capturing it."
            )
        self._free -= len(words)
        return self._blocks[-1][self._free : self._free + len(words)].copy_(words)


_for_graphs = _GraphMemory()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def vector_size(itemsize: int, counts: int, addresses: int = 0) -> int:
    """The most elements, up to 16 bytes, that divide some element counts and byte addresses.

    Each kind is given as the bitwise or of them all.
    """
    bits = 16 | counts * itemsize | addresses
    return (bits & -bits) // itemsize or 1


@triton.jit
def real(WORD):
    return tl.load(WORD).to(tl.float64, bitcast=True)


@triton.jit
def pointer(address, dtype: tl.constexpr, VECTOR: tl.constexpr):
    """An address that `vector_size` has seen, so that loads from it are vectorised."""
    return tl.multiple_of(
        address.to(tl.pointer_type(dtype)), min(16, VECTOR * dtype.primitive_bitwidth // 8)
    )


@triton.jit
def multiple(count, VECTOR: tl.constexpr):
    """A count that `vector_size` has seen, in a form that shows the compiler its factor."""
    return count // VECTOR * VECTOR


@triton.jit
def last_at_most(SORTED, count, value):
    """The last index below `count` whose element is at most `value`, or else 0.

    Each step probes 32 places at once. Unsorted elements still give an index in that range.
    """
    lane = tl.arange(0, 32).to(tl.int64)
    low = tl.zeros((), tl.int64)
    span = count + low
    while span > 1:
        stride = (span + 31) >> 5
        probed = (lane > 0) & (lane * stride < span)
        below = probed & (tl.load(SORTED + low + lane * stride, probed, 0) <= value)
        skipped = tl.sum(below.to(tl.int32)) * stride
        low += skipped
        span = tl.minimum(stride, span - skipped)
    return low


@triton.jit
def job_of(FIRSTS, jobs):
    """This program's job, and its number among that job's programs."""
    program = tl.program_id(0).to(tl.int64)
    job = last_at_most(FIRSTS, jobs, program)
    return job, program - tl.load(FIRSTS + job)


@triton.jit
def columns_of(block, BLOCK: tl.constexpr):
    return tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)

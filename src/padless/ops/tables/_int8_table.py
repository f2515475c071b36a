"""The tensor that stands for a frozen model's table, and holds it in int8."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from padless import _torch
from padless._core.dtypes import FLOAT_DTYPES, wide_dtype
from padless._core.memory import prefer_huge_pages
from padless._core.route import eager_cpu_kernels
from padless.ops.tables._arguments import padding_row
from padless.ops.tables._call import EACH, UNSET

aten = torch.ops.aten

_CACHE_LINE, _CHUNK = 64, 2**18


class Int8Table(Tensor):
    """A `[V, D]` floating-point tensor whose rows are `codes * scales`.

    padless's lookups and `linear_topk` read the codes. torch's lookups dequantize the rows that
    they read, and any other function the whole table. Only whole rows can be written.

    Attributes:
        codes: `[V, D]` int8.
        scales: `[V, 1]` float32, finite and not negative.
    """

    codes: Tensor
    scales: Tensor
    _last_slice: tuple[Any, "Int8Table"] | None = None

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> "Int8Table":
        table = _torch.make_wrapper(cls, codes.shape, dtype=dtype, device=codes.device)
        table.codes, table.scales = codes, scales
        return table

    def dequantize(self) -> Tensor:
        is_large = eager_cpu_kernels() and self.codes.numel() > _CHUNK
        if is_large and self.is_cpu and self.dtype is torch.float32:
            return self[torch.arange(self.shape[0], device="cpu")]  # one pass, into huge pages
        return _dequantize(self, self.codes, self.scales)

    def stored(self) -> tuple[Tensor, Tensor]:
        """The codes and the `[V]` scales, each contiguous and in memory of its own."""
        codes, scales = self.codes.detach(), self.scales[:, 0]
        if codes.stride(0) == codes.shape[1]:
            return codes, scales
        dense = torch.contiguous_format
        return codes.clone(memory_format=dense), scales.clone(memory_format=dense)

    def take_rows(self, rows: Tensor) -> "Int8Table":
        return int8_table(self.codes[rows], self.scales[rows], self.dtype)

    def __getitem__(self, key: Any) -> Tensor:
        # The way through the dispatcher costs more than a small top-k does.
        if type(key) is slice and type(self.codes) is Tensor and eager_cpu_kernels():
            bounds, last = key.indices(self.shape[0]), self._last_slice
            if last is None or last[0] != bounds:
                with torch.inference_mode(False):  # a later call may be outside it
                    last = bounds, Int8Table(self.codes[key], self.scales[key], self.dtype)
                self._last_slice = last
            return last[1]
        rows = try_int8(key, None, False, self, EACH, None, None)
        return super().__getitem__(key) if rows is None else rows

    def __setitem__(self, key: Any, rows: Any) -> None:
        is_ids = isinstance(key, Tensor) and key.dim() == 1
        if not (is_ids and isinstance(rows, Tensor) and rows.shape[1:] == self.shape[1:]):
            _refuse_write("indexing")
        new = quantize_table("an int8 table", "the new rows", rows)
        self.codes[key], self.scales[key] = new.codes, new.scales

    def requires_grad_(self, requires_grad: bool = True) -> "Int8Table":
        if requires_grad:
            _refuse_write("training")
        return self

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def share_memory_(self) -> "Int8Table":
        self.codes.share_memory_()
        self.scales.share_memory_()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Table(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int8_table, (*self.stored(), self.dtype, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: Any) -> "Int8Table":
        return int8_table(self.codes, self.scales, self.dtype, isinstance(self, torch.nn.Parameter))

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's cache must tell apart."""
        parts = self.codes, self.scales
        layouts = [(each.shape, each.stride(), each.storage_offset()) for each in parts]
        return f"Int8Table({self.dtype}, {self.device}, {layouts})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: Any, dtype: torch.dtype, *_: Any) -> "Int8Table":
        return Int8Table(parts["codes"], parts["scales"], dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        table = args[0] if args and isinstance(args[0], Int8Table) else None
        # Autograd ties a view to its base, which an inference tensor cannot be.
        is_view = func.is_view and table is not None and not table.is_inference()
        if is_view and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return cls.__torch_dispatch__(func, types, args, kwargs)
        if table is not None and (handler := _HANDLERS.get(func)):
            if (result := handler(func, *args, **kwargs)) is not NotImplemented:
                return result
        # Where autograd is off, as in inference mode, a composite op arrives whole.
        elif _is_composite(func):
            return func.decompose(*args, **kwargs)
        if any(isinstance(each, Int8Table) for each in _torch.written(func, args, kwargs)):
            _refuse_write(str(func))
        return func(*dequantized(args), **{k: dequantized(v) for k, v in kwargs.items()})


@functools.cache
def _is_composite(func: Any) -> bool:
    return func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def try_int8(
    ids: Any,
    offsets: Any,
    has_last: bool,
    table: Any,
    mode: int | None,
    weights: Any,
    padding_idx: int | None,
) -> Tensor | None:
    """One lookup with only the kernel's checks, or None. Bags are as torch takes them."""
    if type(table) is not Int8Table or type(ids) is not Tensor:
        return None
    if weights is not None and (type(weights) is not Tensor or weights.requires_grad):
        return None
    if (kernel := eager_cpu_kernels()) is None or not (offsets is None or type(offsets) is Tensor):
        return None
    try:
        padding = UNSET if padding_idx is None else padding_row("", padding_idx, table.shape[0])
        bags, threads = (ids, offsets, has_last, weights), torch.get_num_threads()
        out = kernel.int8_lookup_one(table.codes, table.scales, *bags, mode, padding, threads)
    except (IndexError, TypeError, ValueError):
        return None
    return out if table.dtype is torch.float32 else out.to(table.dtype)


def dequantized(value: Any) -> Any:
    """`value` with plain tensors in place of int8 tables. It may be a list or a tuple."""
    if type(value) in (list, tuple):
        return [dequantized(each) for each in value]
    return value.dequantize() if isinstance(value, Int8Table) else value


def quantize_table(op: str, name: str, weight: Tensor) -> Int8Table:
    """Each row's largest magnitude becomes 127. No temporary is larger than a chunk."""
    table = empty_int8_table(*weight.shape, dtype=weight.dtype, device=weight.device)
    if weight.is_meta or not weight.numel():
        table.scales.zero_()
        return table
    step = max(_CHUNK // weight.shape[1], 1) * (1 if weight.is_cpu else 64)
    for start in range(0, weight.shape[0], step):
        rows = weight.detach()[start : start + step].float()
        scales = rows.abs().amax(1, keepdim=True) / 127
        if not scales.isfinite().all():
            row, column = (~rows.isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"{op}: int8 needs finite weights, but {name} holds "
                f"{weight[start + row, column].item()} in row {start + row}."
            )
        table.scales[start : start + step] = scales
        codes = rows / torch.where(scales == 0, 1, scales)
        table.codes[start : start + step] = codes.round_().clamp_(-127, 127)
    return table


def int8_table(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, is_parameter: bool = False
) -> Int8Table:
    """A table with a copy of these. Pickles name this function."""
    table: Any = empty_int8_table(*codes.shape, dtype=dtype, device=codes.device)
    table.codes.copy_(codes)
    table.scales.copy_(scales.reshape(-1, 1))
    return torch.nn.Parameter(table, requires_grad=False) if is_parameter else table  # type: ignore[return-value]


def empty_int8_table(
    rows: int, width: int, *, dtype: torch.dtype, device: torch.device
) -> Int8Table:
    """A scale lies after its row, which saves a cache miss, unless rows fill whole cache lines."""

    def new(*shape: int, dtype: torch.dtype) -> Tensor:
        return prefer_huge_pages(torch.empty(shape, dtype=dtype, device=device))

    with torch.inference_mode(False):
        if device.type != "cpu" or width % _CACHE_LINE == 0 or rows < 2:
            codes, scales = new(rows, width, dtype=torch.int8), new(rows, 1, dtype=torch.float32)
            return Int8Table(codes, scales, dtype)
        words = (width + 3) // 4 + 1
        memory = new(rows, words, dtype=torch.float32).zero_().untyped_storage()
        codes = new(0, dtype=torch.int8).set_(memory, 0, (rows, width), (4 * words, 1))
        scales = new(0, dtype=torch.float32).set_(memory, words - 1, (rows, 1), (words, 1))
        return Int8Table(codes, scales, dtype)


def _dequantize(table: Int8Table, codes: Tensor, scales: Tensor) -> Tensor:
    if table.dtype is torch.float32:
        return codes * scales
    return (codes.to(wide_dtype(table.dtype)) * scales).to(table.dtype)


def _refuse_write(how: str) -> NoReturn:
    raise RuntimeError(
        f"A frozen int8 table cannot be written by {how}. Change the original model, and call "
        "padless.freeze again."
    )


def _alias(func: Any, table: Int8Table) -> Tensor:
    return Int8Table(func(table.codes), func(table.scales), table.dtype)


def _slice(func: Any, table: Int8Table, dim: int = 0, *bounds: Any) -> Any:
    codes = func(table.codes, dim, *bounds)
    if dim % 2:
        return _dequantize(table, codes, table.scales)
    return Int8Table(codes, func(table.scales, dim, *bounds), table.dtype)


def _gather(func: Any, table: Int8Table, *args: Any, **kwargs: Any) -> Tensor:
    """For a function that only picks elements."""
    parts = table.codes, table.scales.expand(table.shape)
    return _dequantize(table, *(func(part, *args, **kwargs) for part in parts))


def _embedding(func: Any, table: Int8Table, ids: Tensor, *_: Any, **__: Any) -> Tensor:
    return _dequantize(table, func(table.codes, ids), func(table.scales, ids))


def _embedding_bag(func: Any, table: Int8Table, ids: Tensor, offsets: Tensor, *rest: Any) -> Any:
    places, padding = torch.arange(ids.shape[0], device=ids.device, dtype=ids.dtype), rest[5:]
    if padding and padding[0] >= 0:  # which gets the last row
        places = torch.where(ids == padding[0], ids.shape[0], places)
        ids, rest = torch.cat([ids, ids.new_full((1,), padding[0])]), (*rest[:5], ids.shape[0])
    return func(torch.embedding(table, ids), places, offsets, *rest)


def _convert(
    func: Any, table: Int8Table, dtype: Any = None, device: Any = None, **others: Any
) -> Any:
    dtype, device = dtype or table.dtype, device or table.device
    if dtype not in FLOAT_DTYPES:
        return NotImplemented
    parts = table.codes.to(device), table.scales.to(device)
    if type(table.codes) is not Tensor:  # it is being traced
        return Int8Table(*parts, dtype)
    return int8_table(*parts, dtype)


def _copy(func: Any, table: Int8Table, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Int8Table):
        source = quantize_table("copy_", "the source", source.expand(table.shape))
    table.codes.copy_(source.codes)
    table.scales.copy_(source.scales)
    return table


def _renormalize(func: Any, table: Int8Table, ids: Tensor, *limit: float) -> Tensor:
    """torch's `max_norm`, for a layer that calls it by itself."""
    ids = ids.unique().long()
    rows = torch.embedding(table, ids)
    table[ids] = func(rows, torch.arange(ids.shape[0], device=ids.device), *limit)
    return table


_HANDLERS: dict[Any, Any] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.slice.Tensor: _slice,
    aten.select.int: _gather,
    aten.index.Tensor: _gather,
    aten.index_select.default: _gather,
    aten.gather.default: _gather,
    aten.embedding.default: _embedding,
    aten.embedding_renorm_.default: _renormalize,
    aten.copy_.default: _copy,
    _torch.to_copy: _convert,
    **dict.fromkeys(_torch.embedding_bag_ops, _embedding_bag),
}

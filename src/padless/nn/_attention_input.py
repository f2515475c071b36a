"""What the attention modules are called with: which masks the op can stand in for, and the rows."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless import _torch
from padless._core.checks import Integers, check_floats, check_same_device
from padless._core.dtypes import result_dtype
from padless._core.onnx import exporting
from padless._core.route import eager_cpu_kernels, is_plain_inference, route_for, tracing
from padless.ops import segments
from padless.ragged import Ragged, unpad

_FEWEST_ITEMS = 9
_MOST_REMEMBERED = 256  # the steps of a causal mask that is kept to compare with


class Masks(NamedTuple):
    """A call's masks, sorted by who applies them.

    Attributes:
        unpadded: Whether the call runs on Raggeds. If not, it is torch's.
        causal: Whether `attn_mask` is causal. On Raggeds it is then None.
        attn_mask: What is still to be applied.
        padding: `[B, T]`, True for a key that is padding. In a call of torch's, the results to set
            to zero: a graph cannot skip the padding that an eager call would, but gives the same.
    """

    unpadded: bool
    causal: bool
    attn_mask: Tensor | None
    padding: Tensor | None = None


def check_input(op: str, name: str, x: Any, features: int, weight: Tensor) -> None:
    """`weight` is any of the module's."""
    if isinstance(x, Ragged):
        values, ranks = x.values, (2,)
    elif isinstance(x, Tensor):
        values, ranks = x, (2, 3)  # type: ignore[assignment]
    else:
        raise TypeError(f"{op}: {name} must be a Ragged or a tensor, got {type(x).__name__}.")
    if values is x and x.is_nested:
        return  # torch's to take or refuse
    if isinstance(values, Ragged) or values.dim() not in ranks or values.shape[-1] != features:
        raise ValueError(
            f"{op}: {name} must be a batch of sequences with {features} features, got shape "
            f"{list(x.shape)}."
        )
    check_same_device(op, name, check_floats(op, name, values), "the module", weight)
    if values.dtype != weight.dtype and result_dtype(values) != result_dtype(weight):
        raise TypeError(f"{op}: {name} is {values.dtype}, but the module is {weight.dtype}.")


def read_masks(
    op: str,
    query: Any,
    key: Any,
    attn_mask: Tensor | None,
    padding_mask: Tensor | None,
    is_causal: bool,
    lengths: Integers | None,
    batch_first: bool,
    for_torch: bool = False,
) -> Masks:
    """`for_torch` leaves to torch every call that it can take."""
    is_causal = bool(is_causal)  # torch takes None and numbers
    for mask in (attn_mask, padding_mask):
        if mask is not None:
            _check_mask(op, mask, query)
    if lengths is not None or isinstance(query, Ragged) or isinstance(key, Ragged):
        if padding_mask is not None:
            raise ValueError(
                f"{op}: a key padding mask is for a padded tensor without lengths, but got "
                f"{'a Ragged' if lengths is None else 'lengths'} too."
            )
        return _on_rows(op, query, key, attn_mask, is_causal, batch_first)
    if query.is_nested or key.is_nested:
        return Masks(False, is_causal, attn_mask)

    batched = query.dim() == key.dim() == 3
    time = int(batch_first and batched)
    if padding_mask is not None:
        grid = key.shape[:-1] if batch_first else key.shape[-2::-1]
        if padding_mask.shape != grid:
            raise ValueError(
                f"{op}: the key padding mask must have a flag for each key, in the shape "
                f"{list(grid)}, got {list(padding_mask.shape)}."
            )
    fusable: Any = batched and not for_torch and (padding_mask is not None or _beats_torch(query))
    if fusable and (is_causal or attn_mask is not None):
        fusable = query.shape[time] == key.shape[time]
        # As in torch, the hint is believed unless there is padding too.
        if fusable and attn_mask is not None and not (is_causal and padding_mask is None):
            fusable = _is_causal(attn_mask, key.shape[time])
    padding = None
    if fusable is not False and padding_mask is not None:
        padding, at_ends = _read_padding(padding_mask)
        fusable = fusable & at_ends

    causal = is_causal or attn_mask is not None
    if fusable is True or (fusable is not False and _can_read(fusable) and fusable):
        return Masks(True, causal, None, padding)
    if is_causal and attn_mask is None:
        attn_mask = _causal_mask(query.shape[time], key.shape[time], padding_mask, query.device)
    zeroed = padding is not None and (causal or query is key) and not _can_read(padding)
    return Masks(False, is_causal, attn_mask, padding & fusable if zeroed else None)


def _on_rows(
    op: str, query: Any, key: Any, mask: Tensor | None, is_causal: bool, batch_first: bool
) -> Masks:
    if mask is None and isinstance(query, Ragged):
        return Masks(True, is_causal, None)
    queries, keys = (
        x.shape[int(batch_first)] if isinstance(x, Tensor) and x.dim() == 3 else None
        for x in (query, key)
    )
    if queries is not None and keys is not None:
        same_rows = queries == keys
        if is_causal and mask is None and not same_rows:
            mask = _causal_mask(queries, keys, None, query.device)
    else:
        same_rows = isinstance(query, Ragged) and query.offsets is getattr(key, "offsets", None)
    if mask is None:
        return Masks(True, is_causal, None)
    sizes = zip((queries, keys), mask.shape[-2:], strict=False)
    if mask.dim() not in (2, 3) or any(size not in (None, given) for size, given in sizes):
        raise ValueError(
            f"{op}: the attention mask must have shape [Tq, Tk] or [B * heads, Tq, Tk], with the "
            f"padded lengths of the queries and keys, got {list(mask.shape)}."
        )
    if same_rows and (is_causal or (_can_read(mask) and _is_causal(mask, mask.shape[-1]))):
        return Masks(True, True, None)
    return Masks(True, False, mask)


def _check_mask(op: str, mask: Any, query: Any) -> None:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{op}: a mask must be a tensor of booleans or floats, got {got}.")
    if mask.layout != torch.strided:
        raise TypeError(f"{op}: a mask must be a dense tensor, got layout {mask.layout}.")
    check_same_device(op, "the mask", mask, "the input", query)


def _beats_torch(x: Tensor) -> bool:
    """Whether the op is faster than torch where there is no padding to skip."""
    dtype = result_dtype(x)
    if dtype == torch.float64 or (dtype == torch.bfloat16 and _torch.has_bfloat16_products()):
        return False
    return route_for(x, has_triton=False) == "cpu" and not (tracing() and exporting())


def is_tiny(x: Any, mask: Any, is_causal: bool) -> bool:
    """Whether to leave to torch a call with no padding, as our Python would outweigh the gain.

    Plain inference has a kernel of its own for these.
    """
    if type(x) is not Tensor or (is_causal and mask is None) or tracing() or is_plain_inference():
        return False
    return x.is_cpu and not x.is_nested and x.ndim == 3 and x.numel() < _FEWEST_ITEMS * x.shape[2]


def _can_read(x: Tensor) -> bool:
    return not (tracing() or x.is_meta or _torch.transformed())


def _hidden(mask: Tensor) -> tuple[Tensor, Tensor | bool]:
    """What a mask hides, and whether that is all that it does."""
    if mask.dtype == torch.bool:
        return mask, True
    hidden = mask == -math.inf
    return hidden, not mask.requires_grad and (hidden | (mask == 0)).all()


def _is_causal(mask: Tensor, steps: int) -> Tensor | bool:
    if mask.shape != (steps, steps) or mask.requires_grad:
        return False
    if mask.is_cpu and type(mask) is Tensor and eager_cpu_kernels() and steps <= _MOST_REMEMBERED:
        return torch.equal(mask, _remembered_causal_mask(steps, mask.dtype))
    return (mask == _causal_mask(steps, steps, mask, mask.device)).all()


@functools.lru_cache(maxsize=32)
def _remembered_causal_mask(steps: int, dtype: torch.dtype) -> Tensor:
    like = torch.empty(0, dtype=dtype, device="cpu")
    return _causal_mask(steps, steps, like, like.device)


def _causal_mask(queries: int, keys: int, like: Tensor | None, device: torch.device) -> Tensor:
    if like is None or like.dtype == torch.bool:
        return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)
    return like.new_full((queries, keys), -math.inf).triu(1)


def _read_padding(mask: Tensor) -> tuple[Tensor, Any]:
    """What a key padding mask hides, and whether that is only the starts and ends of rows.

    A hidden item between real ones is no padding, and its own result may be wanted.
    """
    hidden, only_hides = _hidden(mask)
    # NumPy's ops take a third of the time of torch's.
    by_numpy = hidden.is_cpu and type(hidden) is Tensor and eager_cpu_kernels()
    flags: Any = hidden.numpy() if by_numpy else hidden
    starts = (flags[:, :-1] & ~flags[:, 1:]).sum(1) + (~flags[:, :1]).sum(1)
    at_ends = (starts <= 1).all()
    return hidden, bool(at_ends and only_hides) if by_numpy else at_ends & only_hides


class Unpadded(NamedTuple):
    """An input as a Ragged, and the way back."""

    rows: Ragged
    grid: tuple[int, int] | None = None  # B and T of a padded input
    batch_first: bool = True
    places: tuple[Tensor, Tensor] | None = None  # each item's row and step, if there is padding

    def like_input(self, values: Tensor) -> Any:
        """One result for each item, as the kind of batch that came in, with zeros for padding."""
        if self.grid is None:
            return self.rows.with_values(values)
        if self.places is None:
            out = values.view(*self.grid, values.shape[1])
            return out if self.batch_first else out.transpose(0, 1).contiguous()
        if self.batch_first:
            return segments.to_grid(values, *self.places, self.grid, 0)
        return segments.to_grid(values, *self.places[::-1], self.grid[::-1], 0)


def read_rows(
    op: str,
    name: str,
    x: Any,
    batch_first: bool,
    lengths: Integers | None = None,
    padding: Tensor | None = None,
) -> Unpadded:
    if isinstance(x, Ragged):
        if lengths is not None:
            raise ValueError(f"{op}: lengths is for padded input, but {name} is a Ragged.")
        return Unpadded(x)
    if x.is_nested or x.dim() != 3:
        raise ValueError(
            f"{op}: with lengths or a Ragged, {name} must be a padded batch of 3 dimensions, got "
            f"{'a nested tensor' if x.is_nested else f'shape {list(x.shape)}'}."
        )
    grid = (x.shape[0], x.shape[1]) if batch_first else (x.shape[1], x.shape[0])
    if lengths is not None:
        values, offsets, _ = unpad(op, x, lengths, batch_first)
        places = segments.coordinates(offsets, values.shape[0])
    elif padding is not None:
        real = ~padding
        offsets, places = segments.running_sum(real.sum(1)), real.nonzero().unbind(1)  # type: ignore[assignment]
        values = segments.from_grid(x, *places, batch_first)
    else:
        offsets, places = _equal_offsets(*grid, x.device), None
        values = (x if batch_first else x.transpose(0, 1)).flatten(0, 1)
    return Unpadded(Ragged._trusted(values, offsets), grid, batch_first, places)


def _equal_offsets(rows: int, steps: int, device: torch.device) -> Tensor:
    if tracing() or steps == 0:
        return torch.arange(rows + 1, device=device) * steps
    return torch.arange(0, rows * steps + 1, steps, device=device)


def zero_padding(out: Tensor, padding: Tensor | None, batch_first: bool) -> Tensor:
    if padding is None:
        return out
    return out.masked_fill((padding if batch_first else padding.T)[..., None], 0)

"""How each allowed torch function applies to a Ragged.

A rule checks that the call stays within each item, restates it for the flat values, and puts
the rows back on the result. Dimensions count as `[B, ragged, features...]`. Negative ones
mean the same for the batch and for its flat values, so rules pass those on.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from padless import _torch
from padless._core.checks import check_integer, is_integer
from padless.ops import segments
from padless.ragged import _allowed, _along, _as_index, _lists, _ragged
from padless.ragged._rows import with_same_rows

Function: TypeAlias = Callable[..., Any]
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[[str, Function, Args, Kwargs], Any]

_PLAIN = {int, float, bool, str, type(None), torch.dtype}

_ADVICE = (
    "To work on all the items as one tensor use batch.values, and batch.with_values to put the "
    "rows back; to work on a dense tensor use batch.to_padded(); to reduce each row use "
    "batch.sum(1) and the like, or padless.pool."
)
# What does the job of a function that is refused along a ragged dimension, or altogether.
_INSTEAD = {
    "embedding_bag": "padless.embedding_bag or padless.nn.EmbeddingBag, which "
    "padless.accelerate(model) swaps in",
    "scaled_dot_product_attention": "padless.attention, with values of shape [N, heads, D]",
    "multi_head_attention_forward": "padless.nn.MultiheadAttention",
    "narrow": "batch.slice(start, stop)",
    "select": "batch[:, index]",
    "index_select": "batch[rows], or batch.gather(1, index)",
    "take_along_dim": "batch.gather(1, index)",
    "split": "batch.slice(start, stop)",
    "chunk": "batch.slice(start, stop)",
    "roll": "batch.shift(steps)",
    "unfold": "batch.windows(size, step)",
    "conv1d": "batch.windows(size) and a linear layer",
    "aminmax": "batch.amin(1) and batch.amax(1)",
    "count_nonzero": "(batch != 0).sum(1)",
    "var": "(batch - batch.mean(1, keepdim=True)).square().mean(1)",
    "std": "(batch - batch.mean(1, keepdim=True)).square().mean(1).sqrt()",
    "norm": "batch.square().sum(1).sqrt()",
    "cumprod": "batch.log().cumsum(1).exp()",
    "kthvalue": "batch.sort(1).values[:, k - 1]",
    "dropout1d": "batch.row_dropout(p)",
    "masked_select": "batch[mask]",
}


# torch 2.11's Dynamo cannot use an operator's name as a key unless it is told that it is constant.
@_torch.constant_result
def _name_of(func: Function) -> str:
    return getattr(func, "__name__", "This function")


def dispatch(func: Function, args: Args, kwargs: Kwargs) -> Any:
    name = _name_of(func)
    for allowed, op, rule in _RULES.get(name, ()):
        if func is allowed:
            if kwargs.get("out") is not None:
                raise TypeError(f"{op}: out= cannot be used with a Ragged. Use the result instead.")
            return rule(op, func, args, kwargs)
    if name in _INSTEAD:
        raise TypeError(f"torch's {name} does not take a Ragged. Use {_INSTEAD[name]}.")
    raise TypeError(
        f"{name} does not take a Ragged, because it is not known to keep rows apart. {_ADVICE}"
    )


def elementwise(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if (flat := _flat_operands(args, kwargs)) is not None:
        result = func(*flat, **kwargs)
        return args[0].with_values(result) if _is_items(result) else _with_rows(args[0], result)
    if _differ_in_depth(args):
        # Under the outer level, one with a size of 1 in place of a ragged dimension is a tensor.
        outer, *others = [arg for arg in args if isinstance(arg, _ragged.Ragged)]
        for other in others:
            segments.check_same_offsets(op, 0, outer.offsets, other.offsets)
        inner = tuple([arg.values if isinstance(arg, _ragged.Ragged) else arg for arg in args])
        return outer.with_values(elementwise(op, func, inner, kwargs))
    batch = _common_batch(op, [*args, *kwargs.values()])
    args = tuple([_operand(op, batch, arg) for arg in args])
    kwargs = {name: _operand(op, batch, arg) for name, arg in kwargs.items()}
    return _with_rows(batch, func(*args, **kwargs))


def _flat_operands(args: Args, kwargs: Kwargs) -> list[Any] | None:
    """For the usual call, with nothing to check: batches that share offsets, and plain values."""
    first = args[0] if args else None
    if type(first) is not _ragged.Ragged or type(first._values) is not Tensor:
        return None
    if torch.compiler.is_compiling() or not _PLAIN.issuperset(map(type, kwargs.values())):
        return None
    flat = [first._values]
    for arg in args[1:]:
        if type(arg) is _ragged.Ragged and arg._offsets is first._offsets:
            arg = arg._values
            if type(arg) is not Tensor or arg.dim() != flat[0].dim():
                return None
        elif type(arg) not in _PLAIN:
            return None
        flat.append(arg)
    return flat


def _differ_in_depth(args: Args) -> bool:
    """Whether batches of one rank broadcast along an inner ragged dimension, as after `keepdim`."""
    batches = [arg for arg in args if isinstance(arg, _ragged.Ragged)]
    if len(batches) < 2 or any(isinstance(arg, (Tensor, np.ndarray)) for arg in args):
        return False
    depths = [len(batch._levels) for batch in batches]
    return min(depths) < max(depths) and all(
        batch.dim() == batches[0].dim() and set(batch.shape[1 : max(depths) + 1]) <= {None, 1}
        for batch in batches
    )


def _is_items(result: Any) -> bool:
    return type(result) is Tensor and result.dim() > 0


def _common_batch(op: str, operands: Any) -> _ragged.Ragged:
    batch, *others = [arg for arg in operands if isinstance(arg, _ragged.Ragged)]
    if others:
        batch = with_same_rows(op, batch, *others)
        for other in others:
            if other.flat_values.dim() != batch.flat_values.dim():
                raise ValueError(
                    f"{op}: batches of shapes {list(batch.shape)} and {list(other.shape)} differ "
                    "in rank, so their rows would not line up. Add or drop a feature dimension "
                    "with batch[..., None] or batch[..., 0]."
                )
    return batch


def _operand(op: str, batch: _ragged.Ragged, arg: Any) -> Any:
    """`arg`, as it broadcasts against the flat values of `batch`."""
    if isinstance(arg, _ragged.Ragged):
        return arg.flat_values
    if isinstance(arg, np.ndarray):
        arg = torch.as_tensor(arg.copy(), device=batch.device)
    if not isinstance(arg, Tensor):
        return arg
    flat, levels = batch.flat_values, batch._levels
    leading = arg.dim() - (flat.dim() - 1)
    if leading <= 0:
        return arg
    features = arg.shape[leading:]
    if leading <= len(levels) + 1 and all(size == 1 for size in arg.shape[1:leading]):
        if arg.shape[0] == 1:
            return arg.reshape(features).expand(flat.shape[0], *features)
        if leading == len(levels) + 1 and arg.shape[0] == levels[0].shape[0] - 1:
            return _repeat_by_row(batch, arg.reshape(arg.shape[0], *features))
    raise ValueError(
        f"{op}: a tensor of shape {list(arg.shape)} does not broadcast against a Ragged of shape "
        f"{list(batch.shape)}. For one value per row, give it size 1 in the ragged dimension, as "
        "in tensor[:, None]; for one value per item, pass batch.with_values(tensor)."
    )


def _repeat_by_row(batch: _ragged.Ragged, per_row: Tensor) -> Tensor:
    values = batch.values
    rows = segments.row_ids(batch._rechecked("Ragged")[0], _ragged.count_items("Ragged", values))
    per_item = per_row.index_select(0, rows)
    return _repeat_by_row(values, per_item) if isinstance(values, _ragged.Ragged) else per_item


def _with_rows(batch: _ragged.Ragged, result: Any) -> Any:
    if isinstance(result, Tensor):
        # Only a loss that was asked to reduce gives a scalar.
        return batch.with_flat_values(result) if result.dim() else result
    return type(result)([batch.with_flat_values(part) for part in result])


def _argument(args: Args, kwargs: Kwargs, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def _replace(args: Args, kwargs: Kwargs, position: int, name: str, value: Any) -> Any:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def _feature_dim(op: str, batch: _ragged.Ragged, dim: Any, added: int = 0) -> Any:
    """`dim` counted from the end, once it is known to be a feature dimension.

    `added` is the number of dimensions that the function inserts.
    """
    if isinstance(dim, tuple | list) and len(dim) > 0:
        return [_feature_dim(op, batch, one, added) for one in dim]
    if dim is None or isinstance(dim, bool | tuple | list):
        raise ValueError(
            f"{op}: without a dim this would mix the rows of a Ragged. Name a dimension, "
            f"such as dim=-1. {_ADVICE}"
        )
    dim, rank = check_integer(op, "dim", dim), batch.dim() + added
    if not -rank <= dim < rank:
        raise IndexError(f"{op}: dim {dim} is out of range for shape {list(batch.shape)}.")
    if dim % rank <= len(batch._levels):
        advice = f"Use {_INSTEAD[op]}." if op in _INSTEAD else _ADVICE
        raise ValueError(
            f"{op}: dim {dim} is the {'ragged' if dim % rank else 'batch'} dimension of a Ragged "
            f"of shape {list(batch.shape)}, and only feature dimensions are allowed. {advice}"
        )
    return dim % rank - rank


def _on_features(*dims: tuple[int, str, Any], added: int = 0) -> Rule:
    """The rule for a function whose `dims`, each (position, name, default), must be features."""

    def rule(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
        batch = _input(op, args, kwargs)
        if "axis" in kwargs:
            kwargs = {"dim" if name == "axis" else name: arg for name, arg in kwargs.items()}
        if op in _along.FUNCTIONS and (
            level := _ragged_dim(batch, _argument(args, kwargs, *dims[0]))
        ):
            position, name, _ = dims[0]
            rest = {key: arg for key, arg in kwargs.items() if key not in (name, "input", "out")}
            return _along_rows(op, batch, level, args[1:position] + args[position + 1 :], rest)
        for position, name, default in dims:
            dim = _feature_dim(op, batch, _argument(args, kwargs, position, name, default), added)
            args, kwargs = _replace(args, kwargs, position, name, dim)
        return elementwise(op, func, args, kwargs)

    return rule


def _ragged_dim(batch: _ragged.Ragged, dim: Any) -> int:
    """`dim` counted from the start if it is one ragged dimension, or else 0."""
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    rank = batch.dim()
    if not is_integer(dim) or not -rank <= dim < rank:
        return 0
    return int(dim % rank) if dim % rank <= len(batch._levels) else 0


def _along_rows(op: str, batch: _ragged.Ragged, level: int, args: Args, kwargs: Kwargs) -> Any:
    if level == 1:
        return _along.FUNCTIONS[op](op, batch, *args, **kwargs)

    def inner(arg: Any) -> Any:
        if not isinstance(arg, _ragged.Ragged):
            return arg
        segments.check_same_offsets(op, 0, batch.offsets, arg.offsets)
        return arg.values

    args, kwargs = tuple(map(inner, args)), {name: inner(arg) for name, arg in kwargs.items()}
    result = _along_rows(op, batch.values, level - 1, args, kwargs)
    if isinstance(result, tuple):
        return type(result)([batch.with_values(part) for part in result])
    return batch.with_values(result)


def _input(op: str, args: Args, kwargs: Kwargs) -> _ragged.Ragged:
    batch = _argument(args, kwargs, 0, "input")
    if not isinstance(batch, _ragged.Ragged):
        raise TypeError(f"{op}: the input must be a Ragged if another argument is. {_ADVICE}")
    return batch


def _on_input(op: str, func: Function, args: Args, kwargs: Kwargs, features: int = 0) -> Any:
    """Apply `func`, with its weights unchanged, to the last `features` dimensions of each item."""
    batch = _input(op, args, kwargs)
    flat = batch.flat_values
    if flat.dim() <= features:
        raise ValueError(
            f"{op}: this works on the last {features} dimension(s), which for a Ragged of shape "
            f"{list(batch.shape)} would mix items. If each item is one feature, pass "
            "batch[..., None]."
        )
    args, kwargs = _replace(args, kwargs, 0, "input", flat)
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, _ragged.Ragged):
            raise TypeError(f"{op}: only the input can be a Ragged. {_ADVICE}")
    return batch.with_flat_values(func(*args, **kwargs))


def _linear(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return _on_input(op, func, args, kwargs, features=1)


def _matmul(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    weight = _argument(args, kwargs, 1, "other")
    if isinstance(weight, Tensor) and weight.dim() > 2:
        raise ValueError(
            f"{op}: a Ragged can be multiplied by a vector or a matrix, got shape "
            f"{list(weight.shape)}. {_ADVICE}"
        )
    return _linear(op, func, args, kwargs)


def _layer_norm(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    shape = _argument(args, kwargs, 1, "normalized_shape")
    return _on_input(op, func, args, kwargs, 1 if isinstance(shape, int) else len(shape))


def _pad(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return _on_input(op, func, args, kwargs, len(_argument(args, kwargs, 1, "pad")) // 2)


def _prelu(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if _argument(args, kwargs, 1, "weight").numel() != 1:
        raise ValueError(f"{op}: its channels are dim 1, which is ragged. {_ADVICE}")
    return _on_input(op, func, args, kwargs)


def _where(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if len(args) + len(kwargs) == 1:
        raise TypeError(f"{op}: a Ragged needs all three arguments. To filter, use batch[mask].")
    return elementwise(op, func, args, kwargs)


def _max_or_min(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(_argument(args, kwargs, 1, "other"), Tensor | _ragged.Ragged):
        return elementwise(op, func, args, kwargs)
    return _on_features((1, "dim", None))(op, func, args, kwargs)


def _join(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    parts = _argument(args, kwargs, 0, "tensors")
    dim = _argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
    added = int(op == "stack")
    if not added and dim in (0, -parts[0].dim()):
        return _lists.concatenate(op, parts)
    first = next(part for part in parts if isinstance(part, _ragged.Ragged))
    if not added and (level := _ragged_dim(first, dim)):
        return _along.concatenate_within(op, parts, level)
    batch = _common_batch(op, parts)
    dim = _feature_dim(op, batch, dim, added)
    return _with_rows(batch, func([_operand(op, batch, part) for part in parts], dim))


def _classification_loss(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
    batch, target = _input(op, args, kwargs), _argument(args, kwargs, 1, "target")
    if batch.flat_values.dim() != 2 or not isinstance(target, _ragged.Ragged):
        raise ValueError(
            f"{op}: expected a Ragged of scores with the classes as its one feature dimension, "
            f"and a Ragged target; got shapes {list(batch.shape)} and {list(target.shape)}. For "
            "one label per item, pass batch.with_values(labels)."
        )
    batch = with_same_rows(op, batch, target)
    args, kwargs = _replace(args, kwargs, 0, "input", batch.flat_values)
    args, kwargs = _replace(args, kwargs, 1, "target", target.flat_values)
    return _with_rows(batch, func(*args, **kwargs))


def _equal(op: str, func: Function, args: Args, kwargs: Kwargs) -> bool:
    first, second = (
        (arg.flat_values, *arg._levels) if isinstance(arg, _ragged.Ragged) else (arg,)
        for arg in [*args, *kwargs.values()]
    )
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _rules_by_name() -> dict[str, Rule]:
    rules: dict[str, Rule] = dict.fromkeys(_allowed.ELEMENTWISE.split(), elementwise)
    rules |= dict.fromkeys([*_allowed.LOSSES.split(), "expand_as"], elementwise)
    for (position, default), names in _allowed.ALONG_DIM.items():
        rules |= dict.fromkeys(names.split(), _on_features((position, "dim", default)))
    rules |= dict.fromkeys(["cat", "concat", "concatenate", "stack"], _join)
    rules |= dict.fromkeys(["cross_entropy", "nll_loss"], _classification_loss)
    rules |= dict.fromkeys(["layer_norm", "rms_norm"], _layer_norm)
    rules |= dict.fromkeys(["matmul", "__matmul__"], _matmul)
    rules |= dict.fromkeys(["max", "min"], _max_or_min)
    return rules | {
        "diff": _on_features((2, "dim", -1)),
        "equal": _equal,
        "flatten": _on_features((1, "start_dim", 0), (2, "end_dim", -1)),
        "flip": _on_features((1, "dims", None)),
        "linear": _linear,
        "one_hot": _on_input,
        "pad": _pad,
        "prelu": _prelu,
        "transpose": _on_features((1, "dim0", None), (2, "dim1", None)),
        "unsqueeze": _on_features((1, "dim", None), added=1),
        "where": _where,
    }


RULES_BY_NAME = _rules_by_name()


def _rules_by_function() -> dict[str, list[tuple[Function, str, Rule]]]:
    """Each allowed function with its public name and its rule, under its `__name__`.

    Strings are the keys because the compiler cannot hash every kind of function.
    """
    entries: list[tuple[Function, str, Rule]] = [
        (getattr(namespace, name), name, RULES_BY_NAME[name])
        for namespace in (torch, functional, torch.special, torch.linalg, Tensor, operator)
        for name in dir(namespace)
        if name in RULES_BY_NAME
    ]
    # Not by name, because torch.embedding takes its arguments in the other order.
    entries.append((functional.embedding, "embedding", _on_input))
    entries += [
        (get, "getitem", _as_index.gather) for get in (Tensor.__getitem__, operator.getitem)
    ]
    entries += [
        (put, "setitem", _as_index.refuse_writing) for put in (Tensor.__setitem__, operator.setitem)
    ]
    rules: dict[str, list[tuple[Function, str, Rule]]] = {}
    for entry in entries:
        rules.setdefault(entry[0].__name__, []).append(entry)
    return rules


_RULES = _rules_by_function()


def register_function(func: Function, implementation: Function) -> None:
    """Have an op built on Ragged serve torch's `func`, whose arguments `implementation` takes."""

    def rule(op: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return implementation(*args, **kwargs)

    _RULES.setdefault(func.__name__, []).append((func, func.__name__, rule))

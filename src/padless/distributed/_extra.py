"""The user's own state as one safetensors file, with no pickle.

The tensor "tree" is UTF-8 JSON. There None, booleans, numbers and strings stand for themselves, and
anything else is `[kind, contents]`. The contents of a tensor are its name in the file.
"""

import json
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from padless import _torch
from padless.distributed._spec import DTYPES, dtype_name

_MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "counter": Counter, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAX_DEPTH = 64  # so that loading stays far from Python's limit on recursion
# Some releases of safetensors write other dtypes and then cannot read them.
_STORED_AS_IS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_STORED_AS_IS |= set(DTYPES.values())


def encode(extra: Any) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_to_tree(extra, "extra", tensors)).encode()
    tensors["tree"] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    try:
        decode(tensors)
    except (RuntimeError, TypeError) as error:  # an unhashable key, or a bad sparse index
        raise ValueError(f"save: extra could not be loaded again: {error}") from None
    return safetensors.torch.save(tensors)


def decode(tensors: Mapping[str, Tensor]) -> Any:
    return _from_tree(json.loads(tensors["tree"].numpy().tobytes()), tensors)


def _to_tree(value: Any, where: str, tensors: dict[str, Tensor], depth: int = 0) -> Any:
    def inner(item: Any, key: Any = "") -> Any:
        return _to_tree(item, where if key == "" else f"{where}[{key!r}]", tensors, depth + 1)

    if depth > _MAX_DEPTH:
        raise ValueError(f"save: {where:.80} is cyclic, or nested over {_MAX_DEPTH} deep.")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, inner(torch.from_numpy(np.array(value)))]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, Tensor) and value.is_sparse:
        entries = [_torch.sparse_indices(value), _torch.sparse_values(value)]
        return ["sparse", inner([*entries, list(value.shape)])]
    if isinstance(value, Tensor) and _is_plain(value):
        # A copy, because safetensors refuses tensors that share memory, as tied weights do.
        value = value.detach().as_subclass(Tensor).to("cpu", copy=True).contiguous()
        if value.dtype not in _STORED_AS_IS:
            data = value.reshape(-1).view(torch.uint8)
            return ["raw", inner([data, dtype_name(value.dtype), list(value.shape)])]
        name = str(len(tensors))
        tensors[name] = value
        return ["tensor", name]
    for kind, cls in _MAPPINGS.items():
        if isinstance(value, cls):
            return [kind, [[inner(key), inner(item, key)] for key, item in value.items()]]
    for kind, cls in _COLLECTIONS.items():
        if isinstance(value, cls):
            return [kind, [inner(item, place) for place, item in enumerate(value)]]
    raise TypeError(
        f"save: {where} is a {type(value).__name__}, but extra may hold only plain tensors, "
        "arrays, numbers, strings, bytes, None, and dicts, lists, tuples and sets of those. For a "
        "model or an optimizer, pass its state_dict()."
    )


def _is_plain(tensor: Tensor) -> bool:
    """Whether its bytes are all that there is to it, which is not so for a DTensor."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not (is_wrapper or is_special)


def _from_tree(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, contents = tree
    if kind == "tensor":
        return tensors[contents]
    if kind == "bytes":
        return bytes.fromhex(contents)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_from_tree(item, tensors) for item in contents)
    if kind in _MAPPINGS:
        items = {_from_tree(key, tensors): _from_tree(item, tensors) for key, item in contents}
        return _MAPPINGS[kind](items)
    value = _from_tree(contents, tensors)
    if kind == "raw":
        data, dtype, shape = value
        return data.view(getattr(torch, dtype)).view(shape)
    if kind == "sparse":
        return torch.sparse_coo_tensor(*value, check_invariants=True)
    return {"array": value.numpy(), "scalar": value.numpy()[()]}[kind]

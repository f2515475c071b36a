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

_MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "counter": Counter, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def encode(extra: Any) -> bytes:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_to_tree(extra, "extra", tensors)).encode()
    tensors["tree"] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def decode(tensors: Mapping[str, Tensor]) -> Any:
    return _from_tree(json.loads(tensors["tree"].numpy().tobytes()), tensors)


def _to_tree(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    def inner(item: Any, key: Any = "") -> Any:
        return _to_tree(item, where if key == "" else f"{where}[{key!r}]", tensors)

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, inner(torch.from_numpy(np.array(value)))]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, Tensor) and value.is_sparse:
        return ["sparse", inner([value._indices(), value._values(), list(value.shape)])]
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        # A copy, because safetensors refuses tensors that share memory, as tied weights do.
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return ["tensor", name]
    for kind, cls in _MAPPINGS.items():
        if isinstance(value, cls):
            return [kind, [[inner(key), inner(item, key)] for key, item in value.items()]]
    for kind, cls in _COLLECTIONS.items():
        if isinstance(value, cls):
            return [kind, [inner(item, place) for place, item in enumerate(value)]]
    raise TypeError(
        f"save: {where} is a {type(value).__name__}, but extra may hold only tensors, arrays, "
        "numbers, strings, bytes, None, and dicts, lists, tuples and sets of those. For a model or "
        "an optimizer, pass its state_dict()."
    )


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
    if kind == "sparse":
        return torch.sparse_coo_tensor(*value, check_invariants=True)
    return {"array": value.numpy(), "scalar": value.numpy()[()]}[kind]

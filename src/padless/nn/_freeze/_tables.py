"""Which of a model's tensors are tables, and how a state dict holds those that are int8.

A module names its tables in `_table_names`. In a state dict an int8 `weight` is `weight_int8`,
`[V, D]` int8, and `weight_scale`, `[V]` float32.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from padless import _torch
from padless._core.dtypes import FLOAT_DTYPES
from padless._core.memory import prefer_huge_pages
from padless.ops.linear_topk import Int8Copy
from padless.ops.tables import Int8Table, int8_table, quantize_table

# Smaller matrices are scanned from the cache, where int8 gains little.
_FEWEST_ROWS, _FEWEST_ELEMENTS = 1024, 2**16


def new_tables(
    model: nn.Module, dtype: torch.dtype | None, is_copy: bool
) -> list[tuple[Tensor, Tensor]]:
    """Each float table of a model, and a copy in `dtype`, on huge pages as a new table is."""
    found: dict[int, tuple[Tensor, Tensor]] = {}
    for path, module in model.named_modules():
        if not is_copy and type(module).train is not nn.Module.train:
            continue  # `eval()` may yet write to its table, as LoRA's does
        is_layer = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        names = ("weight",) if is_layer else getattr(module, "_table_names", ())
        for own, name in _matrices(module):
            if name not in names or id(weight := own[name]) in found:
                continue
            if dtype is torch.int8:
                table: Tensor = quantize_table("freeze", f"{path}.{name}".lstrip("."), weight)
            else:
                table = prefer_huge_pages(weight.new_empty(weight.shape, dtype=dtype)).copy_(weight)
            if isinstance(weight, nn.Parameter):
                table = nn.Parameter(table, requires_grad=False)
            found[id(weight)] = weight, table
    return list(found.values())


def finish_int8(model: nn.Module) -> None:
    """Quantize the tables that the copy has gained, and prepare each module that holds one."""
    for weight, table in new_tables(model, torch.int8, is_copy=True):
        torch.utils.swap_tensors(weight, table)
    for module in model.modules():
        if _int8_names(module) and not vars(module).get("_stores_int8"):
            module.register_state_dict_post_hook(_split_tables)
            module.register_load_state_dict_pre_hook(_join_tables)
            vars(module)["_stores_int8"] = True
        if not hasattr(type(module), "_frozen"):
            large = [each for each in _matrices(module) if _is_large(each[0][each[1]])]
            if large:
                vars(module)["_int8_copies"] = [Int8Copy(*each) for each in large]


def _owners(module: nn.Module) -> tuple[Any, Any]:
    return _torch.own_parameters(module), _torch.own_buffers(module)


def _matrices(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    for own in _owners(module):
        for name, each in own.items():
            is_plain = type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided
            if is_plain and each.dim() == 2 and each.dtype in FLOAT_DTYPES and not each.is_nested:
                yield own, name


def _is_large(weight: Tensor) -> bool:
    return weight.shape[0] >= _FEWEST_ROWS and weight.numel() >= _FEWEST_ELEMENTS


def _int8_names(module: nn.Module) -> list[str]:
    return [name for own in _owners(module) for name in own if type(own[name]) is Int8Table]


def _split_tables(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Pickles name this function."""
    for name in _int8_names(module):
        if state.pop(key := prefix + name, None) is None:
            continue
        # A table that is tied to an earlier one gets the same tensors, which are saved once.
        table = getattr(module, name)
        earlier, reference = vars(table).get("_last_stored", ("", lambda: None))
        codes, scales = state.get(f"{earlier}_int8"), state.get(f"{earlier}_scale")
        if codes is None or scales is None or codes is not reference():
            codes, scales = table.stored()
            table._last_stored = key, weakref.ref(codes)
        state[f"{key}_int8"], state[f"{key}_scale"] = codes, scales


def _join_tables(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Pickles name this function. A float table, as the original model saves it, is quantized."""
    for name in _int8_names(module):
        table, key = getattr(module, name), prefix + name
        keys = f"{key}_int8", f"{key}_scale"
        given, codes, scales = state.get(key), *(state.pop(each, None) for each in keys)
        state[key] = table  # which loads nothing
        if codes is None or scales is None:
            if given is None:
                missing += [
                    k for k, part in zip(keys, (codes, scales), strict=True) if part is None
                ]
            elif isinstance(given, Tensor) and given.shape == table.shape:
                state[key] = quantize_table("load_state_dict", key, given.to(table.dtype))
            else:
                state[key] = given  # torch says what is wrong
        elif problem := _problem(codes, scales, table):
            errors.append(f"{keys[0]} and {keys[1]} {problem}.")
        elif metadata.get("assign_to_params_buffers"):
            state[key] = int8_table(codes, scales, table.dtype)
        else:
            state[key] = Int8Table(codes, scales[:, None], table.dtype)


def _problem(codes: Any, scales: Any, table: Tensor) -> str | None:
    wanted = [(torch.int8, list(table.shape)), (torch.float32, [table.shape[0]])]
    got = [(x.dtype, list(x.shape)) if isinstance(x, Tensor) else type(x) for x in (codes, scales)]
    if got != wanted:
        return f"must be {wanted[0]} and {wanted[1]}, got {got[0]} and {got[1]}"
    if not scales.is_meta and (bad := ~scales.isfinite() | (scales < 0)).any():
        return f"need scales that are finite and not negative, got {scales[bad][0].item()}"
    return None

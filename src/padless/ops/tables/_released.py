"""The ops that programs exported by padless 0.1.0 call, in terms of today's."""

from typing import Any

import torch
from torch import Tensor

from padless.ops.tables._call import Lookup, LookupCall
from padless.ops.tables._gradients import lookup_backward
from padless.ops.tables._lookup import lookup

_CALL = (
    "Tensor[] weights, bool[] weighted, int[] which, Tensor?[] ids, Tensor?[] offsets, "
    "int[] modes, SymInt[] padding, float[] max_norms, SymInt[] rows, SymInt[] widths, "
    "bool[] sparse, float empty, bool by_frequency, str op"
)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    out, argmax = lookup.registered(*lookup.flatten(_call(*args)))
    return out, out.new_empty(0, dtype=torch.int32) if argmax is None else argmax


def _backward(grad: Tensor, argmax: Tensor | None, wanted: list[bool], *args: Any) -> list[Tensor]:
    call = _call(*args)
    count = len(call.tables)
    flat = lookup_backward.flatten(call, grad, argmax, wanted[:count], wanted[count:])
    return lookup_backward.registered(*flat)


def _call(tables: list[Tensor | None], *args: Any) -> LookupCall:
    given = dict(zip([each.split()[1] for each in _CALL.split(",")], args, strict=True))
    present = iter(given["weights"])
    given["weights"] = [next(present) if has else None for has in given["weighted"]]
    columns = ("which", "ids", "offsets", "weights", "modes", "padding", "max_norms")
    lookups = [Lookup(*each) for each in zip(*[given[name] for name in columns], strict=True)]
    same = {name: value for name, value in given.items() if name in LookupCall._fields}
    return LookupCall(tables=tables, lookups=lookups, for_backward=True, **same)


_library = torch.library.Library("padless", "FRAGMENT")
_library.define(f"lookup(Tensor[] tables, {_CALL}) -> (Tensor, Tensor)")
_library.define(
    "lookup_backward(Tensor grad, Tensor? winners, bool[] wanted, Tensor?[] tables, "
    f"{_CALL}) -> Tensor[]"
)
_library.impl("lookup", _forward, "CompositeImplicitAutograd")
_library.impl("lookup_backward", _backward, "CompositeImplicitAutograd")

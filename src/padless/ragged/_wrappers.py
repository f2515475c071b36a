"""What other libraries need of a Ragged to reach its tensors. `docs/trainers.md` lists them."""

from __future__ import annotations

import copy
import dataclasses
import sys
from typing import Any

import torch


@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class Walkable:
    """Declares the constructor's arguments as dataclass fields.

    FSDP, DDP and Lightning look for tensors inside dataclasses, but not inside pytrees. torch puts
    one together again with `dataclasses.replace`. Lightning makes a copy that shares the fields,
    and assigns each of them in turn.
    """

    __slots__ = ("_assignable",)

    values: Any
    offsets: torch.Tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        values = copy.deepcopy(self.values, memo)
        batch: Any = type(self)(values, copy.deepcopy(self.offsets, memo))  # type: ignore[call-arg]
        if values is self.values:
            batch._assignable = {"values", "offsets"}
        return batch

    def _assign(self: Any, name: str, value: Any) -> None:
        """Set a field, once, on a copy that was made for that. Any other batch is read-only."""
        if name not in getattr(self, "_assignable", ()):
            raise AttributeError(f"A Ragged's {name} are read-only. Use batch.with_values(values).")
        self._assignable.remove(name)
        if value is not getattr(self, name):
            new = self.with_values(value) if name == "values" else type(self)(self.values, value)
            self._values, self._offsets = new._values, new._offsets
            self._known_longest = new._known_longest

    def convert_to_tensors(self, tensor_type: str = "pt") -> Any:
        """The batch itself. skorch calls this on an input that is not a tensor."""
        return self


def is_asked_for_batch_size() -> bool:
    """Whether the caller's caller is Lightning, looking for the size of a batch.

    It takes the length of the first tensor that iteration gives, and has no hook. Given the rows,
    it would weight each batch's logged metrics by the length of its first row.
    """
    if torch.compiler.is_compiling():
        return False
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_name == "_extract_batch_size"

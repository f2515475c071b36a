"""A table's definition, as plain data that messages and checkpoints carry."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from padless._core.checks import check_integer
from padless._core.dtypes import FLOAT_DTYPES, wide_dtype
from padless.ops.tables import ROWWISE_ADAGRAD, RULES, Rule, make_rule, state_names

WEIGHT = "weight"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


class Part(NamedTuple):
    """One of the arrays that have an entry for each id: the rows, or some optimizer state."""

    row_shape: tuple[int, ...]
    dtype: torch.dtype


class Spec(NamedTuple):
    """A table's definition.

    Attributes:
        seed: With an id, this decides the initial row.
        options: Every option of the optimizer, defaults included.
    """

    name: str
    dim: int
    dtype: str
    init_std: float
    seed: int
    optimizer: str
    options: dict[str, Any]

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Spec":
        return cls(*(fields[name] for name in cls._fields))

    @property
    def rule(self) -> Rule:
        return make_rule(f"table {self.name!r}", self.optimizer, **self.options)

    @property
    def parts(self) -> dict[str, Part]:
        rule, dtype = self.rule, DTYPES[self.dtype]
        state = Part(() if rule.kind == ROWWISE_ADAGRAD else (self.dim,), wide_dtype(dtype))
        return {WEIGHT: Part((self.dim,), dtype)} | dict.fromkeys(state_names(rule), state)

    @property
    def layout(self) -> str:
        """In words, all that stored rows depend on."""
        state = ", ".join(state_names(self.rule)) or "no state"
        return f"dim {self.dim}, {self.dtype}, {self.optimizer} ({state})"


def make_spec(
    op: str, name: str, dim: int, dtype: Any, init_std: Any, seed: int, optimizer: str, options: Any
) -> Spec:
    """A checked definition, with defaults for the options that are not given."""
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{op}: dtype must be one of {', '.join(DTYPES)}, got {dtype!r}.")
    check_name(op, name)
    check_integer(op, "dim", dim, 1, 2**24)
    check_integer(op, "seed", seed, 0, 2**48 - 1)
    init_std = 1 / math.sqrt(dim) if init_std is None else check_amount(op, "init_std", init_std)
    rule = make_rule(op, optimizer, **options)
    every = {option: getattr(rule, option) for option in RULES[optimizer][1]}
    every = {option: list(value) if option == "betas" else value for option, value in every.items()}
    return Spec(name, int(dim), dtype_name(dtype), init_std, seed, optimizer, every)


def revised_spec(
    op: str, old: Spec | None, name: str, dim: int, seed: int, /, **given: Any
) -> Spec:
    """A table with the options that are given, and otherwise those of `old` or the defaults."""
    dtype = given.pop("dtype", None) or (DTYPES[old.dtype] if old else torch.get_default_dtype())
    init_std = given.pop("init_std", old.init_std if old else None)
    optimizer = given.pop("optimizer", old.optimizer if old else "adagrad")
    optimizer = getattr(optimizer, "_rule", optimizer)  # a class of padless.optim names its rule
    options = old.options | given if old and old.optimizer == optimizer else given
    seed = old.seed if old else _table_seed(seed, name)
    return make_spec(op, name, dim, dtype, init_std, seed, optimizer, options)


def _table_seed(seed: int, name: str) -> int:
    digest = hashlib.sha256(f"{seed}:{name}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6], "little")  # few enough bits for any JSON reader


def check_name(op: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"{op}: name must be a string that is not empty, got {name!r}.")


def check_amount(op: str, name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{op}: {name} must be at least 0 and finite, got {value!r}.")
    return float(value)

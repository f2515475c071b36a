"""A table's definition, as plain data that messages and checkpoints carry."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless._core.checks import check_integer
from padless._core.dtypes import FLOAT_DTYPES
from padless.distributed import _initializers
from padless.ops.tables import RULES, Rule, initial_state, make_rule

WEIGHT = "weight"
POLICIES = ("admit_after", "ttl", "capacity", "max_candidates")
_POLICY_LIMITS = (2**30, 2**62, 2**62, 2**62)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


class Part(NamedTuple):
    """An array with an entry for each id, such as the rows or some optimizer state."""

    row_shape: tuple[int, ...]
    dtype: torch.dtype
    initial: float = 0.0

    @property
    def nbytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


class Spec(NamedTuple):
    """A table's definition. Version 1 of the checkpoint format lacks the fields with defaults.

    Attributes:
        seed: With an id, this decides the initial row.
        options: Every option of the optimizer, defaults included.
        initializer: From `_initializers.encode`.
        padding: The ids whose initial row is zeros.
    """

    name: str
    dim: int
    dtype: str
    init_std: float
    seed: int
    optimizer: str
    options: dict[str, Any]
    initializer: dict[str, Any] | None = None
    padding: tuple[int, ...] = ()
    admit_after: int = 1
    ttl: int | None = None
    capacity: int | None = None
    max_candidates: int | None = None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Spec":
        spec = cls(**{name: fields[name] for name in cls._fields if name in fields})
        return spec._replace(padding=tuple(spec.padding))

    @property
    def rule(self) -> Rule:
        return make_rule(f"table {self.name!r}", self.optimizer, **self.options)

    @property
    def parts(self) -> dict[str, Part]:
        dtype = DTYPES[self.dtype]
        states = initial_state(self.rule, torch.empty(1, 1, dtype=dtype, device="cpu"))
        return {WEIGHT: Part((self.dim,), dtype)} | {
            name: Part((self.dim,) * (state.dim() - 1), state.dtype, state.item())
            for name, state in states.items()
        }

    @property
    def initial_values(self) -> Tensor | None:
        return _initializers.decode(self.initializer, self.dim, DTYPES[self.dtype])

    @property
    def layout(self) -> str:
        """In words, all that stored rows depend on."""
        state = ", ".join(list(self.parts)[1:]) or "no state"
        return f"dim {self.dim}, {self.dtype}, {self.optimizer} ({state})"

    @property
    def policies(self) -> dict[str, int]:
        """Those that are not at their defaults."""
        pairs = ((name, getattr(self, name)) for name in POLICIES)
        return {name: value for name, value in pairs if value != self._field_defaults[name]}

    @property
    def evicts(self) -> bool:
        return self.ttl is not None or self.capacity is not None

    @property
    def bounds(self) -> dict[str, int]:
        """The most ids that the whole table may keep of each kind that has a limit."""
        bounds = {} if self.capacity is None else {"rows": self.capacity}
        if self.admit_after > 1:
            default = 2**20 if self.capacity is None else max(self.capacity // 2, 2**16)
            bounds["candidates"] = self.max_candidates or default
        return bounds


def checked_spec(op: str, spec: Spec) -> Spec:
    """The definition with plain values, and with defaults for the options that are not given."""
    check_name(op, spec.name)
    dim = check_integer(op, "dim", spec.dim, 1, 2**24)
    std = 1 / math.sqrt(dim) if spec.init_std is None else spec.init_std
    rule = make_rule(op, spec.optimizer, **spec.options)
    options = {option: getattr(rule, option) for option in RULES[spec.optimizer][1]}
    policies: dict[str, Any] = {
        name: check_integer(op, name, value, 1, limit)
        for name, limit in zip(POLICIES, _POLICY_LIMITS, strict=True)
        if (value := getattr(spec, name)) is not None
    }
    _initializers.decode(spec.initializer, dim, DTYPES[spec.dtype])
    return spec._replace(
        dim=dim,
        init_std=check_amount(op, "init_std", std),
        seed=check_integer(op, "seed", spec.seed, 0, 2**48 - 1),
        options={name: list(x) if isinstance(x, tuple) else x for name, x in options.items()},
        padding=tuple(check_integer(op, "padding", x, -(2**63), 2**63 - 1) for x in spec.padding),
        **{name: Spec._field_defaults[name] for name in POLICIES} | policies,
    )


def revised_spec(
    op: str, old: Spec | None, name: str, dim: int, seed: int, /, **given: Any
) -> Spec:
    """A table with the options that are given, and otherwise those of `old` or the defaults."""
    dtype = given.pop("dtype", None) or (DTYPES[old.dtype] if old else torch.get_default_dtype())
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{op}: dtype must be one of {', '.join(DTYPES)}, got {dtype!r}.")
    fields: dict[str, Any]
    fields = old._asdict() if old else {"seed": _table_seed(seed, name), "init_std": None}
    fields |= {"name": name, "dim": check_integer(op, "dim", dim, 1, 2**24)}
    initializer = given.pop("initializer", None)
    if initializer is not None and given.get("init_std") is not None:
        raise TypeError(f"{op}: pass initializer or init_std, not both.")
    if initializer is not None or given.get("init_std") is not None:
        fields["initializer"] = _initializers.encode(op, initializer, fields["dim"], dtype)
    fields |= {key: given.pop(key) for key in ("init_std", *POLICIES) if key in given}
    optimizer = given.pop("optimizer", old.optimizer if old else "adagrad")
    optimizer = getattr(optimizer, "_rule", optimizer)  # a class of padless.optim names its rule
    options = old.options | given if old and old.optimizer == optimizer else given
    fields |= {"dtype": dtype_name(dtype), "optimizer": optimizer, "options": options}
    if old and dtype_name(dtype) != old.dtype:  # the caller refuses this, by its layout
        fields["initializer"] = None
    return checked_spec(op, Spec(**fields))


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

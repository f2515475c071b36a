"""The classes that every column derives from."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from padless.columns._arguments import WrongTypeError, check_integer, check_key
from padless.columns._vocabulary import Vocabulary
from padless.ragged import Ragged

if TYPE_CHECKING:
    from padless.columns._features import Features
    from padless.columns._state import State

# Cached properties, which are among a column's attributes but not its settings.
_DERIVED = ("_definition", "_label", "inputs", "is_sequence", "state_name")


class FeatureColumn:
    """A description of one input to a model. It holds no trained state, and does not change.

    Attributes:
        name: Unique within a layer, where it decides the column's place.
    """

    name: str

    @cached_property
    def is_sequence(self) -> bool:
        """Whether it has a result for each step. By default, whether a column it holds does."""
        return any(parent.is_sequence for parent in parents(self))

    @cached_property
    def state_name(self) -> str:
        """Where its variables are kept. Columns that give the same one share them."""
        return self.name

    def create_state(self, state: State) -> None:
        """Create variables with `state.create_variable`. A layer calls this once."""

    def get_config(self) -> dict[str, Any]:
        """The settings that a saved layer records, and that must be the same when it is loaded.

        The values are columns or what JSON can hold. By default, the columns that this one holds.
        """
        return {name: value for name, value in _attributes(self) if any(_columns_in(value))}

    @cached_property
    def _definition(self) -> dict[str, Any]:
        kind = vars(type(self)).get("_type", f"custom {type(self).__name__}")
        sizes = {size: getattr(self, size, None) for size in ("width", "num_buckets")}
        described = {"type": kind, "name": self.name, "config": definition(self.get_config())}
        return described | {size: int(count) for size, count in sizes.items() if count is not None}

    @cached_property
    def _label(self) -> str:
        """Its key in an encoded batch. The digest refuses a batch encoded for other columns."""
        return _label(self.name, definition(self))


def first_label(column: FeatureColumn) -> str:
    """The label that 0.1.0 gave the column, when definitions had no `normalized_singly`."""

    def without(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without(item) for key, item in value.items() if key != "normalized_singly"}
        return [without(item) for item in value] if isinstance(value, list) else value

    return _label(column.name, without(definition(column)))


def _label(name: str, defined: Any) -> str:
    text = json.dumps(defined, sort_keys=True)
    return f"{name}__{hashlib.sha256(text.encode()).hexdigest()[:12]}"


class DenseColumn(FeatureColumn):
    """A column that gives a vector for each example, or for each step if `is_sequence`.

    A subclass has a `name` and a `width`, and defines `get_dense_tensor` or `get_dense_tensors`.

    Attributes:
        width: The length of the vector.
    """

    width: int

    @cached_property
    def inputs(self) -> Sequence[str | FeatureColumn] | None:
        """What `layer.encode` must prepare for this column.

        A key stands for `features[key]`, a categorical column for `features.bags(column)`, and a
        dense column for its own inputs. The default, None, takes all that might be needed: the
        columns that this one holds, the keys among its attributes, and every numeric feature.
        """
        return None

    def get_dense_tensor(self, features: Features, state: State) -> Tensor | Ragged:
        """The `[B, width]` result; for a sequence column, a Ragged of `[N, width]` steps."""
        if computed_with(self) is None:
            raise NotImplementedError(f"{type(self).__name__} must define get_dense_tensor.")
        return self.get_dense_tensors([self], features, state)

    @classmethod
    def get_dense_tensors(
        cls, columns: Sequence[Any], features: Features, state: State
    ) -> Tensor | Ragged:
        """The results of several columns, side by side in the order given.

        If a class defines this, a layer calls it once with all its columns of that class.
        """
        raise NotImplementedError(f"{cls.__name__} does not define get_dense_tensors.")


class CategoricalColumn(FeatureColumn):
    """A column that turns each example into ids, for an embedding or an indicator to use.

    A subclass has a `name` and `num_buckets`, and defines `ids`.

    Attributes:
        num_buckets: The ids run from 0 to one less than this.
    """

    num_buckets: int
    _all_match: ClassVar[bool] = False  # true if no id is ever negative

    def ids(self, batch: Any) -> Ragged:
        """Each example's int64 ids. A negative one, as for an unknown word, matches no bucket.

        A sequence column gives an id for each step, or a bag of them as a second level.
        """
        raise NotImplementedError(f"{type(self).__name__} must define ids.")

    def weights(self, batch: Any) -> Ragged | None:
        """A weight for each of `ids(batch)`, or None if the column has none."""
        return None

    def get_config(self) -> dict[str, Any]:
        """By default every attribute that holds data, since the ids may depend on any."""
        return {name: value for name, value in _attributes(self) if _is_data(value)}


class BuiltIn(FeatureColumn):
    """A frozen dataclass whose fields are the arguments of the function that `_type` names."""

    _type: str

    def get_config(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields if field.compare}


def check_categorical(op: str, column: object) -> CategoricalColumn:
    if not isinstance(column, CategoricalColumn):
        raise WrongTypeError(f"{op}: expected a categorical column, got {column!r:.80}.")
    check_described(op, column, "num_buckets")
    return column


def check_described(op: str, column: FeatureColumn, size: str) -> None:
    """Check that a column, which may be a user's, has a name and the attribute `size`."""
    where = f"{op}, {type(column).__name__}"
    check_key(where, "name", getattr(column, "name", None))
    check_integer(where, size, getattr(column, size, None), 1)


def computed_with(column: DenseColumn) -> type[DenseColumn] | None:
    """The class whose `get_dense_tensors` serves `column`, or None if it is computed alone."""
    for cls in type(column).__mro__:
        if cls is not DenseColumn and "get_dense_tensors" in vars(cls):
            return cls
        if "get_dense_tensor" in vars(cls):
            break
    return None


def parents(column: FeatureColumn) -> list[FeatureColumn]:
    """The columns that `column` holds, as attributes or in lists and dicts that are."""
    return [parent for _, value in _attributes(column) for parent in _columns_in(value)]


def ancestry(column: FeatureColumn) -> Iterator[FeatureColumn]:
    """Yield `column`, and then every column that it is built from, depth first.

    Example:
        >>> from padless import columns
        >>> item = columns.embedding_column(columns.categorical_column_with_identity("item", 9), 4)
        >>> [column.name for column in ancestry(item)]
        ['item_embedding', 'item']
    """
    yield column
    for parent in parents(column):
        yield from ancestry(parent)


def definition(value: Any) -> Any:
    """A column, or one of its settings, as JSON data. Any function is `"function"`."""
    if isinstance(value, FeatureColumn):
        return value._definition
    if isinstance(value, Vocabulary):
        return {"size": len(value), "vocabulary": value.digest}
    if hasattr(value, "tolist"):
        return definition(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): definition(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        items = sorted(value, key=repr) if isinstance(value, Set) else value
        return [definition(item) for item in items]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "function" if callable(value) else value


def _attributes(column: FeatureColumn) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(column).items() if name not in _DERIVED]


def _columns_in(value: Any) -> Iterator[FeatureColumn]:
    items = value.values() if isinstance(value, dict) else value
    for item in items if isinstance(value, list | tuple | dict) else [value]:
        if isinstance(item, FeatureColumn):
            yield item


def _is_data(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple | Set):
        return all(map(_is_data, value.values() if isinstance(value, Mapping) else value))
    if hasattr(value, "tolist"):
        return _is_data(value.tolist())
    return isinstance(value, FeatureColumn | str | bytes | int | float | None)

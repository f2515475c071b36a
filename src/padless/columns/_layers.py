"""The modules that turn a batch into model input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from padless.columns import _saving
from padless.columns._arguments import WrongTypeError
from padless.columns._base import (
    CategoricalColumn,
    DenseColumn,
    ancestry,
    check_described,
    computed_with,
)
from padless.columns._encoder import Encoder
from padless.columns._features import Features, check_same_rows
from padless.columns._state import State
from padless.ragged import Ragged

Layer = TypeVar("Layer", bound="FeatureLayer")


class FeatureLayer(nn.Module):
    _sequences: ClassVar[bool]
    _saved: bytes | None  # the definitions, once they have been asked for

    def __init__(
        self,
        feature_columns: Iterable[DenseColumn],
        trainable: bool = True,
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self._encoder = Encoder([])
        columns = self._checked(feature_columns)
        self.state = State(torch.empty(0, device=device, dtype=dtype), trainable)
        self.state._build(columns, None, set())
        self._arrange(columns)

    @property
    def columns(self) -> list[DenseColumn]:
        """The columns, in the order of their results: that of their names."""
        return list(self._columns)

    @property
    def width(self) -> int:
        """The sum of the columns' widths."""
        return sum([column.width for column in self._columns])

    @property
    def encode(self) -> Callable[[Any], dict[str, Any]]:
        """`layer.encode(batch)` does the work on strings and ids, ahead of calling the layer.

        The result is a dict of tensors and Raggeds, each with a row for each example, that the
        layer takes in place of the batch. `layer.encode` can be sent to a DataLoader's workers,
        and takes none of the layer's state with it.
        """
        return self._encoder

    def replace_columns(self: Layer, fn: Callable[[DenseColumn], DenseColumn | None]) -> Layer:
        """Swap each column for `fn(column)`, in place. If that fails, nothing has changed.

        A column for which `fn` returns the column itself, or None, keeps its state, down to the
        Parameter objects. So does one that its replacement wraps. Other state is made afresh, and
        an optimizer must be told of it. `fn` can read the old from `layer.state`.

        Returns:
            The layer. Its width changes with the columns', and its order with their names.
        """
        results = [(column, fn(column)) for column in self._columns]
        columns = self._checked([old if new is None else new for old, new in results])
        state = State(torch.empty(0, device=self.state.device, dtype=self.state.dtype), True)
        state._trainable, state.training = self.state._trainable, self.state.training
        kept = {old.name for old, new in results if new is None or new is old}
        state._build(columns, self.state, kept)
        self._arrange(columns)
        self.state = state
        return self

    @classmethod
    def from_state_dict(
        cls: type[Layer],
        state_dict: Mapping[str, Any],
        prefix: str = "",
        *,
        columns: Iterable[DenseColumn] = (),
    ) -> Layer:
        """Rebuild a saved layer, with its columns, vocabularies and variables.

        Args:
            prefix: The layer's place in a whole model's state dict, such as `"features."`.
            columns: Those that hold code, which is not saved: custom columns, and any that uses a
                `normalizer_fn`.
        """
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if _saving.KEY not in own:
            found = [k.removesuffix(_saving.KEY) for k in state_dict if k.endswith(_saving.KEY)]
            raise ValueError(
                f"{cls.__name__}.from_state_dict: no layer is saved under the prefix {prefix!r}. "
                f"The candidates are {found}."
            )
        saved = _saving.Saved(cls.__name__, own[_saving.KEY])
        tables = [v for v in own.values() if isinstance(v, Tensor) and v.is_floating_point()]
        rebuilt = saved.rebuild(columns, "Pass it to from_state_dict in `columns`.")
        layer = cls(rebuilt, dtype=tables[0].dtype if tables else None)
        layer.load_state_dict(own)
        return layer

    def extra_repr(self) -> str:
        return f"{', '.join(column.name for column in self._columns)}; width={self.width}"

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self._saved_form()), dtype=torch.uint8)

    def _saved_form(self) -> bytes:
        if self._saved is None:
            self._saved = _saving.dump(self._columns)
        return self._saved

    def set_extra_state(self, state: Any) -> None:
        """`_load_from_state_dict` has dealt with it, since only that can report missing keys."""

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if prefix + _saving.KEY in state_dict:
            saved = _saving.Saved(type(self).__name__, state_dict[prefix + _saving.KEY])
            columns, swapped = saved.reconcile(self._columns)
            if swapped:
                self.state._follow(swapped)
                self._arrange(columns)
            ours = {column.name for column in columns}
            missing_keys += [f"{prefix}column {name}" for name in sorted(ours - set(saved.columns))]
            unexpected_keys += [f"{prefix}column {n}" for n in saved.columns if n not in ours]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _checked(self, feature_columns: Any) -> list[DenseColumn]:
        op = type(self).__name__
        if isinstance(feature_columns, Mapping):
            raise WrongTypeError(f"{op}: expected a list of columns, got a dict.")
        given = feature_columns if hasattr(feature_columns, "__iter__") else [feature_columns]
        columns: dict[str, DenseColumn] = {}
        for column in given:
            if isinstance(column, CategoricalColumn) and not isinstance(column, DenseColumn):
                raise WrongTypeError(
                    f"{op}: {column.name!r} is a categorical column. Wrap it in embedding_column "
                    "or indicator_column."
                )
            if not isinstance(column, DenseColumn):
                raise WrongTypeError(f"{op}: expected a DenseColumn, got {column!r:.80}.")
            check_described(op, column, "width")
            if column.is_sequence != self._sequences:
                kind, other = ("is not", "Dense") if self._sequences else ("is", "Sequence")
                raise ValueError(
                    f"{op}: {column.name!r} {kind} a sequence column. Use {other}Features for it."
                )
            if column.name in columns:
                raise ValueError(f"{op}: two columns have the duplicate name {column.name!r}.")
            columns[column.name] = column
        if not columns:
            raise ValueError(f"{op}: feature_columns is empty.")
        return [columns[name] for name in sorted(columns)]

    def _arrange(self, columns: list[DenseColumn]) -> None:
        """Plan the calls that compute the columns, and the joining of their results."""
        # A DataLoader may hold the encoder already, so it is changed in place.
        vars(self._encoder).update(vars(Encoder(columns)))
        for column in columns:
            for each in ancestry(column):
                # The compiler can read these, but not work them out.
                _ = each._label, each.is_sequence, each.state_name

        groups: dict[object, list[DenseColumn]] = {}
        runs: list[list[int]] = []  # of neighbours from one group: its number, and their width
        for column in columns:
            kind = computed_with(column) or column.name
            groups.setdefault(kind, []).append(column)
            number = list(groups).index(kind)
            if not runs or runs[-1][0] != number:
                runs.append([number, 0])
            runs[-1][1] += column.width
        self._columns = columns
        self._groups = [(isinstance(kind, type), group) for kind, group in groups.items()]
        self._run_order = [number for number, _ in runs]
        self._run_widths = [[w for n, w in runs if n == number] for number in range(len(groups))]
        self._saved = None

    def _compute(self, batch: Any, outputs: MutableMapping[Any, Any] | None) -> Any:
        state = self.state
        features = self._encoder.open(batch, state.device)
        results = [self._compute_group(*group, features) for group in self._groups]
        for (_, group), result in zip(self._groups, results, strict=True):
            check_same_rows(group[0], result, self._columns[0], results[0])
        blocks = [(r.values if self._sequences else r).to(state.dtype) for r in results]
        if len(blocks) == 1:
            joined = blocks[0]
        else:
            runs = [
                list(block.split(widths, dim=1)) if len(widths) > 1 else [block]
                for block, widths in zip(blocks, self._run_widths, strict=True)
            ]
            joined = torch.cat([runs[number].pop(0) for number in self._run_order], dim=1)
        out = results[0].with_values(joined) if self._sequences else joined
        if outputs is not None:
            ends = accumulate(column.width for column in self._columns)
            for column, end in zip(self._columns, ends, strict=True):
                outputs[column] = out[..., end - column.width : end]
        return out

    def _compute_group(self, together: bool, group: list[DenseColumn], features: Features) -> Any:
        first = group[0]
        if together:
            result = first.get_dense_tensors(group, features, self.state)
        else:
            result = first.get_dense_tensor(features, self.state)
        width = sum([column.width for column in group])
        kind, dims = (Ragged, 3) if self._sequences else (Tensor, 2)
        if not isinstance(result, kind) or result.ndim != dims or result.shape[-1] != width:
            found = f" of shape {list(result.shape)}" if hasattr(result, "shape") else ""
            raise ValueError(
                f"column {first.name!r} must give a {kind.__name__} of shape "
                f"[B, {'None, ' * (dims - 2)}{width}], got a {type(result).__name__}{found}."
            )
        return result


class DenseFeatures(FeatureLayer):
    """Turns a batch of raw features into one vector for each example.

    Args:
        feature_columns: Dense columns. Their results are joined in the order of their names.
        trainable: If false, no variable is trained.
        name: A label, which has no effect.

    Example:
        >>> from padless import columns
        >>> pet = columns.categorical_column_with_vocabulary_list("pet", ["cat", "dog"])
        >>> layer = DenseFeatures([columns.indicator_column(pet), columns.numeric_column("age")])
        >>> layer({"pet": ["dog", None], "age": [3, 11]}).tolist()
        [[3.0, 0.0, 1.0], [11.0, 0.0, 0.0]]
    """

    _sequences = False

    def forward(
        self, features: Any, cols_to_output_tensors: MutableMapping[Any, Tensor] | None = None
    ) -> Tensor:
        """The `[B, width]` result.

        Args:
            features: A dict of lists, arrays, tensors or Raggeds; a pandas, polars or Arrow frame;
                a list of dicts, one for each example; or the result of `encode`.
            cols_to_output_tensors: A dict to fill with each column's part of the result.
        """
        return self._compute(features, cols_to_output_tensors)


class SequenceFeatures(FeatureLayer):
    """As `DenseFeatures`, for sequence columns: one vector for each step of each example.

    Example:
        >>> from padless import columns
        >>> item = columns.sequence_categorical_column_with_hash_bucket("item", 100)
        >>> layer = SequenceFeatures([columns.embedding_column(item, 8)])
        >>> steps = layer({"item": [["hat", "cap"], []]})
        >>> steps.shape, steps.lengths.tolist()
        ((2, None, 8), [2, 0])
    """

    _sequences = True

    def forward(
        self, features: Any, cols_to_output_tensors: MutableMapping[Any, Ragged] | None = None
    ) -> Ragged:
        """A Ragged of `B` sequences, with values of shape `[N, width]`."""
        return self._compute(features, cols_to_output_tensors)

"""The modules that turn a batch into model input."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from padless import _torch
from padless.columns import _saving
from padless.columns._arguments import WrongTypeError
from padless.columns._base import (
    CategoricalColumn,
    DenseColumn,
    ancestry,
    check_described,
    computed_with,
)
from padless.columns._column_list import ColumnList
from padless.columns._encoder import Encoder
from padless.columns._features import Features, check_same_rows
from padless.columns._stacking import read_together
from padless.columns._state import State
from padless.ragged import Ragged

Layer = TypeVar("Layer", bound="FeatureLayer")

_LOADED = object()


class FeatureLayer(nn.Module):
    _sequences: ClassVar[bool]
    _saved: bytes | None  # the definitions, once they have been asked for
    _exposed: _saving.Exposed | None = None  # the same, once they are in a state dict
    _keep_order = False

    def __init__(
        self,
        feature_columns: Iterable[DenseColumn],
        trainable: bool = True,
        name: str | None = None,
        *,
        keep_order: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self._keep_order = bool(keep_order)
        self._encoder = Encoder([])
        _torch.own_buffers(self)[_saving.KEY] = None  # see `_finish_loading`
        self._non_persistent_buffers_set.add(_saving.KEY)
        columns = self._checked(feature_columns)
        self.state = State(torch.empty(0, device=device, dtype=dtype), trainable)
        self.state._build(columns, None, set())
        self._arrange(columns)

    @property
    def columns(self) -> list[DenseColumn]:
        """The columns, in the order of their results."""
        self._finish_loading()
        return list(self._columns)

    @property
    def _feature_columns(self) -> list[DenseColumn]:
        """TensorFlow's name for the columns. Assigning or editing it is as `replace_columns`."""
        return ColumnList(self, self.columns)

    @_feature_columns.setter
    def _feature_columns(self, feature_columns: Iterable[DenseColumn]) -> None:
        old, columns = {id(column) for column in self.columns}, self._checked(feature_columns)
        state = State(torch.empty(0, device=self.state.device, dtype=self.state.dtype), True)
        state._trainable, state.training = self.state._trainable, self.state.training
        state._build(columns, self.state, {column.name for column in columns if id(column) in old})
        self._arrange(columns)
        self.state = state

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
        self._finish_loading()
        return self._encoder

    def replace_columns(self: Layer, fn: Callable[[DenseColumn], DenseColumn | None]) -> Layer:
        """Swap each column for `fn(column)`, in place. If that fails, nothing has changed.

        A column for which `fn` returns the column itself, or None, keeps its state, down to the
        Parameter objects. So does one that its replacement wraps. Other state is made afresh, and
        an optimizer must be told of it. `fn` can read the old from `layer.state`.

        Returns:
            The layer. Its width changes with the columns', and its order with their names unless
            it has `keep_order`.
        """
        results = [(column, fn(column)) for column in self.columns]
        self._feature_columns = [old if new is None else new for old, new in results]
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
        tables = [
            v
            for k, v in own.items()
            if k != _saving.KEY and isinstance(v, Tensor) and v.is_floating_point()
        ]
        rebuilt = saved.rebuild(columns, "Pass it to from_state_dict in `columns`.")
        options: dict[str, Any] = {"keep_order": True} if saved.keep_order else {}
        layer = cls(rebuilt, dtype=tables[0].dtype if tables else None, **options)
        layer.load_state_dict(own)
        return layer

    def extra_repr(self) -> str:
        return f"{', '.join(column.name for column in self._columns)}; width={self.width}"

    def get_extra_state(self) -> Tensor:
        """The columns' definitions and vocabularies, as the state dict holds them."""
        saved = self._saved_form()
        if self._exposed is None:
            self._exposed = _saving.Exposed(saved)
            self._encoder._finish_loading = weakref.WeakMethod(self._finish_loading)
        return self._exposed.tensor

    def set_extra_state(self, state: Any) -> None:
        """Take the vocabularies from the result of a `get_extra_state`."""
        missing, unexpected = ([], []) if state is _LOADED else self._load_definitions(state)
        if missing or unexpected:
            warnings.warn(
                f"{type(self).__name__}: the saved layer lacks the columns {missing}, and has the "
                f"unexpected columns {unexpected}.",
                stacklevel=2,
            )

    @property
    def _extra_state(self) -> Tensor:
        """For loaders that look up each key of a state dict as an attribute."""
        return torch.frombuffer(bytearray(self._dumped()), dtype=torch.uint8)

    def _saved_form(self) -> bytes:
        self._finish_loading()
        return self._dumped()

    def _dumped(self) -> bytes:
        if self._saved is None:
            self._saved = _saving.dump(self._columns, self._keep_order)
        return self._saved

    def _finish_loading(self) -> None:
        """Take up definitions from the loaders that call no method of a module.

        torch.distributed.checkpoint overwrites the tensors of a state dict in place, and
        accelerate assigns to `_buffers`. The buffer is None otherwise, so that nothing broadcasts,
        averages or empties it.
        """
        written = _torch.own_buffers(self).get(_saving.KEY)
        if written is None and self._exposed is not None:
            written = _torch.own_buffers(self)[_saving.KEY] = self._exposed.take_written()
        if written is not None:  # if they are refused they stay, and every call raises
            self.set_extra_state(written)

    def _load_definitions(self, state: Any) -> tuple[list[str], list[str]]:
        """Returns the names of the columns that only this layer has, and only the saved one."""
        saved = _saving.Saved(type(self).__name__, state)
        columns, swapped = saved.reconcile(self._columns)
        if swapped:
            self.state._follow(swapped)
            self._arrange(columns)
        elif self._exposed is not None and state is not self._exposed.tensor:
            self._exposed.take_written()  # an earlier load, which this one replaces
        _torch.own_buffers(self)[_saving.KEY] = None
        ours = {column.name for column in columns}
        return sorted(ours - set(saved.columns)), [n for n in saved.columns if n not in ours]

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # Exporters walk a model before they trace it, which is the last chance to change it.
        if not torch.compiler.is_compiling():
            with suppress(RuntimeError):  # which the next call of the layer raises
                self._finish_loading()
        return super().named_modules(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        self._finish_loading()
        return super().__getstate__() | {"_exposed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _torch.own_buffers(self).setdefault(_saving.KEY, None)  # which 0.1.0 did not have
        self._non_persistent_buffers_set.add(_saving.KEY)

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
            missing, unexpected = self._load_definitions(state_dict[prefix + _saving.KEY])
            missing_keys += [f"{prefix}column {name}" for name in missing]
            unexpected_keys += [f"{prefix}column {name}" for name in unexpected]
            # torch passes this to `set_extra_state`, which would read it again and warn.
            state_dict = {**state_dict, prefix + _saving.KEY: _LOADED}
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
        return [columns[name] for name in (columns if self._keep_order else sorted(columns))]

    def _arrange(self, columns: list[DenseColumn]) -> None:
        """Plan the calls that compute the columns, and the joining of their results."""
        # A DataLoader may hold the encoder already, so it is changed in place.
        vars(self._encoder).update(vars(Encoder(columns)))
        for column in columns:
            for each in ancestry(column):
                # The compiler can read cached properties, but not compute them.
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
        self._saved = self._exposed = None

    def _compute(self, batch: Any, outputs: MutableMapping[Any, Any] | None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._finish_loading()
        state = self.state
        features = self._encoder.open(batch, state.device)
        if not torch.compiler.is_compiling():
            read_together(self._encoder._parts.items(), features)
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
        keep_order: Join the results in the order given instead.

    Example:
        >>> from padless import columns
        >>> pet = columns.categorical_column_with_vocabulary_list("pet", ["cat", "dog"])
        >>> layer = DenseFeatures([columns.indicator_column(pet), columns.numeric_column("age")])
        >>> layer({"pet": ["dog", None], "age": [3, 11]}).tolist()
        [[3.0, 0.0, 1.0], [11.0, 0.0, 0.0]]
    """

    _sequences = False

    def forward(
        self,
        features: Any,
        cols_to_output_tensors: MutableMapping[Any, Tensor] | None = None,
        training: bool | None = None,
    ) -> Tensor:
        """The `[B, width]` result.

        Args:
            features: A dict of lists, arrays, tensors or Raggeds; a pandas, polars or Arrow frame;
                a list of dicts, one for each example; or the result of `encode`.
            cols_to_output_tensors: A dict to fill with each column's part of the result.
            training: Ignored: `train()` and `eval()` set the mode.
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
        self,
        features: Any,
        cols_to_output_tensors: MutableMapping[Any, Ragged] | None = None,
        training: bool | None = None,
    ) -> Ragged:
        """A Ragged of `B` sequences, with values of shape `[N, width]`."""
        return self._compute(features, cols_to_output_tensors)

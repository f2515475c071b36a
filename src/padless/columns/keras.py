"""The feature layers as Keras 3 layers, for its torch back end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from padless.columns import _layers, _saving
from padless.columns._base import DenseColumn
from padless.columns._column_list import ColumnList
from padless.columns._embedding import EmbeddingColumn
from padless.columns._feature import nest
from padless.columns._rounding import to_floats
from padless.ragged import Ragged

# Keras reads this when it is first imported, and would otherwise look for TensorFlow.
os.environ.setdefault("KERAS_BACKEND", "torch")
try:
    import keras
except ImportError as error:
    raise ImportError(
        f"padless.columns.keras needs Keras 3 ({error}). Install padless[keras]."
    ) from error
if keras.backend.backend() != "torch":
    raise ImportError(
        f"padless.columns.keras needs Keras's torch back end, but it is on "
        f"{keras.backend.backend()!r}. Set KERAS_BACKEND=torch before importing keras."
    )

__all__ = ["DenseFeatures", "SequenceFeatures"]

# By the id of the parameter. A table that two layers share must be one variable, updated once.
_variables: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _Adapter(keras.layers.TorchModuleWrapper):  # type: ignore[misc]
    _wraps: ClassVar[type[_layers.FeatureLayer]]

    def __init__(
        self, feature_columns: Iterable[DenseColumn], *, keep_order: bool = False, **kwargs: Any
    ) -> None:
        module = self._wraps(feature_columns, keep_order=keep_order)
        self._check_dense(module.columns)
        # Casting the input to a half type would move numbers across the boundaries of buckets.
        super().__init__(module, **{**kwargs, "autocast": False})
        self.supports_masking = True

    @property
    def _feature_columns(self) -> list[DenseColumn]:
        """As the module's. Compile the model again after assigning it."""
        return ColumnList(self, self.module.columns)

    @_feature_columns.setter
    def _feature_columns(self, feature_columns: Iterable[DenseColumn]) -> None:
        columns = list(feature_columns)
        self._check_dense(columns)
        self.module._feature_columns = columns
        self._tracker.unlock()
        for variable in self.variables:
            self._untrack_variable(variable)
        self._track_module_parameters()
        self._tracker.lock()

    def _check_dense(self, columns: Iterable[DenseColumn]) -> None:
        for column in columns:
            if isinstance(column, EmbeddingColumn) and column.sparse:
                raise ValueError(
                    f"{type(self).__name__}: column {column.name!r} has sparse=True, but Keras's "
                    "optimizers take only dense gradients."
                )

    def _track_module_parameters(self) -> None:
        for parameter in self.module.parameters():
            variable = _variables.get(id(parameter))
            if variable is None:
                variable = keras.Variable(parameter, trainable=parameter.requires_grad)
                _variables[id(parameter)] = variable
            self._track_variable(variable)
        self.built = True

    def encode(self, batch: Any) -> dict[str, Any]:
        """A raw batch, or a whole data set, as the dict of NumPy arrays that `fit` takes.

        Keras has no ragged type, so lists are padded to their longest, with a mask beside them.
        """
        padded = _pad(self._encoded(batch))
        return {key: value.detach().cpu().numpy() for key, value in padded.items()}

    def make_inputs(self, batch: Any) -> dict[str, Any]:
        """A `keras.Input` for each entry of `encode(batch)`, to start a functional model from."""
        encoded = self._encoded(batch)
        shapes = {}
        for key, value in encoded.items():
            shapes[key] = value.shape[1:]
            for level in range(len(value._levels) if isinstance(value, Ragged) else 0):
                shapes[_mask_key(key, level)] = (None,) * (level + 1)
        return {
            key: keras.Input(shapes[key], dtype=str(value.dtype).removeprefix("torch."), name=key)
            for key, value in _pad(encoded).items()
        }

    def _encoded(self, batch: Any) -> dict[str, Any]:
        """`encode`, checked and cast to 32 bits, since Keras would cast it unchecked."""
        encoded = self.module.encode(batch)
        for key, value in encoded.items():
            if isinstance(value, list):
                raise TypeError(
                    f"a custom column reads the strings of feature {key!r}, which Keras cannot "
                    "carry. Turn them into ids in a CategoricalColumn."
                )
            flat = value.flat_values if isinstance(value, Ragged) else value
            if value.dtype.is_floating_point or key.endswith("_values"):
                floats = to_floats(f"{key!r}", flat, torch.float32)
                encoded[key] = nest(floats, value._levels) if flat is not value else floats
                continue
            encoded[key] = value.to(torch.int32)
            if (cut := flat[flat != flat.int()]).numel():
                raise ValueError(f"{key!r} holds {int(cut[0])}, but Keras's integers are int32.")
        return encoded

    def _run(self, inputs: Mapping[str, Any], training: bool | None, steps: int | None) -> Tensor:
        if not isinstance(inputs, Mapping):
            raise TypeError(f"a feature layer takes a dict of arrays, got {type(inputs).__name__}.")
        dtype = getattr(torch, self.compute_dtype)
        for value in inputs.values():
            if value.is_meta:  # which is how Keras finds the shapes in a subclassed model
                sizes = [] if steps is None else [steps]
                return value.new_empty(value.shape[0], *sizes, self.module.width, dtype=dtype)
        out = self.module.train(bool(training))(_unpad(inputs))
        return (out if steps is None else out.to_padded(length=steps)).to(dtype)

    def get_config(self) -> dict[str, Any]:
        config = keras.layers.Layer.get_config(self)
        config.pop("autocast", None)
        return config | {"feature_columns": self.module._saved_form().decode()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> _Adapter:
        stored = torch.frombuffer(bytearray(config["feature_columns"].encode()), dtype=torch.uint8)
        advice = "Build the model in code, and call load_weights."
        saved = _saving.Saved(cls.__name__, stored)
        columns = saved.rebuild((), advice)
        rest = {key: value for key, value in config.items() if key != "feature_columns"}
        return cls(columns, keep_order=saved.keep_order, **rest)


@keras.saving.register_keras_serializable("padless")
class DenseFeatures(_Adapter):
    """`padless.columns.DenseFeatures`, which is its `module`, as a Keras layer.

    It takes the result of its `encode`, or a dict of arrays if every feature is numeric.
    """

    _wraps = _layers.DenseFeatures

    def call(self, inputs: Mapping[str, Any], training: bool | None = None) -> Tensor:
        return self._run(inputs, training, None)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return None, self.module.width

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None


@keras.saving.register_keras_serializable("padless")
class SequenceFeatures(_Adapter):
    """`padless.columns.SequenceFeatures`, which is its `module`, as a Keras layer.

    It takes the result of its `encode`, and gives `[B, T, width]` with a Keras mask.
    """

    _wraps = _layers.SequenceFeatures

    def call(self, inputs: Mapping[str, Any], training: bool | None = None) -> Tensor:
        return self._run(inputs, training, self.compute_mask(inputs, None).shape[1])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return None, None, self.module.width

    def compute_mask(self, inputs: Mapping[str, Any], previous_mask: Any) -> Any:
        encoder = self.module.encode
        for key in (*encoder._parts, *encoder._keys, *(encoder._guesses or ())):
            if _mask_key(key, 0) in inputs:
                return inputs[_mask_key(key, 0)]
        raise ValueError(
            f"SequenceFeatures: pass the result of this layer's encode, got keys {list(inputs)}."
        )


def _mask_key(key: str, level: int) -> str:
    return f"{key}_mask{level}"


def _pad(encoded: Mapping[str, Any]) -> dict[str, Tensor]:
    padded = {}
    for key, value in encoded.items():
        padded[key] = value.to_padded() if isinstance(value, Ragged) else value
        levels = value._levels if isinstance(value, Ragged) else ()
        for level, offsets in enumerate(levels):
            ones = torch.ones(int(offsets[-1]), dtype=torch.bool, device=offsets.device)
            padded[_mask_key(key, level)] = nest(ones, levels[: level + 1]).to_padded(False)
    return padded


def _unpad(inputs: Mapping[str, Any]) -> dict[str, Any]:
    batch = dict(inputs)
    for key, values in inputs.items():
        masks = [
            batch.pop(name) for name in (_mask_key(key, 0), _mask_key(key, 1)) if name in batch
        ]
        if masks:
            values = Ragged.from_lengths(values[masks[-1]], _lengths(masks))
            batch[key] = values if len(masks) == 1 else Ragged.from_lengths(values, masks[0].sum(1))
    return batch


def _lengths(masks: list[Tensor]) -> Tensor:
    """The lengths of the innermost lists."""
    counts = masks[-1].sum(-1)
    return counts if len(masks) == 1 else counts[masks[0]]

"""The list behind `layer._feature_columns`."""

from collections.abc import Callable, Iterable
from typing import Any

from padless.columns._base import DenseColumn


class ColumnList(list[DenseColumn]):
    """A layer's `_feature_columns`. Each change to the list is assigned back to the layer."""

    def __init__(self, layer: Any, columns: Iterable[DenseColumn]) -> None:
        super().__init__(columns)
        self._layer = layer

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a copy belongs to no layer


def _assigning(name: str) -> Callable[..., Any]:
    def method(self: ColumnList, *args: Any, **kwargs: Any) -> Any:
        result = getattr(list, name)(self, *args, **kwargs)
        self._layer._feature_columns = list(self)
        return result

    return method


for (
    _name
) in "__setitem__ __delitem__ __iadd__ append extend insert pop remove sort reverse".split():  # noqa: SIM905
    setattr(ColumnList, _name, _assigning(_name))

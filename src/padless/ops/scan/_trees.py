"""Tensors in tuples, lists and dicts, where None holds nothing."""

from collections.abc import Iterator
from typing import Any


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Append the leaves, and return the tree with `...` in place of each."""
    if isinstance(tree, (tuple, list)):
        return _like(tree, [flatten(part, leaves) for part in tree])
    if isinstance(tree, dict):
        return {key: flatten(tree[key], leaves) for key in sorted(tree, key=str)}
    if tree is None:
        return None
    leaves.append(tree)
    return ...


def unflatten(skeleton: Any, leaves: Iterator[Any]) -> Any:
    if skeleton is ...:
        return next(leaves)
    if isinstance(skeleton, dict):
        return {key: unflatten(part, leaves) for key, part in skeleton.items()}
    return skeleton and _like(skeleton, [unflatten(part, leaves) for part in skeleton])


def describe(skeleton: Any) -> str:
    """In words that do not tell a list from a tuple."""
    if isinstance(skeleton, (tuple, list)):
        return f"({', '.join(map(describe, skeleton))}{',' * (len(skeleton) == 1)})"
    if isinstance(skeleton, dict):
        return f"{{{', '.join(f'{key!r}: {describe(part)}' for key, part in skeleton.items())}}}"
    return "None" if skeleton is None else "tensor"


def _like(sequence: Any, parts: list[Any]) -> Any:
    kind = type(sequence)
    return kind(parts) if kind in (tuple, list) or not hasattr(kind, "_fields") else kind(*parts)

"""The package's errors, and how an error passes from one rank to the others."""

from typing import Any


class ClusterError(RuntimeError):
    """A rank died, froze or failed, or the trainers' calls disagree."""


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, incomplete, or does not fit the tables. Nothing was changed."""


_KEPT = {kind.__name__: kind for kind in (CheckpointError, MemoryError, TypeError, ValueError)}


def describe(error: Exception, rank: int) -> dict[str, Any]:
    if isinstance(error, OSError) and error.errno:
        file = None if error.filename is None else str(error.filename)
        return {"errno": error.errno, "text": f"{error.strerror} on rank {rank}", "file": file}
    kind = type(error).__name__
    text = str(error) if kind in _KEPT else f"{kind}: {error}"
    return {"kind": kind, "text": f"{text} (on rank {rank})"}


def revive(described: dict[str, Any]) -> Exception:
    if "errno" in described:
        return OSError(described["errno"], described["text"], described["file"])
    return _KEPT.get(described["kind"], ClusterError)(described["text"])

"""A checkpoint's directory: which of its folders are in use, and the locks between jobs.

A folder holds a staged manifest from the start of its save until the commit renames that out of it.
So what a killed save left can be told from a checkpoint whose manifest has been lost.
"""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from padless.distributed import _manifest
from padless.distributed._errors import CheckpointError
from padless.distributed._files import check_present, sync_folder
from padless.distributed._manifest import Manifest

T = TypeVar("T")
_READ_ATTEMPTS = 20


@contextmanager
def locked(folder: Path, exclusive: bool) -> Iterator[bool]:
    """Lock a folder, and yield False if another job's lock is in the way. It does not wait."""
    with ExitStack() as stack:
        free = True
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child has a copy
        except BlockingIOError:
            free = False
        except (ImportError, OSError):  # the folder is gone, or the system has no such locks
            pass
        yield free


def manifest_bytes(path: Path) -> bytes:
    try:
        return (path / _manifest.NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


def new_folder(path: Path, step: int, locks: ExitStack) -> str:
    """Make the folder for a save, and keep other jobs from saving until `locks` is closed."""
    if (old := manifest_bytes(path)) and _manifest.FORMAT.encode() not in old.replace(b"\0", b""):
        file = path / _manifest.NAME
        raise CheckpointError(f"save: {file} is not a checkpoint's. Move it, or save elsewhere.")
    path.mkdir(parents=True, exist_ok=True)
    if not locks.enter_context(locked(path, exclusive=True)):
        raise CheckpointError(f"save: another job is saving to {path}. Give each job its own.")
    sync_folder(path.parent)
    remove_unused(path)
    folder = path / f"step-{step}-{secrets.token_hex(8)}"
    folder.mkdir()
    (folder / _manifest.NAME).touch()
    return folder.name


def remove_unused(path: Path) -> None:
    """Remove what unfinished saves left, and what older ones did unless a job is loading it."""
    try:
        used = _manifest.folders(_manifest.read(path))
    except (CheckpointError, FileNotFoundError):
        used = [folder.name for folder in _folders(path) if _was_committed(folder)]
    else:
        for name in used[:-1]:  # only the last link's extra state is ever read
            with locked(path / name, exclusive=True) as free, suppress(OSError):
                for file in (path / name).glob("extra-*.safetensors") if free else ():
                    file.unlink()
    for folder in _folders(path):
        if folder.name not in used:
            remove(folder)


def remove(folder: Path) -> None:
    with locked(folder, exclusive=True) as free, suppress(OSError):
        if free:
            for file in folder.glob("*.safetensors"):  # a staged manifest must be the last to go
                file.unlink()
            shutil.rmtree(folder)


def read_manifest(path: Path) -> Manifest:
    """The manifest. FileNotFoundError means that no save has ever been completed."""
    with suppress(FileNotFoundError):
        return _manifest.read(path)
    for folder in filter(_was_committed, _folders(path)):
        raise CheckpointError(
            f"{path / _manifest.NAME} is missing, but {folder.name} holds a save that was "
            "completed. Restore the manifest or, to start afresh, remove the directory."
        )
    raise nothing_saved(path)


def nothing_saved(path: Path) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT, "No checkpoint has been saved", str(path / _manifest.NAME)
    )


def check_complete(path: Path, manifest: Manifest) -> None:
    for folder, entry in _manifest.files(manifest):
        check_present(path / folder, entry)


def lock_for_reading(path: Path, manifest: Manifest, locks: ExitStack) -> None:
    for folder in _manifest.folders(manifest):
        locks.enter_context(locked(path / folder, exclusive=False))


def version(path: Path) -> str:
    """A digest that changes with each save."""
    with suppress(OSError):
        return hashlib.sha256(manifest_bytes(path)).hexdigest()
    return ""


def consistently(path: Path, version: Callable[[], Any], read: Callable[[ExitStack], T]) -> T:
    """`read(locks)`, again if it fails after another job's save has changed the `version()`."""
    for _ in range(_READ_ATTEMPTS):
        before = version()
        try:
            with ExitStack() as locks:
                return read(locks)
        except CheckpointError:
            if version() == before:
                raise
    raise CheckpointError(f"{path} was replaced by another job during {_READ_ATTEMPTS} loads.")


def _folders(path: Path) -> list[Path]:
    return [each for each in path.glob("step-*") if _manifest.FOLDER.fullmatch(each.name)]


def _was_committed(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) and not (folder / _manifest.NAME).exists()

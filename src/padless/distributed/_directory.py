"""A checkpoint's directory: which of its folders are in use, and the locks between jobs.

A folder holds a staged manifest from the start of its save until the commit renames that out of it.
So what a killed save left can be told from a checkpoint whose manifest has been lost.
"""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from padless.distributed import _manifest
from padless.distributed._errors import CheckpointError
from padless.distributed._files import sync_folder


@contextmanager
def locked(folder: Path, exclusive: bool) -> Iterator[bool]:
    """Lock a folder, and yield False if another job's lock is in the way. It does not wait."""
    with ExitStack() as stack:
        free = True
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child has a copy
        except BlockingIOError:
            free = False
        except OSError:  # the folder is gone, or its file system has no such locks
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
    """Remove the folders of unfinished saves, and of older ones that no job is loading."""
    try:
        used = {_manifest.read(path)["folder"]}
    except (CheckpointError, FileNotFoundError):
        used = {folder.name for folder in _folders(path) if _was_committed(folder)}
    for folder in _folders(path):
        if folder.name not in used:
            remove(folder)


def remove(folder: Path) -> None:
    with locked(folder, exclusive=True) as free, suppress(OSError):
        if free:
            for file in folder.glob("*.safetensors"):  # a staged manifest must be the last to go
                file.unlink()
            shutil.rmtree(folder)


def no_manifest(path: Path) -> Exception:
    """The error for a directory that has no manifest."""
    file = path / _manifest.NAME
    for folder in filter(_was_committed, _folders(path)):
        return CheckpointError(
            f"{file} is missing, but {folder.name} holds a save that was completed. Restore the "
            "manifest or, to start afresh, remove the directory."
        )
    return FileNotFoundError(errno.ENOENT, "No checkpoint has been saved", str(file))


def _folders(path: Path) -> list[Path]:
    return [each for each in path.glob("step-*") if _manifest.FOLDER.fullmatch(each.name)]


def _was_committed(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) and not (folder / _manifest.NAME).exists()

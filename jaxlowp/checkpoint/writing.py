"""Writes a file so that a kill, a full disk or another writer leaves the old one intact.

A writer works in a scratch folder of its own, and holds a lock beside it for as long as it lives.
"""

import contextlib
import errno
import os
import pathlib
import platform
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxlowp._types import Leaf
from jaxlowp.checkpoint.documents import check_items

SCRATCH_PREFIX = ".jaxlowp"  # how the names of our scratch folders and locks start
_THIS_HOST = f"{SCRATCH_PREFIX}-{zlib.crc32(platform.node().encode()):08x}"
_LONGEST_WRITE = 24 * 60 * 60  # in seconds


def on_host(x: Leaf) -> np.ndarray:
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError(
            "It is sharded across processes, and one process writes the whole file. Save it with "
            "orbax, or first gather it with jax.experimental.multihost_utils.process_allgather."
        )
    return np.asarray(x)


def write_file(
    path: pathlib.Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]
) -> None:
    import safetensors.numpy

    # The library writes an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    try:
        safetensors.numpy.save_file(dense, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    with path.open("rb") as file:  # no file may replace another unless we can read it back
        check_items(file.read(int.from_bytes(file.read(8), "little")))


@contextlib.contextmanager
def reported_as(target: pathlib.Path) -> Iterator[None]:
    """Names the user's path in errors about our hidden ones."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise type(error)(f"{target} was not written: {error}") from error
        elsewhere = error.filename and SCRATCH_PREFIX not in str(error.filename)
        name = error.filename if elsewhere else str(target)
        raise OSError(error.errno, error.strerror, name) from error


def check_writable(path: pathlib.Path) -> None:
    """Refuses a read-only file, which a rename would replace without asking."""
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))


def finish(path: pathlib.Path, old: pathlib.Path) -> None:
    """Flushes a file to disk, and gives it the old one's permissions, or else the usual ones."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (usual := pathlib.Path(folder, "usual")).touch()
        shutil.copymode(old if old.exists() else usual, path)


@contextlib.contextmanager
def replacing_file(path: pathlib.Path, force: bool = True) -> Iterator[pathlib.Path]:
    """Yields a path to write to, which then becomes `path` in one step.

    Without `force`, that step fails if `path` exists by then.
    """
    check_writable(path := path.resolve())
    with reported_as(path):
        path.parent.stat()  # or the lock would create a missing folder
        clear_abandoned(path.parent)
        with _owning(path.parent / f"{_THIS_HOST}-{secrets.token_hex(8)}.lock", -1) as scratch:
            scratch.mkdir(0o700)
            yield (new := scratch / "new")
            finish(new, path)
            (os.replace if force else _publish_unless_taken)(new, path)


def _publish_unless_taken(new: pathlib.Path, path: pathlib.Path) -> None:
    try:
        os.link(new, path)
    except OSError:  # The name is taken, or there are no hard links, as on exFAT and cloud drives.
        with locked(path.with_name(f"{SCRATCH_PREFIX}-publish.lock"), -1):
            if os.path.lexists(path):
                raise FileExistsError("Another writer came first; --force replaces it.") from None
            os.replace(new, path)


@contextlib.contextmanager
def locked(lock: pathlib.Path, timeout: float) -> Iterator[None]:
    """Holds a lock, and leaves no file behind. The system releases the lock of a killed process."""
    import filelock

    with filelock.FileLock(lock, timeout=timeout):
        try:
            yield
        finally:
            # A waiter that opened this file sees that it is gone. Windows removes it by itself.
            with contextlib.suppress(OSError):
                lock.unlink()


@contextlib.contextmanager
def _owning(lock: pathlib.Path, timeout: float) -> Iterator[pathlib.Path]:
    """Yields the path of the scratch folder that a lock guards, and then removes that folder."""
    scratch = lock.with_suffix(".partial")
    with locked(lock, timeout):
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def clear_abandoned(folder: pathlib.Path) -> None:
    """Removes the scratch of the writers of files in `folder` that were killed."""
    for path in list(folder.glob(f"{SCRATCH_PREFIX}-*")):
        lock = path.with_suffix(".lock")
        with contextlib.suppress(OSError):  # such as the timeout on a live writer's lock
            # Some shared file systems show a lock as free on every host but its holder's.
            is_remote = not lock.name.startswith(_THIS_HOST) and lock.exists()
            may_live = is_remote and time.time() - lock.stat().st_mtime < _LONGEST_WRITE
            if path.suffix in (".lock", ".partial") and not may_live:
                with _owning(lock, timeout=0):
                    pass

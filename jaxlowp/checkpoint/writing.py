"""Writes a file so that a kill or a full disk leaves the old one intact."""

import contextlib
import errno
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

import jax
import numpy as np

from jaxlowp._types import Leaf
from jaxlowp.checkpoint.documents import check_items

SCRATCH_PREFIX = ".jaxlowp"  # how the names of our scratch folders and locks start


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
def replacing_file(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write to, which then takes the place of `path` in one step."""
    check_writable(path := path.resolve())
    with (
        reported_as(path),
        tempfile.TemporaryDirectory(".partial", f"{SCRATCH_PREFIX}-", path.parent) as d,
    ):
        yield (new := pathlib.Path(d, "new"))
        finish(new, path)
        os.replace(new, path)

"""Writes files so that a kill or a full disk leaves the old ones whole."""

import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterator

import numpy as np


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


@contextlib.contextmanager
def _scratch(inside: pathlib.Path, target: pathlib.Path) -> Iterator[pathlib.Path]:
    try:
        with tempfile.TemporaryDirectory(".partial", ".jaxlowp-", inside) as scratch:
            yield pathlib.Path(scratch)
    except OSError as error:
        if error.errno is None:
            raise OSError(f"{target} was not written: {error}") from error
        elsewhere = error.filename and ".jaxlowp-" not in str(error.filename)
        name = error.filename if elsewhere else str(target)
        raise OSError(error.errno, error.strerror, name) from error


def _finish(path: pathlib.Path, old: pathlib.Path) -> None:
    """Flushes a file to disk, and gives it the old one's permissions, or else the usual ones."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (usual := pathlib.Path(folder, "usual")).touch()
        shutil.copymode(old if old.exists() else usual, path)


@contextlib.contextmanager
def replacing_file(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write to, which then takes the place of `path` in one step."""
    path = path.resolve()
    with _scratch(path.parent, path) as scratch:
        yield scratch / "new"
        _finish(scratch / "new", path)
        os.replace(scratch / "new", path)


@contextlib.contextmanager
def replacing_files(
    folder: pathlib.Path, is_stale: Callable[[str], bool]
) -> Iterator[pathlib.Path]:
    """Yields a folder whose files then move into `folder`, displacing stale ones and no others."""
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _scratch(folder if folder.exists() else folder.parent, folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        names = sorted(path.name for path in new.iterdir())
        for name in names:
            _finish(new / name, folder / name)
        if not folder.exists():
            os.replace(new, folder)
            return
        # All old files leave before a new one comes, so no reader meets a mix of both.
        old.mkdir()
        leaving = [p for p in folder.iterdir() if p.name in names or is_stale(p.name)]
        if blocked := [path for path in leaving if path.is_dir()]:
            raise IsADirectoryError(f"{blocked[0]} is a folder.")
        moves = [(path, old / path.name) for path in leaving]
        _move_all_or_none(moves + [(new / name, folder / name) for name in names])


def _move_all_or_none(moves: list[tuple[pathlib.Path, pathlib.Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            os.replace(source, target)
            undo.callback(os.rename, target, source)
        undo.pop_all()

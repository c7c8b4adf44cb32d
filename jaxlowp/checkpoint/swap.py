"""Replaces the files of a folder, all or none, whatever signal, kill or other writer comes.

A writer holds the folder's lock, and works in one scratch folder:

    new/     the files to come
    old/     those that have left
    moving/  an empty file for each of those to come. While it exists, the swap can be undone

Whoever next gets the lock and finds `moving` undoes the swap. Each step of that can be repeated.
"""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Callable, Iterable, Iterator

from jaxlowp.checkpoint.writing import (
    SCRATCH_PREFIX,
    check_writable,
    clear_abandoned,
    finish,
    locked,
    reported_as,
)

CONFIG = "config.json"
_SCRATCH, _LOCK = f"{SCRATCH_PREFIX}.partial", f"{SCRATCH_PREFIX}.lock"


@contextlib.contextmanager
def replacing_files(
    folder: pathlib.Path,
    stale: Callable[[pathlib.Path], Iterable[pathlib.Path]],
    force: bool = True,
) -> Iterator[pathlib.Path]:
    """Yields a scratch folder whose files then replace the files `stale(folder)` in `folder`.

    Without `force`, the folder must be empty until then, and nothing is replaced.
    """
    folder = folder.resolve()
    if (existed := folder.exists()) and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")
    try:
        with reported_as(folder), _restored(folder, timeout=-1):
            clear_abandoned(folder)
            if not force:  # these checks come before the work, and not only after it
                check_empty(folder)
            _check_removable(stale(folder))
            (new := folder / _SCRATCH / "new").mkdir(parents=True)
            yield new
            _swap(folder, stale(folder), force)
    finally:
        with contextlib.suppress(OSError):  # `rmdir` fails if the folder is not empty.
            if not existed:
                folder.rmdir()


def check_empty(folder: pathlib.Path) -> None:
    if any(not path.name.startswith(SCRATCH_PREFIX) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Pass --force to replace its checkpoint.")


def is_swapping(folder: pathlib.Path) -> bool:
    return os.path.exists(folder / _SCRATCH / "moving")


def settle(folder: pathlib.Path) -> None:
    """Waits for a swap to end, or undoes it if its writer has died."""
    while is_swapping(folder):
        try:
            with contextlib.suppress(TimeoutError), _restored(folder, timeout=0.05):
                pass
        except OSError as error:
            raise OSError(
                f"{folder} is in the middle of a save, and restoring it failed: {error}"
            ) from error


@contextlib.contextmanager
def _restored(folder: pathlib.Path, timeout: float) -> Iterator[None]:
    """Holds the lock. Before and after, no swap is half done and no scratch is left."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK, timeout):
        _undo(folder)
        try:
            yield
        finally:
            _undo(folder)


def _swap(folder: pathlib.Path, stale: Iterable[pathlib.Path], force: bool) -> None:
    scratch = folder / _SCRATCH
    arriving = _files(scratch / "new")
    names = {*arriving, *(path.relative_to(folder) for path in stale)}
    leaving = _config_last(name for name in names if os.path.lexists(folder / name))[::-1]
    _check_removable(folder / name for name in leaving)
    for name in arriving:
        finish(scratch / "new" / name, folder / name)
        (scratch / "plan" / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / "plan" / name).touch()
    if not force:
        check_empty(folder)
        leaving = []
    os.replace(scratch / "plan", scratch / "moving")
    # All old files leave before a new one comes, so that other libraries meet no mix either.
    _move(leaving, folder, scratch / "old")
    _move(arriving, scratch / "new", folder)
    os.replace(scratch / "moving", scratch / "done")


def _undo(folder: pathlib.Path) -> None:
    scratch = folder / _SCRATCH
    if any(path.is_symlink() for path in (scratch, *scratch.glob("*"))):
        raise OSError(f"{scratch} holds links, so jaxlowp did not make it; remove it.")
    if is_swapping(folder):
        waiting = set(_files(scratch / "new"))
        gone = [name for name in _files(scratch / "moving") if name not in waiting]
        _move([name for name in gone[::-1] if (folder / name).exists()], folder, scratch / "new")
        _move(_files(scratch / "old"), scratch / "old", folder)
        os.replace(scratch / "moving", scratch / "done")
    if scratch.exists():
        shutil.rmtree(scratch)


def _check_removable(paths: Iterable[pathlib.Path]) -> None:
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder.")
        check_writable(path)


def _files(root: pathlib.Path) -> list[pathlib.Path]:
    return _config_last(path.relative_to(root) for path in root.rglob("*") if not path.is_dir())


def _config_last(names: Iterable[pathlib.Path]) -> list[pathlib.Path]:
    """Sorts the config last. Other libraries start from it, so all else must be there first."""
    return sorted(names, key=lambda name: (str(name) == CONFIG, name))


def _move(names: list[pathlib.Path], source: pathlib.Path, target: pathlib.Path) -> None:
    for name in names:
        # Readers undo swaps too, and a folder from a stranger could lead them anywhere.
        linked = any((root / p).is_symlink() for root in (source, target) for p in name.parents)
        if linked or any(part.startswith(".") for part in name.parts):
            raise OSError(f"{name} is hidden or lies behind links, so jaxlowp does not move it.")
        if os.path.lexists(target / name):
            raise FileExistsError(f"Something else wrote {name}; the old files are in {source}.")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, target / name)
        for parent in name.parents[:-1]:
            with contextlib.suppress(OSError):  # `rmdir` fails if the folder is not empty.
                (source / parent).rmdir()

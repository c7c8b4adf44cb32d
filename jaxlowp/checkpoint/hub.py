"""Finds a checkpoint on disk, or fetches just its files from the Hugging Face Hub."""

import contextlib
import glob
import os
import pathlib
import re
from collections.abc import Iterable, Iterator

from jaxlowp._checks import import_extra
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.companions import companions, files_in
from jaxlowp.checkpoint.folder import (
    INDEX,
    SETTINGS,
    SINGLE,
    check_inside,
    entry_file,
    named_entry,
    shards_of,
)
from jaxlowp.checkpoint.gguf.files import has_suffix, only_model, parts_of
from jaxlowp.checkpoint.swap import CONFIG


def locate(
    source: str | os.PathLike,
    revision: str | None = None,
    subfolder: str | os.PathLike | None = None,
    with_companions: bool = False,
) -> pathlib.Path:
    """A local file or folder. A string `owner/name` that is neither is downloaded.

    So is `owner/name/file.gguf`.
    """
    path, inside = pathlib.Path(source), pathlib.PurePosixPath(subfolder or "")
    check_inside(str(inside), "The subfolder")
    if path.exists():
        if revision is not None:
            raise ValueError(f"{source} is a local path, so it has no revision {revision!r}.")
        if not (path / inside).exists():
            raise FileNotFoundError(f"{source} has no subfolder {inside}.")
        return path / inside
    if isinstance(source, str) and has_suffix(source) and source.count("/") > 1:
        owner, name, file = source.split("/", 2)
        if not pathlib.Path(f"{owner}/{name}").exists():  # or it is a mistyped local path
            check_inside(file, "The file")
            source, inside = f"{owner}/{name}", inside / file
    is_repo = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    if not is_repo or str(source).endswith((".safetensors", ".gguf")):
        raise FileNotFoundError(f"{path} is not a file, a folder or a repo id (owner/name).")
    return _download(str(source), revision, inside, with_companions)


def _download(
    repo: str, revision: str | None, inside: pathlib.PurePosixPath, with_companions: bool
) -> pathlib.Path:
    hub = import_extra("huggingface_hub", "hub")

    def fetch(names: Iterable[str]) -> pathlib.Path:
        patterns = [glob.escape(str(inside / name)) for name in names]
        with _failure_of(repo):
            snapshot = hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
        return pathlib.Path(snapshot)

    def listing(cached: pathlib.Path) -> list[str]:
        try:
            with _failure_of(repo):
                paths = map(pathlib.PurePosixPath, hub.list_repo_files(repo, revision=revision))
        except OSError:
            warn(f"{repo} cannot be listed, so only its cached files are used.")
            return files_in(cached)
        return [str(path.relative_to(inside)) for path in paths if inside in path.parents]

    def fetch_gguf(name: str) -> pathlib.Path:
        if not (file := fetch(parts_of(name)) / inside / name).is_file():
            raise FileNotFoundError(f"{repo} has no file {inside / name}.")
        return file

    def fetch_any(names: Iterable[str]) -> pathlib.Path:
        try:
            return fetch(names)
        except OSError as error:
            # Offline, the library refuses a cache that lacks any of these, but other readers fetch
            # only what they need. The config is needed here too; weights are checked below.
            if not hasattr(error.__cause__, "snapshot_path"):
                raise
            return fetch([CONFIG])

    if has_suffix(name := inside.name):
        inside = inside.parent
        return fetch_gguf(name)
    snapshot = fetch_any([*SETTINGS, INDEX])
    # The snapshot is named by its commit. A branch could move between two downloads.
    folder, revision = snapshot / inside, snapshot.name
    if not (named := named_entry(folder)):
        fetch_any([SINGLE])
    names = [name for name in (SINGLE, INDEX) if (folder / name).exists()]
    if with_companions or not (named or names):
        names = listing(folder)
    if not named and (only := only_model(names, repo / inside)):
        return fetch_gguf(only)
    entry = named or entry_file([name for name in names if "/" not in name], repo / inside)
    wanted = [entry, *companions(names)] if with_companions else [entry]
    if missing := [name for name in wanted if not (folder / name).exists()]:
        fetch(missing)
    if entry.endswith(".json"):
        fetch(shards_of(folder / entry))
    return folder


@contextlib.contextmanager
def _failure_of(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library's errors share no base class
        cause = " ".join(str(error).split())
        raise OSError(f"{repo} is not a local path, and downloading it failed: {cause}") from error

"""Opens the files of a Hugging Face checkpoint as one set of tensors, all from one save."""

import contextlib
import pathlib
import re
from collections.abc import Collection
from typing import NamedTuple

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Settings
from jaxlowp.checkpoint.documents import expect, read_json
from jaxlowp.checkpoint.reading import MOST_OPEN_FILES, Stored, open_file
from jaxlowp.checkpoint.swap import CONFIG, is_swapping, settle

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
# Where quantizers describe their work: transformers, ModelOpt, GPTQ, AWQ and Mistral.
_QUANTIZERS_OWN = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
SETTINGS = CONFIG, *_QUANTIZERS_OWN, "params.json"
WEIGHTS_KEY = "transformers_weights"  # in a config, names a file to read instead of the usual ones
_ATTEMPTS = 100


class Folder(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]  # if there is only one file
    settings: dict[str, Settings]  # by the file's name


def folder_of(path: pathlib.Path) -> pathlib.Path:
    return path if path.is_dir() else path.parent


def open_folder(path: pathlib.Path, own_key: str) -> Folder:
    """Opens a folder, or a file in it. A file with `own_key` in its metadata needs no config."""
    folder = folder_of(path)
    for _ in range(_ATTEMPTS):
        settle(folder)
        before = _versions(folder)
        try:
            tensors, metadata = _open_tensors(path)
            if own_key in metadata:
                return Folder(tensors, metadata, _read_settings(folder, needed=()))
            settings = _read_settings(folder, needed=SETTINGS[:2])
        except (OSError, ValueError):
            if not is_swapping(folder) and _versions(folder) == before:
                raise
        else:
            if not is_swapping(folder) and _versions(folder) == before:
                return Folder(tensors, metadata, settings)
    raise OSError(f"{folder} was replaced each of the {_ATTEMPTS} times that it was opened.")


def _read_settings(folder: pathlib.Path, needed: Collection[str]) -> dict[str, Settings]:
    """A file with a name as common as `params.json` may be anything, so it can be unreadable."""
    settings = {}
    for name in SETTINGS:
        ignored = [FileNotFoundError] if name in needed else [OSError, ValueError]
        with contextlib.suppress(*ignored):
            settings[name] = read_json(folder / name)
    return settings


def _versions(folder: pathlib.Path) -> dict[str, tuple[int, int]]:
    versions = {}
    for name in (*SETTINGS, INDEX, SINGLE):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).lstat()
            versions[name] = status.st_ino, status.st_ctime_ns
    return versions


def named_entry(folder: pathlib.Path) -> str | None:
    """The file that holds the model or lists its shards, if the folder's config names one."""
    if (name := _read_settings(folder, needed=()).get(CONFIG, {}).get(WEIGHTS_KEY)) is None:
        return None
    with prefix_errors(folder / CONFIG):
        if not expect(name, str, WEIGHTS_KEY).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"{WEIGHTS_KEY} {name!r:.80} is no safetensors file or index.")
        check_inside(name, WEIGHTS_KEY)
    return name


def entry_file(names: Collection[str], place: object) -> str:
    """Picks from a folder's files the one that holds the model or lists its shards."""
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    files = [name for name in names if name.endswith(".safetensors")]
    if usual := [name for name in (SINGLE, INDEX) if name in names]:
        return usual[0]
    if len(indexes) == 1:
        return indexes[0]
    if len(files) != 1 or re.search(r"-of-(?!0*1\.)\d+", files[0]):
        found = f"{len(files)} other safetensors files" if files else "no safetensors file"
        raise FileNotFoundError(f"{place} has no {SINGLE} or {INDEX}, and {found}.")
    return files[0]


def _open_tensors(path: pathlib.Path) -> tuple[dict[str, Stored], dict[str, str]]:
    if not path.is_dir():
        return open_file(path)
    if (name := named_entry(path)) and not (path / name).is_file():
        raise FileNotFoundError(f"{path} lacks {name}, which {WEIGHTS_KEY} in its config names.")
    entry = path / (name or entry_file([file.name for file in path.iterdir()], path))
    return (_open_shards(entry, path), {}) if entry.suffix == ".json" else open_file(entry)


def shards_of(index: pathlib.Path) -> dict[str, set[str]]:
    """The names of the tensors in each shard."""
    listed: dict[str, set[str]] = {}
    with prefix_errors(index):
        for name, shard in expect(read_json(index).get("weight_map"), dict, "weight_map").items():
            listed.setdefault(expect(shard, str, f"The shard of {name}"), set()).add(name)
        for shard in listed:
            check_inside(shard, "The shard name")
    return listed


def check_inside(name: str, what: str) -> None:
    """Refuses a name that leaves the folder. It resolves no links, as the Hub's cache uses them."""
    where = pathlib.PureWindowsPath(name)
    if where.anchor or ".." in where.parts:
        raise ValueError(f"{what} {name!r} leaves the folder.")


def _open_shards(index: pathlib.Path, folder: pathlib.Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for count, (shard, names) in enumerate(shards_of(index).items()):
        if not (file := folder / shard).is_file():
            raise ValueError(f"{index}: The shard {shard} is missing.")
        part, _ = open_file(file, hold=count < MOST_OPEN_FILES)
        with prefix_errors(file):
            if absent := names - part.keys():
                raise ValueError(f"The index lists {min(absent)} here, but it is missing.")
            if twice := [name for name in part if name in tensors]:
                raise ValueError(f"{min(twice)} is also in another shard.")
        tensors |= part
    return tensors

"""Finds a Hugging Face checkpoint's files, and opens them as one set of tensors."""

import os
import pathlib
import re
from typing import Any

from jaxlowp._checks import blame, extra
from jaxlowp.checkpoint.reading import Stored, expect, open_file, read_json

INDEX, SINGLE, CONFIG = "model.safetensors.index.json", "model.safetensors", "config.json"
# The tokenizer, templates, licence and the like.
COMPANIONS = "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*"


def locate(source: str | os.PathLike) -> pathlib.Path:
    """A local file or folder. A string `owner/name` that is neither is downloaded."""
    path = pathlib.Path(source)
    if path.exists():
        return path
    is_repo = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    if not is_repo or path.suffix == ".safetensors":
        raise FileNotFoundError(f"{source} is not a file, a folder or a repo id (owner/name).")
    hub, patterns = extra("huggingface_hub", "hub"), [*COMPANIONS, "model*.safetensors"]
    try:
        folder = hub.snapshot_download(source, allow_patterns=patterns, ignore_patterns="*/*")
    except Exception as error:  # its errors share no base class
        cause = " ".join(str(error).split())
        raise OSError(
            f"{source} is not a local path, and downloading it failed: {cause}"
        ) from error
    return pathlib.Path(folder)


def folder_of(path: pathlib.Path) -> pathlib.Path:
    return path if path.is_dir() else path.parent


def read_config(path: pathlib.Path, name: str = CONFIG) -> dict[str, Any]:
    file = folder_of(path) / name
    return read_json(file) if file.exists() else {}


def open_tensors(path: pathlib.Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """All tensors, with the metadata if there is only one file."""
    if not path.is_dir():
        return open_file(path)
    if (path / SINGLE).exists():
        return open_file(path / SINGLE)
    if (path / INDEX).exists():
        return _open_shards(path / INDEX), {}
    files = sorted(path.glob("*.safetensors"))
    if len(files) != 1 or re.search(r"-of-(?!0*1\.)\d+", files[0].name):
        found = f"{len(files)} other safetensors files" if files else "no safetensors file"
        raise FileNotFoundError(f"{path} has no {SINGLE} or {INDEX}, and {found}.")
    return open_file(files[0])


def _open_shards(index: pathlib.Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    with blame(index):
        listed: dict[str, set[str]] = {}
        for name, shard in expect(read_json(index).get("weight_map"), dict, "weight_map").items():
            listed.setdefault(expect(shard, str, f"The shard of {name}"), set()).add(name)
        for shard in listed:
            # By name alone, since the hub's cache is made of links.
            where = pathlib.PureWindowsPath(shard)
            if where.anchor or ".." in where.parts:
                raise ValueError(f"The shard name {shard!r} leaves the folder.")
            if not (index.parent / shard).is_file():
                raise ValueError(f"The shard {shard} is missing.")
    for shard, names in listed.items():
        part, _ = open_file(index.parent / shard)
        with blame(index.parent / shard):
            if absent := names - set(part):
                raise ValueError(f"The index lists {min(absent)} here, but it is missing.")
            if twice := set(part) & set(tensors):
                raise ValueError(f"{min(twice)} is also in another shard.")
        tensors |= part
    return tensors

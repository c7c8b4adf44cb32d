"""Which files make up a GGUF model, going by their names."""

import contextlib
import os
import pathlib
import re
from collections.abc import Iterable

from jaxlowp.checkpoint.folder import named_entry
from jaxlowp.checkpoint.gguf.header import MAGIC
from jaxlowp.checkpoint.swap import is_swapping

_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def has_suffix(name: object) -> bool:
    return str(name).lower().endswith(".gguf")


def gguf_at(path: pathlib.Path) -> pathlib.Path | None:
    """The file itself, or the one GGUF model in a folder."""
    if path.is_dir():
        holds_safetensors = is_swapping(path) or named_entry(path)
        name = None if holds_safetensors else only_model(os.listdir(path), path)
        return path / name if name else None
    if has_suffix(path):
        return path
    # Ollama's files have no suffix. A safetensors file is missing while its folder is replaced.
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return path if file.read(len(MAGIC)) == MAGIC else None
    return None


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, from that of any one. Otherwise just the name."""
    if not (found := _PART.fullmatch(name)) or not int(found[2]):
        return [name]
    return [f"{found[1]}-{i + 1:05}-of-{found[2]}{found[3]}" for i in range(int(found[2]))]


def only_model(names: Iterable[str], place: object) -> str | None:
    """The GGUF model among the files of a folder, unless that has safetensors files or none."""
    names = list(names)
    if any(re.fullmatch(r"[^/]*\.safetensors(\.index\.json)?", name) for name in names):
        return None
    firsts = (_PART.sub(r"\1-00001-of-\2\3", name) for name in names if has_suffix(name))
    if len(models := sorted(set(firsts))) > 1:
        raise ValueError(
            f"{place} has {len(models)} GGUF files, so name one, as in {place}/{models[0]}. "
            f"They are {', '.join(models):.2000}."
        )
    return models[0] if models else None

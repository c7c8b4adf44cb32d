"""Reads JSON and the settings in it, trusting neither."""

import json
import pathlib
from collections.abc import Sequence
from types import UnionType

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Json, Settings

MAX_JSON_BYTES = 100_000_000  # the safetensors library's limit for a header
_MAX_JSON_DEPTH = 256
# Parsed, two bytes of brackets take 64. A tokenizer of 262,144 tokens needs half of this limit.
_MAX_JSON_ITEMS = 4_000_000


def expect(value: Json, kind: type | UnionType, what: str) -> Json:
    """Returns a value from a file, given that it has the right type."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is int):
        name = getattr(kind, "__name__", kind)
        raise ValueError(f"{what} must be of type {name}, not {value!r:.80}.")
    return value


def check_items(text: bytes | str) -> None:
    """Bounds the memory that parsing takes, as each item follows a bracket or a comma."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if sum(map(data.count, b"[{,")) > _MAX_JSON_ITEMS:
        raise ValueError(
            f"The JSON exceeds the limit of {_MAX_JSON_ITEMS:,} commas and opening brackets."
        )


def parse_json(text: bytes | str) -> Settings:
    check_items(text)
    too_deep = ValueError(f"The JSON is nested too deeply; the limit is {_MAX_JSON_DEPTH}.")
    try:
        level = [document := json.loads(text)]
    except RecursionError:
        raise too_deep from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"Invalid JSON: {error}.") from None
    for _ in range(_MAX_JSON_DEPTH):
        parents = [x for x in level if isinstance(x, dict | list)]
        level = [child for x in parents for child in (x.values() if isinstance(x, dict) else x)]
    if level:
        raise too_deep
    return expect(document, dict, "The JSON")


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("This is a Git LFS pointer, not the data; run `git lfs pull`.")


def _read(path: pathlib.Path) -> bytes:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"The file exceeds the limit of {MAX_JSON_BYTES:,} bytes.")
    refuse_lfs_pointer(data := path.read_bytes())
    return data


def read_json(path: pathlib.Path) -> Settings:
    with prefix_errors(path):
        return parse_json(_read(path))


def read_text(path: pathlib.Path) -> str:
    with prefix_errors(path):
        return _read(path).decode("utf-8-sig")


def setting(settings: Settings, name: str, supported: Sequence[Json]) -> Json:
    """A setting that must be one of `supported`. If it is absent, the first of them applies."""
    if (value := settings.get(name, supported[0])) not in supported:
        listed = ", ".join(repr(v) for v in supported if v is not None) or "none"
        raise ValueError(f"{name}={value!r:.80} is not supported. Supported: {listed}.")
    return supported[supported.index(value)]

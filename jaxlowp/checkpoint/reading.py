"""Reads safetensors files and JSON, trusting neither."""

import dataclasses
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxlowp._checks import blame
from jaxlowp.codec.inputs import can_compute_in

MAX_JSON_BYTES = 100_000_000  # the safetensors library's limit for a header
_MAX_JSON_DEPTH = 256
DTYPES = {
    code: np.dtype(getattr(ml_dtypes, name, name))
    for code, name in {
        "BOOL": "bool",
        **{
            f"{kind[0].upper()}{n}": f"{kind}{n}"
            for kind in ("int", "uint")
            for n in (8, 16, 32, 64)
        },
        **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E8M0": "float8_e8m0fnu",
    }.items()
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """Something in a file. `spec` has its shape and dtype, and `read` fetches its data."""

    spec: Any
    read: Callable[[], Any]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self.spec))


def to_device(x: Any) -> Any:
    """Makes JAX arrays of NumPy's, except for those that JAX would narrow or cannot hold."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or not can_compute_in(leaf.dtype):
            return leaf
        return (
            jnp.asarray(leaf) if jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype else leaf
        )

    return jax.tree.map(convert, x)


def expect(value: Any, kind: Any, what: str) -> Any:
    """Returns a value from a file, given that it has the right type."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is int):
        raise ValueError(
            f"{what} must be of type {getattr(kind, '__name__', kind)}, not {value!r:.80}."
        )
    return value


def parse_json(text: bytes | str) -> dict[str, Any]:
    too_deep = ValueError(f"The JSON is nested too deeply; the limit is {_MAX_JSON_DEPTH}.")
    try:
        level = [document := json.loads(text)]
    except RecursionError:
        raise too_deep from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"Invalid JSON: {error}.") from None
    for _ in range(_MAX_JSON_DEPTH):
        parents = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        level = [child for children in parents for child in children]
    if level:
        raise too_deep
    return expect(document, dict, "The JSON")


def _refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("This is a Git LFS pointer, not the data; run `git lfs pull`.")


def read_json(path: pathlib.Path) -> dict[str, Any]:
    with blame(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"The file exceeds the limit of {MAX_JSON_BYTES:,} bytes.")
        _refuse_lfs_pointer(text := path.read_bytes())
        return parse_json(text)


def open_file(path: pathlib.Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A safetensors file's tensors and metadata, from its header alone."""
    import safetensors

    with blame(path), path.open("rb") as file:
        start, size = file.read(64), path.stat().st_size
        _refuse_lfs_pointer(start)
        length = int.from_bytes(start[:8], "little")
        if length > MAX_JSON_BYTES:
            raise ValueError(
                f"The header claims {length:,} bytes, over the limit of {MAX_JSON_BYTES:,}. "
                "This is probably not a safetensors file."
            )
        if size < 8 + length:
            raise ValueError("The file is truncated inside its header.")
        file.seek(8)
        header = parse_json(file.read(length))
        # The library checks offsets against shapes and the size, but cannot read FP8 into NumPy.
        try:
            with safetensors.safe_open(path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            if "incomplete" in str(error).lower():
                raise ValueError("The file is truncated, or longer than its header says.") from None
            raise ValueError(f"Invalid safetensors header: {error}.") from None
        metadata = header.pop("__metadata__", None) or {}
        return {name: _tensor(path, 8 + length, name, e) for name, e in header.items()}, metadata


def _tensor(path: pathlib.Path, base: int, name: str, entry: Any) -> Stored:
    if expect(expect(entry, dict, name)["dtype"], str, "dtype") not in DTYPES:
        raise ValueError(f"{name} has the unsupported dtype {entry['dtype']}.")
    dtype, shape, (start, end) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]

    def read() -> np.ndarray:
        data = np.fromfile(path, np.uint8, end - start, offset=base + start)
        with blame(path), blame(name):
            if len(data) != end - start:
                raise ValueError("The file was truncated while it was open.")
            return data.view(dtype).reshape(shape)

    return Stored(jax.ShapeDtypeStruct(shape, dtype), read)

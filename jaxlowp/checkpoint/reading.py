"""Reads safetensors files, without trusting them."""

import contextlib
import dataclasses
import math
import os
import pathlib
import weakref
from collections.abc import Callable, Iterator
from typing import BinaryIO

import jax
import ml_dtypes
import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Json, Leaf
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.documents import MAX_JSON_BYTES, expect, parse_json, refuse_lfs_pointer

MOST_OPEN_FILES = 64  # More shards held open could use up the process's file descriptors.
_NAMES = {"BOOL": "bool", "BF16": "bfloat16"} | {f"F{n}": f"float{n}" for n in (16, 32, 64)}
_NAMES |= {f"I{n}": f"int{n}" for n in (8, 16, 32, 64)}
_NAMES |= {f"U{n}": f"uint{n}" for n in (8, 16, 32, 64)}
_NAMES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
DTYPES = {code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in _NAMES.items()}
# Only newer versions of the library know these, so our own format holds them as bytes.
NEWER_DTYPES = {
    "C64": np.dtype(np.complex64),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """Something in a file. `spec` has its shape and dtype, and `read` fetches its data."""

    spec: Leaf
    read: Callable[[], Leaf]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self.spec))


class OpenFile:
    """One version of a file. While it is held open, a new file under its name does not matter."""

    def __init__(self, path: pathlib.Path, hold: bool) -> None:
        self.path, self.held = path, path.open("rb") if hold else None
        self.version = _version(os.fstat(self.held.fileno()) if self.held else path.stat())
        if self.held:
            weakref.finalize(self, self.held.close)

    @contextlib.contextmanager
    def at(self, offset: int) -> Iterator[BinaryIO]:
        with contextlib.nullcontext(self.held) if self.held else self.path.open("rb") as file:
            file.seek(offset)
            yield file
            if _version(os.fstat(file.fileno())) != self.version:
                raise ValueError("The file was changed while it was being read.")


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_ino, status.st_mtime_ns


def open_file(path: pathlib.Path, hold: bool = True) -> tuple[dict[str, Stored], dict[str, str]]:
    """A safetensors file's tensors and metadata, from its header alone."""
    import safetensors

    source = OpenFile(path, hold)
    with prefix_errors(path), source.at(0) as file:
        refuse_lfs_pointer(start := file.read(64))
        length = int.from_bytes(start[:8], "little")
        if length > MAX_JSON_BYTES:
            raise ValueError(
                f"The header claims {length:,} bytes, over the limit of {MAX_JSON_BYTES:,}. "
                "This is probably not a safetensors file."
            )
        if source.version[0] < 8 + length:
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
        return {name: _tensor(source, 8 + length, name, e) for name, e in header.items()}, metadata


def _tensor(source: OpenFile, base: int, name: str, entry: Json) -> Stored:
    code = expect(expect(entry, dict, name)["dtype"], str, "dtype")
    shape, (start, end) = entry["shape"], entry["data_offsets"]

    def data() -> np.ndarray:
        with prefix_errors(source.path), prefix_errors(name), source.at(base + start) as file:
            return np.fromfile(file, np.uint8, end - start)

    def nibbles() -> np.ndarray:
        pairs = (data()[:, None] >> np.array([0, 4], np.uint8)) & 15
        return pairs.view(ml_dtypes.float4_e2m1fn).reshape(shape)

    def raw() -> np.ndarray:
        warn(f"{name} is {code}, which has no agreed order of bits. These are its raw bytes.")
        return data()

    if code == "F4":
        return Stored(jax.ShapeDtypeStruct(shape, ml_dtypes.float4_e2m1fn), nibbles)
    if (dtype := DTYPES.get(code, NEWER_DTYPES.get(code))) is None:
        return Stored(jax.ShapeDtypeStruct((end - start,), np.uint8), raw)
    return Stored(jax.ShapeDtypeStruct(shape, dtype), lambda: data().view(dtype).reshape(shape))

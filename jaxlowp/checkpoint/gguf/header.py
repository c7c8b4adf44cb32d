"""Reads the header of a GGUF file, without trusting it.

The `gguf` package has a reader too, but it believes any count, and takes many seconds over a
vocabulary.
"""

import itertools
import math
import pathlib
from types import ModuleType
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxlowp._checks import import_extra, prefix_errors
from jaxlowp._types import Json, Settings
from jaxlowp.checkpoint.documents import expect, refuse_lfs_pointer
from jaxlowp.checkpoint.reading import OpenFile

MAGIC = b"GGUF"
# The largest vocabularies take about 15 MB, in 1.3 million entries.
_MAX_BYTES, _MAX_ENTRIES, _MAX_TENSORS, _MAX_KEYS, _MAX_AXES = 10**8, 4 * 10**6, 10**5, 10**4, 4


def gguf_package() -> ModuleType:
    return import_extra("gguf", "gguf")


class Tensor(NamedTuple):
    """A tensor in a GGUF file. `kind` names its GGUF type, and `shape` is in NumPy's order."""

    kind: str
    shape: tuple[int, ...]
    source: OpenFile
    start: int

    def rows(self) -> np.ndarray:
        """The bytes, with a last axis for those of one row."""
        with prefix_errors(self.source.path), self.source.at(self.start) as file:
            data = np.fromfile(file, np.uint8, stored_bytes(self.kind, self.shape))
        return data.reshape(*self.shape[:-1], -1)


def block_size(kind: str) -> tuple[int, int]:
    """The values and the bytes in a block of this type."""
    gguf = gguf_package()
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def stored_bytes(kind: str, shape: tuple[int, ...]) -> int:
    values, size = block_size(kind)
    if shape[-1] % values:
        raise ValueError(f"{kind}'s blocks of {values} do not divide rows of {shape[-1]}.")
    return math.prod(shape) // values * size


class _Cursor:
    """Reads values in turn, and never more than the file holds or the limits allow."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.size, self.place, self.entries = file, size, file.tell(), 0

    def take(self, count: int) -> bytes:
        self.place += count
        if self.place > self.size:
            raise ValueError("The file is truncated inside its header, or a length there is wrong.")
        if self.place > _MAX_BYTES:
            raise ValueError(f"The header exceeds the limit of {_MAX_BYTES:,} bytes.")
        return self.file.read(count)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, what: str, limit: int) -> int:
        if (count := self.integer(size)) > limit:
            raise ValueError(f"The header claims {count:,} {what}, over the limit of {limit:,}.")
        return count

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Json:
        if (kind := self.integer(4)) != gguf_package().GGUFValueType.ARRAY:
            return self.values(kind, 1)[0]
        kind, count = self.integer(4), self.count(8, "entries in an array", _MAX_ENTRIES)
        self.entries += count
        if self.entries > _MAX_ENTRIES:
            raise ValueError(f"The header's arrays exceed the limit of {_MAX_ENTRIES:,} entries.")
        return self.values(kind, count)

    def values(self, kind: int, count: int) -> list[Json]:
        if kind == gguf_package().GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if (scalar := gguf_package().GGUFReader.gguf_scalar_to_np.get(kind)) is None:
            raise ValueError(f"The header has a value of type {kind}, which is not supported.")
        return np.frombuffer(self.take(count * np.dtype(scalar).itemsize), scalar).tolist()


def read_header(path: pathlib.Path, hold: bool = True) -> tuple[Settings, dict[str, Tensor]]:
    """The metadata, and where each tensor is."""
    source = OpenFile(path, hold)
    with prefix_errors(path), source.at(0) as file:
        refuse_lfs_pointer(start := file.read(64))
        if not start.startswith(MAGIC):
            raise ValueError("This is not a GGUF file, which starts with those four letters.")
        file.seek(len(MAGIC))
        cursor = _Cursor(file, source.version[0])
        if (version := cursor.integer(4)) not in (2, 3):
            found = "big-endian" if version >= 2**24 else f"of version {version}"
            raise ValueError(f"The file is {found}. Supported: little-endian versions 2 and 3.")
        count, keys = cursor.count(8, "tensors", _MAX_TENSORS), cursor.count(8, "keys", _MAX_KEYS)
        metadata = _unique([(cursor.text(), cursor.value()) for _ in range(keys)])
        tensors = _unique([(cursor.text(), _tensor(cursor, source)) for _ in range(count)])
        alignment = expect(metadata.get("general.alignment", 32), int, "general.alignment")
        if alignment < 1 or alignment.bit_count() > 1:
            raise ValueError(f"general.alignment is {alignment}, which is no power of two.")
        base = -(-cursor.place // alignment) * alignment
        tensors = {name: t._replace(start=base + t.start) for name, t in tensors.items()}
        _check_places(tensors, cursor.size)
    return metadata, tensors


def _unique(pairs: list[tuple[str, Json]]) -> Settings:
    for one, other in itertools.pairwise(sorted(name for name, _ in pairs)):
        if one == other:
            raise ValueError(f"The header lists {one:.80} twice.")
    return dict(pairs)


def _tensor(cursor: _Cursor, source: OpenFile) -> Tensor:
    sizes = [cursor.integer(8) for _ in range(cursor.count(4, "axes", _MAX_AXES))]
    number, start = cursor.integer(4), cursor.integer(8)
    try:
        kind = gguf_package().GGMLQuantizationType(number).name
    except ValueError:
        raise ValueError(f"A tensor has type {number}, which the gguf package lacks.") from None
    return Tensor(kind, tuple(reversed(sizes)) or (1,), source, start)


def _check_places(tensors: dict[str, Tensor], size: int) -> None:
    """Tensors that shared their bytes could make a small file fill any memory."""
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        with prefix_errors(name[:80]):
            if not all(tensor.shape):
                raise ValueError(f"Its shape {tensor.shape} is empty.")
            if tensor.start < end:
                raise ValueError("It overlaps another tensor.")
            end = tensor.start + stored_bytes(tensor.kind, tensor.shape)
            if end > size:
                raise ValueError(
                    f"The file is truncated: it has {size:,} bytes, of {end:,} or more."
                )

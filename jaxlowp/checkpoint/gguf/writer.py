"""Writes a GGUF file, a tensor at a time."""

import collections
import contextlib
import math
import pathlib
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Leaf, Settings
from jaxlowp.checkpoint.gguf import blocks, names
from jaxlowp.checkpoint.gguf.header import gguf_package, stored_bytes
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.scheme import Scheme

_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}  # the others are MOSTLY_<type>


class Description(NamedTuple):
    """All that a file holds but the weights: metadata, and small float32 vectors."""

    metadata: Settings
    vectors: dict[str, np.ndarray]


def write_gguf(
    path: pathlib.Path,
    description: Description,
    specs: Mapping[str, Leaf],
    schemes: Mapping[str, Scheme],
    weights: Iterable[tuple[str, Leaf]],
) -> None:
    """The header comes first, so it needs the float `specs` of the weights, in their order."""
    gguf, (metadata, vectors) = gguf_package(), description
    kinds = {name: _kind(spec, schemes.get(name)) for name, spec in specs.items()}
    entries = [(name, "F32", x.shape) for name, x in vectors.items()]
    for name, spec in specs.items():
        entries.append((own := names.gguf_name(name), kinds[name], spec.shape))
        if kinds[name] == "NVFP4":
            entries.append((own.removesuffix("weight") + "scale", "F32", (1,)))
    with contextlib.closing(gguf.GGUFWriter(path, metadata["general.architecture"])) as writer:
        writer.add_file_type(_file_type(entries))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            # llama.cpp refuses a signed integer, except among the sampling defaults.
            if type(value) is int and not key.startswith("general.sampling."):
                writer.add_uint32(key, value)
            elif key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, kind, shape in entries:
            size, number = stored_bytes(kind, shape), gguf.GGMLQuantizationType[kind]
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, number)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        _append(file, np.zeros(0))  # which pads the header
        for vector in vectors.values():
            _append(file, vector)
        for name, x in weights:
            with prefix_errors(name):
                dtype = blocks.PLAIN_DTYPES.get(kinds[name])
                rows = blocks.to_rows(x) if is_quantized(x) else x.astype(dtype)
                order = names.row_order(names.gguf_name(name), len(rows), metadata)
            _append(file, rows if order is None else rows[order])
            if kinds[name] == "NVFP4":
                _append(file, np.asarray(x.tensor_scale))


def _append(file: BinaryIO, x: np.ndarray) -> None:
    """Writes and pads a tensor. `gguf` would use NumPy's `tofile`, which hides a failed flush."""
    file.write(x.ravel().view(np.uint8).data)
    file.write(bytes(-file.tell() % gguf_package().GGUF_DEFAULT_ALIGNMENT))


def _kind(spec: Leaf, scheme: Scheme | None) -> str:
    """llama.cpp wants vectors in float32, and computes in nothing wider."""
    if scheme:
        return blocks.kind_of(scheme)
    halves = [kind for kind in ("F16", "BF16") if blocks.PLAIN_DTYPES[kind] == spec.dtype]
    return halves[0] if halves and spec.ndim > 1 else "F32"


def _file_type(entries: list[tuple[str, str, tuple[int, ...]]]) -> int:
    """The label that tools show: the type of most of the layers' values."""
    values = collections.Counter[str]()
    for name, kind, shape in entries:
        values[kind] += math.prod(shape) * name.startswith("blk.")
    ((kind, _),) = values.most_common(1)
    return gguf_package().LlamaFileType[_FILE_TYPES.get(kind, f"MOSTLY_{kind}")]

"""Opens a GGUF file as the weights and documents of a Hugging Face checkpoint."""

import dataclasses
import functools
import pathlib

import jax
import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Leaf, Settings
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.documents import expect
from jaxlowp.checkpoint.gguf import blocks, names
from jaxlowp.checkpoint.gguf.config import config_of
from jaxlowp.checkpoint.gguf.files import parts_of
from jaxlowp.checkpoint.gguf.header import Tensor, read_header
from jaxlowp.checkpoint.gguf.tokenizer import Vocabulary, read_vocabulary
from jaxlowp.checkpoint.reading import MOST_OPEN_FILES, Stored
from jaxlowp.checkpoint.swap import CONFIG
from jaxlowp.quant.array import abstract

_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass
class Documents:
    """What a file holds besides its weights, which are of use even if its tokenizer is refused."""

    path: pathlib.Path
    metadata: Settings
    config: Settings

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        with prefix_errors(self.path):
            return read_vocabulary(self.metadata)

    def __call__(self) -> dict[str, Settings]:
        """All JSON files, by their usual names."""
        return {CONFIG: self.config} | self.vocabulary.documents


def open_gguf(path: pathlib.Path) -> tuple[dict[str, Stored], Settings, Documents]:
    """The weights, the config, and the rest."""
    metadata, tensors = _read_parts(path)
    with prefix_errors(path):
        family = expect(metadata.get("general.architecture"), str, "general.architecture")
        _warn_of_decoding(path, {tensor.kind for tensor in tensors.values()})
        weights = _weights(metadata, tensors)
        config: Settings = {"model_type": f"{family} (GGUF)"}
        if family in names.ARCHITECTURES.values():
            divisors = _divisors(weights) if family == "llama" else None
            unknown = [name for name in weights if not names.hf_name(name)]
            weights = {names.hf_name(name) or name: s for name, s in weights.items()}
            table = weights.get("model.embed_tokens.weight")
            config = config_of(metadata, weights, table.spec.shape[0] if table else None, divisors)
        else:
            unknown = list(weights)
    if unknown:
        warn(
            f"{path}: {len(unknown)} tensors of this {family} model, such as {unknown[0]}, are "
            "unknown here, and keep GGUF's names and order of rows."
        )
    return weights, config, Documents(path, metadata, config)


def _read_parts(path: pathlib.Path) -> tuple[Settings, dict[str, Tensor]]:
    """The first part of a split file has the metadata, and each has some of the tensors."""
    metadata, tensors = read_header(path)
    if (count := metadata.get("split.count", 1)) in (0, 1):
        return metadata, tensors
    if len(parts := parts_of(path.name)) != count:
        raise ValueError(f"{path} is one of {count} parts, but its name does not say so.")
    tensors = {}
    for i, file in enumerate(path.with_name(part) for part in parts):
        if not file.is_file():
            raise ValueError(f"{path}: Its part {file.name} is missing.")
        own, part = read_header(file, hold=i < MOST_OPEN_FILES)
        if (own.get("split.no"), own.get("split.count")) != (i, count):
            raise ValueError(f"{file} is not part {i + 1} of {count}.")
        if twice := part.keys() & tensors.keys():
            raise ValueError(f"{file}: {min(twice)} is also in another part.")
        metadata, tensors = metadata if i else own, tensors | part
    if (total := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(f"{path}: Its parts hold {len(tensors)} tensors, and should hold {total}.")
    return metadata, tensors


def _warn_of_decoding(path: pathlib.Path, kinds: set[str]) -> None:
    decoded = sorted(k for k in kinds if k not in blocks.PLAIN_DTYPES and not blocks.scheme_of(k))
    if unknown := [kind for kind in decoded if not blocks.can_decode(kind)]:
        raise ValueError(f"The gguf package cannot decode its {unknown[0]} tensors.")
    if decoded:
        warn(
            f"{path}: Its {' and '.join(decoded)} tensors cannot stay packed, and are decoded to "
            "float32."
        )


def _weights(metadata: Settings, tensors: dict[str, Tensor]) -> dict[str, Stored]:
    weights = {}
    for name, tensor in tensors.items():
        module, _, end = name.rpartition(".")
        # An `input_scale` says how an engine may round activations, and is no weight.
        if end in ("scale", "input_scale") and f"{module}.weight" in tensors:
            continue
        with prefix_errors(name):
            scale = tensors.get(f"{module}.scale") if end == "weight" else None
            order = names.row_order(name, tensor.shape[0], metadata)
            weights[name] = _stored(tensor, scale, order)
    return weights


def _stored(tensor: Tensor, scale: Tensor | None, order: np.ndarray | None) -> Stored:
    kind, shape = tensor.kind, tensor.shape
    spec: Leaf = jax.ShapeDtypeStruct(shape, blocks.PLAIN_DTYPES.get(kind, _FLOAT32))
    if scheme := blocks.scheme_of(kind):
        spec = abstract(shape, scheme, -1, _FLOAT32)
    if scale and (kind, scale.kind, scale.shape) != ("NVFP4", "F32", shape[:-2] or (1,)):
        raise ValueError("Only NVFP4 may have a .scale, of one float32 for each matrix.")
    if order is not None and scheme and len(shape) != 2:
        raise ValueError(f"It has shape {shape}, but should be a matrix.")

    def read() -> Leaf:
        rows = tensor.rows()
        if order is not None:
            rows = rows.reshape(shape[0], -1)[np.argsort(order)].reshape(rows.shape)
        x = blocks.from_rows(kind, rows, spec)
        if kind != "NVFP4":
            return x
        factor = scale.rows().view(_FLOAT32) if scale else np.ones(shape[:-2], _FLOAT32)
        return dataclasses.replace(x, tensor_scale=factor.reshape(shape[:-2]))

    return Stored(spec, read)


def _divisors(weights: dict[str, Stored]) -> list[float] | None:
    """Takes them out of the weights, since in Hugging Face's terms they are part of the config."""
    if not (stored := weights.pop(names.ROPE_DIVISORS, None)):
        return None
    if len(shape := stored.spec.shape) != 1 or shape[0] > 2**16:
        raise ValueError(f"{names.ROPE_DIVISORS} has shape {shape}, not half a head's width.")
    return np.asarray(stored.read(), np.float64).tolist()

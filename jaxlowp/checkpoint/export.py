"""Writes a Hugging Face checkpoint, a shard at a time."""

import json
import os
import pathlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxlowp._checks import blame
from jaxlowp.checkpoint.folder import CONFIG, INDEX, SINGLE
from jaxlowp.checkpoint.layouts.compressed_tensors_writer import encode_weight, quantization_config
from jaxlowp.checkpoint.reading import DTYPES
from jaxlowp.checkpoint.writing import replacing_files, write_file
from jaxlowp.quant.array import is_quantized

SHARD_BYTES = 500_000_000


def save_pretrained(folder: str | os.PathLike, weights: Mapping[str, Any], config: Mapping) -> None:
    """Writes weights and `config.json` in the compressed-tensors layout, as transformers reads it.

    An earlier checkpoint in the folder is replaced, and other files stay. Values are kept exactly,
    NaN and infinity too, with one exception: the layout divides by NVFP4's tensor scale, so one
    that multiplies is inverted, which can move a float32 value by its last bits. To avoid that,
    quantize with `get_scheme("nvfp4", tensor_scale="divide")`.

    Args:
        folder: Where to write.
        weights: Arrays by name. A quantized one is a `(out, in)` matrix named `<module>.weight`,
            blocked along its last axis, in NVFP4, MXFP4, MXFP8, FP8 or integers.
        config: The model's configuration. Its `quantization_config` is replaced.

    Examples:
        >>> lp.save_pretrained("model", {"proj.weight": lp.quantize(jnp.ones((8, 32)), "fp8")}, {})
    """
    for name, value in (("weights", weights), ("config", config)):
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(value).__name__}.")
    widths = {w.shape[-1] for w in weights.values() if is_quantized(w)}
    with replacing_files(pathlib.Path(folder), is_weight_file) as new:
        write_model(new, weights.items(), config, widths)


def is_weight_file(name: str) -> bool:
    pattern = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|hf_quant_config\.json"
    return bool(re.fullmatch(pattern, name))


def write_model(
    folder: pathlib.Path,
    weights: Iterable[tuple[str, Any]],
    config: Mapping,
    widths: Collection[int] = (),
) -> None:
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    groups: dict[str, list[str]] = {}
    plain, seen, total = ["lm_head"], set[str](), 0  # a tied head has no tensor

    def flush() -> None:
        write_file(folder / str(len(shards)), pending, {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, weight in weights:
        with blame(name):
            if is_quantized(weight):
                group, tensors = encode_weight(name, weight, widths)
                groups.setdefault(json.dumps(group), []).append(name.removesuffix(".weight"))
            else:
                tensors = {name: np.asarray(weight)}
                if tensors[name].dtype not in DTYPES.values():
                    raise TypeError(
                        f"safetensors cannot hold {tensors[name].dtype}; is it an array?"
                    )
                if name.endswith(".weight") and tensors[name].ndim == 2:
                    plain.append(name.removesuffix(".weight"))
            if twice := seen & set(tensors):
                raise ValueError(f"Two weights need the tensor name {min(twice)}.")
        seen |= set(tensors)
        size = sum(x.nbytes for x in tensors.values())
        if pending and size + sum(x.nbytes for x in pending.values()) > SHARD_BYTES:
            flush()
        pending |= tensors
        total += size
    flush()

    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for i, file in enumerate(files):
        (folder / str(i)).rename(folder / (file if len(files) > 1 else SINGLE))
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if groups:
        config["quantization_config"] = quantization_config(groups, plain)
    _write_json(folder / CONFIG, config)


def _write_json(path: pathlib.Path, value: Any) -> None:
    with blame(path.name):
        path.write_text(json.dumps(value, indent=2) + "\n")

"""Writes a Hugging Face checkpoint, a shard at a time."""

import json
import os
import pathlib
from collections.abc import Collection, Iterable, Mapping

import jax
import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Json, Leaf
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.companions import old_weights
from jaxlowp.checkpoint.folder import INDEX, SINGLE, WEIGHTS_KEY
from jaxlowp.checkpoint.layouts.activations import with_activations
from jaxlowp.checkpoint.layouts.compressed_tensors_writer import encode_weight
from jaxlowp.checkpoint.layouts.targets import quantization_config
from jaxlowp.checkpoint.reading import DTYPES, NEWER_DTYPES
from jaxlowp.checkpoint.swap import CONFIG, replacing_files
from jaxlowp.checkpoint.writing import on_host, write_file
from jaxlowp.quant.array import is_quantized, validate
from jaxlowp.quant.siblings import fused_groups

SHARD_BYTES = 500_000_000


def save_pretrained(
    folder: str | os.PathLike, weights: Mapping[str, Leaf], config: Mapping
) -> None:
    """Writes weights and `config.json` in the compressed-tensors layout, as transformers reads it.

    An earlier checkpoint in the folder is replaced, and other files stay. Values are kept exactly,
    NaN and infinity too, with one exception: the layout divides by NVFP4's tensor scale, so one
    that multiplies is inverted, which can move a float32 value by its last bits. To avoid that,
    quantize with `get_scheme("nvfp4", tensor_scale="divide")`.

    It warns where transformers or vLLM is known to fail, as where weights that engines fuse have
    different schemes or tensor scales: see `quantize_tree`'s `share_tensor_scales`.

    Args:
        folder: Where to write.
        weights: Arrays by name. A quantized one is a `(out, in)` matrix named `<module>.weight`,
            blocked along its last axis, in NVFP4, MXFP4, MXFP8, FP8 or integers.
        config: The model's configuration. Its `quantization_config` is replaced, and
            `transformers_weights` is left out.

    Examples:
        >>> lp.save_pretrained("model", {"proj.weight": lp.quantize(jnp.ones((8, 32)), "fp8")}, {})
    """
    for name, value in (("weights", weights), ("config", config)):
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(value).__name__}.")
    widths = {w.shape[-1] for w in weights.values() if is_quantized(w)}
    with replacing_files(pathlib.Path(folder), old_weights) as new:
        write_model(new, weights.items(), config, widths)
        _warn_of_unshared_scales(weights)


def _warn_of_unshared_scales(weights: Mapping[str, Leaf]) -> None:
    scaled = {n: w for n, w in weights.items() if is_quantized(w) and w.scheme.tensor_scale}
    unshared = [
        group
        for group in fused_groups(scaled)
        if len({np.asarray(scaled[name].tensor_scale).tobytes() for name in group}) > 1
    ]
    if unshared:
        warn(
            f"{' and '.join(unshared[0])} have different tensor scales. Engines such as vLLM fuse "
            f"them under one, and give wrong results ({len(unshared)} such sets in all). "
            "Use quantize_tree(..., share_tensor_scales=True)."
        )


def write_model(
    folder: pathlib.Path,
    weights: Iterable[tuple[str, Leaf]],
    config: Mapping,
    widths: Collection[int] = (),
    input_peaks: Mapping[str, float] | None = None,
) -> None:
    """Writes the shards and the config into `folder`.

    With `input_peaks`, activations are declared quantized too. Only NVFP4 reads its values.
    """
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    groups: dict[str, list[str]] = {}
    plain, seen, total, flushed = dict[str, int](), set[str](), 0, 0

    def flush() -> None:
        write_file(folder / f"{len(shards)}.shard", pending, {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, weight in weights:
        with prefix_errors(name):
            if is_quantized(weight):
                q = jax.tree.map(on_host, validate(weight))
                group, tensors = encode_weight(name, q, widths)
                if input_peaks is not None:
                    group, tensors = with_activations(name, q, group, tensors, input_peaks)
                groups.setdefault(json.dumps(group), []).append(name.removesuffix(".weight"))
            else:
                tensors = {name: (x := on_host(weight))}
                if x.dtype not in (*DTYPES.values(), *NEWER_DTYPES.values()):
                    raise TypeError(f"safetensors cannot write {x.dtype}; is it an array?")
                if name.endswith(".weight"):
                    plain[name.removesuffix(".weight")] = x.ndim
            if twice := seen.intersection(tensors):
                raise ValueError(f"Two weights need the tensor name {min(twice)}.")
        seen.update(tensors)
        size = sum(x.nbytes for x in tensors.values())
        if pending and total - flushed + size > SHARD_BYTES:
            flush()
            flushed = total
        pending |= tensors
        total += size
    flush()

    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for i, file in enumerate(files):
        (folder / f"{i}.shard").rename(folder / (file if len(files) > 1 else SINGLE))
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    stale = "quantization_config", WEIGHTS_KEY
    config = {key: value for key, value in config.items() if key not in stale}
    if groups:
        config["quantization_config"] = quantization_config(groups, plain, config)
    _write_json(folder / CONFIG, config)


def _write_json(path: pathlib.Path, value: Json) -> None:
    with prefix_errors(path.name):
        path.write_text(json.dumps(value, indent=2) + "\n")

"""Opens a published checkpoint in whichever layout it has."""

import os
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Leaf, Settings
from jaxlowp.checkpoint import native
from jaxlowp.checkpoint.folder import open_folder
from jaxlowp.checkpoint.gguf.files import gguf_at
from jaxlowp.checkpoint.gguf.reader import Documents, open_gguf
from jaxlowp.checkpoint.hub import locate
from jaxlowp.checkpoint.layouts.dispatch import read_layout
from jaxlowp.checkpoint.placing import current_sharding, to_device
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.checkpoint.swap import CONFIG
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.ops.quantize import quantize
from jaxlowp.ops.specs import partition_specs
from jaxlowp.quant.array import abstract, is_quantized
from jaxlowp.quant.paths import Choice, Rules, first_matches, match_by_name

Placement = Sharding | jax.P | None


class Checkpoint(NamedTuple):
    path: pathlib.Path
    weights: dict[str, Stored]
    config: Settings
    documents: Documents | None = None  # if it holds its tokenizer itself, as a GGUF file does


def load_pretrained(
    folder_or_repo_id: str | os.PathLike,
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike | None = None,
    shardings: Placement | Mapping[str, Placement] = None,
    rules: Rules | None = None,
) -> dict[str, Leaf]:
    """Reads a Hugging Face checkpoint as `{name: array or QuantizedArray}`, with weights packed.

    The layouts are plain floats, compressed-tensors, FP8, ModelOpt, gpt-oss, GPTQ, AWQ,
    bitsandbytes NF4 and, with the `gguf` extra, GGUF; any other is refused. Names are the
    unquantized model's, so scales of activations are left out. NaN and infinity are read as
    stored, and `rules` treat them as `quantize` does. Besides the result, it holds one tensor at a
    time.

    Args:
        folder_or_repo_id: A folder, a safetensors or GGUF file, or a repo id (with the `hub`
            extra). `owner/name/file.gguf` names a GGUF file in a repo.
        revision: A repo's branch, tag or commit.
        subfolder: Where in the folder or repo the model is.
        shardings: One sharding for all tensors, or a dict to shardings from names or from regular
            expressions, as in `rules`. A `PartitionSpec` is for the mesh of `jax.set_mesh`. A
            tensor with fewer axes than its spec is replicated.
        rules: As in `quantize_tree`. Each float matrix that they select is quantized on arrival.

    Examples:
        >>> lp.save_pretrained("model", {"proj.weight": jnp.ones((8, 32))}, {})
        >>> lp.load_pretrained("model", rules={"proj": "mxfp4"})
        {'proj.weight': QuantizedArray(float32[8, 32], mxfp4, axis=-1, 4.25 bits a value)}
    """
    weights = open_model(locate(folder_or_repo_id, revision, subfolder)).weights
    names, specs = list(weights), [stored.spec for stored in weights.values()]
    choices = [None] * len(names) if rules is None else match_by_name(rules, names, specs, None)
    steps = {}
    for name, choice, given in zip(names, choices, _for_each(shardings, names), strict=True):
        with prefix_errors(name):  # all is checked before anything is read
            steps[name] = _loader(name, weights[name], choice, given)
    loaded = {}
    for name, step in steps.items():
        with prefix_errors(name):
            loaded[name] = jax.block_until_ready(step())  # or reads would run ahead, and pile up
    return loaded


def _for_each(shardings: Placement | Mapping[str, Placement], names: list[str]) -> list[Placement]:
    if not isinstance(shardings, Mapping):
        return [shardings] * len(names)
    known = set(names)
    patterns = {key: value for key, value in shardings.items() if key not in known}
    found = first_matches(patterns, names)
    return [shardings.get(name, other) for name, other in zip(names, found, strict=True)]


def _loader(
    name: str, stored: Stored, choice: Choice | None, given: Placement
) -> Callable[[], Leaf]:
    spec, sharding = stored.spec, _sharding(given, stored.spec.shape)
    if choice:
        spec = abstract(spec.shape, choice.scheme, choice.axis_for(name, spec.shape), spec.dtype)
    split = is_quantized(spec) and isinstance(sharding, NamedSharding)
    places = partition_specs(spec, sharding) if split else None

    def load() -> Leaf:
        if choice:
            x = quantize(to_device(stored.read(), sharding), choice.scheme, axis=spec.axis)
            return jax.device_put(x, partition_specs(x, sharding)) if split else x
        x = stored.read()
        return jax.tree.map(to_device, x, places) if split else to_device(x, sharding)

    return load


def _sharding(given: Placement, shape: tuple[int, ...]) -> Sharding | None:
    if isinstance(given, jax.P):
        given = current_sharding(given)
    if given is None:
        return None
    if not isinstance(given, Sharding):
        raise TypeError(f"shardings takes shardings and partition specs, not {given!r:.80}.")
    if isinstance(given, NamedSharding) and len(given.spec) > len(shape):
        return given.update(spec=jax.P())
    given.shard_shape(shape)  # which refuses a shape that does not divide
    return given


def open_model(path: pathlib.Path) -> Checkpoint:
    """Any checkpoint that we read, ours too, without its data."""
    if file := gguf_at(path):
        weights, config, documents = open_gguf(file)
        return Checkpoint(file, _in_natural_order(weights), config, documents)
    tensors, metadata, settings = open_folder(path, native.METADATA_KEY)
    with prefix_errors(path):
        if native.METADATA_KEY not in metadata:
            weights = _in_natural_order(read_layout(tensors, settings))
        else:
            _, leaves = native.contents(tensors, metadata)
            weights = {"/".join(k): _as_array(s) for k, s in leaves.items() if s.spec is not None}
            if len(weights) < sum(s.spec is not None for s in leaves.values()):
                raise ValueError("Two leaves have one name; read the file with load.")
    return Checkpoint(path, weights, settings.get(CONFIG, {}))


def _as_array(stored: Stored) -> Stored:
    """Of a `Minifloat`, the codes, which its path names."""
    if not isinstance(stored.spec, Minifloat):
        return stored
    return Stored(stored.spec.codes, lambda: stored.read().codes)


def _in_natural_order(weights: dict[str, Stored]) -> dict[str, Stored]:
    def padded(name: str) -> str:
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)

    return {name: weights[name] for name in sorted(weights, key=padded)}

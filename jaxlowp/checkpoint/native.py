"""Our own format: any pytree in one safetensors file."""

import json
import os
import pathlib

import numpy as np

from jaxlowp._checks import check_integer, prefix_errors
from jaxlowp._types import Json, Leaf, Tree
from jaxlowp.checkpoint.documents import expect, parse_json
from jaxlowp.checkpoint.leaf_records import describe_leaf, restore, version_needed
from jaxlowp.checkpoint.placing import to_device
from jaxlowp.checkpoint.reading import Stored, open_file
from jaxlowp.checkpoint.skeleton import rebuild, skeleton_of, stored_leaves
from jaxlowp.checkpoint.templates import Keys, load_like
from jaxlowp.checkpoint.writing import replacing_file, write_file

VERSION = 3  # the newest. A file has the oldest that can hold it
METADATA_KEY = "jaxlowp"


def save(path: str | os.PathLike, tree: Tree) -> None:
    """Writes a pytree to one safetensors file, bit for bit, with quantized arrays still packed.

    Leaves are arrays, quantized arrays, `Minifloat`s, random keys, numbers and strings. Of a
    function only its place is kept. An existing file is replaced in one step, or not at all, and a
    read-only one is refused. So is an array that is sharded across processes: use orbax for those.

    Examples:
        >>> lp.save("weights.safetensors", {"w": lp.quantize(jnp.ones((2, 32)), "mxfp4")})
    """
    skeleton = skeleton_of(tree, 0)
    entries, tensors, version = [], dict[str, np.ndarray](), 1
    for keys, leaf in zip(*stored_leaves(tree)[:2], strict=True):
        with prefix_errors("/".join(keys)):
            entry, parts = describe_leaf(leaf)
        names, version = {}, max(version, version_needed(leaf))
        for part, tensor in parts.items():
            name = "/".join(keys if part == "array" else (*keys, part))
            while name in tensors or name in ("", "__metadata__"):
                name += "#"  # keys may contain a slash
            names[part], tensors[name] = name, tensor
        entries.append({"path": keys, **entry, "tensors": names})
    description = json.dumps({"version": version, "tree": skeleton, "leaves": entries})
    with replacing_file(pathlib.Path(path)) as new:
        write_file(new, tensors, {METADATA_KEY: description})
        with prefix_errors("Nothing was saved, since load could not read it"):
            if len(contents(*open_file(new, hold=False))[1]) < len(entries):
                raise ValueError("Two leaves have one path.")


def load(path: str | os.PathLike, like: Tree = None) -> Tree:
    """Reads what `save` wrote, bit for bit.

    Args:
        path: The file.
        like: A tree, which may be abstract, whose structure and shardings the result takes. A
            different path, shape, dtype, format or scheme is refused. A quantized array keeps the
            axis that it was saved with, a `Minifloat` its mode, and bfloat16 state inside a loss
            scaler widens to float32. Without `like`, dicts, lists and tuples come back as they
            were, and other containers as dicts.

    Examples:
        >>> lp.save("weights.safetensors", [lp.quantize(jnp.ones((2, 32)), "mxfp4"), 7])
        >>> lp.load("weights.safetensors")
        [QuantizedArray(float32[2, 32], mxfp4, axis=-1, 4.25 bits a value), 7]
    """
    path = pathlib.Path(path)
    with prefix_errors(path):
        skeleton, stored = contents(*open_file(path))
        if like is not None:
            return load_like(stored, like)
        leaves = iter(stored)
        tree = rebuild(skeleton, (_read_alone(keys, stored[keys]) for keys in leaves), 0)
        if next(leaves, None) is not None:
            raise ValueError("The metadata lists more leaves than its tree has.")
        return tree


def contents(
    tensors: dict[str, Stored], metadata: dict[str, str]
) -> tuple[Json, dict[Keys, Stored]]:
    """The skeleton of a file's tree, and its leaves in order."""
    if METADATA_KEY not in metadata:
        raise ValueError("jaxlowp.save did not write this file; use load_pretrained.")
    description = parse_json(metadata[METADATA_KEY])
    try:
        if (version := check_integer("version", description.get("version"), 1)) > VERSION:
            raise ValueError(
                f"The format version is {version}, and this jaxlowp reads up to {VERSION}. "
                "Install a newer jaxlowp."
            )
        unused, stored = dict(tensors), {}
        for entry in expect(description.get("leaves"), list, "leaves"):
            keys = expect(expect(entry, dict, "A leaf").get("path"), list, "path")
            with prefix_errors("/".join(keys)):
                names = expect(entry.get("tensors"), dict, "tensors")
                if missing := [name for name in names.values() if name not in unused]:
                    raise ValueError(f"The tensor {missing[0]!r} is missing.")
                parts = {part: unused.pop(name, tensors[name]) for part, name in names.items()}
                stored[tuple(keys)] = restore(entry, parts)
    except TypeError as error:
        raise ValueError(f"Invalid metadata: {error}") from None
    if unused:
        raise ValueError(f"The metadata does not mention the tensor {next(iter(unused))!r}.")
    return description.get("tree"), stored


def _read_alone(keys: Keys, stored: Stored) -> Leaf:
    if (leaf := stored.read()) is None:
        raise ValueError(f"{'/'.join(keys)} was a function; pass like= to supply it.")
    return to_device(leaf)

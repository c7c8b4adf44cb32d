"""Our own format: any pytree in one safetensors file."""

import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlowp._checks import blame, whole_number
from jaxlowp.checkpoint.leaves import describe, restore
from jaxlowp.checkpoint.placing import current_sharding, to_device
from jaxlowp.checkpoint.reading import Stored, expect, open_file, parse_json
from jaxlowp.checkpoint.writing import replacing_file, write_file
from jaxlowp.ops.meshes import fitted
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import is_box, key_name, leaves_with_paths

VERSION = 1
METADATA_KEY = "jaxlowp"
_MAX_DEPTH = 64
Path = tuple[str, ...]


def save(path: str | os.PathLike, tree: Any) -> None:
    """Writes a pytree to one safetensors file, bit for bit, with quantized arrays still packed.

    Leaves are arrays, quantized arrays, random keys, numbers and strings. Of a function only its
    place is kept. An existing file is replaced in one step, or not at all, and a read-only one
    is refused. So is an array that is sharded across processes: use orbax for those.

    Examples:
        >>> lp.save("weights.safetensors", {"w": lp.quantize(jnp.ones((2, 32)), "mxfp4")})
    """
    skeleton = _skeleton(tree, 0)
    entries, tensors = [], dict[str, np.ndarray]()
    for keys, leaf in zip(*leaves_with_paths(tree)[:2], strict=True):
        with blame("/".join(keys)):
            entry, parts = describe(leaf)
        names = {}
        for part, tensor in parts.items():
            name = "/".join(keys if part == "array" else (*keys, part))
            while name in tensors or name in ("", "__metadata__"):
                name += "#"  # keys may contain a slash
            names[part], tensors[name] = name, tensor
        entries.append({"path": keys, **entry, "tensors": names})
    description = json.dumps({"version": VERSION, "tree": skeleton, "leaves": entries})
    with replacing_file(pathlib.Path(path)) as new:
        write_file(new, tensors, {METADATA_KEY: description})


def load(path: str | os.PathLike, like: Any = None) -> Any:
    """Reads what `save` wrote, bit for bit.

    Args:
        path: The file.
        like: A tree, which may be abstract, whose structure and shardings the result takes. A
            different path, shape, dtype or scheme is refused. A quantized array keeps the axis
            that it was saved with. Without `like`, dicts, lists and tuples come back as they were,
            and other containers as dicts.

    Examples:
        >>> lp.save("weights.safetensors", [lp.quantize(jnp.ones((2, 32)), "mxfp4"), 7])
        >>> lp.load("weights.safetensors")
        [QuantizedArray(float32[2, 32], mxfp4, axis=-1, 4.25 bits a value), 7]
    """
    path = pathlib.Path(path)
    with blame(path):
        skeleton, stored = contents(*open_file(path))
        if like is not None:
            return _load_like(stored, like)
        leaves = iter(stored)
        tree = _rebuild(skeleton, (_read_alone(keys, stored[keys]) for keys in leaves), 0)
        if next(leaves, None) is not None:
            raise ValueError("The metadata lists more leaves than its tree has.")
        return tree


def contents(
    tensors: dict[str, Stored], metadata: dict[str, str]
) -> tuple[Any, dict[Path, Stored]]:
    """The skeleton of a file's tree, and its leaves in order."""
    if METADATA_KEY not in metadata:
        raise ValueError("jaxlowp.save did not write this file; use load_pretrained.")
    description = parse_json(metadata[METADATA_KEY])
    try:
        if (version := whole_number("version", description.get("version"), 1)) > VERSION:
            raise ValueError(
                f"The format version is {version}, and this jaxlowp reads up to {VERSION}. "
                "Install a newer jaxlowp."
            )
        unused, stored = dict(tensors), {}
        for entry in expect(description.get("leaves"), list, "leaves"):
            keys = expect(expect(entry, dict, "A leaf").get("path"), list, "path")
            with blame("/".join(keys)):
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


def _skeleton(node: Any, depth: int) -> Any:
    """The containers of a tree as JSON, with "leaf" in each leaf's place."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"The tree is nested more than {_MAX_DEPTH} deep.")
    if node is None:
        return None
    if is_quantized(node) or jax.tree_util.all_leaves([node]):
        return "leaf"
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    children = [_skeleton(child, depth + 1) for _, child in pairs]
    if type(node) in (list, tuple):
        return {type(node).__name__: children}
    if children == ["leaf"] and is_box(pairs[0][0][0]):
        return "leaf"
    keys = [getattr(path[0], "key", key_name(path[0])) for path, _ in pairs]
    if not _are_keys(keys):
        raise TypeError(f"A dict's keys must be all strings or all numbers, not {keys!r:.80}.")
    return {"dict": list(zip(keys, children, strict=True))}


def _rebuild(node: Any, leaves: Iterator[Any], depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"The tree is nested more than {_MAX_DEPTH} deep.")
    match node:
        case None:
            return None
        case "leaf" if (leaf := next(leaves, None)) is not None:
            return leaf
        case {"list": [*children]} | {"tuple": [*children]}:
            items = [_rebuild(child, leaves, depth + 1) for child in children]
            return items if "list" in node else tuple(items)
        case {"dict": [*pairs]} if all(map(_is_pair, pairs)) and _are_keys([k for k, _ in pairs]):
            return {key: _rebuild(child, leaves, depth + 1) for key, child in pairs}
    raise ValueError("The tree in the metadata is malformed, or lacks leaves.")


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2


def _are_keys(keys: list[Any]) -> bool:
    alike = any(all(isinstance(key, kind) for key in keys) for kind in (str, int | float))
    return alike and len(set(keys)) == len(keys)


def _read_alone(keys: Path, stored: Stored) -> Any:
    if (leaf := stored.read()) is None:
        raise ValueError(f"{'/'.join(keys)} was a function; pass like= to supply it.")
    return to_device(leaf)


def _load_like(stored: dict[Path, Stored], like: Any) -> Any:
    paths, templates, structure = leaves_with_paths(like)
    for keys in sorted(set(paths) ^ set(stored)):
        there, absent = ("the file", "like") if keys in stored else ("like", "the file")
        raise ValueError(f"{'/'.join(keys)} is in {there}, but not in {absent}.")
    for keys, template in zip(paths, templates, strict=True):
        found, wanted = _signature(stored[keys].spec), _signature(template)
        # A counter is often a Python number before the first step, and an array after it.
        numbers = "a Python value" in (found, wanted) and all(
            getattr(x, "shape", ()) == () for x in (stored[keys].spec, template)
        )
        if found != wanted and not numbers and not _is_stored_otherwise(keys, stored, template):
            raise ValueError(f"{'/'.join(keys)} is {found} in the file, but {wanted} in like.")
    return structure.unflatten(
        [_place(stored[k].read(), t) for k, t in zip(paths, templates, strict=True)]
    )


def _is_stored_otherwise(keys: Path, stored: dict[Path, Stored], template: Any) -> bool:
    """Which leaves `quantize_state` packs, and in what blocks, depends on its version and mesh.

    It goes on with each leaf as it finds it.
    """
    inside = any(
        name == "inner_state" and (*keys[:i], "steps") in stored for i, name in enumerate(keys)
    )
    pair = stored[keys].spec, template
    kinds = {(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in pair}
    return (
        inside and len(kinds) == 1 and len({x.scheme.element for x in pair if is_quantized(x)}) == 1
    )


def _signature(x: Any) -> str:
    if not hasattr(x, "dtype"):
        return "a Python value"
    storage = f" in {x.scheme.name}" if is_quantized(x) else ""
    return f"{x.dtype}{list(x.shape)}{storage}"


def _place(leaf: Any, template: Any) -> Any:
    def put(x: Any, like: Any) -> Any:
        sharding = getattr(like, "sharding", None)
        if sharding is None or not getattr(like, "committed", True):
            return to_device(x)
        mesh = getattr(sharding, "mesh", None)  # after eval_shape it names axes, not devices
        if isinstance(mesh, jax.sharding.AbstractMesh):
            return to_device(x, current_sharding(sharding.spec) if any(sharding.spec) else None)
        return to_device(x, sharding)

    if leaf is not None and len({jax.tree.structure(x) for x in (leaf, template)}) > 1:
        like = jax.tree.leaves(template)[0]
        return jax.tree.map(lambda x: put(x, _sharded_like(like, x.shape)), leaf)
    return template if leaf is None else jax.tree.map(put, leaf, template)


def _sharded_like(like: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(sharding, jax.NamedSharding):
        sharding = fitted(sharding, shape)
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)

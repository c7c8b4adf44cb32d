"""The containers of a saved tree, as JSON."""

from collections.abc import Iterator

import jax
from jax.tree_util import PyTreeDef

from jaxlowp._frameworks.recognize import is_flax_box_key
from jaxlowp._types import Json, Leaf, Tree
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import key_name, leaves_with_paths

_MAX_DEPTH = 64


def is_one_leaf(node: Tree) -> bool:
    return is_quantized(node) or isinstance(node, Minifloat)


def stored_leaves(tree: Tree) -> tuple[list[tuple[str, ...]], list[Leaf], PyTreeDef]:
    """`leaves_with_paths`, but a `Minifloat` is one leaf too. Its path is that of its codes."""
    return leaves_with_paths(tree)[0], *jax.tree.flatten(tree, is_one_leaf)


def skeleton_of(node: Tree, depth: int) -> Json:
    """The containers of a tree as JSON, with "leaf" in each leaf's place."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"The tree is nested more than {_MAX_DEPTH} deep.")
    if node is None:
        return None
    if is_one_leaf(node) or jax.tree_util.all_leaves([node]):
        return "leaf"
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    children = [skeleton_of(child, depth + 1) for _, child in pairs]
    if type(node) in (list, tuple):
        return {type(node).__name__: children}
    if children == ["leaf"] and is_flax_box_key(pairs[0][0][0]):
        return "leaf"
    keys = [getattr(path[0], "key", key_name(path[0])) for path, _ in pairs]
    if not _are_keys(keys):
        raise TypeError(f"A dict's keys must be all strings or all numbers, not {keys!r:.80}.")
    return {"dict": list(zip(keys, children, strict=True))}


def rebuild(node: Json, leaves: Iterator[Leaf], depth: int) -> Tree:
    if depth > _MAX_DEPTH:
        raise ValueError(f"The tree is nested more than {_MAX_DEPTH} deep.")
    match node:
        case None:
            return None
        case "leaf" if (leaf := next(leaves, None)) is not None:
            return leaf
        case {"list": [*children]} | {"tuple": [*children]}:
            items = [rebuild(child, leaves, depth + 1) for child in children]
            return items if "list" in node else tuple(items)
        case {"dict": [*pairs]} if all(map(_is_pair, pairs)) and _are_keys([k for k, _ in pairs]):
            return {key: rebuild(child, leaves, depth + 1) for key, child in pairs}
    raise ValueError("The tree in the metadata is malformed, or lacks leaves.")


def _is_pair(item: Json) -> bool:
    return isinstance(item, list) and len(item) == 2


def _are_keys(keys: list[Json]) -> bool:
    alike = any(all(isinstance(key, kind) for key in keys) for kind in (str, int | float))
    return alike and len(set(keys)) == len(keys)

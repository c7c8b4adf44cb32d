"""The names of a pytree's leaves, and the rules that select leaves by name."""

import collections
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlowp._checks import check_integer, prefix_errors
from jaxlowp._frameworks import nnx
from jaxlowp._frameworks.recognize import is_flax_box_key
from jaxlowp._types import Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.dtypes import is_float
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.blocks import BlockAxes, spans_matrix
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme

Rule = SchemeLike | tuple[SchemeLike, BlockAxes] | None
Rules = SchemeLike | Mapping[str, Rule] | Mapping[re.Pattern, Rule]

_BIAS_OR_NORM = re.compile(
    r"(bias|biases|(^|[/._])(gamma|beta|scale))$"
    r"|(norm|(^|[/._])ln)(_?\d+|_\w)?([/.](weight|offset|[wgb]))?$",
    re.IGNORECASE,
)


class Choice(NamedTuple):
    """How to quantize a leaf. Without an axis, the default for its name applies."""

    scheme: Scheme
    axis: BlockAxes | None

    def axis_for(self, name: str, shape: tuple[int, ...]) -> BlockAxes:
        if self.axis is not None:
            return self.axis
        return max(default_axis(name, shape), -2 if spans_matrix(self.scheme) else -3)


def default_axis(name: str, shape: tuple[int, ...]) -> int:
    """Guesses the input axis: Flax's kernels are (in, out), and most other weights (out, in)."""
    *_, layer, leaf = ("", *name.split("/"))
    if leaf != "kernel":
        return -1
    # Flax's attention kernels are (in, heads, out). A stack of plain layers is told apart by having
    # fewer layers than inputs.
    has_heads = layer in ("query", "key", "value") and len(shape) > 2 and shape[-3] > shape[-2]
    return -3 if has_heads else -2


def leaves_with_paths(tree: Tree) -> tuple[list[tuple[str, ...]], list[Leaf], PyTreeDef]:
    """Each leaf's path, the leaves and the structure. A quantized array is one leaf."""
    nnx.check_pytree(tree)
    return visible_leaves(tree)


def visible_leaves(tree: Tree) -> tuple[list[tuple[str, ...]], list[Leaf], PyTreeDef]:
    """`leaves_with_paths`, for a function's arguments and results, which may be opaque."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_quantized)
    siblings = collections.Counter(path[:-1] for path, _ in pairs)
    siblings.update(path[:depth] for path, _ in pairs for depth in range(len(path) - 1))
    # Flax boxes each parameter, and the box's one attribute is no part of its name.
    paths = [
        p[:-1] if p and is_flax_box_key(p[-1]) and siblings[p[:-1]] == 1 else p for p, _ in pairs
    ]
    return [tuple(map(key_name, p)) for p in paths], [leaf for _, leaf in pairs], structure


def named_leaves(tree: Tree) -> tuple[list[str], list[Leaf], PyTreeDef]:
    """`leaves_with_paths`, with each path joined by `/`."""
    paths, leaves, structure = leaves_with_paths(tree)
    return ["/".join(path) for path in paths], leaves, structure


def key_name(key: Hashable) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def is_float_array(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct) and is_float(leaf.dtype)


def match(
    rules: Rules, names: list[str], leaves: list[Leaf], axis: int | None
) -> list[Choice | None]:
    """The first matching rule's choice for each leaf that is a float matrix, and else None."""
    axis = axis if axis is None else check_integer("axis", axis)
    listed = rules if isinstance(rules, Mapping) else {"": get_scheme(rules)}
    choices = {text: _choice(text, rule, axis) for text, rule in listed.items()}
    return [
        choice if is_float_array(leaf) and leaf.ndim >= 2 else None
        for choice, leaf in zip(first_matches(choices, names), leaves, strict=True)
    ]


def match_by_name(
    rules: Rules, names: list[str], leaves: list[Leaf], axis: int | None
) -> list[Choice | None]:
    """`match`, where only names can tell stacked biases and norms, which a bare scheme spares."""
    pairs = zip(names, match(rules, names, leaves, axis), strict=True)
    return [
        c if isinstance(rules, Mapping) or not is_bias_or_norm(name) else None for name, c in pairs
    ]


def is_bias_or_norm(name: str) -> bool:
    return bool(_BIAS_OR_NORM.search(name))


def first_matches(rules: Mapping, names: list[str]) -> list[Any]:
    """For each name, the value of the first regular expression that is found in it, or None."""
    parsed = {regular_expression(text): value for text, value in rules.items()}
    winners = [next((p for p in parsed if p.search(name)), None) for name in names]
    used = set(winners)
    for pattern in parsed:
        if pattern in used or pattern.search(""):
            continue
        shadowed = any(pattern.search(name) for name in names)
        problem = "matches nothing that an earlier rule left" if shadowed else "matches nothing"
        warn(f"The rule {pattern.pattern!r} {problem}. The first paths are {names[:3]}.")
    return [pattern and parsed[pattern] for pattern in winners]


def regular_expression(text: str | re.Pattern, what: str = "Rule") -> re.Pattern:
    try:
        return re.compile(text)
    except (re.error, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what} {text!r}: not a regular expression: {error}.") from None


def _choice(text: str | re.Pattern, rule: Rule, axis: int | None) -> Choice | None:
    with prefix_errors(f"Rule {text!r}"):
        if isinstance(rule, tuple | list) and len(rule) == 2:
            several = isinstance(rule[1], tuple | list)
            axes = tuple(check_integer("axis", a) for a in (rule[1] if several else rule[1:]))  # type: ignore[union-attr]
            return Choice(get_scheme(rule[0]), axes if several else axes[0])
        return None if rule is None else Choice(get_scheme(rule), axis)

"""The state that Flax NNX layers change as they run. Transformations run on a copy of it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxlowp._types import Tree
from jaxlowp.quant.array import is_quantized

Variable: TypeAlias = Any  # of Flax NNX, which we never import


def variables(tree: Tree) -> list[Variable]:
    """The boxes of Dropout's counts, BatchNorm's statistics and the like."""
    return list(filter(is_flax_state, jax.tree.leaves(tree, is_flax_state)))


def run_on_copy(
    fn: Callable, real: list[Variable], args: tuple, kwargs: dict
) -> tuple[Tree, dict[int, jax.Array]]:
    """`fn`'s result, and the new value of each of the `real` variables whose copy it changed."""
    originals, first = iter(real), dict[int, Variable]()
    args, kwargs = jax.tree.map(  # state that layers share stays shared
        lambda x: first.setdefault(id(next(originals)), x) if is_flax_state(x) else x,
        (args, kwargs),
        is_leaf=is_flax_state,
    )
    copies = variables((args, kwargs))
    before, result = jax.tree.leaves(copies), fn(*args, **kwargs)
    pairs = enumerate(zip(before, jax.tree.leaves(copies), strict=True))
    return result, {i: new for i, (old, new) in pairs if new is not old}


def write_back(real: list[Variable], changes: dict[int, jax.Array]) -> None:
    for i, value in changes.items():
        real[i][...] = value


def _flax_classes(node: Tree) -> set[str]:
    return {c.__name__ for c in type(node).__mro__ if c.__module__.startswith("flax.nnx")}


def is_flax_variable(node: Tree) -> bool:
    return "Variable" in _flax_classes(node)


def is_flax_state(node: Tree) -> bool:
    """Whether it is an array that a Flax NNX layer changes as it runs, such as a statistic."""
    if not is_flax_variable(node) or "Param" in _flax_classes(node):
        return False
    inside = jax.tree.leaves(node, is_quantized)
    return len(inside) == 1 and isinstance(inside[0], jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def flax_state_in_modules(tree: Tree) -> list[str]:
    """The kinds of such state in the tree's NNX modules."""
    nodes = jax.tree.leaves(tree, lambda node: "Module" in _flax_classes(node))
    modules = [node for node in nodes if _flax_classes(node)]
    state = filter(is_flax_state, jax.tree.leaves(modules, is_flax_state))
    return sorted({type(box).__name__ for box in state} - {"RngKey"})

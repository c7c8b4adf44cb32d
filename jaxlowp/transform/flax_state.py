"""The state that Flax NNX layers change as they run. Transformations run on a copy of it."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxlowp._types import Tree
from jaxlowp.quant.array import is_quantized

Variable: TypeAlias = Any  # of Flax NNX, which we never import


def _flax_classes(node: Tree) -> set[str]:
    return {c.__name__ for c in type(node).__mro__ if c.__module__.startswith("flax.nnx")}


def _modules(tree: Tree) -> list[Tree]:
    nodes = jax.tree.leaves(tree, lambda node: "Module" in _flax_classes(node))
    return [node for node in nodes if _flax_classes(node)]


def is_flax_variable(node: Tree) -> bool:
    return "Variable" in _flax_classes(node)


def is_flax_state(node: Tree) -> bool:
    """Whether it is an array that a Flax NNX layer changes as it runs, such as a statistic."""
    if not is_flax_variable(node) or "Param" in _flax_classes(node):
        return False
    inside = jax.tree.leaves(node, is_quantized)
    return len(inside) == 1 and isinstance(inside[0], jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def variables(tree: Tree, kind: Callable[[Tree], bool] = is_flax_state) -> list[Variable]:
    """Finds the NNX variables of a kind. The default is state, such as BatchNorm's statistics."""
    return list(filter(kind, jax.tree.leaves(tree, kind)))


def run_on_copy(
    fn: Callable,
    real: list[Variable],
    args: tuple,
    kwargs: dict,
    kind: Callable[[Tree], bool] = is_flax_state,
) -> tuple[Tree, dict[int, Variable]]:
    """Returns `fn`'s result, and its copy of each of the `real` variables that it changed."""
    originals, first = iter(real), dict[int, Variable]()
    args, kwargs = jax.tree.map(  # what layers share stays shared
        lambda x: first.setdefault(id(next(originals)), x) if kind(x) else x,
        (args, kwargs),
        is_leaf=kind,
    )
    copies = variables((args, kwargs), kind)
    # Only NNX modules are read again afterwards. Equinox forbids reading a state that `fn` has
    # used.
    modules = _modules((args, kwargs))
    before, count = list(map(jax.tree.leaves, copies)), len(variables(modules, kind))
    result = fn(*args, **kwargs)
    if len(variables(modules, kind)) > count:
        warnings.warn(
            "The function adds variables to a Flax NNX module, as sow does. It runs on a copy of "
            "the module, so they are lost. Return them instead.",
            stacklevel=2,
        )
    return result, {
        i: copy
        for i, (old, copy) in enumerate(zip(before, copies, strict=True))
        if list(map(id, jax.tree.leaves(copy))) != list(map(id, old))
    }


def write_back(real: list[Variable], changes: dict[int, Variable]) -> None:
    before, after = (
        [sum(map(is_quantized, jax.tree.leaves(boxes[i], is_quantized))) for i in changes]
        for boxes in (real, changes)
    )
    if before != after:
        raise ValueError(
            "The function assigns floats to a Flax NNX variable that holds a QuantizedArray. "
            "Quantized weights are frozen: train only the float ones."
        )
    for i, variable in changes.items():
        # A variable forwards attributes to what it holds, which may be no array.
        old, new = ([getattr(v, a, None) for a in ("shape", "dtype")] for v in (real[i], variable))
        if old == new and old[0] is not None and not any(after):
            # Unlike `update_from_state`, this assignment refuses to leak a tracer.
            real[i][...] = jax.tree.leaves(variable)[0]
        else:
            real[i].update_from_state(variable)


def flax_state_in_modules(tree: Tree) -> list[str]:
    """The class names of the mutable state in the tree's NNX modules."""
    return sorted({type(box).__name__ for box in variables(_modules(tree))} - {"RngKey"})

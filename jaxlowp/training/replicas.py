"""Averages over replicas, which are the same under `pmap` and `shard_map`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._types import Tree
from jaxlowp.codec.dtypes import at_least_float32
from jaxlowp.training.dtypes import retype, typed_like
from jaxlowp.training.state import QuantizedState
from jaxlowp.training.updates import StochasticUpdatesState


def names(axes: object, what: str) -> tuple:
    listed = () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)
    if not all(isinstance(a, Hashable) and not isinstance(a, bool | int) for a in listed):
        raise TypeError(f"{what} must be the name of a mapped axis, or several, not {axes!r}.")
    return listed


def local(tree: Tree, axes: tuple) -> Tree:
    """Marks values as varying between replicas.

    With `check_vma`, JAX sums the gradient of a replicated parameter, and divides that of a
    replicated loss among the replicas. Marking both gives what `pmap` does.
    """
    # Without `check_vma`, the mark is not needed, and on some versions would sum the gradient.
    checked = frozenset(a for a in axes if a in manual_axes(lax.axis_index(a)))
    return jax.tree.map(lambda x: vary(jnp.asarray(x), checked), tree) if checked else tree


def mean(tree: Tree, axes: tuple, like: Tree = None) -> Tree:
    """Averages in float32 or wider. In `shard_map`, the result varies wherever `like` does."""
    if not axes:
        return tree
    result = typed_like(lax.pmean(retype(local(tree, axes), at_least_float32), axes), tree)
    if like is None:
        return result
    return jax.tree.map(lambda x, other: vary(x, manual_axes(other)), result, like)


def check_rounding(params: Tree, state: Tree, axes: tuple) -> None:
    """Refuses replicas whose stochastic rounding would differ, as it does for a varying array."""

    def rounds(node: Tree) -> bool:
        return isinstance(node, QuantizedState | StochasticUpdatesState)

    if not axes or not any(map(rounds, jax.tree.leaves(state, rounds))):
        return
    arrays = [x for x in jax.tree.leaves((params, state)) if isinstance(x, jax.Array)]
    if varying := [a for a in axes if any(a in manual_axes(x) for x in arrays)]:
        raise ValueError(
            f"Replicas along {varying[0]!r} would round differently and drift apart. In shard_map, "
            "leave that axis out of the in_specs of the parameters and the optimizer's state."
        )

"""Keeps leaves that do not train, such as quantized arrays, from gradients and optimizers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlowp._frameworks import nnx
from jaxlowp._types import Leaf, Tree
from jaxlowp.quant.array import is_quantized


def _is_leaf(x: Leaf) -> bool:
    return x is None or is_quantized(x)


def has_frozen(tree: Tree) -> bool:
    return any(map(is_quantized, jax.tree.leaves(tree, is_quantized)))


def without_frozen(tree: Tree, trains: Callable[[Leaf], bool] = lambda _: True) -> Tree:
    """Replaces each quantized array with None, and each other leaf that `trains` rejects."""
    nnx.check_pytree(tree)
    return jax.tree.map(
        lambda x: x if not is_quantized(x) and trains(x) else None, tree, is_leaf=is_quantized
    )


def merged(part: Tree, full: Tree) -> Tree:
    """Fills the Nones in `part` with the leaves of `full`."""
    return jax.tree.map(lambda p, w: w if p is None else p, part, full, is_leaf=_is_leaf)


def with_frozen_zeros(part: Tree, full: Tree) -> Tree:
    """Gives `part` zeros for each quantized array in `full`, so that adding changes nothing."""
    if not has_frozen(full):
        return part
    return jax.tree.map(
        lambda p, w: jax.tree.map(_zeros, w) if is_quantized(w) else p,
        part,
        full,
        is_leaf=_is_leaf,
    )


def _zeros(x: Leaf) -> jax.Array:
    # `jax.grad(..., allow_int=True)` gives codes an empty gradient, which cannot be added.
    return jnp.zeros(x.shape, jnp.uint8) if x.dtype == jax.dtypes.float0 else jnp.zeros_like(x)

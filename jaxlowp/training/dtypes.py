"""What training code needs to know of a tree's leaves: their kind and width."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlowp._types import Leaf, Tree
from jaxlowp.codec.dtypes import at_least_float32

Optimizer: TypeAlias = optax.GradientTransformation | optax.MultiSteps


def is_inexact(leaf: Leaf) -> bool:
    dtype = getattr(leaf, "dtype", float if isinstance(leaf, float) else int)
    return jnp.issubdtype(dtype, jnp.inexact)


def dtype_of(leaf: Leaf) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", type(leaf))))


def update_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype for unscaled gradients and updates. Float16 would underflow, so it widens."""
    return dtype if dtype == jnp.bfloat16 else at_least_float32(dtype)


def retype(tree: Tree, rule: Callable[[np.dtype], np.dtype]) -> Tree:
    """Casts each float or complex leaf, abstract ones too, to `rule(dtype)`."""

    def cast(leaf: Leaf) -> Leaf:
        if not is_inexact(leaf) or (dtype := rule(dtype_of(leaf))) == dtype_of(leaf):
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(dtype=dtype)
        return jnp.asarray(leaf).astype(dtype)

    return jax.tree.map(cast, tree)


def typed_like(new: Tree, old: Tree) -> Tree:
    """Casts a new state to the old one's dtypes, so that it can be carried through a loop."""
    return jax.tree.map(
        lambda n, o: jnp.asarray(n).astype(dtype_of(o)) if is_inexact(o) else n, new, old
    )


def as_transformation(inner: Optimizer) -> optax.GradientTransformationExtraArgs:
    if isinstance(inner, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(f"inner must be an optax transformation, not {inner!r}.")
    return optax.with_extra_args_support(inner)

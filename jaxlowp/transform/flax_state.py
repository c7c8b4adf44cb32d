"""Transformed functions run on a copy of their arguments. This keeps NNX's updates to the copy."""

from collections.abc import Callable
from typing import Any

import jax

from jaxlowp.quant.paths import is_flax_state


def variables(tree: Any) -> list[Any]:
    """The boxes of Dropout's counts, BatchNorm's statistics and the like."""
    return list(filter(is_flax_state, jax.tree.leaves(tree, is_flax_state)))


def run_on_copy(
    fn: Callable, real: list[Any], args: tuple, kwargs: dict
) -> tuple[Any, dict[int, Any]]:
    """`fn`'s result, and the new value of each of the `real` variables whose copy it changed."""
    originals, first = iter(real), dict[int, Any]()
    args, kwargs = jax.tree.map(  # state that layers share stays shared
        lambda x: first.setdefault(id(next(originals)), x) if is_flax_state(x) else x,
        (args, kwargs),
        is_leaf=is_flax_state,
    )
    copies = variables((args, kwargs))
    before, result = jax.tree.leaves(copies), fn(*args, **kwargs)
    pairs = enumerate(zip(before, jax.tree.leaves(copies), strict=True))
    return result, {i: new for i, (old, new) in pairs if new is not old}


def write_back(real: list[Any], changes: dict[int, Any]) -> None:
    for i, value in changes.items():
        real[i][...] = value

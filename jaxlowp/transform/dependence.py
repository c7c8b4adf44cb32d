"""Which results of a function depend on the values of its argument."""

from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.calls import Call, as_call
from jaxlowp._jax.jaxprs import walk
from jaxlowp._types import Tree
from jaxlowp.transform.tracing import trace


def depends(fn: Callable, tree: Tree) -> list[bool]:
    """Whether each leaf of `fn(tree)` depends on `tree`. Reading only a shape does not count."""

    def step(eqn: JaxprEqn, inputs: list[bool]) -> list[bool]:
        if isinstance(call := as_call(eqn), Call):
            return walk(call.body, inputs, step, lambda *_: False)
        return [any(inputs)] * len(eqn.outvars)

    # Pass flat leaves, so that `trace` cannot mistake Flax variables for state that changed.
    leaves, structure = jax.tree.flatten(tree)
    traced = trace(
        lambda *x: jax.tree.leaves(fn(jax.tree.unflatten(structure, x))), tuple(leaves), {}
    )
    found = walk(traced.jaxpr, [True] * len(traced.inputs), step, lambda *_: False)
    return [x is True for x in traced.results(found)]

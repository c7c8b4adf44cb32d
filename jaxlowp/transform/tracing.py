"""Traces a function of any pytrees. Leaves that are not arrays pass through."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxlowp._types import ArrayType, Leaf, Tree
from jaxlowp.quant.array import is_quantized
from jaxlowp.transform import flax_state
from jaxlowp.transform.flax_state import is_flax_variable
from jaxlowp.transform.values import Value, is_box


class Traced(NamedTuple):
    """A traced call.

    Attributes:
        jaxpr: What it computes.
        inputs: The leaves of the arguments that it takes.
        positions: Where those are among all the leaves.
        results: Builds the function's result from the jaxpr's outputs.
        changed: The indices of the leaves in Flax NNX variables that the function assigns to.
    """

    jaxpr: ClosedJaxpr
    inputs: list[Leaf]
    positions: list[int]
    results: Callable[[Sequence[Value]], Tree]
    changed: set[int]


def trace(
    fn: Callable, args: tuple, kwargs: dict, is_leaf: Callable[[Tree], bool] | None = None
) -> Traced:
    """`fn` sees an array for each box or quantized array that `is_leaf` accepts.

    It runs on a copy of its arguments. So that Flax NNX's layers and optimizers keep their
    updates, `results` also writes what it did to their variables into the real arguments.
    """
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf)
    positions = [i for i, x in enumerate(leaves) if is_array(x)]
    variables, seen = flax_state.variables((args, kwargs), is_flax_variable), dict[str, Any]()

    def flat(*arrays: jax.Array) -> list[Leaf]:
        given = dict(zip(positions, arrays, strict=True))
        copy = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        result, changes = flax_state.run_on_copy(fn, variables, copy[0], copy[1], is_flax_variable)
        outputs, seen["structure"] = jax.tree.flatten((result, changes))
        seen["changed"] = {id(x) for x in jax.tree.leaves([variables[i] for i in changes], is_leaf)}
        seen["static"] = [None if is_array(x) else x for x in outputs]
        return list(filter(is_array, outputs))

    def results(outputs: Sequence[Value]) -> Tree:
        rest = iter(outputs)
        leaves = [next(rest) if x is None else x for x in seen["static"]]
        result, changes = jax.tree.unflatten(seen["structure"], leaves)
        flax_state.write_back(variables, changes)
        return result

    inputs = [leaves[i] for i in positions]
    jaxpr = jax.make_jaxpr(flat)(*map(_type, inputs))
    changed = {i for i in positions if id(leaves[i]) in seen["changed"]}
    return Traced(jaxpr, inputs, positions, results, changed)


def with_floats_as_arrays(tree: Tree) -> Tree:
    """Converts Python floats in plain containers to arrays, so that their arithmetic is traced.

    Floats inside a model are settings, such as a dropout rate, and stay as they are.
    """

    def is_leaf(node: Tree) -> bool:
        return not isinstance(node, tuple | list | dict)

    return jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, tree, is_leaf=is_leaf)


def call_with_args(fn: Callable, args: tuple, kwargs: dict) -> Tree:
    """Is traced in place of `fn`, so that if `fn` is a model, its parameters are arguments too."""
    return fn(*args, **kwargs)


def is_array(x: Leaf) -> bool:
    arrays = jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSU" and x.dtype != jax.dtypes.float0
    return isinstance(x, arrays) or is_box(x) or is_quantized(x)


def _type(x: Leaf) -> ArrayType:
    if is_quantized(x):
        return jax.typeof(x.data).update(shape=x.shape, dtype=x.dtype)
    return x.type if is_box(x) else jax.typeof(x)


def wraps(fn: Callable) -> Callable[[Callable], Callable]:
    """`functools.wraps`, without copying the attributes of a module or a jitted function."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    return functools.wraps(fn, updated=())

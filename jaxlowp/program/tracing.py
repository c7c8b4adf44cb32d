"""Traces a function of any pytrees. Leaves that are not arrays pass through."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxlowp._frameworks import nnx
from jaxlowp._types import ArrayType, Leaf, Tree
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import visible_leaves


class Traced(NamedTuple):
    """A traced call.

    Attributes:
        jaxpr: What it computes.
        inputs: The leaves that it takes, by their indices among all the leaves of the call.
        results: Builds the function's result from the jaxpr's outputs.
        preview: The same, but it leaves Flax NNX's objects as they are.
        changed: The indices of the leaves in Flax NNX variables that the function assigns to.
    """

    jaxpr: ClosedJaxpr
    inputs: dict[int, Leaf]
    results: Callable[[Sequence[Any]], Tree]
    preview: Callable[[Sequence[Any]], Tree]
    changed: set[int]


class Invocation(NamedTuple):
    """A call as one pytree. So if the function is a model, its arrays are arguments too."""

    args: tuple
    kwargs: dict
    fn: Callable

    def run(self) -> Tree:
        return self.fn(*self.args, **self.kwargs)

    def named_leaves(self) -> list[tuple[str, tuple[str, ...], Leaf]]:
        """Each leaf's argument, its path in that, and the leaf. A quantized array is one leaf."""
        trees = [(f"argument {i}", x) for i, x in enumerate(self.args)]
        return [
            (name, path, leaf)
            for name, tree in (*trees, *sorted(self.kwargs.items()), ("fn", self.fn))
            for path, leaf in zip(*visible_leaves(tree)[:2], strict=True)
        ]

    def with_floats_as_arrays(self) -> "Invocation":
        """Converts Python floats in plain containers, so that their arithmetic is traced.

        Floats inside a model are settings, such as a dropout rate, and stay as they are.
        """
        return jax.tree.map(
            lambda x: jnp.asarray(x) if type(x) is float else x,
            self,
            is_leaf=lambda node: not isinstance(node, tuple | list | dict),
        )

    def trace(self, stands_for_array: Callable[[Tree], bool] = lambda _: False) -> Traced:
        """The function sees an array for each box or quantized array that the test accepts.

        It runs on a copy of its arguments. So that Flax NNX's layers and optimizers keep their
        updates, `results` also writes what it did to them into the real arguments.
        """
        leaves, structure = jax.tree.flatten(self, stands_for_array)
        inputs = {i: x for i, x in enumerate(leaves) if is_array(x) or stands_for_array(x)}
        real, seen = nnx.Mutables(self), dict[str, Any]()

        def flat(*arrays: jax.Array) -> list[Leaf]:
            given = dict(zip(inputs, arrays, strict=True))
            copy = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
            result, changes = real.run_on_copy(Invocation.run, copy)
            outputs, seen["structure"] = jax.tree.flatten((result, changes))
            seen["assigned"] = [real.variables[i] for i in changes.variables]
            seen["static"] = [None if is_array(x) else x for x in outputs]
            return list(filter(is_array, outputs))

        def rebuilt(outputs: Sequence[Any]) -> tuple[Tree, nnx.Changes]:
            rest = iter(outputs)
            leaves = [next(rest) if x is None else x for x in seen["static"]]
            return seen["structure"].unflatten(leaves)

        def results(outputs: Sequence[Any]) -> Tree:
            result, changes = rebuilt(outputs)
            if _count_quantized(seen["assigned"]) != _count_quantized(changes.variables):
                raise ValueError(
                    "The function assigns floats to a Flax NNX variable that holds a "
                    "QuantizedArray. Quantized weights are frozen: train only the float ones. "
                    "To write into a cache, use quantized(fn, updates=True)."
                )
            real.write_back(changes)
            return result

        jaxpr = jax.make_jaxpr(flat)(*map(_type, inputs.values()))
        assigned = set(map(id, jax.tree.leaves(seen["assigned"], stands_for_array)))
        changed = {i for i, x in inputs.items() if id(x) in assigned}
        return Traced(jaxpr, inputs, results, lambda outputs: rebuilt(outputs)[0], changed)


def is_array(x: Leaf) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSU" and x.dtype != jax.dtypes.float0
    return isinstance(x, jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct)


def _count_quantized(tree: Tree) -> int:
    return sum(map(is_quantized, jax.tree.leaves(tree, is_quantized)))


def _type(x: Leaf) -> ArrayType:
    if is_quantized(x):
        return jax.typeof(x.data).update(shape=x.shape, dtype=x.dtype)
    if isinstance(x, Minifloat):
        return jax.typeof(x.codes).update(dtype=np.dtype(np.float32))
    return jax.typeof(x) if is_array(x) else x.type

"""Estimates how much the error of quantizing each weight adds to that of a function's output."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jaxlowp._jax.compat import outermost_jit
from jaxlowp._types import Key, Leaf, Tree
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant.blocks import BlockAxes
from jaxlowp.quant.paths import is_float_array
from jaxlowp.quant.scheme import Scheme
from jaxlowp.transform.weights.api import packed_if_quantized

_PROBES = 8  # The least number of random projections, over all batches.
Arrays = dict[int, jax.Array]  # Arrays by their index among the leaves.


class Model(NamedTuple):
    """`outputs(weights, others, batch)` gives a function's float results, as float32."""

    outputs: Callable[[Arrays, Arrays, Tree], list[jax.Array]]
    weights: Arrays
    others: Arrays


def as_model(
    fn: Callable, leaves: list[Leaf], structure: PyTreeDef, positions: Iterable[int]
) -> Model:
    """Restates `fn(params, batch)` with the leaves at `positions` as its weights."""
    others = {i: x for i, x in enumerate(leaves) if hasattr(x, "dtype")}
    weights, run = {i: jnp.asarray(others.pop(i)) for i in positions}, packed_if_quantized(fn)

    def outputs(weights: Arrays, others: Arrays, batch: Tree) -> list[jax.Array]:
        given = weights | others
        result = run(structure.unflatten([given.get(i, x) for i, x in enumerate(leaves)]), batch)
        if not (floats := list(filter(is_float_array, jax.tree.leaves(result)))):
            raise TypeError("fn must return floats, whose error can be measured.")
        return [y.astype(jnp.float32) for y in floats]

    return Model(outputs, weights, others)


def squared_gradients(model: Model, batches: list[Tree]) -> Arrays:
    """For each value of each weight, how much its squared error adds to that of the outputs.

    That is the squared gradient of a random projection of the outputs, summed over the batches.
    """
    rounds = -(-_PROBES // len(batches))

    @functools.partial(outermost_jit, donate_argnames="sums")
    def add(sums: Arrays, weights: Arrays, others: Arrays, batch: Tree, key: Key) -> Arrays:
        def projection(weights: Arrays) -> jax.Array | int:
            outputs = model.outputs(weights, others, batch)
            return sum(
                (y * jax.random.rademacher(k, y.shape, jnp.float32)).sum()
                for y, k in zip(outputs, jax.random.split(key, len(outputs)), strict=True)
            )

        grads = jax.grad(projection)(weights)
        return jax.tree.map(lambda s, g: s + jnp.square(g.astype(s.dtype)) / rounds, sums, grads)

    sums = {i: jnp.zeros_like(w, jnp.float32) for i, w in model.weights.items()}
    for n, batch in enumerate(batches * rounds):
        sums = add(sums, model.weights, model.others, batch, jax.random.key(n))
        jax.block_until_ready(sums)
    return sums


@functools.partial(jax.jit, static_argnames=("scheme", "axis"))
def squared_error(w: jax.Array, squares: jax.Array, scheme: Scheme, axis: BlockAxes) -> jax.Array:
    """The first-order squared error of the outputs, if the weight's errors are independent."""
    rounded = dequantize(quantize(w, scheme, axis=axis))
    return (squares * jnp.square(rounded.astype(jnp.float32) - w.astype(jnp.float32))).sum()

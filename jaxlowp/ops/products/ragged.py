"""`lax.ragged_dot` on packed experts: each is decoded only for the rows that are routed to it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._types import Tree
from jaxlowp.quant import views
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized

_MOST_ROWS = 256  # The most rows in a tile.


def ragged_product(
    inputs: Tree, experts: QuantizedArray, sizes: jax.Array, multiply: Callable[..., jax.Array]
) -> jax.Array:
    """`multiply(rows, expert)` for each expert's run of rows. Rows past the last run give zero.

    `inputs` is a tree of matrices with the same rows, which may be quantized. Each run is padded
    to whole tiles, which at most doubles the work.
    """
    count, groups = len(jax.tree.leaves(inputs)[0]), experts.shape[0]
    tile = min(-(-count // groups), _MOST_ROWS)
    steps = min(count, (count + groups * (tile - 1)) // tile)
    ends = jnp.minimum(jnp.cumsum(sizes.astype(jnp.int32)), count)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    tiles = -(-(ends - starts) // tile)
    first_tile = jnp.cumsum(tiles) - tiles

    def owner(limits: jax.Array, length: int) -> jax.Array:
        passed = jnp.arange(length, dtype=jnp.int32)[:, None] >= limits[None, :-1]
        return passed.sum(1, dtype=jnp.int32)

    expert = owner(first_tile + tiles, steps)
    start = starts[expert] + (jnp.arange(steps, dtype=jnp.int32) - first_tile[expert]) * tile
    ids = start[:, None] + jnp.arange(tile, dtype=jnp.int32)[None]
    # Padding gets an index out of range, so that no row receives a gradient from another expert.
    ids = jnp.where(ids < ends[expert][:, None], ids, count)

    def gather(x: AnyArray) -> AnyArray | None:
        if is_quantized(x):
            return views.taken(x, ids, None)
        return x.at[ids].get(mode="fill", fill_value=0)

    rows = jax.tree.map(gather, inputs, is_leaf=is_quantized)

    @jax.checkpoint  # or the backward pass would save a copy of the expert for each tile
    def step(part: tuple) -> jax.Array:
        rows, i = part
        matrix = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, i, 0, False), experts)
        return multiply(rows, matrix)

    out = lax.map(step, (rows, expert)).reshape(steps * tile, -1)
    row, group = jnp.arange(count, dtype=jnp.int32), owner(ends, count)
    position = jnp.where(row < ends[-1], first_tile[group] * tile + row - starts[group], len(out))
    return out.at[position].get(mode="fill", fill_value=0)

"""The largest magnitude, on the bits. There NaN is the largest; a float maximum can lose it."""

import math

import jax
import numpy as np
from jax import lax

from jaxlowp.codec.fusion import once
from jaxlowp.codec.packing import merge_axis, split_axis


def largest(magnitude: jax.Array, axes: tuple[int, ...], least: int, sharded: bool) -> jax.Array:
    """The maximum over `axes`, which stay with size 1. `sharded` says if devices may split them."""
    shards = jax.device_count() if sharded else 1
    explicit = any(jax.typeof(magnitude).sharding.spec)  # older JAX cannot type the stages there

    def stretch(axis: int) -> int:
        """How many neighbours can be reduced first without crossing a shard."""
        size = magnitude.shape[axis]
        if size <= 32 or size % shards or explicit:
            return 1
        return math.gcd(size // shards, 256 if axis == magnitude.ndim - 1 else 32)

    def plain(x: jax.Array) -> jax.Array:
        return x.max(axes, keepdims=True, initial=least)

    def staged(x: jax.Array) -> jax.Array:
        """XLA's CPU backend copies its input to reduce over more than 32 elements."""
        axis = max(axes, key=stretch)
        lanes = 8 if stretch(axis) > 32 else 1  # a vector's worth of neighbours
        x = split_axis(split_axis(x, axis, lanes), axis, stretch(axis) // lanes).max(axis + 1)
        x = merge_axis(once(x), axis, x.shape[axis] * lanes)
        if not sharded and axis < x.ndim - 1:
            # Older XLA would fuse two reductions into one scalar loop, but never fuses a window.
            window = [n if a == axis else 1 for a, n in enumerate(x.shape)]
            x = lax.reduce_window(x, np.int32(least), lax.max, window, window, "VALID")
        return plain(x)

    # Without `once`, XLA merges this reduction with later ones and runs several times slower.
    if max(map(stretch, axes), default=1) < 4:
        return once(plain(magnitude))
    return once(lax.platform_dependent(magnitude, cpu=staged, default=plain))

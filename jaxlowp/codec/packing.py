"""Dense storage of codes as a little-endian bit stream."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec.codes import code_dtype


def packed_size(size: int, bits: int) -> int:
    return -(-size * bits // 8)


def group_size(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def _mask(bits: int) -> np.uint32:
    return np.uint32((1 << bits) - 1)


def resize(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Cuts an axis to `size`, or fills it up with zeros."""
    if size <= x.shape[axis]:
        return x if size == x.shape[axis] else lax.slice_in_dim(x, 0, size, axis=axis)
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths)


def split_axis(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Splits an axis into groups of `size`, padding the last. Other axes keep their sharding."""
    axis %= x.ndim
    count = -(-x.shape[axis] // size)
    return resize(x, axis, count * size).reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])


def merge_axis(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Undoes `split_axis`, leaving `size` elements. `axis` is a position in the result."""
    axis %= x.ndim - 1
    merged = x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return resize(merged, axis, size)


def join_fields(x: jax.Array, bits: int, count: int, axis: int) -> jax.Array:
    """Puts each `count` neighbours of `bits` bits into one uint32, the first lowest."""
    groups = split_axis(x, axis, count).astype(jnp.uint32) & _mask(bits)
    fields = [lax.index_in_dim(groups, i, axis % x.ndim + 1, False) for i in range(count)]
    return functools.reduce(operator.or_, [field << (bits * i) for i, field in enumerate(fields)])


def split_fields(
    words: jax.Array, bits: int, count: int, axis: int, step: jax.Array | None = None
) -> jax.Array:
    """Undoes `join_fields`. `step` may stand in for `bits` as the distance between fields."""
    axis %= words.ndim
    # XLA fuses a broadcast into whatever reads it, but writes a stack to memory.
    shifts = (bits if step is None else step) * positions(words.ndim + 1, axis + 1, count)
    fields = (lax.expand_dims(words, [axis + 1]) >> shifts) & _mask(bits)
    return merge_axis(fields.astype(code_dtype(bits)), axis, words.shape[axis] * count)


def positions(ndim: int, axis: int, count: int) -> jax.Array:
    """0 to `count` along one axis, as uint32."""
    return lax.broadcasted_iota(jnp.uint32, [count if a == axis else 1 for a in range(ndim)], axis)


def _regroup(x: jax.Array, old: int, new: int, size: int, axis: int) -> jax.Array:
    """Reads a stream of `old`-bit fields as `size` fields of `new` bits."""
    axis, span = axis % x.ndim, math.lcm(old, new)
    x = x.astype(code_dtype(old))
    if old == new:
        return resize(x, axis, size)
    if span <= 32:
        words = join_fields(x, old, span // old, axis)
        return resize(split_fields(words, new, span // new, axis), axis, size)
    groups = split_axis(x, axis, span // old).astype(jnp.uint32) & _mask(old)

    def field(start: int) -> jax.Array:
        total: Any = 0
        for i in range(start // old, (start + new - 1) // old + 1):
            part, offset = lax.index_in_dim(groups, i, axis + 1, False), i * old - start
            total |= part << offset if offset >= 0 else part >> -offset
        return (total & _mask(new)).astype(code_dtype(new))

    return merge_axis(jnp.stack([field(i) for i in range(0, span, new)], axis + 1), axis, size)


def pack_axis(codes: jax.Array, bits: int, axis: int) -> jax.Array:
    return _regroup(codes, bits, 8, packed_size(codes.shape[axis], bits), axis)


def unpack_axis(packed: jax.Array, bits: int, size: int, axis: int) -> jax.Array:
    return _regroup(packed, 8, bits, size, axis)

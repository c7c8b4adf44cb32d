"""Dense storage of codes as a little-endian bit stream."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._checks import whole_number
from jaxlowp.codec.codes import code_dtype
from jaxlowp.codec.fusion import hidden_one, once_on_cpu
from jaxlowp.codec.inputs import integer_array


def pack(codes: Any, bits: int) -> jax.Array:
    """Packs the low `bits` of each code along the last axis, the first code lowest.

    Each row becomes `ceil(size * bits / 8)` bytes, filled up with zero bits. `bits` is 1 to 16.

    Examples:
        >>> lp.pack(jnp.uint8([1, 7, 2]), 4).tolist() == [0x71, 0x02]
        True
    """
    return pack_axis(_rows(codes, "codes"), whole_number("bits", bits, 1, 16), -1)


def unpack(packed: Any, bits: int, size: int) -> jax.Array:
    """Undoes `pack`: returns the first `size` codes of each row, as uint8, or uint16 above 8 bits.

    Examples:
        >>> lp.unpack(jnp.uint8([0x71, 0x02]), 4, 3)
        Array([1, 7, 2], dtype=uint8)
    """
    packed = _rows(packed, "packed")
    if packed.dtype.itemsize != 1:
        raise TypeError(f"packed must hold bytes (uint8), not {packed.dtype}.")
    bits, size = whole_number("bits", bits, 1, 16), whole_number("size", size, 0)
    if packed_size(size, bits) > packed.shape[-1]:
        raise ValueError(
            f"size={size} codes of {bits} bits take {packed_size(size, bits)} bytes, "
            f"but the rows of packed have {packed.shape[-1]}."
        )
    return unpack_axis(packed, bits, size, -1)


def _rows(x: Any, what: str) -> jax.Array:
    array = integer_array(x, what)
    if array.ndim == 0:
        raise ValueError(f"{what} is a scalar, but needs an axis to pack along.")
    return array


def packed_size(size: int, bits: int) -> int:
    return -(-size * bits // 8)


def group_size(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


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


def _regroup(x: jax.Array, old: int, new: int, size: int, axis: int) -> jax.Array:
    """Reads a stream of `old`-bit fields as `size` fields of `new` bits."""
    axis %= x.ndim
    x = x.astype(code_dtype(old))
    if old == new:
        return resize(x, axis, size)
    span = math.lcm(old, new)
    if 8 % new == 0 and old == 8 and axis == x.ndim - 1 and x.shape[axis] % 128 == 0:
        span = 32  # a whole word at a time fills the vector lanes
    fields = _fields(split_axis(x, axis, span // old), axis + 1, old)

    def part(start: int, width: int) -> jax.Array:
        total: Any = 0
        for i in range(start // old, (start + width - 1) // old + 1):
            offset = i * old - start
            total |= fields[i] << offset if offset >= 0 else fields[i] >> -offset
        return total

    if new < old and span <= 32:
        # XLA fuses a broadcast into whatever reads it, but writes a stack to memory.
        word = lax.expand_dims(part(0, span), [axis + 1])
        shape = [span // new if a == axis + 1 else 1 for a in range(word.ndim)]
        step: Any = new
        if axis == x.ndim - 1:
            # Vectorization stops if this loop joins the bytes, or a scan hoists the shifts.
            word = once_on_cpu(word) if span > 8 else word
            step = new * hidden_one(word)
        parts = word >> step * lax.broadcasted_iota(word.dtype, shape, axis + 1)
    else:
        parts = jnp.stack([part(start, new) for start in range(0, span, new)], axis + 1)
    return merge_axis((parts & (1 << new) - 1).astype(code_dtype(new)), axis, size)


def _fields(groups: jax.Array, axis: int, bits: int) -> list[jax.Array]:
    count, mask = groups.shape[axis], (1 << bits) - 1
    if axis == groups.ndim - 1 and groups.dtype == np.uint8 and count in (2, 4):
        # One wide load is much faster than strided ones.
        word = lax.bitcast_convert_type(groups, np.dtype(f"uint{8 * count}")).astype(jnp.uint32)
        return [word >> 8 * i & mask for i in range(count)]
    wide = groups.astype(jnp.uint32)
    return [lax.index_in_dim(wide, i, axis, keepdims=False) & mask for i in range(count)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def pack_axis(codes: jax.Array, bits: int, axis: int) -> jax.Array:
    if 8 % bits and axis % codes.ndim == codes.ndim - 1:
        codes = once_on_cpu(codes)  # or each is computed for every byte it touches
    return _regroup(codes, bits, 8, packed_size(codes.shape[axis], bits), axis)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def unpack_axis(packed: jax.Array, bits: int, size: int, axis: int) -> jax.Array:
    return _regroup(packed, 8, bits, size, axis)

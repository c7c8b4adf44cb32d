"""Reads any real array as a `Number`, without rounding it."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._types import Array, ArrayLike
from jaxlowp.codec.codes import from_codes, from_native
from jaxlowp.codec.dtypes import can_compute_in, is_float
from jaxlowp.codec.number import (
    BIAS,
    DOUBLE_BIAS,
    DOUBLE_EXTRA_BITS,
    DOUBLE_MANTISSA_BITS,
    DOUBLE_SPECIAL_FIELD,
    INF,
    MANTISSA,
    NAN,
    ZERO,
    Number,
    as_int,
    as_uint,
    compose,
    from_float32,
    pick,
)
from jaxlowp.codec.rounding import shift_left
from jaxlowp.formats.names import FORMATS, get_format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Words:
    """A 64-bit array as two uint32 halves, which JAX will not narrow when x64 is off."""

    high: jax.Array
    low: jax.Array
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape


Input = jax.Array | Words


def real_array(x: ArrayLike, what: str = "x") -> Array:
    """Returns `x` as a JAX or NumPy array of real numbers, in the dtype that it came in."""
    if isinstance(x, list | tuple) and any(isinstance(v, jax.Array) for v in jax.tree.leaves(x)):
        x = jnp.asarray(x)
    array = x if isinstance(x, jax.Array) else np.asarray(x)
    dtype = array.dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{what} is complex ({dtype}); convert its real and imaginary parts apart.")
    if isinstance(array, np.ndarray):
        if dtype.kind in "fiu" and not dtype.isnative:
            array = array.astype(dtype.newbyteorder("="))
        elif dtype.name in FORMATS and not can_compute_in(dtype):
            array = array.astype(np.float32)
    numeric = is_float(array.dtype) or jnp.issubdtype(array.dtype, jnp.integer) or dtype.kind == "b"
    if not numeric or dtype.itemsize > 8:
        raise TypeError(
            f"{what} must hold real numbers of up to 64 bits, "
            f"but is a {type(x).__name__} of dtype {dtype}."
        )
    return array


def integer_array(x: ArrayLike, what: str) -> Array:
    """Returns `x` as a JAX or NumPy array of integers."""
    array = real_array(x, what)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{what} must be integers, not {array.dtype}.")
    return array


def int32_indices(x: ArrayLike) -> Array:
    """Integers as int32. They saturate, since a cast would wrap large ones back into range."""
    array = integer_array(x, "An index")
    own, limits = jnp.iinfo(array.dtype), np.iinfo(np.int32)
    if own.max > limits.max:
        array = array.clip(*np.array([max(own.min, limits.min), limits.max], array.dtype))
    return array.astype(np.int32)


def as_input(x: ArrayLike, what: str = "x") -> Input:
    """Checks an argument, and makes it safe to pass to a jitted function."""
    array = real_array(x, what)
    if isinstance(array, np.ndarray) and array.dtype.itemsize == 8:
        bits = array.view(np.uint64)
        high, low = (cast(jax.Array, v.astype(np.uint32)) for v in (bits >> np.uint64(32), bits))
        return Words(high, low, array.dtype)
    return cast(jax.Array, array)  # as it will be inside


def as_float_input(x: ArrayLike) -> Input:
    if not is_float((floats := as_input(x)).dtype):
        raise TypeError(f"x must hold floats, not {floats.dtype}.")
    return floats


def to_number(x: Input) -> Number:
    dtype = x.dtype
    if dtype.itemsize == 8:
        if not isinstance(x, Words):
            bits = lax.bitcast_convert_type(x, jnp.uint64)
            x = Words(as_uint(bits >> 32), as_uint(bits), dtype)
        return _read_double(x) if is_float(dtype) else _read_long(x)
    assert not isinstance(x, Words)
    if dtype == np.float32:
        return from_float32(x)
    if is_float(dtype):
        return from_codes(from_native(x), get_format(dtype))
    if dtype.itemsize < 4:
        return from_float32(as_int(x).astype(jnp.float32))
    high = as_uint(x >> 31) if dtype == np.int32 else jnp.zeros_like(x)
    return _read_long(Words(high, as_uint(x), dtype))


def _read_double(x: Words) -> Number:
    exponent = as_int(x.high >> (DOUBLE_MANTISSA_BITS - 32)) & DOUBLE_SPECIAL_FIELD
    borrowed = 32 - DOUBLE_EXTRA_BITS  # bits of float32's mantissa that lie in the low word
    mantissa = as_int((x.high << borrowed) | (x.low >> DOUBLE_EXTRA_BITS)) & MANTISSA
    tail = x.low << borrowed
    n = compose(as_int(x.high) < 0, exponent - (DOUBLE_BIAS - BIAS), mantissa, tail)
    empty = (mantissa == 0) & (tail == 0)
    magnitude = pick(empty & (exponent == 0), ZERO, n.magnitude)
    magnitude = pick(exponent == DOUBLE_SPECIAL_FIELD, pick(empty, INF, NAN | mantissa), magnitude)
    assert n.tail is not None
    tail = jnp.where(exponent == DOUBLE_SPECIAL_FIELD, 0, n.tail)
    return n._replace(magnitude=magnitude, tail=tail)


def _read_long(x: Words) -> Number:
    negative = (as_int(x.high) < 0) & (x.dtype.kind == "i")
    high = jnp.where(negative, ~x.high + as_uint(x.low == 0), x.high)
    low = jnp.where(negative, -x.low, x.low)
    zeros = as_int(jnp.where(high == 0, lax.clz(low) + 32, lax.clz(high)))
    high, low = shift_left(high, zeros) | shift_left(low, zeros - 32), shift_left(low, zeros)
    tail = (high << 24) | (low >> 8) | as_uint((low << 24) != 0)
    n = compose(negative, BIAS + 63 - zeros, as_int(high >> 8), tail)
    return n._replace(magnitude=pick(zeros == 64, ZERO, n.magnitude))

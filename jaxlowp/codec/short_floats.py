"""Rounding to nearest and arithmetic for floats of up to 11 significant bits, in few steps.

A simulated program has hundreds of operations, and compiling it takes time in proportion to their
steps. These give the same bits as the general code, with float32's own arithmetic: its results
have over twice as many bits, so rounding them again does no harm (Figueroa, 1995).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec.number import (
    IMPLICIT,
    LEAST_EXPONENT,
    MANTISSA_BITS,
    SIGN,
    as_int,
    binades,
    bits_of,
    float_of,
    pick,
)
from jaxlowp.codec.rounding import round_shift
from jaxlowp.formats import FloatFormat, Format
from jaxlowp.formats.names import FLOAT32

_MOST_MANTISSA_BITS = 10
_SAFE = 2.0**60  # products and quotients of numbers within this factor of 1 are normal in float32
_SMALL = 2.0**-100  # beside anything larger, a float32 subnormal changes no rounded sum
_LIFT = 24  # binades that make every float32 subnormal a normal number


def is_short(fmt: Format) -> bool:
    """Whether this file serves the format."""
    if not fmt.is_float or not 1 <= fmt.mantissa_bits <= _MOST_MANTISSA_BITS:
        return False
    is_usual = fmt.is_symmetric and fmt.has_zero and fmt.subnormals and not fmt.saturating
    return is_usual and (_is_top_of_float32(fmt) or has_safe_range(fmt))


def has_safe_range(fmt: FloatFormat) -> bool:
    """Whether arithmetic on its values meets none of float32's subnormals, which XLA flushes."""
    return fmt.smallest_subnormal >= 1 / _SAFE and fmt.max <= _SAFE


def _is_top_of_float32(fmt: FloatFormat) -> bool:
    fields = "exponent_bits", "bias", "nan"
    return all(getattr(fmt, field) == getattr(FLOAT32, field) for field in fields)


def _with_mantissa_bits(x: jax.Array, count: int) -> jax.Array:
    """Rounds the low bits away. The result for a NaN is undefined."""
    dropped = MANTISSA_BITS - count
    return float_of(round_shift(bits_of(x), dropped, x < 0, "nearest_even") << dropped)


def nearest(x: jax.Array, fmt: FloatFormat, saturate: bool) -> jax.Array:
    """Rounds float32 to the format's nearest value, with ties to even."""
    normal, largest = _with_mantissa_bits(x, fmt.mantissa_bits), np.float32(fmt.max)
    if saturate or not (fmt.infinity or fmt.nan):
        normal = jnp.where(abs(x) > largest, jnp.copysign(largest, x), normal)
    elif has_safe_range(fmt):
        beyond = _with_sign(jnp.float32(np.inf if fmt.infinity else np.nan), bits_of(x))
        normal = jnp.where(abs(normal) > largest, beyond, normal)
    if not has_safe_range(fmt):
        return jnp.where(x != x, x, normal)
    step = np.float32(fmt.smallest_subnormal)
    subnormal = lax.round(x * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step
    result = jnp.where(abs(x) >= fmt.smallest_normal, normal, subnormal)  # NaN takes the second
    return result if fmt.nan else jnp.where(x != x, largest, result)


# Each of these returns a float32 that `nearest` rounds as it would the exact result.


def add(a: jax.Array, b: jax.Array, fmt: FloatFormat) -> jax.Array:
    if has_safe_range(fmt):
        return _sum(a, b)
    lifted = _sum(*(_with_sign(_lifted(_size(x)), bits_of(x)) for x in (a, b)))
    small = _with_sign(_lowered(abs(lifted)), bits_of(lifted))
    return jnp.where((abs(a) < _SMALL) & (abs(b) < _SMALL), small, a + b)


def _sum(a: jax.Array, b: jax.Array) -> jax.Array:
    """Adds with IEEE 754's sign of zero, which is lost if XLA drops an added constant zero."""
    return jnp.where(a + b == 0, float_of(bits_of(a) & bits_of(b) & SIGN), a + b)


def multiply(a: jax.Array, b: jax.Array, fmt: FloatFormat) -> jax.Array:
    if has_safe_range(fmt):
        return a * b
    sizes = _size(a), _size(b)
    lifted = _lifted(jnp.minimum(*sizes)) * float_of(jnp.maximum(*sizes))
    product = jnp.where(lifted < np.inf, _lowered(lifted), abs(a * b))
    # Infinity times a subnormal is infinity, not the NaN that flushing gives.
    product = jnp.where((lifted == np.inf) & (product != product), lifted, product)
    return _with_sign(product, bits_of(a) ^ bits_of(b))


def divide(a: jax.Array, b: jax.Array, fmt: FloatFormat) -> jax.Array:
    """Divides in a format with a safe range, correcting XLA's quotient if it is a few ulp off."""
    estimate = lax.div(*jnp.broadcast_arrays(a, b))
    # The nearest value or midpoint of the format, moved one ulp toward the exact quotient.
    near = _with_mantissa_bits(estimate, fmt.mantissa_bits + 1)
    wanted, got = abs(a), abs(near * jnp.where(abs(b) < np.inf, b, 0))
    moved = float_of(bits_of(near) + as_int(wanted > got) - as_int(wanted < got))
    return jnp.where(estimate != estimate, estimate, moved)


def _size(x: jax.Array) -> jax.Array:
    return bits_of(x) & ~SIGN


def _with_sign(size: jax.Array, bits: jax.Array) -> jax.Array:
    return float_of(bits_of(size) | (bits & SIGN))


def _lifted(size: jax.Array) -> jax.Array:
    """The float32 with these bits times `2**_LIFT`, also if it is subnormal."""
    subnormal = size.astype(jnp.float32) * np.float32(2.0 ** (LEAST_EXPONENT + _LIFT))
    return jnp.where(size < IMPLICIT, subnormal, float_of(size) * np.float32(2.0**_LIFT))


def _lowered(x: jax.Array) -> jax.Array:
    """Undoes `_lifted`. A subnormal result is rounded to odd."""
    steps = x * np.float32(2.0 ** -(LEAST_EXPONENT + _LIFT))
    integer = as_int(steps)
    subnormal = integer | as_int(integer.astype(jnp.float32) != steps)
    return float_of(pick(steps < IMPLICIT, subnormal, bits_of(x) - binades(_LIFT)))

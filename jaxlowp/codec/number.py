"""How every value is held between formats: float32's bits, with room to spare.

XLA flushes subnormals and rewrites float arithmetic, so values stay in integers throughout.
"""

import struct
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Of float32.
MANTISSA_BITS, BIAS = 23, 127
MIN_EXPONENT = 1 - BIAS  # of a normal value
LEAST_EXPONENT = MIN_EXPONENT - MANTISSA_BITS  # of the smallest subnormal
MAX_FIELD = 254  # the exponent field of the largest finite values
IMPLICIT = 1 << MANTISSA_BITS
MANTISSA = IMPLICIT - 1
INF = 0x7F800000
QUIET = IMPLICIT >> 1
NAN = INF | QUIET
SIGN = -(1 << 31)

# Of float64.
DOUBLE_MANTISSA_BITS, DOUBLE_BIAS, DOUBLE_SPECIAL_FIELD = 52, 1023, 0x7FF
DOUBLE_EXTRA_BITS = DOUBLE_MANTISSA_BITS - MANTISSA_BITS

# In a normalized number: zero, and a stand-in for any value too small to tell apart from it.
ZERO = LEAST_EXPONENT << MANTISSA_BITS
TINY = -100 << MANTISSA_BITS

Integers = TypeVar("Integers", int, jax.Array)


class Number(NamedTuple):
    """An array of real numbers, infinities and NaNs.

    Attributes:
        negative: The sign, as booleans.
        magnitude: float32's exponent and mantissa fields in an int32, ordered like the values.
        tail: The next 32 bits of the mantissa as uint32, or None if they are all zero. The last
            one is set if any beyond it is.
        normalized: If true, the exponent field continues below 1 instead of becoming subnormal, and
            zero is `ZERO`. It is known at trace time, so most conversions never pay for it.
    """

    negative: jax.Array
    magnitude: jax.Array
    tail: jax.Array | None = None
    normalized: bool = False

    @property
    def is_nan(self) -> jax.Array:
        return self.magnitude > INF

    @property
    def is_inf(self) -> jax.Array:
        return self.magnitude == INF

    @property
    def is_zero(self) -> jax.Array:
        return self.magnitude == (ZERO if self.normalized else 0)

    @property
    def sticky(self) -> jax.Array:
        """The magnitude rounded to odd, which any coarser rounding treats as the exact value."""
        return self.magnitude if self.tail is None else self.magnitude | as_int(self.tail != 0)


def as_int(x: jax.Array) -> jax.Array:
    return x.astype(jnp.int32)


def as_uint(x: jax.Array) -> jax.Array:
    return x.astype(jnp.uint32)


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def float_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def exponent_field(magnitude: Integers) -> Integers:
    """The biased exponent."""
    return magnitude >> MANTISSA_BITS


def binades(count: Integers) -> Integers:
    """What to add to a magnitude to double it `count` times. Alone, it is an exponent field."""
    return count << MANTISSA_BITS


def pick(condition: jax.Array, yes: jax.Array | int, no: jax.Array | int) -> jax.Array:
    """`jnp.where` for int32. Python integers stay int32, whatever the x64 setting."""
    yes_, no_ = (np.int32(v) if isinstance(v, int) else v for v in (yes, no))
    return jnp.where(condition, yes_, no_)


def magnitude_of(value: float, normalized: bool = False) -> int:
    """The magnitude of a finite constant, cut to float32's precision."""
    if value == 0:
        return ZERO if normalized else 0
    if value < 2.0**MIN_EXPONENT and not normalized:
        return int(value * 2.0**-LEAST_EXPONENT)
    (double,) = struct.unpack("q", struct.pack("d", value))
    return (double >> DOUBLE_EXTRA_BITS) - binades(DOUBLE_BIAS - BIAS)


def positive(magnitude: jax.Array, normalized: bool = True) -> Number:
    return Number(jnp.asarray(False), magnitude, None, normalized)


def from_float32(x: jax.Array) -> Number:
    bits = bits_of(x)
    return Number(bits < 0, bits & ~SIGN)


def times_power(count: jax.Array, exponent: int) -> jax.Array:
    """The normalized magnitude of `count * 2**exponent`, for a count from 1 to 2**24."""
    return bits_of(count.astype(jnp.float32)) + binades(exponent)


def normalize(n: Number) -> Number:
    if n.normalized:
        return n
    # A zero count comes out as ZERO.
    magnitude = pick(n.magnitude < IMPLICIT, times_power(n.magnitude, LEAST_EXPONENT), n.magnitude)
    return Number(n.negative, magnitude, n.tail, True)


def significand(magnitude: jax.Array) -> jax.Array:
    """The 24 significant bits of a normalized magnitude."""
    return (magnitude & MANTISSA) | IMPLICIT


def compose(
    negative: jax.Array, exponent: jax.Array, mantissa: jax.Array, tail: jax.Array
) -> Number:
    """A finite nonzero number from a biased exponent of any size, and 23 + 32 mantissa bits.

    Beyond float32's range it is held just under 2**128, which overflows every format and, unlike
    infinity, rounds toward zero to the format's largest value.
    """
    huge = exponent > MAX_FIELD
    magnitude = binades(jnp.maximum(exponent, exponent_field(TINY))) | (mantissa & MANTISSA)
    tail = jnp.where(huge, np.uint32(0xFFFFFFFF), tail)
    return Number(negative, pick(huge, INF - 1, magnitude), tail, True)


def override(n: Number, *, zero: jax.Array, inf: jax.Array, nan: jax.Array) -> Number:
    """Puts special values into a normalized number. Where masks overlap, the later one wins."""
    magnitude = pick(nan, NAN, pick(inf, INF, pick(zero, ZERO, n.magnitude)))
    tail = None if n.tail is None else jnp.where(zero | inf | nan, np.uint32(0), n.tail)
    return Number(n.negative, magnitude, tail, True)

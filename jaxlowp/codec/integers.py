"""Codes of integer and fixed-point formats, and rounding to JAX's own integer dtypes."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.codec.number import Number, from_float32, magnitude_of, pick
from jaxlowp.codec.rounding import Mode, Rounding, clamp, round_to_grid, round_to_unsigned
from jaxlowp.formats import FixedFormat, IntFormat


def round_within(n: Number, low: int, high: int, rounding: Rounding, point: int = 0) -> jax.Array:
    """Rounds `n * 2**point` to an int32 from `low` to `high`, which enclose 0. NaN gives 0."""
    vanishes = n.is_nan if low < 0 else n.is_nan | n.negative
    zero, reach = (magnitude_of(x * 2.0**-point, n.normalized) for x in (0, max(high, -low)))
    return round_in_range(clamp(n, pick(vanishes, zero, reach)), low, high, rounding, point)


def round_in_range(n: Number, low: int, high: int, rounding: Rounding, point: int = 0) -> jax.Array:
    """`round_within` for magnitudes that are already clamped."""
    reach = max(high, -low)
    # Integers are the subnormals of a float with enough mantissa bits.
    width = reach.bit_length()
    steps = round_to_grid(n, width, width - point, width, rounding)
    if low == 0:
        return steps
    value = pick(n.negative, -steps, steps)
    value = value if low == -reach else jnp.maximum(value, low)
    return value if high == reach else jnp.minimum(value, high)


def encode(
    n: Number, fmt: IntFormat | FixedFormat, rounding: Rounding, saturate: bool
) -> jax.Array:
    low, high = (int(end / fmt.least_positive) for end in (fmt.min, fmt.max))
    return round_within(n, low, high, rounding, fmt.fraction_bits) & ((1 << fmt.bits) - 1)


def values(code: jax.Array, fmt: IntFormat | FixedFormat) -> jax.Array:
    """The number of steps that each code stands for, as int32."""
    spare = 32 - fmt.bits
    return (code << spare) >> spare if fmt.min < 0 else code & ((1 << fmt.bits) - 1)


def decode(code: jax.Array, fmt: IntFormat | FixedFormat) -> Number:
    steps = values(code, fmt).astype(jnp.float32)
    return from_float32(steps * fmt.least_positive if fmt.fraction_bits else steps)


def to_dtype(n: Number, dtype: np.dtype, mode: Mode) -> jax.Array:
    """Rounds to an integer dtype of 8 to 64 bits, saturating."""
    info = np.iinfo(dtype)
    unsigned: type = np.uint64 if info.bits == 64 else np.uint32
    top = magnitude_of(2.0**info.bits, n.normalized)
    integer = round_to_unsigned(n, mode, unsigned)
    # Just under 2**32, rounding up wraps around to zero.
    overflows = (n.magnitude >= top) | ((n.magnitude == top - 1) & (integer == 0))
    limit = jnp.where(n.negative, unsigned(-info.min), unsigned(info.max))
    integer = jnp.where(overflows, limit, jnp.minimum(integer, limit))
    nan = unsigned(1 << 63 if info.bits == 64 else 0)
    return jnp.where(n.is_nan, nan, jnp.where(n.negative, -integer, integer)).astype(dtype)

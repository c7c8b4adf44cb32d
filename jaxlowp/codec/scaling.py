"""Division by a scale: float32's correctly rounded quotient, on every backend."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxlowp.codec.arithmetic import divide, divide_significands, ldexp
from jaxlowp.codec.number import (
    BIAS,
    IMPLICIT,
    INF,
    LEAST_EXPONENT,
    MAX_FIELD,
    NAN,
    Number,
    binades,
    exponent_field,
    from_float32,
    normalize,
    pick,
    significand,
)
from jaxlowp.codec.rounding import to_float32
from jaxlowp.formats import Format

Divider = Callable[[jax.Array, jax.Array], jax.Array]
NEGLIGIBLE = 2.0**-90  # Beside anything larger, float32's subnormals change no rounding.


def round_to_float32(n: Number) -> Number:
    """Rounds to float32."""
    return from_float32(to_float32(n))


def ignores_tiny_values(fmt: Format) -> bool:
    """Whether all values below 2**-125 round alike in the format, even stochastically."""
    return fmt.least_positive >= NEGLIGIBLE and not fmt.splits_at_zero


def divide_finite(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """Divides the bits of two positive, finite float32s, to nearest.

    A subnormal operand counts as zero, and zero over anything is zero. A subnormal quotient may be
    any subnormal, or zero.
    """
    digits, _, smaller = divide_significands(significand(top), significand(bottom))
    below = pick(bottom < IMPLICIT, -(MAX_FIELD + 1), exponent_field(bottom)) - (BIAS - 1)
    exponent = jnp.clip(exponent_field(top) - below - smaller, -1, MAX_FIELD)
    # As in `nearest_quotient`, there are no ties. The implicit bit adds a binade.
    magnitude = binades(exponent) + ((digits + 1) >> 1)
    return pick(top < IMPLICIT, 0, jnp.minimum(magnitude, INF))


def divide_magnitudes(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """`divide_finite` for a dividend that is not zero, with infinity and NaN as IEEE 754 has it."""
    finite = pick(top >= INF, top, divide_finite(top, bottom))
    return pick(bottom < INF, finite, pick((bottom == INF) & (top < INF), 0, NAN))


def quotient(a: Number, b: Number, fmt: Format, divider: Divider = divide_magnitudes) -> Number:
    """The float32 quotient of `a` and `b` as float32, as closely as rounding to `fmt` can tell."""
    a, b = round_to_float32(a), normalize(round_to_float32(b))
    if not ignores_tiny_values(fmt):
        return round_to_float32(divide(a, b))
    # With the divisor moved into [0.5, 1), a subnormal dividend means a negligible quotient.
    special = b.is_zero | (b.magnitude >= INF)
    shift = pick(special, 0, (BIAS - 1) - exponent_field(b.magnitude))
    top, bottom = ldexp(a, shift).magnitude, jnp.maximum(ldexp(b, shift).magnitude, 0)
    magnitude = divider(jnp.maximum(top, IMPLICIT), bottom)
    vanishes = a.is_zero | (top <= bottom - binades(1 - LEAST_EXPONENT))
    of_zero = pick(b.is_zero | b.is_nan, NAN, 0)
    magnitude = pick(vanishes & (top < INF), of_zero, jnp.minimum(magnitude, NAN))
    return Number(a.negative ^ b.negative, magnitude)

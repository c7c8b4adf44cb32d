"""Division by a scale: float32's correctly rounded quotient, on every backend."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp.codec.arithmetic import divide, ldexp, to_nearest
from jaxlowp.codec.number import (
    IMPLICIT,
    INF,
    NAN,
    SIGN,
    Number,
    bits_of,
    float_of,
    from_float32,
    normalize,
    pick,
    positive,
)
from jaxlowp.codec.rounding import to_float32
from jaxlowp.formats import Format, least_positive


def single(n: Number) -> Number:
    """Rounds to float32."""
    return from_float32(to_float32(n))


def is_narrow(fmt: Format) -> bool:
    """Whether all values below 2**-125 round alike in the format, even stochastically."""
    return least_positive(fmt) >= 2.0**-90


def divide_magnitudes(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """Divides float32 bits by those of a float that is not subnormal.

    A subnormal dividend counts as zero. A subnormal quotient may be any subnormal, or zero.
    """

    def native(top: jax.Array, bottom: jax.Array) -> jax.Array:
        return bits_of(float_of(top) / float_of(bottom)) & ~SIGN

    def corrected(top: jax.Array, bottom: jax.Array) -> jax.Array:
        exact = divide(positive(top, False), positive(bottom, False))
        return jnp.maximum(to_nearest(exact).magnitude, 0)

    # As the divisor now depends on the dividend, XLA cannot multiply by its reciprocal instead.
    bottom = pick(top < IMPLICIT, INF, bottom)
    return lax.platform_dependent(top, bottom, cpu=native, default=corrected)


def quotient(a: Number, b: Number, fmt: Format) -> Number:
    """The float32 quotient of `a` and `b` as float32, as closely as rounding to `fmt` can tell."""
    a, b = single(a), normalize(single(b))
    if not is_narrow(fmt):
        return single(divide(a, b))
    # With the divisor moved into [0.5, 1), a subnormal dividend means a negligible quotient.
    special = b.is_zero | (b.magnitude >= INF)
    shift = pick(special, 0, 126 - (b.magnitude >> 23))
    top, bottom = ldexp(a, shift).magnitude, jnp.maximum(ldexp(b, shift).magnitude, 0)
    magnitude = divide_magnitudes(jnp.maximum(top, IMPLICIT), bottom)
    vanishes = a.is_zero | (top <= bottom - (150 << 23))
    of_zero = pick(b.is_zero | b.is_nan, NAN, 0)
    magnitude = pick(vanishes & (top < INF), of_zero, jnp.minimum(magnitude, NAN))
    return Number(a.negative ^ b.negative, magnitude)

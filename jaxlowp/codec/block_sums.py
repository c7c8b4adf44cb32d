"""One matrix instruction of a tensor core, as Khattak and Mikaitis model it (arXiv 2512.07004).

Every float operation here is exact, so all devices give the same bits.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp.codec import floats
from jaxlowp.codec.number import (
    BIAS,
    INF,
    MANTISSA,
    MANTISSA_BITS,
    MAX_FIELD,
    NAN,
    SIGN,
    TINY,
    ZERO,
    Number,
    as_int,
    as_uint,
    binades,
    bits_of,
    exponent_field,
    float_of,
    from_float32,
    normalize,
    pick,
)
from jaxlowp.codec.rounding import TRUNCATE
from jaxlowp.formats import FloatFormat
from jaxlowp.formats.names import FLOAT32

MOST_FRACTION_BITS = 28  # with more, one term would not fit an int32
_ABSENT = -1000  # the exponent of zero, so low that no product with it is the largest term


class Term(NamedTuple):
    """`significand * 2**exponent`. The significand is a signed float32, or else NaN or infinity."""

    significand: jax.Array
    exponent: jax.Array

    def times(self, other: "Term") -> "Term":
        """The exact product, which is not normalized."""
        return Term(self.significand * other.significand, self.exponent + other.exponent)


def as_term(n: Number, fmt: FloatFormat) -> Term:
    """Splits values as the fields of `fmt` do, and drops any bits below its mantissa."""
    if fmt.mantissa_bits < MANTISSA_BITS:
        kept = n.magnitude & (-1 << (MANTISSA_BITS - fmt.mantissa_bits))
        n = n._replace(magnitude=pick(n.is_nan, NAN, kept))
    n = normalize(n)
    exponent = jnp.maximum(exponent_field(n.magnitude) - BIAS, fmt.min_exponent)
    size = pick(n.magnitude >= INF, n.magnitude, n.magnitude - binades(exponent))
    significand = float_of(pick(n.is_zero, 0, size) | pick(n.negative, SIGN, 0))
    return Term(significand, pick(n.is_zero, _ABSENT, exponent))


def block_sum(
    products: Sequence[Term], total: jax.Array, fraction_bits: int, least_exponent: int | None
) -> jax.Array:
    """Adds products to a float32 running total, aligning all of them to the largest at once."""
    terms = [*products, as_term(from_float32(total), FLOAT32)]
    top = functools.reduce(lax.max, [term.exponent for term in terms])
    unit = (top if least_exponent is None else jnp.maximum(top, least_exponent)) - fraction_bits
    # Converting to an integer truncates toward zero.
    counts = [as_int(t.significand * _power_of_two(t.exponent - unit)) for t in terms]
    negative, count, dropped = _add_exactly(counts, fraction_bits)
    bits = _truncated(negative, count, unit + dropped, min(fraction_bits, MANTISSA_BITS))
    # Significands are too small to overflow, so their sum shows just the special values.
    special = bits_of(functools.reduce(operator.add, [term.significand for term in terms]))
    size = special & ~SIGN
    return float_of(pick(size < INF, bits, pick(size == INF, special, NAN)))


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """Zero below float32's normal range."""
    return float_of(binades(jnp.maximum(exponent + BIAS, 0)))


def _add_exactly(
    counts: list[jax.Array], fraction_bits: int
) -> tuple[jax.Array, jax.Array, jax.Array | int]:
    """The sum's sign, at least the top 24 bits of its magnitude, and how many bits follow those."""
    fit = 2 << (MOST_FRACTION_BITS - fraction_bits)  # a count is below 4 * 2**fraction_bits
    sums = [functools.reduce(lax.add, counts[i : i + fit]) for i in range(0, len(counts), fit)]
    if len(sums) == 1:
        return sums[0] < 0, jnp.abs(sums[0]), 0
    # The sum may pass 31 bits, so it is `256 * high + low`.
    low = functools.reduce(lax.add, [part & 255 for part in sums])
    high = functools.reduce(lax.add, [part >> 8 for part in sums]) + (low >> 8)
    negative, low = high < 0, low & 255
    high, low = pick(negative, -high - as_int(low != 0), high), pick(negative, -low & 255, low)
    is_long = high > MANTISSA
    return negative, pick(is_long, high, (high << 8) | low), pick(is_long, 8, 0)


def _truncated(negative: jax.Array, count: jax.Array, unit: jax.Array, kept: int) -> jax.Array:
    """The float32 bits of `count * 2**unit`, cut to `kept` fraction bits. Zero has no sign."""
    zeros = lax.clz(count | 1)
    mantissa = as_int(as_uint(count << zeros) >> 8) & MANTISSA & (-1 << (MANTISSA_BITS - kept))
    field = jnp.maximum(unit + (BIAS + 31) - zeros, exponent_field(TINY))
    magnitude = pick(count == 0, ZERO, pick(field > MAX_FIELD, INF, binades(field) | mantissa))
    bits = floats.encode_in_range(Number(negative, magnitude, None, True), FLOAT32, TRUNCATE)
    return pick(bits == SIGN, 0, bits)

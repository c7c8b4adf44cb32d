"""Arithmetic on numbers with float32's precision and no tail, exact up to a sticky bit.

The results can be rounded once to any format. Backends differ in their float division and in
flushing subnormals; these functions give the same bits on all of them.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp.codec.number import (
    BIAS,
    IMPLICIT,
    INF,
    MANTISSA,
    MANTISSA_BITS,
    MAX_FIELD,
    TINY,
    Number,
    as_int,
    as_uint,
    binades,
    bits_of,
    compose,
    exponent_field,
    float_of,
    magnitude_of,
    normalize,
    override,
    pick,
    significand,
)
from jaxlowp.codec.rounding import Mode, round_shift

_PRECISION = MANTISSA_BITS + 1
_LIFT = 64  # makes a small correction positive, so that converting it to an integer rounds down
_GUARD_BITS = 6
_DIGIT = 7  # bits by which a significand can move left in an int32


def _reciprocal(x: jax.Array) -> jax.Array:
    """An estimate. `divide` is exact if it is within a few ulp, as a GPU's is."""
    return 1 / x.astype(jnp.float32)


def divide_significands(top: jax.Array, bottom: jax.Array) -> tuple[jax.Array, ...]:
    """The first 25 bits of the quotient, the remainder, and 1 if the quotient is under one."""
    smaller = as_int(top < bottom)
    top <<= smaller
    # Estimate the bits. The remainder is small, so int32's wrapping is harmless.
    inverse = _reciprocal(bottom)
    quotient = as_int(top.astype(jnp.float32) * (inverse * 2.0**_PRECISION))
    remainder = (top << _PRECISION) - quotient * bottom
    # This correction is right or one short, whatever its own rounding error.
    correction = as_int(remainder.astype(jnp.float32) * inverse + (_LIFT - 0.5)) - _LIFT
    remainder -= correction * bottom
    short = remainder >= bottom
    return quotient + correction + as_int(short), remainder - pick(short, bottom, 0), smaller


def divide(a: Number, b: Number, fills_tail: bool = False) -> Number:
    """The quotient to 25 bits and a sticky one. A table's midpoints need it to fill the tail."""
    a, b = normalize(a), normalize(b)
    top, bottom = significand(a.magnitude), significand(b.magnitude)
    quotient, remainder, smaller = divide_significands(top, bottom)
    exponent = exponent_field(a.magnitude) - exponent_field(b.magnitude) + BIAS - smaller
    digits = quotient << 31
    for place in range(31 - _DIGIT, 0, -_DIGIT) if fills_tail else ():
        digit, remainder = jnp.divmod(remainder << _DIGIT, bottom)
        digits |= digit << place
    tail = as_uint(digits | as_int(remainder != 0))
    return _special_quotients(compose(a.negative ^ b.negative, exponent, quotient >> 1, tail), a, b)


def nearest_quotient(a: Number, b: Number) -> Number:
    """`to_nearest(divide(a, b))` in fewer steps."""
    a, b = normalize(a), normalize(b)
    digits, _, smaller = divide_significands(significand(a.magnitude), significand(b.magnitude))
    exponent = exponent_field(a.magnitude) - exponent_field(b.magnitude) + BIAS - smaller
    # No quotient of two floats lies halfway between two others, or rounds up to a power of two.
    n = _bounded(a.negative ^ b.negative, exponent, (digits + 1) >> 1)
    return _special_quotients(n, a, b)


def _special_quotients(n: Number, a: Number, b: Number) -> Number:
    nan = a.is_nan | b.is_nan | (a.is_zero & b.is_zero) | (a.is_inf & b.is_inf)
    return override(n, zero=a.is_zero | b.is_inf, inf=a.is_inf | b.is_zero, nan=nan)


def _bounded(negative: jax.Array, exponent: jax.Array, mantissa: jax.Array) -> Number:
    magnitude = binades(jnp.maximum(exponent, exponent_field(TINY))) | (mantissa & MANTISSA)
    return Number(negative, pick(exponent > MAX_FIELD, INF, magnitude), None, True)


def multiply(a: Number, b: Number) -> Number:
    a, b = normalize(a), normalize(b)
    x, y = significand(a.magnitude), significand(b.magnitude)
    # The 48-bit product from 12-bit halves, as a high and a low 24 bits.
    x1, x0, y1, y0 = x >> 12, x & 0xFFF, y >> 12, y & 0xFFF
    high = x1 * y1
    middle = x1 * y0 + x0 * y1 + ((x0 * y0) >> 12)
    high += middle >> 12
    low = (x * y) << 8
    full = high >= IMPLICIT
    mantissa = pick(full, high, (high << 1) | ((low >> 31) & 1))
    tail = as_uint(pick(full, low, low << 1))

    exponent = exponent_field(a.magnitude) + exponent_field(b.magnitude) - BIAS + as_int(full)
    return _special_products(compose(a.negative ^ b.negative, exponent, mantissa, tail), a, b)


def nearest_product(a: Number, b: Number) -> Number:
    """`to_nearest(multiply(a, b))` in fewer steps: from 1 to 4, every device rounds it alike."""
    a, b = normalize(a), normalize(b)
    x, y = (float_of((n.magnitude & MANTISSA) | magnitude_of(1.0)) for n in (a, b))
    bits = bits_of(x * y)
    fields = exponent_field(a.magnitude) + exponent_field(b.magnitude) + exponent_field(bits)
    exponent = fields - 2 * BIAS
    return _special_products(_bounded(a.negative ^ b.negative, exponent, bits), a, b)


def _special_products(n: Number, a: Number, b: Number) -> Number:
    zero, inf = a.is_zero | b.is_zero, a.is_inf | b.is_inf
    return override(n, zero=zero, inf=inf, nan=a.is_nan | b.is_nan | (zero & inf))


def add(a: Number, b: Number, mode: Mode) -> Number:
    """The sum. The mode only decides the sign of an exact zero, as IEEE 754 has it."""
    a, b = normalize(a), normalize(b)
    large, small = jnp.maximum(a.magnitude, b.magnitude), jnp.minimum(a.magnitude, b.magnitude)
    opposed = a.negative ^ b.negative
    # The guard bits, the last of them sticky, survive the one bit that a distant addend cancels.
    gap = jnp.minimum(exponent_field(large) - exponent_field(small), 30)
    addend = round_shift(significand(small) << (_GUARD_BITS + 1), gap + 1, opposed, "odd")
    addend = pick(a.is_zero | b.is_zero, 0, addend)
    total = (significand(large) << _GUARD_BITS) + pick(opposed, -addend, addend)
    zeros = lax.clz(total)
    top = as_uint(total << jnp.minimum(zeros, 31))

    zero = (total == 0) | (a.is_zero & b.is_zero)
    zero_sign = a.negative | b.negative if mode == "down" else a.negative & b.negative
    negative = jnp.where(a.magnitude >= b.magnitude, a.negative, b.negative)
    negative = jnp.where(zero & (large < INF), zero_sign, negative)
    result = compose(negative, exponent_field(large) + 2 - zeros, as_int(top >> 8), top << 24)
    return override(
        result, zero=zero, inf=large == INF, nan=(large > INF) | (opposed & (small == INF))
    )


def square_root(n: Number) -> Number:
    n = normalize(n)
    # With an even exponent, the root of `square * 2**25` has 25 bits.
    exponent = exponent_field(n.magnitude) - BIAS
    square = significand(n.magnitude) << (exponent & 1)
    estimate = lax.sqrt(square.astype(jnp.float32) * 2.0 ** (_PRECISION + 1))
    # As in `divide_significands`, the remainder corrects an estimate that is a few ulp off.
    root, wrapped = as_int(estimate), square << (_PRECISION + 1)
    step = (wrapped - root * root).astype(jnp.float32) * _reciprocal(2 * root)
    root += as_int(step + (_LIFT - 0.5)) - _LIFT
    root += as_int(wrapped - root * root > 2 * root)
    tail = as_uint((root << 31) | as_int(wrapped != root * root))
    result = compose(n.negative & n.is_zero, (exponent >> 1) + BIAS, root >> 1, tail)
    return override(result, zero=n.is_zero, inf=n.is_inf, nan=n.is_nan | (n.negative & ~n.is_zero))


def to_nearest(n: Number) -> Number:
    """Rounds to float32's precision, but not its range: small results keep all 24 bits."""
    if n.tail is None:
        return n
    bits = ((n.magnitude & 1) << 2) | as_int(n.tail >> 30) | as_int((n.tail << 2) != 0)
    magnitude = (n.magnitude & -2) + round_shift(bits, 2, n.negative, "nearest_even")
    return Number(n.negative, magnitude, None, True)


def ldexp(n: Number, exponent: jax.Array) -> Number:
    """Multiplies by `2**exponent`, for exponents from -150 to 150. Overflow gives infinity."""
    n = normalize(n)
    step = binades(exponent)
    inside = jnp.clip(n.magnitude, TINY - jnp.minimum(step, 0), INF - jnp.maximum(step, 0))
    return n._replace(magnitude=pick(n.is_zero | (n.magnitude >= INF), n.magnitude, inside + step))

"""Sums and matmuls with no rounding error, as in a Kulisch accumulator.

Each operand is cut into digits of a few bits. Integer operations add the digits of each place, in
any order and alike on every device, and the carries are propagated at the end.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec.number import (
    BIAS,
    INF,
    MANTISSA_BITS,
    Number,
    as_int,
    as_uint,
    compose,
    exponent_field,
    normalize,
    override,
    pick,
    significand,
)
from jaxlowp.codec.rounding import Mode, shift_left
from jaxlowp.formats import Format

_WIDEST_DIGIT = 7  # with its sign, it fits int8
_ROOM = 29  # bits of an int32 that a place's sum may fill, beside its carry
_KEPT = MANTISSA_BITS + 32  # bits after the leading one in a `Number`


class Span(NamedTuple):
    """Some values are multiples of `2**low`, and under `2**high` in magnitude."""

    low: int
    high: int

    @classmethod
    def of(cls, fmt: Format) -> "Span":
        return cls(fmt.enclosing_grid[1], math.frexp(max(fmt.max, -fmt.min))[1])

    def digits(self, width: int) -> int:
        return -(-(self.high - self.low) // width)


def exact_sum(
    add: Callable[..., jax.Array],
    operands: list[Number],
    span: Span,
    mode: Mode,
    divisor: int = 1,
) -> Number:
    """`add(*operands) / divisor`, where `add` only adds up elements, of any dtype.

    The mode only decides the sign of a zero.
    """
    numbers = list(map(normalize, operands))
    width = _digit_width(sum(n.magnitude.size for n in numbers), 1)
    places = span.low + width * jnp.arange(span.digits(width), dtype=jnp.int32)
    sums = lax.map(lambda place: add(*(_digit(n, place, width) for n in numbers)), places)
    return _with_specials(_to_number(sums, span.low, width, divisor), add, numbers, mode, divisor)


def exact_matmul(a: Number, b: Number, span: Span, mode: Mode) -> Number:
    """`a @ b`. It multiplies only the digits that the data reaches."""
    a, b = normalize(a), normalize(b)
    width = _digit_width(a.magnitude.shape[-1] * (span.high - span.low), 2)

    def product(i: jax.Array, j: jax.Array) -> jax.Array:
        x, y = (
            _digit(n, span.low + k * width, width).astype(jnp.int8) for n, k in ((a, i), (b, j))
        )
        return jnp.matmul(x, y, preferred_element_type=jnp.int32)

    (first_i, count_i), (first_j, count_j) = (_used_digits(n, span, width) for n in (a, b))

    def step(index: jax.Array, sums: jax.Array) -> jax.Array:
        i, j = first_i + index // count_j, first_j + index % count_j
        return lax.dynamic_update_index_in_dim(sums, sums[i + j] + product(i, j), i + j, 0)

    zeros = lax.broadcast(product(first_i, first_j) & 0, [2 * span.digits(width)])
    sums = lax.fori_loop(jnp.int32(0), count_i * count_j, step, zeros)
    return _with_specials(_to_number(sums, 2 * span.low, width, 1), jnp.matmul, [a, b], mode, 1)


def _digit_width(terms: int, factors: int) -> int:
    if (width := (_ROOM - terms.bit_length()) // factors) < 1:
        raise ValueError("This is too large to sum exactly. Use simulate, which sums in float32.")
    return min(width, _WIDEST_DIGIT)


def _is_ordinary(n: Number) -> jax.Array:
    return ~n.is_zero & (n.magnitude < INF)


def _digit(n: Number, place: jax.Array, width: int) -> jax.Array:
    """The `width` bits from `2**place` up, with the number's sign."""
    left = exponent_field(n.magnitude) - (BIAS + MANTISSA_BITS) - place
    bits = shift_left(as_uint(significand(n.magnitude)), left)
    if n.tail is not None:
        bits |= shift_left(n.tail, left - 32)
    digit = pick(_is_ordinary(n), as_int(bits) & ((1 << width) - 1), 0)
    return pick(n.negative, -digit, digit)


def _used_digits(n: Number, span: Span, width: int) -> tuple[jax.Array, jax.Array]:
    """The first digit that any element may have, and how many follow."""
    top, size = exponent_field(n.magnitude) - BIAS - span.low, span.high - span.low
    last = pick(_is_ordinary(n), top, 0).max(initial=0) // width
    first = jnp.maximum(pick(_is_ordinary(n), top - MANTISSA_BITS, size).min(initial=size), 0)
    return jnp.minimum(first // width, last), jnp.maximum(last - first // width, 0) + 1


def _to_number(sums: jax.Array, low: int, width: int, divisor: int) -> Number:
    """Adds up `sums[i] * 2**(low + i * width) / divisor`."""
    below = -(-(_KEPT + divisor.bit_length()) // width) if divisor > 1 else 0
    sums = jnp.pad(sums, [(below, -(-31 // width)), *[(0, 0)] * (sums.ndim - 1)])
    zeros = sums[0] & 0

    def carry(carried: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (carried + total) >> width, (carried + total) & ((1 << width) - 1)

    def divide(remainder: jax.Array, digit: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.divmod((remainder << width) + digit, divisor)[::-1]

    negative = lax.scan(carry, zeros, sums)[0] < 0
    remainder, digits = lax.scan(carry, zeros, pick(negative[None], -sums, sums))
    if divisor > 1:
        remainder, digits = lax.scan(divide, zeros, digits, reverse=True)
    places = width * lax.broadcasted_iota(jnp.int32, (len(digits), *[1] * zeros.ndim), 0)
    leading = pick(digits != 0, places + 31 - lax.clz(digits), -1).max(0)
    left, bits = places - leading[None] + _KEPT, as_uint(digits)
    mantissa, tail = (shift_left(bits, by).sum(0, jnp.uint32) for by in (left - 32, left))
    lost = (shift_left(bits, jnp.maximum(left + 32, 0)) != 0).any(0) | (remainder != 0)
    exponent = leading + low - below * width + BIAS
    n = compose(negative, exponent, as_int(mantissa), tail | as_uint(lost))
    never = jnp.zeros_like(negative)
    return override(n, zero=leading < 0, inf=never, nan=never)


def _with_specials(
    n: Number, combine: Callable[..., jax.Array], operands: list[Number], mode: Mode, divisor: int
) -> Number:
    """Adds NaN, infinity and the sign of zero, by combining floats that stand for the operands."""
    outline = combine(*map(stand_in, operands))
    signs = combine(*(pick(x.negative, -1, 1) for x in operands))
    count = combine(*(jnp.ones_like(x.magnitude) for x in operands))
    zero_sign = signs < count if mode == "down" else (signs == -count) & (count > 0)
    negative = jnp.where(
        jnp.isinf(outline), outline < 0, jnp.where(n.is_zero, zero_sign, n.negative)
    )
    nan = jnp.isnan(outline) | (divisor == 0)
    return override(
        n._replace(negative=negative & ~nan), zero=n.is_zero, inf=jnp.isinf(outline), nan=nan
    )


def stand_in(n: Number) -> jax.Array:
    """A float32 with the same sign, which is 1 unless the number is zero, infinite or NaN."""
    sizes = [np.float32(x) for x in (0, np.inf, np.nan, 1)]
    size = jnp.select([n.is_zero, n.is_inf, n.is_nan], sizes[:3], sizes[3])
    return jnp.where(n.negative, -size, size)

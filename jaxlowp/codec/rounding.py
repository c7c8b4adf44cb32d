"""The rounding core. Every conversion in the package ends in `round_shift`."""

from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec.number import (
    BIAS,
    DOUBLE_BIAS,
    DOUBLE_EXTRA_BITS,
    DOUBLE_MANTISSA_BITS,
    DOUBLE_SPECIAL_FIELD,
    IMPLICIT,
    INF,
    MANTISSA_BITS,
    SIGN,
    Number,
    as_int,
    as_uint,
    binades,
    exponent_field,
    float_of,
    normalize,
    pick,
    significand,
)

DeterministicMode = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down", "odd"]
Mode = Literal[DeterministicMode, "stochastic"]
DETERMINISTIC: tuple[DeterministicMode, ...] = get_args(DeterministicMode)
MODES: tuple[Mode, ...] = get_args(Mode)


class Rounding(NamedTuple):
    """A mode, with a uniform uint32 for each element if it is stochastic."""

    mode: Mode
    random: jax.Array | None = None


NEAREST = Rounding("nearest_even")
TRUNCATE = Rounding("toward_zero")


def round_shift(
    value: jax.Array, shift: int | jax.Array, negative: jax.Array, mode: Mode
) -> jax.Array:
    """Rounds the magnitude `value / 2**shift` to an integer, for a shift from 1 to 31.

    The modes differ only in what they add before the low bits are dropped.
    """
    shift = jnp.asarray(shift, jnp.int32)
    below = (1 << shift) - 1
    if mode == "nearest_even":
        value = value + (below >> 1) + ((value >> shift) & 1)
    elif mode == "nearest_away":
        value = value + (below >> 1) + 1
    elif mode in ("up", "down"):
        value = value + pick(outward(negative, mode), below, 0)
    elif mode == "odd":
        value = value | ((value & below) + below)
    return as_int(as_uint(value) >> as_uint(shift))


def outward(negative: jax.Array, mode: Mode) -> jax.Array:
    """Where `up` or `down` moves away from zero."""
    return negative if mode == "down" else ~negative


def shift_left(x: jax.Array, count: jax.Array) -> jax.Array:
    """Shifts unsigned `x` by any count, to the right if it is negative."""
    width = 8 * x.dtype.itemsize
    size = jnp.minimum(jnp.abs(count), width - 1).astype(x.dtype)
    return jnp.where(jnp.abs(count) < width, jnp.where(count < 0, x >> size, x << size), 0)


def _carries(
    value: jax.Array, shift: jax.Array, tail: jax.Array | None, random: jax.Array
) -> jax.Array:
    """Whether the bits that a shift drops, plus a random fraction, add up to one."""
    fraction = shift_left(as_uint(value), 32 - shift)
    if tail is not None:
        fraction |= shift_left(tail, -shift)
    return (as_int(fraction) ^ SIGN) > (as_int(~random) ^ SIGN)  # unsigned, as every backend can


def round_to_grid(
    n: Number, mantissa_bits: int, min_exponent: int, width: int, rounding: Rounding
) -> jax.Array:
    """Counts the steps from zero to the rounded magnitude, along a float format's values.

    The steps are equal below `2**(min_exponent + 1)` and double in each binade above, so the count
    is the format's code. The caller clamps `n` to a count of `width` bits, and normalizes it if
    `min_exponent` is below float32's.
    """
    # A sticky bit must lie below the first bit that is dropped, so the widest need room for it.
    crowded = rounding.random is None and mantissa_bits > MANTISSA_BITS - 2
    magnitude = n.magnitude if crowded or rounding.random is not None else n.sticky
    floor = min_exponent + BIAS
    value = magnitude
    shift = jnp.int32(MANTISSA_BITS - mantissa_bits)
    if n.normalized or floor > 1:
        # Below the normal range, the implicit bit stays and each lost binade is one more shift.
        # An integer format lies wholly in that range, and needs no minimum.
        exponent = exponent_field(magnitude)
        exponent = jnp.minimum(exponent, floor) if width > mantissa_bits else exponent
        half_step = floor - mantissa_bits - 1
        if width <= 8 and rounding.random is None and (n.normalized or half_step > 0):
            # A byte leaves room to align leftward instead. Rounding at a fixed place is cheaper.
            left = exponent - half_step
            tiny = as_int(~n.is_zero) if rounding.mode in ("up", "down", "odd") else 0
            reaches = as_uint(left) < 32
            value = magnitude - binades(exponent - 1)
            value = pick(reaches, value << left, tiny)
            return round_shift(value, MANTISSA_BITS + 1, n.negative, rounding.mode)
        exponent = exponent if n.normalized else jnp.maximum(exponent, 1)
        value = magnitude - binades(exponent - 1)
        value = pick(n.is_zero, 0, value) if n.normalized else value
        shift += floor - exponent
    if crowded:
        return _round_with_guard_bits(value, shift, n, rounding.mode)
    steps = round_shift(value, jnp.minimum(shift, 31), n.negative, rounding.mode)
    if rounding.random is not None:
        steps += as_int(_carries(value, shift, n.tail, rounding.random))
    return steps


def _round_with_guard_bits(value: jax.Array, shift: jax.Array, n: Number, mode: Mode) -> jax.Array:
    """`round_shift` of a value that `n.tail` continues. Above 2**24, the shift is 0 or 1."""
    low = value & (2 * IMPLICIT - 1)
    high = as_int(as_uint(value - low) >> as_uint(jnp.minimum(shift, 31)))
    low = (low << 2) | _guard_bits(n.tail)
    return high + round_shift(low, jnp.minimum(shift + 2, 31), n.negative, mode)


def _guard_bits(tail: jax.Array | None) -> jax.Array | int:
    """The tail in two bits, of which the second is sticky."""
    return 0 if tail is None else as_int(tail >> 30) | as_int((tail << 2) != 0)


def clamp(n: Number, limit: jax.Array | int) -> Number:
    """Lowers magnitudes above `limit`, infinity and NaN included, to it."""
    tail = None if n.tail is None else jnp.where(n.magnitude < limit, n.tail, np.uint32(0))
    return n._replace(magnitude=jnp.minimum(n.magnitude, limit), tail=tail)


def round_to_unsigned(n: Number, mode: Mode, dtype: type = np.uint32) -> jax.Array:
    """Rounds the magnitude to an unsigned integer, which the caller makes fit."""
    n = normalize(n)
    left = exponent_field(n.magnitude) - (BIAS + MANTISSA_BITS)
    head = as_uint(pick(n.is_zero, 0, significand(n.magnitude)))
    integer = shift_left(head.astype(dtype), left)
    fraction = shift_left(head, left + 32)
    lost = (left < -32) & ~n.is_zero
    if n.tail is not None:
        integer |= shift_left(n.tail.astype(dtype), left - 32)
        fraction |= shift_left(n.tail, left)
        lost |= (left < 0) & (n.tail != 0)
    # Three bits decide: the last one kept, the first one dropped, and whether any follow.
    last = as_int(integer & 1)
    bits = (last << 2) | (as_int(fraction >> 31) << 1) | as_int(((fraction << 1) != 0) | lost)
    return integer + (round_shift(bits, 2, n.negative, mode) - last).astype(dtype)


def to_float32(n: Number) -> jax.Array:
    """The nearest float32, subnormals included. NaN keeps its payload."""
    magnitude = n.magnitude
    if n.normalized:
        value = significand(magnitude) << 2
        if n.tail is not None:
            value |= _guard_bits(n.tail)
        shift = jnp.clip(3 - exponent_field(magnitude), 2, 31)
        below = jnp.maximum(magnitude & -IMPLICIT, IMPLICIT) - IMPLICIT
        magnitude = below + round_shift(value, shift, n.negative, "nearest_even")
    return float_of(magnitude | pick(n.negative, SIGN, 0))


def to_float64(n: Number) -> jax.Array:
    """The equal float64 of a number without a tail. XLA's own widening flushes subnormals."""
    n = normalize(n)
    to_special = DOUBLE_SPECIAL_FIELD - exponent_field(INF)
    rebias = pick(n.magnitude >= INF, to_special, DOUBLE_BIAS - BIAS).astype(jnp.int64)
    is_zero, wide = n.is_zero, n.magnitude.astype(jnp.int64) << DOUBLE_EXTRA_BITS
    bits = jnp.where(is_zero, 0, wide + (rebias << DOUBLE_MANTISSA_BITS))
    return lax.bitcast_convert_type(bits | (n.negative.astype(jnp.int64) << 63), jnp.float64)

"""Codes of float formats."""

from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec.number import (
    BIAS,
    INF,
    MANTISSA,
    MANTISSA_BITS,
    MIN_EXPONENT,
    NAN,
    SIGN,
    ZERO,
    Number,
    as_uint,
    binades,
    bits_of,
    magnitude_of,
    normalize,
    pick,
    times_power,
)
from jaxlowp.codec.rounding import Mode, Rounding, clamp, outward, round_to_grid
from jaxlowp.formats import FloatFormat, Format
from jaxlowp.formats.names import FLOAT16


def encode(n: Number, fmt: FloatFormat, rounding: Rounding, saturate: bool) -> jax.Array:
    saturate = saturate or fmt.saturating
    if fmt.min_exponent - (not fmt.subnormals) < MIN_EXPONENT:
        n = normalize(n)
    if fmt.nan is None:
        n = n._replace(negative=n.negative & ~n.is_nan)  # the clamp then makes NaN +max
    code = encode_in_range(clamp(n, _limit(n, fmt, rounding.mode, saturate)), fmt, rounding)
    invalid = [] if fmt.signed else [n.negative & ~n.is_zero]
    invalid += [] if fmt.zero else [n.is_zero]
    for mask in invalid:
        code = pick(mask, 0 if saturate or fmt.nan is None else _nan_code(n, fmt), code)
    if not fmt.infinity and not (saturate and fmt.nan):
        return code  # NaN was clamped to the right code
    return pick(n.is_nan, _nan_code(n, fmt), code)


def encode_in_range(n: Number, fmt: FloatFormat, rounding: Rounding) -> jax.Array:
    """Rounds magnitudes that are already clamped to the format, and attaches the sign."""
    if not fmt.zero:
        if rounding.mode == "nearest_even" and not fmt.mantissa_bits:
            rounding = Rounding("nearest_away")  # E8M0's ties go up, as in ml_dtypes
        code = _steps_from(fmt.smallest_normal, normalize(n), fmt, rounding)
    elif fmt.subnormals:
        # A NaN in the place of -0 is the step after the last, and so has one more bit.
        width = fmt.bits - fmt.signed + (fmt.nan == "negative_zero" and not fmt.infinity)
        code = round_to_grid(n, fmt.mantissa_bits, fmt.min_exponent, width, rounding)
    else:
        code = _steps_from(fmt.smallest_normal / 2, n, fmt, rounding)
        code = pick(as_uint(code) < fmt.first_positive_code, 0, code)
    if not fmt.signed:
        return code
    negative = n.negative & (code != 0) if fmt.nan == "negative_zero" else n.negative
    return code | _sign_bit(negative, fmt)


def _steps_from(least: float, n: Number, fmt: FloatFormat, rounding: Rounding) -> jax.Array:
    """Rounds in a format whose lowest exponent is like the others, and starts at `least`."""
    # With that value moved to zero, the codes count steps as bfloat16's do.
    start = magnitude_of(least, True)
    inside = n.magnitude >= start
    tail = None if n.tail is None else jnp.where(inside, n.tail, 0)
    moved = Number(n.negative, pick(inside, n.magnitude - start, 0), tail)
    return round_to_grid(moved, fmt.mantissa_bits, MIN_EXPONENT, fmt.bits, rounding)


def _limit(n: Number, fmt: FloatFormat, mode: Mode, saturate: bool) -> jax.Array | int:
    """Where to clamp. One step past the largest value is the code of infinity, or else of NaN."""
    largest = magnitude_of(fmt.max, n.normalized)
    if saturate or not (fmt.infinity or fmt.nan):
        return largest
    beyond = magnitude_of(fmt.magnitude(fmt.max_code + 1), n.normalized)
    if mode in ("toward_zero", "odd"):
        return pick(n.magnitude >= INF, beyond, largest)
    if mode in ("up", "down"):
        return pick((n.magnitude >= INF) | outward(n.negative, mode), beyond, largest)
    return beyond


def _sign_mask(fmt: FloatFormat) -> int:
    """The sign bit as an int32. For a 32-bit format, that number is negative."""
    return SIGN if fmt.bits == 32 else (fmt.magnitude_mask + 1) * fmt.signed


def _sign_bit(negative: jax.Array, fmt: FloatFormat) -> jax.Array | int:
    return pick(negative, _sign_mask(fmt), 0) if fmt.signed else 0


def _nan_code(n: Number, fmt: FloatFormat) -> jax.Array | int:
    if fmt.nan is None:
        return fmt.max_code
    if fmt.nan == "negative_zero":
        return _sign_mask(fmt)
    sign = _sign_bit(n.negative, fmt)
    if fmt.nan == "all_ones":
        return sign | fmt.magnitude_mask
    quiet = sign | (fmt.max_code + 1) | (1 << (fmt.mantissa_bits - 1))
    if fmt.bits <= 8:
        return quiet
    payload = (n.magnitude & MANTISSA) >> (MANTISSA_BITS - fmt.mantissa_bits)
    return quiet | payload


def decode(code: jax.Array, fmt: FloatFormat) -> Number:
    steps = code & fmt.magnitude_mask
    negative = (code & _sign_mask(fmt)) != 0
    if not fmt.subnormals:
        flushed = (steps > 0) & (steps < fmt.first_positive_code)
        steps = pick(flushed, 0, steps)
        negative &= ~flushed if fmt.nan == "negative_zero" else True
    widened = steps << (MANTISSA_BITS - fmt.mantissa_bits)
    if fmt.exponent_bits == 8 and fmt.bias == BIAS and fmt.nan == "ieee" and fmt.zero:
        return Number(negative, widened)  # the top of a float32

    normalized = fmt.smallest_subnormal < 2.0**MIN_EXPONENT
    magnitude = widened + binades(BIAS - fmt.bias)
    if fmt.zero:
        if normalized:
            subnormal = times_power(steps, fmt.min_exponent - fmt.mantissa_bits)
            subnormal = pick(steps == 0, ZERO, subnormal)
        else:
            subnormal = bits_of(steps.astype(jnp.float32) * fmt.smallest_subnormal)  # exact
        magnitude = pick(steps < (1 << fmt.mantissa_bits), subnormal, magnitude)

    if fmt.nan == "ieee":
        magnitude = pick(steps > fmt.max_code, widened | INF, magnitude)
    elif fmt.infinity:
        magnitude = pick(steps == fmt.max_code + 1, INF, magnitude)
    if fmt.nan == "all_ones":
        magnitude = pick(steps == fmt.magnitude_mask, NAN, magnitude)
    elif fmt.nan == "negative_zero":
        magnitude = pick(negative & (steps == 0), NAN, magnitude)
    return Number(negative, magnitude, None, normalized)


def fits_float16(fmt: Format) -> TypeGuard[FloatFormat]:
    """Whether a format's fields are the low ends of float16's, with the same subnormals."""
    if not (fmt.is_float and fmt.signed and fmt.zero and fmt.subnormals and fmt.bits <= 8):
        return False
    if fmt.exponent_bits == FLOAT16.exponent_bits:
        return fmt.nan == "ieee" and fmt.bias == FLOAT16.bias
    plain = not fmt.infinity and fmt.nan != "negative_zero"
    return plain and fmt.exponent_bits < FLOAT16.exponent_bits and abs(fmt.bias) < 100


def _float16_fields(code: jax.Array, fmt: FloatFormat) -> jax.Array:
    """Moves the fields of int16 or int32 codes to float16's places, as int16."""
    width = 8 * code.dtype.itemsize
    spare = width - FLOAT16.bits + FLOAT16.exponent_bits - fmt.exponent_bits
    # The shift to the right leaves copies of the sign in float16's spare exponent bits.
    fields = (code << (width - fmt.bits)) >> spare
    sign = FLOAT16.magnitude_mask + 1
    mask = sign | (fmt.magnitude_mask << (FLOAT16.mantissa_bits - fmt.mantissa_bits))
    return (fields & np.int32(mask).astype(code.dtype)).astype(jnp.int16)


def in_float16(code: jax.Array, fmt: FloatFormat) -> jax.Array:
    """Each value times `2**(fmt.bias - 15)`. Its steps are 16 bits wide, which suits a CPU."""
    half = _float16_fields(code.astype(jnp.int16), fmt)
    if fmt.nan == "all_ones":
        is_nan = (code & fmt.magnitude_mask) == fmt.magnitude_mask
        half = jnp.where(is_nan, np.float16(np.nan).view(np.int16), half)
    return lax.bitcast_convert_type(half, jnp.float16)


def through_float16(code: jax.Array, fmt: FloatFormat) -> jax.Array:
    """`decode` to float32 in fewer steps, for a device that widens float16 in hardware."""
    value = lax.bitcast_convert_type(_float16_fields(code, fmt), jnp.float16).astype(jnp.float32)
    value *= 2.0 ** (FLOAT16.bias - fmt.bias)
    if fmt.nan == "all_ones":
        return jnp.where(jnp.abs(value) > fmt.max, np.float32(np.nan), value)
    return value

"""Codes of table formats, by comparisons and selects: TPU kernels have no gather."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.codec.number import (
    BIAS,
    MANTISSA_BITS,
    Number,
    as_int,
    exponent_field,
    float_of,
    from_float32,
    magnitude_of,
    pick,
    significand,
)
from jaxlowp.codec.rounding import Rounding, clamp, round_shift
from jaxlowp.formats import TableFormat

# In units of 2**-29 of their bound, the entries and their midpoints are even, so a value rounded
# to odd compares with them as the exact value does.
_POINT = 29
_SPARE = 7  # bits by which a significand can move left in an int32


def encode(n: Number, fmt: TableFormat, rounding: Rounding, saturate: bool) -> jax.Array:
    bound = math.ceil(math.log2(max(fmt.max, -fmt.min)))
    small, point = clamp(n, magnitude_of(2.0**bound)), _POINT - bound
    bits = pick(n.is_zero, 0, significand(small.magnitude) << _SPARE)
    if small.tail is not None:
        bits |= as_int(small.tail >> (32 - _SPARE)) | as_int((small.tail << _SPARE) != 0)
    shift = BIAS + MANTISSA_BITS + _SPARE - point - exponent_field(small.magnitude)
    size = round_shift(bits, jnp.minimum(shift, 31), n.negative, "odd")
    value = pick(n.negative & ~n.is_nan, -size, size)
    entries = [int(v * 2**point) for v in fmt.values]
    pairs = enumerate(itertools.pairwise(entries))
    thresholds = [_threshold(i, *pair, rounding) for i, pair in pairs]
    # A binary search, which finds the code's bits from the top.
    found: list[jax.Array] = []
    for bit in reversed(range(fmt.bits)):
        found.append(value >= _look_up(thresholds[(1 << bit) - 1 :: 2 << bit], found))
    return functools.reduce(lambda code, is_set: 2 * code + as_int(is_set), found, jnp.int32(0))


def _look_up(table: list, index_bits: list[jax.Array]) -> jax.Array:
    """The entry of an int32 table at the index whose bits, from the top, are given."""
    for is_set in reversed(index_bits):
        table = [pick(is_set, b, a) for a, b in zip(table[::2], table[1::2], strict=True)]
    return table[0]


def _threshold(index: int, low: int, high: int, rounding: Rounding) -> jax.Array | int:
    """The least value that rounds to `high`, the entry after number `index`."""
    if rounding.random is not None:
        # As in the other formats, larger random bits round away from zero.
        fraction = as_int(rounding.random >> 8).astype(jnp.float32)
        head_start = as_int(fraction * np.float32((high - low) / 2**24))
        return high - head_start if low >= 0 else low + 1 + head_start
    middle, positive, from_odd = (low + high) // 2, low >= 0, index % 2 == 1
    return {
        "nearest_even": middle + (not from_odd),
        "nearest_away": middle + (not positive),
        "toward_zero": high if positive else low + 1,
        "up": low + 1,
        "down": high,
        "odd": high if from_odd else low + 1,
    }[rounding.mode]


def decode(code: jax.Array, fmt: TableFormat) -> Number:
    bits = [(code & (1 << bit)) != 0 for bit in reversed(range(fmt.bits))]
    table = np.array(fmt.values, np.float32).view(np.int32).tolist()
    return from_float32(float_of(_look_up(table, bits)))

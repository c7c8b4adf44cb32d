"""Measures an array's values against the range of a format, in one pass."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._types import Array
from jaxlowp.codec.codes import from_codes, to_codes
from jaxlowp.codec.inputs import to_number
from jaxlowp.codec.number import (
    INF,
    SIGN,
    as_int,
    as_uint,
    bits_of,
    float_of,
    from_float32,
    magnitude_of,
    pick,
)
from jaxlowp.codec.rounding import to_float32
from jaxlowp.formats import Format

# Bit flags: which non-finite values occur, and from which operand of a `where` they came.
NAN, PLUS_INFINITY, MINUS_INFINITY, FROM_FIRST, FROM_OTHERS = FLAGS = 1, 2, 4, 8, 16
MASK = -1e9  # A constant that is no greater, as in an attention mask, only means "very large".
_MOST_COUNTED = 2**31 - 1  # The most that an int32 can count.


class Range(NamedTuple):
    """Scalar statistics of an array.

    `largest` and `smallest` are the float32 bits of its extreme finite, nonzero magnitudes. Values
    as low as a mask's are kept apart, in `masked_largest` and `masked_overflow`. The last five
    fields count values.
    """

    largest: jax.Array
    smallest: jax.Array
    masked_largest: jax.Array
    flags: jax.Array
    overflow: jax.Array
    masked_overflow: jax.Array
    infinite: jax.Array
    underflow: jax.Array
    below_normal: jax.Array


_START = Range(*np.array([0, INF, *[0] * 7], np.int32))
_COMBINE = Range(lax.max, lax.min, lax.max, lax.bitwise_or, *[lax.add] * 5)  # type: ignore[arg-type]


def is_mask(x: Array) -> Array:
    """Which elements of a constant only mean "very large": `MASK` or less, and `finfo`'s max."""
    wide = x if x.dtype.itemsize >= 4 else x.astype(np.float32)
    return ((wide <= MASK) & (wide > -np.inf)) | (wide == float(jnp.finfo(x.dtype).max))


@functools.partial(jax.jit, static_argnames="fmt")
def value_range(
    result: jax.Array, exact: jax.Array | None, case: jax.Array | None, fmt: Format
) -> Range:
    """Measures a result. The counts are int32, or float32 if the array is too large for that.

    Args:
        result: An operation's floats.
        exact: For a cast, its input, which still has the magnitudes that the cast lost.
        case: If it is a `where`, the index of the operand that each element came from.
        fmt: The format to compare them with.
    """
    bits = _float32_bits(result)
    size = bits & ~SIGN
    flags = pick(size > INF, NAN, pick(bits < 0, MINUS_INFINITY, PLUS_INFINITY))
    if case is not None:
        flags |= pick(as_int(case) == 0, FROM_FIRST, FROM_OTHERS)
    flags = pick(size >= INF, flags, 0)

    bits = bits if exact is None else _float32_bits(exact)
    size = bits & ~SIGN
    # LLVM may turn `size != 0` into a comparison of floats, which takes subnormals for zero.
    counts = as_uint(size - 1) < np.uint32(INF - 1)
    is_low = (bits < 0) & (size >= magnitude_of(-MASK))
    high, masked = pick(counts & ~is_low, size, 0), pick(counts & is_low, size, 0)
    low, (above, below, vanishes, is_normal) = pick(counts, size, INF), _limits(fmt)
    overflows = above if above == below else pick(bits < 0, below, above)
    is_lost = low <= vanishes
    if fmt.grid is None and fmt.has_zero:  # a table's two sides differ
        is_lost |= counts & from_codes(to_codes(from_float32(float_of(bits)), fmt), fmt).is_zero
    tests = (
        high >= overflows,
        masked >= overflows,
        size == INF,
        is_lost,
        is_lost | (low < is_normal),
    )
    return _reduced(Range(high, low, masked, flags, *map(as_int, tests)))


def _float32_bits(x: jax.Array) -> jax.Array:
    if x.dtype == np.float32:
        return bits_of(x)
    n = to_number(x)
    bits = bits_of(to_float32(n))
    if x.dtype.itemsize < 8:
        return bits
    # A float64 beyond float32's range counts as the end of that range.
    size = pick(n.is_zero | (n.magnitude >= INF), bits & ~SIGN, jnp.clip(bits & ~SIGN, 1, INF - 1))
    return size | (bits & SIGN)


def _limits(fmt: Format) -> tuple[int, int, int, int]:
    """The least magnitude that overflows on each side, the last that is lost, the least normal."""
    if not fmt.is_float:
        ends = (magnitude_of(max(end, 0)) + 1 for end in (fmt.max, -fmt.min))
        return *ends, magnitude_of(fmt.least_positive / 2) * fmt.has_zero, 0  # type: ignore[return-value]
    midpoint = (fmt.max + fmt.magnitude(fmt.max_code + 1)) / 2
    tie_overflows = fmt.max_code % 2 == 1 and magnitude_of(midpoint) != magnitude_of(fmt.max)
    half_step = fmt.smallest_subnormal / 2
    if not fmt.subnormals:
        half_step = fmt.smallest_normal * (1 - fmt.eps / 4 - 2.0**-25)  # the rest rounds up
    last_subnormal = magnitude_of(fmt.smallest_normal - fmt.smallest_subnormal)
    is_normal = max(magnitude_of(fmt.smallest_normal - half_step), last_subnormal + 1)
    above = magnitude_of(midpoint) + (not tie_overflows)
    return above, above if fmt.signed else 1, magnitude_of(half_step), is_normal


def _reduced(parts: Range) -> Range:
    """Reduces all the fields in one reduction, into which XLA fuses the elementwise work."""
    shape, varying = parts.largest.shape, manual_axes(parts.flags) | manual_axes(parts.largest)
    first = next(a for a in range(len(shape) + 1) if math.prod(shape[a:]) <= _MOST_COUNTED)

    def reduce(parts: Range, axes: range) -> Range:
        starts = (
            vary(jnp.asarray(s, x.dtype), varying) for s, x in zip(_START, parts, strict=True)
        )
        return lax.reduce(parts, Range(*starts), _combined, tuple(axes)) if axes else parts

    parts = reduce(Range(*(vary(x, varying) for x in parts)), range(first, len(shape)))
    if not first:
        return parts
    return reduce(Range(*parts[:4], *(x.astype(jnp.float32) for x in parts[4:])), range(first))


def _combined(a: Range, b: Range) -> Range:
    return Range(*(combine(x, y) for combine, x, y in zip(_COMBINE, a, b, strict=True)))  # type: ignore[operator]

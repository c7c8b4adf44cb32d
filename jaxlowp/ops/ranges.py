"""Measures an array's values against the range of a format, in one pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._types import Array
from jaxlowp.codec.codes import from_codes, to_codes
from jaxlowp.codec.inputs import to_number
from jaxlowp.codec.number import SIGN, as_int, pick
from jaxlowp.codec.operations import convert_float
from jaxlowp.formats import Format

# Bit flags: which non-finite values occur, from which operand of a `where` they came, and which
# infinities an elementwise operation made of finite operands.
FLAGS = NAN, PLUS_INFINITY, MINUS_INFINITY, FROM_FIRST, FROM_OTHERS, MADE_PLUS, MADE_MINUS = tuple(
    1 << bit for bit in range(7)
)
MASK = -1e9  # A constant that is no greater, as in an attention mask, only means "very large".
NO_SIZE = ~SIGN  # `smallest`, where there is no value
_MOST_COUNTED = 2**31 - 1  # The most that an int32 can count.


class Range(NamedTuple):
    """Scalar statistics of an array.

    `largest` and `smallest` are the top 32 bits of its extreme finite, nonzero magnitudes. Values
    as low as a mask's are kept apart, in `masked_largest` and `masked_overflow`. The last six
    fields count values. An infinity that comes of a zero, as in `1 / 0`, counts among the `poles`.
    """

    largest: jax.Array
    smallest: jax.Array
    masked_largest: jax.Array
    flags: jax.Array
    overflow: jax.Array
    masked_overflow: jax.Array
    infinite: jax.Array
    poles: jax.Array
    underflow: jax.Array
    below_normal: jax.Array


COUNTS = len(Range._fields) - 4
_START = Range(*np.array([0, NO_SIZE, 0, 0, *[0] * COUNTS], np.int32))
_COMBINE = Range(lax.max, lax.min, lax.max, lax.bitwise_or, *[lax.add] * COUNTS)  # type: ignore[arg-type]


class Limits(NamedTuple):
    """The greatest magnitudes that fit above and below zero, vanish, and are subnormal."""

    above: float
    below: float
    vanishing: float
    subnormal: float

    @classmethod
    def of(cls, fmt: Format) -> "Limits":
        if not fmt.is_float:
            return cls(max(fmt.max, 0), max(-fmt.min, 0), fmt.least_positive / 2 * fmt.has_zero, 0)
        midpoint = (fmt.max + fmt.magnitude(fmt.max_code + 1)) / 2
        above = math.nextafter(midpoint, 0) if fmt.max_code % 2 else midpoint
        step = fmt.least_positive if fmt.subnormals else fmt.smallest_normal * fmt.eps / 2
        subnormal = math.nextafter(fmt.smallest_normal - step / 2, 0)
        return cls(above, above * fmt.signed, step / 2 if fmt.subnormals else subnormal, subnormal)


def is_mask(x: Array) -> Array:
    """Which elements of a constant only mean "very large": `MASK` or less, and `finfo`'s max."""
    wide = x if x.dtype.itemsize >= 4 else x.astype(np.float32)
    return ((wide <= MASK) & (wide > -np.inf)) | (wide == float(jnp.finfo(x.dtype).max))


def is_tiny(x: Array) -> Array:
    """Which only mean "very small": `finfo`'s least normal and least subnormal, of either sign."""
    info, unsigned = jnp.finfo(x.dtype), np.dtype(f"uint{8 * x.dtype.itemsize}")
    size = (x.view(unsigned) << unsigned.type(1)) >> unsigned.type(1)
    return ((size == 1) | (size == unsigned.type(1 << info.nmant))) & (x.dtype.itemsize > 1)


class HostRange(NamedTuple):
    """The extremes of some finite, nonzero magnitudes, how many they are, and how many are lost."""

    largest: float
    smallest: float
    count: int  # type: ignore[assignment]
    overflow: int
    underflow: int
    below_normal: int


def host_range(x: np.ndarray, fmt: Format) -> HostRange:
    """Measures a constant."""
    x, limits = x[np.isfinite(x) & (x != 0)].astype(np.float64), Limits.of(fmt)
    size = np.abs(x)
    fits = np.where(x < 0, limits.below, limits.above)
    tests = size > fits, size <= limits.vanishing, size <= max(limits[2:])
    extremes = (float(size.max()), float(size.min())) if x.size else (0.0, 0.0)
    return HostRange(*extremes, x.size, *(int(test.sum()) for test in tests))


def magnitude_in(top_bits: int, dtype: np.dtype) -> float:
    """The value of a `largest` or `smallest` that was measured on an array of this dtype."""
    if dtype.itemsize < 8:
        return float(np.int32(top_bits).view(np.float32))
    return float(np.int64(top_bits << 32).view(np.float64))


def value_range(
    result: jax.Array,
    exact: jax.Array | None,
    case: jax.Array | None,
    operands: Sequence[jax.Array],
    fmt: Format,
) -> Range:
    """Measures a result. The counts are int32, or float32 if the array is too large for that.

    Args:
        result: An operation's floats.
        exact: For a cast, its input, which still has the magnitudes that the cast lost.
        case: If it is a `where`, the index of the operand that each element came from.
        operands: If it is elementwise, its float operands, whose infinities do not count.
        fmt: The format to compare them with.
    """
    bits = _Bits.of(result)
    is_new, is_pole = bits.size == bits.infinity, jnp.zeros((), bool)
    for other in map(_Bits.of, operands):
        is_new, is_pole = is_new & (other.size < other.infinity), is_pole | (other.size == 0)
    flags = pick(bits.size > bits.infinity, NAN, pick(bits.negative, MINUS_INFINITY, PLUS_INFINITY))
    if operands:
        flags |= pick(is_new, pick(bits.negative, MADE_MINUS, MADE_PLUS), 0)
    if case is not None:
        flags |= pick(as_int(case) == 0, FROM_FIRST, FROM_OTHERS)
    flags = pick(bits.size >= bits.infinity, flags, 0)

    if exact is not None:
        bits, is_new = _Bits.of(exact), jnp.zeros_like(is_new)
    size, unsigned = bits.size, np.dtype(f"uint{8 * bits.size.dtype.itemsize}")
    # LLVM may turn `size != 0` into a comparison of floats, which takes subnormals for zero.
    counts = (size - 1).astype(unsigned) < unsigned.type(bits.infinity - 1)
    is_low = counts & bits.negative & (size >= bits.at_most(-MASK))
    above, below, vanishing, subnormal = map(bits.at_most, Limits.of(fmt))
    overflows = counts & (
        size > (above if above == below else jnp.where(bits.negative, below, above))
    )
    vanishes = counts & (size <= vanishing)
    if fmt.grid is None and fmt.has_zero:  # a table's two sides differ
        n = to_number(result if exact is None else exact)
        vanishes |= counts & from_codes(to_codes(n, fmt), fmt).is_zero
    top = as_int(size >> (8 * size.dtype.itemsize - 32))
    sizes = pick(counts & ~is_low, top, 0), pick(counts, top, NO_SIZE), pick(is_low, top, 0)
    tests = overflows & ~is_low, overflows & is_low, is_new & ~is_pole, is_new & is_pole, vanishes
    return _reduced(
        Range(*sizes, flags, *map(as_int, (*tests, vanishes | (counts & (size <= subnormal)))))
    )


class _Bits(NamedTuple):
    """Signs, and the bits of magnitudes: in float64 if the floats are, and else in float32."""

    negative: jax.Array
    size: jax.Array

    @classmethod
    def of(cls, x: jax.Array) -> "_Bits":
        x = x if x.dtype.itemsize == 8 else convert_float(x, np.dtype(np.float32))
        bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
        return cls(bits < 0, bits & np.iinfo(bits.dtype).max)

    @property
    def infinity(self) -> np.integer:
        return self.at_most(np.inf)

    def at_most(self, value: float) -> np.integer:
        """The bits of the greatest magnitude that does not exceed a value."""
        with np.errstate(over="ignore"):
            near = np.array(value, f"float{8 * self.size.dtype.itemsize}")
        return self.size.dtype.type(near.view(self.size.dtype) - (float(near) > value))


def _reduced(parts: Range) -> Range:
    """Reduces all the fields in one reduction, into which XLA fuses the elementwise work."""
    shape, varying = parts.largest.shape, frozenset().union(*map(manual_axes, parts))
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

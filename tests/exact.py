"""Rounding by exact fractions, for formats that ml_dtypes lacks. It imports no jaxlowp."""

import bisect
import functools
import math
from fractions import Fraction


@functools.cache
def posits(bits, exponent_bits=2):
    """The positive values, built as the standard motivates them: by splitting each interval."""
    useed = Fraction(2) ** 2**exponent_bits
    if bits == 2:
        return [Fraction(1)]
    old = posits(bits - 1, exponent_bits)
    new = [old[0] / useed]
    for low, high in zip(old, [*old[1:], None], strict=True):
        if high is None:
            between = low * useed
        elif high > 2 * low:
            between = Fraction(2) ** round(math.log2(low * high) / 2)
        else:
            between = (low + high) / 2
        new += [low, between]
    return new


def position(x, values, mode, middles=None):
    """The index that `x` rounds to among ascending fractions."""
    above = bisect.bisect_left(values, x)
    if above in (0, len(values)) or values[above] == x:
        return min(above, len(values) - 1)
    low, high = values[above - 1], values[above]
    middle = (low + high) / 2 if middles is None else middles[above - 1]
    goes_up = {
        "nearest_even": x > middle or (x == middle and above % 2 == 0),
        "nearest_away": x > middle or (x == middle and x >= 0),
        "toward_zero": (abs(high), x < 0) < (abs(low), x >= 0),
        "up": True,
        "down": False,
        "odd": above % 2 == 1,
    }[mode]
    return above - 1 + goes_up


def posit_code(x, bits, mode, exponent_bits=2):
    """The code of a finite number."""
    if x < 0:
        mirrored = {"up": "down", "down": "up"}.get(mode, mode)
        return 2**bits - posit_code(-x, bits, mirrored, exponent_bits)
    values, middles = _posit_table(bits, exponent_bits)
    return 0 if x == 0 else max(position(Fraction(x), values, mode, middles), 1)


@functools.cache
def _posit_table(bits, exponent_bits):
    return [Fraction(0), *posits(bits, exponent_bits)], posits(bits + 1, exponent_bits)[::2]


def posit_value(code, bits, exponent_bits=2):
    values, half = _posit_table(bits, exponent_bits)[0], 2 ** (bits - 1)
    return values[code] if code < half else -values[2 * half - code] if code > half else math.nan

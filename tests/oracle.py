"""Exact rounding in float64, from ml_dtypes' description of each format. It imports no jaxlowp."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

FLOATS = ["float16", *(n for n in ml_dtypes.__all__ if n.startswith(("float", "bfloat")))]
INTEGERS = {
    name: limits
    for bits, half in [(8, 128), (4, 8), (2, 2)]
    for name, limits in [
        (f"int{bits}", (-half, half - 1)),
        (f"int{bits}_sym", (1 - half, half - 1)),
        (f"uint{bits}", (0, 2 * half - 1)),
    ]
}
E8M0 = "float8_e8m0fnu"


def dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def values(name):
    """The value of every code."""
    codes = np.arange(1 << ml_dtypes.finfo(dtype(name)).bits, dtype=f"u{dtype(name).itemsize}")
    with np.errstate(invalid="ignore"):
        return codes.view(dtype(name)).astype(np.float64)


def edges(grid, kind=np.float32):
    """Each value and midpoint, one step past both ends, specials, and the neighbours of all."""
    grid = np.unique(grid[np.isfinite(grid)])
    grid = np.r_[2 * grid[0] - grid[1], grid, 2 * grid[-1] - grid[-2]]
    x = np.r_[grid, (grid[1:] + grid[:-1]) / 2, 0.0, -0.0, np.inf, -np.inf, np.nan, -1]
    with np.errstate(over="ignore"):
        x = np.resize(x, max(len(x), 1400)).astype(kind)
        return np.concatenate([x, np.nextafter(x, kind(np.inf)), np.nextafter(x, kind(-np.inf))])


def whole(x, mode):
    with np.errstate(invalid="ignore"):
        size, low = np.abs(x), np.floor(np.abs(x))
        away = {
            "nearest_even": np.rint(size) > low,
            "nearest_away": size - low >= 0.5,
            "toward_zero": False,
            "up": (size > low) & (x > 0),
            "down": (size > low) & (x < 0),
            "odd": (size > low) & (low % 2 == 0),
        }[mode]
    return np.copysign(low + away, x)


@np.errstate(all="ignore")
def rounded(x, name, mode="nearest_even", saturate=False):
    x = np.asarray(x).astype(np.float64)
    if name in INTEGERS:
        return np.nan_to_num(np.clip(whole(x, mode), *INTEGERS[name])) + 0.0
    info, table = ml_dtypes.finfo(dtype(name)), values(name)
    top, has_inf, has_nan = float(info.max), np.isinf(table).any(), np.isnan(table).any()
    x = np.where((x != 0) & (np.abs(x) < 1e-200), np.copysign(1e-200, x), x)
    exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp)
    step = 2.0 ** (exponent - info.nmant)
    y = whole(x / step, mode) * step
    if name == E8M0:
        if mode == "odd":
            y = np.where(x == np.inf, x, np.where((x > step) & (exponent % 2 == 1), 2 * step, step))
        y = np.where(x < 2.0**-127, 2.0**-127, y)
    inward = {"toward_zero": True, "odd": True, "up": x < 0, "down": x > 0}.get(mode, False)
    stays_finite = (saturate or not has_nan) | inward & np.isfinite(x)
    overflow = np.where(stays_finite, top, np.inf if has_inf else np.nan)
    y = np.where(np.abs(y) > top, np.copysign(overflow, x), y)
    if not (table < 0).any():
        y = np.where((x <= 0) if name == E8M0 else (x < 0), table[0] if saturate else np.nan, y)
    if not np.signbit(table[table == 0]).any():
        y = y + 0.0
    return np.where(np.isnan(x), np.nan if has_nan else top, y)


def stand_in(exact: Fraction) -> float:
    """A double that every format of up to 50 bits rounds as it rounds the fraction."""
    near = float(exact)
    if near == exact or math.frexp(near)[0] * 2**53 % 2:
        return near
    return math.nextafter(near, math.inf if exact > near else -math.inf)

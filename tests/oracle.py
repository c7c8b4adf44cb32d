"""Exact rounding in float64, from ml_dtypes' description of each format. It imports no jaxlowp."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

FLOATS = ["float16", *(n for n in ml_dtypes.__all__ if n.startswith(("float", "bfloat")))]
INTEGERS = {
    name: limits
    for bits, half in [(8, 128), (7, 64), (6, 32), (5, 16), (4, 8), (3, 4), (2, 2)]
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


# The element, the block and the scale format of the presets that `quantized` knows.
SCHEMES = {
    "mxfp4": ("float4_e2m1fn", 32, E8M0),
    "mxfp8_e4m3": ("float8_e4m3fn", 32, E8M0),
    "nvfp4": ("float4_e2m1fn", 16, "float8_e4m3fn"),
    "int4": ("int4", 128, None),
    "int8": ("int8_sym", None, None),
}


def scale_values(scales, name):
    return scales if SCHEMES[name][2] is None else values(SCHEMES[name][2])[scales]


def element_values(data, name):
    """Reads bytes that are packed along the last axis."""
    element = SCHEMES[name][0]
    if "4" in element.split("_")[0]:
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)
    if element in INTEGERS:
        top = INTEGERS[element][1]
        return np.where(data > top, data - 2.0 * (top + 1), data)
    return values(element)[data]


@np.errstate(all="ignore")
def quantized(x, name):
    """The elements, scales and decoded values of a matrix, in blocks along its last axis."""
    (element, block, scale_format), (rows, length), f32 = SCHEMES[name], x.shape, np.float32
    block = block or length
    blocks = np.pad(x.astype(f32), [(0, 0), (0, -length % block)]).reshape(rows, -1, block)
    top = np.abs(blocks).max(-1, keepdims=True)
    if scale_format == E8M0:
        fraction, exponent = np.frexp(top.astype(np.float64))
        exponent += (fraction >= 0.875) - 3 if name == "mxfp4" else (fraction > 0.875) - 9
        scales = factor = 2.0 ** np.where(top == 0, -127, np.maximum(exponent, -127))
        ratios = blocks / scales
    elif scale_format:
        tensor = np.abs(blocks[np.isfinite(blocks)]).max() / f32(6 * 448)
        scales = rounded(np.clip(top / f32(6) / tensor, 2.0**-9, 448), scale_format).astype(f32)
        ratios, factor = blocks * (f32(1) / tensor / scales), tensor * scales
    else:
        scales = factor = np.maximum(top / f32(7.5 if name == "int4" else 127), f32(2.0**-125))
        ratios = blocks / scales
    # An element saturates at the largest value that decodes finite.
    grid = np.arange(129.0) if element in INTEGERS else np.abs(values(element))
    fits = np.isfinite((grid * factor).astype(f32).astype(x.dtype).astype(f32))
    limit = np.where(fits, grid, 0).max(-1, keepdims=True)
    elements = rounded(
        np.copysign(np.minimum(np.abs(ratios), limit), ratios), element, saturate=True
    )
    decoded = np.where(np.isfinite(top), elements * factor, np.nan).astype(f32).astype(x.dtype)
    elements, decoded = (v.reshape(rows, -1)[:, :length] for v in (elements, decoded))
    return elements, np.where(np.isfinite(top), scales, np.nan)[..., 0], decoded

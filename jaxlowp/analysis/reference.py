"""Slow references for `verify`: ml_dtypes, and NumPy on tables of values. No JAX, no bit tricks."""

import ml_dtypes
import numpy as np

from jaxlowp.codec.rounding import Mode
from jaxlowp.formats import E8M0, FloatFormat, Format, IntFormat, TableFormat
from jaxlowp.quant.scheme import Scheme


def host_dtype(fmt: Format) -> np.dtype | None:
    """The NumPy dtype of a float format, if this version of ml_dtypes has one."""
    scalar = getattr(ml_dtypes, fmt.name, None) or getattr(np, fmt.name, None)
    return np.dtype(scalar) if isinstance(fmt, FloatFormat) and scalar else None


def values(fmt: Format) -> np.ndarray:
    """The float64 value of each code."""
    codes = np.arange(1 << fmt.bits)
    if isinstance(fmt, TableFormat):
        return np.array(fmt.values)
    if isinstance(fmt, IntFormat):
        return np.where(codes > fmt.max, codes - len(codes), codes).astype(np.float64)
    if dtype := host_dtype(fmt):
        return codes.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    if fmt.signed or fmt.infinity:
        raise ValueError(f"{fmt.name} is not a format that verify has a reference for.")
    return np.array([fmt.magnitude(c) if c <= fmt.max_code else np.nan for c in codes.tolist()])


def rounded(x: np.ndarray, fmt: Format, mode: Mode, saturate: bool) -> np.ndarray:
    """The value that `x` rounds to, from its two neighbours among all values."""
    table, x = values(fmt), x.astype(np.float64)
    usable = np.isfinite(table) & (table >= fmt.min)
    grid, first = np.unique(table[usable], return_index=True)
    odd = np.flatnonzero(usable)[first] % 2 == 1
    if isinstance(fmt, FloatFormat):
        # Overflow is rounding to the value that would come next.
        beyond, parity = fmt.magnitude(fmt.max_code + 1), not odd[-1]
        grid, odd = np.r_[-beyond, grid, beyond], np.r_[parity, odd, parity]
    inside = np.clip(np.nan_to_num(x), grid[0], grid[-1])
    below, above = np.searchsorted(grid, inside, "right") - 1, np.searchsorted(grid, inside)
    low, high = grid[below], grid[above]
    past_middle, tie = 2 * inside > low + high, 2 * inside == low + high
    has_mantissa = getattr(fmt, "mantissa_bits", 1) > 0
    goes_up = {
        "nearest_even": past_middle | (tie & (odd[below] if has_mantissa else x > 0)),
        "nearest_away": past_middle | (tie & (x > 0)),
        "toward_zero": x < 0,
        "up": True,
        "down": False,
        "odd": odd[above],
    }[mode]
    y = np.where(goes_up, high, low)
    if not isinstance(fmt, FloatFormat):
        return np.where(np.isnan(x), 0 if isinstance(fmt, IntFormat) else fmt.max, y)
    return _with_specials(x, y, fmt, mode, saturate or not (fmt.infinity or fmt.nan))


def _with_specials(
    x: np.ndarray, y: np.ndarray, fmt: FloatFormat, mode: Mode, saturate: bool
) -> np.ndarray:
    inward = {"toward_zero": True, "odd": True, "up": x < 0, "down": x > 0}.get(mode, False)
    overflow = np.where(
        saturate | (inward & np.isfinite(x)), fmt.max, np.inf if fmt.infinity else np.nan
    )
    y = np.copysign(np.where(np.abs(y) > fmt.max, overflow, y), x)
    if not fmt.signed:
        y = np.where(x < fmt.min, fmt.min, np.abs(y))
        y = np.where((x < 0) | ((x == 0) & (not fmt.zero)), fmt.min if saturate else np.nan, y)
    elif fmt.nan == "negative_zero":
        y = y + 0.0
    return np.where(np.isnan(x), np.nan if fmt.nan else fmt.max, y)


def nearest(x: np.ndarray, fmt: Format) -> np.ndarray:
    """The default rounding of float32, by ml_dtypes or NumPy wherever they define it."""
    if isinstance(fmt, IntFormat):
        return np.where(np.isnan(x), 0, np.clip(np.rint(x), fmt.min, fmt.max)) + np.float32(0)
    if (dtype := host_dtype(fmt)) is None:
        return rounded(x, fmt, "nearest_even", False)
    assert isinstance(fmt, FloatFormat)
    y = x.astype(dtype).astype(np.float32)
    if fmt.nan is None:
        y[np.isnan(x)] = fmt.max
    if not fmt.zero and ml_dtypes.__version__.startswith("0.6."):
        y[(x > 0) & (x < 1.5 * 2.0**-127)] = 2.0**-127  # 0.6 rounds some of these up
    return y


def mx_round_trip(x: np.ndarray, fmt: Format, rule: str) -> np.ndarray:
    """Quantizes and decodes rows of 32 values."""
    point = 6 if isinstance(fmt, IntFormat) else 0
    top, precision = fmt.max / 2**point, getattr(fmt, "mantissa_bits", point)
    x = x.astype(np.float64)
    fraction, exponent = np.frexp(np.abs(x).max(-1, keepdims=True))
    top_fraction, top_exponent = np.frexp(top)
    step = {
        "floor": False,
        "ceil": fraction > 0.5,
        "even": fraction >= 1 - 2.0 ** -(precision + 2),
        "rceil": fraction > top_fraction,
    }[rule]
    scale = 2.0 ** (np.clip(exponent - top_exponent + step, -127, 127) - point)
    y = rounded(x / scale, fmt, "nearest_even", True) * scale
    return np.where(np.isfinite(x).all(-1, keepdims=True), y, np.nan)


def round_trip(x: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Quantizes and decodes a matrix in a preset, along its last axis. Sizes are ordinary ones."""
    x, fmt, f32 = x.astype(np.float32), scheme.element, np.float32
    if scheme.scale_format == E8M0:
        return mx_round_trip(x.reshape(-1, 32), fmt, scheme.scale_rule).astype(f32).reshape(x.shape)
    block = x.shape[1] if isinstance(scheme.block, str) else scheme.block
    rows, columns = block if isinstance(block, tuple) else (1, block)
    tiles = x.reshape(-1, min(rows, len(x)), x.shape[1] // columns, columns)
    top = np.abs(tiles).max((1, 3), keepdims=True)
    scale = np.maximum(top / f32((fmt.max - fmt.min) / 2), f32(2.0**-100))
    ratio = tiles / scale
    if isinstance(scheme.scale_format, FloatFormat):
        outer = np.abs(x[np.isfinite(x)]).max() / f32(fmt.max * scheme.scale_format.max)
        inner = np.maximum(scale / outer, scheme.scale_format.smallest_subnormal)
        inner = rounded(inner, scheme.scale_format, "nearest_even", True).astype(f32)
        scale, ratio = outer * inner, tiles * (f32(1) / outer / inner)
    y = rounded(ratio, fmt, "nearest_even", True).astype(f32) * scale
    return np.where(np.isfinite(top), y, np.nan).reshape(x.shape)

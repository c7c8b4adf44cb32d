"""Slow references for `verify`: ml_dtypes, and NumPy on tables of values. No JAX, no bit tricks.

They read only the fields that define a format. Its limits, on which the codec relies, are worked
out anew from its table.
"""

import functools
import math
import re
from typing import Any, TypeGuard

import ml_dtypes
import numpy as np

from jaxlowp.codec.rounding import DeterministicMode
from jaxlowp.formats import FixedFormat, FloatFormat, Format, IntFormat, PositFormat, TableFormat
from jaxlowp.formats.names import E8M0, FLOAT16, FORMATS
from jaxlowp.quant.scheme import ScaleRule, Scheme


def host_dtype(fmt: Format) -> np.dtype | None:
    """The NumPy dtype of a float format, if this version of ml_dtypes has one."""
    scalar = getattr(ml_dtypes, fmt.name, None) or getattr(np, fmt.name, None)
    return (
        np.dtype(scalar)
        if isinstance(fmt, FloatFormat) and scalar and FORMATS.get(fmt.name) == fmt
        else None
    )


def _is_wide(fmt: Format) -> TypeGuard[FloatFormat]:
    """Whether it has too many codes for a table."""
    return isinstance(fmt, FloatFormat) and fmt.exponent_bits + fmt.mantissa_bits > 16


def _width(fmt: IntFormat | FixedFormat | PositFormat) -> int:
    return int(re.findall(r"\d+", fmt.name)[0])


@functools.cache
def _posits(width: int, exponent_bits: int) -> np.ndarray:
    """The value of every code, read as a string of digits."""
    positive = []
    for code in range(1, 2 ** (width - 1)):
        digits = f"{code:0{width - 1}b}"
        run = len(digits) - len(digits.lstrip(digits[0]))
        rest = digits[run + 1 :].ljust(exponent_bits, "0")
        exponent, fraction = divmod(int("0" + rest, 2), unit := 2 ** (len(rest) - exponent_bits))
        regime = run - 1 if digits[0] == "1" else -run
        positive.append(2.0 ** (regime * 2**exponent_bits + exponent) * (1 + fraction / unit))
    return np.r_[0, positive, np.nan, -np.array(positive[::-1])]


def listed_codes(fmt: Format) -> np.ndarray:
    """Every code. For a wide format, runs of neighbours in each binade, with both its ends."""
    if isinstance(fmt, TableFormat):
        return np.arange(len(fmt.values), dtype=np.uint32)
    if not isinstance(fmt, FloatFormat):
        count = 2 ** _width(fmt)
        starts = np.r_[0, np.random.default_rng(0).integers(count, size=2000), count // 2 - 2, -4]
        sample = np.unique(np.add.outer(starts, np.arange(4)) % count)
        return (sample if count > 2**16 else np.arange(count)).astype(np.uint32)
    binades, size = 2 ** (fmt.signed + fmt.exponent_bits), 2**fmt.mantissa_bits
    if not _is_wide(fmt):
        return np.arange(binades * size, dtype=np.uint32)
    starts = np.r_[0, np.random.default_rng(0).integers(size - 4, size=6), size - 4]
    mantissas = np.unique(np.add.outer(starts, np.arange(4)))
    return np.add.outer(np.arange(binades) * size, mantissas).ravel().astype(np.uint32)


def decoded(codes: np.ndarray, fmt: Format) -> np.ndarray:
    """The float64 value of each code."""
    if isinstance(fmt, TableFormat):
        return np.array(fmt.values)[codes]
    if isinstance(fmt, PositFormat):
        return _posits(_width(fmt), fmt.exponent_bits)[codes]
    if not isinstance(fmt, FloatFormat):
        integer, count = codes.astype(np.float64), 2 ** _width(fmt)
        is_negative = (fmt.name[0] != "u") & (integer >= count / 2)
        return np.where(is_negative, integer - count, integer) / 2.0**fmt.fraction_bits
    if dtype := host_dtype(fmt):
        with np.errstate(invalid="ignore"):
            return codes.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    return _by_definition(codes, fmt)


def values(fmt: Format) -> np.ndarray:
    """The values of `listed_codes`."""
    return decoded(listed_codes(fmt), fmt)


def _by_definition(codes: np.ndarray, fmt: FloatFormat) -> np.ndarray:
    size = 2**fmt.mantissa_bits
    count = 2**fmt.exponent_bits * size
    negative, steps = np.divmod(codes.astype(np.int64), count)
    binade, fraction = steps // size, steps % size / size
    y = (1 + fraction) * 2.0 ** (binade - fmt.bias)
    if fmt.zero:
        y = np.where(binade == 0, fraction * 2.0 ** (1 - fmt.bias) * fmt.subnormals, y)
    first_nan = count - {"ieee": size - 1, "all_ones": 1, "negative_zero": 0, None: 0}[fmt.nan]
    y = np.select([steps >= first_nan, steps >= first_nan - fmt.infinity], [np.nan, np.inf], y)
    lacks_minus_zero = (steps == 0) & (fmt.nan == "negative_zero")
    y = np.where(negative, np.where(lacks_minus_zero, np.nan, -y), y)
    return y + 0.0 if fmt.nan == "negative_zero" else y


def limits(fmt: Format) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    table = values(fmt)
    low, high = table[np.isfinite(table)].min(), table[np.isfinite(table)].max()
    return float(-high if fmt.name.endswith("_sym") else low), float(high)


def _step(x: np.ndarray | float, fmt: FloatFormat) -> np.ndarray:
    """The distance between the values around `x`."""
    least = -np.inf if not fmt.subnormals else 1 - fmt.bias if fmt.zero else -fmt.bias
    exponent = np.maximum(np.frexp(x)[1] - 1, least)
    return 2.0 ** (exponent - fmt.mantissa_bits)


def _beyond(fmt: FloatFormat) -> float:
    """The value that would come after the highest, if there were more codes."""
    high = limits(fmt)[1]
    return high + float(_step(high, fmt))


def _neighbours(x: np.ndarray, fmt: Format) -> tuple[np.ndarray, ...]:
    """`x` within the format's reach, its two neighbours, and whether the lower one is odd."""
    if isinstance(fmt, IntFormat | FixedFormat):
        steps = (inside := np.clip(np.nan_to_num(x), *limits(fmt))) * 2.0**fmt.fraction_bits
        low, high = (f(steps) / 2.0**fmt.fraction_bits + 0.0 for f in (np.floor, np.ceil))
        return inside, low, high, np.floor(steps) % 2 == 1
    if isinstance(fmt, FloatFormat) and (_is_wide(fmt) or not fmt.subnormals):
        inside = np.clip(np.nan_to_num(x), -_beyond(fmt), _beyond(fmt))
        step = _step(inside, fmt)
        below, above = np.floor(inside / step), np.ceil(inside / step)
        parity = below if fmt.mantissa_bits else np.frexp(below * step)[1] - 1 + fmt.bias
        return inside, below * step, above * step, parity % 2 == 1
    table = values(fmt)
    usable = np.isfinite(table) & (table >= limits(fmt)[0])
    grid, first = np.unique(table[usable], return_index=True)
    odd = np.flatnonzero(usable)[first] % 2 == 1
    if isinstance(fmt, FloatFormat):
        # Overflow is rounding to the value that would come next.
        beyond, parity = _beyond(fmt), not odd[-1]
        grid, odd = np.r_[-beyond, grid, beyond], np.r_[parity, odd, parity]
    inside = np.clip(np.nan_to_num(x), grid[0], grid[-1])
    if isinstance(fmt, PositFormat):
        inside = np.sign(inside) * np.maximum(np.abs(inside), table[1])
    below, above = np.searchsorted(grid, inside, "right") - 1, np.searchsorted(grid, inside)
    return inside, grid[below], grid[above], odd[below]


def rounded(x: np.ndarray, fmt: Format, mode: DeterministicMode, saturate: bool) -> np.ndarray:
    """The value that `x` rounds to, from its two neighbours among all values."""
    x, highest = x.astype(np.float64), limits(fmt)[1]
    inside, low, high, low_is_odd = _neighbours(x, fmt)
    past_middle, tie = inside - low > high - inside, inside - low == high - inside
    if isinstance(fmt, TableFormat):
        # Neighbours far apart in size have a midpoint that float64 lacks.
        lean = np.frompyfunc(lambda *terms: math.fsum(terms), 3, 1)(2 * inside, -low, -high)
        past_middle, tie = lean > 0, lean == 0
    if isinstance(fmt, PositFormat):
        finer = np.sort(_posits(_width(fmt) + 1, fmt.exponent_bits))
        middle = finer[np.searchsorted(finer, low) + 1]
        past_middle, tie = inside > middle, inside == middle
    has_parity = not isinstance(fmt, FloatFormat) or fmt.zero or fmt.mantissa_bits > 0
    goes_up = {
        "nearest_even": past_middle | (tie & (low_is_odd if has_parity else x > 0)),
        "nearest_away": past_middle | (tie & (x >= 0)),
        "toward_zero": (np.abs(high) < np.abs(low)) | ((high == -low) & (x >= 0)),
        "up": True,
        "down": False,
        "odd": ~low_is_odd,
    }[mode]
    y = np.where(goes_up, high, low)
    if isinstance(fmt, PositFormat):
        return np.where(np.isnan(x) | (np.isinf(x) & (not saturate)), np.nan, y)
    if not isinstance(fmt, FloatFormat):
        return np.where(np.isnan(x), highest if isinstance(fmt, TableFormat) else 0, y)
    if not fmt.subnormals:
        y = np.where(np.abs(y) < 2.0 ** (1 - fmt.bias), 0, y)
    saturate = saturate or fmt.saturating or not (fmt.infinity or fmt.nan)
    return _with_specials(x, y, fmt, mode, saturate)


def _with_specials(
    x: np.ndarray, y: np.ndarray, fmt: FloatFormat, mode: DeterministicMode, saturate: bool
) -> np.ndarray:
    highest = limits(fmt)[1]
    inward: Any = {"toward_zero": True, "odd": True, "up": x < 0, "down": x > 0}.get(mode, False)
    stays_finite = saturate | (inward & np.isfinite(x))
    overflow = np.where(stays_finite, highest, np.inf if fmt.infinity else np.nan)
    y = np.copysign(np.where(np.abs(y) > highest, overflow, y), x)
    first = values(fmt)[0]  # zero, or else the least magnitude
    y = np.where(np.abs(x) < first, np.copysign(first, x), y)
    unheld = ((x < 0) & (not fmt.signed)) | ((x == 0) & (not fmt.zero))
    y = np.where(unheld, first if saturate or not fmt.nan else np.nan, y)
    if not fmt.signed or fmt.nan == "negative_zero":
        y = y + 0.0
    return np.where(np.isnan(x), np.nan if fmt.nan else highest, y)


def nearest(x: np.ndarray, fmt: Format) -> np.ndarray:
    """The default rounding of float32, by ml_dtypes or NumPy wherever they define it."""
    if isinstance(fmt, IntFormat):
        return np.where(np.isnan(x), 0, np.clip(np.rint(x), *limits(fmt))) + np.float32(0)
    if (dtype := host_dtype(fmt)) is None:
        return rounded(x, fmt, "nearest_even", False)
    assert isinstance(fmt, FloatFormat)
    y = x.astype(dtype).astype(np.float32)
    if fmt.nan is None:
        y[np.isnan(x)] = limits(fmt)[1]
    if not fmt.zero and ml_dtypes.__version__.startswith("0.6."):
        y[(x > 0) & (x < 1.5 * 2.0**-127)] = 2.0**-127  # 0.6 rounds some of these up
    return y


def mx_round_trip(
    x: np.ndarray, fmt: Format, rule: ScaleRule, mode: DeterministicMode = "nearest_even"
) -> np.ndarray:
    """Quantizes and decodes rows of 32 values."""
    point = 6 if isinstance(fmt, IntFormat) else 0
    top, precision = limits(fmt)[1] / 2**point, getattr(fmt, "mantissa_bits", point)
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
    y = rounded(x / scale, fmt, mode, True) * scale
    return np.where(np.isfinite(x).all(-1, keepdims=True), y, np.nan)


def _gguf_round_trip(x: np.ndarray, scheme: Scheme, mode: DeterministicMode) -> np.ndarray:
    """Quantizes and decodes rows of 32 float32s, under float16 scales."""
    fmt, f32, (lowest, highest) = scheme.element, np.float32, limits(scheme.element)
    above, below = (v.max(1, keepdims=True, initial=0) for v in (x, -x))
    span, steps, offset = np.maximum(above, below), -lowest, None
    if scheme.zero_point:
        span, steps = above + below, highest
        offset = rounded(-below, FLOAT16, "toward_zero", True).astype(f32) + f32(0)
    scale = np.maximum(span / f32(steps), values(FLOAT16)[1])
    scale = rounded(scale, FLOAT16, "nearest_even", True).astype(f32)
    if 0 not in values(fmt):
        scale[span == 0] = 0
    flips = (above > below) & scheme.signed_scales
    scale = np.where(flips, -scale, scale)
    ratio = (x if offset is None else x - offset) / scale
    ratio = np.where(scale == 0, 0, ratio)
    opposite: dict[str, DeterministicMode] = {"up": "down", "down": "up"}
    y, mirrored = (rounded(ratio, fmt, m, True) for m in (mode, opposite.get(mode, mode)))
    y = np.where(flips, mirrored, y).astype(f32) * scale
    y = y if offset is None else y + offset
    return np.where(np.isfinite(x).all(1, keepdims=True), y, np.nan)


def round_trip(
    x: np.ndarray, scheme: Scheme, mode: DeterministicMode = "nearest_even"
) -> np.ndarray:
    """Quantizes and decodes a matrix in a preset, along its last axis. Sizes are ordinary ones."""
    x, fmt, f32 = x.astype(np.float32), scheme.element, np.float32
    if scheme.scale_format == E8M0:
        y = mx_round_trip(x.reshape(-1, 32), fmt, scheme.scale_rule, mode)
        return y.astype(f32).reshape(x.shape)
    if scheme.scale_format == FLOAT16:
        return _gguf_round_trip(x.reshape(-1, 32), scheme, mode).reshape(x.shape)
    block = x.shape[1] if isinstance(scheme.block, str) else scheme.block
    rows, columns = block if isinstance(block, tuple) else (1, block)
    padded = np.pad(x, [(0, -len(x) % rows), (0, 0)])
    tiles = padded.reshape(-1, rows, x.shape[1] // columns, columns)
    top = np.abs(tiles).max((1, 3), keepdims=True)
    lowest, highest = limits(fmt)
    scale = np.maximum(top / f32((highest - lowest) / 2), f32(2.0**-100))
    ratio = tiles / scale
    if isinstance(scheme.scale_format, FloatFormat):
        reach = f32(highest * limits(scheme.scale_format)[1])
        tensor_scale = np.abs(x[np.isfinite(x)]).max() / reach
        own = np.maximum(scale / tensor_scale, f32(values(scheme.scale_format)[1]))
        own = rounded(own, scheme.scale_format, "nearest_even", True).astype(f32)
        scale, ratio = tensor_scale * own, tiles * (f32(1) / tensor_scale / own)
    y = rounded(ratio, fmt, mode, True).astype(f32) * scale
    return np.where(np.isfinite(top), y, np.nan).reshape(-1, x.shape[1])[: len(x)]

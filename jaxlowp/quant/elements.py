"""Encodes and decodes elements under given scales.

Each factory here does the work for the blocks once, and returns a function of the elements.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._types import Axes
from jaxlowp.codec import floats, integers
from jaxlowp.codec.arithmetic import add, divide, ldexp, to_nearest
from jaxlowp.codec.codes import from_codes, to_codes, to_dtype
from jaxlowp.codec.number import (
    BIAS,
    IMPLICIT,
    INF,
    LEAST_EXPONENT,
    MANTISSA,
    MANTISSA_BITS,
    MIN_EXPONENT,
    NAN,
    SIGN,
    TINY,
    ZERO,
    Number,
    as_int,
    binades,
    bits_of,
    exponent_field,
    float_of,
    from_float32,
    magnitude_of,
    normalize,
    pick,
    positive,
)
from jaxlowp.codec.rounding import TRUNCATE, Mode, Rounding, clamp, to_float32
from jaxlowp.codec.scaling import ignores_tiny_values, quotient, round_to_float32
from jaxlowp.formats import IntFormat, holds
from jaxlowp.formats.names import BFLOAT16, E8M0, FLOAT16, FLOATS
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.scales import (
    E8M0_NAN,
    block_offset,
    block_scale,
    float_scale,
    inverse_scale,
    scale_exponent,
)
from jaxlowp.quant.schedule import DEFAULT_SCHEDULE, Schedule
from jaxlowp.quant.scheme import Scheme

_SURELY_NORMAL = 60  # so many binades above the least step, no element is subnormal or overflows
_OPPOSITE: dict[Mode, Mode] = {"up": "down", "down": "up"}


def encoder(
    scaling: Scaling,
    axes: Axes,
    scheme: Scheme,
    dtype: np.dtype,
    schedule: Schedule = DEFAULT_SCHEDULE,
) -> Callable[[Number, Rounding], jax.Array]:
    """Divides by the scales and rounds to int32 codes, which decode finite in `dtype`.

    Each block's elements run along `axes`, which the scales lack.
    """
    encode = _magnitude_encoder(scaling, axes, scheme, dtype, schedule)
    if scheme.zero_point == "float":
        offset = float_of(bits_of(_spread_offset(scaling, axes, scheme, schedule)) ^ SIGN)
        return lambda n, rounding: encode(_plus_offset(n, offset, scheme), rounding)
    if not scheme.signed_scales:
        return encode
    flips = schedule.expand_per_block(as_int(block_scale(scaling, scheme).negative), axes) != 0

    def encode_signed(n: Number, rounding: Rounding) -> jax.Array:
        n = n._replace(negative=n.negative ^ flips)
        if rounding.mode not in _OPPOSITE:
            return encode(n, rounding)
        return pick(flips, encode(n, Rounding(_OPPOSITE[rounding.mode])), encode(n, rounding))

    return encode_signed


def _spread_offset(scaling: Scaling, axes: Axes, scheme: Scheme, schedule: Schedule) -> jax.Array:
    return schedule.expand_per_block(to_float32(block_offset(scaling, scheme)), axes)


def _has_short_offsets(scheme: Scheme) -> bool:
    """Whether float32's own arithmetic is exact for its scales and offsets, with no subnormals."""
    fmt = scheme.scale_format
    fits = fmt != "float32" and holds(FLOAT16, fmt)
    return fits and scheme.element.bits <= 8 and not scheme.tensor_scale


def _plus_offset(n: Number, offset: jax.Array, scheme: Scheme) -> Number:
    n = round_to_float32(n)
    if not _has_short_offsets(scheme):
        return _sum(n, from_float32(offset))
    # The minimum keeps a compiler from fusing the addition with a multiply that made the values.
    x = to_float32(n._replace(magnitude=jnp.minimum(n.magnitude, NAN)))
    return from_float32(float_of(pick(offset == 0, bits_of(x), bits_of(x + offset))))


def _sum(a: Number, b: Number) -> Number:
    """Adds on the bits, since a backend might fuse a float addition with the preceding multiply."""
    return to_nearest(add(a, b, "nearest_even"))


def _magnitude_encoder(
    scaling: Scaling, axes: Axes, scheme: Scheme, dtype: np.dtype, schedule: Schedule
) -> Callable[[Number, Rounding], jax.Array]:
    """`encoder`, without the scales' signs and float zero points."""
    fmt, unscale = scheme.element, _unscaler(scaling, axes, scheme, schedule)

    def limit(negative: bool) -> jax.Array:
        find = schedule.compiled_once(_limit, scheme=scheme, dtype=dtype, negative=negative)
        return schedule.expand_per_block(find(scaling), axes)

    upper = limit(False)
    lower = limit(True) if fmt.grid is None else upper

    def encode(n: Number, rounding: Rounding) -> jax.Array:
        n = unscale(n, upper if lower is upper else pick(n.negative, lower, upper), rounding.mode)
        if fmt.is_integer and (scheme.zero_point is True or fmt.min < 0):
            value = integers.round_in_range(n, *_steps(fmt, scheme), rounding)
            if scheme.zero_point is True:
                value = jnp.clip(value + _offsets(scaling, axes, fmt), fmt.min, fmt.max)
            return value & ((1 << fmt.bits) - 1)
        if fmt.is_float and fmt.signed:
            return floats.encode_in_range(n, fmt, rounding)
        return as_int(to_codes(n, fmt, rounding, saturate=True))

    return encode


def _unscaler(
    scaling: Scaling, axes: Axes, scheme: Scheme, schedule: Schedule
) -> Callable[[Number, jax.Array, Mode], Number]:
    """Divides a number by the scales, and clamps it to a limit."""
    if scheme.scale_format == E8M0:
        exponent = lax.expand_dims(scale_exponent(scaling.scales, scheme), axes)
        splits = scheme.element.splits_at_zero
        return lambda n, limit, mode: _shift_down(
            n, exponent, limit, keeps_zero=splits or not mode.startswith("nearest")
        )
    scale = block_scale(scaling, scheme)
    if scheme.signed_scales:
        scale = positive(scale.magnitude, scale.normalized)
    if not ignores_tiny_values(scheme.element):
        scale = positive(schedule.expand_per_block(scale.magnitude, axes), scale.normalized)
        return lambda n, limit, mode: clamp(normalize(quotient(n, scale, scheme.element)), limit)
    # NVFP4 multiplies, in torchao's order. For elements below 4 its factor could be subnormal.
    multiplies = scheme.tensor_scale == "multiply" and scheme.element.max >= 4
    factor = to_float32(inverse_scale(scaling, scheme) if multiplies else scale)
    factor = schedule.expand_per_block(factor, axes)

    def unscale(n: Number, limit: jax.Array, mode: Mode) -> Number:
        # Float scales are large enough for subnormals to count as zero.
        x = bits_of(to_float32(n)) & ~SIGN if n.normalized else n.magnitude
        if multiplies:
            magnitude = bits_of(float_of(pick(x < IMPLICIT, 0, x)) * factor) & ~SIGN
        else:
            magnitude = schedule.divide(x, bits_of(factor))
        if not mode.startswith("nearest"):
            magnitude = pick(n.is_zero, 0, jnp.maximum(magnitude, IMPLICIT))
        return clamp(Number(n.negative, magnitude), jnp.maximum(limit, 0))

    return unscale


def _shift_down(n: Number, exponent: jax.Array, limit: jax.Array, keeps_zero: bool) -> Number:
    """`clamp(ldexp(n, -exponent), limit)` in fewer steps, as MX spends most of its time here."""
    n, step = normalize(n), binades(exponent)
    limit = jnp.maximum(limit, TINY)
    clamped = clamp(n, limit + jnp.minimum(step, INF - jnp.maximum(limit, 0)))
    magnitude = jnp.maximum(clamped.magnitude, TINY + step) - step
    if keeps_zero:
        magnitude = pick(n.is_zero, ZERO, magnitude)
    return clamped._replace(magnitude=magnitude)


def _limit(scaling: Scaling, scheme: Scheme, dtype: np.dtype, negative: bool) -> jax.Array:
    """The largest element magnitude that decodes finite in `dtype`; zero under a NaN scale."""
    bound: int | jax.Array = INF - 1
    if dtype.itemsize < 4:
        own = FLOATS[dtype.name]
        bound = magnitude_of((own.max + own.magnitude(own.max_code + 1)) / 2) - 1
        if scheme.zero_point == "float":  # two roundings follow, so this leaves them more room
            below = positive(normalize(block_offset(scaling, scheme)).magnitude)
            reach = _sum(positive(jnp.int32(magnitude_of(own.max))), below)
            bound = jnp.minimum(reach.magnitude, INF - 1)
    fmt, scale = scheme.element, block_scale(scaling, scheme)
    if scheme.scale_format == E8M0:
        room = ldexp(positive(jnp.int32(bound)), -scale_exponent(scaling.scales, scheme))
    else:
        room = divide(positive(jnp.int32(bound)), scale)
    magnitude = pick(scale.is_nan, ZERO, room.magnitude)
    if fmt.grid is None:
        room = Number(jnp.asarray(negative), magnitude, None, True)
        return normalize(from_codes(to_codes(room, fmt, TRUNCATE), fmt)).magnitude
    top = fmt.max - fmt.min if scheme.zero_point is True else max(fmt.max, -fmt.min)
    precision, finest = fmt.grid
    # Drop the bits that lie below the element's precision, or below its finest step.
    magnitude = jnp.minimum(magnitude, magnitude_of(float(top), True))
    too_fine = MANTISSA_BITS + BIAS + finest - exponent_field(magnitude)
    dropped = jnp.maximum(too_fine, MANTISSA_BITS - precision)
    vanishes, kept = dropped > MANTISSA_BITS, -1 << jnp.minimum(dropped, MANTISSA_BITS)
    return pick(vanishes, ZERO, magnitude & kept)


def _steps(fmt: IntFormat, scheme: Scheme) -> tuple[int, int]:
    """The lowest and highest multiple of the scale that an element can stand for."""
    span = fmt.max - fmt.min
    return (-span, span) if scheme.zero_point is True else (fmt.min, fmt.max)


def _offsets(scaling: Scaling, axes: Axes, fmt: IntFormat) -> jax.Array:
    return lax.expand_dims(integers.values(as_int(scaling.zero_points), fmt), axes)


def element_values(
    codes: jax.Array, scaling: Scaling, axes: Axes, scheme: Scheme, schedule: Schedule
) -> jax.Array:
    """The multiples of the scale that codes stand for, in float32."""
    fmt = scheme.element
    if not fmt.is_integer:
        return schedule.decode_float32(codes, fmt)
    steps = integers.values(as_int(codes), fmt)
    if scheme.zero_point is True:
        steps -= _offsets(scaling, axes, fmt)
    return steps.astype(jnp.float32)


def decoder(
    scaling: Scaling,
    axes: Axes,
    scheme: Scheme,
    dtype: np.dtype,
    schedule: Schedule = DEFAULT_SCHEDULE,
) -> Callable[[jax.Array], jax.Array]:
    """Multiplies elements by their scales in float32, and rounds to `dtype`."""

    def values(codes: jax.Array) -> jax.Array:
        return element_values(codes, scaling, axes, scheme, schedule)

    def numbers(codes: jax.Array) -> Number:
        if scheme.element.is_float:
            return schedule.decode_number(codes, scheme.element)
        return from_float32(values(codes))

    if scheme.scale_format == E8M0:
        scales = lax.expand_dims(as_int(scaling.scales), axes)
        return lambda codes: to_dtype(_shift_up(numbers(codes), scales, scheme), dtype)
    if scheme.tensor_scale == "multiply":
        stored = schedule.decode_float32(scaling.scales, scheme.scale_format)  # type: ignore[arg-type]
        factor = schedule.expand_per_block(schedule.multiply(stored, scaling.tensor_scale), axes)
    else:
        factor = schedule.expand_per_block(to_float32(block_scale(scaling, scheme)), axes)
    if scheme.zero_point == "float":
        offset = _spread_offset(scaling, axes, scheme, schedule)
        if _has_short_offsets(scheme):
            return lambda codes: to_dtype(from_float32(values(codes) * factor + offset), dtype)
        return lambda codes: to_dtype(
            round_to_float32(_sum(from_float32(values(codes) * factor), from_float32(offset))),
            dtype,
        )
    return lambda codes: to_dtype(from_float32(values(codes) * factor), dtype)


def quick_decoder(
    scaling: Scaling,
    axes: Axes,
    scheme: Scheme,
    dtype: np.dtype,
    schedule: Schedule = DEFAULT_SCHEDULE,
    operands: np.dtype | None = None,
) -> Callable[[jax.Array], jax.Array]:
    """A cheaper `decoder` for a matmul. It may flush subnormals, and widen to `operands`."""
    factor = schedule.expand_per_block(float_scale(scaling, scheme, schedule), axes)
    operands = dtype if operands is None else operands
    exact = decodes_without_rounding(scheme, dtype)
    has_offset = scheme.zero_point == "float"
    offset = _spread_offset(scaling, axes, scheme, schedule) if has_offset else None

    def decode(codes: jax.Array) -> jax.Array:
        value = element_values(codes, scaling, axes, scheme, schedule) * factor
        value = value if offset is None else value + offset
        if exact or (dtype == operands and dtype.itemsize == 2):
            return value.astype(operands)
        # XLA would drop a cast that the next one undoes.
        return to_dtype(from_float32(value), dtype).astype(operands)

    return decode


def decodes_without_rounding(scheme: Scheme, dtype: np.dtype) -> bool:
    """Whether `dtype` holds the float32 product of an element and its scale."""
    return dtype.itemsize >= 4 or (
        dtype == jnp.bfloat16 and scheme.scale_format == E8M0 and holds(BFLOAT16, scheme.element)
    )


def normal_decoder(
    scaling: Scaling, axes: Axes, scheme: Scheme, schedule: Schedule
) -> Callable[[jax.Array], jax.Array]:
    """`decoder` for E8M0 scales and elements that fit float16. Subnormal results may be zero."""
    fmt = scheme.element
    assert floats.fits_float16(fmt)
    factors = schedule.compiled_once(_two_factors, scheme=scheme)(scaling.scales)
    scale, rest = (schedule.expand_per_block(x, axes) for x in factors)
    return lambda codes: floats.in_float16(codes, fmt).astype(jnp.float32) * scale * rest


def _two_factors(scales: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """At either end of its range the scale is no normal float32, so it is split in two."""
    assert floats.fits_float16(scheme.element)
    exponent = scale_exponent(scales, scheme) + FLOAT16.bias - scheme.element.bias
    normal = jnp.clip(exponent, MIN_EXPONENT, BIAS)
    scale = float_of(pick(scales == E8M0_NAN, NAN, binades(normal + BIAS)))
    return scale, float_of(binades(exponent - normal + BIAS))


def _shift_up(n: Number, scales: jax.Array, scheme: Scheme) -> Number:
    """Multiplies elements by E8M0 scales. Subnormal results are exact."""
    exponent, fmt = scale_exponent(scales, scheme), scheme.element
    if fmt.grid is None or 2.0 ** fmt.grid[1] * E8M0.min < 2.0**LEAST_EXPONENT:
        n = ldexp(n, exponent)
        return n._replace(magnitude=pick(scales == E8M0_NAN, NAN, n.magnitude))
    # For these elements, every product is an integer multiple of float32's smallest subnormal.
    # Multiplying by a power of two is exact while the result is normal, and the bits of a subnormal
    # result are that integer.
    value, lifted = float_of(n.magnitude), jnp.maximum(exponent, MIN_EXPONENT)
    product = value * float_of(pick(scales == E8M0_NAN, NAN, binades(lifted + BIAS)))
    is_nan = scales == E8M0_NAN
    in_steps = jnp.minimum(exponent + abs(LEAST_EXPONENT), _SURELY_NORMAL)
    steps = value * float_of(pick(is_nan, NAN, binades(in_steps + BIAS)))
    normal = jnp.minimum(bits_of(product) & ~SIGN, NAN)
    normal -= pick(value < np.inf, binades(lifted - exponent), 0)
    subnormal = bits_of(steps + IMPLICIT) & MANTISSA  # cheaper than a conversion to int32
    return Number(n.negative, pick(steps < IMPLICIT, subnormal, normal))

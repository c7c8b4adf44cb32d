"""Element codes under given scales. Each direction does its work for the blocks once, up front."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.codec import floats, integers
from jaxlowp.codec.arithmetic import divide, ldexp
from jaxlowp.codec.codes import code_dtype, from_codes, to_codes, to_dtype
from jaxlowp.codec.fusion import once
from jaxlowp.codec.number import (
    IMPLICIT,
    INF,
    NAN,
    SIGN,
    TINY,
    ZERO,
    Number,
    as_int,
    bits_of,
    constant,
    float_of,
    from_float32,
    normalize,
    pick,
    positive,
)
from jaxlowp.codec.rounding import TRUNCATE, Rounding, clamp, to_float32
from jaxlowp.codec.scaling import divide_magnitudes, is_narrow, quotient
from jaxlowp.formats import E8M0, FloatFormat, IntFormat, TableFormat, get_format, least_positive
from jaxlowp.quant.scales import Scaling, block_scale, inverse_scale, scale_exponent
from jaxlowp.quant.scheme import Scheme


def encoder(
    scaling: Scaling, scheme: Scheme, dtype: np.dtype
) -> Callable[[Number, Rounding], jax.Array]:
    """Divides by the scales and rounds, saturating where the value would overflow `dtype`."""
    fmt, unscale = scheme.element, _unscaler(scaling, scheme)
    upper = once(_limit(scaling, scheme, dtype, negative=False))
    lower = once(_limit(scaling, scheme, dtype, True)) if isinstance(fmt, TableFormat) else None

    def encode(n: Number, how: Rounding) -> jax.Array:
        n = unscale(n, upper if lower is None else pick(n.negative, lower, upper), how.mode)
        if isinstance(fmt, IntFormat) and (scheme.zero_point or fmt.min < 0):
            value = integers.round_in_range(n, *_steps(fmt, scheme), how)
            if scheme.zero_point:
                value = jnp.clip(value + _integers(scaling.zero_points, fmt), fmt.min, fmt.max)
            return (value & (1 << fmt.bits) - 1).astype(jnp.uint8)
        if isinstance(fmt, FloatFormat) and fmt.signed:
            return floats.encode_in_range(n, fmt, how).astype(code_dtype(fmt.bits))
        return to_codes(n, fmt, how, saturate=True)

    return encode


def _unscaler(scaling: Scaling, scheme: Scheme) -> Callable[[Number, jax.Array, str], Number]:
    """Divides a number by the scales, and clamps it to a limit."""
    if scheme.scale_format == E8M0:
        exponent = scale_exponent(scaling.scales, scheme)
        return lambda n, limit, mode: _shift_down(n, exponent, limit, mode)
    scale = block_scale(scaling, scheme)
    if not is_narrow(scheme.element):
        return lambda n, limit, mode: clamp(quotient(n, scale, scheme.element), limit)
    # NVFP4 multiplies, in torchao's order. For elements below 4 its factor could be subnormal.
    multiplies = scheme.tensor_scale == "multiply" and scheme.element.max >= 4
    factor = once(to_float32(inverse_scale(scaling, scheme) if multiplies else scale))

    def unscale(n: Number, limit: jax.Array, mode: str) -> Number:
        # Float scales are large enough for subnormals to count as zero.
        x = bits_of(to_float32(n)) & ~SIGN if n.normalized else n.magnitude
        if multiplies:
            magnitude = bits_of(float_of(pick(x < IMPLICIT, 0, x)) * factor) & ~SIGN
        else:
            magnitude = divide_magnitudes(x, bits_of(factor))
        if not mode.startswith("nearest"):
            magnitude = pick(n.is_zero, 0, jnp.maximum(magnitude, IMPLICIT))
        return clamp(Number(n.negative, magnitude), jnp.maximum(limit, 0))

    return unscale


def _shift_down(n: Number, exponent: jax.Array, limit: jax.Array, mode: str) -> Number:
    """`clamp(ldexp(n, -exponent), limit)` in fewer steps, as MX spends most of its time here."""
    n, step = normalize(n), exponent << 23
    limit = jnp.maximum(limit, TINY)
    clamped = clamp(n, limit + jnp.minimum(step, INF - jnp.maximum(limit, 0)))
    magnitude = jnp.maximum(clamped.magnitude, TINY + step) - step
    if not mode.startswith("nearest"):
        magnitude = pick(n.is_zero, ZERO, magnitude)
    return clamped._replace(magnitude=magnitude)


def _limit(scaling: Scaling, scheme: Scheme, dtype: np.dtype, negative: bool) -> jax.Array:
    """The largest element magnitude that decodes finite in `dtype`; zero under a NaN scale."""
    bound = INF - 1
    if dtype.itemsize < 4:
        own = get_format(dtype)
        assert isinstance(own, FloatFormat)
        bound = constant((own.max + own.magnitude(own.max_code + 1)) / 2) - 1
    fmt, scale = scheme.element, block_scale(scaling, scheme)
    if scheme.scale_format == E8M0:
        room = ldexp(positive(jnp.int32(bound)), -scale_exponent(scaling.scales, scheme))
    else:
        room = divide(positive(jnp.int32(bound)), scale)
    room = Number(jnp.asarray(negative), pick(scale.is_nan, ZERO, room.magnitude), None, True)
    if isinstance(fmt, IntFormat):
        steps = integers.round_within(room, 0, max(map(abs, _steps(fmt, scheme))), TRUNCATE)
        return normalize(from_float32(steps.astype(jnp.float32))).magnitude
    return normalize(from_codes(to_codes(room, fmt, TRUNCATE, saturate=True), fmt)).magnitude


def _steps(fmt: IntFormat, scheme: Scheme) -> tuple[int, int]:
    """The lowest and highest multiple of the scale that an element can stand for."""
    return (fmt.min - fmt.max, fmt.max - fmt.min) if scheme.zero_point else (fmt.min, fmt.max)


def _integers(codes: jax.Array, fmt: IntFormat) -> jax.Array:
    return integers.values(as_int(codes), fmt)


def decoder(
    scaling: Scaling, scheme: Scheme, dtype: np.dtype, subnormals: bool = True
) -> Callable[[jax.Array], jax.Array]:
    """Multiplies elements by their scales in float32, and rounds to `dtype`.

    Without `subnormals`, the backend may flush subnormal MX scales and results, which is faster.
    """
    fmt = scheme.element

    def values(codes: jax.Array) -> Number:
        if not scheme.zero_point:
            return from_codes(codes, fmt)
        assert isinstance(fmt, IntFormat)
        offset = _integers(codes, fmt) - _integers(scaling.zero_points, fmt)
        return from_float32(offset.astype(jnp.float32))

    if scheme.scale_format == E8M0 and subnormals:
        return lambda codes: to_dtype(_shift_up(values(codes), scaling.scales, scheme), dtype)
    scale = once(to_float32(block_scale(scaling, scheme)))
    return lambda codes: to_dtype(from_float32(to_float32(values(codes)) * scale), dtype)


def _shift_up(n: Number, scales: jax.Array, scheme: Scheme) -> Number:
    """Multiplies elements by E8M0 scales. Subnormal results are exact."""
    exponent, fmt = scale_exponent(scales, scheme), scheme.element
    if isinstance(fmt, TableFormat) or least_positive(fmt) < 2.0**-22:
        n = ldexp(n, exponent)
        return n._replace(magnitude=pick(scales == 255, NAN, n.magnitude))
    # For these elements every product is a whole number of float32's least steps. Products with
    # powers of two are exact while they are normal, and a subnormal's bits are that number.
    value, lifted = float_of(n.magnitude), jnp.maximum(exponent, -126)
    product = value * float_of(pick(scales == 255, NAN, lifted + 127 << 23))
    steps = value * float_of(pick(scales == 255, NAN, jnp.minimum(exponent + 149, 60) + 127 << 23))
    normal = jnp.minimum(bits_of(product) & ~SIGN, NAN)
    normal -= pick(value < np.inf, lifted - exponent << 23, 0)
    return Number(n.negative, pick(steps < IMPLICIT, as_int(steps), normal))

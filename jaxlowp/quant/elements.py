"""Element codes under given scales, in both directions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec import floats, integers
from jaxlowp.codec.arithmetic import divide, ldexp, multiply, to_nearest
from jaxlowp.codec.codes import code_dtype, from_codes, to_codes, to_dtype
from jaxlowp.codec.number import (
    INF,
    NAN,
    TINY,
    ZERO,
    Number,
    as_int,
    constant,
    from_float32,
    normalize,
    pick,
    positive,
)
from jaxlowp.codec.rounding import TRUNCATE, Rounding, clamp, to_float32
from jaxlowp.formats import E8M0, FloatFormat, IntFormat, TableFormat, get_format
from jaxlowp.quant.scales import Scaling, block_scale, inverse_scale, scale_exponent
from jaxlowp.quant.scheme import Scheme


def encode_elements(
    n: Number, scaling: Scaling, scheme: Scheme, dtype: np.dtype, how: Rounding
) -> jax.Array:
    """Divides by the scales and rounds, saturating where the value would overflow `dtype`."""
    fmt, scale = scheme.element, block_scale(scaling, scheme)
    # The barriers keep work that is done once a block out of the loop over its elements.
    limit = lax.optimization_barrier(_limit(scaling, scheme, dtype, negative=False))
    if isinstance(fmt, TableFormat):
        lowest = lax.optimization_barrier(_limit(scaling, scheme, dtype, negative=True))
        limit = pick(n.negative, lowest, limit)
    if scheme.scale_format == E8M0:
        n = _shift_down(n, scale_exponent(scaling.scales, scheme), limit, how.mode)
    else:
        operation = multiply if scheme.tensor_scale == "multiply" else divide
        factor = inverse_scale(scaling, scheme) if operation is multiply else normalize(scale)
        factor = Number(*lax.optimization_barrier(factor[:2]), None, True)
        n = clamp(to_nearest(operation(to_nearest(n), factor)), limit)

    if scheme.zero_point:
        assert isinstance(fmt, IntFormat)
        span = fmt.max - fmt.min
        value = integers.round_within(n, -span, span, how) + _integers(scaling.zero_points, fmt)
        return (jnp.clip(value, fmt.min, fmt.max) & (1 << fmt.bits) - 1).astype(jnp.uint8)
    if isinstance(fmt, FloatFormat) and fmt.signed:
        return floats.encode_in_range(n, fmt, how).astype(code_dtype(fmt.bits))
    return to_codes(n, fmt, how, saturate=True)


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
        steps = integers.round_within(room, 0, fmt.max - fmt.min, TRUNCATE)
        return normalize(from_float32(steps.astype(jnp.float32))).magnitude
    return normalize(from_codes(to_codes(room, fmt, TRUNCATE, saturate=True), fmt)).magnitude


def _integers(codes: jax.Array, fmt: IntFormat) -> jax.Array:
    return integers.values(as_int(codes), fmt)


def element_values(codes: jax.Array, scaling: Scaling, scheme: Scheme) -> Number:
    """The elements before scaling, less their zero points."""
    fmt = scheme.element
    if not scheme.zero_point:
        return from_codes(codes, fmt)
    assert isinstance(fmt, IntFormat)
    offset = _integers(codes, fmt) - _integers(scaling.zero_points, fmt)
    return from_float32(offset.astype(jnp.float32))


def decode_elements(
    codes: jax.Array, scaling: Scaling, scheme: Scheme, dtype: np.dtype
) -> jax.Array:
    n = element_values(codes, scaling, scheme)
    if scheme.scale_format == E8M0:
        n = ldexp(n, scale_exponent(scaling.scales, scheme))
        n = n._replace(magnitude=pick(scaling.scales == 255, NAN, n.magnitude))
        return to_dtype(n, dtype)
    scale = lax.optimization_barrier(to_float32(block_scale(scaling, scheme)))
    return to_dtype(from_float32(to_float32(n) * scale), dtype)

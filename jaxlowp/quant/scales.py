"""The rules that turn a block's range into its stored scale."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlowp._types import Axes
from jaxlowp.codec import integers
from jaxlowp.codec.arithmetic import add, ldexp, nearest_product, nearest_quotient, to_nearest
from jaxlowp.codec.codes import code_dtype, from_codes, to_codes
from jaxlowp.codec.number import (
    BIAS,
    IMPLICIT,
    INF,
    LEAST_EXPONENT,
    MANTISSA,
    MIN_EXPONENT,
    NAN,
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
from jaxlowp.codec.rounding import NEAREST, TRUNCATE, Rounding, to_float32
from jaxlowp.formats.names import E8M0
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.schedule import DEFAULT_SCHEDULE, Schedule
from jaxlowp.quant.scheme import Scheme, default_rule

E8M0_NAN = E8M0.max_code + 1
_NEARLY_EVEN = 1.25  # IQ4_NL reaches 1.12 times as far below zero as above
_ROUNDING_SLACK = 16  # float32 steps by which two ways to compute one tensor scale may differ


class Extent(NamedTuple):
    """The range of each block.

    `size` is its largest magnitude, or with zero points half its range. In a lopsided table, the
    negative side counts in proportion. `below` is the magnitude of its most negative value.
    """

    size: Number
    below: Number | None = None


def block_extent(
    n: Number, axes: Axes, scheme: Scheme, schedule: Schedule, signs: bool = False
) -> Extent:
    """Measures each block. `below` is only found for zero points, signed scales or `signs`."""
    zero = magnitude_of(0, n.normalized)

    def tops(*parts: jax.Array) -> list[Number]:
        found = schedule.block_maxima(parts, axes, zero)
        return [normalize(positive(top, n.normalized)) for top in found]

    if _is_lopsided(scheme):
        above, below = tops(pick(n.negative, zero, n.sticky), pick(n.negative, n.sticky, zero))
        needed = nearest_product(below, _number(scheme.element.max / -scheme.element.min))
        size = pick(below.magnitude < INF, jnp.minimum(needed.magnitude, INF - 1), below.magnitude)
        return Extent(positive(jnp.maximum(above.magnitude, size)), below)
    if not (scheme.zero_point or scheme.signed_scales or signs):
        return Extent(*tops(n.sticky))
    negatives = pick(n.negative, n.sticky, zero)
    if not scheme.zero_point:
        return Extent(*tops(n.sticky, negatives))
    above, below = tops(pick(n.negative, zero, n.sticky), negatives)
    half = jnp.int32(-1)
    return Extent(to_nearest(add(ldexp(above, half), ldexp(below, half), "nearest_even")), below)


def _is_lopsided(scheme: Scheme) -> bool:
    """Whether the element is a table whose two sides differ too much to be measured as one."""
    fmt = scheme.element
    is_even = fmt.max <= -fmt.min <= _NEARLY_EVEN * fmt.max
    return fmt.grid is None and fmt.min < 0 and not (is_even or scheme.signed_scales)


def _number(value: float) -> Number:
    return positive(jnp.int32(magnitude_of(min(value, 3e38), True)))


def _reach(scheme: Scheme) -> float:
    """The element value onto which a block's extent is mapped."""
    fmt = scheme.element
    may_clip = scheme.scale_format != E8M0 and scheme.scale_rule != "rceil"
    if scheme.signed_scales and may_clip:
        return -fmt.min
    centred = scheme.zero_point or (fmt.min < 0 and may_clip and not _is_lopsided(scheme))
    return (fmt.max - fmt.min) / 2 if centred and fmt.full_scale == fmt.max else fmt.full_scale


def _least_scale(scheme: Scheme) -> float:
    """The smallest scale at which subnormal inputs round to zero and no element decodes to one.

    So it does not matter whether the backend flushes them.
    """
    return 2.0 ** (MIN_EXPONENT + 1 - min(math.floor(math.log2(scheme.element.least_positive)), 0))


def _fraction_bits(scheme: Scheme) -> int:
    """The implicit binary point of integer elements under E8M0 scales."""
    return scheme.element.max.bit_length() - 1 if scheme.element.is_integer else 0


def scale_exponent(scales: jax.Array, scheme: Scheme) -> jax.Array:
    return as_int(scales) - (E8M0.bias + _fraction_bits(scheme))


def choose_tensor_scale(top: Number, scheme: Scheme) -> jax.Array:
    """Chooses a tensor scale from the largest finite extent.

    It follows torchao for a scale that multiplies, and compressed-tensors for one that divides.
    """
    assert scheme.scale_format != "float32"
    span = _number(_reach(scheme) * scheme.scale_format.max)
    least = _least_scale(scheme) / scheme.scale_format.smallest_subnormal
    if scheme.tensor_scale == "multiply":
        magnitude = jnp.clip(nearest_quotient(top, span).magnitude, magnitude_of(least), INF - 1)
    else:
        inverse = nearest_product(nearest_quotient(_number(1), top), span)
        low, high = magnitude_of(2.0**MIN_EXPONENT), magnitude_of(1 / least)
        magnitude = jnp.clip(inverse.magnitude, low, high)
    return to_float32(positive(magnitude, False))


def grown_tensor_scale(
    old: jax.Array, needed: jax.Array, scheme: Scheme
) -> tuple[jax.Array, jax.Array]:
    """Doubles the range of `old` until it covers `needed`. Also returns the number of doublings."""
    sign = 1 if scheme.tensor_scale == "multiply" else -1
    shortfall = sign * (bits_of(needed) - bits_of(old)) - _ROUNDING_SLACK
    doublings = jnp.where(old >= 0, jnp.maximum(exponent_field(shortfall + MANTISSA), 0), 0)
    return float_of(bits_of(old) + sign * binades(doublings)), doublings


def halved_scales(scales: jax.Array, times: jax.Array, scheme: Scheme) -> jax.Array:
    """Block scales after their tensor scale grew. They are exact unless they become subnormal."""
    assert scheme.scale_format != "float32"
    exponent = jnp.maximum(-times, LEAST_EXPONENT)
    return to_codes(ldexp(from_stored(scales, scheme), exponent), scheme.scale_format, NEAREST)


def choose_scales(extent: Extent, tensor_scale: jax.Array | None, scheme: Scheme) -> jax.Array:
    """The stored scales under the scheme's rule, or under its default rule if that is `mse`."""
    fmt, nonfinite = scheme.scale_format, extent.size.magnitude >= INF
    if fmt == E8M0:
        return pick(nonfinite, E8M0_NAN, _exponent_code(extent.size, scheme)).astype(jnp.uint8)
    scale = nearest_quotient(extent.size, _number(_reach(scheme)))
    if tensor_scale is not None:
        undo = nearest_quotient if scheme.tensor_scale == "multiply" else nearest_product
        scale = undo(scale, from_float32(tensor_scale))
    magnitude = jnp.clip(scale.magnitude, magnitude_of(least_stored(scheme), True), INF - 1)
    if not scheme.element.has_zero:
        magnitude = pick(extent.size.is_zero, ZERO, magnitude)
    scale = positive(pick(nonfinite, NAN, magnitude))
    if scheme.scale_rule == "rceil":
        return to_stored(scale, scheme, Rounding("up"))
    if scheme.signed_scales:
        assert extent.below is not None
        peak_is_positive = extent.below.magnitude < extent.size.magnitude
        scale = scale._replace(negative=peak_is_positive & ~nonfinite)
    return to_stored(scale, scheme, NEAREST)


def to_stored(n: Number, scheme: Scheme, rounding: Rounding) -> jax.Array:
    """A scale or a float zero point, as its leaf holds it."""
    fmt = scheme.scale_format
    return to_float32(n) if fmt == "float32" else to_codes(n, fmt, rounding, True)


def least_stored(scheme: Scheme) -> float:
    """The smallest block scale that `quantize` writes."""
    fmt = scheme.scale_format
    if fmt == "float32":
        return _least_scale(scheme)
    if scheme.tensor_scale or fmt == E8M0:
        return fmt.smallest_subnormal
    return max(fmt.smallest_subnormal, _least_scale(scheme))


def _exponent_code(size: Number, scheme: Scheme) -> jax.Array:
    """Each MX rule takes the maximum's exponent, and adds one if its mantissa is large enough."""
    rule, fmt, reach = scheme.scale_rule, scheme.element, magnitude_of(_reach(scheme))
    rule = default_rule(fmt, E8M0) if rule == "mse" else rule
    top_exponent = exponent_field(reach) - BIAS
    precision = fmt.mantissa_bits if fmt.is_float else fmt.enclosing_grid[0]
    carry = {
        "floor": 0,
        "ceil": MANTISSA,
        "even": (IMPLICIT >> 1) >> precision,
        "rceil": MANTISSA - (reach & MANTISSA),
    }[rule]
    exponent = exponent_field(jnp.minimum(size.magnitude, INF - 1) + carry)
    is_zero, code = size.is_zero, exponent - top_exponent + _fraction_bits(scheme)
    return pick(is_zero, 0, jnp.clip(code, 0, E8M0.max_code))


def with_zero_points(scaling: Scaling, extent: Extent, scheme: Scheme) -> Scaling:
    """Adds the offsets that put each block's lowest value at the element's minimum."""
    if not scheme.zero_point:
        return scaling
    fmt = scheme.element
    assert fmt.is_integer
    assert extent.below is not None
    if scheme.zero_point == "float":
        # Toward zero, so that it stays finite in the array's own dtype.
        below = pick(extent.size.magnitude >= INF, ZERO, extent.below.magnitude)
        lowest = Number(below > ZERO, below, None, True)
        return scaling._replace(zero_points=to_stored(lowest, scheme, TRUNCATE))
    steps = nearest_quotient(extent.below, block_scale(scaling, scheme))
    points = fmt.min + integers.round_within(steps, 0, fmt.max - fmt.min, NEAREST)
    return scaling._replace(
        zero_points=(points & ((1 << fmt.bits) - 1)).astype(code_dtype(fmt.bits))
    )


def from_stored(scales: jax.Array, scheme: Scheme) -> Number:
    fmt = scheme.scale_format
    return from_float32(scales) if fmt == "float32" else from_codes(scales, fmt)


def block_offset(scaling: Scaling, scheme: Scheme) -> Number:
    """The float zero point, which is added to each block after its scale."""
    return from_stored(scaling.zero_points, scheme)


def block_scale(scaling: Scaling, scheme: Scheme) -> Number:
    """What an element of each block is multiplied by."""
    scale = from_stored(scaling.scales, scheme)
    if scheme.tensor_scale:
        apply = nearest_product if scheme.tensor_scale == "multiply" else nearest_quotient
        return apply(scale, from_float32(scaling.tensor_scale))
    if scheme.scale_format == E8M0 and _fraction_bits(scheme):
        return ldexp(scale, jnp.int32(-_fraction_bits(scheme)))
    return scale


def float_scale(
    scaling: Scaling, scheme: Scheme, schedule: Schedule = DEFAULT_SCHEDULE
) -> jax.Array:
    """`block_scale` as a float32, for a product: one that is subnormal may be zero."""
    if scheme.scale_format == "float32":
        return scaling.scales
    if scheme.tensor_scale:
        stored = schedule.decode_float32(scaling.scales, scheme.scale_format)
        multiplies = scheme.tensor_scale == "multiply"
        return stored * (scaling.tensor_scale if multiplies else 1 / scaling.tensor_scale)
    if scheme.scale_format != E8M0:
        return to_float32(block_scale(scaling, scheme))
    codes = as_int(scaling.scales)
    is_nan = codes == E8M0_NAN
    return float_of(pick(is_nan, NAN, binades(jnp.maximum(codes - _fraction_bits(scheme), 0))))


def inverse_scale(scaling: Scaling, scheme: Scheme) -> Number:
    """`(1 / tensor_scale) / scale`, by which torchao multiplies NVFP4's inputs."""
    inverse = nearest_quotient(_number(1), from_float32(scaling.tensor_scale))
    return nearest_quotient(inverse, from_stored(scaling.scales, scheme))

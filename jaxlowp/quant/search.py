"""The search of `mse` and `gptq`: try the scales near the default, and keep each block's best."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._jax.compat import scan
from jaxlowp._types import Axes
from jaxlowp.codec.arithmetic import ldexp
from jaxlowp.codec.inputs import to_number
from jaxlowp.codec.number import (
    BIAS,
    INF,
    LEAST_EXPONENT,
    MANTISSA_BITS,
    SIGN,
    Number,
    as_int,
    binades,
    bits_of,
    exponent_field,
    float_of,
    magnitude_of,
    pick,
    positive,
)
from jaxlowp.codec.rounding import NEAREST, Rounding, to_float32
from jaxlowp.formats.names import E8M0
from jaxlowp.quant.elements import decoder, encoder
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.scales import Extent, choose_scales, least_stored, with_zero_points
from jaxlowp.quant.schedule import Schedule
from jaxlowp.quant.scheme import Scheme

# Two of int32's 31 bits stay free, since the mantissa and rounding up can each double a term.
_SUM_BITS = 29
_WIDEST_POWER = 100  # The largest exponent by which terms can be rescaled within float32's range.


def choose_scaling(
    n: Number,
    axes: Axes,
    extent: Extent,
    tensor_scale: jax.Array | None,
    scheme: Scheme,
    dtype: np.dtype,
    rounding: Rounding,
    schedule: Schedule,
) -> Scaling:
    """The scales and zero points of the blocks that run along `axes`."""
    if scheme.scale_rule != "mse":
        sizes = [None if n is None else n.magnitude for n in extent]
        return schedule.compiled_once(_by_rule, scheme=scheme, schedule=schedule)(
            sizes, tensor_scale
        )

    if rounding.random is not None:
        rounding = NEAREST  # Choosing scales by the random bits would bias the rounding.
    # Errors are measured relative to the block, so that their squares stay in range.
    exponent = jnp.clip(BIAS - exponent_field(extent.size.magnitude), -BIAS - 1, 1 - LEAST_EXPONENT)
    exponent = lax.expand_dims(exponent, axes)
    target = to_float32(ldexp(n, exponent))

    # A candidate's upper bound must beat the default's lower bound, so no block gets worse.
    def error(scaling: Scaling, is_default: bool) -> jax.Array:
        codes = encoder(scaling, axes, scheme, dtype, schedule)(n, rounding)
        values = decoder(scaling, axes, scheme, dtype, schedule)(codes)
        decoded = to_float32(ldexp(to_number(values), exponent))
        return _bound_sum(jnp.square(decoded - target), axes, upper=not is_default)

    return search(extent, tensor_scale, scheme, error, schedule)


def _by_rule(
    sizes: list, tensor_scale: jax.Array | None, scheme: Scheme, schedule: Schedule
) -> Scaling:
    extent = Extent(*(positive(size) for size in sizes if size is not None))
    scales = schedule.materialize(choose_scales(extent, tensor_scale, scheme))
    return with_zero_points(Scaling(scales, tensor_scale), extent, scheme)


def search(
    extent: Extent,
    tensor_scale: jax.Array | None,
    scheme: Scheme,
    error: Callable[[Scaling, bool], jax.Array],
    schedule: Schedule,
) -> Scaling:
    """For each block, the scale near the default with the least `error(scaling, is_default)`."""
    default = schedule.materialize(choose_scales(extent, tensor_scale, scheme))
    nonfinite = extent.size.magnitude >= INF

    def complete(scales: jax.Array) -> Scaling:
        return with_zero_points(Scaling(scales, tensor_scale), extent, scheme)

    def step(best: tuple, move: jax.Array) -> tuple:
        scales = _neighbour(default, move[0], move[1], scheme)
        candidate = error(complete(scales), False)
        better = (candidate < best[1]) & ~nonfinite
        return (jnp.where(better, scales, best[0]), jnp.where(better, candidate, best[1])), None

    start = default, error(complete(default), True)
    (scales, _), _ = scan(step, start, jnp.asarray(_moves(scheme)))
    return complete(scales)


def candidates(extent: Extent, tensor_scale: jax.Array | None, scheme: Scheme) -> Scaling:
    """All that `search` tries, along a new first axis. The default comes first."""
    default = choose_scales(extent, tensor_scale, scheme)
    offsets, flips = jnp.asarray(_moves(scheme).T[..., None])
    others = _neighbour(default[None], offsets, flips, scheme)
    others = jnp.where(extent.size.magnitude[None] >= INF, default[None], others)
    scales = jnp.concatenate([default[None], others])
    return jax.vmap(lambda s: with_zero_points(Scaling(s, tensor_scale), extent, scheme))(scales)


def _moves(scheme: Scheme) -> np.ndarray:
    """The candidates: each is an offset from the default scale's code, and 1 to flip the sign."""
    if scheme.scale_format == E8M0:
        return np.array([(-1, 0), (1, 0)], np.int32)
    fmt, flipped = scheme.element, np.zeros(0)
    if scheme.signed_scales:
        # Under the other sign, the block's largest value falls on the elements' shorter side.
        octaves = np.array([-6, -4, -3, -2, -1, 1, 2, 3, 4, 6]) / 32
        flipped = math.log2(-fmt.min / fmt.max) + np.array([-8, -6, -4, -2, 0, 2]) / 32
    elif fmt.bits <= 2 and fmt.grid is None:
        octaves = np.arange(-20, 2) / 8  # so few values belong near the mean magnitude
    elif fmt.is_float or fmt.full_scale < fmt.max:
        octaves = np.arange(-3, 8) / 8  # the maximum can fall on a lower binade
    else:
        octaves = np.r_[-24:-8:4, -8:-3:2, -3:3] / 32  # even steps only gain by clipping
    per_octave = 2 ** getattr(scheme.scale_format, "mantissa_bits", MANTISSA_BITS)
    moves = {(round(x * per_octave), i) for i, xs in enumerate([octaves, flipped]) for x in xs}
    return np.array(sorted(moves - {(0, 0)}), np.int32)


def _neighbour(scales: jax.Array, offset: jax.Array, flip: jax.Array, scheme: Scheme) -> jax.Array:
    fmt, least = scheme.scale_format, least_stored(scheme)
    if fmt != "float32":
        lowest = next((code for code in range(fmt.max_code) if fmt.magnitude(code) >= least), 0)
        codes, highest, sign = as_int(scales), fmt.max_code, fmt.signed << (fmt.bits - 1)
    else:
        codes, lowest, highest, sign = bits_of(scales), magnitude_of(least), INF - 1, SIGN
    codes = jnp.clip((codes & ~sign) + offset, lowest, highest) | ((codes & sign) ^ (flip * sign))
    return codes.astype(scales.dtype) if fmt != "float32" else float_of(codes)


def _bound_sum(terms: jax.Array, axes: Axes, upper: bool) -> jax.Array:
    """A close bound on a sum of squares. Unlike a float sum, no order of adding changes it."""
    for axis in axes:
        top = exponent_field(bits_of(terms).max(axis, keepdims=True, initial=0))
        # Each term becomes an integer small enough for the sum to fit in 31 bits.
        room = _SUM_BITS - (terms.shape[axis] - 1).bit_length()
        power = jnp.clip(BIAS + room - top, -_WIDEST_POWER, _WIDEST_POWER)
        counts = as_int(terms * float_of(binades(BIAS + power))) + int(upper)
        total = counts.sum(axis, keepdims=True, dtype=jnp.int32).astype(jnp.float32)
        outward = pick(total > 0, 1 if upper else -1, 0)  # past the conversion's own rounding
        terms = float_of(bits_of(total) + outward) * float_of(binades(BIAS - power))
    return lax.squeeze(terms, axes)

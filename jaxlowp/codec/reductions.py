"""The reductions and the matmul of `Minifloat`, from codes to codes."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp.codec.arithmetic import multiply
from jaxlowp.codec.codes import from_codes, to_codes
from jaxlowp.codec.exact_sums import Span, exact_matmul, exact_sum, stand_in
from jaxlowp.codec.number import (
    BIAS,
    INF,
    MANTISSA,
    SIGN,
    Number,
    binades,
    bits_of,
    compose,
    exponent_field,
    float_of,
    from_float32,
    normalize,
    override,
    pick,
    positive,
)
from jaxlowp.codec.operations import Target
from jaxlowp.codec.rounding import Rounding, to_float32

_jit = functools.partial(jax.jit, static_argnames=("target", "axes"))


def rounded(n: Number, target: Target) -> jax.Array:
    return to_codes(n, target.format, Rounding(target.mode), target.saturate)


def _sum(codes: jax.Array, target: Target, add: functools.partial, divisor: int = 1) -> jax.Array:
    n, span = from_codes(codes, target.format), Span.of(target.format)
    return rounded(
        exact_sum(lambda x: add(x, dtype=x.dtype), [n], span, target.mode, divisor), target
    )


@_jit
def total(codes: jax.Array, target: Target, axes: Sequence[int]) -> jax.Array:
    return _sum(codes, target, functools.partial(jnp.sum, axis=axes))


@_jit
def mean(codes: jax.Array, target: Target, axes: Sequence[int]) -> jax.Array:
    count = math.prod(codes.shape[axis] for axis in axes)
    return _sum(codes, target, functools.partial(jnp.sum, axis=axes), count)


@_jit
def cumsum(codes: jax.Array, target: Target, axes: Sequence[int]) -> jax.Array:
    return _sum(codes, target, functools.partial(jnp.cumsum, axis=axes[0]))


@functools.partial(jax.jit, static_argnames="target")
def matmul(a: jax.Array, b: jax.Array, target: Target) -> jax.Array:
    x, y = (from_codes(codes, target.format) for codes in (a, b))
    return rounded(exact_matmul(x, y, Span.of(target.format), target.mode), target)


@_jit
def product(codes: jax.Array, target: Target, axes: Sequence[int]) -> jax.Array:
    """Multiplies with an unbounded exponent. Past 24 bits, each step rounds to odd."""
    moved = jnp.moveaxis(codes, axes, range(len(axes)))
    rows = moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])
    factors, one = normalize(from_codes(rows, target.format)), binades(BIAS)

    def step(before: tuple, magnitude: jax.Array) -> tuple:
        exponent, *digits = before
        so_far = Number(jnp.asarray(False), *digits).sticky
        n = multiply(*(positive((x & MANTISSA) | one) for x in (so_far, magnitude)))
        exponent += exponent_field(magnitude) + exponent_field(n.magnitude) - 2 * BIAS
        return (exponent, n.magnitude, n.tail), None

    outline = stand_in(factors).prod(0)
    zeros = bits_of(outline) & 0
    start = zeros + BIAS, zeros + one, zeros.astype(jnp.uint32)
    n = compose(jnp.signbit(outline), *lax.scan(step, start, factors.magnitude)[0])
    special = override(n, zero=outline == 0, inf=jnp.isinf(outline), nan=jnp.isnan(outline))
    return rounded(special, target)


def ranks(codes: jax.Array, target: Target, descending: bool) -> jax.Array:
    """Integers that are ordered like the values, or the other way round. NaN is highest."""
    bits = bits_of(to_float32(from_codes(codes, target.format))) ^ (SIGN * descending)
    return pick((bits & ~SIGN) > INF, ~SIGN, _flipped_if_negative(bits))


def position(
    codes: jax.Array, target: Target, axis: int | None, keep: bool, lowest: bool
) -> jax.Array:
    order = ranks(codes, target, lowest)
    return pick(order == -1, 0, order).argmax(axis, keepdims=keep)  # the two zeros are equal


def _flipped_if_negative(bits: jax.Array) -> jax.Array:
    return bits ^ ((bits >> 31) & ~SIGN)


def from_ranks(ranks: jax.Array, target: Target, descending: bool) -> jax.Array:
    bits = _flipped_if_negative(ranks) ^ pick(ranks == ~SIGN, 0, SIGN * descending)
    return to_codes(from_float32(float_of(bits)), target.format)


@functools.partial(jax.jit, static_argnames=("target", "axes", "lowest"))
def extreme(codes: jax.Array, target: Target, axes: Sequence[int], lowest: bool) -> jax.Array:
    return from_ranks(ranks(codes, target, lowest).max(axes), target, lowest)

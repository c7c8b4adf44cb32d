"""The operations of a simulated program. Their derivatives are those of the exact operations."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._jax.compat import vary, varying_axes
from jaxlowp.backends.xla import computed_once
from jaxlowp.codec import arithmetic, operations
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.inputs import to_number
from jaxlowp.codec.number import (
    IMPLICIT,
    MANTISSA,
    SIGN,
    as_uint,
    bits_of,
    float_of,
    from_float32,
    pick,
)
from jaxlowp.codec.operations import Target
from jaxlowp.codec.rounding import to_float32
from jaxlowp.codec.stochastic import Seed, fold_in, for_each_shard
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.primitives import compiled_once

_FLOAT32 = np.dtype(np.float32)
_LIFT = 64  # binades that take a subnormal well into the normal range


@functools.partial(jax.jit, static_argnames=("target", "dtype"))
def round_to_target(x: jax.Array, target: Target, seed: Seed | None, dtype: np.dtype) -> jax.Array:
    """Rounds `x` to the target, and returns it as `dtype`. Complex parts round separately."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = jnp.stack([x.real, x.imag])
        return lax.complex(*round_to_target(parts, target, seed, jnp.finfo(dtype).dtype))
    arrays = {"x": lax.stop_gradient(x), "seed": seed and for_each_shard(seed, x)}
    run = _fused if target.is_short or not x.ndim else _apart
    value = run(operations.round_array, arrays, target=target, dtype=dtype)
    return straight_through(x, value) if is_float(x.dtype) else value


def convert_exactly(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`astype` between floats, which keeps subnormals and is never skipped."""
    return x if jax.typeof(x).dtype == dtype else _converted(x, dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _converted(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return straight_through(x, operations.convert_float(lax.stop_gradient(x), dtype))


@functools.partial(jax.jit, static_argnames=("name", "target"))
def apply_operator(
    name: str, operands: Sequence[jax.Array], target: Target, seed: Seed | None
) -> jax.Array:
    """Applies one of `OPERATORS` or `COMPARISONS`, with the derivative of JAX's own operation."""
    plain, operands = getattr(lax, name)(*operands), lax.stop_gradient(operands)
    if name in operations.OPERATORS:
        arrays = {"operands": operands, "seed": seed and for_each_shard(seed, plain)}
        run = _fused if target.is_short_for(name) or not plain.ndim else _apart
        value = run(operations.compute, arrays, name=name, target=target)
    else:
        value = operations.compare_floats(name, *operands)
    return straight_through(plain, value) if is_float(plain.dtype) else value


@functools.partial(jax.jit, static_argnames="name")
def apply_to_subnormals(name: str, operands: Sequence[jax.Array]) -> jax.Array:
    """`floor`, `ceil`, `sign` or `rem` of float32s. XLA would take a subnormal for zero."""
    plain, (x, *divisor) = getattr(lax, name)(*operands), lax.stop_gradient(operands)
    if not divisor:
        is_subnormal = as_uint((bits_of(x) & ~SIGN) - 1) < MANTISSA
        value = getattr(lax, name)(float_of(bits_of(x) | pick(is_subnormal, IMPLICIT, 0)))
        return straight_through(plain, value)

    def scaled(v: jax.Array, exponent: int) -> jax.Array:
        return to_float32(arithmetic.ldexp(from_float32(v), jnp.int32(exponent)))

    def remainder(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(((bits_of(a) & ~SIGN) < (bits_of(b) & ~SIGN)) & (b == b), a, lax.rem(a, b))

    # A remainder by a multiple of the divisor is small enough to be lifted too.
    x, y = jnp.broadcast_arrays(x, *divisor)
    lifted = scaled(y, _LIFT)
    small = scaled(remainder(scaled(remainder(x, lifted), _LIFT), lifted), -_LIFT)
    return straight_through(plain, jnp.where(abs(y) < 2.0**-100, small, remainder(x, y)))


@functools.partial(jax.jit, static_argnames="upward")
def step_toward(x: jax.Array, y: jax.Array, upward: Target) -> jax.Array:
    """`nextafter` among the values of a format. The target's mode is "up"."""
    fmt, (x, y) = upward.format, lax.stop_gradient((x, y))
    past, falls = lax.nextafter(x, y), operations.compare_floats("lt", y, x)
    if fmt.first_positive_code > 1 and fmt.is_float:  # which would flush the step from zero
        past = jnp.where((x == 0) & (abs(y) > 0), jnp.copysign(fmt.least_positive, y), past)
    if fmt.is_symmetric:
        value = operations.round_array(jnp.where(falls, -past, past), upward, None, x.dtype)
        return jnp.where(falls, -value, value)
    up, down = (
        operations.round_array(past, target, None, x.dtype)
        for target in (upward, upward._replace(mode="down"))
    )
    return jnp.where(falls, down, up)


def _fused(fn: Callable, arrays: dict, **static: Hashable) -> jax.Array:
    return fn(**arrays, **static)


def _apart(fn: Callable, arrays: dict, **static: Hashable) -> jax.Array:
    """For the general rounding code, which a residual stream would repeat in every later layer."""
    return computed_once(compiled_once(fn, arrays, **static))


def add_term(
    total: jax.Array, factors: Sequence[jax.Array], target: Target, seed: Seed | None
) -> jax.Array:
    """Adds a number, or a product of two, to a float32 partial sum, and rounds that once."""
    terms = [arithmetic.to_nearest(to_number(x)) for x in factors]
    term = functools.reduce(arithmetic.nearest_product, terms)
    n = arithmetic.add(from_float32(total), term, target.mode)
    return operations.round_number(n, target, seed and for_each_shard(seed, total), _FLOAT32)


def ordered_sum(
    factors: Callable[[jax.Array], Sequence[jax.Array]],
    count: int,
    zeros: jax.Array,
    target: Target,
    seed: Seed | None,
) -> jax.Array:
    """Adds the terms `factors(0)` to `factors(count - 1)` in order, holding one at a time."""

    def step(before: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, total = before
        return index + 1, add_term(
            total, factors(index), target, seed and fold_in(seed, as_uint(index))
        )

    return lax.while_loop(lambda now: now[0] < count, step, (jnp.int32(0), zeros))[1]


def ordered_cumsum(
    x: jax.Array, axis: int, reverse: bool, target: Target, seed: Seed | None
) -> jax.Array:
    """Every partial sum of `ordered_sum` along an axis."""

    def step(before: tuple[jax.Array, jax.Array], term: jax.Array) -> tuple:
        index, total = before
        total = add_term(total, [term], target, seed and fold_in(seed, as_uint(index)))
        return (index + 1, total), total

    terms = jnp.moveaxis(x, axis, 0)
    zeros = vary(jnp.zeros(terms.shape[1:], _FLOAT32), varying_axes(jax.typeof(x)))
    return jnp.moveaxis(lax.scan(step, (jnp.int32(0), zeros), terms, reverse=reverse)[1], 0, axis)

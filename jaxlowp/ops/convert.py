"""The public conversions that round, and may first divide by a scale."""

import functools
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Array, ArrayLike, Key
from jaxlowp.codec.arrays import as_scale_input, decode_input, encode_input
from jaxlowp.codec.codes import as_native
from jaxlowp.codec.dtypes import can_compute_in, is_float
from jaxlowp.codec.inputs import Input, as_input, to_number
from jaxlowp.codec.operations import Target
from jaxlowp.codec.rounding import Mode, to_float32
from jaxlowp.codec.stochastic import check_mode
from jaxlowp.formats import Format, holds
from jaxlowp.formats.names import FLOATS, FORMATS, FormatLike, get_format
from jaxlowp.ops.choose import platform_divide


def encode(
    x: ArrayLike,
    fmt: FormatLike,
    *,
    rounding: Mode = "nearest_even",
    saturate: bool = False,
    scale: ArrayLike | None = None,
    key: Key | None = None,
    random_bits: Array | None = None,
) -> jax.Array:
    """Rounds `x` once to a format, and returns the codes in the least of uint8, uint16 and uint32.

    Subnormals and the sign of zero are exact. Overflow follows IEEE 754 for the mode, giving NaN
    where the format has no infinity and ±max where it has neither. NaN stays NaN; a float format
    without one, and NF4, give +max. Integer formats always clamp, and give 0 for NaN.

    Args:
        x: Floats or integers of up to 64 bits.
        fmt: A format, its name or its dtype.
        rounding: `nearest_even`, `nearest_away`, `toward_zero`, `up`, `down`, `odd` or
            `stochastic`.
        saturate: Whether overflow and infinities give ±max.
        scale: If given, the correctly rounded float32 quotient `x / scale` is encoded.
        key: A JAX random key, for stochastic rounding.
        random_bits: Instead of a key, a uniform uint8, uint16 or uint32 for each element.

    Examples:
        >>> lp.encode(jnp.array([1.0, -2.5, 1000.0]), "e4m3", saturate=True)
        Array([ 56, 194, 126], dtype=uint8)
    """
    target = Target(get_format(fmt), check_mode(rounding, key, random_bits), bool(saturate))
    return _encode(*_operands(x, scale), key, random_bits, target)


def round_to(
    x: ArrayLike,
    fmt: FormatLike,
    *,
    rounding: Mode = "nearest_even",
    saturate: bool = False,
    scale: ArrayLike | None = None,
    key: Key | None = None,
    random_bits: Array | None = None,
) -> jax.Array:
    """Rounds `x` to the values of a format: `encode`, then `decode`, with the same `scale`.

    The result has the dtype of `x` if that holds the whole format, and is float32 otherwise.
    NaN, infinity, zero and overflow behave as in `encode`. Gradients pass straight through to
    `x`, also where it overflows, and none reach `scale`.

    Examples:
        >>> lp.round_to(jnp.array([0.25, 1.25, 2.5, 5.0, -7.0]), "e2m1").tolist()
        [0.0, 1.0, 2.0, 4.0, -6.0]
    """
    target = Target(get_format(fmt), check_mode(rounding, key, random_bits), bool(saturate))
    return _round_to(*_operands(x, scale), key, random_bits, target)


def cast(
    x: ArrayLike,
    fmt: FormatLike,
    *,
    rounding: Mode = "nearest_even",
    saturate: bool = False,
    scale: ArrayLike | None = None,
    key: Key | None = None,
    random_bits: Array | None = None,
) -> jax.Array:
    """`astype` with a rounding mode: the codes of `encode`, as an array of the native dtype.

    NaN, infinity, zero and overflow behave as in `encode`. It differentiates as
    `(x / scale).astype(dtype)` does. TF32, FP6, NF4, custom formats and most odd widths
    of integers have no dtype to return.

    Examples:
        >>> lp.cast(jnp.array([1.001, 1e9]), "float16", rounding="up", saturate=True).tolist()
        [1.001953125, 65504.0]
    """
    target = Target(get_format(fmt), check_mode(rounding, key, random_bits), bool(saturate))
    return _cast(*_operands(x, scale), key, random_bits, target)


def _operands(x: ArrayLike, scale: ArrayLike | None) -> tuple[Input, Input | None]:
    numbers = as_input(x)
    return numbers, as_scale_input(scale, numbers.shape)


def native_dtype(fmt: Format) -> np.dtype:
    """The dtype of JAX arrays that hold `fmt`."""
    name = next((name for name, known in FORMATS.items() if known == fmt), "")
    name = name.removesuffix("_sym")
    if not (hasattr(jnp, name) and can_compute_in(jnp.dtype(name))):
        raise TypeError(
            f"JAX {jax.__version__} cannot compute with a {fmt.name} dtype. "
            "Use encode for the codes, or round_to for the values."
        )
    return jnp.dtype(name)


@jax.custom_jvp
def straight_through(x: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value`, and differentiates as `x` does."""
    return value


@straight_through.defjvp
def _straight_through_jvp(primals: tuple, tangents: tuple) -> tuple:
    x, value = primals
    tangent = jnp.broadcast_to(tangents[0], value.shape).astype(value.dtype)
    return straight_through(x, value), tangent


def _differentiable(x: Input | None) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.Array) and is_float(x.dtype)


def _encode(
    x: Input, scale: Input | None, key: Key | None, bits: Array | None, target: Target
) -> jax.Array:
    return encode_input(x, *target, scale, key, bits, platform_divide)


@functools.partial(jax.jit, static_argnames="target")
def _round_to(
    x: Input, scale: Input | None, key: Key | None, bits: Array | None, target: Target
) -> jax.Array:
    own, fmt = FLOATS.get(x.dtype.name), target.format
    keep = x.dtype == np.float64 or (own is not None and holds(own, fmt))
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if keep else np.float32)
    value = decode_input(_encode(x, scale, key, bits, target), scale, fmt, dtype)
    return straight_through(x, value) if _differentiable(x) else value


@functools.partial(jax.jit, static_argnames="target")
def _cast(
    x: Input, scale: Input | None, key: Key | None, bits: Array | None, target: Target
) -> jax.Array:
    dtype = native_dtype(target.format)
    value = as_native(_encode(x, scale, key, bits, target), dtype)
    if not is_float(dtype):
        return value
    if scale is not None:
        x, scale = (
            v.astype(jnp.float32) if _differentiable(v) else to_float32(to_number(v))
            for v in (x, scale)
        )
        x = jnp.divide(*jnp.broadcast_arrays(x, scale))
    return straight_through(x, value) if _differentiable(x) else value

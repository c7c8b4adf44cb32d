"""Conversions of whole arrays, each in one jitted call that is the same on every device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import check_choice
from jaxlowp._types import ArrayLike, DTypeLike, Key
from jaxlowp.codec import integers
from jaxlowp.codec.arithmetic import multiply
from jaxlowp.codec.codes import as_native, from_codes, to_codes, to_dtype
from jaxlowp.codec.dtypes import float_dtype, require_x64
from jaxlowp.codec.inputs import Input, as_float_input, as_input, integer_array, to_number
from jaxlowp.codec.rounding import DETERMINISTIC, DeterministicMode, Mode
from jaxlowp.codec.scaling import Divider, divide_magnitudes, quotient, round_to_float32
from jaxlowp.codec.stochastic import noise_for, rounding_for
from jaxlowp.formats import Format
from jaxlowp.formats.names import FLOATS, FormatLike, get_format


def decode(
    codes: ArrayLike,
    fmt: FormatLike,
    *,
    scale: ArrayLike | None = None,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Returns the values of `codes`, ignoring any bits above the format's width.

    In float32 every value is exact, with subnormals, infinities, NaN payloads and -0. With
    `scale` the result is the float32 product. A narrower `dtype` rounds to nearest, and
    overflows as `encode` does.

    Examples:
        >>> lp.decode(jnp.arange(8), "e2m1").tolist()
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    """
    codes = integer_array(codes, "codes")
    scales = as_scale_input(scale, codes.shape)
    return decode_input(codes, scales, get_format(fmt), float_dtype(dtype))


def to_int(
    x: ArrayLike, dtype: DTypeLike, *, rounding: DeterministicMode = "nearest_even"
) -> jax.Array:
    """Rounds floats to an integer dtype of 8 to 64 bits, in any deterministic mode.

    Overflow and infinities saturate, and -0 gives 0. NaN gives 0, or at 64 bits the pattern
    `0x8000000000000000`, as in CUDA.

    Examples:
        >>> lp.to_int(jnp.array([2.5, -2.7, 1e9, jnp.nan]), "int8")
        Array([  2,  -3, 127,   0], dtype=int8)
    """
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    names = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    target = np.dtype(check_choice("integer dtype", name, names))
    require_x64(target, "dtype")
    mode = check_choice("deterministic rounding mode", rounding, DETERMINISTIC)
    return _to_int(as_float_input(x), target, mode)


def as_scale_input(scale: ArrayLike | None, shape: tuple[int, ...]) -> Input | None:
    if scale is None:
        return None
    given = as_input(scale, "scale")
    try:
        np.broadcast_shapes(given.shape, shape)
    except ValueError:
        raise ValueError(f"scale of shape {given.shape} does not broadcast with {shape}.") from None
    return given


@functools.partial(jax.jit, static_argnames=("fmt", "mode", "saturate", "divider"))
def encode_input(
    x: Input,
    fmt: Format,
    mode: Mode,
    saturate: bool,
    scale: Input | None = None,
    key: Key | None = None,
    random_bits: jax.Array | None = None,
    divider: Divider = divide_magnitudes,
) -> jax.Array:
    """`encode`, on arguments that are checked."""
    n = to_number(x)
    if scale is not None:
        with jax.numpy_rank_promotion("allow"):
            n = quotient(n, to_number(scale), fmt, divider)
    noise = noise_for(n.magnitude, key, random_bits)
    return to_codes(n, fmt, rounding_for(n.magnitude.shape, mode, noise), saturate)


@functools.partial(jax.jit, static_argnames=("fmt", "dtype"))
def decode_input(codes: jax.Array, scale: Input | None, fmt: Format, dtype: np.dtype) -> jax.Array:
    if scale is None and FLOATS.get(dtype.name) == fmt:
        return as_native(codes, dtype)  # re-encoding would quiet the signalling NaNs
    n = from_codes(codes, fmt)
    with jax.numpy_rank_promotion("allow"):
        if scale is not None:
            n = round_to_float32(multiply(n, round_to_float32(to_number(scale))))
        return to_dtype(n, dtype)


@functools.partial(jax.jit, static_argnames=("dtype", "mode"))
def _to_int(x: Input, dtype: np.dtype, mode: Mode) -> jax.Array:
    return integers.to_dtype(to_number(x), dtype, mode)

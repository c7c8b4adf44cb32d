"""Numbers to and from the codes of any format, and to any float dtype."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._types import Array
from jaxlowp.codec import floats, integers, posits, tables
from jaxlowp.codec.number import Number, as_int
from jaxlowp.codec.rounding import NEAREST, Rounding, to_float32, to_float64
from jaxlowp.formats import FixedFormat, FloatFormat, Format, IntFormat, PositFormat, TableFormat
from jaxlowp.formats.names import get_format

_CODECS = {
    FloatFormat: floats,
    IntFormat: integers,
    FixedFormat: integers,
    PositFormat: posits,
    TableFormat: tables,
}


def _codec(fmt: Format) -> ModuleType:
    return next(codec for kind, codec in _CODECS.items() if isinstance(fmt, kind))


def code_dtype(bits: int) -> np.dtype:
    return np.dtype(np.uint8 if bits <= 8 else np.uint16 if bits <= 16 else np.uint32)


def to_codes(
    n: Number, fmt: Format, rounding: Rounding = NEAREST, saturate: bool = False
) -> jax.Array:
    return _codec(fmt).encode(n, fmt, rounding, saturate).astype(code_dtype(fmt.bits))


def from_codes(codes: jax.Array, fmt: Format) -> Number:
    return _codec(fmt).decode(as_int(codes), fmt)


def as_native(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """Views codes as an array of the dtype that has the same bits."""
    unsigned = jnp.dtype(f"uint{get_format(dtype).bits}")
    return lax.bitcast_convert_type(codes.astype(unsigned), dtype)


def from_native(x: Array) -> jax.Array:
    """The codes of an array whose dtype is a format."""
    bits = get_format(x.dtype).bits
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")).astype(code_dtype(bits))


def to_dtype(n: Number, dtype: np.dtype) -> jax.Array:
    """Rounds to nearest in a float dtype."""
    if dtype == np.float32:
        return to_float32(n)
    if dtype == np.float64:
        return to_float64(n)
    return as_native(to_codes(n, get_format(dtype)), dtype)

"""Arithmetic on ordinary float arrays, with each result rounded once to a format."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.codec import arithmetic, short_floats
from jaxlowp.codec.codes import from_codes, to_codes, to_dtype
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.inputs import to_number
from jaxlowp.codec.number import SIGN, Number, bits_of, pick
from jaxlowp.codec.rounding import Mode
from jaxlowp.codec.stochastic import Seed, rounding_for
from jaxlowp.formats import FloatFormat, Format, holds
from jaxlowp.formats.names import FLOATS

OPERATORS = "add", "sub", "mul", "div", "sqrt"  # Both lists use the names of JAX's primitives.
COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge", "max", "min"


class Target(NamedTuple):
    """What results are rounded to, and how."""

    format: Format
    mode: Mode = "nearest_even"
    saturate: bool = False

    @property
    def is_short(self) -> bool:
        return self.mode == "nearest_even" and short_floats.is_short(self.format)

    def is_short_for(self, name: str) -> bool:
        """Whether `short_floats` also computes this one of the `OPERATORS`."""
        if not self.is_short or name == "sqrt":
            return False
        return name != "div" or short_floats.has_safe_range(cast(FloatFormat, self.format))


def dtype_holds(dtype: np.dtype, fmt: Format) -> bool:
    """Whether a float dtype has every value of the format."""
    return dtype.itemsize >= 4 or holds(FLOATS[dtype.name], fmt)


def convert_float(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`astype` between floats, which keeps subnormals and is never skipped."""
    return x if x.dtype == dtype else to_dtype(to_number(x), dtype)


def round_number(n: Number, target: Target, seed: Seed | None, dtype: np.dtype) -> jax.Array:
    """The value of the format that `n` rounds to, as `dtype`."""
    rounding = rounding_for(n.magnitude.shape, target.mode, seed)
    codes = to_codes(n, target.format, rounding, target.saturate)
    return to_dtype(from_codes(codes, target.format), dtype)


def round_array(x: jax.Array, target: Target, seed: Seed | None, dtype: np.dtype) -> jax.Array:
    """Rounds an array of floats or integers, as `round_number` does."""
    if not (target.is_short and is_float(x.dtype) and x.dtype.itemsize <= 4):
        return round_number(to_number(x), target, seed, dtype)
    fmt = cast(FloatFormat, target.format)
    return convert_float(short_floats.nearest(_float32(x), fmt, target.saturate), dtype)


def compute(
    name: str, operands: Sequence[jax.Array], target: Target, seed: Seed | None
) -> jax.Array:
    """One of `OPERATORS`, on values of the format."""
    a, b, dtype = operands[0], operands[-1], operands[0].dtype
    if target.is_short_for(name):
        near = _short(name, _float32(a), _float32(b), cast(FloatFormat, target.format))
        return round_array(near, target, seed, dtype)
    x, y = (to_number(v)._replace(tail=None) for v in (a, b))
    return round_number(exact_result(name, x, y, target), target, seed, dtype)


def exact_result(name: str, x: Number, y: Number, target: Target) -> Number:
    """Applies one of `OPERATORS`, precisely enough to round once. `sqrt` ignores `y`."""
    match name:
        case "add" | "sub":
            return arithmetic.add(x, y._replace(negative=y.negative ^ (name == "sub")), target.mode)
        case "mul":
            return arithmetic.multiply(x, y)
        case "div":
            return arithmetic.divide(x, y, fills_tail=target.format.grid is None)
    return arithmetic.square_root(x)


def _short(name: str, a: jax.Array, b: jax.Array, fmt: FloatFormat) -> jax.Array:
    match name:
        case "add" | "sub":
            return short_floats.add(a, -b if name == "sub" else b, fmt)
        case "mul":
            return short_floats.multiply(a, b, fmt)
    return short_floats.divide(a, b, fmt)


def compare_floats(name: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """One of `COMPARISONS`, on values that float32 holds. XLA would take subnormals for zero."""

    def order(x: jax.Array) -> jax.Array:
        bits = bits_of(_float32(x))
        return pick(bits < 0, -(bits & ~SIGN), bits)

    x, y, unordered = order(a), order(b), jnp.isnan(a) | jnp.isnan(b)
    if name not in ("max", "min"):
        return jnp.where(unordered, name == "ne", getattr(operator, name)(x, y))
    picked = jnp.where(x > y if name == "max" else x < y, a, b)
    return jnp.where(unordered | ((x == y) & (x == 0)), getattr(jax.lax, name)(a, b), picked)


def _float32(x: jax.Array) -> jax.Array:
    return convert_float(x, np.dtype(np.float32))

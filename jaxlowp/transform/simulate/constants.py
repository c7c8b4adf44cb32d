"""Constants, which are rounded where they are read, and the masks that some of them make."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._jax.jaxprs import is_inexact_type
from jaxlowp._types import Array
from jaxlowp.codec.dtypes import is_float
from jaxlowp.formats import Format
from jaxlowp.ops.ranges import host_range, is_mask, is_tiny
from jaxlowp.transform.core.boxes import ArrayBox, Value

_MOST_FETCHED = 1024  # values of a constant that is on a device


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constant(ArrayBox):
    """A constant at its exact value.

    Attributes:
        is_known: Whether the host has seen its values, and so the other attributes hold.
        saturates: Whether it only means "very large", and the format cannot hold it.
        is_guard: Whether it only means "very small", and the format cannot hold it.
        lost: Any other value that overflows, or its largest if all of them vanish.
    """

    is_known: bool = dataclasses.field(default=False, metadata={"static": True})
    saturates: bool = dataclasses.field(default=False, metadata={"static": True})
    is_guard: bool = dataclasses.field(default=False, metadata={"static": True})
    lost: float | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masked(ArrayBox):
    """Values of the format, among which a constant that saturated may stand for "very large"."""


def as_constant(value: Any, aval: Any, fmt: Format) -> Value:
    if not is_inexact_type(aval):
        return value
    on_device = isinstance(value, jax.Array)
    is_far = on_device and (isinstance(value, jax.core.Tracer) or value.size > _MOST_FETCHED)
    if is_far or not is_float(aval.dtype):
        return Constant(value)
    with np.errstate(all="ignore"):
        x = np.asarray(value, aval.dtype)
        wide, large, small = x.astype(np.float64), _is_large(x, fmt), is_tiny(x)
    saturates = (large & ((wide < fmt.min) | (wide > fmt.max))).any()
    is_guard = (small & (np.abs(wide) < fmt.least_positive)).any()
    found = host_range(wide[~large & ~small], fmt)
    is_far_beyond = fmt.has_nan or fmt.has_infinity or found.largest > 2 * max(fmt.max, -fmt.min)
    is_lost = (found.overflow and is_far_beyond) or 0 < found.underflow == found.count
    lost = found.largest if is_lost else None
    array: Any = value if on_device else x
    return Constant(array, True, bool(saturates), bool(is_guard), lost)


def _is_large(x: Array, fmt: Format) -> Array:
    """What only means "very large", and infinity if the format would make it NaN."""
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    return is_mask(x) | ((abs(wide) == np.inf) & (not fmt.has_infinity))


def within_range(constant: Constant, fmt: Format) -> Array:
    """Its array, with the format's limits for what only means "very large" or "very small"."""
    x = constant.array
    if not is_float(x.dtype) or (
        constant.is_known and not (constant.saturates or constant.is_guard)
    ):
        return x
    xp: Any = jnp if isinstance(x, jax.Array) else np
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    limited = xp.where(_is_large(x, fmt), xp.clip(wide, fmt.min, fmt.max).astype(x.dtype), x)
    if not constant.is_guard:
        return limited
    return xp.where(is_tiny(x), xp.copysign(fmt.smallest_normal, wide).astype(x.dtype), limited)


def holds_mask(x: Value) -> bool:
    return isinstance(x, Masked) or (isinstance(x, Constant) and x.saturates)


def saturated(y: jax.Array, plain: jax.Array, masks: Sequence[Array], fmt: Format) -> jax.Array:
    """Undoes the overflow of a result where an operand was a mask's value."""
    is_masked = functools.reduce(jnp.logical_or, (jnp.abs(x) >= fmt.max / 2 for x in masks))
    overflowed = is_masked & jnp.isfinite(plain) & ~jnp.isfinite(y)
    return jnp.where(overflowed, jnp.clip(plain, fmt.min, fmt.max), y)

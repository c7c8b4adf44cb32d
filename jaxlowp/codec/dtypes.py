"""Checks of dtype arguments."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import check_choice
from jaxlowp._types import DTypeLike
from jaxlowp.formats.names import ALIASES, full_name, names_of

_COMPUTE = "float16", "bfloat16", "float32", "float64"


def as_dtype(spec: DTypeLike) -> np.dtype:
    """`jnp.dtype`, which also takes our aliases. To NumPy, "f16" would be 16 bytes."""
    name = full_name(spec)
    return jnp.dtype(name if name in ALIASES.values() else spec)


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def can_compute_in(dtype: np.dtype) -> bool:
    """Whether JAX has arrays of this dtype that work. It names FP6, but XLA cannot run it."""
    return hasattr(jnp, dtype.name) and not dtype.name.startswith("float6_")


def float_dtype(dtype: DTypeLike, what: str = "dtype") -> np.dtype:
    """Checks that results can be returned in `dtype`."""
    dtype = as_dtype(dtype)
    if not (is_float(dtype) and can_compute_in(dtype)):
        raise TypeError(f"{what} must be a float dtype that JAX computes in, not {dtype}.")
    require_x64(dtype, what)
    return dtype


def compute_dtype(spec: DTypeLike, what: str) -> np.dtype:
    """A float dtype of 16 bits or more, or any of its usual names."""
    spelled = spec if isinstance(spec, str) else jnp.dtype(spec).name
    return as_dtype(check_choice(what, spelled, names_of(_COMPUTE)))


def require_x64(dtype: np.dtype, what: str) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{what} is {dtype}, but 64-bit types are off. "
            'Call jax.config.update("jax_enable_x64", True), or ask for 32 bits.'
        )


def at_least_float32(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype

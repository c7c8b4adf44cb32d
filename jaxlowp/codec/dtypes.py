"""Checks of dtype arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import choose

_COMPUTE_DTYPES = {
    **dict.fromkeys(["float16", "f16", "fp16"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float32", "f32", "fp32", "full"], "float32"),
    **dict.fromkeys(["float64", "f64"], "float64"),
}


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def can_compute_in(dtype: np.dtype) -> bool:
    """Whether JAX has arrays of this dtype that work. It names FP6, but XLA cannot run it."""
    return hasattr(jnp, dtype.name) and not dtype.name.startswith("float6_")


def float_dtype(dtype: Any, what: str = "dtype") -> np.dtype:
    """Checks that results can be returned in `dtype`."""
    dtype = jnp.dtype(dtype)
    if not (is_float(dtype) and can_compute_in(dtype)):
        raise TypeError(f"{what} must be a float dtype that JAX computes in, not {dtype}.")
    require_x64(dtype, what)
    return dtype


def compute_dtype(spec: Any, what: str) -> np.dtype:
    """A float dtype of 16 bits or more, or any of its usual names."""
    spelled = spec if isinstance(spec, str) else jnp.dtype(spec).name
    return jnp.dtype(_COMPUTE_DTYPES[choose(what, spelled, _COMPUTE_DTYPES)])


def require_x64(dtype: np.dtype, what: str) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{what} is {dtype}, but 64-bit types are off. "
            'Call jax.config.update("jax_enable_x64", True), or ask for 32 bits.'
        )

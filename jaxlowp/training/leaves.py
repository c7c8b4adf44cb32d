"""What training code needs to know of a tree's leaves: their kind, width and finiteness."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlowp.codec.number import SIGN, bits_of, float_of
from jaxlowp.ops.choose import scheduled
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import named_leaves


def is_inexact(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", float if isinstance(leaf, float) else int)
    return jnp.issubdtype(dtype, jnp.inexact)


def dtype_of(leaf: Any) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", type(leaf))))


def at_least_float32(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def update_dtype(dtype: np.dtype) -> np.dtype:
    """Unscaled gradients and updates would underflow in float16, though not in bfloat16."""
    return dtype if dtype == jnp.bfloat16 else at_least_float32(dtype)


def retype(tree: Any, rule: Any) -> Any:
    """Casts each float or complex leaf, abstract ones too, to `rule(dtype)`."""

    def cast(leaf: Any) -> Any:
        if not is_inexact(leaf) or (dtype := rule(dtype_of(leaf))) == dtype_of(leaf):
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(dtype=dtype)
        return jnp.asarray(leaf).astype(dtype)

    return jax.tree.map(cast, tree)


def typed_like(new: Any, old: Any) -> Any:
    """Casts a new state to the old one's dtypes, so that it can be carried through a loop."""
    return jax.tree.map(
        lambda n, o: jnp.asarray(n).astype(dtype_of(o)) if is_inexact(o) else n, new, old
    )


def as_transformation(inner: Any) -> optax.GradientTransformationExtraArgs:
    if isinstance(inner, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(f"inner must be an optax transformation, not {inner!r}.")
    return optax.with_extra_args_support(inner)


def peak(leaf: Any) -> jax.Array:
    """The largest magnitude of any real or imaginary part, or NaN if there is one."""
    x = jnp.asarray(leaf)
    if jnp.iscomplexobj(x):
        return peak(jnp.stack([peak(x.real), peak(x.imag)]))
    if x.dtype == np.float64:
        return jnp.where(jnp.isfinite(x).all(), jnp.abs(x).max(initial=0), np.nan)
    magnitude = bits_of(x.astype(jnp.float32)) & ~SIGN
    axes = tuple(range(x.ndim))
    return float_of(scheduled(lambda backend, bits: backend.largest(bits, axes, 0), magnitude))


def nonfinite_leaves(tree: Any) -> list[str]:
    """The paths of the leaves that hold NaN or infinity. It reads values, so call it outside jit.

    Examples:
        >>> lp.nonfinite_leaves({"a": jnp.ones(2), "b": {"w": jnp.array([1.0, jnp.inf])}})
        ['b/w']
    """
    names, leaves, _ = named_leaves(tree)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise TypeError(
            "nonfinite_leaves reads values: return the tree from jit, and call it there."
        )
    return [
        name
        for name, leaf in zip(names, leaves, strict=True)
        if is_inexact(leaf) and not _is_finite(leaf)
    ]


def _is_finite(leaf: Any) -> bool:
    """On its own devices, as an array may span processes."""
    x = dequantize(leaf) if is_quantized(leaf) else leaf
    return bool(jnp.isfinite(x).all() if isinstance(x, jax.Array) else np.isfinite(x).all())

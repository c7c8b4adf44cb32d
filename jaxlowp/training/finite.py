"""Finding NaN and infinity."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Leaf, Tree
from jaxlowp.codec.number import SIGN, bits_of, float_of
from jaxlowp.ops.primitives import dispatch_to_backend
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import named_leaves
from jaxlowp.training.dtypes import is_inexact


def peak(leaf: Leaf) -> jax.Array:
    """The largest magnitude of any real or imaginary part, or NaN if there is one."""
    x = jnp.asarray(leaf)
    if jnp.iscomplexobj(x):
        return peak(jnp.stack([peak(x.real), peak(x.imag)]))
    if x.dtype == np.float64:
        return jnp.where(jnp.isfinite(x).all(), jnp.abs(x).max(initial=0), np.nan)
    magnitude = bits_of(x.astype(jnp.float32)) & ~SIGN
    axes = tuple(range(x.ndim))
    return float_of(
        dispatch_to_backend(lambda backend, bits: backend.block_max(bits, axes, 0), magnitude)
    )


def nonfinite_leaves(tree: Tree) -> list[str]:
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


def _is_finite(leaf: Leaf) -> bool:
    """Checks a leaf on its own devices, since an array may span processes."""
    x = dequantize(leaf) if is_quantized(leaf) else leaf
    return bool(jnp.isfinite(x).all() if isinstance(x, jax.Array) else np.isfinite(x).all())
